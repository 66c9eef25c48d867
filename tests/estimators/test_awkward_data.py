"""Data and callers as they really come: skewed, mistyped, relabelled, in double precision."""

import numpy as np
import pandas as pd
import pytest
import torch

import cdvae_pyro as cp


@pytest.fixture(scope="module")
def frame(long_frame):
    """The effect is 1, and x confounds it."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 6))
    treatment = rng.random(x.shape) < 1 / (1 + np.exp(-x))
    outcome = x + treatment + rng.normal(0, 0.5, x.shape)
    return long_frame(x=x, treatment=treatment.astype(int), outcome=outcome)


@pytest.fixture(scope="module")
def labelled(frame, as_panel, sketch):
    table = frame.head(300).assign(
        treatment=lambda d: d.treatment.map({0: "placebo", 1: "drug"}),
        x_group=lambda d: pd.Categorical(10 + 10 * (d.unit % 2)),
    )
    return table, sketch(cp.CDVAE(), as_panel(table, treated="drug"))


def test_a_skewed_confounder_is_still_adjusted_for(frame, as_panel):
    panel = as_panel(frame.assign(x=np.exp(2.5 * frame.x)))
    fit = cp.CDVAE().fit(panel)
    assert fit.ite(panel, draws=50).summary()["mean"].mean() == pytest.approx(1, abs=0.08)
    assert fit.average_effect(panel).estimate.item() == pytest.approx(1, abs=0.08)


def test_a_wave_along_one_covariate_is_found(frame, as_panel):
    effect = 1 + np.sin(2 * frame.x)
    panel = as_panel(frame.assign(outcome=frame.outcome + frame.treatment * (effect - 1)))
    found = cp.CDVAE().fit(panel).ite(panel, draws=50).summary()["mean"]
    assert cp.metrics.rmse(found, effect) < 0.4 * effect.std()


@pytest.mark.parametrize("rows", [[601], [601, 602]])
def test_a_normal_fit_refuses_a_code_typed_for_a_blank(frame, as_panel, rows):
    coded = frame.assign(outcome=frame.outcome.mask(frame.index.isin(rows), 999))
    with pytest.raises(cp.PanelError, match=r"999 in row 601.*student_t"):
        cp.CDVAE("normal").fit(as_panel(coded))


def test_heavy_tails_withstand_that_code_and_say_so(frame, as_panel):
    panel = as_panel(frame.assign(outcome=frame.outcome.mask(frame.index == 601, 99_999)))
    fit = cp.MixedEffects("student_t").fit(panel)
    assert cp.metrics.rmse(fit.ite(panel, draws=50).summary()["mean"], np.ones(len(frame))) < 0.15
    assert fit.diagnose(panel)["outliers"].numbers["count"] == 1
    assert fit.log_density(panel).idxmin() == 601


def test_a_long_tail_or_one_large_unit_is_no_code(frame, as_panel, sketch):
    large = frame.outcome + 1000 * (frame.unit == 7)
    for outcome in (np.exp(1.5 * frame.outcome), large):
        assert sketch(cp.MixedEffects(), as_panel(frame.assign(outcome=outcome))).run.rows == 2400


def test_a_panel_with_other_roles_or_labels_is_refused(labelled, as_panel):
    table, fit = labelled
    others = [
        as_panel(table, treated="placebo"),
        as_panel(table.assign(pay=50 * table.outcome), treated="drug", outcome="pay"),
        table.assign(treatment="treated"),
    ]
    for other in others:
        with pytest.raises(cp.PanelError, match="this panel"):
            fit.ite(other, draws=5)
    assert len(fit.ite(table.assign(treatment="placebo"), draws=5).summary()) == len(table)


def test_rows_far_outside_the_training_range_are_unsupported(labelled):
    table, fit = labelled
    before = fit.ite(table, draws=5).supported
    after = fit.ite(table.assign(x=table.x.mask(table.index == 5, 1000)), draws=5).supported
    assert before[5] and np.flatnonzero(before != after).tolist() == [5]


def test_a_rule_sees_numbered_levels_as_numbers(labelled):
    table, fit = labelled
    effects = fit.plan_effect(table, lambda row: row.x_group == 10, [0], draws=10).summary()
    assert ((effects["mean"] != 0) == (effects.unit % 2 == 0)).all()


def test_a_series_over_units_is_not_one_long_plan(labelled):
    table, fit = labelled
    by_unit = table.groupby("unit").time.size() * 0 + 1
    assert fit.forecast(table, by_unit, draws=5).rows.step.max() == 1
    with pytest.raises(cp.SettingError, match="ambiguous"):
        fit.forecast(table, by_unit.rename_axis(None), draws=5)


@pytest.mark.parametrize("estimator", [cp.CDVAE, cp.MixedEffects])
def test_the_callers_torch_settings_change_nothing(estimator, frame, as_panel, few_steps, tmp_path):
    panel = as_panel(frame.head(240))

    def answers():
        with few_steps():
            estimator("student_t").fit(panel).save(tmp_path / "fit", overwrite=True)
        return cp.load(tmp_path / "fit").ite(panel, draws=5).summary()

    usual = answers()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            theirs = answers()
            assert torch.is_inference_mode_enabled()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    pd.testing.assert_frame_equal(usual, theirs)


@pytest.mark.parametrize("estimator", [cp.CDVAE(guide="recurrent"), cp.MixedEffects()], ids=repr)
@pytest.mark.parametrize("name", ["treatment lag 1", "outcome lag 1", "no earlier outcome"])
def test_a_covariates_name_changes_nothing(estimator, name, frame, as_panel, sketch):
    def answers(label):
        panel = as_panel(frame.head(240).rename(columns={"x": label}), covariates=[label])
        fit = sketch(estimator, panel)
        return fit.ite(panel, draws=5).summary(), fit.diagnose(panel).balance.index[0]

    (usual, _), (named, label) = answers("x"), answers(name)
    pd.testing.assert_frame_equal(named, usual)
    assert label == name
