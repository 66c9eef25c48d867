import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import cdvae_pyro as cp
from cdvae_pyro.inference.weights import WEIGHTINGS

E = np.array([[0.2, 0.7, 0.9], [0.4, 0.1, 0.5]])
W = np.array([[1.0, 0, 1], [0, 0, 1]])
COUNTED = np.array([[True, True, True], [True, True, False]])
P = 2 / 5
FORMULAS = {
    "overlap": np.where(W, 1 - E, E),
    "inverse": np.where(W, P / E, (1 - P) / (1 - E)),
    "context": 1 + np.where(W, P / (1 - P) * (1 - E) / E, (1 - P) / P * E / (1 - E)),
    "none": np.ones_like(E),
}


def weigh(weighting, propensity=E, units=100):
    propensity = torch.tensor(propensity, requires_grad=True)
    received, marginal = (
        propensity.where(torch.tensor(W == 1), 1 - propensity),
        np.where(W, P, 1 - P),
    )
    weights = weighting(received, torch.tensor(marginal), torch.tensor(COUNTED), units=units)
    assert not weights.requires_grad
    return weights.numpy()[COUNTED]


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_weights_are_their_formula_scaled_to_mean_one(name):
    raw = FORMULAS[name][COUNTED]
    assert_allclose(weigh(WEIGHTINGS[name](spread=math.inf)), raw / raw.mean())


def test_a_limit_on_the_spread_draws_weights_toward_one():
    free = weigh(cp.Overlap(spread=math.inf))
    assert_allclose(weigh(cp.Overlap(spread=0.1)), 1 + 0.1 * (free - 1) / free.std())
    assert 0 < weigh(cp.Overlap(), units=50).std() < weigh(cp.Overlap(), units=5000).std()


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_certain_propensities_leave_weights_finite(name):
    weights = weigh(WEIGHTINGS[name](spread=math.inf), E.round())
    assert (weights > 0).all() and weights.mean() == pytest.approx(1)


def test_a_negative_spread_is_refused():
    with pytest.raises(cp.SettingError, match="spread"):
        cp.Overlap(spread=-1)


def test_by_default_a_few_certain_rows_keep_half_their_weight():
    received = torch.full((100, 50), 0.5).index_fill(1, torch.tensor([0]), 1.0)
    weights = cp.Overlap()(received, received, received > 0, units=10_000)
    assert weights.min().item() == pytest.approx(0.5, abs=0.01)
