"""How long to train, judged on held-out units."""

import math
from dataclasses import dataclass

#: Up to this many rows the annealing phase has its least length; beyond, it grows as their root.
MODEST_ROWS = 60_000
#: Training never runs longer than this many annealing phases.
MOST_PHASES = 12


@dataclass(frozen=True)
class Pace:
    """The size of the steps, and how many of them there are."""

    #: Steps in the phase during which β follows its schedule.
    annealing: int
    #: About how many padded cells a batch holds.
    cells: int
    learning_rate: float

    def scaled_to(self, rows: int) -> Pace:
        """The pace for a panel: more rows support, and need, more steps and larger batches."""
        growth = rows / MODEST_ROWS
        annealing = 4 * round(self.annealing * max(growth, 1) ** 0.35 / 4)
        return Pace(annealing, round(self.cells * growth**0.25), self.learning_rate)

    @property
    def interval(self) -> int:
        """Steps between checks on held-out units."""
        return self.annealing // 4


@dataclass
class Plateau:
    """Lowers the learning rate whenever the held-out bound stalls, and stops after a few stalls."""

    #: The highest held-out bound, and log-likelihood of the treatments, per row.
    best: float = -math.inf
    best_propensity: float = -math.inf
    stalls: int = 0

    #: Gains per row below this count as a stall.
    TOLERANCE = 1e-3
    STALLS = 3

    def record(self, bound: float, *, annealing: bool) -> bool:
        """Take a check into account, and say whether it is the best so far."""
        if not annealing and not bound > self.best + self.TOLERANCE:
            self.stalls += 1
        improved = bound > self.best
        self.best = bound if improved else self.best
        return improved

    @property
    def slowdown(self) -> float:
        """What to multiply the learning rate by."""
        return 0.35**self.stalls

    @property
    def reached(self) -> bool:
        """Whether training is over."""
        return self.stalls >= self.STALLS
