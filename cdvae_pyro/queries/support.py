"""Which rows the training data can speak for: those among whose like each arm occurs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from cdvae_pyro.models.assignment import Propensity
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Covariates, Encoding, OutcomeLags, Records
from cdvae_pyro.terms.contrasts import Setting
from cdvae_pyro.terms.covariates import SMALLEST_INDICATOR_SCALE
from cdvae_pyro.terms.terms import NormalScores, Trend

#: Where a tail may be cut, in standard deviations or log odds. No cut is then a row's own value.
CUTS = np.linspace(-8, 8, 513)
#: How much worse a row may be predicted for want of an earlier outcome, and still be adjusted.
WORST_FIRST_SPREAD = 2.5


def lacks(count: np.ndarray, rows: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The rule: whether an arm is all but absent from some rows, and not by chance.

    Rare is not absent, so the share that counts as none falls as the rows grow: 1% of a hundred,
    and 0.1% of ten thousand.
    """
    found = (count < np.sqrt(rows) / 10) & (count < expected)
    found[found] = pdtr(count[found], expected[found]) < 0.02
    return found


@dataclass(frozen=True)
class CommonSupport:
    """The regions that :func:`lacks` an arm, among rows with each previous treatment.

    A region is all of those rows, one period's, or a tail of the propensity, a covariate, the
    previous outcome or time. It is defined by a row's history, never its treatment or outcome.
    With several treatments, an arm is a cell: one combination of theirs.
    """

    #: Whether the arm occurs in that period after that previous arm, the last of which is unknown.
    #: Periods that training never saw are like the latest.
    occurs: Tensor  # (period + 1, previous, arm)
    #: The columns whose tails may be cut off, after the arm's own log odds: each a sum of inputs.
    #: The sum of a category's indicators is lowest at its first level, which has none of its own.
    columns: tuple[tuple[int, ...], ...]
    cuts: Tensor  # (previous, 2, arm, column)
    #: The training range of each covariate and of the previous outcome, widened by its own width on
    #: either side, or tenfold under a log link. No arm occurs beyond. Other inputs are unbounded.
    reach: Tensor  # (2, input)
    #: Whether rows with no earlier outcome can be adjusted. They cannot where the outcome is so
    #: persistent that nearly all of what sets it, and perhaps the treatment, is then unseen;
    #: unless that was randomised, or is fixed for each unit and so chosen nowhere else.
    adjusts_first: bool
    #: For each dose, how far below and above the propensity's centre it occurs, in its spreads.
    surprises: tuple[tuple[float, float], ...]
    #: Some scores of a dose. Doses up to each, and doses above it, are cut off as an arm is.
    levels: Tensor  # (level,)
    dose_cuts: tuple[Tensor, ...]  # each (side, level, 2, column)

    @classmethod
    @torch.no_grad()
    def learn(cls, records: Records, propensity: Propensity) -> Self:
        """Count the arms in a training panel."""
        # Rows that one decision gave their treatment say no more than one would.
        encoding, alike = records.encoding, records.shared_treatment
        occurs, extremes = _occurs(np.ceil(_counts(records) / alike)), []
        at, scale, size = encoding.inputs.positions, encoding.outcome, occurs.shape[-1]
        watched = at(Covariates, NormalScores, Trend) + at(OutcomeLags, column=0)
        spans = [range(span.start, span.stop) for c, span in encoding.spans() if c.width > 1]
        sums = [tuple(i for j in span for i in at(Covariates, column=j)) for span in spans]
        columns, kind, seen, errors = (*((i,) for i in watched), *sums), encoding.treatment, [], []
        dosed, levels = [], torch.linspace(-2.5, 2.5, 41)
        for units in records.chunks(CHUNK_ROWS, records.sample()):
            batch = records.batch(units)
            law = _law(batch, propensity)
            complete = batch.observed & encoding.available(batch.covariates)
            extremes.append(torch.stack(batch.inputs[batch.present].aminmax(dim=0)))
            values = torch.cat([_log_odds(law), _sums(batch, columns)], -1)[complete].nan_to_num()
            bins = ((values - CUTS[0]) / (CUTS[1] - CUTS[0]) + 1).clamp(0, len(CUTS)).short()
            arms = kind.coded_cell(batch.previous_treatment), kind.cell(batch.treatment)
            seen.append([bins, *(x[complete] for x in (*arms, batch.period))])
            doses = law.surprises(batch.treatment)
            given = [(complete & d.given(own), d.score(own), z) for d, own, z, _ in doses]
            errors.append([z[rows] for rows, _, z in given])
            dosed.append([(bins[rows[complete], size:], s[rows]) for rows, s, _ in given])
        bins, previous, received, period = (torch.cat(x).numpy() for x in zip(*seen, strict=True))
        shape, cuts = (2, size + 1, 1 + len(columns), len(CUTS) + 1), []
        for arm in range(size):
            # The rows not yet set aside, without the arm and with it, between any two cuts.
            rows, own = occurs[period, previous, arm], [arm, *range(size, size + len(columns))]
            cells = ((received == arm) * (size + 1) + previous)[rows, None] * len(own)
            cells = (cells + np.arange(len(own))) * shape[-1] + bins[rows][:, own]
            counts = np.bincount(cells.ravel(), None, math.prod(shape)).reshape(shape)
            cuts.append(_both_tails(counts / alike))
        designed = encoding.fixed or encoding.columns.probability is not None
        return cls(
            torch.from_numpy(occurs),
            columns,
            torch.tensor(np.stack(cuts, 2)).float(),
            _reach(torch.cat(extremes), encoding),
            # A hurdle's rows have no earlier amount for as long as they are zero.
            designed
            or scale.link.hurdle
            or scale.first_spread <= WORST_FIRST_SPREAD * scale.spread,
            tuple(_extent(torch.cat(own)) for own in zip(*errors, strict=True)),
            levels,
            tuple(_dose_cuts(own, levels, alike) for own in zip(*dosed, strict=True)),
        )

    def outcomes(self, encoding: Encoding) -> tuple[float, float]:
        """Linked outcomes just beyond the reach, where simulated ones stop as they feed back."""
        inputs = encoding.inputs
        if not (lag := inputs.positions(OutcomeLags, column=0)):
            return -math.inf, math.inf
        beyond = self.reach[:, lag[0]] + torch.tensor([-0.01, 0.01])
        low, high = (inputs.centre[lag] + inputs.scale[lag] * beyond).tolist()
        return low, high


