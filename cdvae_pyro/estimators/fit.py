"""A fitted model and the questions it answers."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.arguments import check_choice, check_draws, check_prob, check_seed, check_size
from cdvae_pyro.atomic import destination
from cdvae_pyro.errors import SettingError, StorageError
from cdvae_pyro.estimators.omission import sensitivity
from cdvae_pyro.estimators.parts import described
from cdvae_pyro.guides.amortised import AmortisedGuide, Given
from cdvae_pyro.inference.ensemble import Blueprint, Ensemble
from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.priors import GaussianMixture
from cdvae_pyro.panel.columns import listed
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.queries.averages import average_table, check_target, dose_table
from cdvae_pyro.queries.coefficients import coefficient_table
from cdvae_pyro.queries.diagnosis.checks import diagnose
from cdvae_pyro.queries.diagnosis.findings import Diagnosis, Run
from cdvae_pyro.queries.drawn import Drawn, Values
from cdvae_pyro.queries.draws import Chunks, Draws, in_input_order, row_labels
from cdvae_pyro.queries.latents import Latents
from cdvae_pyro.queries.plans import expectation, forecast
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.regimen import Plan
from cdvae_pyro.queries.rollouts import Rollout
from cdvae_pyro.queries.scores import Scale, Target
from cdvae_pyro.queries.sensitivity import Sensitivity
from cdvae_pyro.queries.strategies.table import Strategies
from cdvae_pyro.queries.support import CommonSupport
from cdvae_pyro.queries.trajectories import trajectories
from cdvae_pyro.storage import schema
from cdvae_pyro.terms import SAMPLE_ROWS, Batch, Encoding, Records
from cdvae_pyro.terms.contrasts import (
    OBSERVED,
    Setting,
    read_contrast,
    read_contrasts,
    read_setting,
    standard_contrasts,
)


@methods_in_float32
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """What ``CDVAE.fit`` and ``MixedEffects.fit`` return. It holds no training rows.

    Every method takes a :class:`Panel`, or a table with the training panel's column names. Its
    units may be new. Results are in the outcome's own units, on the response scale, and the same
    ``seed`` gives the same draws.

    A ``treatment`` or ``versus`` is an arm's label, a dose, a :class:`Shift`, ``"observed"``, or a
    mapping from columns to those, in which any that is left out stays as observed. Left out,
    ``versus`` is the reference arm, no dose or no shift. With two arms both may be left out.

    Attributes
    ----------
    estimator
        The settings that made the fit.
    history : pandas.DataFrame
        One row per step: ``loss``, ``reconstruction`` and ``propensity_loss`` per row, ``kl`` per
        unit, ``beta``, ``learning_rate``, and the ``held_out`` bound per row where it was checked.
    """

    estimator: Any
    blueprint: Blueprint
    ensemble: Ensemble
    roots: Tensor
    support: CommonSupport
    history: pd.DataFrame
    run: Run
    samples: Ensemble | None = None

    @property
    def encoding(self) -> Encoding:
        """How a panel becomes the model's tensors."""
        return self.blueprint.encoding

    @property
    def model(self) -> Model:
        """The Pyro model, with sites ``u``, ``w`` and ``y``. Call it with :meth:`batch`."""
        return self.ensemble.model

    @property
    def guide(self) -> AmortisedGuide:
        """The Pyro guide. Call it with :meth:`batch`."""
        return self.ensemble.guide

    @cached_property
    def posterior(self) -> Posterior:
        """What every query is a function of."""
        return Posterior(self.blueprint, self.ensemble, self.roots, self.support, self.samples)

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
        check_size(cells, len(self.encoding.inputs), "Take some units with panel.select().")
        return records.batch(np.arange(records.panel.n_units))

    def contrasts(self) -> dict[str, dict[str, Any]]:
        """By name, the ``treatment`` and ``versus`` of each contrast that reports show unasked.

        These are each arm against its reference, and a modest shift of each dose.
        """
        return {str(c): c.asked for c in standard_contrasts(self.encoding.treatment)}

    def ite(
        self,
        panel: Any,
        given: Given = "all",
        draws: int = 400,
        seed: int = 0,
        *,
        treatment: Any = None,
        versus: Any = None,
    ) -> Draws:
        """Each row's individual effect, E[Y_t(treatment) − Y_t(versus) | h_t, u].

        Parameters
        ----------
        given : {"all", "past"}
            Infer u from the unit's whole record, to look back, or only from the rows before each,
            to decide. A row whose treatment and outcome are still blank gets an effect too.
            Effects given the past come from the member that never trained on the unit, so a
            ranking by them can be tested on the training panel.
        """
        kind = self.encoding.treatment
        contrast, column = read_contrast(kind, treatment, versus), kind.columns[0]
        usual = column.bare and [side.add.tolist() for side in contrast.sides] == [[1], [0]]
        cause = column.name if usual and contrast.sides[1].fixed else contrast
        hazard = "the hazard of " * bool(self.encoding.columns.event)
        name, effect = (
            f"effect of {cause} on {hazard}{self.encoding.columns.outcome}",
            partial(Drawn.effect, sides=contrast.sides),
        )
        return self._by_row(name, self.records(panel), given, draws, seed, effect, contrast.sides)

    def predict(
        self,
        panel: Any,
        treatment: Any = None,
        given: Given = "past",
        draws: int = 400,
        seed: int = 0,
        *,
        noise: bool = True,
    ) -> Draws:
        """Each row's outcome, one step ahead of its observed history.

        Parameters
        ----------
        treatment : optional
            The row's treatment. By default the observed one; a blank is drawn from the propensity.
        given : {"past", "all"}
            With ``"all"``, u has seen the outcome being predicted.
        noise : bool
            False gives the expected outcome, whose draws hold only the uncertainty about it.
        """
        check_choice("noise", noise, (True, False))
        setting = self._setting(treatment)
        name = "expected " * (not noise) + self.encoding.columns.outcome
        outcomes = partial(Drawn.outcomes if noise else Drawn.expectations, setting=setting)
        return self._by_row(name, self.records(panel), given, draws, seed, outcomes, (setting,))

    def simulate(self, panel: Any, draws: int = 100, seed: int = 0) -> Draws:
        """Whole outcome trajectories under the observed treatments and covariates.

        Each simulated outcome feeds the next, from the unit's first row on, with u drawn given the
        real record. This shows faults in the dynamics that one-step predictions hide.
        """
        records = self.records(panel)
        check_draws(draws, seed)
        source = partial(trajectories, self.posterior, records, draws, seed)
        return self._draws(
            self.encoding.columns.outcome, records, draws, source, (self._setting(None),)
        )

    def latents(self, panel: Any, draws: int = 400, seed: int = 0) -> Latents:
        """The posterior of u for each unit, in the axes of the first member."""
        check_draws(draws, seed)
        return Latents.infer(self.posterior, self.records(panel), draws, seed)

    def average_effect(
        self,
        panel: Any,
        target: Target = "all",
        by: str | None = None,
        prob: float = 0.9,
        *,
        treatment: Any = None,
        versus: Any = None,
        scale: Scale = "difference",
        plan: Plan | None = None,
        horizon: int | None = None,
        outcome: str | None = None,
    ) -> pd.DataFrame:
        """The doubly robust, cross-fitted mean effect over supported rows that are complete.

        With ``plan``, it is that of a whole strategy from each unit's entry, at each step.

        Parameters
        ----------
        target : {"all", "treated", "overlap"}
            Average over all rows, over treated rows, or with weights e(1 − e). The last two are
            for one arm against another.
        by : str, optional
            Any column of the panel's table, such as its time column, for one estimate per value.
            A group in which under two units have an arm gets NaN, and a warning says so.
        treatment, versus : optional
            For one column of :class:`Arms`, leaving out ``treatment`` gives a row for each arm.
        scale : {"difference", "ratio"}
            How the two sides' mean outcomes are compared. A ratio, of risks or rates for instance,
            has its interval from the log scale.
        plan, horizon, outcome : optional
            As for :meth:`plan_effect`, and ``versus`` is then a plan too. The horizon is by default
            the longest record, and ``by`` goes by each unit's value at entry.

        Returns
        -------
        pandas.DataFrame
            ``estimate, se, lower, upper, rows``, with standard errors by unit or cluster.
            ``attrs["unsupported"]`` counts the rows left out, and ``attrs["reasons"]`` says for
            each group without an estimate why. ``attrs["confounding"]`` names the estimator, and
            ``attrs["adjustment"]`` says for each row how far lasting confounding has moved it.
            Strategies add the means, or risks, under ``plan`` and ``versus`` with their errors; how
            many ``followers`` the weights are worth; the share that is ``supported``; and the share
            of the answer that is left to the ``model``. ``attrs["about"]`` says whom it is about.
        """
        check_prob(prob)
        if any(x is not None for x in (plan, horizon, outcome)):
            if plan is None or versus is None or treatment is not None or target != "all":
                raise SettingError(
                    "A strategy takes plan= and versus=, as in plan=[1] * 8, versus=[0] * 8. "
                    "horizon= and outcome= go only with those, and treatment= and target= do not."
                )
            plans = {"plan": plan, "versus": versus}
            found = Strategies(self.posterior, self.records(panel), plans, horizon, outcome)
            table = found.contrast(by, prob, scale)
            if missing := table.index[table["se"].isna()].tolist():
                why = "a side has no event, or rests on one unit or cluster"
                warnings.warn(f"No interval at the steps {listed(missing)}: {why}.", stacklevel=3)
            return table
        kind = self.encoding.treatment
        if kind.event_shape or kind.doses:
            contrasts = [read_contrast(kind, treatment, versus)]
        else:
            contrasts = read_contrasts(kind, treatment, versus)
        table = average_table(
            self.posterior, self.records(panel), contrasts, target, by, prob, scale
        )
        among = "" if by is None else f"{by} = "
        if reasons := [
            f"for {among}{label}, {why}" for label, why in table.attrs["reasons"].items()
        ]:
            more = "; attrs['reasons'] has the rest" * (len(reasons) > 3)
            warnings.warn(f"No average effect: {'; '.join(reasons[:3])}{more}.", stacklevel=3)
        return table

    def natural_course(
        self,
        panel: Any,
        horizon: int | None = None,
        *,
        outcome: str | None = None,
        prob: float = 0.9,
    ) -> pd.DataFrame:
        """Whether the model, left to itself from each unit's entry, does what really happened.

        Returns
        -------
        pandas.DataFrame
            By step: the mean outcome, or risk, that is ``simulated`` and the one that is
            ``observed``, weighted for dropout; and ``estimate, se, lower, upper`` of their gap.
        """
        check_prob(prob)
        plans = {"plan": OBSERVED}
        found = Strategies(self.posterior, self.records(panel), plans, horizon, outcome)
        return found.natural_course(prob)

    def sensitivity(
        self,
        panel: Any,
        benchmark: Sequence[str] | str = (),
        *,
        target: Target = "all",
        prob: float = 0.9,
        treatment: Any = None,
        versus: Any = None,
    ) -> Sensitivity:
        """How strong a hidden confounder must be to overturn :meth:`average_effect`.

        Parameters
        ----------
        benchmark : sequence of str
            Covariates to measure such a confounder against. Each costs a fit to the panel without
            it, so this should be the training panel.
        """
        check_prob(prob)
        contrast = read_contrast(self.encoding.treatment, treatment, versus)
        check_target(self.encoding.treatment, contrast, target)
        return sensitivity(self, self.panel(panel), benchmark, contrast, target, prob)

    def dose_response(
        self,
        panel: Any,
        doses: Any = None,
        *,
        treatment: str | None = None,
        versus: Any = None,
        prob: float = 0.9,
    ) -> pd.DataFrame:
        """The doubly robust, cross-fitted mean outcome, had every complete row had each dose.

        Parameters
        ----------
        doses : sequence of float, optional
            By default some that span the training doses.
        treatment : str, optional
            The dose's column, if there are several. Other treatments stay as observed.
        versus : float or "observed", optional
            A dose whose mean outcome is subtracted, which gives the curve of effects.

        Returns
        -------
        pandas.DataFrame
            By dose: ``estimate, se, lower, upper, rows``, and the share of those rows that are
            ``supported`` at that dose. For the others the curve is extrapolated.
        """
        check_prob(prob)
        return dose_table(self.posterior, self.records(panel), doses, treatment, versus, prob)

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
        outcome: str | None = None,
    ) -> Draws:
        """E[Y(plan) − Y(versus) | history, u] for each unit's coming periods.

        They begin at its last row if that has no treatment or outcome yet, and otherwise after it.
        A unit whose record an event has ended has none.

        Parameters
        ----------
        plan, versus
            A sequence of treatments; one sequence per unit, as a mapping or a frame indexed by unit
            id or as an array in the order of ``panel.units``; a mapping from treatments' columns to
            those; or a rule. A rule receives a frame with one row per simulated path (``unit``,
            ``step``, ``previous_treatment`` or each ``previous_<column>``, ``previous_outcome`` and
            the covariates) and returns for each a treatment or its probabilities.
        horizon : int, optional
            The number of periods, needed only if no sequence gives it.
        known : mapping, optional
            Future values of covariates or of the exposure, by name, in the forms of a sequence.
        outcome : str, optional
            The column of ``ends``, for the effect on that event. Effects on the measured outcome
            are those if the record goes on.

        Returns
        -------
        Draws
            One row per unit and step. ``cumulative()`` gives the running total, which for an event
            is the risk, and ``population()`` the mean over units.
        """
        plans = {"plan": plan, "versus": versus}
        rollout = Rollout(self.posterior, self.records(panel), plans, known, horizon, draws, seed)
        return expectation(rollout, outcome)

    def forecast(
        self,
        panel: Any,
        plan: Plan,
        *,
        horizon: int | None = None,
        known: Mapping[str, Any] | None = None,
        draws: int = 400,
        seed: int = 0,
        noise: bool = True,
        outcome: str | None = None,
    ) -> Draws:
        """Outcomes under a plan or, without ``noise``, their expectation given u and the history.

        The other arguments are those of :meth:`plan_effect`.
        """
        check_choice("noise", noise, (True, False))
        records = self.records(panel)
        rollout = Rollout(self.posterior, records, {"plan": plan}, known, horizon, draws, seed)
        return forecast(rollout, outcome) if noise else expectation(rollout, outcome)

    @torch.no_grad()
    def log_density(self, panel: Any) -> pd.Series:
        """Each row's held-out log predictive density given its past; NaN if it is incomplete."""
        records = self.records(panel)
        densities = np.empty(len(records.panel))
        for part in self.posterior.held_out(records):
            part.store(densities, torch.where(part.batch.observed, part.log_density(), torch.nan))
        densities = in_input_order(records.panel, densities)
        return pd.Series(densities, records.panel.frame.index, name="log_density")

    def coefficients(self, prob: float = 0.9) -> pd.DataFrame:
        """A mixed model's fixed effects and variance components: ``mean, sd, lower, upper``."""
        check_prob(prob)
        model = (self.samples or self.ensemble).model
        table = coefficient_table(model, None if self.samples else self.roots, prob)
        table.attrs["confounding"] = self.posterior.confounding
        return table

    def diagnose(self, panel: Any, seed: int = 0) -> Diagnosis:
        """Check overlap, confounding, calibration, heterogeneity and more, on held-out units."""
        check_seed(seed)
        records = self.records(panel)
        return diagnose(self.posterior, records, 5 * SAMPLE_ROWS, seed, self.history, self.run)

    def to_arviz(
        self,
        panel: Any,
        draws: int = 400,
        seed: int = 0,
        *,
        log_likelihood: str = "row",
        treatment: Any = None,
        versus: Any = None,
    ) -> Any:
        """The posterior, the prior, both predictives and the log-likelihood, for ArviZ.

        It covers the rows that have a treatment and an outcome, along one dimension ``obs``. The
        result is an ``xarray.DataTree``.

        Parameters
        ----------
        log_likelihood : {"row", "unit"}
            What LOO leaves out: one row's outcome given u, or a whole unit with u marginalised.
            LOO-PIT needs ``"row"``.
        treatment, versus : optional
            By default effects are those of :meth:`contrasts`, along ``contrast`` if several.
        """
        from cdvae_pyro.queries.arviz.groups import to_arviz  # xarray is slow to import

        check_draws(draws, seed)
        contrasts = read_contrasts(self.encoding.treatment, treatment, versus)
        return to_arviz(self.posterior, self.records(panel), contrasts, draws, seed, log_likelihood)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the fit to one safetensors file, which :func:`cdvae_pyro.load` opens.

        It appears whole or not at all. An existing file is refused, unless ``overwrite``.
        """
        path, kind = destination(path, overwrite=overwrite), type(self.estimator)
        if not kind.__module__.startswith(f"{__package__}."):
            raise StorageError(f"A fit of {kind.__name__}, a class of your own, cannot be saved.")
        parts = vars(self.blueprint.parts)
        saved = schema.Saved(
            estimator=kind.__name__,
            settings={key: described(value) for key, value in vars(self.estimator).items()},
            parts={key: described(part) for key, part in parts.items() if part is not None},
            encoding=self.encoding,
            architecture=self.blueprint.architecture,
            transition=self.blueprint.transition,
            lasting=self.blueprint.lasting,
            support=self.support,
            run=self.run,
            history={str(key): torch.tensor(c.to_numpy()) for key, c in self.history.items()},
            roots=self.roots,
            parameters=self.ensemble.state_dict(),
            samples=None if self.samples is None else self.samples.state_dict(),
        )
        schema.write(path, saved)

    def __repr__(self) -> str:
        run, columns = self.run, self.encoding.columns
        method = f"{len(self.history):,} steps ({run.stopped})" + ", then NUTS" * bool(self.samples)
        method += "; a mixture prior" * isinstance(self.model.prior, GaussianMixture)
        adjusted = ", ".join([*columns.covariates[:8], "the past"])
        more = " and more" * (len(columns.covariates) > 8)
        lines = [
            f"Fit of {self.estimator!r}",
            f"  effect of {columns.title} on {columns.outcome}, adjusted for {adjusted}{more}",
            f"  {run.units:,} units, {run.rows:,} rows; {self.model.members} members, {method}",
        ]
        if self.model.lasting is not None:
            lines[1] += ", and for lasting traits"
            if self.estimator.confounding == "auto":
                lines[1] += f" (which drive treatment with chance {run.chance:.0%})"
        if run.inseparable:
            lines.append(
                "  The data cannot tell lasting traits from an effect; their bias may remain."
            )
        return "\n".join([*lines, *map(str, run.serious)])

    def _setting(self, treatment: Any) -> Setting:
        treatment = OBSERVED if treatment is None else treatment
        return read_setting(self.encoding.treatment, "treatment", treatment)

    def _by_row(
        self,
        name: str,
        records: Records,
        given: Given,
        draws: int,
        seed: int,
        quantity: Callable[[Drawn], Tensor | Values],
        sides: tuple[Setting, ...],
    ) -> Draws:
        check_choice("given", given, ("all", "past"))
        check_draws(draws, seed)
        source = partial(self.posterior.by_row, records, given, draws, seed, quantity)
        return self._draws(name, records, draws, source, sides)

    def _draws(
        self, name: str, records: Records, draws: int, source: Chunks, sides: tuple[Setting, ...]
    ) -> Draws:
        """Draws of an outcome under one side, or of an effect between two."""
        panel, outcome, posterior = records.panel, self.encoding.outcome, self.posterior
        units = (0.0, outcome.scale) if len(sides) > 1 else outcome.units
        rows = row_labels(panel), in_input_order(panel, posterior.supported(records, sides))
        return Draws(name, *rows, draws, source, units, **posterior.attrs)
