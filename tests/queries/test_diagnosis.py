import numpy as np
import pytest

import cdvae_pyro as cp


def diagnosed(simulation, estimator=None):
    fit = (estimator or cp.MixedEffects(members=2)).fit(simulation.panel)
    return fit, fit.diagnose(simulation.panel)


def test_a_sound_fit_has_nothing_serious_and_says_so_in_numbers(linear_fit, linear):
    diagnosis = linear_fit.diagnose(linear.panel)
    checks = "overlap balance confounding placebo calibration outliers heterogeneity latent drift"
    checks += " convergence"
    assert set(diagnosis.to_frame().index) == set(checks.split())
    assert not diagnosis.serious and "[serious]" not in repr(linear_fit)
    assert "200 units, 2,400 rows" in repr(linear_fit)
    assert diagnosis["heterogeneity"].level == diagnosis["drift"].level == "ok"
    assert diagnosis["heterogeneity"].numbers["sd"] == pytest.approx(np.hypot(0.3, 0.5), rel=0.25)
    assert diagnosis["calibration"].numbers["coverage_90"] == pytest.approx(0.9, abs=0.03)
    assert diagnosis["latent"].numbers["active"] >= 2
    treated = linear.frame.treatment.sum()
    assert 0.3 * treated < diagnosis["overlap"].numbers["effective_treated"] < treated


def test_balance_is_the_standardised_difference_and_weighting_removes_it(mixed_fit, linear):
    balance, frame = mixed_fit.diagnose(linear.panel).balance, linear.frame
    difference = frame.groupby("treatment").x1.mean().diff()[1] / frame.x1.std()
    assert balance.loc["x1", "before"] == pytest.approx(difference, abs=0.02)
    assert balance.after.abs().max() < 0.1 < difference


def test_imbalance_is_a_finding_however_few_the_rows(mixed_fit, linear):
    few = linear.frame[linear.frame.unit < 3]
    apart = few.assign(x1=few.x1 / 2 + 0.3 * few.treatment * few.x1.std())
    finding = mixed_fit.diagnose(apart)["balance"]
    assert finding.numbers["after"] > 0.25 and finding.level == "note"


def test_hidden_confounding_that_is_left_in_shows_in_the_fits_own_summary():
    estimator = cp.MixedEffects(members=2, confounding="none")
    fit, diagnosis = diagnosed(cp.simulate.confounded(), estimator)
    assert diagnosis["confounding"].level == "serious"
    assert "[serious] confounding" in repr(fit)


def test_treatment_that_follows_the_observed_response_is_not_confounding():
    assert diagnosed(cp.simulate.responsive())[1]["confounding"].level == "ok"


def test_heterogeneity_is_not_invented():
    simulation = cp.simulate.homogeneous(200, 12)
    assert "no evidence" in diagnosed(simulation)[1]["heterogeneity"].text
    fit, diagnosis = diagnosed(simulation, cp.CDVAE())
    assert "no evidence" in diagnosis["heterogeneity"].text
    assert diagnosis["heterogeneity"].numbers["sd"] < 0.08
    assert cp.metrics.rmse(fit.ite(simulation.panel).summary()["mean"], simulation.effect) < 0.09


def test_intervals_that_are_too_narrow_are_serious(mixed_fit, linear):
    noise = np.random.default_rng(0).normal(0, 0.5, len(linear.frame))
    noisier = linear.frame.assign(outcome=linear.frame.outcome + noise)
    assert mixed_fit.diagnose(noisier)["calibration"].level == "serious"


def test_drift_is_diagnosed():
    assert 'latent="drifting"' in diagnosed(cp.simulate.drifting(300, 30))[1]["drift"].text


def test_compare_confirms_drift_and_modelling_it_helps():
    simulation = cp.simulate.drifting(120, 24)
    fits, errors = {}, {}
    for latent in ("static", "drifting"):
        fits[latent] = fit = cp.CDVAE(members=2, latent_dim=3, latent=latent).fit(simulation.panel)
        found = fit.ite(simulation.panel, draws=100).summary()
        errors[latent] = cp.metrics.rmse(found["mean"], simulation.effect)
    assert fits["drifting"].diagnose(simulation.panel)["drift"].level == "ok"
    behind = cp.compare(fits, simulation.panel).loc["static"]
    assert behind.difference < -2 * behind.difference_se
    assert errors["drifting"] < 0.92 * errors["static"]
    assert 0.8 < cp.metrics.coverage(found.lower, found.upper, simulation.effect) < 0.97
