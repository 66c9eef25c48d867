"""Generated small panels give finite answers, and are refused only if they cannot be fitted."""

from contextlib import suppress

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import cdvae_pyro as cp
from cdvae_pyro.likelihoods import LIKELIHOODS
from cdvae_pyro.panel.units import hash_ids

TIMES = {
    "whole": lambda t: 1990 + t,
    "uneven": lambda t: t**1.5 / 7,
    "days": lambda t: pd.Timestamp("2020-02-25") + pd.to_timedelta(t, unit="D"),
    "months": lambda t: t.map(lambda month: f"2020-{month + 1:02}-01"),
    "labels": lambda t: "wave " + t.astype(str),
}
COVARIATES = {
    "x_constant": lambda frame, rng: 2.5,
    "x_fixed": lambda frame, rng: frame.unit % 3,
    "x_flag": lambda frame, rng: rng.random(len(frame)) < 0.2,
    "x_count": lambda frame, rng: rng.poisson(20, len(frame)),
    "x_kind": lambda frame, rng: rng.choice(["a", "b", "c"], len(frame)),
    "x_one_kind": lambda frame, rng: "same",
    "x_huge": lambda frame, rng: 1e12 * rng.lognormal(0, 2, len(frame)),
    "x_copy": lambda frame, rng: frame.x1,
}
ARCHITECTURES = [
    {},
    {"latent": "drifting"},
    {"prior": "mixture"},
    {"guide": "recurrent"},
    {"heads": "mlp"},
    {"heads": "mlp", "guide": "recurrent", "outcome_lags": None},
    {"outcome_lags": 0},
]


@st.composite
def estimators(draw):
    family, members = draw(st.sampled_from(list(LIKELIHOODS))), draw(st.sampled_from([2, 1]))
    architecture = draw(st.sampled_from([None, *ARCHITECTURES]))
    if architecture is None:
        return cp.MixedEffects(family, members)
    return cp.CDVAE(family, members, latent_dim=draw(st.sampled_from([2, 0, 1])), **architecture)


def answers(fit, frame):
    """Numbers that must be finite. Only averages and diagnoses may lack the rows they need."""
    one = frame[frame.unit == frame.unit.iloc[0]]
    blank = one.assign(treatment=np.nan, outcome=np.nan)

    def rule(state):
        return state.previous_treatment != 1

    yield from [
        fit.ite(frame, draws=3).draws,
        fit.ite(one, "past", draws=1).summary()[["mean", "sd", "lower", "upper"]],
        fit.predict(frame, draws=3).draws,
        fit.predict(blank, given="all", draws=3).draws,
        fit.simulate(frame, draws=3).draws,
        fit.latents(frame, draws=3).summary()[["mean", "sd"]],
        fit.average_effect(frame, "treated", by="time").dropna(),
        fit.plan_effect(frame, [1, 1], rule, draws=3).cumulative().draws,
        fit.forecast(blank, [0, 1], draws=3).draws,
        fit.log_density(frame)[frame.outcome.notna() & frame.treatment.notna()],
        fit.estimator.prior_predictive(fit.panel(frame), draws=3).draws,
    ]
    if isinstance(fit.estimator, cp.MixedEffects):
        yield fit.coefficients()["mean"]
    with suppress(cp.PanelError):
        yield fit.average_effect(frame)
    for rows in (frame, one):
        with suppress(cp.PanelError):
            yield [number for finding in fit.diagnose(rows) for number in finding.numbers.values()]


def plainly_fittable(frame, covariates, estimator):
    """Whether a table has what any fit needs, judged without the checks that would refuse it."""
    members, recorded = estimator.members, frame.dropna(subset="outcome")
    if estimator.likelihood == "growth" and recorded.unit.duplicated().sum() < 2:
        return False  # Growth is from one outcome to the next.
    complete = frame.dropna(subset=["treatment", "outcome"])
    varied = (complete[["treatment", "outcome"]].nunique() > 1).all()
    if not varied or not frame[covariates].notna().any().all():
        return False
    folds = set(hash_ids(pd.Index(complete.unit.unique())) % (members if members > 1 else 5))
    return len(folds) > 1 and (members > 1 or 0 in folds)


@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    estimators(),
    st.sampled_from([12, 25, 6, 3]),
    st.sampled_from([5, 1, 2, 3]),
    st.sampled_from(list(TIMES)),
    st.lists(st.sampled_from(["x1", *COVARIATES]), unique=True, max_size=4),
    st.sampled_from([0, 0.3]),
    st.sampled_from([0, 0.1, 0.4]),
    st.integers(0, 99),
)
@example(cp.MixedEffects("lognormal", 1), 12, 2, "uneven", ["x_constant", "x_kind"], 0, 0, 11)
@example(cp.CDVAE("lognormal", 1, latent_dim=2, prior="mixture"), 3, 3, "whole", [], 0, 0.4, 60)
def test_odd_panels_give_finite_answers_or_a_clear_error(
    family_frame,
    as_panel,
    few_steps,
    estimator,
    units,
    periods,
    times,
    covariates,
    lost,
    blank,
    seed,
):
    rng, frame = np.random.default_rng(seed), family_frame(estimator.likelihood, units, periods)
    frame = frame.assign(**{name: make(frame, rng) for name, make in COVARIATES.items()})
    for name in ("treatment", "outcome", *covariates):
        frame[name] = frame[name].mask(rng.random(len(frame)) < blank)
    frame = frame.assign(time=TIMES[times](frame.time)).sample(frac=1 - lost, random_state=seed)
    try:
        with few_steps():
            fit = estimator.fit(as_panel(frame, covariates=covariates))
    except cp.PanelError:
        assert not plainly_fittable(frame, covariates, estimator)
        return
    for number, answer in enumerate(answers(fit, frame)):
        assert np.isfinite(np.asarray(answer, dtype=float)).all(), f"answer {number}"
