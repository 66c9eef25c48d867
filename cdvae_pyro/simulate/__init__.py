"""Simulated panels whose true effects are known."""

from cdvae_pyro.simulate.scenarios import *  # noqa: F403 (every scenario is public)
