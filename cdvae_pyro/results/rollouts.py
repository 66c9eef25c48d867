"""G-computation: outcomes and covariates rolled forward under a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.coding import carry_forward
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.errors import SettingError
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.models.dynamics import Dynamics
from cdvae_pyro.results.arguments import check_size
from cdvae_pyro.results.draws import Draws
from cdvae_pyro.results.paths import Paths, at_quantile
from cdvae_pyro.results.plans import Rule, Schedule, situation, treatments
from cdvae_pyro.results.posterior import Drawn, Posterior
from cdvae_pyro.results.support import CommonSupport

#: Paths per draw of an expectation: two mirrored pairs, whose gap measures the Monte Carlo error.
COPIES = 4
#: About how many paths one member advances at once.
CHUNK_PATHS = 16_000
#: A step is supported if at least this share of its paths stayed within the data's support.
LEAST_SUPPORT = 0.9


@dataclass(frozen=True)
class Rollout:
    """The periods after each unit's last row, under the plans of a schedule."""

    posterior: Posterior
    dynamics: Dynamics
    support: CommonSupport
    records: Records
    schedule: Schedule
    draws: int
    seed: int

    def forecast(self, name: str) -> Draws:
        """Outcomes under the only plan, noise included."""
        values, supported = self._simulate(copies=1)
        scale = self.records.encoding.outcome
        outcomes = values[0].astype(np.float64) * scale.scale + scale.shift
        return self._result(name, outcomes, outcomes.cumsum(1), supported)

    def effect(self, name: str) -> Draws:
        """The expected outcome under the first plan minus that under the second."""
        pairs, supported = self._simulate(COPIES)
        pairs = pairs.astype(np.float64) * self.records.encoding.outcome.scale
        return self._result(name, _expectation(pairs), _expectation(pairs.cumsum(2)), supported)

    @cached_property
    def _times(self) -> tuple[np.ndarray, np.ndarray]:
        return self.records.panel.future_times(
            self.schedule.horizon, self.records.encoding.calendar.step
        )

    @cached_property
    def _last_outcome(self) -> Tensor:
        """Each unit's latest recorded outcome, in its own units."""
        panel = self.records.panel
        return torch.from_numpy(carry_forward(panel.outcome, panel)[panel.starts[1:] - 1])

    @torch.no_grad()
    def _simulate(self, copies: int) -> tuple[np.ndarray, np.ndarray]:
        """Values ``(pair, unit, step, draw)``, and whether each ``(unit, step)`` is supported."""
        panel, horizon = self.records.panel, self.schedule.horizon
        check_size(10 * panel.n_units * horizon, self.draws, "Ask for fewer draws, units or steps.")
        values = np.empty((max(copies // 2, 1), panel.n_units, horizon, self.draws), np.float32)
        within = np.zeros((len(self.schedule.plans), panel.n_units, horizon))
        for own, drawn in self._pieces(copies):
            runs = [self._run(drawn, plan, copies) for plan in self.schedule.plans]
            results, shares = zip(*runs, strict=True)
            result = results[0] if len(results) == 1 else results[0] - results[1]
            # Copy c mirrors copy c + copies / 2.
            result = result.unflatten(1, (min(copies, 2), -1)).mean(1)
            values[:, drawn.units, :, own] = result.permute(1, 2, 3, 0).numpy()
            within[:, drawn.units] += np.stack(shares) * len(result) / self.draws
        return values, within.min(0) >= LEAST_SUPPORT

    def _pieces(self, copies: int) -> Iterator[tuple[slice, Drawn]]:
        """Each member's draws for a few units at a time, so that their paths stay few."""
        paths_per_unit = copies * math.ceil(self.draws / len(self.posterior.members))
        for chunk in self.records.chunks(max(8_000_000 // self.draws, 1)):
            parts = min(math.ceil(len(chunk) * paths_per_unit / CHUNK_PATHS), len(chunk))
            for units in np.array_split(chunk, parts):
                yield from self.posterior.drawn(self.records, units, "all", self.draws, self.seed)

    def _run(self, drawn: Drawn, plan: Tensor | Rule, copies: int) -> tuple[Tensor, Tensor]:
        """One plan's ``(draw, copy, unit, step)`` values, and the share of paths within support.

        Every random number follows from the step alone, so all plans meet the same futures.
        """
        encoding, units, member = self.records.encoding, drawn.units, drawn.member
        paths, row = self._start(drawn, copies)
        with seeded(*drawn.key[:2]):
            weights = self.dynamics.draw_weights(len(paths.layer))
        previous = paths.spread(self._last_outcome[units])
        within = torch.ones_like(row.present)
        values, shares = [], []
        for step, clock in enumerate(self._times[1][units].T):
            with seeded(*drawn.key, step):
                row = self._next_row(paths, row, weights, step, clock)
                row = replace(row, treatment=self._treat(plan, paths, step, previous))
                eta, predictors = paths.predictor(row)
                outcome = member.model.likelihood.distribution(eta, **predictors)
                row = replace(row, outcome=at_quantile(outcome, _noise(paths, 1).T[..., None])[0])
            previous = encoding.outcome.shift + encoding.outcome.scale * row.outcome.double()
            expected = member.model.likelihood.mean(eta, **predictors)[0]
            values.append(paths.gather(expected if copies > 1 else row.outcome))
            arms = self.support.arms(row, member.propensity(row)[0])
            within = within & torch.where(row.treatment == 1, arms[..., 1], arms[..., 0])
            shares.append(paths.gather(within).float().mean((0, 1)))
        return torch.stack(values, -1), torch.stack(shares, -1)

    def _start(self, drawn: Drawn, copies: int) -> tuple[Paths, Batch]:
        """Paths that stand at each unit's last row, and that row."""
        batch = drawn.batch
        unit, last = torch.arange(batch.shape[0]), batch.present.sum(1) - 1
        rows, _ = self.records.rows(drawn.units)
        history = self.records.history(rows).map(lambda field: field[unit, last])
        latent = drawn.latent[:, unit, last.clamp(max=drawn.latent.shape[2] - 1)]
        paths = Paths.start(drawn, self.records.encoding, history, latent, copies)
        state = drawn.member.model.state_after(batch)
        paths.state = None if state is None else paths.spread(state)[:, 0]
        return paths, Batch(*(paths.spread(field[unit, last]) for field in vars(batch).values()))

    def _next_row(
        self, paths: Paths, row: Batch, weights: Tensor, step: int, clock: np.ndarray
    ) -> Batch:
        """Move on from a finished row: time passes, and covariates, u and the calendar respond."""
        encoding, units, model = self.records.encoding, paths.drawn.units, paths.drawn.member.model
        terms = self.dynamics.terms(row, encoding).unflatten(0, (len(weights), -1))[:, :, 0]
        normal = torch.special.ndtri(_noise(paths, len(self.dynamics.columns)))
        uniform = _noise(paths, len(encoding.covariates))
        current, change = paths.history.covariates[:, 0], (terms @ weights).flatten(0, 1)
        covariates = self.dynamics.step(current, change, normal, uniform, encoding)[:, None]
        for covariate, span in encoding.spans():
            if (known := self.schedule.covariates.get(covariate.name)) is not None:
                covariates[..., span] = paths.spread(known[units, step])
            elif covariate.name == encoding.columns.time:
                covariates[..., span] = paths.spread(torch.from_numpy(covariate.standardise(clock)))
        paths.advance(row, torch.ones(1), paths.spread(encoding.calendar.trend(clock)))
        paths.set_covariates(covariates)

        decay = model.latent.decay(torch.ones(1, 2))
        if decay is not None:
            rho, shock = decay[0, 0, 1], torch.special.ndtri(_noise(paths, model.latent_dim))
            paths.latent = rho * paths.latent + (1 - rho**2).sqrt() * shock[:, None]
        unseen = model.unseen_shock()
        if unseen is not None:
            # Each future period has a shock of its own, which all units share.
            size = self.posterior.roots[paths.drawn.key[1], unseen].norm()
            paths.layer = paths.layer.clone()
            with seeded(*paths.drawn.key[:2], step):
                paths.layer[:, unseen] = size * torch.randn(len(paths.layer))

        exposure = self.schedule.log_exposure
        log_exposure = row.log_exposure if exposure is None else paths.spread(exposure[units, step])
        return paths.row(log_exposure, paths.spread(encoding.calendar.period(clock)))

    def _treat(self, plan: Tensor | Rule, paths: Paths, step: int, previous: Tensor) -> Tensor:
        units = paths.drawn.units
        if isinstance(plan, Tensor):
            return paths.spread(plan[units, step])
        before = paths.history.treatments[:, 0, 0]
        frame = situation(
            self.records.encoding,
            paths.history.covariates[:, 0],
            self.records.panel.units.take(paths.spread(torch.from_numpy(units))[:, 0].numpy()),
            step + 1,
            previous_treatment=torch.where(before == 0, torch.nan, (before + 1) / 2).numpy(),
            previous_outcome=previous[:, 0].numpy(),
        )
        chosen = treatments("A rule's answer", plan(frame))
        if chosen.shape not in ((), (len(frame),)):
            raise SettingError("A rule must return one treatment for each row of its frame.")
        return chosen.expand(len(frame))[:, None]

    def _result(
        self, name: str, values: np.ndarray, totals: np.ndarray, supported: np.ndarray
    ) -> Draws:
        panel, horizon = self.records.panel, self.schedule.horizon
        rows = pd.DataFrame(
            {
                "unit": panel.units.repeat(horizon),
                "time": self._times[0].ravel(),
                "step": np.tile(np.arange(1, horizon + 1), panel.n_units),
            }
        )

        def draws(label: str, array: np.ndarray, cumulative: Draws | None) -> Draws:
            flat = array.reshape(len(rows), -1)
            return Draws(label, rows, supported.ravel(), self.draws, flat, cumulative=cumulative)

        return draws(name, values, draws(f"cumulative {name}", totals, None))


def _noise(paths: Paths, width: int) -> Tensor:
    """Uniform numbers ``(path, width)``. With several copies, the second half mirrors the first."""
    draws, units = len(paths.layer), len(paths.drawn.units)
    uniform = torch.rand(draws, max(paths.copies // 2, 1), units, width).clamp(1e-6, 1 - 1e-6)
    if paths.copies > 1:
        uniform = torch.cat([uniform, 1 - uniform], 1)
    return uniform.flatten(0, 2)


def _expectation(pairs: np.ndarray) -> np.ndarray:
    """Average two independent estimates of each draw, and take their noise out of the spread.

    Half their gap is distributed as the error of their mean. The draws are drawn toward their
    centre until that much variance is gone, all but what the centre itself retains.
    """
    values, count = pairs.mean(0), pairs.shape[-1]
    noise = (((pairs[0] - pairs[1]) / 2) ** 2).mean(-1, keepdims=True)
    centre, variance = values.mean(-1, keepdims=True), values.var(-1, keepdims=True)
    wanted = (variance - noise).clip(min=0) + noise / count
    kept = np.divide(wanted, variance, out=np.ones_like(variance), where=variance > 0)
    return centre + np.sqrt(kept.clip(max=1)) * (values - centre)
