"""Fitting the transition: each covariate's kind of distribution, its terms, and their weights."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import AmortisedGuide
from cdvae_pyro.guides.standing import standing
from cdvae_pyro.inference.glm import glm, ridge, root
from cdvae_pyro.inference.stepwise import forward, grown
from cdvae_pyro.models.motion import Motion
from cdvae_pyro.models.transition import Atom, Product, Regression, Transition, design, sources
from cdvae_pyro.terms import CHUNK_ROWS, Records
from cdvae_pyro.terms.disclosure import common
from cdvae_pyro.terms.terms import Covariates, Start, Timing

#: The most values that a covariate is kept to, sources that it may bend in, and factors of noise.
FEW = 12


def learn_transition(records: Records, guide: AmortisedGuide | None = None) -> Transition:
    """Fit to a bounded sample of the pairs of consecutive rows in a training panel.

    With one member's ``guide``, covariates may follow their unit's traits. Otherwise treatments
    that follow those would seem to move them.
    """
    encoding, panel, units = records.encoding, records.panel, records.sample(2 * CHUNK_ROWS)
    rows = np.flatnonzero(np.isin(panel.unit_of_row, units))
    owners, spans = panel.unit_of_row[rows], encoding.spans()
    motions = [
        None if not c.varies else Motion("logit", (), False, False) if c.levels is not None
        else _motion(panel.covariates[c.name][rows].astype(np.float64), owners)
        for c, _ in spans
    ]  # fmt: skip
    if not any(motions):
        return Transition.still(encoding)
    before, after = _pairs(records, units, tuple(motions), guide)
    moving = [
        (k, c, span, m) for k, ((c, span), m) in enumerate(zip(spans, motions, strict=True)) if m
    ]
    signals = torch.cat([m.signal(c, after[:, span]) for _, c, span, m in moving], -1).T
    search, regressions, errors = _Search(records, before, signals), [], []
    for k, covariate, span, motion in moving:
        raw = covariate.raw(after[:, span]).T
        for column in raw:
            signal, terms = search.next(covariate.name in encoding.columns.design)
            x, now = design(terms, search.values).double(), search.values[signal].double()
            for found, error in _regressions(
                motion, x, now, signals[signal - search.first], column
            ):
                regressions.append(Regression((signal,), found[0], terms, *found[1:]))
                errors.append(error)
            if motion.link == "count":
                mean = (motion.centre + motion.scale * (now + found[1][:, 0].double() @ x)).exp()
                excess = ((column - mean) ** 2 / mean - 1).sum() / mean.sum()
                motions[k] = replace(motion, dispersion=float(excess.clamp(min=0).log1p().sqrt()))
    return Transition(tuple(motions), tuple(regressions), *_noise(errors, len(after)), None)


def _motion(values: np.ndarray, units: np.ndarray) -> Motion:
    """The kind of distribution that suits a numeric covariate's values, in its sorted rows."""
    values, units = values[known := ~np.isnan(values)], units[known]
    pairs, distinct = np.flatnonzero(np.diff(units) == 0), np.unique(values)
    if not len(pairs) or len(distinct) < 2:
        return Motion("linear", (), False, False)
    whole, steps = bool((distinct % 1 == 0).all()), np.diff(values)[pairs]
    # Age or experience takes few values in a short panel, yet goes on rising.
    few = len(distinct) <= FEW and not ((steps >= 0).all() and (steps > 0).mean() > 0.5)
    grid = distinct if np.isin(distinct, (0, 1)).all() else common(values, units) if few else ()
    plain = Motion(
        "linear", tuple(map(float, grid)) * (few and len(grid) > 1), whole, bool(distinct[0] >= 0)
    )
    if len(plain.values) == 2:
        return replace(plain, link="logit")

    def error(series: np.ndarray) -> float:
        """The variance that an autoregression leaves."""
        (now, shared), (_, then) = np.cov(series[pairs + 1], series[pairs], bias=True)
        return max(now - shared**2 / max(then, 1e-300), 1e-12 * now, 1e-300)

    def logged(link: str, lift: float) -> Motion:
        logs = np.log(values + lift)
        return Motion(link, (), whole, True, lift, float(logs.mean()), float(logs.std()))  # type: ignore[arg-type]

    if distinct[0] < 0:
        return plain
    smallest = np.quantile(values[values > 0], 0.05)
    if whole and smallest <= 2 and error(values) > 0.6 * values.mean() and distinct[0] == 0:
        return logged("count", 0.5)
    if plain.values:
        return plain
    if distinct[0] == 0:
        sticky = whole and smallest <= 2
        return (
            plain
            if sticky or np.mean(values == 0) < 0.02
            else logged("hurdle", 2.0 ** np.floor(np.log2(smallest)))
        )
    gain = math.log(error(values) / error(np.log(values))) / 2 - np.log(values[pairs + 1]).mean()
    return logged("log", 0.0) if gain > 0.02 else plain


