import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.simulate.tumour import LARGEST, Tumour


def test_patients_are_those_of_the_benchmark():
    study = Tumour(20_000, 1)
    alpha, beta, rho = study.latents.T
    # The moments of the truncated bivariate normal, in closed form.
    assert_allclose([alpha.mean(), alpha.std(), beta.mean()], [0.176, 0.108, 0.0289], rtol=0.02)
    first = study.frame.volume[study.frame.time == 0]
    assert rho.min() > 0 and 4 < first.median() < 6 and 95 < first.mean() < 115


def test_records_follow_the_equation_and_end_at_a_cure_or_a_death():
    frame = (study := Tumour(600, confounding=4)).frame
    ended = ~frame.volume.between(0, LARGEST, "neither")
    last = ~frame.unit.duplicated(keep="last")
    assert (last == (ended | (frame.time == 59))).all() and ended.any()
    assert Tumour(300, chance=0).frame.volume.max() == LARGEST
    rows = np.flatnonzero((frame.time > 0) & ~ended)
    plans = (frame[name].to_numpy()[rows, None] for name in ("chemo", "radio"))
    assert_allclose(study.volumes(rows - 1, *plans)[:, 0], frame.volume[rows])
    on, off = (study.volumes(rows - 1, [0], [radio])[:, 0] for radio in (1, 0))
    alpha = study.latents[frame.unit[rows], 0]
    assert_allclose(off - on, 2.4 * alpha * frame.volume[rows - 1], atol=1e-9)


def test_larger_tumours_are_treated_more_and_day_0_never():
    frame = Tumour(4000, 2, confounding=4).frame.pivot(index="unit", columns="time")
    assert frame.chemo[0].isna().all() and not frame.radio[1].any()
    chance = expit(4 / 13 * (np.cbrt(6 / np.pi * frame.volume[0]) - 6.5))
    assert (frame.chemo[2] - chance).groupby(chance > 0.4).mean().abs().max() < 0.03


@pytest.mark.parametrize("estimator", [cp.CDVAE(members=2), cp.MixedEffects(members=2)], ids=repr)
def test_defaults_find_that_volumes_change_by_shares_and_who_responds(estimator):
    study = Tumour(300, 15, confounding=1)
    fit = estimator.fit(study.panel)
    assert fit.estimator.likelihood == "growth"
    frame = study.frame.assign(before=study.frame.volume.shift())
    frame["share"] = (
        fit.ite(frame, draws=50, treatment={"radio": 1}).summary()["mean"] / frame.before
    )
    shares = frame[frame.time > 1].groupby("unit").share.median()
    truth = -2.4 * study.latents[shares.index, 0]
    assert np.median(abs(shares - truth)) < 0.02


@pytest.mark.parametrize("estimator", [cp.baselines.RMSM, cp.baselines.CRN])
def test_recurrent_baselines_take_several_treatments(estimator, long_frame, as_panel):
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, size=(2, 200, 8))
    frame = long_frame(a=a, b=b, outcome=rng.normal(a - 2 * b + a * b, 0.2))
    search = cp.baselines.Search.only(cp.baselines.Setting(16, epochs=6))
    fit = estimator(2, search).fit(panel := as_panel(frame, treatment=["a", "b"]))
    effect = fit.ite(panel, treatment={"a": 1})["mean"]
    assert_allclose(effect.groupby(frame.b).mean(), [1, 2], atol=0.15)
    found = fit.forecast(panel, {"a": [1, 0], "b": [1, 1]}).groupby("step")["mean"].mean()
    assert_allclose(found, [0, -2], atol=0.15)
