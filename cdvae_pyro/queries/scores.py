"""Doubly robust averages of a contrast between arms, with standard errors clustered by unit."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.terms.contrasts import Setting

Target = Literal["all", "treated", "overlap"]
Scale = Literal["difference", "ratio"]


class Average(NamedTuple):
    """An estimate, its standard error, and the degrees of freedom of that."""

    estimate: float
    se: float
    freedom: float


#: The terms of a ratio of two sums over rows.
Ratio = tuple[np.ndarray, np.ndarray]


class Terms(NamedTuple):
    """An average as a function of some ratios, and what says how far a bias would move it."""

    #: Each row's unit or, if there are any, its cluster.
    unit: np.ndarray
    ratios: list[Ratio]
    #: Each row's outcome less its expectation, and its :meth:`HeldOut.selection`.
    residual: np.ndarray
    selection: np.ndarray
    #: The Riesz representer: to move the outcomes by d moves the average by mean(weight * d).
    weight: np.ndarray
    #: The average's own contrast of that weight, whose mean is that of its square.
    reach: np.ndarray
    combine: Callable = sum
    #: A unit's variance goes with this power of its denominators.
    power: int = 2

    @property
    def adjustment(self) -> float:
        """How far allowing for lasting confounding has moved the average."""
        return -float(self.weight @ self.selection[:, :1].sum(1)) / len(self.weight)

    @property
    def variances(self) -> list[Ratio]:
        """The mean squares of the residuals and, debiased where that is possible, the weights."""
        debiased, ones = 2 * self.reach - self.weight**2, np.ones(len(self.unit))
        plausible = debiased.mean() > self.reach.mean() / 2
        return [(self.residual**2, ones), (debiased if plausible else self.reach, ones)]

    def against(self, other: Terms, zero: float | None = None) -> Terms:
        """This mean less another. Given the outcome's ``zero``, the log of their ratio instead."""
        count, pair = len(self.ratios), (self, other)

        def linked(mean: np.ndarray) -> np.ndarray:
            return mean if zero is None else np.log(np.where(mean > zero, mean - zero, np.nan))

        a, b = (1.0 if zero is None else np.exp(-linked(x.combine(x._wholes))) for x in pair)
        return self._replace(
            ratios=self.ratios + other.ratios,
            weight=a * self.weight - b * other.weight,
            reach=a**2 * self.reach + b**2 * other.reach,
            combine=lambda x: linked(self.combine(x[:count])) - linked(other.combine(x[count:])),
        )

    @property
    def _wholes(self) -> list[float]:
        return [tops.sum() / max(bottoms.sum(), 1e-300) for tops, bottoms in self.ratios]

    def average(self, bias: float = 0.0) -> Average:
        """The average plus ``bias`` times the root of both variances, with the jackknife's error.

        A unit that carries much of the weight hides its own residual from any other error. The
        fewer units carry a ratio, the fewer the degrees of freedom (Satterthwaite).
        """
        cluster, wholes, withouts, carriers = (
            np.unique(self.unit, return_inverse=True)[1],
            [],
            [],
            [],
        )
        for pair in self.ratios + (self.variances if bias else []):
            tops, bottoms = (np.bincount(cluster, terms) for terms in pair)
            wholes.append(tops.sum() / max(bottoms.sum(), 1e-300))
            withouts.append((tops.sum() - tops) / (bottoms.sum() - bottoms).clip(min=1e-300))
            sizes = bottoms**self.power
            carriers.append(sizes.sum() ** 2 / max(float(sizes @ sizes), 1e-300))
        count, units = len(self.ratios), cluster.max() + 1
        estimate, others = (
            self.combine(x[:count]) + (bias and bias * np.sqrt(abs(x[-2] * x[-1])))
            for x in (wholes, withouts)
        )
        doubts = self.weight @ self.selection[:, 1:] / len(self.weight)
        variance = np.square(others - estimate).sum() * (units - 1) / units + doubts @ doubts
        return Average(float(estimate), math.sqrt(variance), max(min(carriers[:count]) - 1, 1))


def too_few(unit: np.ndarray, rows: dict[str, np.ndarray]) -> str:
    """Why these rows allow no average, or nothing. One unit cannot show how units differ."""
    if len(np.unique(unit)) == 1:
        return "all supported rows belong to one unit, and errors are taken between units"
    for name, own in rows.items():
        if (units := len(np.unique(unit[own]))) < 2:
            return f"{('no unit has', 'only one unit has')[units]} a supported row {name}"
    return ""


