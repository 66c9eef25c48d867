"""With default settings, effects differ only where the data show that they do."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

import cdvae_pyro as cp


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def test_misfit_of_the_baseline_does_not_pass_for_an_effect(rng, long_frame, as_panel):
    x1, x2, x3 = rng.normal(size=(3, 400, 8))
    risk = x1 * x3 + np.abs(x2) - 0.8
    w = 1.0 * (rng.random(risk.shape) < expit(1.2 * risk))
    y = rng.normal(risk + rng.normal(0, 0.5, (400, 1)) + 0.5 * w)
    panel = as_panel(long_frame(treatment=w, outcome=y, x1=x1, x2=x2, x3=x3))
    fit = cp.CDVAE().fit(panel)
    effects = fit.ite(panel).summary().query("supported")["mean"]
    assert effects.std() < 0.15
    average = fit.average_effect(panel).iloc[0]
    assert abs(effects.mean() - average.estimate) < average.se
    assert abs(average.estimate - 0.5) < 3 * average.se


def test_confounding_by_a_wave_is_removed(rng, long_frame, as_panel):
    x = rng.normal(size=(500, 8))
    w = 1.0 * (rng.random(x.shape) < expit(1.5 * np.sin(3 * x)))
    panel = as_panel(long_frame(treatment=w, outcome=rng.normal(2 * np.sin(3 * x) + w), x1=x))
    average = cp.CDVAE(members=3).fit(panel).average_effect(panel).iloc[0]
    assert abs(average.estimate - 1) < 2.5 * average.se < 0.13


def test_a_constant_effect_stays_so_when_units_differ_in_size(rng, long_frame, as_panel):
    size = rng.lognormal(0, 1.2, (100, 1))
    level, x = (
        1e-4 * size * np.exp(rng.normal(0, 0.1, (100, 8)).cumsum(1)),
        rng.normal(size=(100, 8)),
    )
    w, effect = 1.0 * (rng.random(x.shape) < expit(x + np.log(size) / 2)), np.diff(level).std()
    panel = as_panel(long_frame(treatment=w, outcome=level + effect * w, x1=x))
    found = cp.CDVAE().fit(panel).ite(panel).summary()["mean"]
    assert cp.metrics.rmse(found, np.full(x.size, effect)) < 0.2 * effect


def test_one_wild_outcome_is_no_personal_effect(rng, long_frame, as_panel):
    x = rng.normal(size=(120, 8))
    w = 1.0 * (rng.random(x.shape) < 0.5)
    y = rng.normal(x + w, 0.5)
    w[7, 3], y[7, 3] = 1, 5_000
    panel = as_panel(long_frame(treatment=w, outcome=y, x1=x))
    assert (cp.CDVAE().fit(panel).ite(panel).summary()["mean"] - 1).abs().max() < 0.3


def test_a_unit_is_ranked_by_the_member_that_never_saw_it(sketch, family_frame, as_panel):
    panel = as_panel(frame := family_frame("normal"))
    fit = sketch(cp.CDVAE(members=3), panel)
    before = {given: fit.ite(panel, given, 30).summary()["mean"] for given in ("all", "past")}
    fit.model.decoder.steady.weight.data[0, 0, 1] += 1
    after = {given: fit.ite(panel, given, 30).summary()["mean"] for given in before}
    moves, own = abs(after["past"] - before["past"]), fit.ensemble.folds(panel)[frame.unit] == 0
    assert (abs(after["all"] - before["all"]) > 0.01).all()
    assert moves[own].min() > 0.1 and moves[~own].max() < 1e-6


def test_members_that_disagree_widen_effects_given_the_past(sketch, family_frame, as_panel):
    panel = as_panel(frame := family_frame("normal"))
    fit = sketch(cp.CDVAE(members=2, latent_dim=0, confounding="none"), panel)
    fit = replace(fit, roots=0 * fit.roots)
    decoded = fit.model.decode(fit.batch(panel))
    effects = (decoded.arm(1.0).offset - decoded.arm(0.0).offset).detach().flatten(1)
    apart = fit.encoding.outcome.scale * effects.diff(dim=0).abs()[0] / 2
    found = fit.ite(frame, "past", 30).draws.std("draw")
    np.testing.assert_allclose(found, apart, atol=1e-5)
    assert apart.mean() > 0.01


def test_a_plan_is_as_wide_as_the_jackknife_over_members(sketch, family_frame, as_panel):
    frame = family_frame("normal")
    fit = sketch(cp.CDVAE(latent_dim=0, confounding="none"), as_panel(frame))
    fit, last = replace(fit, roots=0 * fit.roots), frame[frame.time == 7]
    decoded = fit.model.decode(fit.batch(frame))
    effects = (decoded.arm(1.0).offset - decoded.arm(0.0).offset).detach().numpy()[..., -1]
    error = fit.encoding.outcome.scale * np.sqrt(4 * effects.var(0))
    known = {"x1": last[["x1"]].values}
    found = fit.plan_effect(frame[frame.time < 7], [1], [0], known=known, draws=30).draws
    np.testing.assert_allclose(found.std("draw"), error, atol=1e-4)
    assert error.mean() > 0.01


@pytest.mark.parametrize("clustered", [False, True])
def test_the_prior_is_a_mixture_only_where_units_cluster(
    clustered, rng, long_frame, as_panel, tmp_path
):
    x, w = rng.normal(size=(400, 8)), 1.0 * (rng.random((400, 8)) < 0.5)
    tau = rng.choice([-1.0, 1.0], (400, 1)) if clustered else rng.normal(size=(400, 1))
    y = rng.normal(x + rng.normal(size=(400, 1)) + w * tau, 0.7)
    fit = cp.CDVAE(members=3).fit(panel := as_panel(long_frame(treatment=w, outcome=y, x1=x)))
    assert ("mixture" in repr(fit)) == clustered
    fit.save(tmp_path / "fit")
    found = cp.load(tmp_path / "fit").ite(panel).summary()["mean"]
    # Under a normal prior no rule could have an error below about 0.44.
    assert cp.metrics.rmse(found, tau.repeat(8)) < (0.37 if clustered else 0.52)


def test_the_noise_of_a_rare_arm_does_not_pass_for_personal_effects(rng, long_frame, as_panel):
    x, (level, gain) = rng.normal(size=(1000, 6)), rng.normal(size=(2, 1000, 1))
    w, effect = 1.0 * (rng.random(x.shape) < expit(x / 2 - 1.5)), 0.5 + 0.4 * gain + 0 * x
    panel = as_panel(long_frame(treatment=w, outcome=rng.normal(level + w * effect), x1=x))
    fit = cp.CDVAE(members=2, weighting=cp.Overlap(spread=0.4)).fit(panel)
    batch = fit.batch(panel)
    noise = fit.model.decode(batch).observed.predictors["log_scale"].exp().mean(0)
    treated, untreated = (noise[batch.treatment == arm].mean().item() for arm in (1, 0))
    assert treated == pytest.approx(untreated, rel=0.1)
    assert cp.metrics.rmse(fit.ite(panel).summary()["mean"], effect.ravel()) < 1.02 * effect.std()


def test_intervals_stay_open_where_short_records_reveal_little(long_frame, as_panel):
    rng = np.random.default_rng(0)
    x, (level, gain) = rng.normal(size=(2000, 5)), rng.normal(size=(2, 2000, 1))
    w, effect = 1.0 * (rng.random(x.shape) < expit(x / 2 - 1.5)), 0.5 + 0.5 * gain + 0 * x
    panel = as_panel(long_frame(treatment=w, outcome=rng.normal(level + w * effect), x1=x))
    found = cp.CDVAE(members=3).fit(panel).ite(panel, draws=100).summary()
    assert 0.85 < cp.metrics.coverage(found.lower, found.upper, effect.ravel()) < 0.95