def _pairs(
    records: Records, units: np.ndarray, motions: tuple, guide: AmortisedGuide | None
) -> tuple[Tensor, Tensor]:
    """The ``(source, pair)`` sources of some rows, and the ``(pair, column)`` covariates after."""
    encoding, found = records.encoding, []
    flags = [span.stop for c, span in encoding.spans() if c.flagged and c.varies]
    for chunk in records.chunks(CHUNK_ROWS, units):
        batch = records.batch(chunk)
        recorded, pairs = ~batch.covariates[:, 1:, flags].any(-1), batch.present[:, 1:]
        traits = None if guide is None else standing(guide, batch).mean
        values = torch.stack(sources(batch, encoding, motions, traits), -1)[:, :-1]
        regular = recorded & (batch.elapsed[:, 1:] == 1) & batch.observed[:, :-1]
        found.append((values[pairs], batch.covariates[:, 1:][pairs], regular[pairs]))
    before, after, regular = map(torch.cat, zip(*found, strict=True))
    # Pairs one step apart with nothing blank are what a plan simulates, if there are enough.
    kept = regular | (regular.sum() < min(5 * before.shape[1], len(regular) / 2))
    return before[kept].T.contiguous(), after[kept]


class _Search:
    """Finds the terms of each signal in turn. What they all need is computed once."""

    def __init__(self, records: Records, before: Tensor, after: Tensor) -> None:
        encoding, self.first = records.encoding, len(before) - len(after)
        size, kind = len(encoding.inputs), encoding.treatment
        self.values, self.changes, self.done = [*before, *after], after - before[self.first :], 0
        self.mains = [*range(size, size + len(kind.mains))]
        # Where a row stands in its record would only be extrapolated: a plan runs past the end.
        self.lines = np.array(
            [*encoding.inputs.other_than(Start, Timing), *range(size, len(before))]
        )
        lines = before[self.lines]
        self.gram, self.cross = ((x @ lines.T).double().numpy() for x in (lines, self.changes))
        self.stride = before.shape[1] // 8_000 + 1
        self.some = [values[:: self.stride].contiguous() for values in self.values]

        # A source may bend a signal if it, or its square, foretells changes, their size, or
        # how they differ with the treatment.
        fixed = [
            i for c, span in encoding.spans() if not c.varies for i in range(span.start, span.stop)
        ]
        at = [i for column in fixed for i in encoding.inputs.positions(Covariates, column=column)]
        self.pool = [*at, *encoding.previous_treatment(), *range(self.first - 3, len(before))]
        pool, changes = (
            before[self.pool, :: self.stride].clamp(-4, 4),
            self.changes[:, :: self.stride],
        )
        changes = changes - changes.mean(1, keepdim=True)
        probes = [changes, changes.abs(), *(changes * self.some[main] for main in self.mains[:2])]
        found = [_unit(probe) @ _unit(shape).T for probe in probes for shape in (pool, pool**2)]
        self.ranks = torch.stack(found).abs().amax(0).argsort(-1, descending=True)[:, :FEW].tolist()

    def next(self, designed: bool) -> tuple[int, tuple[Product, ...]]:
        """The next signal's place among the sources, and its terms.

        If it is ``designed``, those include the signals of its own row that go with it most.
        """
        k, self.done = self.done, self.done + 1
        signal, change = self.first + k, self.changes[k]
        forced = np.searchsorted(self.lines, [0, *self.mains, self.first - 3, signal]).tolist()
        total, rows = float(change.double().square().sum()), len(change)
        chosen = forward(self.gram, self.cross[k], total, rows, forced, math.log(rows + 100))
        own, same = signal + len(self.changes), []
        if designed:
            row = _unit(torch.stack(self.some[own - k : own + 1]))
            same = (own - k + (row[:-1] @ row[-1]).abs().argsort(descending=True)[:FEW]).tolist()
        terms = tuple((Atom(source),) for source in [*self.lines[chosen].tolist(), *same])
        related = (self.pool[i] for i in self.ranks[k])
        bending = list(dict.fromkeys([*self.mains, signal, *related, *same]))
        return signal, grown(terms, self.some, change[:: self.stride], bending)


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows - rows.mean(1, keepdim=True), dim=1)


