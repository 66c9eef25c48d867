"""The prior variances of a model's weights, by marginal likelihood."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cdvae_pyro.inference.optimiser import ITERATE_MEMORY, Optimiser
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.layers import Dense


def likeliest_variance(
    layer: Dense, outputs: slice, square: Tensor, information: Tensor, degrees: Tensor
) -> Tensor:
    """One round of MacKay's (1992) fixed point, for ``(member, input, output)`` weights.

    Each weight has the prior N(0, v), and the data determine it to a degree γ from 0 to 1. The
    marginal likelihood peaks at v = Σw² / Σγ over a family of inputs. Each weight then departs from
    its family, which has the say of two weights, as far as its own ``square`` warrants.
    """
    learned = layer.learned[:, outputs]
    own = torch.stack([square, degrees, information, torch.ones_like(square)]) * learned
    own = own.sum(-1, keepdim=True) if layer.tied else own
    membership = one_hot(layer.family, len(layer.family.unique()) or 1).to(own)
    size, total, known, count = membership @ (membership.T @ own)
    # From a fiftieth of one weight's sampling variance, a family can still recover.
    family = (size / (total + 1e-9)).maximum(count / (50 * known + 1e-4)).clamp(1e-12, 1.0)
    variance = ((own[0] + 2 * family) / (own[1] + 2)).clamp(max=4.0)
    return variance.where(learned, layer.variance[..., outputs])


class Relevance:
    """Applies the weights' priors while a model trains, and learns their variances.

    The weights' information comes free. Batches are drawn with replacement, ``per_epoch`` of them
    to a panel, so the mean squared gradient that Adam keeps is the variance of the score, with
    units as clusters.
    """

    def __init__(self, model: Model, per_epoch: float) -> None:
        self.per_epoch = per_epoch
        self.layers = [m for m in model.modules() if isinstance(m, Dense) and m.learned.any()]

    def step(self, optimiser: Optimiser, rate: float) -> None:
        """Let the priors have their share of the optimiser's last step, and now and then learn."""
        # The average of the iterates is what is judged, so it must first have forgotten its start.
        learning = optimiser.taken > ITERATE_MEMORY and optimiser.taken % 5 == 0
        squares = optimiser.mean_squares()
        for layer in self.layers:
            square = squares[layer.weight]
            layer.shrink(rate, square.sqrt().add_(1e-8))
            if learning:
                # Squares count half, as in Akaike's criterion: batches' noise adds to them, and
                # hidden layers would go on to build on whatever chance let through.
                halved = optimiser.averages[layer.weight] ** 2 / 2
                information = square / self.per_epoch
                degrees = information / (information + 1 / layer.variance)
                wanted = likeliest_variance(layer, slice(None), halved, information, degrees)
                layer.variance.mul_(wanted).sqrt_()
