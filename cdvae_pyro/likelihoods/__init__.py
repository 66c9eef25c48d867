"""Outcome families. Each owns its link, and with it the outcome's scaling and further columns."""

from cdvae_pyro.likelihoods.base import Likelihood  # noqa: F401
from cdvae_pyro.likelihoods.families import *  # noqa: F403 (every family is public)
