"""The curves in which an outcome may follow a dose, and the scale on which a dose is normal."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.special import ndtri
from torch import Tensor

from cdvae_pyro.terms import skew
from cdvae_pyro.terms.disclosure import FEWEST_HOLDERS, blurred, common

#: The splines' knots, with equally many doses between each two. Fewer cannot follow a threshold.
KNOTS = 8


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The broken line through ``(knot,)`` or ``(knot, curve)`` values, continued at both ends."""
    knots, values, flat = knots.to(x), values.to(x), x.flatten().contiguous()
    above = torch.searchsorted(knots[1:-1], flat)
    slopes = values.diff(dim=0) / knots.diff().view(-1, *[1] * (values.dim() - 1))
    past = (flat - knots[above]).view(-1, *[1] * (values.dim() - 1))
    found = values.index_select(0, above).addcmul_(slopes.index_select(0, above), past)
    return found.unflatten(0, x.shape or (1,)).view(x.shape + values.shape[1:])


@dataclass(frozen=True)
class DoseScale:
    """What training doses were like. All but ``zero`` is about the doses that were given."""

    #: Whether many doses are exactly 0, which is then an arm apart: no dose was given.
    zero: bool
    #: ``(dose - centre) / (2 * scale)`` is the first curve.
    centre: float
    scale: float
    #: That line, then ever less smooth natural splines, uncorrelated and equally large.
    grid: Tensor  # (point,)
    curves: Tensor  # (point, curve)
    #: Some doses, or their logs if scores need doses to be ``positive``, and their scores.
    positive: bool
    knots: Tensor
    scores: Tensor
    #: Whether the knots are the only doses there are.
    few: bool
    #: ``persistence * previous score`` is a first guess of a score, with this typical error.
    persistence: float
    spread: float
    #: The stretches of doses that several units had.
    spans: tuple[tuple[float, float], ...]

    @classmethod
    def learn(cls, doses: np.ndarray, units: np.ndarray, covariates: np.ndarray) -> Self:
        """From some units' sorted rows, where a blank dose is NaN and the others vary.

        Scores are the standardised doses, their logs or their ranks, whichever leaves the likeliest
        normal errors after the dose before and the ``(row, column)`` covariates.
        """
        doses, known = doses.astype(np.float64), ~np.isnan(doses)
        given = known & (doses != 0)
        zero = np.sum(doses == 0) >= max(FEWEST_HOLDERS, known.sum() / 200)
        zero = bool(zero and np.ptp(doses[given]) > 0)
        given = given if zero else known
        values, holders = doses[given], units[given]
        distinct, ordered, positive = np.unique(values), np.sort(values), bool(values.min() > 0)
        few = len(distinct) <= 12 and len(common(values, holders)) == len(distinct)
        knots, places = (
            distinct if few else _quantiles(values, holders, levels, positive)
            for levels in (np.linspace(-2.4, 2.4, 9), ndtri(np.linspace(0.03, 0.97, KNOTS)))
        )
        below = (ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / 2
        # The slope keeps two knots apart that have the same doses below them.
        scores = ndtri((below + 0.5) / (len(values) + 1)) + 1e-3 * np.arange(len(knots))
        scales = [(positive, np.log(knots) if positive else knots, scores)]
        for logged in (True,) * (positive and not few) + (False,) * (not zero and not few):
            own, ends = np.log(values) if logged else values, np.array([-1.0, 1.0])
            scales.append((logged, own.mean() + own.std() * ends, ends))

        follows = (given & np.roll(given, 1) & (np.diff(units, prepend=-1) == 0))[given]
        shared = zero, float(values.mean()), float(values.std()), *_curves(ordered, places)
        spans, found = _spans(values, holders), []
        for logged, *pair in scales:
            knots_and_scores = (torch.tensor(x).float() for x in pair)
            dose = cls(*shared, logged, *knots_and_scores, few, 0.0, 1.0, spans)  # type: ignore[call-arg, arg-type]
            found.append(dose._with_guess(torch.from_numpy(values), follows, covariates[given]))
        return max(found, key=lambda pair: pair[1])[0]

    def _with_guess(
        self, doses: Tensor, follows: np.ndarray, covariates: np.ndarray
    ) -> tuple[Self, float]:
        """This scale with its first guess, and the mean log likelihood of a regression on it."""
        now = self.score(doses).numpy()
        before = np.roll(now, 1) * follows
        persistence = float(np.clip(now @ before / (before @ before + 1e-3), 0, 1))
        spread = (np.sum((now - persistence * before)[follows] ** 2) + 1) / (follows.sum() + 1)
        rows = follows | (follows.mean() < 0.25)
        design = np.column_stack([np.ones(len(now)), follows, before, covariates])[rows]
        errors = now[rows] - design @ np.linalg.lstsq(design, now[rows], rcond=None)[0]
        fit = float(self.log_slope(doses)[rows].mean()) - np.log(errors.std() + 1e-3)
        return replace(self, persistence=persistence, spread=float(spread**0.5)), fit

    def given(self, doses: Tensor) -> Tensor:
        """Whether any dose was given."""
        return (doses != 0) | (not self.zero)

    def basis(self, doses: Tensor) -> Tensor:
        """The curves, ``(..., curve)``, which are 0 where no dose was given."""
        return interpolate(doses, self.grid, self.curves) * self.given(doses)[..., None]

    def score(self, doses: Tensor) -> Tensor:
        """Doses as normal scores."""
        return interpolate(self._logged(doses), self.knots, self.scores)

    def log_slope(self, doses: Tensor) -> Tensor:
        """The log of that score's derivative."""
        knots, logged = self.knots.to(doses), self._logged(doses)
        slopes = (self.scores.to(doses).diff() / knots.diff()).log()
        return slopes[torch.searchsorted(knots[1:-1], logged.contiguous())] - logged * self.positive

    def at(self, scores: Tensor) -> Tensor:
        """The doses with these scores or, if there are only a few doses, the nearest."""
        if self.few:
            middles = ((self.scores[1:] + self.scores[:-1]) / 2).to(scores)
            found = self.knots.to(scores)[torch.searchsorted(middles, scores.contiguous())]
        else:
            found = interpolate(scores, self.scores, self.knots)
        return found.exp() if self.positive else found

    def occurs(self, doses: Tensor) -> Tensor:
        """Whether several training units had doses near these."""
        low, high = doses.new_tensor(self.spans).view(-1, 2).T
        return ((doses[..., None] >= low) & (doses[..., None] <= high)).any(-1)

    def _logged(self, doses: Tensor) -> Tensor:
        return doses.clamp(min=1e-30).log() if self.positive else doses


def _quantiles(
    values: np.ndarray, units: np.ndarray, levels: np.ndarray, positive: bool
) -> np.ndarray:
    """Two or more distinct quantiles, at these normal ``levels``, and none one unit's own dose."""
    logged, scores = np.log(values) if positive else values, torch.tensor(levels).float()
    centre, scale = logged.mean(), logged.std()
    found = np.unique(skew.knots(torch.tensor((logged - centre) / scale), units, scores).double())
    found = centre + scale * (found if len(found) > 1 else np.array([-1, 1]))
    return np.exp(found) if positive else found


def _curves(ordered: np.ndarray, knots: np.ndarray) -> tuple[Tensor, Tensor]:
    """A grid, and the curves on it. They are Demmler and Reinsch's, with smoothness in the rank."""
    knots = knots[np.unique(np.linspace(0, len(knots) - 1, KNOTS).round().astype(int))]
    grid = np.interp(np.linspace(0, len(knots) - 1, 8 * len(knots) - 7), range(len(knots)), knots)
    splines = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")(grid)
    sample = torch.from_numpy(ordered[:: len(ordered) // 2000 + 1])

    def at(curves: np.ndarray) -> np.ndarray:
        return interpolate(sample, torch.from_numpy(grid), torch.from_numpy(curves)).numpy()

    line = (grid - ordered.mean()) / ordered.std()
    plain = np.column_stack([np.ones_like(grid), line])
    bends = splines - plain @ np.linalg.lstsq(at(plain), at(splines), rcond=None)[0]
    _, sizes, axes = np.linalg.svd(at(bends) / len(sample) ** 0.5, full_matrices=False)
    bends = bends @ axes[sizes > 1e-3].T / sizes[sizes > 1e-3]
    steps = np.diff(at(bends)[:: len(sample) // 50 + 1], axis=0)
    bends = bends @ np.linalg.eigh(steps.T @ steps)[1]
    curves = np.column_stack([line, bends * np.sign(bends[-1])]) / 2
    return torch.tensor(grid).float(), torch.tensor(curves).float()


def _spans(values: np.ndarray, units: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Runs of doses with no gap as wide as their standard deviation, rounded outward."""
    order, scale, spans = np.argsort(values), values.std(), []
    for run in np.split(order, np.flatnonzero(np.diff(values[order]) > scale) + 1):
        if len(np.unique(units[run])) >= FEWEST_HOLDERS:
            low, high = blurred(values[run[[0, -1]]] + np.array([-1, 1]) * scale / 32, scale / 32)
            spans.append((float(max(low, 0) if values.min() >= 0 else low), float(high)))
    return tuple(spans)
