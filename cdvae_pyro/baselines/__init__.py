"""Methods without latent variables, to compare with. All of them see only the past."""

from cdvae_pyro.baselines.fit import BaselineFit
from cdvae_pyro.baselines.forest import CausalForest, ForestFit
from cdvae_pyro.baselines.recurrent import CRN, RMSM
from cdvae_pyro.baselines.recurrent_fit import RecurrentFit
from cdvae_pyro.baselines.search import Search, Setting

__all__ = [
    "CRN",
    "RMSM",
    "BaselineFit",
    "CausalForest",
    "ForestFit",
    "RecurrentFit",
    "Search",
    "Setting",
]
