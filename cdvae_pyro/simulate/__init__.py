"""Simulated panels whose true effects are known."""

from cdvae_pyro.simulate.regimens import Combined, Diets, Doses  # noqa: F401
from cdvae_pyro.simulate.scenarios import *  # noqa: F403 (every scenario is public)
from cdvae_pyro.simulate.tumour import Tumour  # noqa: F401
