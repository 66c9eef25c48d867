"""Effects, averages, support and plans under arms, doses and several treatments."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.report import Report
from cdvae_pyro.seeding import seeded
from cdvae_pyro.simulate import Combined, Diets, Doses


@pytest.fixture(scope="module")
def doses():
    study = Doses(400, 10)
    return study, cp.CDVAE(members=3).fit(study.panel)


@pytest.fixture(scope="module")
def diets():
    study = Diets(400, 10)
    return study, cp.CDVAE(members=3).fit(study.panel)


@pytest.fixture(scope="module")
def combined():
    study = Combined(400, 10)
    return study, cp.MixedEffects(members=3).fit(study.panel)


CONTRASTS = [
    ("doses", 20, 0),
    ("doses", 35, 10),
    ("diets", "B", "A"),
    ("diets", "C", "B"),
    ("combined", {"aid": 1, "hours": 6}, {"aid": 0, "hours": 3}),
    ("combined", {"aid": 1}, "observed"),
    ("combined", {"hours": cp.Shift(by=1)}, "observed"),
]


@pytest.mark.parametrize(("world", "treatment", "versus"), CONTRASTS, ids=str)
def test_effects_and_averages_are_near_the_truth(world, treatment, versus, request):
    study, fit = request.getfixturevalue(world)
    new, asked = study.new_units(400), {"treatment": treatment, "versus": versus}
    truth, found = new.effect(**asked), fit.ite(new.panel, draws=100, **asked).summary()
    kept = found.supported.to_numpy()
    assert kept.mean() > 0.9 and cp.metrics.rmse(found["mean"], truth) < 0.75 * truth.std()
    rows = kept & (truth != 0)
    assert 0.75 < cp.metrics.coverage(found.lower[rows], found.upper[rows], truth[rows]) < 0.99
    average = fit.average_effect(new.panel, **asked).iloc[0]
    assert abs(average.estimate - truth[kept].mean()) < 3 * average.se < 0.25
    assert average.rows == kept.sum()


def test_arms_get_a_row_each_against_the_reference(diets):
    study, fit = diets
    table = fit.average_effect(study.panel)
    assert list(table.index) == [f"diet = {arm} against diet = A" for arm in "BCD"]
    assert_allclose(table.iloc[1], fit.average_effect(study.panel, treatment="C").iloc[0])
    assert fit.average_effect(study.panel, by="time").index.names == ["contrast", "time"]
    treated = fit.average_effect(study.panel, "treated", treatment="B").iloc[0]
    truth = study.effect("B", "A")[study.frame.diet == "B"]
    assert abs(treated.estimate - truth.mean()) < 3 * treated.se
    assert treated.rows == pytest.approx(len(truth), rel=0.05)


def test_the_curve_follows_a_response_that_levels_off(doses):
    study, fit = doses
    table = fit.dose_response(study.panel, [0, 8, 20, 45])
    truth = np.array([study.outcome(dose).mean() for dose in table.index])
    assert (abs(table.estimate - truth) < 3 * table.se).all() and table.se.max() < 0.2
    effects = fit.dose_response(study.panel, [8, 45], versus=0)
    assert (abs(effects.estimate - (truth[[1, 3]] - truth[0])) < 3 * effects.se).all()
    assert (table.supported > 0.9).all() and fit.dose_response(
        study.panel, 900
    ).supported.item() == 0


@pytest.mark.parametrize("wrong", ["outcome", "propensity"])
def test_a_doses_averages_survive_one_wrong_model(wrong, combined):
    study, fit = combined
    fit, new = replace(fit, ensemble=deepcopy(fit.ensemble)), study.new_units(1500)
    asked = {"treatment": {"hours": 6}, "versus": {"hours": 3}}
    truth, decoder = new.effect(**asked).mean(), fit.model.decoder
    if wrong == "outcome":
        decoder.further.weight.data.zero_()
        decoder.effect.weight.data[:, 0, 1] -= 1
        decoder.baseline.weight.data[:, 1] = 0
        assert abs(fit.ite(new.panel, "past", 10, **asked).draws.mean() - truth) > 0.4
    else:
        for parameter in fit.model.propensity.parameters():
            parameter.data.zero_()
    assert fit.average_effect(new.panel, **asked).estimate.item() == pytest.approx(truth, abs=0.12)


@torch.no_grad()
def test_a_dose_has_a_density_and_a_mass_at_zero_that_its_draws_follow(doses):
    study, fit = doses
    law = fit.model.propensity(fit.batch(study.panel.select(0)))
    grid = torch.logspace(-1, 3.3, 3000)
    density = law.log_prob(grid[:, None, None, None]).exp().movedim(0, -1)
    none = law.log_prob(torch.tensor(0.0)).exp()
    assert_allclose(none + torch.trapezoid(density, grid), 1, atol=0.01)
    with seeded(0):
        drawn = law.sample((4000,))
    assert_allclose((drawn == 0).float().mean(0), none, atol=0.04)
    assert_allclose(drawn.mean(0), torch.trapezoid(density * grid, grid), rtol=0.1)
    assert_allclose(law.kind.basis(drawn).mean(0), law.basis_mean, atol=0.1)


@torch.no_grad()
def test_do_sets_all_treatments_at_once(combined):
    study, fit = combined
    batch = fit.batch(few := study.panel.select(range(30)))
    with seeded(0):
        model = poutine.replay(fit.model, poutine.trace(fit.guide).get_trace(batch))
    on, off = (
        poutine.trace(poutine.do(model, {"w": torch.tensor(w)})).get_trace(batch).nodes["y"]["fn"]
        for w in ([1.0, 6.0], [0.0, 3.0])
    )
    found = fit.encoding.outcome.scale * (on.mean - off.mean).mean((0, 2))
    effects = fit.ite(few, treatment={"aid": 1, "hours": 6}, versus={"aid": 0, "hours": 3})
    expected = effects.summary().groupby("unit")["mean"].mean()
    assert np.corrcoef(found, expected)[0, 1] > 0.9 and abs(found.mean() - expected.mean()) < 0.15


def test_a_dose_that_units_like_this_one_never_get_is_marked(long_frame, as_panel):
    rng = np.random.default_rng(0)
    heavy = (rng.random((200, 1)) < 0.5).repeat(6, 1)
    mg = rng.uniform(10, 30, heavy.shape) + 60 * heavy
    frame = long_frame(treatment=mg, outcome=rng.normal(mg / 20), x1=1 * heavy)
    fit = cp.MixedEffects(members=2).fit(as_panel(frame, treatment=cp.Dose("treatment")))
    low, high, between, beyond = (
        fit.predict(frame, mg, draws=1).supported for mg in (20, 80, 50, 99)
    )
    light = ~heavy.ravel()
    assert low[light].mean() > 0.95 and low[~light].mean() < 0.1
    assert high[~light].mean() > 0.95 and high[light].mean() < 0.1
    assert not between.any() and not beyond.any()
    assert not fit.forecast(frame, [50], draws=5).supported.any()
    with pytest.raises(cp.PanelError, match="no unit has a supported row"):
        fit.average_effect(frame, treatment=50, versus=20)


def test_a_groups_cap_on_the_dose_is_seen_though_its_doses_vary_widely(
    long_frame, as_panel, sketch
):
    rng = np.random.default_rng(0)
    frail = (rng.random((300, 1)) < 0.25).repeat(6, 1)
    mg = rng.uniform(2, np.where(frail, 15, 55))
    frame = long_frame(treatment=mg, outcome=rng.normal(mg / 20), x1=1 * frail)
    fit = sketch(cp.MixedEffects(members=2), as_panel(frame, treatment=cp.Dose("treatment")))
    below, above = (fit.predict(frame, mg, draws=1).supported for mg in (12, 19))
    assert below.all() and (above == ~frail.ravel()).all()


@pytest.mark.parametrize("others", [0, 1])
def test_an_average_follows_a_threshold_with_the_error_that_it_should(others, long_frame, as_panel):
    rng = np.random.default_rng(0)
    mg, more = rng.uniform(0, 50, (2, 500, 6))
    frame = long_frame(mg=mg, more=more, outcome=rng.normal(2 * expit((mg - 25) / 2), 0.5))
    panel = as_panel(frame, treatment=[cp.Dose("mg"), cp.Dose("more")][: 1 + others])
    fit = cp.MixedEffects(members=2).fit(panel)
    found = fit.average_effect(panel, treatment={"mg": 30}, versus={"mg": 20}).iloc[0]
    assert abs(found.estimate - 2 * (expit(2.5) - expit(-2.5))) < 3 * found.se
    # Each of the two points rests on about a seventh of the rows.
    assert found.se == pytest.approx(0.5 * np.sqrt(2 * 7 / mg.size), rel=0.3)


def test_support_is_for_the_arms_that_were_asked_for(long_frame, as_panel, sketch):
    rng = np.random.default_rng(0)
    old = (rng.random((300, 1)) < 0.4).repeat(6, 1)
    arm = np.where(old, rng.choice([*"ab"], old.shape), rng.choice([*"abc"], old.shape))
    frame = long_frame(treatment=arm, outcome=rng.normal(size=old.shape), x1=1 * old)
    fit = sketch(cp.MixedEffects(members=2), as_panel(frame, treatment=cp.Arms("treatment")))
    assert fit.ite(frame, draws=1, treatment="b").supported.mean() > 0.97
    assert (fit.ite(frame, draws=1, treatment="c").supported == ~old.ravel()).mean() > 0.97


def test_the_weights_of_a_dose_stay_bounded(doses):
    study, fit = doses
    batch = fit.batch(study.panel)
    chances = fit.model.propensity(batch).chances(batch.treatment)
    weights = cp.Overlap(spread=np.inf)(*chances, batch.observed, units=400)
    assert weights.min() > 0 and weights.max() < 2 and weights.std() > 0.05


def test_new_units_may_lack_the_reference_but_not_bring_an_arm(diets):
    study, fit = diets
    frame = study.frame[study.frame.unit < 9].replace({"diet": {"A": "C"}})
    alone, among = (
        fit.ite(rows, treatment="B", draws=5).draws[:, : len(frame)]
        for rows in (frame, pd.concat([frame, study.frame[study.frame.unit > 390]]))
    )
    assert_allclose(alone, among, atol=1e-4)
    with pytest.raises(cp.PanelError, match="'E', an arm that the fit never saw"):
        fit.ite(frame.replace({"diet": {"D": "E"}}), treatment="B")


def test_without_noise_only_the_spread_changes(doses):
    study, fit = doses
    few = study.panel.select(range(30))
    for ask in (
        lambda **options: fit.predict(few, 20, **options),
        lambda **options: fit.forecast(few, [20, 0], **options),
    ):
        noisy, expected = (ask(noise=noise).summary() for noise in (True, False))
        assert_allclose(expected["mean"], noisy["mean"], atol=0.2)
        assert 0.2 < (noisy.sd**2 - expected.sd**2).mean() < 1.5
    on, off = (fit.predict(few, dose, "all", noise=False).draws for dose in (20, 0))
    assert_allclose(on - off, fit.ite(few, treatment=20).draws, atol=1e-4)


def test_treatments_act_through_their_own_past(doses):
    study, fit = doses
    effect = fit.plan_effect(study.panel, [30, 0], [0, 0], draws=20).summary()
    first, second = effect.groupby("step")["mean"].mean()
    assert second == pytest.approx(0.3 * first + 0.3 * 2.5 * 30 / 45, abs=0.15)


def test_every_way_to_write_a_plan_of_several_treatments_agrees(combined):
    study, fit = combined
    few, steps = study.panel.select(range(4)), {"aid": [1, 0], "hours": [6, 2.5]}
    plans = [
        steps,
        pd.DataFrame(steps),
        pd.DataFrame(steps).to_dict("records"),
        {"aid": np.tile([1, 0], (4, 1)), "hours": dict.fromkeys(range(4), (6, 2.5))},
        lambda row: {"aid": row.step == 1, "hours": np.where(row.step == 1, 6, 2.5)},
    ]
    first, *others = (fit.forecast(few, plan, horizon=2, draws=5).draws for plan in plans)
    for other in others:
        assert_array_equal(other, first)


def test_a_plan_may_shift_the_natural_course(combined):
    study, fit = combined
    more = {"hours": cp.Shift(by=1)}
    planned = fit.plan_effect(study.panel, more, "observed", horizon=1, draws=20).summary()
    assert planned["mean"].mean() == pytest.approx(study.effect(more, "observed").mean(), abs=0.05)


def test_a_rule_may_return_probabilities(diets, combined):
    def run(case, answer):
        seen = []
        few = case[0].panel.select(range(40))
        case[1].forecast(few, lambda row: seen.append(row) or answer(row), horizon=2, draws=60)
        return pd.concat(seen).query("step == 2")

    chosen = run(diets, lambda row: {"A": 0.2, "D": 0.8 + 0 * row.x1}).previous_treatment
    assert_allclose(chosen.value_counts(normalize=True, sort=False), [0.2, 0, 0, 0.8], atol=0.03)
    chosen = run(combined, lambda row: {"aid": 0.1 + 0.6 * (row.unit % 2), "hours": 4})
    assert_allclose(chosen.groupby(chosen.unit % 2).previous_aid.mean(), [0.1, 0.7], atol=0.05)
    assert (chosen.previous_hours == 4).all()
    with pytest.raises(cp.SettingError, match="add up to 1"):
        run(diets, lambda row: {"A": 0.2, "D": 0.7})


@pytest.mark.parametrize("settings", [{}, {"outcome_lags": None}, {"latent": "drifting"}], ids=str)
def test_a_plan_begins_at_todays_blank_row(settings, sketch):
    frame = (study := Doses(40, 6)).frame
    fit = sketch(cp.CDVAE(members=2, latent_dim=2, **settings), study.panel)
    frame = frame[(frame.unit > 0) | (frame.time == 5)]
    today = (frame.time == 5) & (frame.unit % 2 == 0)
    frame = frame.assign(mg=frame.mg.mask(today), outcome=frame.outcome.mask(today))
    planned = fit.plan_effect(frame, [20, 20], [0, 0], draws=600).summary()
    assert_array_equal(planned.time, 5 + planned.unit % 2 + planned.step - 1)
    first = planned.query("step == 1 and unit % 2 == 0")
    direct = fit.ite(frame, "past", 600, treatment=20).summary()[today]
    assert_allclose(first["mean"], direct["mean"], atol=0.03)


def test_blank_treatments_are_drawn_and_known_ones_kept(combined):
    study, fit = combined
    frame = study.frame[study.frame.unit < 20]
    frame = frame.assign(hours=frame.hours.mask(frame.time == 9))
    same = fit.ite(frame, draws=9, treatment={"aid": 1}, versus="observed").draws
    assert np.isfinite(same).all() and (frame.aid[frame.time == 9] == 1).any()
    assert_array_equal((same == 0).all("draw"), frame.aid == 1)


@pytest.mark.parametrize(
    ("world", "asked", "message"),
    [
        ("diets", {}, "treatment='B', versus='A'"),
        ("diets", {"treatment": "Z"}, "'Z', but the arms of 'diet' are 'A', 'B', 'C', 'D'"),
        ("diets", {"treatment": cp.Shift(by=1)}, "the arms of"),
        ("diets", {"treatment": "A"}, "Both sides"),
        ("doses", {}, r"treatment=Shift\(times=|treatment=\d+"),
        ("doses", {"treatment": "high"}, "is a dose. Give a number"),
        ("doses", {"treatment": np.nan}, "is a dose"),
        ("doses", {"treatment": [1, 2]}, "plan_effect"),
        ("doses", {"treatment": 1e40}, "a number up to"),
        ("combined", {"treatment": {}}, "names nothing"),
        ("combined", {}, r"treatment=\{'aid': 1\}"),
        ("combined", {"treatment": 1}, "which treatment it sets"),
        ("combined", {"treatment": {"aids": 1}}, "'aids', but the treatments are"),
        ("combined", {"treatment": {"hours": 4}}, "versus="),
    ],
)
def test_a_contrast_that_cannot_be_read_says_what_to_write(world, asked, message, request):
    study, fit = request.getfixturevalue(world)
    with pytest.raises(cp.SettingError, match=message):
        fit.ite(study.panel, **asked)


def test_a_mixed_model_names_each_treatments_coefficients(combined):
    table = combined[1].coefficients()["mean"]
    assert table["sd(hours)"] == pytest.approx(0.2, abs=0.05)
    assert table["sd(aid)"] == pytest.approx(0.7, abs=0.15)
    assert table["aid:hours"] == pytest.approx(0.1, abs=0.04)
    assert {"hours curve 2", "hours lag 1", "aid:x1"} <= set(table.index)


@pytest.mark.parametrize("world", ["doses", "diets", "combined"])
def test_a_fit_is_saved_exported_diagnosed_and_reported(world, request, tmp_path):
    study, fit = request.getfixturevalue(world)
    few, contrasts = study.panel.select(range(60)), fit.contrasts()
    fit.save(tmp_path / "fit")
    exported = cp.load(tmp_path / "fit").to_arviz(few.frame, draws=6).posterior["effect"]
    for name, asked in contrasts.items():
        effects = fit.ite(few, draws=6, **asked).draws
        assert_allclose(exported.sel(contrast=name)[0], effects, atol=1e-5)
    assert not fit.diagnose(study.panel).serious
    page = Report(fit, few).html()
    assert all(name in page for name in contrasts) and "Not available" not in page
    assert ("The response to" in page) == (world != "diets")


def test_naming_only_versus_sets_each_other_arm_against_it(diets):
    study, fit = diets
    table = fit.average_effect(study.panel, versus="B")
    assert list(table.index) == [f"diet = {arm} against diet = B" for arm in "ACD"]
    page = Report(fit, study.panel.select(range(60)), treatment="D", versus="C").html()
    assert "diet = D against diet = C" in page and "diet = B against diet = A<" not in page


def test_a_mistyped_dose_is_named():
    frame = Combined(40, 5).frame
    frame.loc[7, "hours"] = 999
    panel = cp.Panel(frame, unit="unit", time="time", treatment=cp.Dose("hours"), outcome="outcome")
    with pytest.raises(cp.PanelError, match=r"Dose 'hours' is 999 in row 7"):
        cp.CDVAE().fit(panel)


def test_a_blank_dose_leaves_the_next_prediction_about_as_sure(combined):
    study, fit = combined
    frame = study.frame[study.frame.unit < 20]
    blank = frame.assign(hours=frame.hours.mask(frame.time == 5))
    before, after = (fit.predict(x).summary().sd[x.time == 6].mean() for x in (frame, blank))
    assert after < 1.2 * before


def test_a_combination_that_never_occurs_is_no_imbalance(as_panel):
    frame = Combined(400, 10).frame
    second = (np.random.default_rng(0).logistic(frame.x2) > 0) & (frame.aid == 0)
    panel = as_panel(frame.assign(second=second), treatment=["aid", "second"])
    assert cp.MixedEffects().fit(panel).diagnose(panel)["balance"].level == "ok"


def test_a_shift_that_passes_the_highest_dose_is_no_imbalance(long_frame, as_panel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 8))
    mg = 50 * expit(x + rng.normal(1, 1, x.shape)) * (rng.random(x.shape) > 0.2)
    frame = long_frame(treatment=mg, outcome=rng.normal(mg / 20), x1=x)
    panel = as_panel(frame, treatment=cp.Dose("treatment"))
    found = cp.MixedEffects(members=2).fit(panel).diagnose(panel)
    assert found["overlap"].numbers["supported"] < 0.8 * mg.size
    assert found["balance"].level == "ok"


def test_a_curve_of_chances_stays_between_0_and_1(as_panel, sketch):
    frame = Doses(40, 5).frame
    panel = as_panel(frame.assign(outcome=frame.outcome > -1), treatment=cp.Dose("mg"))
    curve = sketch(cp.MixedEffects(), panel).dose_response(panel, [20, 500])
    assert curve.lower.min() >= 0 and curve.upper.max() == 1


def test_the_plot_of_a_curve_is_its_table(doses):
    study, fit = doses
    ax = cp.plots.dose_response(fit, study.panel, [0, 20, 900], ax=Figure().subplots())
    assert_allclose(ax.lines[0].get_ydata(), fit.dose_response(study.panel, [0, 20, 900]).estimate)
    assert list(ax.lines[1].get_xdata()) == [900] and ax.get_xlabel() == "mg"


ESTIMATORS = [
    *(cp.CDVAE(name, 2, latent_dim=2) for name in cp.likelihoods.LIKELIHOODS),
    cp.CDVAE("normal", 2, latent_dim=2, heads="mlp", guide="recurrent", outcome_lags=None),
    cp.MixedEffects("hurdle_gamma", 2),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_every_family_takes_arms_and_a_dose(estimator, family_frame, roughen, as_panel, sketch):
    frame, rng = roughen(family_frame(estimator.likelihood, 40, 5)), np.random.default_rng(0)
    frame["arm"], frame["mg"] = rng.choice([*"abc"], len(frame)), rng.integers(1, 3, len(frame))
    panel = as_panel(frame, treatment=[cp.Arms("arm"), cp.Dose("mg")])
    fit, asked = sketch(estimator, panel), {"treatment": {"arm": "c", "mg": cp.Shift(by=1)}}
    for result in (
        fit.ite(panel, "past", 4, **asked),
        fit.predict(panel, {"mg": 2}, draws=4),
        fit.simulate(panel, 2),
        fit.plan_effect(panel, {"arm": ["b", "c"]}, {"mg": [2, 1]}, draws=2),
        estimator.prior_predictive(panel, 2),
    ):
        assert np.isfinite(result.draws).all() and result.draws.std() > 0
    assert np.isfinite(fit.dose_response(panel, [1, 2])).all().all()
