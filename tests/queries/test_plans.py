import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cdvae_pyro as cp

ON, OFF = [1, 1, 1], [0, 0, 0]


def by_step(result):
    """``(draw, unit, step)``."""
    values = result.draws
    return values.values.reshape(len(values), -1, int(values.step.max()))


def closed_form(simulation, steps):
    """Always against never treated in ``mixed_linear``, whose means obey its linear equations."""
    y, x = (
        simulation.frame.pivot(index="unit", columns="time")[n].values for n in ("outcome", "x1")
    )
    a1, a2 = simulation.latents.T
    means = []
    for w in (1, 0):
        path = [y[:, -2], y[:, -1]]
        for step in range(1, steps + 1):
            ahead = 0.6**step * x[:, -1]
            effect = 0.1 * path[-1] + (0.5 + a1) * ahead + a2
            path.append(0.4 * path[-1] + 0.2 * path[-2] + 0.8 * ahead + w * effect)
        means.append(np.column_stack(path[2:]))
    return means[0] - means[1], means[0]


@pytest.fixture(scope="module")
def few(linear):
    return linear.panel.select(range(12))


def test_a_plans_effect_matches_the_closed_form(linear_fit, linear):
    truth, treated = closed_form(linear, 3)
    effect = by_step(linear_fit.plan_effect(linear.panel, ON, OFF, draws=100))
    lower, upper = np.quantile(effect, [0.05, 0.95], axis=0, method="weibull")
    assert 0.8 < ((lower < truth) & (truth < upper)).mean() < 0.97
    error = np.sqrt(((effect.mean(0) - truth) ** 2).mean(0))
    best = np.sqrt(((linear.bayes_plan_effect(ON, OFF) - truth) ** 2).mean(0))
    assert (error < 1.3 * best).all()
    forecast = by_step(linear_fit.forecast(linear.panel, ON, draws=100)).mean(0)
    assert np.std(forecast - treated) < 0.3 * treated.std()


def test_a_forecast_covers_what_then_happened(linear_fit, linear):
    frame = linear.new_units(300).frame
    future = frame[frame.time >= 9]
    # Treatment responds to outcomes, so only the first step is a forecast under a fixed plan.
    first = future[future.time == 9]
    found = linear_fit.forecast(
        frame[frame.time < 9], first[["treatment"]].values, known={"x1": first[["x1"]].values}
    ).summary()
    assert_array_equal(found[["unit", "time"]], first[["unit", "time"]])
    assert 0.84 < cp.metrics.coverage(found.lower, found.upper, first.outcome) < 0.96


def test_a_step_with_known_covariates_is_that_rows_individual_effect(linear_fit, few):
    frame = few.frame
    last = frame[frame.time == 11]
    known = {"x1": last[["x1"]].values}
    planned = linear_fit.plan_effect(frame[frame.time < 11], [1], [0], known=known).summary()
    direct = linear_fit.ite(frame, "past").summary().loc[last.index]
    assert_allclose(planned[["mean", "sd"]], direct[["mean", "sd"]], atol=0.01)


def test_every_way_to_write_a_plan_gives_the_same_effect(cdvae_fit, few):
    table = np.column_stack([np.arange(12) % 2, np.ones(12, int)])
    plans = [
        table,
        {unit: list(table[unit]) for unit in reversed(range(12))},
        pd.DataFrame(table).sample(frac=1, random_state=0),
        lambda state: (state.unit % 2 == 1) | (state.step == 2),
    ]
    first, *others = (by_step(cdvae_fit.plan_effect(few, p, [0, 0], draws=10)) for p in plans)
    for other in others:
        assert_array_equal(other, first)
    assert (first[:, ::2, 0] == 0).all() and (first[:, 1::2, 0] != 0).all()


def test_a_rule_sees_the_simulated_history(linear, few, sketch):
    seen = []

    def rule(state):
        seen.append(state)
        return state.previous_outcome < 0

    fit = sketch(cp.MixedEffects(members=1), linear.panel)
    outcomes = by_step(fit.forecast(few, rule, horizon=2, draws=5))
    last = few.frame[few.frame.time == 11]
    assert_allclose(seen[0].previous_outcome, np.tile(last.outcome, 5))
    assert_array_equal(seen[0].previous_treatment, np.tile(last.treatment, 5))
    assert_allclose(seen[1].previous_outcome, outcomes[..., 0].ravel(), atol=1e-6)
    assert_array_equal(seen[1].previous_treatment, seen[0].previous_outcome < 0)


def test_the_cumulative_result_is_the_running_total(mixed_fit, few):
    forecast = mixed_fit.forecast(few, ON, draws=20)
    assert_allclose(by_step(forecast.cumulative()), by_step(forecast).cumsum(-1))
    effect = mixed_fit.plan_effect(few, ON, OFF, draws=20)
    assert_allclose(by_step(effect.cumulative()).mean(0), by_step(effect).mean(0).cumsum(-1), 1e-4)
    assert effect.summary().time.tolist() == [12, 13, 14] * 12


