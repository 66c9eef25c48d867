"""What is known when a treatment is chosen: h_t = (x_≤t, w_<t, y_<t)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

#: How many rows back treatments and covariates reach.
MEMORY = 24


@dataclass(frozen=True)
class History:
    """The raw history of some rows. All fields share their leading dimensions.

    :meth:`of` reads it off whole records and :meth:`advance` extends it by one simulated row,
    so that fitting and forecasting build their inputs with the same code.

    Attributes
    ----------
    covariates, previous_covariates : ``(..., column)``
        x_t and x_t−1. A unit's first row stands in for the rows before it.
    components : ``(..., component, MEMORY)``
        Earlier values of the covariates' leading components, latest first.
    treatments : ``(..., MEMORY)``
        Earlier treatments, latest first: 1 treated, −1 untreated, 0 unknown.
    outcomes : ``(..., lag)``
        The latest recorded linked outcomes. The first stands in for those before it.
    arm_totals : ``(..., 4)``
        The number of earlier untreated and treated outcomes, then their sums.
    position, seen : ``(...)``
        The number of earlier rows, and of earlier recorded outcomes.
    elapsed, outcome_age : ``(...)``
        Typical steps since the previous row, and since the latest recorded outcome.
    trend : ``(...)``
        Calendar time, from −1 at the start of training to 1 at its end.
    """

    covariates: Tensor
    previous_covariates: Tensor
    components: Tensor
    treatments: Tensor
    outcomes: Tensor
    arm_totals: Tensor
    position: Tensor
    seen: Tensor
    elapsed: Tensor
    outcome_age: Tensor
    trend: Tensor

    @classmethod
    def of(
        cls,
        covariates: Tensor,
        treatment: Tensor,
        signal: Tensor,
        elapsed: Tensor,
        trend: Tensor,
        *,
        projection: Tensor,
        lags: int,
    ) -> History:
        """The history of every row of ``(unit, time)`` records, in which NaN marks a blank."""
        recorded = ~signal.isnan()
        seen = recorded.cumsum(-1) - recorded.long()
        # Recorded outcomes packed to the left, so that lag j of a row is entry seen − j.
        packing = (~recorded).to(torch.uint8).argsort(dim=-1, stable=True)
        back = (seen[..., None] - torch.arange(1, lags + 1, device=seen.device)).clamp(min=0)
        sources = packing.gather(-1, back.flatten(1)).view(back.shape)
        outcomes = signal.gather(-1, sources.flatten(1)).view(back.shape)
        clock = elapsed.cumsum(-1, dtype=torch.float64)
        outcome_age = (clock - clock.gather(-1, sources[..., 0])).float()

        components = (covariates @ projection).mT
        components = torch.cat([components[..., :1].expand(-1, -1, MEMORY), components], -1)
        contrast = pad((2 * treatment - 1).nan_to_num(), (MEMORY, 0))
        totals = _arm_totals(treatment, signal)
        return cls(
            covariates=covariates,
            previous_covariates=torch.cat([covariates[:, :1], covariates[:, :-1]], 1),
            components=components[..., :-1].unfold(-1, MEMORY, 1).flip(-1).transpose(1, 2),
            treatments=contrast[:, :-1].unfold(-1, MEMORY, 1).flip(-1),
            outcomes=torch.where(seen[..., None] > 0, outcomes, 0),
            arm_totals=pad(totals[:, :-1].cumsum(1), (0, 0, 1, 0)),
            position=torch.arange(seen.shape[-1], device=seen.device).expand_as(seen),
            seen=seen,
            elapsed=elapsed,
            outcome_age=torch.where(seen > 0, outcome_age, elapsed),
            trend=trend,
        )

    def advance(
        self, treatment: Tensor, signal: Tensor, elapsed: Tensor, trend: Tensor, projection: Tensor
    ) -> History:
        """The next row's history once this row has happened, with covariates not yet changed."""
        recorded = ~signal.isnan()
        outcomes = torch.where(
            self.seen[..., None] > 0, _push(self.outcomes, signal), signal[..., None]
        )
        return replace(
            self,
            previous_covariates=self.covariates,
            components=_push(self.components, self.covariates @ projection),
            treatments=_push(self.treatments, (2 * treatment - 1).nan_to_num()),
            outcomes=torch.where(recorded[..., None], outcomes, self.outcomes),
            arm_totals=self.arm_totals + _arm_totals(treatment, signal),
            position=self.position + 1,
            seen=self.seen + recorded,
            elapsed=elapsed.expand_as(signal),
            outcome_age=elapsed + torch.where(recorded | (self.seen == 0), 0, self.outcome_age),
            trend=trend.expand_as(signal),
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> History:
        """Apply one function, such as indexing the leading dimensions, to every field."""
        return History(*(function(getattr(self, field.name)) for field in fields(self)))


def _push(window: Tensor, latest: Tensor) -> Tensor:
    return torch.cat([latest[..., None], window[..., :-1]], -1)


def _arm_totals(treatment: Tensor, signal: Tensor) -> Tensor:
    arms = torch.stack([treatment == 0, treatment == 1], -1) & ~signal.isnan()[..., None]
    return torch.cat([arms.to(signal.dtype), torch.where(arms, signal[..., None], 0)], -1)
