from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.queries.averages import Scores, doubly_robust


def true_scores(seed, units=4000, periods=10):
    """A confounded world with the true outcome model and propensity, and each row's effect."""
    rng, unit = np.random.default_rng(seed), np.repeat(np.arange(units), periods)
    x = rng.uniform(-2, 2, len(unit))
    e, untreated, treated = expit(x - 0.5), 2 * x, 1 + 3 * x
    w = 1.0 * (rng.random(len(x)) < e)
    y = np.where(w, treated + rng.normal(size=units)[unit], untreated) + rng.normal(size=len(x))
    return Scores(unit, w, y, untreated, treated, e)


def truth(scores, target):
    e = scores.propensity
    weights = {"all": None, "treated": scores.treatment, "overlap": e * (1 - e)}[target]
    return np.average(scores.treated - scores.untreated, weights=weights)


def spoiled(scores, *models):
    half, zero = np.full_like(scores.outcome, 0.5), np.zeros_like(scores.outcome)
    wrong = {"outcome": {"untreated": zero, "treated": zero}, "propensity": {"propensity": half}}
    return scores._replace(**{k: v for model in models for k, v in wrong[model].items()})


@pytest.mark.parametrize("target", ["all", "treated"])
def test_either_model_may_be_wrong_but_not_both(target):
    scores = true_scores(0)
    for model in ("outcome", "propensity"):
        estimate, se, _ = doubly_robust(spoiled(scores, model), target)
        assert abs(estimate - truth(scores, target)) < 3 * se < 0.2
    estimate, _, _ = doubly_robust(spoiled(scores, "outcome", "propensity"), target)
    assert abs(estimate - truth(scores, target)) > 1


def test_the_overlap_average_needs_only_the_propensity():
    scores = true_scores(0)
    estimate, se, _ = doubly_robust(spoiled(scores, "outcome"), "overlap")
    assert abs(estimate - truth(scores, "overlap")) < 3 * se < 0.2


@pytest.mark.parametrize("target", ["all", "treated", "overlap"])
def test_standard_errors_match_the_spread_over_repetitions(target):
    runs = np.array([doubly_robust(true_scores(seed, 150), target) for seed in range(300)])
    assert runs[:, 1].mean() == pytest.approx(runs[:, 0].std(), rel=0.12)


def test_without_models_it_is_a_difference_in_means_with_clustered_errors():
    scores = spoiled(true_scores(0, 300), "outcome", "propensity")
    regression = sm.OLS(scores.outcome, sm.add_constant(scores.treatment)).fit(
        cov_type="cluster", cov_kwds={"groups": scores.unit}
    )
    expected = regression.params[1], regression.bse[1], 300
    assert_allclose(doubly_robust(scores, "all"), expected, rtol=1e-3)


@pytest.mark.parametrize("target", ["all", "treated"])
@pytest.mark.parametrize("wrong", ["neither", "outcome", "propensity"])
def test_a_fits_average_survives_one_wrong_model(wrong, target, mixed_fit, linear):
    fit = replace(mixed_fit, ensemble=deepcopy(mixed_fit.ensemble))
    new = linear.new_units(2000)
    if wrong == "outcome":
        fit.model.decoder.effect.weight.data[:, 0] += 1
        fit.model.decoder.baseline.weight.data[:, 1] *= 0.5
        assert abs(fit.ite(new.panel, "past", 10).draws.mean() - new.effect.mean()) > 0.3
    if wrong == "propensity":
        for parameter in fit.model.propensity.parameters():
            parameter.data.zero_()
    rows = new.frame.treatment == 1 if target == "treated" else slice(None)
    average = fit.average_effect(new.panel, target).iloc[0]
    assert average.estimate == pytest.approx(new.effect[rows].mean(), abs=0.08)
    assert average.rows == pytest.approx(len(new.effect[rows]), rel=0.02)


def test_groups_get_their_own_averages_whatever_the_row_order(linear_fit, linear):
    frame = linear.frame.assign(high=linear.frame.x1 > 0, effect=linear.effect)
    frame = frame.sample(frac=1, random_state=0)
    for by in ("high", "time"):
        table, groups = linear_fit.average_effect(frame, by=by), frame.groupby(by).effect
        assert list(table) == ["estimate", "se", "lower", "upper", "rows"]
        assert list(table.index) == list(groups.groups) and table.index.name == by
        assert_allclose(table.rows, groups.size(), rtol=0.05)
        assert (abs(table.estimate - groups.mean()) < 4 * table.se).all()
        assert table.se.max() < 0.2


def test_a_group_with_one_arm_has_no_average(mixed_fit, linear):
    assert mixed_fit.average_effect(linear.panel, by="treatment").estimate.isna().all()


def test_the_interval_has_the_probability_asked_for(mixed_fit, linear):
    average = mixed_fit.average_effect(linear.panel, prob=0.95).iloc[0]
    half = stats.t(199).ppf(0.975) * average.se
    assert_allclose([average.lower, average.upper], average.estimate + np.array([-half, half]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [({"target": "untreated"}, "target"), ({"by": "tme"}, "'time'"), ({"by": ["time"]}, "one col")],
)
def test_a_bad_argument_is_named(argument, message, mixed_fit, linear):
    with pytest.raises(cp.CdvaeError, match=message):
        mixed_fit.average_effect(linear.panel, **argument)
