"""Plots of a fit. Each draws on the Matplotlib axes it is given, or on new ones, and returns them.

Without axes a plot opens a pyplot figure. With axes it never touches pyplot, so it is safe in a
server or a thread. Plots of a whole panel use a sample of units if it is large, and say so. Plots
of an effect take ``treatment`` and ``versus`` as :meth:`Fit.ite` does.
"""

from cdvae_pyro.plots.bounds import sensitivity
from cdvae_pyro.plots.checks import diagnosis, predictive_check, training
from cdvae_pyro.plots.latents import latent_space
from cdvae_pyro.plots.population import dose_response, effect_by_covariate, ranked_effects
from cdvae_pyro.plots.steps import natural_course, strategies
from cdvae_pyro.plots.units import plan, potential_outcomes, unit_effect

__all__ = [
    "diagnosis",
    "dose_response",
    "effect_by_covariate",
    "latent_space",
    "natural_course",
    "plan",
    "potential_outcomes",
    "predictive_check",
    "ranked_effects",
    "sensitivity",
    "strategies",
    "training",
    "unit_effect",
]
