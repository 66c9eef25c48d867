"""Learning the prior variances of a model's weights while it trains."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cdvae_pyro.inference.optimiser import ITERATE_MEMORY, Optimiser
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.layers import Dense

#: Variances are learned every few steps, once the networks have had time to find something.
LEARN_FROM, LEARN_EVERY = 30, 5
#: The threshold under a correct model, which is what Akaike's criterion asks, and its limit.
USUAL_THRESHOLD, MOST_THRESHOLD = 2.0, 10.0
#: How many weights' worth of say a family has in the variance of one of its members.
FAMILY_SAY = 2.0
#: A family's variance stays above this share of one weight's sampling variance, so it can recover.
LEAST_SHARE = 0.02


class Relevance(nn.Module):
    """Automatic relevance determination for a model's layers, by MacKay's (1992) fixed point.

    Each weight has the prior N(0, v). A weight with information h is determined by the data to the
    degree γ = hv / (1 + hv), and the evidence peaks at v = Σw² / Σγ over a family of inputs. Each
    weight then departs from its family's v as far as its own size warrants. That keeps any family
    whose mean squared z-score is above 1, which noise alone often manages, so v is divided by a
    ``threshold``.

    The information comes free. Batches are drawn with replacement, so the mean squared gradient
    that Adam keeps is the variance of the score, with units as clusters.

    Parameters
    ----------
    per_epoch
        How many batches hold as many units as the panel.
    """

    optimism: Tensor
    #: The squared z-score that the decoder's weights need to escape shrinkage. Under a correct
    #: model, a member's bound is higher on its training units than on held-out ones by the number
    #: of weights that the data determine. Heavy tails and other misfit widen that gap, the
    #: ``optimism``, and the threshold rises in proportion.
    threshold: Tensor

    def __init__(self, model: Model, per_epoch: float) -> None:
        super().__init__()
        self.members, self.per_epoch = model.members, per_epoch
        self.register_buffer("optimism", model.propensity.start.new_zeros(()))
        self.register_buffer("threshold", self.optimism + USUAL_THRESHOLD)
        self._layers = [
            (layer, part is model.decoder)
            for part in (model.decoder, model.propensity)
            for layer in part.modules()
            if isinstance(layer, Dense) and layer.learned.any()
        ]

    def step(self, optimiser: Optimiser, rate: float, optimism: float) -> None:
        """Let the priors have their share of the optimiser's last step, and now and then learn."""
        self.optimism += (optimism - self.optimism) / ITERATE_MEMORY
        steps, degrees = optimiser.taken, 0.0
        learning = steps >= LEARN_FROM and steps % LEARN_EVERY == 0
        for layer, in_decoder in self._layers:
            square = optimiser.mean_square(layer.weight)
            layer.shrink(rate / (square.sqrt() + 1e-8))
            if learning:
                information = square / self.per_epoch
                threshold = float(self.threshold) if in_decoder else USUAL_THRESHOLD
                _update(layer, optimiser.averages[layer.weight], information, threshold)
                degrees += float(_degrees(layer, information).sum()) * in_decoder
        if learning:
            ratio = self.optimism * self.members / max(degrees, 1.0)
            # Batches' noise adds to a z-score wherever the average spans few epochs.
            least = min(1 + self.per_epoch / (2 * ITERATE_MEMORY), USUAL_THRESHOLD)
            wanted = (USUAL_THRESHOLD * ratio).clamp(least, MOST_THRESHOLD)
            self.threshold.copy_((self.threshold * wanted).sqrt())


def _degrees(layer: Dense, information: Tensor) -> Tensor:
    """The degree γ to which the data determine each weight."""
    certainty = information * layer.variance
    return certainty / (1 + certainty)


def _update(layer: Dense, weight: Tensor, information: Tensor, threshold: float) -> None:
    """Move the variances halfway to the fixed point, for weights free of the batches' noise."""
    parts = [weight**2 / threshold, _degrees(layer, information), information]
    own = torch.stack([*parts, torch.ones_like(weight)]) * layer.learned
    own = own.sum(-1, keepdim=True) if layer.tied else own
    membership = one_hot(layer.family).to(own)
    size, degrees, total_information, count = membership @ (membership.T @ own)
    least = LEAST_SHARE * count / (total_information + 1e-6)
    family = (size / (degrees + 1e-9)).maximum(least).clamp(1e-12, 1.0)
    target = ((own[0] + FAMILY_SAY * family) / (own[1] + FAMILY_SAY)).clamp(max=4.0)
    layer.variance.copy_(
        torch.where(layer.learned, (layer.variance * target).sqrt(), layer.variance)
    )