@dataclass(frozen=True)
class Judge:
    """Says of any treatments whether they occur among rows like each of a batch's."""

    support: CommonSupport
    batch: Batch
    propensity: Propensity

    def all(self, settings: Sequence[Setting], natural: Tensor) -> Tensor:
        """Whether every setting of these treatments does, ``(..., unit, time)``."""
        kind = self.propensity.treatment
        return reduce(torch.logical_and, (self(s.of(kind, natural), s.changed) for s in settings))

    def __call__(self, treatment: Tensor, changed: Tensor) -> Tensor:
        """A blank may be any treatment. A dose is judged only where it is ``changed``."""
        kind, blank = self.propensity.treatment, treatment.isnan()
        treatment, blank = treatment.where(~blank, kind.typical), kind.split(blank)
        found = self._arms
        for i, (column, own) in enumerate(
            zip(kind.columns, kind.split(treatment).unbind(-1), strict=True)
        ):
            found = found & ((column.arm(own)[..., None] == kind.cells[:, i]) | blank[..., i, None])
        untreated = ((kind.split(treatment) == 0) | blank).all(-1)
        found = found.any(-1) & (self.available | untreated)
        if kind.doses and changed[..., list(kind.doses)].any():
            limits = self.support.surprises, self._scores
            doses = zip(kind.doses, self._law.surprises(treatment), *limits, strict=True)
            for i, (dose, own, z, _), (low, high), (floor, ceiling) in doses:
                judged, score = changed[..., i] & ~blank[..., i] & dose.given(own), dose.score(own)
                usual = (z >= low) & (z <= high) & (score > floor) & (score <= ceiling)
                found = found & (~judged | (dose.occurs(own) & usual))
        return found

    @cached_property
    def _scores(self) -> list[tuple[Tensor, Tensor]]:
        """For each dose, the scores between which it occurs in every tail that a row is in."""
        support, found = self.support, []
        for cuts in support.dose_cuts:
            lacking = torch.zeros(*self.batch.inputs.shape[:-1], *cuts.shape[:2], dtype=torch.bool)
            for k in _cut_columns(cuts):
                values = _sums(self.batch, support.columns[k : k + 1])[..., None]
                lacking |= (values < cuts[..., 0, k]) | (values > cuts[..., 1, k])
            floor = support.levels.where(lacking[..., 0, :], -torch.inf).amax(-1)
            found.append((floor, support.levels.where(lacking[..., 1, :], torch.inf).amin(-1)))
        return found

    @cached_property
    def available(self) -> Tensor:
        """Whether treatment is possible in each row."""
        return self.propensity.encoding.available(self.batch.covariates)

    @cached_property
    def _law(self) -> TreatmentLaw:
        return _law(self.batch, self.propensity)

    @cached_property
    def _arms(self) -> Tensor:
        """Whether each arm occurs, ``(..., unit, time, arm)``."""
        support, batch = self.support, self.batch
        bounded = (support.reach[1] < 1e30).nonzero()[:, 0]
        near = ((x := batch.read(bounded)) == x.clamp(*support.reach[:, bounded])).all(-1)
        adjusted = ~batch.first | support.adjusts_first
        chances = self.propensity.encoding.chances(batch)
        found = self._regions() if chances is None else chances > 0
        return (found | ~self.available[..., None]) & (near & adjusted)[..., None]

    def _regions(self) -> Tensor:
        """Whether each arm occurs in all the regions that a row is in."""
        support, batch = self.support, self.batch
        previous = self.propensity.treatment.coded_cell(batch.previous_treatment)
        found = support.occurs[batch.period, previous]
        for k in _cut_columns(support.cuts):
            values = _sums(batch, support.columns[k - 1 : k]) if k else _log_odds(self._law)
            low, high = support.cuts[..., k][previous].unbind(-2)
            found = found & (values >= low) & (values <= high)
        return found


