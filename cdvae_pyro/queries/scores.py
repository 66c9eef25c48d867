"""Doubly robust averages of a contrast between arms, with standard errors clustered by unit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.terms.contrasts import Setting

Target = Literal["all", "treated", "overlap"]


class Average(NamedTuple):
    """An estimate, its standard error, and the degrees of freedom of that."""

    estimate: float
    se: float
    freedom: float


#: The terms of a ratio of two sums over rows.
Ratio = tuple[np.ndarray, np.ndarray]


def jackknife(
    unit: np.ndarray, ratios: list[Ratio], combine: Callable = sum, power: int = 2
) -> Average:
    """A function of some ratios, with the jackknife's error over units.

    A unit that carries much of the weight hides its own residual from any other error. The fewer
    units carry a ratio, the fewer the degrees of freedom (Satterthwaite). A unit's variance goes
    with this ``power`` of its denominator.
    """
    cluster, wholes, withouts, carriers = np.unique(unit, return_inverse=True)[1], [], [], []
    for tops, bottoms in ([np.bincount(cluster, terms) for terms in pair] for pair in ratios):
        wholes.append(tops.sum() / max(bottoms.sum(), 1e-300))
        withouts.append((tops.sum() - tops) / (bottoms.sum() - bottoms).clip(min=1e-300))
        carriers.append((bottoms**power).sum() ** 2 / max((bottoms ** (2 * power)).sum(), 1e-300))
    estimate, units = combine(wholes), cluster.max() + 1
    variance = np.square(combine(withouts) - estimate).sum() * (units - 1) / units
    return Average(float(estimate), math.sqrt(variance), max(min(carriers) - 1, 1))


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

    def average(self, target: Target) -> Average:
        """The average over the supported rows, if they meet no :meth:`obstacle`.

        For ``"all"`` and ``"treated"`` this is the outcome model's mean effect plus each side's
        inverse-propensity mean residual, and is right if either model is. For ``"overlap"`` it
        regresses the outcome's residual on the treatment's, and the propensity defines the target.
        """
        unit, _, y, *sides = self.take(self.supported)
        (w1, w0), (m1, m0), (e1, e0) = (column.T.astype(np.float64) for column in sides)
        if target == "overlap":
            e = e1 / (e1 + e0).clip(min=1e-30)
            contrast = (w1 + w0) * (w1 - e)
            return jackknife(unit, [(contrast * (y - m0 - e * (m1 - m0)), contrast**2)])
        # Bounds that keep one row from carrying an arm, and that vanish as the rows grow.
        margin = 5 / (math.sqrt(len(y)) * math.log(len(y) + 1))
        least1, least0 = (min(margin, w.mean() / 2) for w in (w1, w0))
        e1, e0 = e1.clip(least1, 1 - least0), e0.clip(least0, 1 - least1)
        population, to_treated, to_untreated = np.ones_like(w1), w1 / e1, w0 / e0
        if target == "treated":
            population, to_treated, to_untreated = w1, w1, e1 * to_untreated
        terms = (m1 - m0, population), (y - m1, to_treated), (m0 - y, to_untreated)
        return jackknife(unit, [(values * weights, weights) for values, weights in terms])
