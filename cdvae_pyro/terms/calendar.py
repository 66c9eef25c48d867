"""The training panel's time axis."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.disclosure import FEWEST_HOLDERS, blurred

#: More distinct times than this are grouped into at most this many calendar periods.
MOST_PERIODS = 256
#: Gaps this close to a whole number of steps count as that number: months differ in length.
STEP_TOLERANCE = 0.11


@dataclass(frozen=True)
class Calendar:
    """Periods and their spacing. A time or a gap that few rows have is never kept as it is."""

    #: What the time column holds, as :attr:`Panel.time_kind` says it.
    kind: str
    #: The median time between a unit's rows, and how near a whole number of them counts as whole.
    step: float
    tolerance: float
    #: The time at which each period begins. Index ``periods`` stands for any other time.
    openings: Tensor  # (period,)
    #: When the last period ends.
    end: float

    @classmethod
    def learn(cls, panel: Panel) -> Self:
        """Read the time axis off a training panel."""
        gaps = np.delete(np.diff(panel.clock), panel.starts[1:-1] - 1)
        step = float(np.quantile(gaps, 0.5, method="lower")) if gaps.size else 1.0
        if np.count_nonzero(gaps == step) < FEWEST_HOLDERS:
            step = float(f"{step:.2g}")
        times, holders = np.unique(panel.clock, return_counts=True)
        cells = min(MOST_PERIODS, len(panel) / FEWEST_HOLDERS**2)  # so that each holds several rows
        rare, width = holders < FEWEST_HOLDERS, max(step, np.ptp(times) / cells)
        chosen = np.arange(MOST_PERIODS) * len(times) // MOST_PERIODS
        # A unit's own time stands in a cell of a regular grid, which opens before it.
        openings = np.where(rare, blurred(times - width / 2, width), times)[chosen]
        end = float(blurred(times[-1] + width / 2, width) if rare[-1] else times[-1])
        return cls(panel.time_kind, step, STEP_TOLERANCE, torch.tensor(np.unique(openings)), end)

    @property
    def periods(self) -> int:
        """The number of calendar periods seen in training."""
        return len(self.openings)

    def period(self, clock: np.ndarray) -> Tensor:
        """The index of each time's period."""
        index = np.searchsorted(self.openings.numpy(), clock, side="right") - 1
        return torch.from_numpy(np.where((index < 0) | (clock > self.end), self.periods, index))

    def trend(self, clock: np.ndarray) -> Tensor:
        """Time rescaled to run from −1 to 1 over the training panel."""
        start = float(self.openings[0])
        span = (self.end - start) or self.step
        return torch.from_numpy(2 * (clock - start) / span - 1).float()

    def elapsed(self, panel: Panel) -> Tensor:
        """Each row's typical steps since its unit's previous row, and 1 if there is none."""
        steps = np.diff(panel.clock, prepend=0.0) / self.step
        steps[panel.starts[:-1]] = 1
        whole = np.round(steps).clip(min=1)
        return torch.from_numpy(np.where(abs(steps - whole) < self.tolerance, whole, steps)).float()
