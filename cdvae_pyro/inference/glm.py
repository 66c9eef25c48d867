"""Small regressions with a weak prior, on ``(term, row)`` columns with the constant first."""

from collections.abc import Callable

import torch
from torch import Tensor


def glm(x: Tensor, y: Tensor, offset: Tensor, inverse_link: Callable) -> tuple[Tensor, Tensor]:
    """A Poisson's or a logit's weights, by damped Newton steps, and a root of their covariance."""
    weights, prior = x.new_zeros(len(x)), ridge(len(x))
    for _ in range(25):
        mean = inverse_link(offset + weights @ x)
        variance = mean if inverse_link is torch.exp else mean * (1 - mean)
        covariance = torch.linalg.inv((x * variance) @ x.T + prior)
        step = covariance @ (x @ (y - mean) - prior @ weights)
        weights += step / ((move := (step @ x).square().mean().sqrt()) / 2).clamp(min=1)
        if move < 1e-3:
            break
    excess = ((y - mean).square().sum() / variance.sum().clamp(min=1e-9)).clamp(min=1)
    return weights[:, None].float(), root(covariance * excess)


def ridge(size: int) -> Tensor:
    """The prior's precision. The constant is free."""
    return torch.tensor([1e-3] + [1.0] * (size - 1)).double().diag()


def root(covariance: Tensor) -> Tensor:
    """Triangular, so that regressions whose first terms are the same share their luck."""
    return torch.linalg.cholesky_ex(covariance).L.float().contiguous()
