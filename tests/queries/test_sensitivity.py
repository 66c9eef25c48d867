"""Bounds on an average effect under a confounder that is left out."""

import numpy as np
import pandas as pd
import pytest
from econml.dr import LinearDRLearner
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import cdvae_pyro as cp


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 3))
    w = 1 * (rng.random(len(x)) < expit(0.6 * x[:, 0] + 0.6 * x[:, 1]))
    y = rng.normal(x[:, 0] + 0.5 * x[:, 1] + 0.5 * w)
    columns = {"unit": range(len(x)), "time": 0, "treatment": w, "outcome": y}
    return pd.DataFrame(x, columns=["x1", "x2", "x$3"]).assign(**columns)


@pytest.fixture(scope="module")
def fit(frame, as_panel):
    return cp.MixedEffects(members=3).fit(as_panel(frame))


@pytest.fixture(scope="module")
def found(fit, frame):
    return fit.sensitivity(frame, ["x2", "x$3"])


def test_it_agrees_with_econml_on_independent_rows(found, frame):
    models = {"model_propensity": LogisticRegression(), "model_regression": LinearRegression()}
    theirs = LinearDRLearner(**models, cv=5, random_state=0)
    theirs.fit(frame.outcome, frame.treatment, W=frame.filter(like="x"))
    values = [theirs.robustness_value(1, alpha=0.1, interval_type=t) for t in ("theta", "ci")]
    ours = [found.robustness_value, found.interval_robustness_value]
    assert ours == pytest.approx(values, abs=0.01)
    limits = theirs.sensitivity_interval(1, alpha=0.1, c_y=0.1, c_t=0.05)
    assert list(found.bounds(0.1, 0.05)[["lower", "upper"]]) == pytest.approx(limits, abs=0.02)


def test_no_confounder_leaves_the_interval_and_the_robustness_value_reaches_zero(found, fit, frame):
    average, value = fit.average_effect(frame).iloc[0], found.robustness_value
    assert list(found.bounds(0, 0)) == pytest.approx(list(average.iloc[[0, 0, 2, 3]]))
    assert found.bounds(value, value)["least"] == pytest.approx(0, abs=1e-9)
    assert f"{value:.1%}" in found.sentence


def test_bounds_as_strong_as_a_hidden_covariate_hold_the_truth(found, frame, as_panel):
    short = as_panel(frame.drop(columns="x2"))
    biased = cp.MixedEffects(members=3).fit(short).sensitivity(short)
    cf_y, cf_d, moved = found.benchmarks.loc["x2"].iloc[:3]
    assert cf_y == pytest.approx(0.24, abs=0.05) and moved > 0.2
    # A benchmark is a gain over what remains with it, and a share is of what remains without.
    least, most, *_ = biased.bounds(cf_y / (1 + cf_y), cf_d / (1 + cf_d))
    assert least < 0.5 < biased.bounds(0, 0)["lower"] < most
    assert found.benchmarks.loc["x$3", ["cf_y", "cf_d"]].max() < 0.02


def test_copies_of_a_row_within_its_unit_add_no_certainty(fit, frame):
    few = frame[:500]
    copied = pd.concat([few.assign(time=0, unit=few.unit + 500 * k) for k in range(4)])
    within = pd.concat([few.assign(time=k) for k in range(4)])
    wide, narrow = (
        np.diff(fit.sensitivity(x).bounds(0.1, 0.1)[["most", "upper"]])[0] for x in (within, copied)
    )
    assert wide > 1.4 * narrow


def test_the_plot_marks_the_value_and_names_the_benchmarks_as_text(found):
    ax = cp.plots.sensitivity(found, ax=Figure().subplots())
    assert ax.lines[0].get_xydata().tolist() == [[found.robustness_value] * 2]
    assert not next(text for text in ax.texts if text.get_text() == "x$3").get_parse_math()


def test_slips_are_named(found, fit, frame):
    with pytest.raises(cp.SettingError, match="'age', but the covariates are 'x1'"):
        fit.sensitivity(frame, "age")
    with pytest.raises(cp.SettingError, match="for 5%"):
        found.bounds(5, 5)
