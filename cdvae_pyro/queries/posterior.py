"""Joint draws of the parameters and of every unit's u: the source of all results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Given
from cdvae_pyro.guides.standing import heard_ending
from cdvae_pyro.inference.ensemble import Blueprint, Ensemble
from cdvae_pyro.models.decoder import Theta
from cdvae_pyro.models.lasting import moved
from cdvae_pyro.queries.disagreement import Disagreement
from cdvae_pyro.queries.drawn import Drawn, Shares, by_row
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.support import CommonSupport, Judge
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Records
from cdvae_pyro.terms.contrasts import Setting

#: About how many values, rows times draws, are computed at once.
CHUNK_VALUES = 4_000_000


@dataclass(frozen=True, eq=False)
class Posterior:
    """A fitted program. Draw s uses member s mod M, then a last layer, then each u given that."""

    blueprint: Blueprint
    ensemble: Ensemble
    #: Roots R of the last layers' covariances R Rᵀ.
    roots: Tensor  # (member, weight, direction)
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

    @property
    def confounding(self) -> str:
        """What results allow for besides the history: ``"lasting"`` traits, or ``"none"``."""
        return "none" if self.ensemble.model.lasting is None else "lasting"

    @property
    def attrs(self) -> dict[str, Any]:
        """What every result says of itself: that, and whom it is about."""
        return {"confounding": self.confounding, "about": self.blueprint.encoding.columns.about}

    def judge(self, batch: Batch) -> Judge:
        """What the training data can speak for in these rows."""
        return Judge(self.support, batch, self.ensemble.model.propensity)

    @torch.no_grad()
    def supported(self, records: Records, settings: Sequence[Setting]) -> np.ndarray:
        """Whether all these settings occur among rows like each of a panel's sorted ones."""
        result = torch.zeros(len(records.panel), dtype=torch.bool)
        for chunk in records.chunks(CHUNK_ROWS):
            batch, (rows, present) = records.batch(chunk), records.rows(chunk)
            found = self.judge(batch).all(settings, batch.treatment_or_blank)
            result[rows[present]] = found[present]
        return result.numpy()

    def held_out(
        self, records: Records, units: np.ndarray | None = None, longest: int | None = None
    ) -> Iterator[HeldOut]:
        """Every unit, or those given, once, with at most its ``longest`` first rows.

        A lone member also serves the units it trained on.
        """
        kind = records.encoding.treatment
        # Averages integrate each row over its doses, which takes memory for every cell of each.
        rows_at_once = CHUNK_ROWS // max(len(kind.cells) * len(kind.doses), 1)
        for fold, chunk in self.ensemble.by_fold(records, rows_at_once, units):
            batch = records.batch(chunk).map(lambda field: field[:, :longest])
            rows = records.rows(chunk)[0][:, :longest]
            yield HeldOut(self.folds[fold], batch, chunk, rows, self.judge(batch))

    @property
    def cross_fitted(self) -> bool:
        """Whether results that look ahead use only the member that never trained on the unit.

        Any other has seen the outcomes still to come, so a ranking by it would confirm itself.
        """
        several = self.samples is None and len(self.folds) > 1
        return several and self.blueprint.architecture.cross_fitted

    def split(
        self, records: Records, ahead: bool, cells: int, units: np.ndarray | None = None
    ) -> Iterator[tuple[int | None, np.ndarray]]:
        """Chunks of units, each with the only member that serves them, or None if all do."""
        if ahead and self.cross_fitted:
            return self.ensemble.by_fold(records, max(cells // len(self.folds), 1), units)
        return ((None, chunk) for chunk in records.chunks(max(cells, 1), units))

    def chunks(
        self, records: Records, given: Given, draws: int, seed: int, units: np.ndarray | None
    ) -> Iterator[Shares]:
        """:meth:`drawn` for all units or those given, a few at a time."""
        for only, chunk in self.split(records, given == "past", CHUNK_VALUES // draws, units):
            yield chunk, self.drawn(records, chunk, given, draws, seed, only)

    def by_row(
        self, records: Records, given: Given, draws: int, seed: int, quantity: Callable
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A quantity's draws by input position.

        A row with no outcome from there on has only its past, and gets the same draws either way.
        """
        panel = records.panel
        recorded = np.where(np.isnan(panel.outcome), -1, np.arange(len(panel)))
        last = np.maximum.reduceat(recorded, panel.starts[:-1])
        pending = np.arange(len(panel)) > last[panel.unit_of_row]
        pending &= given == "all" and self.cross_fitted
        chunks = partial(self.chunks, records, given, draws, seed, None)
        yield from by_row(records, chunks, quantity, draws, ~pending)
        if len(units := np.unique(panel.unit_of_row[pending])):
            chunks = partial(self.chunks, records, "past", draws, seed, units)
            yield from by_row(records, chunks, quantity, draws, pending)

    def drawn(
        self,
        records: Records,
        units: np.ndarray,
        given: Given,
        draws: int,
        seed: int,
        only: int | None = None,
        certain: bool = False,
    ) -> Iterator[tuple[slice, Drawn]]:
        """For each member, or the ``only`` one: which draws are its own, and those draws.

        If ``certain``, only u is drawn.
        """
        batch, indices = records.batch(units), range(len(self.members)) if only is None else [only]
        noise = self._noise(records, units, draws, seed)
        layers = np.random.default_rng(seed).standard_normal(
            (draws, self.roots.shape[-1]), np.float32
        )
        for place, index in enumerate(indices[:draws]):
            member, own = self.members[index], slice(place, None, len(indices))
            model, theta = member.model, {} if certain else self._parameters(index, layers[own])
            law = None if model.lasting is None else model.propensity(batch)
            decoded = factual = model.decode(batch, theta, law=law)
            belief = member.guide.belief(batch, factual.observed, given)
            moves = (
                [0 * s.observed.offset for s in factual.sides] if certain else factual.departures()
            )
            latent = belief.sample(noise[..., own], moves)
            if given == "all" and model.transition.ending is not None:
                latent = latent + heard_ending(member.guide, batch, records.panel, units)
            if model.lasting and law:
                traits = model.lasting.traits(law, batch, given)
                decoded = moved(factual, law.kind, traits, theta.get("doubt"))
                theta["traits"] = traits[:, :, -1:]
            key = (seed, index, int(records.panel.keys[units[0]]))
            doubt = (
                None if only is None else Disagreement(self.ensemble, batch, factual, belief, draws)
            )
            factual = factual if given == "past" else decoded
            yield own, Drawn(member, units, batch, theta, decoded, latent, key, doubt, factual)

    def _parameters(self, member: int, normal: np.ndarray) -> Theta:
        """Draws of a last layer, and of the error in any lasting confounding, from this noise."""
        noise = torch.tensor(normal)
        width = noise.shape[1] - self.ensemble.model.doubts
        if self.samples is not None:  # A draw of NUTS is a last layer already.
            noise[:, :width] = 0
        return {"layer": noise @ self.roots[member % len(self.roots)].T, "doubt": noise[:, width:]}

    def _noise(self, records: Records, units: np.ndarray, draws: int, seed: int) -> Tensor:
        """Each unit has its own stream, so its draws do not depend on who else is in the panel."""
        sizes = [self.members[0].guide.noise_size(n) for n in records.panel.lengths[units].tolist()]
        noise = np.full((len(units), max(sizes), draws), 0.5, np.float32)
        for block, size, key in zip(noise, sizes, records.panel.keys[units].tolist(), strict=True):
            np.random.default_rng([seed, key, 1]).random(out=block[:size], dtype=np.float32)
        # Normal quantiles of whole arrays take half the time of NumPy's normal numbers.
        return torch.from_numpy(noise).mul_(2).sub_(1 - 2**-24).erfinv_().mul_(2**0.5)
