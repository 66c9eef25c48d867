"""Events that end a record: as the outcome, or beside it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cdvae_pyro as cp
from benchmarks.cohorts import cohort, truth
from cdvae_pyro.report import Report


@pytest.fixture(scope="module")
def frame(long_frame):
    """The hazard is 0.25 untreated and 0.1 treated."""
    rng = np.random.default_rng(3)
    w = rng.integers(2, size=(1200, 6))
    frame = long_frame(treatment=w, outcome=1 * (rng.random(w.shape) < np.where(w, 0.1, 0.25)))
    return frame[frame.groupby("unit").outcome.cumsum() == frame.outcome]


@pytest.fixture(scope="module")
def fit(frame, as_panel):
    return cp.MixedEffects(members=2).fit(as_panel(frame))


class TestReading:
    def test_an_event_is_recognised_and_said(self, frame, as_panel):
        assert f"an event that ends {frame.outcome.sum()} records" in repr(as_panel(frame))
        assert as_panel(frame).columns == as_panel(frame, outcome=cp.Event("outcome")).columns
        assert not as_panel(frame, event=False).ended.any()

    def test_other_binary_outcomes_are_none(self, frame, as_panel):
        last = frame.outcome.where(~frame.unit.duplicated(keep="last"))
        for outcome in (1 - frame.outcome, last, 2 * frame.outcome):
            assert not as_panel(frame.assign(outcome=outcome)).columns.event

    def test_rows_after_an_event_are_named(self, frame, as_panel, fit):
        late = frame.assign(outcome=frame.outcome.mask((frame.unit == 7) & (frame.time == 0), 1))
        message = r"event in row 42 \(unit 7, time 0\).*\(unit 7, time 1\) comes after"
        with pytest.raises(cp.PanelError, match=message):
            as_panel(late, outcome=cp.Event("outcome"))
        with pytest.raises(cp.PanelError, match=message):
            fit.ite(as_panel(late))
        padded = frame.set_index(["unit", "time"]).unstack().stack().reset_index()
        with pytest.raises(cp.PanelError, match="or pass event=False"):
            as_panel(padded)

    def test_settings_that_do_not_suit_an_event_are_refused(self, frame, as_panel):
        with pytest.raises(cp.SettingError, match="bernoulli"):
            cp.CDVAE("normal").fit(as_panel(frame))
        with pytest.raises(cp.SettingError, match="no later row"):
            cp.CDVAE(confounding="lasting").fit(as_panel(frame))
        with pytest.raises(cp.PanelError, match="neither ends="):
            as_panel(frame.assign(died=0), outcome=cp.Event("outcome"), ends="died")


def test_paths_stop_at_the_event_and_add_up_to_a_risk(fit, frame):
    early = frame[(frame.time == 0) & (frame.unit < 60)]
    paths, steps = fit.forecast(early, [0] * 5, draws=200).cumulative(), np.arange(1, 6)
    assert set(np.unique(paths.draws)) == {0, 1}
    assert set(paths.rows.unit) == set(early.unit[early.outcome == 0])
    assert_allclose(paths.population().estimate, 1 - 0.75**steps, atol=0.06)
    gain = fit.plan_effect(early, [1] * 5, [0] * 5, draws=100).cumulative().population()
    assert_allclose(gain.estimate, 0.75**steps - 0.9**steps, atol=0.06)
    assert gain.attrs["about"] == "units that 'outcome' has not ended"
    assert fit.simulate(frame[frame.unit < 40], draws=20).draws.groupby("unit").sum().max() == 1
    with pytest.raises(cp.PanelError, match="ended every record"):
        fit.forecast(early[early.outcome == 1], [0])


def test_averages_are_hazards_and_strategies_are_risks(fit, frame):
    estimate, se = fit.average_effect(frame).iloc[0, :2]
    assert abs(estimate + 0.15) < 2.5 * se and "hazard" in fit.ite(frame[:9], draws=2).name
    table, steps = fit.average_effect(frame, plan=1, versus=0, scale="ratio"), np.arange(1, 7)
    assert (abs(table.estimate - (1 - 0.9**steps) / (1 - 0.75**steps)) < 2.5 * table.se).all()
    assert (abs(table.versus - (1 - 0.75**steps)) < 2.5 * table.versus_se).all()


def test_a_risk_goes_on_rising_where_the_model_takes_over(fit, frame):
    found = fit.average_effect(frame[frame.unit < 150], plan=1, versus=0, horizon=7)
    assert found.model.iloc[0] == 0 and found.model.iloc[-1] == 1
    assert (found[["plan", "versus"]].diff()[1:] >= 0).all(axis=None) and found.versus.max() < 1
    assert abs(found.estimate[7] - 0.75**7 + 0.9**7) < 2.5 * found.se[7]


def test_without_covariates_the_natural_course_is_kaplan_and_meiers(fit, frame):
    censored = frame[
        (frame.time <= frame.unit % 7) & (frame.treatment == 0).groupby(frame.unit).cummin()
    ]
    hazards = censored.groupby("time").outcome.mean()
    found = fit.natural_course(censored, 4).observed
    assert_allclose(found, 1 - (1 - hazards[:4]).cumprod(), atol=2e-3)


def test_a_rare_event_under_fixed_arms_gives_no_wild_hazard(long_frame, as_panel):
    rng = np.random.default_rng(0)
    w = rng.integers(2, size=(500, 1)).repeat(24, 1)
    outcome = (rng.random(w.shape) < 0.008) * (np.arange(24) > 0)
    frame = long_frame(treatment=w, outcome=1 * outcome)
    frame = frame[frame.groupby("unit").outcome.cumsum() == frame.outcome]
    fit = cp.CDVAE(members=2).fit(as_panel(frame))
    assert fit.predict(frame[frame.unit < 20], noise=False).summary()["mean"].max() < 0.03
    assert fit.run.serious == ()


class TestEnds:
    WORLD = {"outcome": "personal", "leaving": "death", "periods": 4}  # noqa: RUF012

    @pytest.fixture(scope="class")
    def frame(self):
        return cohort(1, 3000, **self.WORLD)

    @pytest.fixture(scope="class")
    def fit(self, frame, as_panel, tmp_path_factory):
        path = tmp_path_factory.mktemp("ends") / "fit.safetensors"
        cp.MixedEffects(members=2, confounding="none").fit(as_panel(frame, ends="died")).save(path)
        return cp.load(path)

    @pytest.mark.parametrize("column", ["outcome", "died"])
    def test_a_strategy_is_about_survivors_or_their_risk(self, fit, frame, column):
        table = fit.average_effect(frame, plan=1, versus=0, outcome=column)
        for side, plan in (("plan", 1), ("versus", 0)):
            errors = table[side] - truth(plan, column, **self.WORLD)
            assert (abs(errors) < 2.5 * table[f"{side}_se"]).all()
        assert ("would not have ended" in table.attrs["about"]) == (column == "outcome")

    def test_the_model_has_the_risk_and_the_survivors_too(self, fit, frame):
        for column in ("outcome", "died"):
            course = fit.natural_course(frame, outcome=column)
            assert (abs(course.estimate) < 2.5 * course.se).all()

    def test_a_units_level_raises_its_risk_and_its_death_raises_its_level(self, fit, frame):
        first = frame[(frame.time == 0) & (frame.unit < 100)].assign(died=0)
        risk = fit.forecast(first, [0, 0], noise=False, outcome="died", draws=40).summary()
        assert np.corrcoef(risk["mean"][risk.step == 2], first.outcome)[0, 1] > 0.5
        lived, died = (
            fit.predict(first.assign(died=d), given="all", noise=False, draws=40).summary()["mean"]
            for d in (0, 1)
        )
        assert 0.05 < (died - lived).mean() < 0.6
        past = (fit.ite(first.assign(died=d), "past", draws=4).draws for d in (0, 1))
        assert_array_equal(*past)

    def test_an_event_may_have_a_blank_row_of_its_own(self, fit, frame):
        few = frame[frame.unit < 300]
        last = few[few.died == 1].assign(time=lambda x: x.time + 1, treatment=None, outcome=None)
        apart = pd.concat([few.assign(died=0), last], ignore_index=True)
        asked = {"plan": 1, "versus": 0, "horizon": 3, "outcome": "died"}
        assert_allclose(*(fit.average_effect(x, **asked).plan for x in (few, apart)), atol=1e-5)

    def test_the_report_says_whom_it_is_about(self, fit, frame):
        page = Report(fit, fit.panel(frame[frame.unit < 150]), horizon=2).html()
        assert "would not have ended" in page and "has not ended" in page
