"""Trials, events, dropout and clusters: ``python -m benchmarks.designs STUDY``.

``prompts`` is a micro-randomised trial, ``strategies`` has always against never under dropout,
``gformula`` sets that beside pygformula, and ``clusters`` has districts that are treated as one.
"""

import contextlib
import io
import time
import warnings
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import statsmodels.api as sm

import cdvae_pyro as cp
from benchmarks import cohorts
from benchmarks.studies import run
from benchmarks.worlds import micro_randomised

ROLES = {role: role for role in ("unit", "time", "treatment", "outcome")} | {"covariates": ["x1"]}
#: pygformula's bootstrap samples, as in the examples of its documentation.
BOOTSTRAPS = 20


def centred_least_squares(frame: pd.DataFrame) -> tuple[float, float]:
    """The weighted and centred estimate of Boruvka et al. (2018), and its clustered error."""
    rows = frame.assign(lag=frame.groupby("unit").outcome.shift(fill_value=0)).query("free")
    share = rows.treatment.mean()
    weights = np.where(rows.treatment, share / rows.p, (1 - share) / (1 - rows.p))
    terms = rows[["x1", "lag", "time", "p"]].assign(one=1, centred=rows.treatment - share)
    found = sm.WLS(rows.outcome, terms, weights).fit("pinv", "cluster", {"groups": rows.unit})
    return found.params["centred"], found.bse["centred"]


@cache
def _prompted() -> float:
    return micro_randomised(10_000, units=50_000).query("free").effect.mean()


def prompts(name: str, seed: int) -> dict[str, float]:
    frame = micro_randomised(seed)
    panel = cp.Panel(frame, **ROLES, probability="p", available="free")
    fit, (theirs, error) = cp.CDVAE().fit(panel, seed=seed), centred_least_squares(frame)
    estimate, se, lower, upper = fit.average_effect(panel).iloc[0, :4]
    rows = fit.ite(panel, draws=100).summary().assign(truth=frame.effect).query("supported")
    return {
        "bias": estimate - _prompted(),
        "less theirs": estimate - theirs,
        "se ÷ theirs": se / error,
        "coverage": float(lower <= _prompted() <= upper),
        "coverage of rows": cp.metrics.coverage(rows.lower, rows.upper, rows.truth),
    }


@cache
def _truth(name: str) -> tuple[dict[str, str], np.ndarray]:
    """The world that a name stands for, and its effect of always against never at each step."""
    world = dict(zip(("outcome", "leaving"), name.split("_"), strict=False))
    return world, cohorts.truth(1, **world) - cohorts.truth(0, **world)


def _always_against_never(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    panel = cp.Panel(frame, **ROLES, ends="died" if "died" in frame else None)
    return cp.CDVAE().fit(panel, seed=seed).average_effect(panel, plan=1, versus=0)


def strategies(name: str, seed: int) -> dict[str, float]:
    world, truth = _truth(name)
    table = _always_against_never(cohorts.cohort(seed, **world), seed)
    covered = (table.lower <= truth) & (truth <= table.upper)
    return {
        "bias, last step": table.estimate.iloc[-1] - truth[-1],
        "se, last step": table.se.iloc[-1],
        "adjustment, last step": table.attrs["adjustment"][len(truth)],
        "coverage, last step": float(covered.iloc[-1]),
        "coverage, all steps": covered.mean(),
    }


def parametric_gformula(frame: pd.DataFrame, seed: int) -> tuple[float, float]:
    """pygformula's effect at the last step and its error, with the linear world's true terms.

    It has one outcome for each unit, so the earlier ones are a covariate.
    """
    with mock.patch("matplotlib.use"):  # It would ask for a screen.
        from pygformula import ParametricGformula
        from pygformula.interventions import static

    steps = frame.time.max() + 1
    data = frame.assign(before=frame.groupby("unit").outcome.shift(fill_value=0))
    data["outcome"] = data.outcome.where(data.time == steps - 1)
    model = ParametricGformula(
        obs_data=data,
        id="unit",
        time_name="time",
        outcome_name="outcome",
        outcome_type="continuous_eof",
        ymodel="outcome ~ before + x1 + treatment",
        covnames=["before", "x1", "treatment"],
        covtypes=["normal", "normal", "binary"],
        covmodels=[
            "before ~ lag1_before + lag1_x1 + lag1_treatment",
            "x1 ~ lag1_x1 + lag1_treatment",
            "treatment ~ x1 + lag1_treatment",
        ],
        int_descript=["never", "always"],
        Intervention1_treatment=[static, np.zeros(steps)],
        Intervention2_treatment=[static, np.ones(steps)],
        ref_int=1,
        nsamples=BOOTSTRAPS,
        seed=seed,
    )
    with (
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        pd.option_context("future.infer_string", False),  # It writes numbers among text.
    ):
        model.fit()
    drawn = [each["always"] - each["never"] for each in model.summary_dict["bootests"].values()]
    return float(model.g_results[2] - model.g_results[1]), float(np.std(drawn, ddof=1))


def gformula(name: str, seed: int) -> dict[str, float]:
    world, truth = _truth(name)
    frame, start = cohorts.cohort(seed, 2_000, **world), time.process_time()
    theirs, error = parametric_gformula(frame, seed)
    between = time.process_time()
    estimate, se = _always_against_never(frame, seed).iloc[-1, :2]
    return {
        "bias": estimate - truth[-1],
        "their bias": theirs - truth[-1],
        "se": se,
        "their se": error,
        "within two se of theirs": float(abs(estimate - theirs) < 2 * se),
        "seconds": time.process_time() - between,
        "their seconds": between - start,
    }


def clusters(name: str, seed: int) -> dict[str, float]:
    frame = cohorts.districts(seed, int(name))
    panel = cp.Panel(frame, **ROLES, cluster="district")
    fit = cp.CDVAE().fit(panel, seed=seed)
    estimate, se, lower, upper = fit.average_effect(panel).iloc[0, :4]
    rows = fit.ite(panel, draws=100).summary().assign(truth=frame.effect)
    second = fit.average_effect(panel, plan=[1, 1], versus=[0, 0]).iloc[-1]
    return {
        "bias": estimate - 0.3,
        "se": se,
        "coverage": float(lower <= 0.3 <= upper),
        "coverage of two steps": float(second.lower <= 0.3 <= second.upper),
        "coverage of rows": cp.metrics.coverage(rows.lower, rows.upper, rows.truth),
        "sd of effects": rows["mean"].std(),
        "heterogeneity found": float(fit.diagnose(panel)["heterogeneity"].level == "ok"),
    }


STUDIES = {
    "prompts": (prompts, ["trial"], 50),
    "strategies": (
        strategies,
        ["event_history", "personal_history", "personal_traits", "personal_death"],
        50,
    ),
    "gformula": (gformula, ["linear", "bent"], 5),
    "clusters": (clusters, ["10", "40"], 50),
}

if __name__ == "__main__":
    run(STUDIES, __doc__)
