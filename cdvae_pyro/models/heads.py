"""What a model has to say about each row before it knows u."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


@dataclass(frozen=True)
class Arm:
    """The linear predictor under given treatments: η = offset + loadings · u [+ curve(u)].

    Attributes
    ----------
    offset : ``(member, unit, time)``
    loadings : ``(member, unit, time, latent)``
    predictors
        The likelihood's further predictors, each ``(member, unit, time)``.
    curve
        The part that is not linear in u, if any.
    """

    offset: Tensor
    loadings: Tensor
    predictors: dict[str, Tensor]
    curve: Callable[[Tensor], Tensor] | None = None

    def eta(self, latent: Tensor) -> Tensor:
        """η for ``(..., unit, time or 1, latent)`` values of u."""
        eta = self.offset + inner(self.loadings, latent)
        return eta if self.curve is None else eta + self.curve(latent)

    def linearised(self) -> Arm:
        """This arm if it is linear in u, or else its secant through u = ±1."""
        if self.curve is None:
            return self
        axes = torch.eye(self.loadings.shape[-1], device=self.offset.device)[:, None, None, None]
        members = len(self.offset)
        axes = axes.expand(-1, members, -1, -1, -1)
        slopes = (self.eta(axes) - self.eta(-axes)).movedim(0, -1) / 2
        return Arm(self.eta(axes.new_zeros(axes.shape[1:])), slopes, self.predictors)


def inner(loadings: Tensor, latent: Tensor) -> Tensor:
    """The dot product over the last dimension, with the others broadcast."""
    if latent.shape[:-2] == loadings.shape[:-2]:
        return (loadings * latent).sum(-1)
    # With draws in place of members, that product would be too large to form.
    if latent.shape[-2] == 1 or not latent.shape[-1]:
        return torch.einsum("...k,...k->...", loadings, latent)  # a matrix product over the draws
    total = latent[..., 0] * loadings[..., 0]
    for k in range(1, latent.shape[-1]):
        total.addcmul_(latent[..., k], loadings[..., k])
    return total


@dataclass(frozen=True)
class Decoded:
    """Both arms of every row of a batch, as a baseline and an effect that is shrunk by itself.

    Attributes
    ----------
    baseline, effect : ``(member, unit, time, 1 + latent + predictor)``
        The offset, the loadings and the further predictors are
        ``baseline + (treatment - centre) * effect``.
    names
        The names of the further predictors.
    treatment : ``(unit, time)``
        The observed treatments.
    basis
        Returns what the offsets of the baseline and of the effect are linear in, each
        ``(member, unit, time, weight)``, in the order of the model's ``last_layer()``.
    curve
        Maps treatments and u to the part of η that is not linear in u, if any.
    state
        A recurrent history's state after the last column.
    """

    baseline: Tensor
    effect: Tensor
    centre: float
    names: tuple[str, ...]
    treatment: Tensor
    basis: Callable[[], tuple[Tensor, Tensor]]
    curve: Callable[[Tensor, Tensor], Tensor] | None = None
    state: Tensor | None = None

    def arm(self, treatment: Tensor | float) -> Arm:
        """The predictor under these treatments: 0, 1, or one for each row."""
        given = torch.as_tensor(treatment).to(self.treatment)
        values = torch.addcmul(self.baseline, (given - self.centre)[..., None], self.effect)
        extra = len(self.names)
        offset, loadings, rest = values.split([1, values.shape[-1] - 1 - extra, extra], -1)
        predictors = dict(zip(self.names, rest.movedim(-1, 0).contiguous(), strict=True))
        curve = self.curve
        bound = None if curve is None else lambda latent: curve(given, latent)
        return Arm(offset[..., 0], loadings, predictors, bound)

    def with_fixed_noise(self) -> Decoded:
        """The same values, but no gradient reaches the likelihood's further predictors."""
        kept = self.baseline.shape[-1] - len(self.names)
        free = torch.arange(self.baseline.shape[-1], device=self.baseline.device) < kept
        baseline, effect = (torch.where(free, x, x.detach()) for x in (self.baseline, self.effect))
        return replace(self, baseline=baseline, effect=effect)

    @cached_property
    def observed(self) -> Arm:
        """The predictor under the observed treatments."""
        return self.arm(self.treatment)


class Heads(nn.Module):
    """Base class of heads that are not linear in u. Each member gets its own copy."""

    def build(self, width: int, latent_dim: int) -> None:
        """Create the layers, for a representation of ``width`` numbers."""
        raise NotImplementedError(f"{type(self).__name__} must define build(width, latent_dim).")

    def forward(self, representation: Tensor, latent: Tensor) -> Tensor:
        """Each arm's addition to η, ``(..., 2)``, from ``(..., width)`` and ``(..., latent)``.

        The leading dimensions of the two arguments broadcast against each other.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward().")


class MLPHeads(Heads):
    """One small network per arm on the representation and u together (TARNet).

    Parameters
    ----------
    hidden : int
        The hidden units of each arm.
    """

    def __init__(self, hidden: int = 24) -> None:
        super().__init__()
        self.hidden = hidden

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}"

    def build(self, width: int, latent_dim: int) -> None:
        self.from_history = nn.Linear(width, 2 * self.hidden)
        self.from_latent = nn.Parameter(torch.randn(latent_dim, 2 * self.hidden) / 3)
        self.readout = nn.Parameter(torch.randn(2, self.hidden) / self.hidden)

    def forward(self, representation: Tensor, latent: Tensor) -> Tensor:
        hidden = silu(self.from_history(representation) + latent @ self.from_latent)
        return hidden @ torch.block_diag(*self.readout).T
