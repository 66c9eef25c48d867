"""The scenarios by name. ``docs/scenarios.md`` gives their equations."""

from collections.abc import Callable

from cdvae_pyro.simulate import clustered, linear, long_memory
from cdvae_pyro.simulate.simulation import Simulation
from cdvae_pyro.simulate.world import World

SCENARIOS: dict[str, Callable[..., Simulation]] = {}


def _scenario(name: str, world: type[World], units: int, periods: int) -> Callable[..., Simulation]:
    def simulate(units: int = units, periods: int = periods, seed: int = 0) -> Simulation:
        return Simulation(world(seed), units, periods, seed)

    simulate.__name__, simulate.__qualname__, simulate.__doc__ = name, name, world.__doc__
    return SCENARIOS.setdefault(name, simulate)


exponential = _scenario("exponential", clustered.Exponential, 2_000, 30)
counts = _scenario("counts", clustered.Counts, 2_000, 30)
binary = _scenario("binary", clustered.Binary, 2_000, 30)
mixed_linear = _scenario("mixed_linear", linear.MixedLinear, 300, 20)
homogeneous = _scenario("homogeneous", linear.Homogeneous, 300, 20)
responsive = _scenario("responsive", linear.Responsive, 300, 20)
confounded = _scenario("confounded", linear.Confounded, 300, 20)
absorbing = _scenario("absorbing", linear.Absorbing, 1_000, 20)
calendar = _scenario("calendar", linear.Calendar, 200, 30)
drifting = _scenario("drifting", linear.Drifting, 1_000, 40)
autoregressive = _scenario("autoregressive", long_memory.Autoregressive, 1_000, 75)
