"""A fitted model and the questions it answers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.data.panel import Panel
from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.errors import SettingError
from cdvae_pyro.guides.amortised import AmortisedGuide, Given
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.seeding import check_seed
from cdvae_pyro.models.dynamics import Dynamics
from cdvae_pyro.models.mixed import MixedModel
from cdvae_pyro.models.outcome import OutcomeModel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.results.arguments import (
    check_choice,
    check_draws,
    check_prob,
    check_size,
)
from cdvae_pyro.results.averages import Scores, Target, average_table, grouping
from cdvae_pyro.results.coefficients import coefficient_table
from cdvae_pyro.results.diagnosis.checks import diagnose
from cdvae_pyro.results.diagnosis.findings import Diagnosis, Finding
from cdvae_pyro.results.diagnosis.measurements import Measurements
from cdvae_pyro.results.draws import Draws, in_input_order, row_labels
from cdvae_pyro.results.held_out import HeldOut, held_out
from cdvae_pyro.results.latents import Latents
from cdvae_pyro.results.plans import Plan, Schedule
from cdvae_pyro.results.posterior import Drawn, Posterior
from cdvae_pyro.results.rollouts import Rollout
from cdvae_pyro.results.support import CommonSupport
from cdvae_pyro.results.trajectories import trajectories

#: A diagnosis looks at about this many rows at most.
DIAGNOSIS_ROWS = 500_000


@dataclass(frozen=True)
class Run:
    """How training went.

    Attributes
    ----------
    stopped
        ``"converged"``, ``"step limit"`` or ``"interrupted"``.
    serious
        The serious findings of a diagnosis on the training panel.
    """

    seed: int
    units: int
    rows: int
    stopped: str
    serious: tuple[Finding, ...] = ()


@methods_in_float32
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """What ``CDVAE.fit`` and ``MixedEffects.fit`` return. It holds no training rows.

    Every method takes a :class:`Panel`, or a table with the training panel's column names. Its
    units may be new. Results are in the outcome's own units, on the response scale, and the same
    ``seed`` gives the same draws.

    Attributes
    ----------
    estimator
        The settings that made the fit.
    history : pandas.DataFrame
        One row per step: ``loss``, ``reconstruction`` and ``propensity_loss`` per row, ``kl`` per
        unit, ``beta``, ``learning_rate``, and the ``held_out`` bound per row where it was checked.
    roots : ``(member, weight, weight)``
        Roots of the covariances of the members' last layers.
    samples
        For a fit by NUTS, the model with one member for each posterior draw.
    """

    estimator: Any
    encoding: Encoding
    ensemble: Ensemble
    roots: Tensor
    support: CommonSupport
    dynamics: Dynamics
    history: pd.DataFrame
    run: Run
    samples: Ensemble | None = field(default=None)

    @property
    def model(self) -> OutcomeModel:
        """The Pyro model, with sites ``u`` and ``y``. Call it with :meth:`batch`."""
        return self.ensemble.model

    @property
    def guide(self) -> AmortisedGuide:
        """The Pyro guide. Call it with :meth:`batch`."""
        return self.ensemble.guide

    @cached_property
    def posterior(self) -> Posterior:
        """The source of all draws."""
        if self.samples is None:
            return Posterior(self._members, self.roots)
        members = self.samples.views()
        return Posterior(
            members, torch.zeros(1, *self.roots.shape[1:]).expand(len(members), -1, -1)
        )

    def panel(self, data: Any) -> Panel:
        """A panel as it is, or a table read with the training panel's columns."""
        return data if isinstance(data, Panel) else Panel(data, **asdict(self.encoding.columns))

    def records(self, panel: Any) -> Records:
        """A panel in the model's units."""
        return Records.encode(self.panel(panel), self.encoding)

    def batch(self, panel: Any) -> Batch:
        """All of a panel as padded tensors, with units in the order of ``panel.units``."""
        records = self.records(panel)
        cells = records.panel.n_units * int(records.panel.lengths.max())
        check_size(cells, len(self.encoding.features.names), "Take some units with panel.select().")
        return records.batch(np.arange(records.panel.n_units))

    def ite(self, panel: Any, given: Given = "all", draws: int = 400, seed: int = 0) -> Draws:
        """Each row's individual effect, E[Y_t(1) − Y_t(0) | h_t, u].

        Parameters
        ----------
        given : {"all", "past"}
            Infer u from the unit's whole record, to look back, or only from the rows before each,
            to decide. A row whose treatment and outcome are still blank gets an effect too.
        """
        columns = self.encoding.columns
        name = f"effect of {columns.treatment} on {columns.outcome}"
        return self._by_row(
            name,
            self.records(panel),
            given,
            draws,
            seed,
            lambda d: d.expected(1.0) - d.expected(0.0),
        )

    def predict(
        self,
        panel: Any,
        treatment: int | None = None,
        given: Given = "past",
        draws: int = 400,
        seed: int = 0,
    ) -> Draws:
        """Each row's outcome, one step ahead of its observed history, noise included.

        Parameters
        ----------
        treatment : {None, 0, 1}
            The row's treatment. None takes the observed one, and draws a blank one from the
            propensity.
        given : {"past", "all"}
            With ``"all"``, u has seen the outcome being predicted.
        """
        check_choice("treatment", treatment, (None, 0, 1))

        def outcomes(drawn: Drawn) -> Tensor:
            return drawn.outcomes(drawn.factual() if treatment is None else float(treatment))

        records, name = self.records(panel), self.encoding.columns.outcome
        arm = (
            records.panel.treatment if treatment is None else np.full(len(records.panel), treatment)
        )
        return self._by_row(name, records, given, draws, seed, outcomes, arm)

    def simulate(self, panel: Any, draws: int = 100, seed: int = 0) -> Draws:
        """Whole outcome trajectories under the observed treatments and covariates.

        Each simulated outcome feeds the next, from the unit's first row on, with u drawn given the
        real record. This shows faults in the dynamics that one-step predictions hide.
        """
        records = self.records(panel)
        name, quantity = self.encoding.columns.outcome, partial(trajectories, records=records)
        return self._by_row(name, records, "all", draws, seed, quantity, records.panel.treatment)

    def latents(self, panel: Any, draws: int = 400, seed: int = 0) -> Latents:
        """The posterior of u for each unit, in the axes of the first member."""
        check_draws(draws, seed)
        return Latents.infer(self.posterior, self.records(panel), draws, seed)

    def average_effect(
        self, panel: Any, target: Target = "all", by: str | None = None, prob: float = 0.9
    ) -> pd.DataFrame:
        """The doubly robust, cross-fitted mean effect over supported rows that are complete.

        Parameters
        ----------
        target : {"all", "treated", "overlap"}
            Average over all rows, over treated rows, or with weights e(1 − e).
        by : str, optional
            Any column of the panel's table, such as its time column, for one estimate per value.
            A group that lacks an arm gets NaN.

        Returns
        -------
        pandas.DataFrame
            ``estimate, se, lower, upper, rows``, with standard errors clustered by unit.
            ``attrs["unsupported"]`` counts the rows left out.
        """
        check_choice("target", target, ("all", "treated", "overlap"))
        check_prob(prob)
        records = self.records(panel)
        groups = None if by is None else grouping(records.panel, by)
        scores = Scores.gather(records, self.held_out(records))
        supported = self.support.by_row(records, self.ensemble.propensity).min(1)
        scale = self.encoding.outcome.scale
        return average_table(
            records.panel, scores, supported, scale, target=target, groups=groups, prob=prob
        )

    def plan_effect(
        self,
        panel: Any,
        plan: Plan,
        versus: Plan,
        *,
        horizon: int | None = None,
        known: Mapping[str, Any] | None = None,
        draws: int = 400,
        seed: int = 0,
    ) -> Draws:
        """E[Y(plan) − Y(versus) | history, u] for the periods after each unit's last row.

        Parameters
        ----------
        plan, versus
            A sequence of 0 and 1; one sequence per unit, as a mapping or a frame indexed by unit
            id or as an array in the order of ``panel.units``; or a rule. A rule receives a frame
            with one row per simulated path (``unit``, ``step``, ``previous_treatment``,
            ``previous_outcome`` and the covariates) and returns a treatment for each.
        horizon : int, optional
            The number of periods, needed only if no sequence gives it.
        known : mapping, optional
            Future values of covariates or of the exposure, by name, in the forms of a sequence.

        Returns
        -------
        Draws
            One row per unit and step. ``cumulative()`` gives the running total.
        """
        rollout = self._rollout(
            panel, {"plan": plan, "versus": versus}, known, horizon, draws, seed
        )
        return rollout.effect(f"effect of the plan on {self.encoding.columns.outcome}")

    def forecast(
        self,
        panel: Any,
        plan: Plan,
        *,
        horizon: int | None = None,
        known: Mapping[str, Any] | None = None,
        draws: int = 400,
        seed: int = 0,
    ) -> Draws:
        """Outcomes under a plan, noise included. The arguments are those of :meth:`plan_effect`."""
        rollout = self._rollout(panel, {"plan": plan}, known, horizon, draws, seed)
        return rollout.forecast(self.encoding.columns.outcome)

    @torch.no_grad()
    def log_density(self, panel: Any) -> pd.Series:
        """Each row's held-out log predictive density given its past; NaN if it is incomplete."""
        records = self.records(panel)
        densities = np.empty(len(records.panel))
        for part in self.held_out(records):
            part.store(densities, torch.where(part.batch.observed, part.log_density(), torch.nan))
        densities = in_input_order(records.panel, densities) - math.log(self.encoding.outcome.scale)
        return pd.Series(densities, records.panel.frame.index, name="log_density")

    def coefficients(self, prob: float = 0.9) -> pd.DataFrame:
        """A mixed model's fixed effects and variance components: ``mean, sd, lower, upper``."""
        check_prob(prob)
        model = (self.samples or self.ensemble).model
        if not isinstance(model, MixedModel):
            raise SettingError(
                "Only a MixedEffects fit has coefficients; use ite or average_effect."
            )
        return coefficient_table(model, None if self.samples else self.roots, self.encoding, prob)

    def diagnose(self, panel: Any, seed: int = 0) -> Diagnosis:
        """Check overlap, confounding, calibration, heterogeneity and more, on held-out units."""
        check_seed(seed)
        return self.diagnosis_of(self.records(panel), DIAGNOSIS_ROWS, seed)

    def diagnosis_of(self, records: Records, rows: int, seed: int) -> Diagnosis:
        """:meth:`diagnose` on a sample of units with about this many rows."""
        parts = self.held_out(records, records.sample(rows))
        found = Measurements.take(parts, self.ensemble, self.support, self.encoding.features, seed)
        drifts = self.model.latent.drifts
        return diagnose(found, self.encoding, self.history, self.run.stopped, drifts=drifts)

    def held_out(self, records: Records, units: np.ndarray | None = None) -> Iterator[HeldOut]:
        """Units in chunks, each with the member that never trained on its fold."""
        return held_out(self._members, self.ensemble.folds(records.panel), records, units)

    def to_arviz(
        self, panel: Any, draws: int = 400, seed: int = 0, *, log_likelihood: str = "row"
    ) -> Any:
        """The posterior, the prior, both predictives and the log-likelihood, for ArviZ.

        It covers the rows that have a treatment and an outcome, along one dimension ``obs``. The
        result is an ``InferenceData`` under ArviZ 0.x and a ``DataTree`` under 1.x.

        Parameters
        ----------
        log_likelihood : {"row", "unit"}
            What LOO leaves out: one row's outcome given u, or a whole unit with u marginalised.
            LOO-PIT needs ``"row"``.
        """
        from cdvae_pyro.results.arviz import to_arviz

        check_draws(draws, seed)
        return to_arviz(self, self.panel(panel), draws, seed, log_likelihood)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the fit to one safetensors file, which :func:`cdvae_pyro.load` opens."""
        from cdvae_pyro.storage import save

        save(self, path, overwrite=overwrite)

    def __repr__(self) -> str:
        run, columns = self.run, self.encoding.columns
        method = f"{len(self.history):,} steps ({run.stopped})" + ", then NUTS" * bool(self.samples)
        lines = [
            f"Fit of {self.estimator!r}",
            f"  effect of {columns.treatment} on {columns.outcome}, "
            f"adjusted for {', '.join([*columns.covariates[:8], 'the past'])}"
            + " and more"
            * (len(columns.covariates) > 8),
            f"  {run.units:,} units, {run.rows:,} rows; {self.model.members} members, {method}",
        ]
        return "\n".join([*lines, *map(str, run.serious)])

    @cached_property
    def _members(self) -> list[Ensemble]:
        return self.ensemble.views()

    def _by_row(
        self,
        name: str,
        records: Records,
        given: Given,
        draws: int,
        seed: int,
        quantity: Callable[[Drawn], Tensor],
        arm: np.ndarray | None = None,
    ) -> Draws:
        """Draws of an effect or, if each row's ``arm`` is given, of an outcome under it."""
        check_choice("given", given, ("all", "past"))
        check_draws(draws, seed)
        arms = self.support.by_row(records, self.ensemble.propensity)
        supported = arms.min(1)
        if arm is not None:
            supported = np.where(
                np.isnan(arm), arms.any(1), np.where(arm == 1, arms[:, 1], arms[:, 0])
            )
        return Draws(
            name,
            row_labels(records.panel),
            in_input_order(records.panel, supported),
            draws,
            partial(self.posterior.by_row, records, given, draws, seed, quantity),
            shift=0.0 if arm is None else self.encoding.outcome.shift,
            scale=self.encoding.outcome.scale,
        )

    def _rollout(
        self,
        panel: Any,
        plans: Mapping[str, Plan],
        known: Mapping[str, Any] | None,
        horizon: int | None,
        draws: int,
        seed: int,
    ) -> Rollout:
        check_draws(draws, seed)
        records = self.records(panel)
        schedule = Schedule.read(records.panel, self.encoding, plans, known, horizon)
        return Rollout(self.posterior, self.dynamics, self.support, records, schedule, draws, seed)