def test_treatment_that_acts_only_through_a_later_covariate_is_found(long_frame, as_panel):
    rng, shape = np.random.default_rng(0), (200, 10)
    w, x = 1 * (rng.random(shape) < 0.5), rng.normal(0, 0.5, shape)
    for t in range(1, 10):
        x[:, t] += 0.5 * x[:, t - 1] + w[:, t - 1]
    panel = as_panel(long_frame(treatment=w, x1=x, outcome=rng.normal(2 * x, 0.3)))
    for estimator in (cp.MixedEffects(members=2), cp.CDVAE(members=2, latent_dim=2)):
        effect = by_step(estimator.fit(panel).plan_effect(panel, [1, 0, 0], OFF, draws=40))
        assert_allclose(effect.mean((0, 1)), [0, 2, 1], atol=0.2)


def test_a_plan_after_two_periods_is_sensible_or_marked(family_frame, as_panel):
    frame = family_frame("gamma", 200, 2)
    fit = cp.MixedEffects("gamma", members=2).fit(as_panel(frame))
    found = fit.plan_effect(frame, [1, 1], [0, 0], draws=100).summary()
    assert (found.supported & (found["mean"].abs() > 20 * frame.outcome.std())).mean() < 0.02


@pytest.fixture(scope="module")
def varied(family_frame, as_panel, sketch):
    frame, rng = family_frame("normal", 150, 8), np.random.default_rng(5)
    frame = frame.assign(
        x_fixed=frame.unit * 1.37,
        x_age=20 + frame.unit % 30 + frame.time,
        x_flag=1 * (rng.random(len(frame)) < 0.3),
        x_grade=rng.choice([0.5, 1.0, 2.5], len(frame)),
        x_visits=rng.poisson(9, len(frame)),
        x_kind=rng.choice(["a", "b", "c"], len(frame), p=[0.6, 0.3, 0.1]),
    )
    return sketch(cp.MixedEffects(members=1), as_panel(frame)), frame


def simulated_covariates(fit, frame, **options):
    seen = []
    fit.forecast(frame, lambda state: seen.append(state) or 1, horizon=3, draws=20, **options)
    return pd.concat(seen)


def test_simulated_covariates_stay_what_they_are(varied):
    seen = simulated_covariates(*varied)
    assert_allclose(seen.x_fixed, seen.unit * 1.37, atol=1e-3)
    assert (seen.x_age == 27 + seen.unit % 30 + seen.step).mean() > 0.98
    assert set(seen.x_flag) == {0, 1} and seen.x_flag.mean() == pytest.approx(0.3, abs=0.07)
    assert set(seen.x_grade) == {0.5, 1.0, 2.5}
    assert (seen.x_visits % 1 == 0).all() and seen.x_visits.min() >= 0
    assert_allclose(
        [seen.x_visits.mean(), seen.x_visits.std(), seen.x1.std()], [9, 3, 1], rtol=0.15
    )
    assert_allclose(seen.x_kind.value_counts(normalize=True)[[*"abc"]], [0.6, 0.3, 0.1], atol=0.08)


def test_known_covariates_replace_simulated_ones(varied):
    known = {"x_kind": ["c", "a", "b"], "x1": np.arange(450).reshape(150, 3) / 100}
    seen = simulated_covariates(*varied, known=known)
    assert_array_equal(seen.x_kind, np.array(known["x_kind"])[seen.step - 1])
    assert_allclose(seen.x1, known["x1"][seen.unit, seen.step - 1], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": [1, 2, 0]}, "only 0"),
        ({"plan": [1, None, 0]}, "only 0"),
        ({"plan": [1, 1]}, "same number of periods"),
        ({"plan": [], "versus": []}, "number of steps"),
        ({"plan": [1] * 1001}, "number of steps"),
        ({"plan": [ON, ON]}, "each of the 12 units"),
        ({"plan": {0: ON}}, "no row for the unit 1"),
        ({"plan": lambda state: 1, "versus": lambda state: 0}, "horizon="),
        ({"plan": lambda state: [1, 0]}, "one treatment for each row"),
        ({"plan": lambda state: state.x1}, "only 0"),
        ({"known": {"x9": ON}}, "'x9'"),
        ({"known": {"x1": [1, np.nan, 1]}}, "finite"),
    ],
)
def test_a_plan_that_cannot_be_read_is_refused(arguments, message, mixed_fit, few):
    with pytest.raises(cp.SettingError, match=message):
        mixed_fit.plan_effect(few, **({"plan": ON, "versus": OFF, "draws": 5} | arguments))
