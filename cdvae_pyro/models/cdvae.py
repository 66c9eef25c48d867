"""The CDVAE's generative model."""

from __future__ import annotations

import pyro
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.decoder import Decoder
from cdvae_pyro.models.heads import Decoded
from cdvae_pyro.models.latent import Static
from cdvae_pyro.models.layers import Column, Dense
from cdvae_pyro.models.outcome import OutcomeModel
from cdvae_pyro.models.priors import Prior


class CDVAEModel(OutcomeModel):
    """Outcomes given the history, the treatment, and adjustment variables nobody measured.

    For each member and unit::

        u   ~ p(u)
        η_t = a(h_t, w_t) + b(h_t, w_t) · u
        y_t ~ likelihood(η_t)

    where h_t = (x_≤t, w_<t, y_<t) is the history and one network, the decoder, gives a and b.
    Propensity weights and β belong to the loss and play no part here.
    """

    def forward(self, batch: Batch) -> Tensor:
        """Sample the site ``u`` and observe the site ``y``, which is ``(member, unit, time)``."""
        arm = self.decode(batch).observed  # a(h_t, w_t) and b(h_t, w_t)
        with self.plates(member=self.members, unit=batch.shape[0]):
            u = pyro.sample("u", self.latent.distribution(self.prior, batch.elapsed))
            return self.observe(batch, arm, u)

    def __init__(
        self, decoder: Decoder, likelihood: Likelihood, prior: Prior, latent: Static
    ) -> None:
        super().__init__(len(decoder.skip.weight), decoder.latent_dim, likelihood, prior, latent)
        self.decoder, self.linear = decoder, decoder.heads is None

    def state_after(self, batch: Batch) -> Tensor | None:
        return self.decoder.state_after(batch)

    def last_layer(self) -> tuple[list[Column], list[Column]]:
        return self.decoder.last_layer()

    def unseen_shock(self) -> int:
        return sum(column.layer.weight.shape[1] for column in self.last_layer()[0]) - 2

    @torch.no_grad()
    def draw_parameters(self) -> None:
        """Draw weights such that each output varies by about half the outcome's one-step error."""
        super().draw_parameters()
        for layer in self.decoder.modules():
            if isinstance(layer, Dense) and not layer.tied and layer.weight.numel():
                layer.weight.normal_(std=0.35 / layer.weight.shape[1] ** 0.5)
        self.decoder.skip.weight[:, 0].normal_(std=0.35)

    def _decode(self, batch: Batch, state: Tensor | None) -> Decoded:
        return self.decoder(batch, state)
