"""Draws of θ and u for some units, and the program run at those draws."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.assignment import as_recorded
from cdvae_pyro.models.cdvae import Row, plates
from cdvae_pyro.models.decoder import Decoded, Outcome, Theta
from cdvae_pyro.models.lasting import trait_loadings
from cdvae_pyro.queries.disagreement import Disagreement
from cdvae_pyro.queries.handlers import Redraw, afresh, period_by_period, where_blank
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import Batch, Records
from cdvae_pyro.terms.contrasts import Setting

#: A quantity's ``(draw, unit, time)`` draws, and perhaps the same without their noise.
Values = list[Tensor]


def with_means(row: Row) -> Values:
    """A row's outcomes and, where a few of them could decide their mean, their expectations."""
    exponential = row.outcome.likelihood.link.exponential
    return [row.batch.outcome, row.outcome.mean] if exponential else [row.batch.outcome]


@dataclass(frozen=True)
class Drawn:
    """One member's draws for a batch. Draws lead: tensors are ``(draw, unit, time, ...)``."""

    member: Ensemble
    #: The units' positions in the panel.
    units: np.ndarray
    batch: Batch
    theta: Theta
    #: The decoder's run on the batch at ``theta``.
    decoded: Decoded
    latent: Tensor  # (draw, unit, time or 1, latent)
    #: The seed, the member and the chunk, which seed any further noise.
    key: tuple[int, ...]
    #: If this member serves by itself, what the others add to its effects.
    disagreement: Disagreement | None = None
    #: ``decoded`` once it has also heard each row's own treatment, for outcomes under that one.
    factual: Decoded | None = None

    def run(self, *handlers: Messenger, fill: bool = False) -> Row:
        """Run the recorded rows under handlers; see :meth:`run_on`."""
        with isolated(*self.key), self.member.model.sharing(self.batch, self.decoded):
            draws = plates(draw=len(self.latent))
            return self.run_on(self.batch, self.latent, None, *handlers, draws, fill=fill)

    def run_on(
        self, rows: Batch, latent: Tensor, past: Row | None, *handlers: Any, fill: bool
    ) -> Row:
        """Run any rows under handlers. With ``fill``, the propensity draws the blank treatments."""
        model, fill = self.member.model, fill and bool((rows.assigned != rows.present).any())
        with ExitStack() as stack:
            for handler in (*[Redraw(w=where_blank(rows.known))] * fill, *handlers):
                stack.enter_context(handler)
            assignment = model.propensity if fill else as_recorded
            return model.row(rows, latent, self.theta, assignment, past)

    @cached_property
    def natural(self) -> Tensor:
        """The recorded treatments, with the propensity's draws for the blank ones."""
        whole = bool((self.batch.assigned == self.batch.present).all())
        return self.batch.treatment if whole else self.run(fill=True).batch.treatment

    @cached_property
    def standing(self) -> Tensor:
        """The traits in the last rows, ``(draw, unit, 1, trait)``, like :class:`Standing`."""
        encoding, last = self.member.model.encoding, self.batch.present.sum(1) - 1
        loadings, units = trait_loadings(self.decoded, encoding.treatment), torch.arange(len(last))
        latent = self.latent[:, units, last.clamp(max=self.latent.shape[2] - 1)]
        traits = torch.einsum("ujk,duk->duj", loadings[0, units, last], latent)[:, :, None]
        if "traits" in self.theta:
            traits = traits + self.theta["traits"][..., 0, :, 0]
        return traits / encoding.outcome.spread

    def doing(self, setting: Setting) -> Messenger:
        """The intervention that gives each row this setting of its treatments."""
        natural = self.batch.treatment if setting.fixed else self.natural
        return poutine.do(data={"w": self._set(setting, natural)})

    def under(self, setting: Setting) -> Outcome:
        """The law of each outcome, had its row's treatments been set so."""
        return self.run(self.doing(setting)).outcome

    def effect(self, sides: tuple[Setting, Setting]) -> Tensor:
        """The difference of expected outcomes between the two sides of a contrast."""
        treated, untreated = map(self.under, sides)
        effect = treated.mean - untreated.mean
        if self.disagreement is None:
            return effect
        return effect + self.disagreement.by_row(
            [self._set(side, self.batch.treatment) for side in sides]
        )

    def replicates(self) -> Tensor:
        """Outcomes with their noise, from one stream, under the recorded treatments."""
        return self.run(Redraw(y=afresh)).batch.outcome

    def expectations(self, setting: Setting) -> Tensor:
        """Outcomes without their noise."""
        return self._for(setting).under(setting).mean

    def outcomes(self, setting: Setting) -> Values:
        """Outcomes with their noise."""
        noise = Redraw(y=period_by_period(*self.key))
        if not setting.changed.any():
            return with_means(self._for(setting).run(noise, fill=True))
        return with_means(self.run(noise, self.doing(setting)))

    def _set(self, setting: Setting, natural: Tensor) -> Tensor:
        encoding = self.member.model.encoding
        return encoding.permitted(setting.of(encoding.treatment, natural), self.batch.covariates)

    def _for(self, setting: Setting) -> Drawn:
        return (
            self if setting.changed.any() else replace(self, decoded=self.factual or self.decoded)
        )


#: Some units' positions, and for each member which draws are its own, and those draws.
Shares = tuple[np.ndarray, Iterable[tuple[slice, Drawn]]]


@torch.no_grad()
def by_row(
    records: Records,
    chunks: Callable[[], Iterable[Shares]],
    quantity: Callable,
    draws: int,
    wanted: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A ``(draw, unit, time)`` quantity of a :class:`Drawn`, as input positions and their draws.

    ``wanted`` says which of the sorted rows to give. If the quantity comes with expectations, their
    mean follows the draws as one more column.
    """
    for units, shares in chunks():
        rows, present = records.rows(units)
        values, means = torch.empty(*rows.shape, draws), []
        for own, drawn in shares:
            found = quantity(drawn)
            found, *expected = found if isinstance(found, list) else [found]
            values[..., own] = found.permute(1, 2, 0)
            means += [each.sum(0)[..., None] / draws for each in expected]
        values = torch.cat([values, torch.stack(means).sum(0)], -1) if means else values
        present = present & torch.from_numpy(wanted)[rows]
        kept = values.flatten(0, 1) if present.all() else values[present]
        if len(kept):
            yield records.panel.order[rows[present].numpy()], kept.numpy()
