"""Simulated panels whose true effects are known."""

from cdvae_pyro.simulate.scenarios import (
    SCENARIOS,
    absorbing,
    autoregressive,
    binary,
    calendar,
    confounded,
    counts,
    drifting,
    exponential,
    homogeneous,
    mixed_linear,
    responsive,
)
from cdvae_pyro.simulate.simulation import Simulation

__all__ = [
    "SCENARIOS",
    "Simulation",
    "absorbing",
    "autoregressive",
    "binary",
    "calendar",
    "confounded",
    "counts",
    "drifting",
    "exponential",
    "homogeneous",
    "mixed_linear",
    "responsive",
]
