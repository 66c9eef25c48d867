"""Everything learned from a training panel that is needed to read another one."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.coding import Covariate
from cdvae_pyro.data.tensors.features import Features
from cdvae_pyro.data.tensors.history import History
from cdvae_pyro.data.tensors.scaling import OutcomeScale, linked

if TYPE_CHECKING:
    from cdvae_pyro.data.columns import Columns
    from cdvae_pyro.data.panel import Panel

#: More distinct times than this are grouped into this many calendar periods.
MOST_PERIODS = 256
#: Gaps this close to a whole number of steps count as that number: months differ in length.
STEP_TOLERANCE = 0.11


@dataclass(frozen=True)
class Calendar:
    """The training panel's time axis.

    Attributes
    ----------
    kind
        What the time column holds, as :attr:`Panel.time_kind` says it.
    step
        The median time between a unit's rows.
    openings : ``(period,)``
        The time at which each period begins. Index ``periods`` stands for any other time.
    end
        The latest time.
    """

    kind: str
    step: float
    openings: Tensor
    end: float

    @classmethod
    def learn(cls, panel: Panel) -> Calendar:
        """Read the time axis off a training panel."""
        gaps = np.delete(np.diff(panel.clock), panel.starts[1:-1] - 1)
        times = np.unique(panel.clock)
        openings = times
        if len(times) > MOST_PERIODS:
            openings = times[np.arange(MOST_PERIODS) * len(times) // MOST_PERIODS]
        step = float(np.quantile(gaps, 0.5, method="lower")) if gaps.size else 1.0
        return cls(panel.time_kind, step, torch.from_numpy(openings), float(times[-1]))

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

    def steps(self, gaps: np.ndarray) -> Tensor:
        """Time differences in typical steps."""
        steps = gaps / self.step
        whole = np.round(steps).clip(min=1)
        return torch.from_numpy(np.where(abs(steps - whole) < STEP_TOLERANCE, whole, steps)).float()


@dataclass(frozen=True)
class Encoding:
    """Column roles, scales, levels and the calendar. It holds no training rows."""

    columns: Columns
    arms: tuple[str, str]
    covariates: tuple[Covariate, ...]
    calendar: Calendar
    outcome: OutcomeScale
    features: Features
    treated_share: float

    def spans(self) -> list[tuple[Covariate, slice]]:
        """Each covariate with the positions of its value columns. Any flag comes right after."""
        starts = accumulate((len(covariate.centre) for covariate in self.covariates), initial=0)
        return [
            (c, slice(at, at + c.width)) for c, at in zip(self.covariates, starts, strict=False)
        ]

    def signal(self, outcome: Tensor, log_exposure: Tensor) -> Tensor:
        """Outcomes in the model's units, as they enter later histories."""
        signal = linked(outcome, self.outcome.support) - log_exposure
        return signal if self.outcome.lag_range is None else signal.clamp(*self.outcome.lag_range)

    def batch(
        self,
        history: History,
        *,
        treatment: Tensor,
        outcome: Tensor,
        log_exposure: Tensor,
        period: Tensor,
        present: Tensor,
    ) -> Batch:
        """Assemble a batch from histories and what then happened; NaN marks a blank."""
        scale, first = self.outcome, history.seen == 0
        guess = scale.level + scale.persistence * history.outcomes[..., 0]
        assigned, recorded = present & ~treatment.isnan(), present & ~outcome.isnan()
        return Batch(
            inputs=self.features(history),
            treatment=treatment.nan_to_num(0.0),
            outcome=outcome.nan_to_num(1.0),  # 1 lies in every support
            log_exposure=log_exposure,
            anchor=torch.where(first, scale.first_level, guess),
            spread=torch.where(first, scale.first_spread, scale.spread),
            period=period,
            trend=history.trend,
            elapsed=history.elapsed,
            previous_treatment=history.treatments[..., 0],
            first=first,
            present=present,
            assigned=assigned,
            recorded=recorded,
            observed=assigned & recorded,
        )
