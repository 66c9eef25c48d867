"""The decoder of a hurdle family: one decoder for the amount, and one for whether there is any."""

from collections.abc import Callable
from dataclasses import replace

import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor

from cdvae_pyro.models.decoder import Decoded, Decoder, Theta
from cdvae_pyro.models.layers import Column
from cdvae_pyro.terms import Batch


class TwoPart(Decoder):
    """Both read the same history and load on the same u. The hurdle's sites are ``hurdle_…``."""

    def __init__(self, amount: Decoder, hurdle: Decoder) -> None:
        super().__init__()
        self.amount, self.hurdle = amount, hurdle
        self.latent_dim, self.linear = amount.latent_dim, amount.linear
        self.follows = amount.follows
        self.split = sum(c.layer.weight.shape[1] for part in amount.last_layer() for c in part)
        self.unseen_shocks = (
            *amount.unseen_shocks,
            *(self.split + i for i in hurdle.unseen_shocks),
        )

    @property
    def sides(self) -> list[Decoder]:
        return [self.amount, self.hurdle]

    def forward(self, batch: Batch, theta: Theta, state: Tensor | None, mean: Tensor) -> Decoded:
        theta, own = dict(theta), {n: theta[f"hurdle_{n}"] for n in self.hurdle.estimates()}
        if "layer" in theta:
            theta["layer"], own["layer"] = theta["layer"].tensor_split([self.split], -1)
        states = (None, None) if state is None else state.chunk(2, -1)
        ones = torch.ones_like(batch.spread)
        rows = replace(batch, anchor=self.hurdle.outcome.level * ones, spread=ones)
        amount = self.amount(batch, theta, states[0], mean)
        hurdle = self.hurdle(rows, own, states[1], mean)
        return replace(amount, hurdle=hurdle, state=_joined(amount.state, hurdle.state))

    def state_after(self, batch: Batch) -> Tensor | None:
        return _joined(*(side.state_after(batch) for side in self.sides))

    def last_layer(self) -> list[list[Column]]:
        return self.amount.last_layer() + self.hurdle.last_layer()

    def estimates(self) -> Theta:
        return self._both(lambda side: side.estimates(), "", "hurdle_")

    def priors(self) -> dict[str, TorchDistributionMixin]:
        return self._both(lambda side: side.priors(), "", "hurdle_")

    def weight_priors(self) -> dict[str, TorchDistributionMixin]:
        return self._both(lambda side: side.weight_priors(), "amount.", "hurdle.")

    def _both[Value](
        self, of: Callable[[Decoder], dict[str, Value]], *prefixes: str
    ) -> dict[str, Value]:
        pairs = zip(prefixes, self.sides, strict=True)
        return {prefix + name: value for prefix, side in pairs for name, value in of(side).items()}


def _joined(amount: Tensor | None, hurdle: Tensor | None) -> Tensor | None:
    return None if amount is None or hurdle is None else torch.cat([amount, hurdle], -1)
