"""A strategy's estimates as a table: from the weights while they last, and then from the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit

from cdvae_pyro.errors import LimitError, PanelError
from cdvae_pyro.queries.averages import check_scale
from cdvae_pyro.queries.groups import grouped
from cdvae_pyro.queries.plans import asks_for_risk, mean_course
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.queries.regimen import Plan, Rule, read_plans
from cdvae_pyro.queries.rollouts import Rollout
from cdvae_pyro.queries.scores import Scale
from cdvae_pyro.queries.strategies.blend import Blend, Means, jackknife
from cdvae_pyro.queries.strategies.dropout import Dropout
from cdvae_pyro.queries.strategies.features import Features, by_row
from cdvae_pyro.queries.strategies.steps import Steps
from cdvae_pyro.queries.strategies.weights import Cohort, Course
from cdvae_pyro.terms import Records
from cdvae_pyro.terms.contrasts import OBSERVED, Setting

#: The model answers alone if a plan's followers are worth the first number, and not at all if the
#: second.
FOLLOWERS = (3, 10)
#: Likewise, it does not at all and it does alone if lasting traits set the two plans' followers
#: apart by so many standard errors. No weights can undo that, and those followers are extreme.
SELECTED = (1, 3)
#: The model's draws, and about how many steps of units it simulates for each.
DRAWS, SIMULATED = 40, 4_000
#: Some dozens of numbers are held for each row, and each group is a study of its own.
MOST_ROWS, MOST_GROUPS = 4_000_000, 50


@dataclass
class Strategies:
    """Some plans, by name, for all units from their entry."""

    posterior: Posterior
    records: Records
    plans: Mapping[str, Plan]
    horizon: int | None
    outcome: str | None

    def __post_init__(self) -> None:
        if len(self.records.panel) > MOST_ROWS:
            raise LimitError(f"A strategy takes {MOST_ROWS:,} rows at most. Use panel.select().")
        records, steps = self.records, Steps.of(self.records)
        self.risk = asks_for_risk(records.encoding.columns, self.outcome)
        self._lay_out(steps)
        # No data can speak for a treatment that nobody has yet, so such a plan waits until they do.
        self._waited = steps.waiting * any(self._departs(p, steps.waiting) for p in self._read)
        if self._waited:
            self._lay_out(steps.after(self._waited))
        self.entered = np.flatnonzero(self.steps.rows[:, 0] >= 0)
        if len(np.unique(records.panel.clusters[self.entered])) < 2:
            raise PanelError(
                "A strategy needs several units or clusters with a treatment and an outcome, since "
                "errors are taken between them. For one unit, use plan_effect."
            )

    def _lay_out(self, steps: Steps) -> None:
        kind, panel = self.records.encoding.treatment, self.records.panel
        longest = int((steps.rows >= 0).sum(1).max(initial=1))
        self.count, self._read = read_plans(kind, panel, self.plans, {}, self.horizon, longest)
        self.steps = steps.first(self.count)

    def _departs(self, plan: Setting | Rule, count: int) -> bool:
        """Whether a plan changes any treatment in so many first steps."""
        encoding, steps = self.records.encoding, self.steps.first(min(count, self.count))
        planned = by_row(plan, self.records, steps).of(encoding.treatment, steps.treatment)
        rows = steps.rows[steps.rows >= 0]
        planned = encoding.permitted(planned, self.records.covariates)
        return bool((planned != steps.treatment)[rows].any())

    def contrast(self, by: str | None, prob: float, scale: Scale) -> pd.DataFrame:
        """The first plan against the second, for all units or by a column's value at entry."""
        panel = self.records.panel
        check_scale(scale, "all", panel, self.risk)
        if by is None:
            table = self._contrast(self.entered, prob, scale)
        else:
            labels, groups = grouped(panel.frame, by, panel.order[self.steps.rows[self.entered, 0]])
            if sum(len(own) > 0 for own in groups) > MOST_GROUPS:
                raise LimitError(
                    f"A strategy takes {MOST_GROUPS} groups at most. Cut {by!r} into fewer."
                )
            tables = [self._contrast(self.entered[own], prob, scale) for own in groups if len(own)]
            table = pd.concat(tables, keys=labels[[len(own) > 0 for own in groups]])
        adjustment = table.pop("adjustment").to_dict()
        table.attrs = self._attrs | {"adjustment": adjustment, "scale": scale, "prob": prob}
        return table

    def natural_course(self, prob: float) -> pd.DataFrame:
        """The model's mean under the only plan, less the one that the weights give."""
        course = (cohort := self._cohort(self.entered)).course(self._features.sides[0])
        weighted, drawn = self._weighted(course), self._simulated(self._read[0], self.entered)
        seen, model = weighted[:, 0], drawn.mean(1)
        se = np.sqrt(jackknife(weighted) + drawn.var(1))
        columns = _interval(model - seen, se, cohort.groups - 1, prob)
        table = self._frame(columns | {"simulated": model, OBSERVED: seen}, self.entered)
        table.attrs = self._attrs
        return table

    @property
    def _attrs(self) -> dict[str, Any]:
        columns = self.records.encoding.columns
        name = columns.ending if self.risk else columns.outcome
        alive = f"units that {columns.ends!r} would not have ended, under each plan"
        about = "all units that entered" if self.risk or columns.ends is None else alive
        if self._waited:
            about += f", from their step {self._waited + 1}, before which all have one treatment"
        return self.posterior.attrs | {"about": about, "outcome": name, "risk": self.risk}

    @cached_property
    def _features(self) -> Features:
        return Features.of(self.posterior, self.records, self.steps, self._read)

    @cached_property
    def _leaving(self) -> tuple[Dropout, np.ndarray]:
        panel, rows = self.records.panel, self.steps.rows
        ended = (rows == panel.final[:, None]) & panel.ended[:, None]
        return Dropout.of(self.steps, self._features, ended), ended

    def _cohort(self, units: np.ndarray) -> Cohort:
        return Cohort(self.records, self.steps, self._features, *self._leaving, units)

    def _contrast(self, units: np.ndarray, prob: float, scale: Scale) -> pd.DataFrame:
        cohort = self._cohort(units)
        courses = [cohort.course(side) for side in self._features.sides]
        followers = np.minimum(*(course.followers for course in courses))
        trust = np.interp(followers * (cohort.groups > 1), FOLLOWERS, (0, 1))
        apart = np.nan_to_num(courses[0].treated - courses[1].treated)[..., 0].sum(-1)
        apart = abs(apart).max(-1) / self.records.encoding.outcome.spread * np.sqrt(followers) / 2
        alike = np.interp(np.maximum.accumulate(apart), SELECTED, (1, 0))
        unneeded = np.zeros((self.count, 1))
        one, other = (
            Means(
                self._weighted(course),
                self._bias(plan, course, units) if alike.any() else unneeded,
                self._simulated(plan, units) if (trust * alike).min() < 1 else unneeded,
            )
            for plan, course in zip(self._read, courses, strict=True)
        )

        bounds = self.records.encoding.outcome.link.bounds
        blended = Blend((one, other), trust, alike, self.risk, bounds).of
        with np.errstate(invalid="ignore", divide="ignore"):  # A ratio's side may have no event.
            estimate, se, moved = blended(_log_ratio if scale == "ratio" else np.subtract)
            sizes = np.stack([course.clusters for course in courses]).clip(min=2)
            welch = (1 / sizes).sum(0) ** 2 / (1 / (sizes**2 * (sizes - 1))).sum(0)
            freedom = (welch.clip(max=cohort.groups - 1) + 1e-9) / (trust * alike) ** 2
            columns = _interval(estimate, se, freedom.clip(max=DRAWS + cohort.groups), prob)
            if scale == "ratio":
                columns = {name: np.exp(x) for name, x in columns.items()}
                columns["se"] = columns["estimate"] * se
                moved = -np.exp(estimate) * np.expm1(-moved)
            for k, name in enumerate(self.plans):
                mean, error, _ = blended(lambda *sides, k=k: sides[k])
                columns |= {name: mean, f"{name}_se": error}
        supported = np.minimum(*(course.supported for course in courses)) * (followers > 0)
        columns |= {"followers": followers, "supported": supported, "model": 1 - trust * alike}
        return self._frame(columns | {"adjustment": moved}, units)

    def _frame(self, columns: dict[str, np.ndarray], units: np.ndarray) -> pd.DataFrame:
        index = pd.RangeIndex(1, self.count + 1, name="step")
        return pd.DataFrame(columns, index).assign(rows=self.steps.measured[units].sum(0))

    def _weighted(self, course: Course) -> np.ndarray:
        shift, scale = self.records.encoding.outcome.units
        return course.risk if self.risk else shift + scale * course.mean

    def _bias(self, plan: Setting | Rule, course: Course, units: np.ndarray) -> np.ndarray:
        """Draws of what the model makes of the news that the weighted units' traits have had.

        Weights cannot balance what nobody sees: units that were treated, or that stayed, against
        the odds differ in their traits from those that they stand for.
        """
        random, scale = np.random.default_rng(0), self.records.encoding.outcome

        def drawn(values: np.ndarray) -> np.ndarray:
            noise = random.standard_normal((values.shape[-1] - 1, DRAWS // 2))
            return np.nan_to_num(values) @ np.r_[np.ones((1, DRAWS)), np.c_[noise, -noise]]

        shifts = drawn(course.treated)
        if not self.records.encoding.columns.event:  # Before an event all outcomes are the same.
            shifts[:, 0] += scale.spread * drawn(course.stayed)
        if abs(shifts).max() < 0.01 * scale.spread:
            return np.zeros((self.count, 1))
        # A difference between the same paths is precise with a few of one member's units.
        folds = self.posterior.ensemble.folds(self.records.panel)[units]
        few = units[folds == np.bincount(folds).argmax()]
        news = torch.tensor(shifts).float().movedim(-1, 1)
        return self._simulated(plan, few, 4, news) - self._simulated(plan, few, 4)

    def _simulated(
        self, plan: Setting | Rule, units: np.ndarray, fewer: int = 1, news: Any = None
    ) -> np.ndarray:
        panel, most = self.records.panel, max(SIMULATED // self.count, 200) // fewer
        units = np.sort(units[np.argsort(panel.keys[units])[:most]])
        entering = Records.encode(panel.until(self.steps.rows[units, 0]), self.records.encoding)
        plan = Setting(*(x[units] for x in plan)) if isinstance(plan, Setting) else plan
        known = None
        if (exposure := panel.columns.exposure) is not None:
            latest = np.maximum.accumulate(self.steps.rows[units], 1)  # past a record's end too
            known = {exposure: self.records.extra[latest, 0].numpy()}
        rollout = Rollout(self.posterior, entering, {"plan": plan}, known, self.count, DRAWS, 0)
        return mean_course(rollout, self.risk, news)


def _log_ratio(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.log(np.where(np.minimum(one, other) > 1e-9, one / other, np.nan))


def _interval(estimate: np.ndarray, se: np.ndarray, freedom: Any, prob: float) -> dict[str, Any]:
    half = se * stdtrit(freedom, (1 + prob) / 2)
    return {"estimate": estimate, "se": se, "lower": estimate - half, "upper": estimate + half}
