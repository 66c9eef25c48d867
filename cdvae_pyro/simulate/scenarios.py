"""The scenarios by name. ``docs/scenarios.md`` gives their equations."""

from collections.abc import Callable

from cdvae_pyro.simulate import clustered, linear, long_memory
from cdvae_pyro.simulate.simulation import Simulation


def exponential(units: int = 2_000, periods: int = 30, seed: int = 0) -> Simulation:
    """A normal outcome whose effect is exp(x̄ + ū)."""
    return Simulation(clustered.Exponential(), units, periods, seed)


def counts(units: int = 2_000, periods: int = 30, seed: int = 0) -> Simulation:
    """A Poisson outcome, with the units and covariates of `exponential`."""
    return Simulation(clustered.Counts(), units, periods, seed)


def binary(units: int = 2_000, periods: int = 30, seed: int = 0) -> Simulation:
    """A Bernoulli outcome, with the units and covariates of `exponential`."""
    return Simulation(clustered.Binary(), units, periods, seed)


def mixed_linear(units: int = 300, periods: int = 20, seed: int = 0) -> Simulation:
    """A linear mixed model in which the effect has a random intercept and slope."""
    return Simulation(linear.MixedLinear(), units, periods, seed)


def homogeneous(units: int = 300, periods: int = 20, seed: int = 0) -> Simulation:
    """`mixed_linear` without differences between units."""
    return Simulation(linear.Homogeneous(), units, periods, seed)


def responsive(units: int = 300, periods: int = 20, seed: int = 0) -> Simulation:
    """`mixed_linear` where treatment follows the observed past response: still ignorable."""
    return Simulation(linear.Responsive(), units, periods, seed)


def confounded(units: int = 300, periods: int = 20, seed: int = 0) -> Simulation:
    """`mixed_linear` where treatment follows u, which breaks the model's assumption."""
    return Simulation(linear.Confounded(), units, periods, seed)


def absorbing(units: int = 1_000, periods: int = 20, seed: int = 0) -> Simulation:
    """`mixed_linear` where treatment stays on once started."""
    return Simulation(linear.Absorbing(), units, periods, seed)


def calendar(units: int = 200, periods: int = 30, seed: int = 0) -> Simulation:
    """A persistent outcome with common shocks and rare switches, first seen mid-process."""
    return Simulation(linear.Calendar(seed), units, periods, seed)


def drifting(units: int = 1_000, periods: int = 40, seed: int = 0) -> Simulation:
    """`mixed_linear` where u follows a stationary autoregression."""
    return Simulation(linear.Drifting(), units, periods, seed)


def autoregressive(units: int = 1_000, periods: int = 75, seed: int = 0) -> Simulation:
    """A hundred mostly useless covariates, a memory of ten periods and clustered u."""
    return Simulation(long_memory.Autoregressive(), units, periods, seed)


SCENARIOS: dict[str, Callable[..., Simulation]] = {
    scenario.__name__: scenario
    for scenario in (
        exponential,
        counts,
        binary,
        mixed_linear,
        homogeneous,
        responsive,
        confounded,
        absorbing,
        calendar,
        drifting,
        autoregressive,
    )
}
