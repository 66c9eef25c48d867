"""The Bayes rule and the effects of plans against closed forms."""

import numpy as np
import pytest

from cdvae_pyro import metrics, simulate
from cdvae_pyro.errors import SettingError
from cdvae_pyro.simulate import bayes


@pytest.mark.parametrize(("name", "persistence"), [("mixed_linear", 1), ("drifting", 0.95)])
def test_kalman_rule_equals_gaussian_conditioning(name, persistence):
    sim = simulate.SCENARIOS[name](1, 12, seed=1)
    x, w, y = sim.frame[["x1", "treatment", "outcome"]].to_numpy().T
    y1, y2, t = np.r_[0, y[:-1]], np.r_[0, 0, y[:-2]], np.arange(12)
    offset = 0.1 * y1 + 0.5 * x
    residual = y - 0.4 * y1 - 0.2 * y2 - 0.8 * x - w * offset
    cov = (0.09 * np.outer(x, x) + 0.25) * persistence ** abs(t[:, None] - t)

    def given(seen):
        rows = np.flatnonzero(seen & (w == 1))
        gram = cov[np.ix_(rows, rows)] + 0.09 * np.eye(len(rows))
        return offset + cov[:, rows] @ np.linalg.solve(gram, residual[rows])

    assert 2 < w.sum() < 12
    np.testing.assert_allclose(sim.bayes_effect("all"), given(t < 12))
    past = np.array([given(t < now)[now] for now in t])
    np.testing.assert_allclose(sim.bayes_effect("past"), past)
    np.testing.assert_allclose(sim.bayes_outcome(), y - residual + w * (past - offset))


def test_importance_sampling_agrees_with_the_kalman_rule():
    sim = simulate.mixed_linear(10, 10)
    exact, sampled = (
        rule(sim._world, sim._last.past, np.random.default_rng(0))
        for rule in (bayes.kalman, bayes.importance_sampling)
    )
    for field in ("effect_given_all", "effect_given_past", "outcome_given_past"):
        assert metrics.rmse(getattr(sampled, field), getattr(exact, field)) < 0.01
    for moment in (np.mean, np.std):
        np.testing.assert_allclose(
            moment(sampled.last_latents, 0), moment(exact.last_latents, 0), atol=0.05
        )


@pytest.mark.parametrize("name", ["exponential", "counts", "binary", "confounded"])
def test_bayes_rule_improves_with_the_record(name):
    sim = simulate.SCENARIOS[name](40, 15)
    errors = [metrics.rmse(sim.bayes_effect(given), sim.effect) for given in ("all", "past")]
    assert errors[0] < errors[1] < sim.effect.std()


def test_plan_effect_matches_the_linear_recursion():
    sim = simulate.mixed_linear(6, 8)
    a1, a2 = sim.latents.T
    plan, versus = np.random.default_rng(0).integers(2, size=(6, 4)), np.array([0, 1, 0, 0])

    def expected(treatments):
        x = sim.frame.x1.to_numpy()[7::8]
        y = [sim.frame.outcome.to_numpy()[period::8] for period in (6, 7)]
        for w in treatments.T:
            x = 0.6 * x
            effect = 0.1 * y[-1] + (0.5 + a1) * x + a2
            y.append(0.4 * y[-1] + 0.2 * y[-2] + 0.8 * x + w * effect)
        return np.transpose(y[2:])

    np.testing.assert_allclose(
        sim.plan_effect(plan, versus, draws=50_000), expected(plan) - expected(versus), atol=0.02
    )


@pytest.mark.parametrize("name", simulate.SCENARIOS)
def test_plans_differ_only_from_the_step_where_they_part(name):
    effect = simulate.SCENARIOS[name](3, 4).plan_effect([1, 0, 1], [1, 0, 0], draws=20)
    np.testing.assert_allclose(effect[:, :2], 0, atol=1e-12)
    assert (abs(effect[:, 2]) > 1e-6).all()


def test_bayes_plan_effect_approaches_the_truth_on_long_records():
    sim = simulate.mixed_linear(10, 400)
    truth = sim.plan_effect([1, 1], [0, 0])
    assert metrics.rmse(sim.bayes_plan_effect([1, 1], [0, 0]), truth) < 0.15 * truth.std()


@pytest.mark.parametrize("plan", [[], [2, 0], [1], 1, [[1, 1]] * 2])
def test_bad_plans_are_refused(plan):
    with pytest.raises(SettingError, match="plan"):
        simulate.mixed_linear(3, 4).plan_effect(plan, [0, 0])


def test_no_bayes_rule_is_claimed_where_the_past_is_hidden():
    with pytest.raises(SettingError, match="hidden periods"):
        simulate.calendar(3, 4).bayes_effect()
