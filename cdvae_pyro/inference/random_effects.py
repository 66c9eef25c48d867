"""A linear mixed model, solved exactly by maximum likelihood."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.inference.gram import gram


class Rows(NamedTuple):
    """Rows that are already divided by their noise, up to one common factor."""

    unit: Tensor
    #: The columns with fixed effects, and last of all the response.
    fixed: Tensor  # (row, column + 1)
    random: Tensor  # (row, effect)


class Solution(NamedTuple):
    """The likelihood of the last few fixed effects, with all the others integrated out."""

    precision: Tensor
    #: ``precision @ estimate``.
    natural: Tensor
    #: The variance of that, with units as clusters.
    scatter: Tensor
    #: A root of the random effects' covariance, in units of the noise, and that noise's variance.
    root: Tensor
    noise: float


class _Profile(NamedTuple):
    """The model at one root of the random effects' covariance G, with the rest at its best."""

    root: Tensor
    #: The generalised least squares products of the columns, and the weights of the residual.
    products: Tensor
    weights: Tensor
    noise: Tensor
    #: Each unit's (I + ZᵀZ G)⁻¹, and that times its Zᵀ residual, which is G⁻¹ times its effects.
    damping: Tensor
    left: Tensor
    #: Σ log det(I + ZᵀZ G).
    volume: Tensor


class _Sums:
    """All that the likelihood needs of the rows: XᵀX, and each unit's ZᵀZ and ZᵀX."""

    def __init__(self, rows: Rows) -> None:
        self.unit = rows.unit.unique(return_inverse=True)[1]
        self.total = torch.stack([gram(part).double() for part in rows.fixed.split(2_000)]).sum(0)
        self.own, self.cross = (
            torch.stack([self.by_unit(z, x) for z in rows.random.T], 1)
            for x in (rows.random, rows.fixed)
        )
        self.ridge = (1e-5 * self.total.diagonal() + 1e-2).diag()[:-1, :-1]
        known = self.total[:-1, :-1]
        #: The rows that the fixed effects leave for the noise, and two imagined ones of size 1.
        self.freedom = len(self.unit) - torch.linalg.solve(known + self.ridge, known).trace() + 2

    def by_unit(self, weights: Tensor, columns: Tensor) -> Tensor:
        """Each unit's weighted sums of these columns."""
        sums = csr_array((weights.numpy(), (self.unit.numpy(), np.arange(len(self.unit)))))
        return torch.from_numpy(sums @ columns.numpy()).double()

    def at(self, root: Tensor) -> _Profile:
        """Solve for the fixed effects and the noise."""
        factor = torch.linalg.cholesky(root.T @ self.own @ root + torch.eye(len(root)))
        half = torch.linalg.solve_triangular(factor, root.T, upper=False)
        products = self.total - gram((half @ self.cross).flatten(0, 1))
        products[:-1, :-1] += self.ridge
        weights = pad(-torch.linalg.solve(products[:-1, :-1], products[:-1, -1]), (0, 1), value=1)
        noise = ((products[-1] @ weights).clamp(min=0) + 2) / self.freedom
        damping = torch.eye(len(root)) - self.own @ half.mT @ half
        left = (damping @ (self.cross @ weights)[..., None])[..., 0]
        volume = 2 * factor.diagonal(dim1=1, dim2=2).log().sum()
        return _Profile(root, products, weights, noise, damping, left, volume)


def solve(rows: Rows, last: int, start: Tensor) -> Solution:
    """Fit from a ``start`` for the root, and sum up the evidence on the ``last`` columns."""
    sums = _Sums(rows)
    # The first step has length 1, and must not land on a root of 0, where the slope vanishes.
    scale = start.norm(dim=1, keepdim=True).clamp(min=1e-6) / 2
    best, first = _likeliest(sums, start, scale), len(sums.ridge) - last
    effects = (best.left @ best.root @ best.root.T).float()
    residual = rows.fixed @ best.weights.float() - (rows.random * effects[sums.unit]).sum(1)
    best.products[:-1, :-1] -= sums.ridge * (torch.arange(len(sums.ridge)) >= first)

    # The weights of earlier outcomes trade off against the variances, so those are integrated out.
    inner, outer, gains = _variances(sums, best, scale)
    top = torch.cat([inner, outer.T, -outer.T @ best.weights[:-1, None]], 1)
    normal = torch.cat([top, torch.cat([outer, best.products[:-1] / best.noise], 1)])
    scores = torch.cat([gains, sums.by_unit(residual, rows.fixed)[:, :-1] / best.noise], 1)
    first += len(inner)
    through = torch.linalg.solve(normal[:first, :first], normal[:first, first:])
    reduced = normal[first:, first:] - normal[first:, :first] @ through
    scores = scores[:, first:] - scores[:, :first] @ through[:, :-1]
    return Solution(reduced[:, :-1], reduced[:, -1], gram(scores), best.root, float(best.noise))


def _likeliest(sums: _Sums, start: Tensor, scale: Tensor) -> _Profile:
    """Search for the root, in multiples of ``scale``."""
    rows, units = float(sums.freedom), len(sums.own)

    def at(values: np.ndarray) -> _Profile:
        return sums.at(scale * torch.from_numpy(values).view(start.shape))

    def deviance(values: np.ndarray) -> tuple[float, np.ndarray]:
        root, _, _, noise, damping, left, volume = at(values)
        slope = 2 * ((damping @ sums.own).sum(0) - left.T @ left / noise) @ root * scale
        return float(rows * noise.log() + volume) / units, slope.numpy().ravel() / units

    guess, limits = (start / scale).numpy().ravel(), {"maxfun": 25, "ftol": 0.05 / rows}
    return at(minimize(deviance, guess, jac=True, method="L-BFGS-B", options=limits).x)


def _variances(sums: _Sums, best: _Profile, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the root's entries: their information, that shared with the weights, and units' scores.

    It is the average information of Gilmour, Thompson and Cullis (1995).
    """
    root, _, _, noise, damping, left, _ = best
    steps = scale * torch.eye(root.numel()).double().view(-1, *root.shape) @ root.T
    steps, known = steps + steps.mT, damping @ sums.own
    pulls = torch.einsum("kij,uj->uik", steps, left)
    gains = (left[..., None] * pulls).sum(1) / noise
    inner = (pulls.mT @ known @ pulls).sum(0) / noise
    inner = (inner - gains.sum(0).outer(gains.sum(0)) / sums.freedom) / 2 + torch.eye(len(steps))
    outer = sums.cross[..., :-1].flatten(0, 1).T @ (damping.mT @ pulls).flatten(0, 1) / noise
    return inner, outer, (gains - known.flatten(1) @ steps.flatten(1).T) / 2
