"""What is known when a treatment is chosen: h_t = (x_≤t, w_<t, y_<t)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Memory:
    """How many earlier ``rows`` of treatments and of components, and how many ``outcomes``, a
    history holds. The ``(column, component)`` projection maps covariates to their components."""

    rows: int
    outcomes: int
    projection: Tensor


@dataclass(frozen=True)
class History:
    """The raw history of some rows. All fields share their leading dimensions.

    :meth:`of` reads it off whole records and :meth:`advance` extends it by one simulated row,
    so that fitting and forecasting build their inputs with the same code.
    """

    #: x_t and x_t−1. A unit's first row stands in for the rows before it.
    covariates: Tensor  # (..., column)
    previous_covariates: Tensor  # (..., column)
    #: Earlier values of the covariates' leading components, latest first.
    components: Tensor  # (..., component, row)
    #: Earlier treatments, latest first, as :meth:`Treatment.code` gives them.
    treatments: Tensor  # (..., code, row)
    #: The latest recorded linked outcomes. The first stands in for those before it.
    outcomes: Tensor  # (..., lag)
    #: For as many rows back, 1 for a hurdle's zero, −1 for any other outcome, and 0 for none. All
    #: other fields skip those zeros as they do blanks.
    zeros: Tensor  # (..., lag)
    #: The number of earlier outcomes under no code above 0 and under each code, then their sums.
    arm_totals: Tensor  # (..., 2 * arm)
    #: The number of steps between outcomes under the same treatment, and the sum of their sizes.
    steps: Tensor  # (..., 2)
    #: The number of earlier rows, and of earlier recorded outcomes.
    position: Tensor
    seen: Tensor
    #: Typical steps since the previous row, and since the latest recorded outcome.
    elapsed: Tensor
    outcome_age: Tensor
    #: Calendar time, from −1 at the start of training to 1 at its end.
    trend: Tensor

    @classmethod
    def of(
        cls,
        covariates: Tensor,
        code: Tensor,
        signal: Tensor,
        elapsed: Tensor,
        trend: Tensor,
        memory: Memory,
    ) -> History:
        """Each row's history in ``(unit, time)`` records. A blank signal is NaN, and a zero −∞."""
        recorded, rows, lags = signal.isfinite(), memory.rows, memory.outcomes
        seen = recorded.cumsum(-1) - recorded.long()
        # Recorded outcomes packed to the left, so that lag j of a row is entry seen − j.
        packing = (~recorded).to(torch.uint8).argsort(dim=-1, stable=True)
        back = (seen[..., None] - torch.arange(1, lags + 1)).clamp(min=0)
        sources = packing.gather(-1, back.flatten(1)).view(back.shape)
        outcomes = signal.gather(-1, sources.flatten(1)).view(back.shape)
        clock = elapsed.cumsum(-1, dtype=torch.float64)
        outcome_age = (clock - clock.gather(-1, sources[..., 0])).float()

        components = (covariates @ memory.projection).mT
        components = torch.cat([components[..., :1].expand(-1, -1, rows), components], -1)
        treatments = _windows(pad(code.mT, (rows, 0)), rows)
        steps = _step(code, treatments, signal, outcomes, seen)
        return cls(
            covariates=covariates,
            previous_covariates=torch.cat([covariates[:, :1], covariates[:, :-1]], 1),
            components=_windows(components, rows),
            treatments=treatments,
            outcomes=torch.where(seen[..., None] > 0, outcomes, 0),
            zeros=_windows(pad(_zero(signal), (lags, 0))[:, None], lags)[:, :, 0],
            arm_totals=_before(_arm_totals(code, signal)),
            steps=_before(steps),
            position=torch.arange(seen.shape[-1]).expand_as(seen),
            seen=seen,
            elapsed=elapsed,
            outcome_age=torch.where(seen > 0, outcome_age, elapsed),
            trend=trend,
        )

    def advance(
        self, code: Tensor, signal: Tensor, elapsed: Tensor, trend: Tensor, memory: Memory
    ) -> History:
        """The next row's history once this row has happened, with covariates not yet changed."""
        recorded = signal.isfinite()
        outcomes = torch.where(
            self.seen[..., None] > 0, _push(self.outcomes, signal), signal[..., None]
        )
        return replace(
            self,
            previous_covariates=self.covariates,
            components=_push(self.components, self.covariates @ memory.projection),
            treatments=_push(self.treatments, code),
            outcomes=torch.where(recorded[..., None], outcomes, self.outcomes),
            zeros=_push(self.zeros, _zero(signal)),
            arm_totals=self.arm_totals + _arm_totals(code, signal),
            steps=self.steps + _step(code, self.treatments, signal, self.outcomes, self.seen),
            position=self.position + 1,
            seen=self.seen + recorded,
            elapsed=elapsed.expand_as(signal),
            outcome_age=elapsed + torch.where(recorded | (self.seen == 0), 0, self.outcome_age),
            trend=trend.expand_as(signal),
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> History:
        """Apply one function, such as indexing the leading dimensions, to every field."""
        return History(*map(function, vars(self).values()))


def _push(window: Tensor, latest: Tensor) -> Tensor:
    return torch.cat([latest[..., None], window[..., :-1]], -1)


def _zero(signal: Tensor) -> Tensor:
    return signal.isneginf().float() - signal.isfinite().float()


def _windows(padded: Tensor, rows: int) -> Tensor:
    return padded[..., :-1].unfold(-1, rows, 1).flip(-1).transpose(1, 2)


def _before(values: Tensor) -> Tensor:
    return pad(values[:, :-1].cumsum(1), (0, 0, 1, 0))


def _step(code: Tensor, earlier: Tensor, signal: Tensor, outcomes: Tensor, seen: Tensor) -> Tensor:
    counted = (code.sign() == earlier[..., 0].sign()).all(-1) & (seen > 0) & signal.isfinite()
    return torch.stack([counted, (signal - outcomes[..., 0]).abs().where(counted, 0)], -1)


def _arm_totals(code: Tensor, signal: Tensor) -> Tensor:
    arms = torch.cat([(code < 0).all(-1, keepdim=True), code > 0], -1)
    counted = arms & signal.isfinite()[..., None]
    return torch.cat([counted.to(signal.dtype), torch.where(counted, signal[..., None], 0)], -1)
