"""Treatment that follows what is fixed about a unit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cdvae_pyro as cp
from cdvae_pyro.inference.random_effects import Rows, solve


def world(drive=1.2, lingering=0.0, units=2000, periods=8, dose=False):
    """The effect is 0.5 + 0.4 u2, and each earlier treatment adds ``lingering`` for good."""
    rng, rows, total = np.random.default_rng(0), [], 0
    u = rng.normal(size=(2, units))
    y = u[0] + rng.normal(size=units)
    for time in range(periods):
        x, effect = rng.normal(size=units), 0.5 + 0.4 * u[1]
        w = rng.logistic(0.5 * x + drive * u[0])
        w = w / 3 if dose else 1 * (w > 0)
        y = rng.normal(0.3 * y + 0.7 * u[0] + 0.5 * x + w * effect + lingering * total, 0.8)
        columns = {"treatment": w, "outcome": y, "x1": x, "effect": effect}
        rows.append(pd.DataFrame({"unit": range(units), "time": time, **columns}))
        total = total + w
    return pd.concat(rows, ignore_index=True)


@pytest.fixture(scope="module")
def frame():
    return world()


@pytest.fixture(scope="module")
def fit(frame, as_panel):
    return cp.CDVAE(members=3).fit(as_panel(frame))


def test_averages_and_individual_effects_lose_their_bias(fit, frame):
    table, effects = fit.average_effect(frame), fit.ite(frame, draws=100)
    estimate, se = table.iloc[0][["estimate", "se"]]
    assert abs(estimate - 0.5) < 2.5 * se < 0.1
    assert estimate - table.attrs["adjustment"]["all"] > 0.7
    found = effects.summary()
    assert abs(found["mean"].mean() - estimate) < se
    assert 0.84 < cp.metrics.coverage(found.lower, found.upper, frame.effect) < 0.96
    assert table.attrs["confounding"] == found.attrs["confounding"] == "lasting"
    assert "lasting traits" in repr(fit) and "lasting traits" in repr(effects)
    finding = fit.diagnose(frame)["confounding"]
    assert finding.level == "note" and finding.numbers["chance"] > 0.99
    assert finding.numbers["moved"] == pytest.approx(table.attrs["adjustment"]["all"], abs=1e-4)


def test_the_adjustment_is_what_the_average_would_be_without_it(fit, frame, as_panel):
    plain = cp.CDVAE(members=3, confounding="none").fit(as_panel(frame)).average_effect(frame)
    table = fit.average_effect(frame)
    assert plain.attrs["confounding"] == "none" and plain.se.iloc[0] < table.se.iloc[0]
    moved = table.estimate.iloc[0] - plain.estimate.iloc[0]
    assert moved == pytest.approx(table.attrs["adjustment"]["all"], abs=0.01)


def test_a_treatment_does_not_pass_for_its_own_aftermath_in_a_plan(fit, frame):
    some = frame[frame.unit < 300]
    found = fit.plan_effect(some, [1, 0, 0, 0], [0] * 4, draws=40).summary()
    assert_allclose(found.groupby("step")["mean"].mean(), 0.5 * 0.3 ** np.arange(4), atol=0.1)


def test_a_whole_strategy_loses_its_bias_too(fit, frame):
    table = fit.average_effect(frame, plan=1, versus=0, horizon=3)
    truth = 0.5 * np.cumsum(0.3 ** np.arange(3))
    assert (abs(table.estimate - truth) < 2.5 * table.se).all() and (table.se < 0.15).all()
    assert (table.estimate - pd.Series(table.attrs["adjustment"]) > truth + 0.3).all()


def test_a_covariate_that_goes_with_the_trait_does_not_prolong_an_effect(long_frame, as_panel):
    rng = np.random.default_rng(0)
    trait, (x, w) = rng.normal(size=(1600, 1)), np.zeros((2, 1600, 15))
    for t in range(1, 15):
        x[:, t] = rng.normal(0.7 * x[:, t - 1] + 0.18 * trait[:, 0], 0.7)
        w[:, t] = rng.logistic(trait[:, 0] + 0.4 * x[:, t] + 2 * w[:, t - 1] - 1.2) > 0
    outcome = rng.normal(trait + 0.5 * x + 0.5 * w)
    frame = long_frame(treatment=w[:, 6:], outcome=outcome[:, 6:], x1=x[:, 6:])
    fit = cp.MixedEffects(members=2).fit(as_panel(frame))
    found = fit.plan_effect(frame[frame.unit < 300], [1] * 5, [0] * 5, draws=20).population()
    assert_allclose(found.estimate, 0.5, atol=0.12)
    assert np.ptp(found.estimate) < 0.08


def test_todays_treatment_tells_only_later_rows(fit, frame):
    few = frame[frame.unit < 10]
    other = few.assign(treatment=few.treatment.mask(few.time == 4, 1 - few.treatment))
    for ask in (lambda x: fit.ite(x, "past", 20), lambda x: fit.predict(x, 1, draws=20)):
        one, two = (ask(x).draws.values for x in (few, other))
        assert_array_equal(one[:, few.time <= 4], two[:, few.time <= 4])
        assert (one != two)[:, few.time == 5].any()
    # An outcome under the treatment that was chosen does hear of that choice.
    chosen, forced = (fit.predict(few, w, noise=False).summary()["mean"] for w in (None, 1))
    assert ((chosen - forced)[few.treatment == 1] > 0).all()


def test_an_adjusted_fit_is_saved_and_exported_whole(fit, frame, tmp_path):
    few = frame[frame.unit < 20]
    fit.save(tmp_path / "fit")
    loaded = cp.load(tmp_path / "fit")
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.average_effect(few), fit.average_effect(few))
    exported = loaded.to_arviz(few, draws=6, log_likelihood="unit")
    assert_allclose(exported.posterior["effect"][0], fit.ite(few, draws=6).draws, atol=1e-5)
    assert np.isfinite(loaded.simulate(few, draws=6).draws).all()


def test_the_mixed_model_removes_it_from_a_dose(as_panel):
    panel = as_panel(world(dose=True), treatment=cp.Dose("treatment"))
    fit = cp.MixedEffects(members=2).fit(panel)
    table = fit.average_effect(panel, treatment=cp.Shift(by=0.2))
    assert abs(table.estimate.iloc[0] - 0.1) < 0.02 < -table.attrs["adjustment"]["all"]
    assert fit.coefficients().loc["treatment", "mean"] == pytest.approx(0.5, abs=0.08)
    exported = fit.to_arviz(panel.select(range(300)), draws=4).posterior["random_effect"]
    level = exported.sel(random_term="intercept").mean(("chain", "draw"))
    assert np.corrcoef(level, np.random.default_rng(0).normal(size=300))[0, 1] > 0.9  # with u1


@pytest.mark.parametrize("lingering", [0.0, 0.2])
def test_without_it_next_to_nothing_moves_even_if_effects_never_fade(lingering, as_panel):
    panel = as_panel(world(0, lingering))
    fit = cp.MixedEffects(members=2).fit(panel)
    assert fit.run.chance < 0.2 and abs(fit.average_effect(panel).attrs["adjustment"]["all"]) < 0.01


def test_units_that_drift_apart_are_not_taken_for_confounded(long_frame, as_panel):
    rng = np.random.default_rng(0)
    (level, slope), (w, y) = rng.normal(size=(2, 600)), np.zeros((2, 600, 12))
    for t in range(12):
        w[:, t] = rng.logistic(0.4 * y[:, t - 1]) > 0
        y[:, t] = rng.normal(level + 0.15 * slope * t + w[:, t])
    panel = as_panel(long_frame(treatment=w, outcome=y))
    table = cp.MixedEffects(members=2).fit(panel).average_effect(panel)
    assert abs(table.attrs["adjustment"]["all"]) < table.se.iloc[0] / 2


@pytest.mark.parametrize("design", ["two periods", "fixed treatment"])
def test_where_it_cannot_be_told_from_an_effect_nothing_is_claimed(design, as_panel):
    frame = world(units=600, periods=2 if design == "two periods" else 5)
    if design == "fixed treatment":
        frame["treatment"] = frame.groupby("unit").treatment.transform("first")
    panel = as_panel(frame)
    auto, forced = (
        cp.MixedEffects(members=2, confounding=c).fit(panel) for c in ("auto", "lasting")
    )
    assert "cannot tell" in auto.diagnose(panel)["confounding"].text and "cannot tell" in repr(auto)
    assert auto.average_effect(panel).attrs["confounding"] == "none"
    assert forced.average_effect(panel).se.iloc[0] > 1.5 * auto.average_effect(panel).se.iloc[0]


def test_the_setting_is_checked():
    with pytest.raises(cp.SettingError, match="confounding must be"):
        cp.MixedEffects(confounding="fixed")
    with pytest.raises(cp.SettingError, match="needs heads"):
        cp.CDVAE(confounding="lasting", heads="mlp")


def test_the_working_model_is_solved_as_statsmodels_solves_it():
    frame = world(units=150)
    theirs = smf.mixedlm("outcome ~ x1 + treatment", frame, groups="unit", re_formula="~treatment")
    theirs = theirs.fit(reml=False)
    fixed = torch.tensor(frame.assign(one=1)[["one", "x1", "treatment", "outcome"]].values).float()
    rows = Rows(torch.tensor(frame.unit.values), fixed, fixed[:, [0, 2]])
    ours = solve(rows, 1, torch.eye(2).double())
    assert ours.natural / ours.precision == pytest.approx(theirs.params["treatment"], abs=0.003)
    assert ours.precision**-0.5 == pytest.approx(theirs.bse["treatment"], rel=0.1)
    assert_allclose(ours.noise * ours.root @ ours.root.T, theirs.cov_re, atol=0.02)


def test_columns_that_use_up_most_rows_do_not_hide_the_noise():
    rng, unit = np.random.default_rng(0), torch.arange(100).repeat_interleave(4)
    fixed = torch.tensor(rng.normal(size=(400, 301))).float()
    fixed[:, -1] *= 2
    found = solve(Rows(unit, fixed, torch.ones(400, 1)), 1, torch.eye(1).double())
    assert found.noise == pytest.approx(4, rel=0.3)


def test_a_handful_of_units_leaves_confounding_undecided(as_panel):
    frame = world(drive=0, units=12, periods=5)
    frame.loc[38, "outcome"] = -200
    fit = cp.CDVAE().fit(as_panel(frame))
    assert 0.1 < fit.run.chance < 0.8
    assert cp.metrics.rmse(fit.ite(frame).summary()["mean"], frame.effect) < 1.5


def test_the_placebo_check_sees_treatment_follow_an_outcome_that_is_left_out(long_frame, as_panel):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, 12))
    for follows, level in ((0, "ok"), (1.5, "serious")):
        w = rng.logistic(follows * np.roll(y, 3, 1) * (np.arange(12) >= 3)) > 0
        panel = as_panel(long_frame(treatment=w, outcome=y))
        assert cp.MixedEffects(members=2).fit(panel).diagnose(panel)["placebo"].level == level