def _cut_columns(cuts: Tensor) -> list[int]:
    """The columns that are cut anywhere, which are usually few."""
    return cuts.isfinite().flatten(0, -2).any(0).nonzero()[:, 0].tolist()


def _law(batch: Batch, propensity: Propensity) -> TreatmentLaw:
    """The members' mean propensity, unless rows are draws."""
    each = propensity.predictor(batch)
    return TreatmentLaw(propensity.treatment, each if batch.present.dim() > 2 else each.mean(0))


def _log_odds(law: TreatmentLaw) -> Tensor:
    """Each arm's against all others, ``(..., arm)``."""
    chances = law.log_chances.double()
    return (chances - (-chances.expm1()).clamp(min=1e-30).log()).float().movedim(0, -1)


def _sums(batch: Batch, columns: tuple[tuple[int, ...], ...]) -> Tensor:
    sums = [reduce(torch.add, (batch.inputs[..., i] for i in column)) for column in columns]
    return torch.stack(sums, -1) if sums else batch.inputs[..., :0]


def _extent(errors: Tensor) -> tuple[float, float]:
    """The range beyond which there are as few errors as :func:`lacks` takes for none."""
    share = 0.1 / math.sqrt(len(errors) + 1)
    low, high = np.quantile(errors.numpy(), [share, 1 - share]) if len(errors) else (0, 0)
    return math.floor(8 * low) / 8, math.ceil(8 * high) / 8