class Scores(NamedTuple):
    """What an average is made from, for each complete row. Outcomes are in the model's units."""

    unit: np.ndarray
    supported: np.ndarray
    outcome: np.ndarray
    selection: np.ndarray
    #: For each side: whether the row had it, the outcome expected under it, and its propensity.
    received: np.ndarray  # (row, side)
    expected: np.ndarray
    propensity: np.ndarray

    @staticmethod
    def columns(part: HeldOut, sides: tuple[Setting, ...]) -> list[Tensor]:
        """The last three fields, ``(unit, time, side)``.

        A treatment that a side leaves as observed is conditioned on, as a covariate is.
        """
        kind, natural, found = part.propensity.kind, part.batch.treatment, []
        for side in sides:
            value = side.of(kind, natural)
            chance = part.propensity.given_the_rest(value, side.changed)
            had = kind.split(value == natural).all(-1)
            found.append((had, part.expected(part.decoded.arm(value))[0], chance[0]))
        return [torch.stack(own, -1) for own in zip(*found, strict=True)]

    def take(self, rows: np.ndarray) -> Scores:
        """Some of the rows."""
        return Scores(*(column[rows] for column in self))

    def obstacle(self, names: tuple[str, ...]) -> str:
        """Why the supported rows allow no average between the sides so named, or nothing."""
        had = zip(names[::-1], self.received[self.supported].T[::-1], strict=True)
        return too_few(self.unit[self.supported], {f"in arm {name!r}": rows for name, rows in had})

    def count(self, target: Target) -> int:
        """How many rows an average is over."""
        return int((self.supported & (self.received[:, 0] | (target != "treated"))).sum())

    def terms(self, target: Target) -> Terms:
        """The average over the supported rows, if they meet no :meth:`obstacle`.

        For ``"all"`` and ``"treated"`` this is the outcome model's mean effect plus each side's
        inverse-propensity mean residual, and is right if either model is. For ``"overlap"`` it
        regresses the outcome's residual on the treatment's, and the propensity defines the target.
        """
        if target != "overlap":
            return Terms.against(*self.means(target))
        unit, y, known, ((w1, w0), (m1, m0), (e1, e0)) = self._supported()
        e = e1 / (e1 + e0).clip(min=1e-30)
        contrast = (w1 + w0) * (w1 - e)
        weight = contrast / np.mean(contrast**2)
        ratio = contrast * (y - m0 - e * (m1 - m0)), contrast**2
        return Terms(unit, [ratio], *known, weight, np.full(len(y), np.mean(weight**2)))

    def means(self, target: Target) -> tuple[Terms, Terms]:
        """The mean outcome under each side, among all supported rows or the treated ones."""
        unit, y, known, ((w1, w0), (m1, m0), (e1, e0)) = self._supported()
        # Bounds that keep one row from carrying an arm, and that vanish as the rows grow.
        margin = 5 / (math.sqrt(len(y)) * math.log(len(y) + 1))
        least1, least0 = (min(margin, w.mean() / 2) for w in (w1, w0))
        e1, e0 = e1.clip(least1, 1 - least0), e0.clip(least0, 1 - least1)
        population, up, down = np.ones_like(w1), 1 / e1, 1 / e0
        if target == "treated":
            population, up, down = w1, population, e1 / e0

        def side(w: np.ndarray, m: np.ndarray, odds: np.ndarray) -> Terms:
            odds = odds / np.mean(w * odds)
            ratios = [(m * population, population), ((y - m) * w * odds, w * odds)]
            return Terms(unit, ratios, *known, w * odds, odds * population / population.mean())

        return side(w1, m1, up), side(w0, m0, down)

    def _supported(self) -> tuple[np.ndarray, np.ndarray, Ratio, list[np.ndarray]]:
        """Those rows' units and outcomes, their residuals and selection, and the last fields."""
        unit, _, y, selection, *sides = self.take(self.supported)
        (w1, w0), (m1, m0), _ = sides = [column.T.astype(np.float64) for column in sides]
        # Rows in neither arm have no residual here, and the others stand for them.
        errors = ((y - m1) * w1 + (y - m0) * w0) / math.sqrt(np.mean(w1 + w0))
        return unit, y, (errors, selection), sides
