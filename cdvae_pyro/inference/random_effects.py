"""A linear mixed model, solved exactly by maximum likelihood."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_array
from torch import Tensor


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


def solve(rows: Rows, last: int, start: Tensor) -> Solution:
    """Fit from a ``start`` for the root, and sum up the evidence on the ``last`` columns."""
    unit = rows.unit.unique(return_inverse=True)[1]

    def by_unit(weights: Tensor, columns: Tensor) -> Tensor:
        """Each unit's weighted sums of these columns."""
        sums = csr_array((weights.numpy(), (unit.numpy(), np.arange(len(unit)))))
        return torch.from_numpy(sums @ columns.numpy()).double()

    total = sum((part.T @ part).double() for part in rows.fixed.split(2_000))
    own, cross = (
        torch.stack([by_unit(z, x) for z in rows.random.T], 1) for x in (rows.random, rows.fixed)
    )
    ridge = (1e-5 * total.diagonal() + 1e-2).diag()[:-1, :-1]  # type: ignore[union-attr]

    def at(root: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The Gram matrix, the residual's weights, each unit's root of P, and Σ log det."""
        factor = torch.linalg.cholesky(root.T @ own @ root + torch.eye(len(root)))
        half = torch.linalg.solve_triangular(factor, root.T, upper=False)
        taken = (half @ cross).flatten(0, 1)
        gram = total - taken.T @ taken
        gram[:-1, :-1] += ridge
        weights = torch.cat([-torch.linalg.solve(gram[:-1, :-1], gram[:-1, -1]), gram.new_ones(1)])
        return gram, weights, half, 2 * factor.diagonal(dim1=1, dim2=2).log().sum()

    # The first step has length 1, and must not land on a root of 0, where the slope vanishes.
    units = start.norm(dim=1, keepdim=True).clamp(min=1e-6) / 2

    def deviance(values: np.ndarray) -> tuple[float, np.ndarray]:
        gram, weights, half, volume = at(root := units * torch.from_numpy(values).view(start.shape))
        noise = (gram[-1] @ weights).clamp(min=1e-9) / len(unit)
        kept = torch.eye(len(root)) - own @ half.mT @ half
        left = (kept @ (cross @ weights)[..., None])[..., 0]
        slope = 2 * ((kept @ own).sum(0) - left.T @ left / noise) @ root * units
        return float(len(unit) * noise.log() + volume) / len(own), slope.numpy().ravel() / len(own)

    guess, limits = (start / units).numpy().ravel(), {"maxfun": 25, "ftol": 0.05 / len(unit)}
    found = minimize(deviance, guess, jac=True, method="L-BFGS-B", options=limits)
    gram, weights, half, _ = at(root := units * torch.from_numpy(found.x).view(start.shape))
    noise, first = max(float(gram[-1] @ weights), 1e-9) / len(unit), len(ridge) - last
    inverse = torch.eye(len(root)) - own @ half.mT @ half
    told = cross @ weights
    effects = (half.mT @ half @ told[..., None])[..., 0].float()
    residual = rows.fixed @ weights.float() - (rows.random * effects[unit]).sum(1)
    scores = by_unit(residual, rows.fixed)[:, :-1] / noise
    gram[:-1, :-1] -= ridge * (torch.arange(len(ridge)) >= first)

    # The weights of earlier outcomes trade off against the variances, so the root's entries are
    # integrated out too, by their average information (Gilmour, Thompson and Cullis 1995).
    steps = units * torch.eye(root.numel()).double().view(-1, *root.shape) @ root.T
    steps, left = steps + steps.mT, inverse @ told[..., None]
    pulls = torch.einsum("kij,uj->uik", steps, left[..., 0])
    gains = (left * pulls).sum(1) / noise
    inner = (pulls.mT @ inverse @ own @ pulls).sum(0) / noise
    inner = (inner - gains.sum(0).outer(gains.sum(0)) / len(unit)) / 2 + torch.eye(len(steps))
    outer = cross[..., :-1].flatten(0, 1).T @ (inverse.mT @ pulls).flatten(0, 1) / noise
    normal = torch.cat(
        [
            torch.cat([inner, outer.T, -outer.T @ weights[:-1, None]], 1),
            torch.cat([outer, gram[:-1] / noise], 1),
        ]
    )
    gains = (gains - (inverse @ own).flatten(1) @ steps.flatten(1).T) / 2
    scores, first = torch.cat([gains, scores], 1), first + len(steps)

    through = torch.linalg.solve(normal[:first, :first], normal[:first, first:])
    reduced = normal[first:, first:] - normal[first:, :first] @ through
    scores = scores[:, first:] - scores[:, :first] @ through[:, :-1]
    return Solution(reduced[:, :-1], reduced[:, -1], scores.T @ scores, root, noise)