def _regressions(motion: Motion, x: Tensor, now: Tensor, signal: Tensor, raw: Tensor) -> list:
    """For each output of a column: its anchoring, weights, root and spread, and any errors."""
    none = torch.zeros(len(x), 0)
    if motion.link == "count":
        fitted = glm(x * motion.scale, raw, motion.centre + motion.scale * now, torch.exp)
        return [((True, *fitted, none), None)]
    if motion.link == "logit":
        low, high = motion.values or (0, 1)
        share = ((raw - low) / (high - low)).clamp(0, 1)
        return [((False, *glm(x, share, 0 * now, torch.sigmoid), none), None)]

    some = raw > motion.lift / 1000 if motion.link == "hurdle" else torch.ones_like(raw).bool()
    if motion.link == "hurdle":
        signal = (raw.where(some, 1).log() - motion.centre) / motion.scale
    change, own = (signal - now) * some, x * some
    gram, prior = own @ x.T, ridge(len(x))  # which pulls a covariate toward staying as it is
    covariance = torch.linalg.inv(gram + prior)
    weights = covariance @ (own @ change)
    # Terms that every covariate gets are shrunk by how little they show.
    variance = (change - weights @ own).square().sum() / some.sum().clamp(min=1)
    for _ in range(4):
        penalty = (variance / weights.square().clamp(min=1e-12)).diag() * (prior == 1)
        weights = torch.linalg.solve(gram + prior.maximum(penalty), own @ change)
    errors = change - weights @ own
    # The errors' size follows the same terms, if that plainly explains them better.
    sizes = errors.abs() * some.sum() / errors.abs().sum().clamp(min=1e-30)
    spread = covariance @ (own @ sizes)
    varies = (spread @ own - 1)[some].square().sum() > (3 * len(x) + 20) * (sizes - 1)[
        some
    ].square().mean()
    errors = errors / (spread @ x).clamp(0.1, 10) if varies and sizes.any() else errors
    spread = spread[:, None].float() if varies and sizes.any() else none
    errors = errors * (len(errors) / (some.sum() - len(x)).clamp(min=some.sum() / 4 + 1)).sqrt()
    found: list = [((True, weights[:, None].float(), root(covariance), spread), errors)]
    if motion.link == "hurdle":
        found.append(((False, *glm(x, some.double(), 0 * now, torch.sigmoid), none), None))
    return found


def _noise(errors: list[Tensor | None], rows: int) -> tuple[Tensor, Tensor]:
    """The factors and the own noise of normal errors. Other outputs get a standard normal."""
    found = torch.stack([torch.zeros(rows) if own is None else own.float() for own in errors])
    covariance = (found @ found.T).double() / max(rows, 1)
    covariance += torch.tensor([own is None for own in errors]).diag()
    sizes, axes = torch.linalg.eigh(covariance)
    factors = (axes * sizes.clamp(min=0).sqrt()).T[-FEW:]
    own = (covariance.diagonal() - factors.square().sum(0)).clamp(min=0).sqrt()
    return factors.float().contiguous(), own.float()[: len(errors) * (len(errors) > FEW)]
