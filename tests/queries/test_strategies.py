"""Whole strategies from entry. Most fits are sketches, so the weights must do the work."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import cdvae_pyro as cp
from benchmarks.cohorts import cohort, truth
from cdvae_pyro.cli import main
from cdvae_pyro.queries.strategies.steps import Steps

LEAVING = {"outcome": "personal", "leaving": "history", "periods": 4}


def within(table, expected, errors=2.5):
    return (abs(table.estimate - expected) < errors * table.se).all()


@pytest.fixture(scope="module")
def frame():
    return cohort(1, 3000, **LEAVING)


@pytest.fixture(scope="module")
def fit(frame, as_panel):
    return cp.MixedEffects(members=2, confounding="none").fit(as_panel(frame))


@pytest.fixture(scope="module")
def table(fit, frame):
    return fit.average_effect(frame, plan=[1] * 4, versus=[0] * 4)


def test_feedback_and_dropout_leave_no_bias(table, frame):
    always, never = truth(1, **LEAVING), truth(0, **LEAVING)
    assert within(table, always - never) and (table.se < 0.15).all()
    assert (abs(table.versus - never) < 2.5 * table.versus_se).all()
    assert_allclose(table.estimate, table.plan - table.versus)
    kept = frame[(frame.groupby("unit").treatment.cummax() == 0) & (frame.time == 3)]
    assert kept.outcome.mean() < never[-1] - 5 * table.versus_se.iloc[-1]
    assert table.index.tolist() == [1, 2, 3, 4] and (table.model == 0).all()
    assert table.rows.tolist() == frame.groupby("time").size().tolist()


def test_a_rule_sees_each_real_history(fit, frame):
    found = fit.average_effect(frame, plan=lambda rows: rows.x1 > 0, versus="observed")
    expected = truth(lambda x: x > 0, **LEAVING)
    assert (abs(found.plan - expected) < 2.5 * found.plan_se).all() and len(found) == 4
    assert found.versus.iloc[0] == pytest.approx(frame.outcome[frame.time == 0].mean(), abs=1e-5)


def test_where_nobody_follows_the_model_answers(fit, frame):
    found = fit.average_effect(frame[frame.unit < 400], plan=1, versus=0, horizon=6)
    assert found.model.tolist()[-2:] == [1, 1] and found.model.iloc[0] == 0
    assert found.rows.iloc[-1] == found.followers.iloc[-1] == found.supported.iloc[-1] == 0
    assert within(found, truth(1, outcome="personal") - truth(0, outcome="personal"))
    assert (found.se > 0.03).all()
    _, right = cp.plots.strategies(found, ("$a", "b"), axes=Figure().subplots(1, 2))
    assert_array_equal(right.lines[0].get_ydata(), found.estimate)
    assert right.lines[1].get_xdata().tolist() == found.index[found.model > 0.5].tolist()


def test_a_group_is_as_if_it_were_the_panel(fit, frame):
    first = frame[frame.time == 0].assign(odd=lambda rows: rows.unit % 2)
    groups = fit.average_effect(first, by="odd", plan=[1], versus=[0])
    alone = fit.average_effect(first[first.odd == 1], plan=[1], versus=[0])
    assert groups.index.names == ["odd", "step"]
    assert_allclose(groups.loc[1, ["estimate", "se"]], alone[["estimate", "se"]], atol=2e-3)


def test_the_natural_course_tells_a_model_from_a_wrong_one(fit, frame):
    course = fit.natural_course(frame)
    assert within(course, 0)
    ax = cp.plots.natural_course(course, ax=Figure().subplots())
    assert_array_equal(ax.lines[1].get_ydata(), course.observed)
    drifting = frame.assign(outcome=frame.outcome + 0.3 * frame.time)
    assert not within(fit.natural_course(drifting), 0, errors=5)


def test_dropout_that_follows_the_traits_is_made_up_for(as_panel):
    world = {"outcome": "personal", "leaving": "traits", "periods": 4}
    frame = cohort(0, 12_000, **world)
    fit = cp.MixedEffects(members=2, confounding="none").fit(as_panel(frame))
    found = fit.average_effect(frame, plan="observed", versus=0).iloc[-1]
    expected = cohort(1, 100_000, outcome="personal", periods=4).query("time == 3").outcome.mean()
    assert abs(found.plan - expected) < 2.5 * found.plan_se < 0.1
    assert fit.natural_course(frame).observed.iloc[-1] < expected - 0.1


def test_a_plans_population_is_the_mean_of_its_draws(fit, frame):
    few = frame[frame.unit < 60].assign(odd=lambda rows: rows.unit % 2)
    draws = fit.forecast(few, [1, 0], draws=50).cumulative()
    means = draws.draws.groupby("step").mean("obs")
    whole, groups = draws.population(), draws.population("odd")
    assert_allclose(whole[["estimate", "se"]].T, [means.mean("draw"), means.std("draw", ddof=1)])
    assert_allclose(groups.estimate.groupby("step").mean(), whole.estimate)
    assert groups.units.tolist() == [30] * 4
    with pytest.raises(cp.SettingError, match="plan_effect and forecast"):
        fit.ite(few, draws=2).population()


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"plan": [1]}, "plan= and versus="),
        ({"horizon": 2}, "plan= and versus="),
        ({"plan": 1, "versus": 0, "target": "treated"}, "plan= and versus="),
        ({"plan": [1, 1], "versus": [0]}, "same number of periods"),
        ({"plan": 1, "versus": 0, "outcome": "x1"}, "outcome= must be"),
        ({"plan": 1, "versus": 0, "scale": "ratio"}, "never negative"),
    ],
)
def test_what_makes_no_strategy_is_refused(fit, frame, asked, message):
    with pytest.raises(cp.SettingError, match=message):
        fit.average_effect(frame[frame.unit < 20], **asked)


def test_a_roll_out_is_followed_from_where_it_begins_and_beyond_its_end(
    long_frame, as_panel, sketch
):
    rng = np.random.default_rng(0)
    w = 1 * (np.arange(5) >= rng.integers(1, 7, (600, 1)))
    frame = long_frame(treatment=w, outcome=rng.normal(0.3 * w.cumsum(1), 0.3))
    fit = sketch(cp.MixedEffects(members=2, confounding="none"), as_panel(frame))
    found = fit.average_effect(frame, plan=1, versus=0, horizon=5)
    assert within(found, 0.3 * np.arange(1, 6)) and found.model.tolist() == [0, 0, 0, 0, 1]
    assert found.se[5] > found.se[4] and "from their step 2" in found.attrs["about"]
    waiting = fit.average_effect(frame, plan=[0, 1, 1], versus=0)
    assert within(waiting[1:], [0.3, 0.6]) and waiting.attrs["about"] == "all units that entered"
    with pytest.raises(cp.LimitError, match="50 groups"):
        fit.average_effect(frame, by="unit", plan=1, versus=0)


def test_a_hurdle_has_strategies_and_an_end(family_frame, as_panel, sketch):
    frame = family_frame("hurdle_gamma", units=300, periods=3)
    frame["died"] = (frame.time == 2) & (frame.unit % 5 == 0)
    fit = sketch(cp.MixedEffects(members=2), as_panel(frame, ends="died"))
    found = fit.average_effect(frame, plan="observed", versus=0)
    assert_allclose(found.plan, frame.groupby("time").outcome.mean(), rtol=1e-4)
    assert np.isfinite(fit.natural_course(frame).to_numpy()).all()


def test_a_steps_answer_does_not_depend_on_the_horizon(fit, frame, table):
    assert_allclose(fit.average_effect(frame, plan=[1], versus=[0]), table[:1], rtol=1e-4)


def test_a_shift_of_a_dose_accumulates(long_frame, as_panel, sketch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    dose = rng.normal(5 + 0.5 * x)
    frame = long_frame(treatment=dose, outcome=rng.normal(x + 0.4 * dose.cumsum(1)), x1=x)
    fit = sketch(cp.MixedEffects(members=2), as_panel(frame, treatment=cp.Dose("treatment")))
    found = fit.average_effect(frame, plan=cp.Shift(by=0.5), versus="observed")
    assert within(found, [0.2, 0.4, 0.6]) and (found.se < 0.04).all()


class TestParallelArms:
    @pytest.fixture(scope="class")
    def trial(self, long_frame):
        """The outcome is very persistent, and the arms part by 0.5 a visit."""
        rng = np.random.default_rng(0)
        w, x = np.broadcast_arrays(
            rng.integers(2, size=(160, 1)), *rng.normal(size=(2, 160, 1)), np.ones(4)
        )[:2]
        outcome = rng.normal(rng.normal(2 * x[:, :1]) + 0.5 * w * np.arange(4), 0.2)
        return long_frame(treatment=w, outcome=outcome, x1=x)

    @pytest.fixture(scope="class", params=[cp.MixedEffects, cp.CDVAE])
    def fit(self, request, trial, as_panel, sketch):
        return sketch(request.param(members=2), as_panel(trial, probability=0.5))

    def test_each_visit_is_an_analysis_of_covariance(self, fit, trial):
        found = fit.average_effect(trial, plan=1, versus=0)
        for (_, visit), (estimate, se) in zip(
            trial.groupby("time"), found.to_numpy()[:, :2], strict=True
        ):
            theirs = smf.ols("outcome ~ treatment + x1", visit).fit()
            assert estimate == pytest.approx(theirs.params["treatment"], abs=se / 3)
            assert se == pytest.approx(theirs.bse["treatment"], rel=0.1)

    def test_the_arm_was_drawn_once(self, fit, trial):
        chances = fit.model.propensity(fit.batch(trial)).log_chances[1, 0].exp()
        assert_allclose(chances.flatten(), trial.treatment.where(trial.time > 0, 0.5), atol=1e-6)
        assert_array_equal(fit.ite(trial, draws=2).supported, trial.time == 0)
        assert "every visit" in fit.diagnose(trial)["overlap"].text

    def test_a_missed_visit_keeps_the_later_ones_in_place(self, fit, trial):
        found = fit.average_effect(
            trial[(trial.time != 1) | (trial.unit % 3 > 0)], plan=1, versus=0
        )
        whole = fit.average_effect(trial, plan=1, versus=0)
        assert found.rows.tolist() == [160, 106, 160, 160]
        assert_allclose(found.estimate.drop(2), whole.estimate.drop(2), atol=whole.se.min() / 100)

    def test_units_seen_on_their_own_days_are_compared_by_visit(self, fit, trial):
        days = trial.time + np.random.default_rng(0).uniform(0, 0.8, len(trial))
        rows = Steps.of(fit.records(trial.assign(time=days))).rows
        assert_array_equal(rows, np.arange(640).reshape(160, 4))

    def test_a_baseline_row_comes_before_the_first_step(self, fit, trial):
        steps = Steps.of(fit.records(trial.assign(treatment=trial.treatment.where(trial.time > 0))))
        assert_array_equal(steps.rows, np.arange(640).reshape(160, 4)[:, 1:])

    def test_the_command_writes_every_visit(self, trial, few_steps, tmp_path, capsys):
        trial.to_csv(file := tmp_path / "trial.csv", index=False)
        options = [f"--{role}={role}" for role in ("unit", "time", "treatment", "outcome")]
        with few_steps():
            assert main(["fit", str(file), *options, "--model=mixed", f"--out={tmp_path}"]) == 0
        written = pd.read_csv(tmp_path / "strategies.csv")
        assert within(written, 0.5 * np.arange(4)) and "Effect at step 4" in capsys.readouterr().out
        assert "at step 4" in (tmp_path / "report.html").read_text(encoding="utf-8")
        plans = ["--plan=1,1", "--plan-versus=0", f"--out={tmp_path / 'two.csv'}"]
        assert main(["effects", str(tmp_path / "fit.safetensors"), str(file), *plans]) == 0
        assert_allclose(pd.read_csv(tmp_path / "two.csv").estimate, written.estimate[:2], atol=1e-3)
