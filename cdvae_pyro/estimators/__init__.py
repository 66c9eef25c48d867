"""``CDVAE`` and ``MixedEffects``: settings in, a fit out."""

from cdvae_pyro.estimators.cdvae import CDVAE
from cdvae_pyro.estimators.mixed import MixedEffects

__all__ = ["CDVAE", "MixedEffects"]
