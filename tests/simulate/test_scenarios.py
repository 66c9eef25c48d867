"""The generators against their equations, written again here on the data frame."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from cdvae_pyro import simulate
from cdvae_pyro.errors import SettingError


def lagged(sim, values, periods=1):
    return values.groupby(sim.frame.unit).shift(periods, fill_value=0)


def terms(sim):
    """x̄, w, y and each row's u."""
    frame = sim.frame
    return (
        frame[sim.covariates].mean(axis=1),
        frame.treatment,
        frame.outcome,
        sim.latents[frame.unit],
    )


def assert_regression(family, target, columns, expected):
    fit = sm.GLM(target.to_numpy(), sm.add_constant(np.column_stack(columns)), family=family).fit()
    np.testing.assert_array_less(abs(fit.params - expected), 4 * fit.bse)
    return fit


@pytest.mark.parametrize("name", simulate.SCENARIOS)
def test_a_seed_fixes_the_draw_and_new_units_are_new(name):
    sim, again, other = (simulate.SCENARIOS[name](12, 11, seed) for seed in (3, 3, 4))
    pd.testing.assert_frame_equal(sim.frame, again.frame)
    assert list(sim.frame) == ["unit", "time", "treatment", "outcome", *sim.covariates]
    assert not np.allclose(sim.frame.x1, other.frame.x1)
    new = sim.new_units(12, seed=3)
    assert set(new.frame.unit).isdisjoint(sim.frame.unit)
    assert not np.allclose(new.frame.x1, sim.frame.x1)


def test_exponential_follows_its_equations():
    sim = simulate.exponential(1000, 20)
    x, w, y, u = terms(sim)
    np.testing.assert_allclose(sim.effect, np.exp(x + u.mean(1)))
    interaction = (sim.frame[["x1", "x2", "x3", "x4"]] * u).mean(axis=1)
    columns = [lagged(sim, y), lagged(sim, y, 2), x, interaction, u[:, 0] - u[:, 1], w * sim.effect]
    fit = assert_regression(sm.families.Gaussian(), y, columns, [0, 0.3, 0.1, 1, 1, 0.5, 1])
    assert np.sqrt(fit.scale) == pytest.approx(0.2, rel=0.02)
    columns = [x, lagged(sim, w) - 0.5, lagged(sim, y) - 1, u.mean(1)]
    assert_regression(sm.families.Binomial(), w, columns, [0, 2, 0.5, 0.3, 0])
    noise = [
        v - 0.5 * lagged(sim, v) - 0.2 * lagged(sim, v, 2) - 0.1 * (lagged(sim, w) - 0.5)
        for v in (sim.frame.x1, sim.frame.x7)
    ]
    np.testing.assert_allclose(np.cov(noise), [[0.16, 0.048], [0.048, 0.16]], atol=0.005)


@pytest.mark.parametrize(
    ("name", "family", "feedback", "expected"),
    [
        ("counts", sm.families.Poisson(), np.log1p, [1, 0.2, 1, 0.5, 0.3, 0.5, 1]),
        ("binary", sm.families.Binomial(), np.asarray, [-0.5, 0.5, 1, 1, 0.5, 1, 3]),
    ],
)
def test_discrete_outcomes_follow_their_equations(name, family, feedback, expected):
    sim = simulate.SCENARIOS[name](1000, 20)
    x, w, y, u = terms(sim)

    def columns(w):
        shared = [feedback(lagged(sim, y)), x, u[:, 0] - u[:, 1]]
        return [*shared, w, w * sim.frame.x1, w * u.mean(1)]

    assert_regression(family, y, columns(w), expected)
    untreated, treated = (
        family.fitted(expected[0] + np.column_stack(columns(0 * w + arm)) @ expected[1:])
        for arm in (0, 1)
    )
    np.testing.assert_allclose(sim.effect, treated - untreated, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "on_response", "on_latent"),
    [("mixed_linear", 0, 0), ("responsive", 1, 0), ("confounded", 0, 2)],
)
def test_linear_worlds_follow_their_equations(name, on_response, on_latent):
    sim = simulate.SCENARIOS[name](1000, 20)
    x, w, y, u = terms(sim)
    np.testing.assert_allclose(sim.effect, 0.1 * lagged(sim, y) + (0.5 + u[:, 0]) * x + u[:, 1])
    columns = [lagged(sim, y), lagged(sim, y, 2), x, w * sim.effect]
    assert_regression(sm.families.Gaussian(), y, columns, [0, 0.4, 0.2, 0.8, 1])

    def past_total(values):
        return lagged(sim, values.groupby(sim.frame.unit).cumsum())

    response = past_total(w * y) / past_total(w) - past_total((1 - w) * y) / past_total(1 - w)
    columns = [x, lagged(sim, y), response.fillna(0), u[:, 1]]
    assert_regression(sm.families.Binomial(), w, columns, [-0.3, 0.8, 0.3, on_response, on_latent])


def test_absorbing_treatment_starts_and_never_stops():
    sim = simulate.absorbing()
    assert set(sim.frame.treatment - lagged(sim, sim.frame.treatment)) == {0, 1}


def test_calendar_shocks_reach_new_units_and_switches_are_rare():
    def shocks(sim):
        frame = sim.frame
        rest = frame.outcome - 0.95 * lagged(sim, frame.outcome) - 0.8 * frame.x1
        return (rest - frame.treatment * sim.effect).groupby(frame.time).mean()[1:]

    sim = simulate.calendar(1000)
    assert shocks(sim).std() == pytest.approx(0.5, abs=0.2)
    np.testing.assert_allclose(shocks(sim), shocks(sim.new_units(1000)), atol=0.08)
    switches = sim.frame.groupby("unit").treatment.diff().abs()
    assert switches.mean() == pytest.approx(0.05, abs=0.01)


def test_drifting_latents_are_a_stationary_autoregression():
    u = simulate.drifting().latents
    np.testing.assert_allclose(u[:, [0, -1]].std(0), [[0.3, 0.5]] * 2, rtol=0.08)
    assert np.corrcoef(u[:, 1:, 0].ravel(), u[:, :-1, 0].ravel())[0, 1] == pytest.approx(
        0.95, abs=0.005
    )


def test_autoregressive_effect_follows_its_equation_on_scored_rows():
    sim = simulate.autoregressive(200, 30)
    x, w, y, u = terms(sim)
    dose = u[:, 0] * sum(lagged(sim, w, k) for k in range(1, 11))
    outcomes = sum(lagged(sim, y, k) for k in range(1, 11)) / 10
    covariates = sum(lagged(sim, x, k) for k in range(10)) / 10
    expected = 0.6 * dose + 0.1 * outcomes - 0.2 * covariates
    np.testing.assert_array_equal(sim.scored, sim.frame.time >= 10)
    np.testing.assert_allclose(sim.expected_effect[sim.scored], expected[sim.scored], atol=1e-9)
    noise = (sim.effect - expected) / np.sqrt(2e-4 * (1 + dose**2))
    assert noise[sim.scored].std() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("settings", [{"units": 0}, {"periods": -1}, {"seed": -1}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        simulate.exponential(**settings)
