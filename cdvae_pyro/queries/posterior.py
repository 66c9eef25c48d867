"""Joint draws of the parameters and of every unit's u: the source of all results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Given
from cdvae_pyro.inference.ensemble import Blueprint, Ensemble
from cdvae_pyro.queries.drawn import Drawn, Shares
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.support import CommonSupport
from cdvae_pyro.terms import Records

#: About how many values, rows times draws, are computed at once.
CHUNK_VALUES = 4_000_000
#: About how many rows go through a held-out member at once.
CHUNK_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Posterior:
    """A fitted program. Draw s uses member s mod M, then a last layer, then each u given that."""

    blueprint: Blueprint
    ensemble: Ensemble
    #: Roots R of the last layers' covariances R Rᵀ.
    roots: Tensor  # (member, weight, weight)
    support: CommonSupport
    #: After NUTS, an ensemble with one member for each of its draws, which results then use.
    samples: Ensemble | None

    @cached_property
    def folds(self) -> list[Ensemble]:
        """Each trained member by itself."""
        return self.ensemble.views()

    @cached_property
    def members(self) -> list[Ensemble]:
        """Each member that draws come from, by itself."""
        return self.folds if self.samples is None else self.samples.views()

    def supported(self, records: Records) -> np.ndarray:
        """Whether each arm occurs among rows like each of a panel's sorted ones, ``(row, arm)``."""
        return self.support.by_row(records, self.ensemble.model.propensity)

    def held_out(self, records: Records, units: np.ndarray | None = None) -> Iterator[HeldOut]:
        """Every unit, or those given, once. A lone member also serves the units it trained on."""
        units = np.arange(records.panel.n_units) if units is None else units
        owners = self.ensemble.folds(records.panel)[units] % len(self.folds)
        for index, member in enumerate(self.folds):
            for chunk in records.chunks(CHUNK_ROWS, units[owners == index]):
                yield HeldOut(member, records.batch(chunk), chunk, records.rows(chunk)[0])

    def chunks(self, records: Records, given: Given, draws: int, seed: int) -> Iterator[Shares]:
        """:meth:`drawn` for all units, a few at a time."""
        for units in records.chunks(max(CHUNK_VALUES // draws, 1)):
            yield units, self.drawn(records, units, given, draws, seed)

    def drawn(
        self, records: Records, units: np.ndarray, given: Given, draws: int, seed: int
    ) -> Iterator[tuple[slice, Drawn]]:
        """For each member, which draws are its own and those draws for these units."""
        batch, members = records.batch(units), self.members
        noise = self._noise(records, units, draws, seed)
        layers = np.random.default_rng(seed).standard_normal(
            (draws, self.roots.shape[-1]), np.float32
        )
        for index, member in enumerate(members[:draws]):
            own = slice(index, None, len(members))
            layer = torch.from_numpy(layers[own])
            theta = {"layer": layer @ self.roots[index].T if self.samples is None else 0 * layer}
            decoded = member.model.decode(batch, theta)
            belief = member.guide.belief(batch, decoded.observed, given)
            latent = belief.sample(noise[..., own], decoded.departure(batch.treatment))
            key = (seed, index, int(records.panel.keys[units[0]]))
            yield own, Drawn(member, units, batch, theta, decoded, latent, key)

    def _noise(self, records: Records, units: np.ndarray, draws: int, seed: int) -> Tensor:
        """Each unit has its own stream, so its draws do not depend on who else is in the panel."""
        sizes = [self.members[0].guide.noise_size(n) for n in records.panel.lengths[units].tolist()]
        noise = np.zeros((len(units), max(sizes), draws), np.float32)
        for block, size, key in zip(noise, sizes, records.panel.keys[units].tolist(), strict=True):
            np.random.default_rng([seed, key, 1]).standard_normal(
                out=block[:size], dtype=np.float32
            )
        return torch.from_numpy(noise)
