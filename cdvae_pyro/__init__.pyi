from . import baselines, likelihoods, metrics, plots, simulate
from .data.reading import read_panel
from .errors import CdvaeError, DivergenceError, LimitError, PanelError, SettingError, StorageError
from .estimators.cdvae import CDVAE
from .estimators.comparison import compare
from .estimators.fit import Fit
from .estimators.loading import load
from .estimators.mixed import MixedEffects
from .guides.encoder import Encoder, RecurrentEncoder
from .inference.elbo import WeightedTraceELBO
from .inference.schedules import Constant, Cyclical, Monotone
from .inference.weights import ContextAware, InversePropensity, Overlap, Unweighted, Weighting
from .likelihoods.base import Likelihood
from .models.heads import Heads, MLPHeads
from .models.latent import Drifting
from .models.priors import GaussianMixture, Prior, Priors
from .panel.kinds import Arms, Dose, Event
from .panel.panel import Panel
from .queries.diagnosis.findings import Diagnosis
from .queries.draws import Draws
from .queries.sensitivity import Sensitivity
from .terms.contrasts import Shift

__version__: str
__all__ = [
    "CDVAE", "Arms", "CdvaeError", "Constant", "ContextAware", "Cyclical", "Diagnosis",
    "DivergenceError", "Dose", "Draws", "Drifting", "Encoder", "Event", "Fit", "GaussianMixture",
    "Heads", "InversePropensity", "Likelihood", "LimitError", "MLPHeads", "MixedEffects",
    "Monotone", "Overlap", "Panel", "PanelError", "Prior", "Priors", "RecurrentEncoder",
    "Sensitivity", "SettingError", "Shift", "StorageError", "Unweighted", "WeightedTraceELBO",
    "Weighting", "baselines", "compare", "likelihoods", "load", "metrics", "plots", "read_panel",
    "simulate",
]  # fmt: skip
