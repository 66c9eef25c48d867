"""Covariates in a plan: their means, and the distribution of each kind."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.inference.covariates import learn_transition
from cdvae_pyro.terms import Records

RESPONSES = {
    "square": lambda x, z, w: 0.3 * x + w * (1.5 - 0.8 * np.minimum(x**2, 6)),
    "wave": lambda x, z, w: 0.4 * x + 1.5 * w * np.cos(1.5 * x),
    "product": lambda x, z, w: 0.4 * x + 0.5 * w * np.tanh(x) * z + w * (z > 0.5),
}


def run(response, x, z, treatments, rng):
    """Each period's covariates and expected outcome."""
    for w in treatments:
        yield x, z, x + 0.5 * w
        x, z = rng.normal(response(x, z, w), 0.5), rng.normal(0.8 * z, 0.6)


@pytest.mark.parametrize("name", RESPONSES)
def test_a_nonlinear_response_gives_the_right_five_step_effect(name, long_frame, as_panel):
    rng, response = np.random.default_rng(0), RESPONSES[name]
    w = 1 * (rng.random((10, 800)) < 0.5)
    x, z, mean = np.array([*run(response, *rng.normal(size=(2, 800)), w, rng)]).transpose(1, 2, 0)
    frame = long_frame(treatment=w.T, outcome=rng.normal(mean, 0.3), x1=x, x2=z)
    fit = cp.MixedEffects(members=2, random_slopes=[]).fit(as_panel(frame))
    found = fit.plan_effect(frame[frame.unit < 100], [1] * 5, [0] * 5, draws=100).summary()
    last = [np.tile(values[:100, -1], (2000, 1)) for values in (x, z)]
    on, off = (
        np.array([*run(response, *last, [w[-1, :100], *[arm] * 5], rng)])[1:, 2].mean(1).T
        for arm in (1, 0)
    )
    errors = found["mean"].to_numpy().reshape(100, 5) - (on - off)
    assert abs(errors.mean(0)).max() < 0.1 and errors.std(0).max() < 0.15
    assert (on - off)[:, 1].std() > 0.3, "a linear model would give all units the same effect"


@pytest.fixture(scope="module")
def next_values(long_frame, as_panel, sketch):
    """Simulated covariates after a treated and an untreated row."""
    rng, shape = np.random.default_rng(0), (600, 8)
    w = 1 * (rng.random(shape) < 0.5)
    before = np.roll(w, 1, 1)
    kinds = np.where(
        before, rng.choice([*"abc"], shape, p=[0.1, 0.1, 0.8]), rng.choice([*"ab"], shape)
    )
    frame = long_frame(
        treatment=w,
        outcome=rng.normal(size=shape),
        x_count=rng.poisson(0.5 + 2.5 * before),
        x_amount=rng.lognormal(1 + before, 0.8),
        x_spend=rng.lognormal(4, 0.5, shape) * (rng.random(shape) < 0.3 + 0.4 * before),
        x_flag=1 + (rng.random(shape) < expit(5 * before - 3)),
        x_noise=rng.normal(0, 0.3 + before),
        x_kind=kinds,
    )
    fit, seen = sketch(cp.MixedEffects(members=1, random_slopes=[]), as_panel(frame)), []
    fit.forecast(frame, lambda row: seen.append(row) or 1, horizon=1, draws=20)
    return [rows for _, rows in pd.concat(seen).groupby("previous_treatment")]


@pytest.mark.parametrize("w", [0, 1])
def test_each_kind_of_covariate_has_its_own_distribution(w, next_values):
    rows = next_values[w]
    shares = np.bincount(rows.x_count.astype(int), minlength=6)[:6] / len(rows)
    assert_allclose(shares, stats.poisson(0.5 + 2.5 * w).pmf(range(6)), atol=0.03)
    assert stats.kstest(np.log(rows.x_amount), stats.norm(1 + w, 0.8).cdf).statistic < 0.04
    assert (rows.x_spend > 0).mean() == pytest.approx(0.3 + 0.4 * w, abs=0.03)
    spent = np.log(rows.x_spend[rows.x_spend > 0])
    assert stats.kstest(spent, stats.norm(4, 0.5).cdf).statistic < 0.06
    assert set(rows.x_flag) == {1, 2}
    assert (rows.x_flag == 2).mean() == pytest.approx(expit(5 * w - 3), abs=0.02)
    assert rows.x_noise.std() == pytest.approx(0.3 + w, rel=0.1)
    assert (rows.x_kind == "c").mean() == pytest.approx(0.8 * w, abs=0.03)


def test_its_size_is_linear_in_the_covariates(long_frame, as_panel):
    rng, sizes = np.random.default_rng(0), []
    for count in (20, 80):
        x = {f"x{i}": rng.normal(size=(100, 8)).cumsum(1) for i in range(count)}
        w, y = rng.integers(2, size=(100, 8)), rng.normal(size=(100, 8))
        panel = as_panel(long_frame(treatment=w, outcome=y, **x))
        law = learn_transition(Records.learn(panel, cp.likelihoods.Normal().link, 2))
        sizes.append(law.factors.numel() + sum(each.root.numel() for each in law.regressions))
    assert sizes[1] < 8 * sizes[0], "the square would be 16"
