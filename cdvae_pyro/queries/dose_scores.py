"""Doubly robust averages under a dose, or a shift of it.

A ratio of densities is unstable, and a fixed dose has none. But outcomes are smooth in the dose, so
the weights need only be right for the curves of its basis φ. Those weights, the Riesz representer,
follow from the mean and covariance of φ under the propensity, and are the inverse propensities if
there are only a few doses. The correction is a regression of the residuals on them, which their
overall size cannot upset (Chernozhukov, Newey and Singh 2022).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.scores import Target, Terms, too_few
from cdvae_pyro.terms.contrasts import Setting


class Moments:
    """The distribution of φ in some held-out rows, which every contrast's weights share."""

    def __init__(self, part: HeldOut) -> None:
        kind = part.propensity.kind
        nodes, weights = part.propensity.quadrature()
        self.nodes, self.weights = nodes[:, 0], weights[:, 0, ..., None]
        basis = kind.basis(self.nodes)
        self.mean = (self.weights * basis).sum(0)
        apart = (basis - self.mean).movedim(0, -1)
        covariance = (apart * self.weights.movedim(0, -1)) @ apart.mT
        # Where a row's likely doses span little of a bend, the weights correct only the line.
        ridge = torch.full((len(kind.terms),), 0.02 / 4)
        ridge[: len(kind.mains)] *= min(dose.spread for dose in kind.doses.values()) ** 2 * 5
        self.inverse = torch.linalg.inv(covariance + ridge.diag())


class DoseScores(NamedTuple):
    """What an average is made from, for each complete row. Outcomes are in the model's units."""

    unit: np.ndarray
    #: Whether the row is among those averaged over. Any row's residual may correct the average.
    supported: np.ndarray
    outcome: np.ndarray
    selection: np.ndarray
    # If the sides are kept apart, the next four have a column for each.
    #: The outcome model's effect, or with one side its outcome; and its outcome as observed.
    effect: np.ndarray
    expected: np.ndarray
    #: The weight at the dose received, and the same contrast of the weights as of the outcomes.
    weight: np.ndarray
    reach: np.ndarray

    @staticmethod
    def columns(
        part: HeldOut, sides: tuple[Setting, ...], moments: Moments, among: Tensor | None
    ) -> list[Tensor]:
        """The last four fields, ``(unit, time)``, for an average over all rows or only ``among``
        those whose dose is one of these nodes of the moments."""
        kind, natural = part.propensity.kind, part.batch.treatment
        signs = list(zip((1, -1), sides, strict=False))

        def contrast(values: Tensor) -> Tensor:
            apart = (sign * (kind.basis(s.of(kind, values)) - moments.mean) for sign, s in signs)
            return sum(apart, torch.zeros(()))

        weights = moments.weights if among is None else moments.weights * among[..., None]
        slopes = (moments.inverse @ (weights * contrast(moments.nodes)).sum(0)[..., None])[..., 0]
        level = weights.sum(0)[..., 0] * (len(sides) == 1)
        weight = level + (slopes * (part.decoded.received - moments.mean)).sum(-1)
        arms = ((sign, part.decoded.arm(side.of(kind, natural))) for sign, side in signs)
        effect = sum((sign * part.expected(arm)[0] for sign, arm in arms), torch.zeros(()))
        expected = part.expected(part.decoded.observed)[0]
        return [effect, expected, weight, level + (slopes * contrast(natural)).sum(-1)]

    def take(self, rows: np.ndarray) -> DoseScores:
        """Some of the rows."""
        return DoseScores(*(column[rows] for column in self))

    def obstacle(self, names: tuple[str, ...]) -> str:
        """Why the supported rows allow no average between the sides so named, or nothing."""
        unit = self.unit[self.supported]
        return too_few(unit, {f"for {' and for '.join(names)}": unit >= 0})

    def count(self, target: Target) -> int:
        """How many rows an average is over."""
        return int(self.supported.sum())

    def means(self, target: Target) -> tuple[Terms, Terms]:
        """The mean outcome under each of two sides that were kept apart."""
        one, other = (DoseScores(*self[:4], *(x[:, k] for x in self[4:])) for k in (0, 1))
        return one.terms(target), other.terms(target)

    def terms(self, target: Target) -> Terms:
        """The average over the supported rows, if they meet no :meth:`obstacle`."""
        rows, y, selection, effect, expected, weight, reach = (x.astype(float) for x in self[1:])
        ratios = [(rows * effect, rows), (weight * (y - expected), weight**2), (rows * reach, rows)]
        reach = reach * rows / rows.mean()
        size = reach.mean() / max(np.mean(weight**2), 1e-300)
        rest = y - expected, selection, size * weight, size * reach
        return Terms(
            self.unit, ratios, *rest, lambda found: found[0] + found[1] * found[2], power=1
        )
