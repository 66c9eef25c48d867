"""Outcomes that span many orders of magnitude, under default settings."""

import numpy as np
import pytest

import cdvae_pyro as cp
from cdvae_pyro.queries.plans import _expectation


@pytest.fixture
def fitted(long_frame, as_panel):
    """Fits outcomes whose logs are these, plus a small effect of a coin toss."""

    def fit(logs):
        w = 1.0 * (np.random.default_rng(1).random(logs.shape) < 0.5)
        frame = long_frame(treatment=w, outcome=np.exp(logs + 0.1 * w))
        return cp.CDVAE(members=2).fit(as_panel(frame)), frame

    return fit


def test_no_predicted_mean_rests_on_a_few_extreme_draws(fitted):
    fit, frame = fitted(np.random.default_rng(0).normal(0, 2.5, (150, 8)))
    for ask in (fit.predict, fit.simulate, lambda rows, seed: fit.forecast(rows, [1], seed=seed)):
        one, other = (ask(frame, seed=seed) for seed in (0, 1))
        assert np.log(one.summary()["mean"] / other.summary()["mean"]).std() < 0.1
        assert np.log(one.draws.mean("draw") / other.draws.mean("draw")).std() > 0.3
        assert one.summary()["mean"].median() == pytest.approx(np.exp(2.5**2 / 2), rel=0.5)


def test_paths_stop_short_of_exploding_and_are_then_unsupported(fitted):
    fit, frame = fitted(np.random.default_rng(0).normal(0.3, 0.4, (100, 10)).cumsum(1))
    found = fit.forecast(frame, [1] * 80, draws=20)
    assert found.draws.max() < 1000 * frame.outcome.max()
    supported = found.summary().groupby("step").supported.mean()
    assert supported[3] > 0.95 and supported[80] < 0.5


def test_one_wild_path_does_not_drag_a_plans_other_draws_along():
    pairs = np.random.default_rng(0).normal(size=(2, 1, 400))
    assert _expectation(pairs)[0].std() < 0.5 * pairs.mean(0).std()
    pairs[0, 0, 0] = 1e9
    np.testing.assert_allclose(_expectation(pairs)[0], pairs.mean(0), atol=1e-6)