def _dose_cuts(chunks: Sequence[tuple[Tensor, Tensor]], levels: Tensor, alike: float) -> Tensor:
    """From the ``(row, column)`` bins and the scores of the rows that had a dose."""
    bins, scores = map(torch.cat, zip(*chunks, strict=True))
    shape = len(levels) + 1, 1, bins.shape[1], len(CUTS) + 1
    cells = torch.bucketize(scores, levels)[:, None] * shape[2] + torch.arange(shape[2])
    counts = np.bincount((cells * shape[3] + bins).flatten(), None, math.prod(shape))
    *below, every = counts.reshape(shape).cumsum(0) / alike
    sides = [np.stack([every - own, own]) for own in below]
    cuts = [[_both_tails(own[::way])[0] for own in sides] for way in (1, -1)]
    return torch.tensor(np.array(cuts)).float()


def _reach(values: Tensor, encoding: Encoding) -> Tensor:
    (low, high), inputs = values.aminmax(dim=0), encoding.inputs
    width = torch.full_like(low, torch.finfo(low.dtype).max / 2)
    lag = inputs.positions(OutcomeLags, column=0)
    bounded = inputs.positions(Covariates) + lag
    # An indicator whose rarer value the sample missed has no width, and is no outlier.
    width[bounded] = (high - low)[bounded].clamp(min=1 / SMALLEST_INDICATOR_SCALE + 0.01)
    if encoding.outcome.link.exponential:
        width[lag] = math.log(10) / inputs.scale[lag]
    # Rounded outward, because the extremes are single rows' values.
    return torch.stack([(low - width).floor(), (high + width).ceil()])


def _counts(records: Records) -> np.ndarray:
    """The number of complete rows in which treatment was available, ``(period, previous, arm)``."""
    panel, kind = records.panel, records.encoding.treatment
    complete = panel.complete & panel.available
    arm, size = kind.coded_cell(kind.code(records.treatment)).numpy(), len(kind.cells)
    previous, shape = np.roll(arm, 1), (records.encoding.calendar.periods + 1, size + 1, size)
    previous[panel.starts[:-1]] = size
    cells = [x[complete] for x in (records.period.numpy(), previous, arm)]
    return np.bincount(np.ravel_multi_index(cells, shape), None, math.prod(shape)).reshape(shape)


def _occurs(counts: np.ndarray) -> np.ndarray:
    """From ``(period, previous, arm)`` counts to whether each arm is present in each cell."""

    def absent(cells: np.ndarray) -> np.ndarray:
        """Along the first axis, against the arm's rate in the cells that have any."""
        rows = cells.sum(-1, keepdims=True)
        return lacks(cells, rows, rows * cells.sum(0) / (rows * (cells > 0)).sum(0).clip(min=1))

    totals = counts.sum(0)
    overall = ~absent(totals) & (totals > 0)
    # A blank previous treatment that training never met is no worse than those it stands for.
    overall[-1] |= overall[:-1].all(0) & ~totals[-1].any()
    occurs = overall & ~absent(counts) & ~absent(counts.sum(1, keepdims=True))
    # A period with nothing to count, such as today's, is like the latest one that had something.
    return occurs[np.maximum.accumulate(np.where(counts.sum((1, 2)), np.arange(len(counts)), 0))]


def _both_tails(counts: np.ndarray) -> np.ndarray:
    """The cuts below and above which an arm is lacking, ``(previous, 2, column)``."""
    return np.stack([_lowest(counts), -_lowest(counts[..., ::-1])], 1)


def _lowest(counts: np.ndarray) -> np.ndarray:
    """The highest cut below which an arm is lacking, ``(previous, column)``."""
    rows, count = counts.sum(0).cumsum(-1), counts[1].cumsum(-1)
    # Any confounder thins an arm out in its tails, so they are held to a fifth of its usual rate.
    tails = count, rows, rows * (count[..., -1:] / rows[..., -1:].clip(min=1)) / 5
    lacking = lacks(*tails) | lacks(*(x.sum(0, keepdims=True) for x in tails))
    return np.where(lacking[..., :-1], CUTS, -np.inf).max(-1)
