"""Which rows the training data can speak for."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.models.assignment import Propensity
from cdvae_pyro.terms import SAMPLE_ROWS, Batch, Covariates, OutcomeLags, Records
from cdvae_pyro.terms.covariates import SMALLEST_INDICATOR_SCALE
from cdvae_pyro.terms.inputs import Inputs
from cdvae_pyro.terms.treatment import arms

#: An arm is all but absent from a group if it has fewer rows than this while under a tenth of it,
#: or if its share is below NEGLIGIBLE_SHARE.
FEWEST_ROWS, NEGLIGIBLE_SHARE = 5, 1e-3
#: A period lacks an arm if it has none and chance would explain that less often than this.
SURPRISE = 0.02
#: No row is set aside for its propensity while each arm's chance is above this.
SAFE_PROPENSITY = 0.1
#: A shorter run of rows without an arm is what a small chance produces anyway.
SHORTEST_RUN = 50
#: How much worse a row may be predicted for want of an earlier outcome, and still be adjusted.
WORST_FIRST_SPREAD = 2.5


@dataclass(frozen=True)
class CommonSupport:
    """Where each arm occurs, by period, previous treatment and propensity.

    Rare is not absent: a 2% chance of switching over thousands of rows is support. The rule reads
    only a row's history, never its own treatment or outcome.
    """

    #: Whether the arm occurs in that period after that previous arm, the last of which is unknown.
    #: Periods that training never saw are like the latest.
    occurs: Tensor  # (period + 1, previous, arm)
    #: The log odds of the arm below which it all but never occurs.
    least: Tensor  # (previous, arm)
    #: Whether rows with no earlier outcome can be adjusted. They cannot where the outcome is so
    #: persistent that nearly all of what sets it, and perhaps the treatment, is then unseen.
    adjusts_first: bool
    #: The training range of each covariate and of the previous outcome, widened by its own width on
    #: either side. Other inputs are unbounded.
    reach: Tensor  # (2, input)

    @classmethod
    @torch.no_grad()
    def learn(cls, records: Records, propensity: Propensity) -> Self:
        """Count the arms in a training panel."""
        sample, extremes, values = [], [], records.encoding.treatment.values
        for units in records.chunks(SAMPLE_ROWS // 4, records.sample()):
            batch = records.batch(units)
            columns = _log_odds(batch, propensity), _arm(batch.previous_treatment), batch.treatment
            sample.append([column[batch.observed] for column in columns])
            extremes.append(torch.stack(batch.inputs[batch.present].aminmax(dim=0)))
        log_odds, previous, treatment = map(torch.cat, zip(*sample, strict=True))
        least = [
            [_least_log_odds(log_odds[rows, i], treatment[rows] == v) for i, v in enumerate(values)]
            for rows in (previous == state for state in range(len(values) + 1))
        ]
        scale = records.encoding.outcome
        return cls(
            occurs=torch.from_numpy(_occurs(_counts(records))),
            least=torch.tensor(least),
            adjusts_first=scale.first_spread <= WORST_FIRST_SPREAD * scale.spread,
            reach=_reach(torch.cat(extremes), records.encoding.inputs),
        )

    def arms(self, batch: Batch, propensity: Propensity) -> Tensor:
        """Whether each arm occurs among rows like each of these, ``(..., unit, time, arm)``."""
        state = _arm(batch.previous_treatment)
        likely = _log_odds(batch, propensity) >= self.least[state]
        adjusted = ~batch.first[..., None] | self.adjusts_first
        near = (batch.inputs >= self.reach[0]) & (batch.inputs <= self.reach[1])
        return self.occurs[batch.period, state] & likely & adjusted & near.all(-1, keepdim=True)

    @torch.no_grad()
    def by_row(
        self, records: Records, propensity: Propensity, units: np.ndarray | None
    ) -> np.ndarray:
        """:meth:`arms` for a panel's sorted rows, ``(row, arm)``; False outside any ``units``."""
        result = torch.zeros(len(records.panel), self.least.shape[-1], dtype=torch.bool)
        for chunk in records.chunks(SAMPLE_ROWS // 4, units):
            batch, (rows, present) = records.batch(chunk), records.rows(chunk)
            result[rows[present]] = self.arms(batch, propensity)[present]
        return result.numpy()


def _arm(code: Tensor) -> Tensor:
    """The index of each coded treatment's arm, which for a blank is the number of arms."""
    member = arms(code)
    return member.shape[-1] - (member * torch.arange(member.shape[-1], 0, -1)).sum(-1)


def _log_odds(batch: Batch, propensity: Propensity) -> Tensor:
    """Each arm's log odds, averaged over the members unless the rows are one member's draws."""
    found = propensity.predictor(batch)
    return propensity.treatment.log_odds(found if batch.present.dim() > 2 else found.mean(0))


def _reach(values: Tensor, inputs: Inputs) -> Tensor:
    low, high = values.aminmax(dim=0)
    width = torch.full_like(low, torch.finfo(low.dtype).max / 2)
    bounded = inputs.positions(Covariates) + inputs.positions(OutcomeLags, column=0)
    # An indicator whose rarer value the sample missed has no width, and is no outlier.
    width[bounded] = (high - low)[bounded].clamp(min=1 / SMALLEST_INDICATOR_SCALE + 0.01)
    # Rounded outward, because the extremes are single rows' values.
    return torch.stack([(low - width).floor(), (high + width).ceil()])


def _counts(records: Records) -> np.ndarray:
    """The number of complete rows, ``(period, previous, arm)``."""
    panel, kind, complete = records.panel, records.encoding.treatment, records.panel.complete
    arm, size = _arm(kind.code(records.treatment)).numpy(), len(kind.values)
    previous, shape = np.roll(arm, 1), (records.encoding.calendar.periods + 1, size + 1, size)
    previous[panel.starts[:-1]] = size
    cells = [x[complete] for x in (records.period.numpy(), previous, arm)]
    return np.bincount(np.ravel_multi_index(cells, shape), None, math.prod(shape)).reshape(shape)


def _occurs(counts: np.ndarray) -> np.ndarray:
    """From ``(period, previous, arm)`` counts to whether each arm is present in each cell."""
    totals = counts.sum(0)
    share = totals / totals.sum(-1, keepdims=True).clip(min=1)
    overall = ((totals >= FEWEST_ROWS) | (share >= 0.1)) & (share >= NEGLIGIBLE_SHARE)
    # A blank previous treatment that training never met is no worse than those it stands for.
    if not totals[-1].any():
        overall[-1] = overall[:-1].all(0)
    occurs = overall & ~_missing(counts) & ~_missing(counts.sum(1, keepdims=True))

    # A period with nothing to count, such as today's, is like the latest one that had something.
    latest = np.maximum.accumulate(np.where(counts.sum((1, 2)), np.arange(len(counts)), 0))
    return occurs[latest]


def _missing(counts: np.ndarray) -> np.ndarray:
    """Cells with none of an arm, where its rate in the periods that have it makes that no fluke."""
    sizes = counts.sum(-1, keepdims=True)
    rate = counts.sum(0) / (sizes * (counts > 0)).sum(0).clip(min=1)
    return (counts == 0) & ((1 - rate) ** sizes < SURPRISE)


def _least_log_odds(log_odds: Tensor, in_arm: Tensor) -> float:
    """The highest cut below which an arm's share of the rows is negligible."""
    ordered, order = log_odds.sort()
    size = torch.arange(1, len(order) + 1)
    absent = in_arm[order].cumsum(0) <= NEGLIGIBLE_SHARE * size
    absent &= (ordered < math.log(SAFE_PROPENSITY / (1 - SAFE_PROPENSITY))) & (size >= SHORTEST_RUN)
    if not absent.any():
        return -math.inf
    return float(ordered[absent][-1]) + 1e-4
