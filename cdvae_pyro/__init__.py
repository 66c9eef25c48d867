"""Individual treatment effects over time, with adjustment variables that nobody measured.

Names are imported when first used, so that the command's ``--help`` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cdvae_pyro.errors import (
    CdvaeError,
    DivergenceError,
    LimitError,
    PanelError,
    SettingError,
    StorageError,
)

if TYPE_CHECKING:
    from cdvae_pyro import baselines, likelihoods, metrics, plots, simulate
    from cdvae_pyro.data.panel import Panel
    from cdvae_pyro.data.reading import read_panel
    from cdvae_pyro.estimators import CDVAE, MixedEffects
    from cdvae_pyro.guides.encoder import Encoder, RecurrentEncoder
    from cdvae_pyro.inference.elbo import WeightedTraceELBO
    from cdvae_pyro.inference.schedules import Constant, Cyclical, Monotone
    from cdvae_pyro.inference.weights import (
        ContextAware,
        InversePropensity,
        Overlap,
        Unweighted,
        Weighting,
    )
    from cdvae_pyro.likelihoods import Likelihood
    from cdvae_pyro.models.heads import Heads, MLPHeads
    from cdvae_pyro.models.latent import Drifting
    from cdvae_pyro.models.mixed import Priors
    from cdvae_pyro.models.priors import GaussianMixture, Prior
    from cdvae_pyro.results.comparison import compare
    from cdvae_pyro.results.diagnosis.findings import Diagnosis
    from cdvae_pyro.results.draws import Draws
    from cdvae_pyro.results.fit import Fit
    from cdvae_pyro.storage import load

_MODULES = ("baselines", "likelihoods", "metrics", "plots", "simulate")
_NAMES = {
    "data.panel": ("Panel",),
    "data.reading": ("read_panel",),
    "estimators": ("CDVAE", "MixedEffects"),
    "guides.encoder": ("Encoder", "RecurrentEncoder"),
    "inference.elbo": ("WeightedTraceELBO",),
    "inference.schedules": ("Constant", "Cyclical", "Monotone"),
    "inference.weights": (
        "ContextAware",
        "InversePropensity",
        "Overlap",
        "Unweighted",
        "Weighting",
    ),
    "likelihoods": ("Likelihood",),
    "models.heads": ("Heads", "MLPHeads"),
    "models.latent": ("Drifting",),
    "models.mixed": ("Priors",),
    "models.priors": ("GaussianMixture", "Prior"),
    "results.comparison": ("compare",),
    "results.diagnosis.findings": ("Diagnosis",),
    "results.draws": ("Draws",),
    "results.fit": ("Fit",),
    "storage": ("load",),
}

__version__ = "0.1.0"
__all__ = [
    "CDVAE", "CdvaeError", "Constant", "ContextAware", "Cyclical", "Diagnosis", "DivergenceError",
    "Draws", "Drifting", "Encoder", "Fit", "GaussianMixture", "Heads", "InversePropensity",
    "Likelihood", "LimitError", "MLPHeads", "MixedEffects", "Monotone", "Overlap", "Panel",
    "PanelError", "Prior", "Priors", "RecurrentEncoder", "SettingError", "StorageError",
    "Unweighted", "WeightedTraceELBO", "Weighting", "baselines", "compare", "likelihoods", "load",
    "metrics", "plots", "read_panel", "simulate",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
