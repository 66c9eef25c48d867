"""G-computation: the program run forward, row by row, under a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.distributions import Normal, Uniform
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.arguments import check_draws
from cdvae_pyro.errors import PanelError
from cdvae_pyro.models.cdvae import Row
from cdvae_pyro.models.decoder import Theta
from cdvae_pyro.queries.drawn import Drawn, with_means
from cdvae_pyro.queries.handlers import Draw, Policy, Redraw, by_quantile
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.regimen import Plan, Regimen, Rule, follow
from cdvae_pyro.queries.support import Judge
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Records
from cdvae_pyro.terms.contrasts import Setting
from cdvae_pyro.terms.covariates import carry_forward
from cdvae_pyro.terms.history import History


class Paths(NamedTuple):
    """One member's paths under a plan, ``(draw, copy, unit, step)``, as if no record ended."""

    #: Expected outcomes or, for one copy, what :func:`with_means` gives in place of the copies.
    outcomes: Tensor
    #: The chance that an event ends the record in each step, if it gets there.
    hazards: Tensor
    #: The share of each unit's paths that is still within support, and the first path.
    within: Tensor
    first: Batch

    @property
    def reached(self) -> Tensor:
        """The chance that the record gets to each step."""
        return pad((1 - self.hazards[..., :-1]).cumprod(-1), (1, 0), value=1.0)

    @property
    def endings(self) -> Tensor:
        """The chance that it ends there."""
        return self.reached * self.hazards


