"""Schedules for β, the scale of the KL term.

A schedule maps progress through the annealing phase, from 0 to 1, to β. That phase is at most the
first half of training; the rest runs at β = 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cdvae_pyro.errors import SettingError

Schedule = Callable[[float], float]


@dataclass(frozen=True)
class Cyclical:
    """In each cycle β rises from 0 to 1 over the share ``ramp``, then holds (Fu et al. 2019)."""

    cycles: int = 4
    ramp: float = 0.5

    def __post_init__(self) -> None:
        if self.cycles < 1 or not 0 < self.ramp <= 1:
            raise SettingError(
                f"cycles must be at least 1, and ramp above 0 and at most 1: {self}."
            )

    def __call__(self, progress: float) -> float:
        return 1.0 if progress >= 1 else min(1.0, progress * self.cycles % 1 / self.ramp)


@dataclass(frozen=True)
class Monotone:
    """β rises from 0 to 1 once."""

    def __call__(self, progress: float) -> float:
        return min(1.0, progress)


@dataclass(frozen=True)
class Constant:
    """β = 1 throughout."""

    def __call__(self, progress: float) -> float:
        return 1.0


SCHEDULES: dict[str, Callable[[], Schedule]] = {
    "cyclical": Cyclical,
    "monotone": Monotone,
    "constant": Constant,
}
