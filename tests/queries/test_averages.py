from collections import namedtuple
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.queries import scores as arm_scores

Scores = namedtuple("Scores", "unit treatment outcome untreated treated propensity")


def doubly_robust(scores, target):
    unit, w, y, untreated, treated, e = scores
    sides = (np.column_stack(pair) for pair in ((w, 1 - w), (treated, untreated), (e, 1 - e)))
    return (
        arm_scores.Scores(unit, unit >= 0, y, np.empty((len(y), 0)), *sides).terms(target).average()
    )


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
    design = sm.add_constant(scores.treatment)
    difference, *without = (
        sm.OLS(scores.outcome[rows], design[rows]).fit().params[1]
        for rows in (scores.unit != unit for unit in range(-1, 300))
    )
    jackknife = np.sqrt(299 * np.mean((np.array(without) - difference) ** 2))
    assert_allclose(doubly_robust(scores, "all")[:2], (difference, jackknife), rtol=1e-6)


def trial(rng, lengths, treated):
    """Units with these numbers of rows, whose effects have mean 1. Models know nothing."""
    unit = np.repeat(np.arange(len(lengths)), lengths)
    w, zero = 1.0 * treated(unit), np.zeros(len(unit))
    y = rng.normal(w * rng.normal(1, 1, len(lengths))[unit], 0.5)
    return Scores(unit, w, y, zero, zero, zero + w.mean())


@pytest.mark.parametrize("design", ["one long unit", "three treated units"])
def test_intervals_cover_when_few_units_carry_the_estimate(design):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        if design == "one long unit":
            scores = trial(rng, [3000] + [10] * 60, lambda unit: rng.random(len(unit)) < 0.5)
        else:
            scores = trial(rng, [10] * 60, lambda unit: unit < 3)
        estimate, se, freedom = doubly_robust(scores, "all")
        covered.append(abs(estimate - 1) < stats.t(freedom).ppf(0.95) * se)
    assert np.mean(covered) > 0.86


def test_units_that_count_alike_have_the_usual_degrees_of_freedom():
    scores = trial(np.random.default_rng(0), [10] * 60, lambda unit: unit < 20)
    assert doubly_robust(scores, "all").freedom == pytest.approx(19)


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


def test_a_group_with_one_arm_has_no_average_and_says_why(mixed_fit, linear):
    with pytest.warns(UserWarning, match="treatment = 0, no unit has a supported row in arm '1'"):
        table = mixed_fit.average_effect(linear.panel, by="treatment")
    assert table.estimate.isna().all() and list(table.attrs["reasons"]) == [0, 1]


def test_an_arm_that_one_unit_has_is_refused(mixed_fit, linear):
    lone = linear.frame.assign(treatment=linear.frame.treatment * (linear.frame.unit == 3))
    with pytest.raises(cp.PanelError, match="only one unit has a supported row in arm '1'"):
        mixed_fit.average_effect(lone)


def test_the_interval_has_the_probability_asked_for(mixed_fit, linear):
    usual, wide = (mixed_fit.average_effect(linear.panel, prob=p).iloc[0] for p in (0.9, 0.99))
    multiple = (usual.upper - usual.estimate) / usual.se
    freedom = optimize.brentq(lambda df: stats.t(df).ppf(0.95) - multiple, 20, 199)
    half = stats.t(freedom).ppf(0.995) * wide.se
    assert_allclose([wide.lower, wide.upper], wide.estimate + np.array([-half, half]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [({"target": "untreated"}, "target"), ({"by": "tme"}, "'time'"), ({"by": ["time"]}, "one col")],
)
def test_a_bad_argument_is_named(argument, message, mixed_fit, linear):
    with pytest.raises(cp.CdvaeError, match=message):
        mixed_fit.average_effect(linear.panel, **argument)
