"""Joint draws of the parameters and of every unit's u: the source of all results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.guides.amortised import Given
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.models.heads import Decoded

#: About how many values, rows times draws, are computed at once.
CHUNK_VALUES = 4_000_000


@dataclass
class Drawn:
    """One member's draws for a batch. Draws lead: tensors are ``(draw, unit, time, ...)``.

    Attributes
    ----------
    units
        The units' positions in the panel.
    layer : ``(draw, weight)``
        Each draw's departure from the last layer's mode, shared by all units.
    latent : ``(draw, unit, time or 1, latent)``
    key
        The seed, the member and the chunk, which seed any further noise.
    """

    member: Ensemble
    units: np.ndarray
    batch: Batch
    decoded: Decoded
    layer: Tensor
    latent: Tensor
    key: tuple[int, ...]

    @cached_property
    def departures(self) -> tuple[Tensor, Tensor]:
        """What :attr:`layer` adds to the baseline and to the effect."""
        designs = [design[0] for design in self.decoded.basis()]
        parts = self.layer.split([design.shape[-1] for design in designs], -1)
        baseline, effect = (d @ part.T for d, part in zip(designs, parts, strict=True))
        return baseline.permute(2, 0, 1), effect.permute(2, 0, 1)

    def departure(self, treatment: Tensor | float) -> Tensor:
        """What :attr:`layer` adds to η under these treatments."""
        baseline, effect = self.departures
        return torch.addcmul(baseline, torch.as_tensor(treatment - self.decoded.centre), effect)

    def predictor(self, treatment: Tensor | float) -> tuple[Tensor, dict[str, Tensor]]:
        """η and the likelihood's further predictors, under these treatments."""
        if isinstance(treatment, Tensor) and treatment.dim() == 3:
            (off, if_off), (on, if_on) = self.predictor(0.0), self.predictor(1.0)
            predictors = {name: if_off[name].lerp(if_on[name], treatment) for name in if_on}
            return off.lerp(on, treatment), predictors
        arm = self.decoded.arm(treatment)
        return arm.eta(self.latent) + self.departure(treatment), arm.predictors

    def expected(self, treatment: Tensor | float) -> Tensor:
        """The expected outcome under these treatments, in the model's units."""
        eta, predictors = self.predictor(treatment)
        return self.member.model.likelihood.mean(eta, **predictors)

    def factual(self) -> Tensor:
        """The observed treatments, with each blank one drawn from its propensity."""
        batch = self.batch
        if (batch.assigned == batch.present).all():
            return batch.treatment
        with seeded(*self.key):
            uniform = torch.rand(len(self.layer), *batch.shape)
        guess = uniform < self.member.propensity(batch).sigmoid()
        return torch.where(batch.assigned, batch.treatment, guess.float())

    def outcomes(self, treatment: Tensor | float) -> Tensor:
        """Outcomes with their noise, in the model's units."""
        eta, predictors = self.predictor(treatment)
        outcomes = torch.empty_like(eta)
        # A stream for each period: samplers that reject would let later rows disturb earlier ones.
        for t in range(eta.shape[-1]):
            column = {name: value[..., t, None] for name, value in predictors.items()}
            with seeded(*self.key, t):
                distribution = self.member.model.likelihood.distribution(
                    eta[..., t, None], **column
                )
                outcomes[..., t, None] = distribution.sample()
        return outcomes


@dataclass(frozen=True)
class Posterior:
    """Draw s uses member s mod M, then a last layer, then each unit's u given that layer.

    Attributes
    ----------
    members
        Each member by itself.
    roots : ``(member, weight, weight)``
        Roots R of the last layers' covariances R Rᵀ.
    """

    members: list[Ensemble]
    roots: Tensor

    def drawn(
        self, records: Records, units: np.ndarray, given: Given, draws: int, seed: int
    ) -> Iterator[tuple[slice, Drawn]]:
        """For each member, which draws are its own and those draws for these units."""
        batch, count = records.batch(units), len(self.members)
        noise = self._noise(records, units, draws, seed)
        layers = np.random.default_rng(seed).standard_normal(
            (draws, self.roots.shape[-1]), np.float32
        )
        for index, member in enumerate(self.members[:draws]):
            own = slice(index, None, count)
            decoded = member.model.decode(batch)
            layer = torch.from_numpy(layers[own]) @ self.roots[index].T
            key = (seed, index, int(records.panel.keys[units[0]]))
            drawn = Drawn(member, units, batch, decoded, layer, torch.empty(0), key)
            belief = member.guide.belief(batch, decoded.observed, given)
            drawn.latent = belief.sample(noise[..., own], drawn.departure(batch.treatment))
            yield own, drawn

    def by_row(
        self,
        records: Records,
        given: Given,
        draws: int,
        seed: int,
        quantity: Callable[[Drawn], Tensor],
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A ``(draw, unit, time)`` quantity in chunks of input positions and their draws."""
        for units in records.chunks(max(CHUNK_VALUES // draws, 1)):
            rows, present = records.rows(units)
            values = torch.empty(*rows.shape, draws)
            with torch.no_grad():
                for own, drawn in self.drawn(records, units, given, draws, seed):
                    values[..., own] = quantity(drawn).permute(1, 2, 0)
            kept = values.flatten(0, 1) if present.all() else values[present]
            yield records.panel.order[rows[present].numpy()], kept.numpy()

    def _noise(self, records: Records, units: np.ndarray, draws: int, seed: int) -> Tensor:
        """Each unit has its own stream, so its draws do not depend on who else is in the panel."""
        sizes = [self.members[0].guide.noise_size(n) for n in records.panel.lengths[units].tolist()]
        noise = np.zeros((len(units), max(sizes), draws), np.float32)
        for block, size, key in zip(noise, sizes, records.panel.keys[units].tolist(), strict=True):
            np.random.default_rng([seed, key, 1]).standard_normal(
                out=block[:size], dtype=np.float32
            )
        return torch.from_numpy(noise)
