"""Heads that let η bend in u."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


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


class ForEachTerm(Heads):
    """A copy of some heads for each term of a treatment's basis. The first gives the reference."""

    def __init__(self, template: Heads, terms: int) -> None:
        super().__init__()
        self.copies = nn.ModuleList(copy.deepcopy(template) for _ in range(terms))

    def build(self, width: int, latent_dim: int) -> None:
        for heads in self.copies:
            heads.build(width, latent_dim)  # type: ignore[operator]

    def forward(self, representation: Tensor, latent: Tensor) -> Tensor:
        pairs = [heads(representation, latent) for heads in self.copies]
        reference = pairs[0][..., :1]
        return torch.cat([reference, *(reference + pair.diff() for pair in pairs)], -1)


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
