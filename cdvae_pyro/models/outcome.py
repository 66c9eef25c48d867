"""What the CDVAE and the mixed-effects model have in common."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import pyro
import torch
from torch import Tensor, nn

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.heads import Arm, Decoded
from cdvae_pyro.models.latent import Static
from cdvae_pyro.models.layers import Column
from cdvae_pyro.models.members import stacked
from cdvae_pyro.models.priors import Prior

Part = TypeVar("Part", Prior, Static)


class OutcomeModel(nn.Module):
    """A Pyro model of outcomes given the history, the treatment and each unit's u.

    It is a plain ``nn.Module`` and leaves Pyro's parameter store alone; to train it with ``SVI``,
    register it with ``pyro.module``.

    Attributes
    ----------
    linear
        Whether η is linear in u.
    """

    linear = True

    def __init__(
        self, members: int, latent_dim: int, likelihood: Likelihood, prior: Prior, latent: Static
    ) -> None:
        super().__init__()

        def built(template: Part) -> Part:
            part = copy.deepcopy(template)
            part.build(latent_dim)
            return part

        self.latent_dim = latent_dim
        self.likelihood = stacked(lambda: copy.deepcopy(likelihood).float(), members)
        self.prior = stacked(lambda: built(prior), members)
        self.latent = stacked(lambda: built(latent), members)
        self._shared: tuple[Batch, Decoded] | None = None

    @property
    def members(self) -> int:
        """The size of the member plate."""
        return len(self.last_layer()[0][0].layer.weight)

    @contextmanager
    def plates(self, **sizes: int) -> Iterator[None]:
        """Enter some of the plates ``member``, ``unit`` and ``time``, with these sizes."""
        dims = {"member": -3, "unit": -2, "time": -1}
        with ExitStack() as stack:
            for name, size in sizes.items():
                stack.enter_context(pyro.plate(name, size, dim=dims[name]))
            yield

    def observe(self, batch: Batch, arm: Arm, latent: Tensor) -> Tensor:
        """The site ``y``, for all periods at once. Blank rows and padding are masked."""
        eta = arm.eta(self.latent.by_row(latent))
        with self.plates(time=batch.shape[1]), pyro.poutine.mask(mask=batch.observed):  # type: ignore[call-overload]
            outcome = self.likelihood.distribution(eta, **arm.predictors)
            return pyro.sample("y", outcome, obs=batch.outcome)

    def decode(self, batch: Batch, state: Tensor | None = None) -> Decoded:
        """Run the network on a batch, continuing from a recurrent ``state`` if there is one."""
        if self._shared is not None and self._shared[0] is batch:
            return self._shared[1]
        return self._decode(batch, state)

    @contextmanager
    def sharing(self, batch: Batch, decoded: Decoded | None = None) -> Iterator[None]:
        """Within this block, the model and its guide share one run of the network on ``batch``."""
        self._shared = batch, decoded or self._decode(batch, None)
        try:
            yield
        finally:
            self._shared = None

    def state_after(self, batch: Batch) -> Tensor | None:
        """A recurrent history's state after each unit's last row."""
        return None

    def unseen_shock(self) -> int | None:
        """Where the last layer holds the shock of a period that training never saw, if it does."""
        return None

    def point_estimates(self) -> dict[str, Tensor]:
        """The fitted value, ``(member, 1, 1, size)``, of each site that all units share."""
        return {}

    def last_layer(self) -> tuple[list[Column], list[Column]]:
        """The weights that the offsets of the baseline and of the effect are linear in."""
        raise NotImplementedError

    @torch.no_grad()
    def draw_parameters(self) -> None:
        """Replace every member's parameters by a draw from the prior."""
        for parameter in self.likelihood.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.5)

    def _decode(self, batch: Batch, state: Tensor | None) -> Decoded:
        raise NotImplementedError
