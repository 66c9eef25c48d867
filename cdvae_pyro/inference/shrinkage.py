"""Weight decay that learns its own strength, weight by weight."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cdvae_pyro.models.layers import FLAT_VARIANCE, Dense

#: How many weights' worth of say a family has in the variance of one of its members.
FAMILY_SAY = 2.0
#: A family's variance stays above this share of one weight's sampling variance, so it can recover.
LEAST_SHARE = 0.02


class Shrinkage(nn.Module):
    """Automatic relevance determination for one layer, by MacKay's (1992) fixed point.

    Each weight has the prior N(0, v). A weight with information h is determined by the data to the
    degree γ = hv / (1 + hv), and the evidence peaks at v = Σw² / Σγ over a family of inputs. Each
    weight then departs from its family's v as far as its own size warrants. That keeps any family
    whose mean squared z-score is above 1, which noise alone often manages, so v is divided by a
    ``threshold``.

    The information comes free. Batches are drawn with replacement, so the mean squared gradient
    that Adam keeps is the variance of the score, with units as clusters.
    """

    variance: Tensor
    flat: Tensor
    membership: Tensor

    def __init__(self, layer: Dense) -> None:
        super().__init__()
        self.tied = layer.tied
        variance = torch.where(layer.flat, FLAT_VARIANCE, torch.ones_like(layer.weight))
        self.register_buffer("variance", variance)
        self.register_buffer("flat", layer.flat, persistent=False)
        self.register_buffer("membership", one_hot(layer.family).float(), persistent=False)

    def decay(self, weight: Tensor, mean_square: Tensor, rate: float) -> None:
        """Take the prior's share of an Adam step, implicitly so that it cannot overshoot."""
        stiffness = mean_square.sqrt().add_(1e-8).mul_(self.variance)
        weight.mul_(stiffness / (stiffness + rate))

    def degrees(self, information: Tensor) -> Tensor:
        """The degree γ to which the data determine each weight."""
        certainty = information * self.variance
        return certainty / (1 + certainty)

    def update(self, weight: Tensor, information: Tensor, threshold: float) -> None:
        """Move the variances halfway to the fixed point, for weights free of the batches' noise."""
        parts = [
            weight**2 / threshold,
            self.degrees(information),
            information,
            torch.ones_like(weight),
        ]
        own = torch.stack(parts) * ~self.flat
        own = own.sum(-1, keepdim=True) if self.tied else own
        size, degrees, total_information, count = self.membership @ (self.membership.T @ own)
        least = LEAST_SHARE * count / (total_information + 1e-6)
        family = (size / (degrees + 1e-9)).maximum(least).clamp(1e-12, 1.0)
        target = ((own[0] + FAMILY_SAY * family) / (own[1] + FAMILY_SAY)).clamp(max=4.0)
        self.variance = torch.where(self.flat, FLAT_VARIANCE, (self.variance * target).sqrt())
