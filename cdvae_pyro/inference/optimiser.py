"""Adam with learned shrinkage, and a running average of its iterates."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.ranks import Ranks
from cdvae_pyro.inference.shrinkage import Shrinkage
from cdvae_pyro.models.layers import Dense

#: Steps over which Adam averages squared gradients, and over which the iterates are averaged.
GRADIENT_MEMORY, ITERATE_MEMORY = 40, 15
#: Shrinkage is learned every few steps, once the networks have had time to find something.
SHRINK_FROM, SHRINK_EVERY = 30, 5
#: A gradient is cut to this multiple of the recent ones' norm.
LARGEST_SURGE = 4.0
#: The threshold under a correct model, which is what Akaike's criterion asks, and its limit.
USUAL_THRESHOLD, MOST_THRESHOLD = 2.0, 10.0


def _shrunk_layers(ensemble: Ensemble) -> list[Dense]:
    return [m for m in ensemble.modules() if isinstance(m, Dense) and m.learns_variance.any()]


class Estimate(nn.Module):
    """An ensemble together with the prior variances of its weights."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.shrinkages = nn.ModuleList(Shrinkage(layer) for layer in _shrunk_layers(ensemble))

    def prior_variance(self, layer: Dense) -> Tensor:
        """The variance of each of a layer's weights."""
        if layer not in _shrunk_layers(self.ensemble):
            return torch.full_like(layer.weight, layer.prior_variance or 1.0)
        return self.shrinkages[_shrunk_layers(self.ensemble).index(layer)].get_buffer("variance")

    def take(self, other: Estimate, *, propensity: bool) -> None:
        """Copy either the propensity or all the rest, since the two peak at different times."""
        state = other.state_dict()
        wanted = {name: state[name] for name in state if (".propensity." in name) == propensity}
        self.load_state_dict(wanted, strict=False)


class Optimiser(nn.Module):
    """Moves an ensemble's parameters.

    Parameters
    ----------
    per_epoch
        How many batches hold as many units as the panel.

    Attributes
    ----------
    ensemble
        The current iterate.
    estimate
        The average of recent iterates, which is free of most of the batches' noise.
    threshold
        The squared z-score that the outcome model's weights need to escape shrinkage. Under a
        correct model, a member's bound is higher on its training units than on held-out ones by
        the number of weights that the data determine. Heavy tails and other misfit widen that gap,
        the ``optimism``, and the threshold rises in proportion.
    """

    moments: Tensor
    steps: Tensor
    usual_norm: Tensor
    optimism: Tensor
    threshold: Tensor

    def __init__(self, ensemble: Ensemble, per_epoch: float) -> None:
        super().__init__()
        self.ensemble, self.per_epoch = ensemble, per_epoch
        self.estimate = Estimate(copy.deepcopy(ensemble).requires_grad_(False))
        pairs = zip(ensemble.parameters(), self.estimate.ensemble.parameters(), strict=True)
        self._pairs = [pair for pair in pairs if pair[0].requires_grad and pair[0].numel()]
        self._moving = moving = [current for current, _ in self._pairs]
        sizes = [parameter.numel() for parameter in moving]

        self.register_buffer("moments", moving[0].new_zeros(2, sum(sizes)))
        self.register_buffer("steps", moving[0].new_zeros(len(moving)))
        self.register_buffer("usual_norm", moving[0].new_full((), torch.inf))
        self.register_buffer("optimism", moving[0].new_zeros(()))
        self.register_buffer("threshold", moving[0].new_full((), USUAL_THRESHOLD))
        self._means, self._squares = (
            [part.view_as(p) for part, p in zip(moment.split(sizes), moving, strict=True)]
            for moment in self.moments
        )
        position = {parameter: index for index, parameter in enumerate(moving)}
        shrinkages = zip(_shrunk_layers(ensemble), self.estimate.shrinkages, strict=True)
        on_outcomes = set(ensemble.model.modules())
        self._shrunk: list[tuple[int, Any, bool]] = [
            (position[layer.weight], s, layer in on_outcomes) for layer, s in shrinkages
        ]

    def step(self, loss: Tensor, rate: float, optimism: float, ranks: Ranks) -> bool:
        """Descend on the mean of the ranks' losses, unless its gradient is not finite."""
        gradients = torch.autograd.grad(loss / ranks.size, self._moving, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            ranks.add(gradient)
            norm = gradient.norm()
            if not norm.isfinite():
                return False
            allowed = norm.minimum(LARGEST_SURGE * self.usual_norm)
            gradient *= allowed / norm.clamp(min=1e-30)
            self.usual_norm.copy_(self.usual_norm.lerp(allowed, 0.1) if self.steps[0] else norm)
            self._adam(gradient, rate)
            steps = int(self.steps[0])
            self.optimism += (optimism - self.optimism) / ITERATE_MEMORY
            self._shrink(rate, steps)
            for current, average in self._pairs:
                average.lerp_(current, 1 / min(steps, ITERATE_MEMORY))
        return True

    def _adam(self, gradient: Tensor, rate: float) -> None:
        # The functional form, because the class imports torch's compiler, which takes seconds.
        parts = gradient.split([parameter.numel() for parameter in self._moving])
        adam(
            list(self._moving),
            [part.view_as(p) for part, p in zip(parts, self._moving, strict=True)],
            self._means,
            self._squares,
            [],
            list(self.steps),
            fused=True,
            amsgrad=False,
            beta1=0.85,
            beta2=1 - 1 / GRADIENT_MEMORY,
            lr=rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _shrink(self, rate: float, steps: int) -> None:
        filled, degrees = 1 - (1 - 1 / GRADIENT_MEMORY) ** steps, 0.0
        learning = steps >= SHRINK_FROM and steps % SHRINK_EVERY == 0
        for index, shrinkage, on_outcomes in self._shrunk:
            (current, average), square = self._pairs[index], self._squares[index]
            threshold = float(self.threshold) if on_outcomes else USUAL_THRESHOLD
            shrinkage.decay(current, square, rate * filled**0.5)
            if learning:
                information = square / (filled * self.per_epoch)
                shrinkage.update(average, information, threshold)
                degrees += float(shrinkage.degrees(information).sum()) * on_outcomes
        if learning:
            ratio = self.optimism * self.ensemble.model.members / max(degrees, 1.0)
            # Batches' noise adds to a z-score wherever the average spans few epochs.
            least = min(1 + self.per_epoch / (2 * ITERATE_MEMORY), USUAL_THRESHOLD)
            wanted = (USUAL_THRESHOLD * ratio).clamp(least, MOST_THRESHOLD)
            self.threshold.copy_((self.threshold * wanted).sqrt())
