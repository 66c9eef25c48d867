"""Which rows the training data can speak for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.coding import SMALLEST_INDICATOR_SCALE
from cdvae_pyro.data.tensors.features import Features
from cdvae_pyro.data.tensors.records import SAMPLE_ROWS, Records
from cdvae_pyro.models.propensity import Propensity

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

    Attributes
    ----------
    occurs : ``(period + 1, previous, arm)``
        Whether the arm occurs in that period after that previous treatment (untreated, unknown,
        treated). Periods that training never saw are like the latest.
    least : ``(previous, arm)``
        The log odds of the arm below which it all but never occurs.
    adjusts_first
        Whether rows with no earlier outcome can be adjusted. They cannot where the outcome is so
        persistent that nearly all of what sets it, and perhaps the treatment, is then unseen.
    reach : ``(2, input)``
        The training range of each covariate and of the previous outcome, widened by its own width
        on either side. Other inputs are unbounded.
    """

    occurs: Tensor
    least: Tensor
    adjusts_first: bool
    reach: Tensor

    @classmethod
    @torch.no_grad()
    def learn(cls, records: Records, propensity: Propensity) -> CommonSupport:
        """Count the arms in a training panel."""
        sample, extremes = [], []
        for units in records.chunks(SAMPLE_ROWS // 4, records.sample()):
            batch = records.batch(units)
            columns = [propensity(batch).mean(0), batch.previous_treatment + 1, batch.treatment]
            sample.append(torch.stack(columns)[:, batch.observed])
            extremes.append(torch.stack(batch.inputs[batch.present].aminmax(dim=0)))
        log_odds, state, treated = torch.cat(sample, 1)
        least = [
            [
                _least_log_odds(sign * log_odds[state == s], treated[state == s] == arm)
                for arm, sign in enumerate((-1, 1))
            ]
            for s in range(3)
        ]
        scale = records.encoding.outcome
        return cls(
            occurs=torch.from_numpy(_occurs(_counts(records))),
            least=torch.tensor(least),
            adjusts_first=scale.first_spread <= WORST_FIRST_SPREAD * scale.spread,
            reach=_reach(torch.cat(extremes), records.encoding.features),
        )

    def arms(self, batch: Batch, log_odds: Tensor) -> Tensor:
        """Whether each arm occurs among rows like each of these, ``(unit, time, arm)``."""
        state = batch.previous_treatment.long() + 1
        likely = torch.stack([-log_odds, log_odds], -1) >= self.least[state]
        adjusted = ~batch.first[..., None] | self.adjusts_first
        near = (batch.inputs >= self.reach[0]) & (batch.inputs <= self.reach[1])
        return self.occurs[batch.period, state] & likely & adjusted & near.all(-1, keepdim=True)

    @torch.no_grad()
    def by_row(self, records: Records, propensity: Propensity) -> np.ndarray:
        """:meth:`arms` for a whole panel in its sorted order, ``(row, arm)``."""
        result = torch.empty(len(records.panel), 2, dtype=torch.bool)
        for units in records.chunks(SAMPLE_ROWS // 4):
            batch, (rows, present) = records.batch(units), records.rows(units)
            result[rows[present]] = self.arms(batch, propensity(batch).mean(0))[present]
        return result.numpy()


def _reach(inputs: Tensor, features: Features) -> Tensor:
    low, high = inputs.aminmax(dim=0)
    width = torch.full_like(low, torch.finfo(low.dtype).max / 2)
    bounded = features.positions("covariates") + features.positions("outcomes")[:1]
    # An indicator whose rarer value the sample missed has no width, and is no outlier.
    width[bounded] = (high - low)[bounded].clamp(min=1 / SMALLEST_INDICATOR_SCALE + 0.01)
    return torch.stack([low - width, high + width])


def _counts(records: Records) -> np.ndarray:
    """The number of complete rows, ``(period, previous, arm)``."""
    panel, shape = records.panel, (records.encoding.calendar.periods + 1, 3, 2)
    previous = np.nan_to_num(2 * np.roll(panel.treatment, 1), nan=1).astype(np.int8)
    previous[panel.starts[:-1]] = 1
    cell = np.ravel_multi_index((records.period.numpy(), previous, panel.treatment == 1), shape)
    return np.bincount(cell[panel.complete], minlength=math.prod(shape)).reshape(shape)


def _occurs(counts: np.ndarray) -> np.ndarray:
    """From ``(period, previous, arm)`` counts to whether each arm is present in each cell."""
    totals = counts.sum(0)
    share = totals / totals.sum(-1, keepdims=True).clip(min=1)
    overall = ((totals >= FEWEST_ROWS) | (share >= 0.1)) & (share >= NEGLIGIBLE_SHARE)
    # A blank previous treatment that training never met is no worse than the two it stands for.
    if not totals[1].any():
        overall[1] = overall[0] & overall[2]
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
