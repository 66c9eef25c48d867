import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_index_equal
from scipy import stats

import cdvae_pyro as cp
from cdvae_pyro import arguments
from cdvae_pyro.queries import draws, posterior


@pytest.fixture(scope="module")
def frame(linear):
    frame = linear.frame[linear.frame.unit < 20].sample(frac=1, random_state=0)
    return frame.set_axis([f"row {i}" for i in frame.index])


@pytest.mark.parametrize("method", ["ite", "predict"])
def test_a_summary_describes_the_draws_in_the_inputs_order(method, cdvae_fit, frame):
    result = getattr(cdvae_fit, method)(frame, draws=99)
    summary, values = result.summary(prob=0.8), result.draws
    assert " ".join(summary) == "unit time mean sd lower upper prob_positive supported"
    assert_index_equal(summary.index, frame.index)
    assert_frame_equal(summary[["unit", "time"]], frame[["unit", "time"]])
    assert values.dims == ("draw", "obs")
    assert_array_equal([values.unit, values.time], [frame.unit, frame.time])
    ordered = np.sort(values, axis=0)
    expected = [ordered.mean(0), ordered.std(0, ddof=1), ordered[9], ordered[89]]
    assert_allclose(summary[["mean", "sd", "lower", "upper"]].T, expected, atol=1e-5)
    assert_allclose(summary.prob_positive, (values > 0).mean("draw"))


def test_a_seed_fixes_the_draws(cdvae_fit, frame):
    first, again, other = (cdvae_fit.predict(frame, draws=5, seed=s).draws for s in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_the_potential_outcomes_differ_by_the_effect(linear_fit, frame):
    off, on = (linear_fit.predict(frame, w).summary()["mean"] for w in (0, 1))
    assert_allclose(on - off, linear_fit.ite(frame, "past").summary()["mean"], atol=0.05)


def test_within_a_draw_a_unit_keeps_one_u(mixed_fit, frame):
    # The mixed model's effect is linear in x and the last outcome for given u and coefficients.
    unit = frame[frame.unit == 3].sort_values("time")
    design = np.column_stack([np.ones(len(unit)), unit.x1, unit.outcome.shift()])[1:]
    effects = mixed_fit.ite(unit, draws=50).draws.values[:, 1:].T
    weights = np.linalg.lstsq(design, effects)[0]
    assert_allclose(design @ weights, effects, atol=1e-4)
    assert weights[0].std() > 0.03


def test_within_a_draw_all_units_share_their_parameters(linear_fit, linear, monkeypatch):
    monkeypatch.setattr(posterior, "CHUNK_VALUES", 100_000)
    effects = linear_fit.ite(linear.new_units(600).panel, "past").draws
    by_unit = effects.groupby("unit").mean().values
    if_independent = np.sqrt(by_unit.var(0).sum()) / by_unit.shape[1]
    assert by_unit.mean(1).std() > 1.2 * if_independent


def test_the_mean_effect_has_a_smooth_posterior_that_covers_the_truth(linear_fit, linear):
    means = linear_fit.ite(linear.panel).draws.mean("obs").values
    assert stats.kstest(stats.zscore(means), "norm").statistic < 0.08
    assert abs(means.mean() - linear.effect.mean()) < 3.5 * means.std() < 0.15


def test_todays_blank_row_gets_the_effect_it_will_have_had(linear_fit, frame):
    today = frame.time == frame.time.max()
    blank = frame.assign(treatment=frame.treatment.mask(today), outcome=frame.outcome.mask(today))
    expected = linear_fit.ite(frame, "past").summary()[today]
    for given in ("past", "all"):
        assert_frame_equal(linear_fit.ite(blank, given).summary()[today], expected, atol=1e-4)
    assert expected.supported.all()


def test_a_period_after_training_gets_an_effect_and_a_blank_treatment_is_drawn(linear_fit, frame):
    new = pd.DataFrame({"unit": range(20), "time": 12, "x1": 1.0})
    extended = pd.concat([frame, new], ignore_index=True)
    off, on, either = (linear_fit.predict(extended, w).summary()[-20:] for w in (0, 1, None))
    share = np.median((either["mean"] - off["mean"]) / (on["mean"] - off["mean"]))
    assert share == pytest.approx(stats.logistic.cdf(0.8 - 0.3), abs=0.2)
    assert linear_fit.ite(extended, "past").supported[-20:].all()


def test_a_streamed_summary_equals_an_eager_one(cdvae_fit, frame, monkeypatch):
    eager = cdvae_fit.ite(frame, draws=50).summary()
    for module in (arguments, draws):
        monkeypatch.setattr(module, "MOST_VALUES", 1000)
    monkeypatch.setattr(posterior, "CHUNK_VALUES", 2000)
    streamed = cdvae_fit.ite(frame, draws=50)
    assert_frame_equal(streamed.summary(), eager, atol=1e-5)
    with pytest.raises(cp.LimitError, match=r"Use summary\(\)"):
        _ = streamed.draws


def test_results_past_the_limit_are_refused_before_anything_is_drawn(
    cdvae_fit, linear, monkeypatch
):
    monkeypatch.setattr(posterior.Posterior, "drawn", lambda *_: pytest.fail("drawing began"))
    panel, most = linear.new_units(2000).panel, arguments.MOST_DRAWS
    for ask in (
        lambda: cdvae_fit.ite(panel, draws=most).draws,
        lambda: cdvae_fit.latents(panel, draws=most),
        lambda: cdvae_fit.forecast(panel, [1] * 1000),
    ):
        with pytest.raises(cp.LimitError, match="past the limit"):
            ask()


@pytest.mark.parametrize(
    "argument",
    [{"given": "future"}, {"draws": 0}, {"draws": 10**9}, {"seed": None}, {"treatment": 2}],
    ids=str,
)
def test_a_bad_argument_is_named(argument, mixed_fit, frame):
    with pytest.raises(cp.SettingError, match=next(iter(argument))):
        mixed_fit.predict(frame, **argument)


def test_a_percentage_is_not_a_probability_and_rows_do_not_accumulate(mixed_fit, frame):
    effects = mixed_fit.ite(frame, draws=5)
    with pytest.raises(cp.SettingError, match="prob"):
        effects.summary(90)
    with pytest.raises(cp.SettingError, match="plan_effect"):
        effects.cumulative()


def test_latents_span_the_true_adjustment_variables(linear_fit, linear):
    latents = linear_fit.latents(linear.panel)
    means = latents.summary().pivot(index="unit", columns="dim", values="mean")
    assert_allclose(latents.draws.mean("draw"), means, atol=1e-5)
    unexplained = np.linalg.lstsq(means.assign(one=1), linear.latents)[1] / len(means)
    assert (unexplained < 0.5 * linear.latents.var(0)).all()
