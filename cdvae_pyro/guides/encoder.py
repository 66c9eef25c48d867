"""Guides that read a record with a network of their own, as a VAE's encoder does."""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from cdvae_pyro.guides.amortised import AmortisedGuide, Given
from cdvae_pyro.models.architecture import Architecture
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.decoder import Arm
from cdvae_pyro.models.members import PerMember
from cdvae_pyro.terms import Batch


class Encoder(nn.Module):
    """Base class of your own guide: a network from a record to the mean and scale of u.

    Each member gets its own copy. A record is ``rows``, ``(unit, time, input)``, holding each
    row's history, treatment and outcome, and ``mask``, ``(unit, time)``, which is False for rows
    that must be ignored. It may be False throughout.

    Examples
    --------
    >>> class Pooling(Encoder):
    ...     def build(self, inputs, latent_dim):
    ...         self.row = nn.Sequential(nn.Linear(inputs, 9), nn.SiLU(), nn.Linear(9, latent_dim))
    ...
    ...     def forward(self, rows, mask):
    ...         count = 1 + mask.sum(1, keepdim=True)
    ...         return (self.row(rows) * mask[..., None]).sum(1) / count, count**-0.5
    """

    def build(self, inputs: int, latent_dim: int) -> None:
        """Create the layers."""
        raise NotImplementedError(f"{type(self).__name__} must define build(inputs, latent_dim).")

    def forward(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the scale of u, which broadcast to ``(unit, latent)``."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(rows, mask).")

    def before_each_row(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The same from the rows before each, ``(unit, time, latent)``.

        By default this encodes every prefix, at a cost quadratic in the periods.
        """
        time = torch.arange(mask.shape[1], device=mask.device)
        prefixes = (mask & (time < t) for t in time)
        encoded = [torch.broadcast_tensors(*self(rows * m[..., None], m)) for m in prefixes]
        mean, scale = (torch.stack(parts, 1) for parts in zip(*encoded, strict=True))
        return mean, scale

    def side_loss(self, rows: Tensor, mask: Tensor) -> Tensor:
        """What to minimise besides the ELBO, ``(unit, time)``."""
        return rows.new_zeros(mask.shape)


class RecurrentEncoder(Encoder):
    """An LSTM whose last state gives the posterior, as in the original CDVAE.

    The ELBO trains it on whole records only. For ``given="past"``, a second readout learns to
    predict that final posterior from each earlier state, since the posterior given the past is
    the expectation of the posterior given all.

    Parameters
    ----------
    width : int
        The size of the state.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.width = width

    def extra_repr(self) -> str:
        return f"width={self.width}"

    def build(self, inputs: int, latent_dim: int) -> None:
        self.cell = nn.LSTM(inputs, self.width, batch_first=True)
        self.final = nn.Linear(self.width, 2 * latent_dim)
        self.early = nn.Sequential(
            nn.Linear(self.width + 1, self.width), nn.SiLU(), nn.Linear(self.width, 2 * latent_dim)
        )

    def forward(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self._final(self._states(rows, mask))

    def before_each_row(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self._early(self._states(rows, mask), mask)

    def side_loss(self, rows: Tensor, mask: Tensor) -> Tensor:
        with torch.no_grad():
            states = self._states(rows, mask)
            target, spread = (part[:, None] for part in self._final(states))
        mean, scale = self._early(states, mask)
        return (((target - mean) ** 2 + spread**2) / (2 * scale**2) + scale.log()).sum(-1) * mask

    def _states(self, rows: Tensor, mask: Tensor) -> Tensor:
        """The state at the latest unmasked row before each, and after the last."""
        states = pad(self.cell(rows)[0], (0, 0, 1, 0))
        latest = pad(mask * torch.arange(1, mask.shape[1] + 1, device=mask.device), (1, 0))
        return states.gather(1, latest.cummax(1).values[..., None].expand_as(states))

    def _final(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return _mean_and_scale(self.final(states[:, -1]))

    def _early(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        seen = (mask.cumsum(1) - mask.long()).log1p()[..., None]
        return _mean_and_scale(self.early(torch.cat([states[:, :-1], seen], -1)))


def _mean_and_scale(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw = outputs.chunk(2, -1)
    return mean, softplus(raw) + 1e-3


class EncoderGuide(AmortisedGuide):
    """q(u | record) = N(mean, scale²), with both from an :class:`Encoder`."""

    def __init__(self, model: Model, architecture: Architecture, encoder: Encoder) -> None:
        super().__init__(model)
        self.reads, self.bound = architecture.encoder_reads, architecture.encoder_bound
        inputs = len(self.reads) + 1 + 2 * len(model.encoding.treatment.coded)
        self.encoders: Any = PerMember.built(encoder, model.members, inputs, model.latent_dim)

    def posterior(self, batch: Batch) -> dist.TorchDistribution:
        rows = self._rows(batch)
        encoded = [torch.broadcast_tensors(*e(rows, batch.observed)) for e in self.encoders]
        mean, scale = (torch.stack(parts)[:, :, None] for parts in zip(*encoded, strict=True))
        return dist.Normal(mean, scale, validate_args=False).to_event(1)

    def belief(self, batch: Batch, arm: Arm, given: Given) -> EncoderBelief:
        if given == "all":
            posterior = self.posterior(batch)
            return EncoderBelief(posterior.mean, posterior.stddev)
        rows = self._rows(batch)
        encoded = (each.before_each_row(rows, batch.observed) for each in self.encoders)
        return EncoderBelief(*map(torch.stack, zip(*encoded, strict=True)))

    def side_loss(self, batch: Batch) -> Tensor:
        rows = self._rows(batch)
        return torch.stack([encoder.side_loss(rows, batch.observed) for encoder in self.encoders])

    def _rows(self, batch: Batch) -> Tensor:
        surprise = (
            self.model.likelihood.link.on_eta(batch.outcome, batch.previous) - batch.anchor
        ) / batch.spread
        code, surprise = self.model.encoding.treatment.code(batch.treatment), surprise[..., None]
        rows = torch.cat([batch.read(self.reads), code, surprise, code * surprise], -1)
        return rows.clamp(-self.bound, self.bound) * batch.observed[..., None]


@dataclass(frozen=True)
class EncoderBelief:
    """An encoder's normal posterior. It cannot respond to a draw of the last layer."""

    centre: Tensor
    scale: Tensor

    def sample(self, noise: Tensor, offsets: list[Tensor]) -> Tensor:
        return self.centre + self.scale * noise.permute(2, 0, 1)[:, :, None]

    def mean(self) -> Tensor:
        return self.centre

    def covariance(self) -> Tensor:
        return torch.diag_embed(self.scale.double() ** 2)