@dataclass
class Rollout:
    """Each unit's coming periods, under the plans, by name, that a user gave.

    They begin at its last row if that is today's, with no treatment or outcome yet, or else after.
    """

    posterior: Posterior
    records: Records
    plans: Mapping[str, Plan]
    known: Mapping[str, Any] | None
    horizon: int | None
    draws: int
    seed: int

    def __post_init__(self) -> None:
        check_draws(self.draws, self.seed)
        self.regimen = Regimen.read(self.records, self.plans, self.known, self.horizon)
        self._held = self.posterior.support.outcomes(self.records.encoding)
        #: The positions of the units that have a future.
        self.units = np.flatnonzero(~self.records.panel.ended)
        if not len(self.units):
            raise PanelError(
                f"An event in {self.records.encoding.columns.ending!r} has ended every record "
                "here, so there is nothing to plan. Leave out the rows from which to plan on."
            )

    @cached_property
    def _today(self) -> np.ndarray:
        """Whether each unit's plan begins at its last row."""
        panel = self.records.panel
        last = panel.starts[1:] - 1
        return np.isnan(panel.by_column[last]).all(1) & np.isnan(panel.outcome[last])

    @cached_property
    def times(self) -> tuple[np.ndarray, np.ndarray]:
        """Each ``(unit, step)`` as the time column would write it, and on the clock."""
        panel, today = self.records.panel, self._today
        times = panel.future_times(self.regimen.horizon, self.records.encoding.calendar.step)
        last = panel.starts[1:][today] - 1
        written = panel.frame[panel.columns.time].iloc[panel.order[last]].to_numpy()
        for coming, now in zip(times, (written, panel.clock[last]), strict=True):
            coming[today] = np.roll(coming[today], 1, 1)
            coming[today, 0] = now
        return times

    @cached_property
    def _last_outcome(self) -> Tensor:
        """Each unit's latest recorded outcome, in its own units."""
        panel = self.records.panel
        return torch.from_numpy(carry_forward(panel.outcome, panel)[panel.starts[1:] - 1])

    def pieces(self, copies: int) -> Iterator[tuple[slice, Drawn]]:
        """Each serving member's draws for a few units at a time, so that their paths stay few."""
        posterior, records = self.posterior, self.records
        groups = self.units[self._today[self.units]], self.units[~self._today[self.units]]
        splits = (posterior.split(records, True, 8_000_000 // self.draws, own) for own in groups)
        for only, chunk in chain(*splits):
            serving = len(posterior.members) if only is None else 1
            paths = len(chunk) * copies * math.ceil(self.draws / serving)
            for units in np.array_split(chunk, min(math.ceil(paths / CHUNK_ROWS), len(chunk))):
                yield from posterior.drawn(records, units, "all", self.draws, self.seed, only)

    def run(
        self, drawn: Drawn, plan: Setting | Rule, copies: int, news: Tensor | None = None
    ) -> Paths:
        """Simulate a plan, with any ``(step, draw, side, trait)`` ``news`` added to the traits.

        Every random number follows from the step alone, so all plans meet the same futures.
        """
        model, encoding, draws = drawn.member.model, self.records.encoding, len(drawn.latent)
        units, today = np.tile(drawn.units, copies), bool(self._today[drawn.units[0]])
        history, row, latent, treated = self._start(drawn, copies, today)
        previous = treated, self._last_outcome[units, None].expand(draws, -1, -1)
        within, noise = torch.tensor(True), by_quantile(mirrored=copies > 1)
        values, hazards, shares, first = [], [], [], []
        with isolated(*drawn.key[:2]):
            theta = drawn.theta | model.transition.draw_weights(draws)
        if "traits" in theta:
            theta["traits"] = torch.cat([theta["traits"]] * copies, 1)
        theta["standing"] = torch.cat([drawn.standing] * copies, 1)
        # The paths of an event are those on which it has not happened yet.
        outcomes = (
            (lambda site: torch.zeros(site["fn"].batch_shape)) if encoding.columns.event else noise
        )
        for step, clock in enumerate(self.times[1][units].T):
            recorded = today and not step
            history, now = self._next(history, row.batch, units, step, clock, recorded)
            at = replace(drawn, theta=theta | {"layer": self._shocked(drawn, step)})
            if news is not None:
                at.theta.update(self._informed(theta, news, step))
            choose = partial(self._treat, plan, at, now, units, step, previous, noise)
            policy = Policy(choose, list(self._known(units, step, clock)))
            redrawn = Redraw(
                x=(lambda site: site["value"].clone()) if recorded else noise, y=outcomes
            )
            with isolated(*drawn.key, step), Redraw(u=noise):
                latent = latent if recorded else model.latent.after(latent)
                row = at.run_on(now, latent, row, policy, redrawn, fill=False)
            scale = encoding.outcome
            previous = row.batch.treatment, scale.shift + scale.scale * row.batch.outcome.double()
            values.append(row.outcome.mean if copies > 1 else torch.cat(with_means(row), 1))
            hazards.append(model.hazard(row, at.theta))
            judge = Judge(self.posterior.support, row.batch, model.propensity)
            within = within & judge(row.batch.treatment, policy.changed)
            shares.append(within.view(draws * copies, -1).float().mean(0))
            first.append(row.batch.map(lambda field: field[0, : len(drawn.units)].clone()))
        found = (torch.cat(x, -1).unflatten(1, (-1, len(drawn.units))) for x in (values, hazards))
        return Paths(*found, torch.stack(shares, -1), Batch.in_turn(first))  # type: ignore[call-arg]

    def _informed(self, theta: Theta, news: Tensor, step: int) -> Theta:
        """The traits with a step's news. Its covariates follow those of the step before."""
        now, before = news[step, :, None, None, ..., None], news[max(step - 1, 0), :, None, None, 0]
        traits = theta.get("traits", 0 * now)
        return {
            "traits": traits + pad(now, (0, traits.shape[-1] - 1)),
            "standing": theta["standing"] + before / self.records.encoding.outcome.spread,
        }

    def _start(self, drawn: Drawn, copies: int, today: bool) -> tuple[History, Row, Tensor, Tensor]:
        """Each unit's last history, row and u, and the treatments before its plan, as paths.

        Those are ``(draw, copy × unit, 1, ...)``.
        """
        own, batch = torch.arange(len(drawn.units)).repeat(copies), drawn.batch
        last = batch.present.sum(1)[own] - 1

        def at_the_end(field: Tensor) -> Tensor:
            return field[own, last, None].expand(len(drawn.latent), -1, 1, *field.shape[2:])

        history = self.records.history(self.records.rows(drawn.units)[0]).map(at_the_end)
        treated, past = batch.treatment_or_blank, batch
        if today:
            treated = torch.cat([torch.nan * treated[:, :1], treated[:, :-1]], 1)
            past = replace(batch, present=pad(batch.present[:, 1:], (0, 1)))
        state = drawn.member.model.decoder.state_after(past)
        state = None if state is None else state[own.repeat(len(drawn.latent))]
        latent = drawn.latent[:, own, last.clamp(max=drawn.latent.shape[2] - 1), None]
        row = Row(batch.map(at_the_end), None, state)  # type: ignore[arg-type]
        return history, row, latent, at_the_end(treated)

    def _next(
        self,
        history: History,
        row: Batch,
        units: np.ndarray,
        step: int,
        clock: np.ndarray,
        stay: bool,
    ) -> tuple[History, Batch]:
        """Move on from a finished row, or ``stay`` at today's, for the sites to be drawn."""
        encoding, extra, unset = self.records.encoding, row.extra.clone(), 0 * row.spread
        period, trend = (
            when(clock)[:, None].expand_as(unset)
            for when in (encoding.calendar.period, encoding.calendar.trend)
        )
        for column, planned in self.regimen.extra.items():
            extra[..., column] = planned[units, step, None]
        if encoding.outcome.link.exponential:  # for at most the training panel's span again
            trend = trend.clamp(-3, 3)
        history = (
            history if stay else encoding.advance(history, row, torch.ones(1), trend, self._held)
        )
        return history, encoding.batch(history, row.treatment, unset, extra, period, row.present)

    def _shocked(self, drawn: Drawn, step: int) -> Tensor:
        """The last layer with a future period's own shock, which all units share."""
        layer, unseen = drawn.theta["layer"].clone(), [*drawn.member.model.decoder.unseen_shocks]
        if unseen:
            size = self.posterior.roots[drawn.key[1], unseen].norm(dim=-1).expand(len(layer), -1)
            with isolated(*drawn.key[:2], step):
                layer[:, unseen] = pyro.sample("shock", Normal(0, size, False))
        return layer

    def _known(
        self, units: np.ndarray, step: int, clock: np.ndarray
    ) -> Iterator[tuple[slice, Tensor]]:
        """The covariate columns that are not left to the transition."""
        encoding = self.records.encoding
        for covariate, span in encoding.spans():
            if (known := self.regimen.covariates.get(covariate.name)) is not None:
                yield span, known[units, step, None].float()
            elif covariate.name == encoding.columns.time:
                yield span, torch.from_numpy(covariate.standardise(clock))[:, None].float()

    def _treat(
        self,
        plan: Setting | Rule,
        drawn: Drawn,
        now: Batch,
        units: np.ndarray,
        step: int,
        previous: tuple[Tensor, Tensor],
        noise: Draw,
        x: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The paths' treatments once their covariates are drawn, and which the plan changed."""
        encoding, (w, y) = self.records.encoding, previous
        kind, shape = encoding.treatment, (*y.shape, len(encoding.treatment.columns))

        def sample(name: str, law: TorchDistributionMixin, stream: int) -> Tensor:
            with isolated(*drawn.key, step, stream), Redraw(**{name: noise}):
                return pyro.sample(name, law)

        if isinstance(plan, Setting):
            setting = Setting(*(values[units, step, None].expand(shape) for values in plan))
        else:
            ids = self.records.panel.units.take(np.tile(units, len(x)))
            seen = x.flatten(0, 2), kind.split(w).flatten(0, 2), y.flatten()
            coins = sample("coins", Uniform(torch.zeros(shape), 1, False), 0).flatten(0, 2).T
            setting = follow(plan, encoding, ids, step + 1, seen, coins.numpy())
            setting = Setting(*(values.reshape(shape) for values in setting))
        if not setting.fixed:
            w = sample(
                "natural", drawn.member.model.propensity(encoding.with_covariates(now, x)), 1
            )
        return encoding.permitted(setting.of(kind, w), x), setting.changed
