"""Torch's Adam, with its gradients summed over ranks and its iterates averaged."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from cdvae_pyro.inference.ranks import Ranks

#: Steps over which Adam averages squared gradients, and over which the iterates are averaged.
GRADIENT_MEMORY, ITERATE_MEMORY = 40, 25
#: A gradient is cut to this multiple of the recent ones' norm.
LARGEST_SURGE = 4.0


class Optimiser(nn.Module):
    """Moves a module's parameters, and keeps a twin of it at the average of recent iterates."""

    moments: Tensor
    steps: Tensor
    usual_norm: Tensor

    def __init__(self, module: nn.Module, average: nn.Module) -> None:
        super().__init__()
        pairs = zip(module.parameters(), average.parameters(), strict=True)
        self.averages = {own: twin for own, twin in pairs if own.requires_grad and own.numel()}
        like = next(module.parameters())
        self.register_buffer("moments", like.new_zeros(2, sum(p.numel() for p in self.averages)))
        self.register_buffer("steps", like.new_zeros(len(self.averages)))
        self.register_buffer("usual_norm", like.new_full((), torch.inf))
        self._means, self._squares = map(self._by_parameter, self.moments)

    @property
    def taken(self) -> int:
        """The number of steps so far."""
        return int(self.steps[0])

    def step(self, loss: Tensor, rate: float, ranks: Ranks) -> bool:
        """Descend on the mean of the ranks' losses, unless its gradient is not finite."""
        moving: list[Tensor] = list(self.averages)
        gradients = torch.autograd.grad(loss / ranks.size, moving, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            ranks.add(gradient)
            norm = gradient.norm()
            if not norm.isfinite():
                return False
            allowed = norm.minimum(LARGEST_SURGE * self.usual_norm)
            gradient *= allowed / norm.clamp(min=1e-30)
            self.usual_norm.copy_(self.usual_norm.lerp(allowed, 0.1) if self.taken else norm)
            state = self._by_parameter(gradient), self._means, self._squares
            # The function, because the class imports torch's compiler, which takes over a second.
            adam(
                moving, *(list(part.values()) for part in state), [], list(self.steps),  # type: ignore[misc, arg-type]
                lr=rate, beta1=0.85, beta2=1 - 1 / GRADIENT_MEMORY, eps=1e-8,
                fused=True, amsgrad=False, weight_decay=0.0, maximize=False,
            )  # fmt: skip
        return True

    def mean_squares(self) -> dict[Tensor, Tensor]:
        """The recent mean of each parameter's squared gradient."""
        return self._by_parameter(self.moments[1] / (1 - (1 - 1 / GRADIENT_MEMORY) ** self.taken))

    def average(self) -> None:
        """Add the current iterate to the average."""
        share = 1 / min(self.taken, ITERATE_MEMORY)
        for current, average in self.averages.items():
            average.lerp_(current, share)

    def _by_parameter(self, flat: Tensor) -> dict[Tensor, Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.averages])
        return {p: part.view_as(p) for p, part in zip(self.averages, parts, strict=True)}
