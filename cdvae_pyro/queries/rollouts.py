"""G-computation: the program run forward, row by row, under a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.distributions import Normal, Uniform
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.nn.functional import pad

from cdvae_pyro.arguments import check_draws, check_size
from cdvae_pyro.errors import SettingError
from cdvae_pyro.models.cdvae import Row
from cdvae_pyro.queries.drawn import Drawn, with_means
from cdvae_pyro.queries.draws import Draws
from cdvae_pyro.queries.handlers import Draw, Policy, Redraw, by_quantile
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.regimen import Plan, Regimen, Rule, situation
from cdvae_pyro.queries.support import Judge
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Records
from cdvae_pyro.terms.contrasts import Setting, read_settings
from cdvae_pyro.terms.covariates import carry_forward
from cdvae_pyro.terms.history import History

#: Paths per draw of an expectation: two mirrored pairs, whose gap measures the Monte Carlo error.
COPIES = 4
#: A step is supported if at least this share of its paths stayed within the data's support.
LEAST_SUPPORT = 0.9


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

    def forecast(self, name: str) -> Draws:
        """Outcomes under the only plan, noise included."""
        values, supported = self._simulate(copies=1)
        scale = self.records.encoding.outcome
        if len(values) > 1:
            values = np.concatenate([values[:1], values[1:].mean(-1, keepdims=True)], -1)
        outcomes = values[0].astype(np.float64) * scale.scale + scale.shift
        return self._result(name, outcomes, outcomes.cumsum(1), supported)

    def expectation(self, name: str) -> Draws:
        """The expected outcome under the first plan, minus that under any second."""
        (pairs, supported), scale = self._simulate(COPIES), self.records.encoding.outcome
        pairs = pairs.astype(np.float64) * scale.scale + scale.shift * (len(self.plans) == 1)
        return self._result(name, _expectation(pairs), _expectation(pairs.cumsum(2)), supported)

    @cached_property
    def _today(self) -> np.ndarray:
        """Whether each unit's plan begins at its last row."""
        panel = self.records.panel
        last = panel.starts[1:] - 1
        return np.isnan(panel.by_column[last]).all(1) & np.isnan(panel.outcome[last])

    @cached_property
    def _times(self) -> tuple[np.ndarray, np.ndarray]:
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

    @torch.no_grad()
    def _simulate(self, copies: int) -> tuple[np.ndarray, np.ndarray]:
        """Values ``(kind, unit, step, draw)``, and whether each ``(unit, step)`` is supported.

        The kinds are the mirrored pairs of copies or, for one copy, what :func:`with_means` gives.
        """
        panel, horizon = self.records.panel, self.regimen.horizon
        check_size(10 * panel.n_units * horizon, self.draws, "Ask for fewer draws, units or steps.")
        kinds = copies // 2 or 1 + self.records.encoding.outcome.link.exponential
        values = np.empty((kinds, panel.n_units, horizon, self.draws), np.float32)
        within = np.zeros((len(self.regimen.plans), panel.n_units, horizon))
        for own, drawn in self._pieces(copies):
            runs = [self._run(drawn, plan, copies) for plan in self.regimen.plans]
            results, shares, paths = zip(*runs, strict=True)
            result = results[0] if len(results) == 1 else results[0] - results[1]
            if len(results) > 1 and drawn.disagreement:
                result += drawn.disagreement.by_step(list(paths), drawn.theta)[:, None]
            # Copy c mirrors copy c + copies / 2.
            result = result.unflatten(1, (min(copies, 2), -1)).mean(1)
            values[:, drawn.units, :, own] = result.permute(1, 2, 3, 0).numpy()
            within[:, drawn.units] += np.stack(shares) * len(result) / self.draws
        return values, within.min(0) >= LEAST_SUPPORT

    def _pieces(self, copies: int) -> Iterator[tuple[slice, Drawn]]:
        """Each serving member's draws for a few units at a time, so that their paths stay few."""
        posterior, records = self.posterior, self.records
        groups = np.flatnonzero(self._today), np.flatnonzero(~self._today)
        splits = (posterior.split(records, True, 8_000_000 // self.draws, own) for own in groups)
        for only, chunk in chain(*splits):
            serving = len(posterior.members) if only is None else 1
            paths = len(chunk) * copies * math.ceil(self.draws / serving)
            for units in np.array_split(chunk, min(math.ceil(paths / CHUNK_ROWS), len(chunk))):
                yield from posterior.drawn(records, units, "all", self.draws, self.seed, only)

    def _run(self, drawn: Drawn, plan: Setting | Rule, copies: int) -> tuple[Tensor, Tensor, Batch]:
        """A plan's ``(draw, copy, unit, step)`` values, the share within support, and a first path.

        Every random number follows from the step alone, so all plans meet the same futures.
        """
        model, encoding, draws = drawn.member.model, self.records.encoding, len(drawn.latent)
        units, today = np.tile(drawn.units, copies), bool(self._today[drawn.units[0]])
        history, row, latent, treated = self._start(drawn, copies, today)
        previous = treated, self._last_outcome[units, None].expand(draws, -1, -1)
        within, noise = torch.tensor(True), by_quantile(mirrored=copies > 1)
        values, shares, first = [], [], []
        with isolated(*drawn.key[:2]):
            theta = drawn.theta | model.transition.draw_weights(draws)
        if "traits" in theta:
            theta["traits"] = torch.cat([theta["traits"]] * copies, 1)
            theta["standing"] = torch.cat([drawn.standing] * copies, 1)
        for step, clock in enumerate(self._times[1][units].T):
            recorded = today and not step
            history, now = self._next(history, row.batch, units, step, clock, recorded)
            at = replace(drawn, theta=theta | {"layer": self._shocked(drawn, step)})
            choose = partial(self._treat, plan, at, now, units, step, previous, noise)
            policy = Policy(choose, list(self._known(units, step, clock)))
            redrawn = Redraw(x=(lambda site: site["value"].clone()) if recorded else noise, y=noise)
            with isolated(*drawn.key, step), Redraw(u=noise):
                latent = latent if recorded else model.latent.after(latent)
                row = at.run_on(now, latent, row, policy, redrawn, fill=False)
            scale = encoding.outcome
            previous = row.batch.treatment, scale.shift + scale.scale * row.batch.outcome.double()
            values.append(row.outcome.mean if copies > 1 else torch.cat(with_means(row), 1))
            judge = Judge(self.posterior.support, row.batch, model.propensity)
            within = within & judge(row.batch.treatment, policy.changed)
            shares.append(within.view(draws * copies, -1).float().mean(0))
            first.append(row.batch.map(lambda field: field[0, : len(drawn.units)].clone()))
        found = torch.cat(values, -1).unflatten(1, (-1, len(drawn.units)))
        return found, torch.stack(shares, -1), Batch.in_turn(first)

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
            answer = plan(situation(encoding, ids, step + 1, *seen))
            setting = read_settings(kind, "A rule's answer", answer, coins.numpy())
            if setting.add.shape[:-1] not in ((), (len(ids),)):
                raise SettingError("A rule must return one treatment for each row of its frame.")
            setting = Setting(*(x.expand(len(ids), -1).reshape(shape) for x in setting))
        if not setting.fixed:
            w = sample(
                "natural", drawn.member.model.propensity(encoding.with_covariates(now, x)), 1
            )
        return encoding.permitted(setting.of(kind, w), x), setting.changed

    def _result(
        self, name: str, values: np.ndarray, totals: np.ndarray, supported: np.ndarray
    ) -> Draws:
        panel, horizon = self.records.panel, self.regimen.horizon
        labels = {"unit": panel.units.repeat(horizon), "time": self._times[0].ravel()}
        rows = pd.DataFrame(labels).assign(step=np.tile(np.arange(1, horizon + 1), panel.n_units))

        def draws(label: str, array: np.ndarray, cumulative: Draws | None) -> Draws:
            flat = array.reshape(len(rows), -1)
            return Draws(
                label,
                rows,
                supported.ravel(),
                self.draws,
                flat,
                (0, 1),
                cumulative,
                self.posterior.confounding,
            )

        return draws(name, values, draws(f"cumulative {name}", totals, None))


def _expectation(pairs: np.ndarray) -> np.ndarray:
    """Average two independent estimates of each draw, and take their noise out of the spread.

    Half their gap is distributed as the error of their mean. The draws are drawn toward their
    centre until that much variance is gone, all but what the centre itself retains. Where a few
    wild draws make up that variance, the others are left as they are.
    """
    values, count = pairs.mean(0), pairs.shape[-1]
    squares = ((pairs[0] - pairs[1]) / 2) ** 2
    noise = squares.mean(-1, keepdims=True)
    # How many draws carry the noise, which is a third of them if it is normal.
    carrying = count * noise**2 / (squares**2).mean(-1, keepdims=True).clip(min=1e-300)
    noise = noise * (20 * (carrying - 2) / count).clip(0, 1)
    centre, variance = values.mean(-1, keepdims=True), values.var(-1, keepdims=True)
    wanted = (variance - noise).clip(min=0) + noise / count
    kept = np.divide(wanted, variance, out=np.ones_like(variance), where=variance > 0)
    return centre + np.sqrt(kept.clip(max=1)) * (values - centre)
