import numpy as np
import pytest
from numpy.testing import assert_allclose

import cdvae_pyro as cp

TERMS = {
    "intercept": "Intercept",
    "outcome lag 1": "lag1",
    "outcome lag 2": "lag2",
    "x1": "x1",
    "treatment": "treatment",
    "treatment:outcome lag 1": "treatment:lag1",
    "treatment:x1": "treatment:x1",
}


@pytest.mark.filterwarnings("ignore::UserWarning:statsmodels")
def test_coefficients_and_their_errors_agree_with_statsmodels_in_the_datas_units(as_panel):
    formula = pytest.importorskip("statsmodels.formula.api")
    frame = cp.simulate.mixed_linear(120, 24).frame
    frame = frame.assign(outcome=3 + 5 * frame.outcome, x1=1 + 2 * frame.x1)
    ours = cp.MixedEffects().fit(as_panel(frame)).coefficients()

    lags = {f"lag{j}": frame.groupby("unit").outcome.shift(j) for j in (1, 2)}
    theirs = formula.mixedlm(
        "outcome ~ lag2 + treatment * (lag1 + x1)",
        frame.assign(**lags).dropna(),
        groups="unit",
        re_formula="~ treatment + treatment:x1",
    ).fit(reml=False, method="lbfgs")

    fixed, errors = ours.loc[list(TERMS)], theirs.bse_fe[list(TERMS.values())].to_numpy()
    # MixedLM loses each unit's first two rows, so the two differ by a part of a standard error.
    assert_allclose(fixed["mean"] / errors, theirs.fe_params[list(TERMS.values())] / errors, atol=1)
    assert_allclose(fixed["sd"], errors, rtol=0.2)
    spreads = ours.loc[["sd(treatment)", "sd(treatment:x1)", "sd(residual)"], "mean"]
    assert_allclose(spreads, np.sqrt([*np.diag(theirs.cov_re)[1:], theirs.scale]), rtol=0.1)
    correlation = theirs.cov_re.iloc[1, 2] / np.sqrt(np.diag(theirs.cov_re)[1:].prod())
    assert_allclose(ours.loc["corr(treatment, treatment:x1)", "mean"], correlation, atol=0.15)


@pytest.mark.parametrize(
    ("slopes", "expected"),
    [(None, {"x1"}), ([], set()), ("x_fixed", {"x_fixed"}), (["x_kind"], {"x_kind[b]"})],
)
def test_random_slopes_can_be_chosen(slopes, expected, family_frame, as_panel, sketch):
    frame = family_frame("normal")
    frame = frame.assign(x_fixed=frame.unit % 7, x_kind=np.where(frame.index % 3, "a", "b"))
    terms = sketch(cp.MixedEffects(random_slopes=slopes), as_panel(frame)).coefficients().index
    prefix = "sd(treatment:"
    assert {term[len(prefix) : -1] for term in terms if term.startswith(prefix)} == expected


def test_an_unknown_slope_is_named(linear):
    with pytest.raises(cp.SettingError, match="height"):
        cp.MixedEffects(random_slopes=["height"]).fit(linear.panel)


def test_a_tight_prior_holds_the_fixed_effect_of_treatment_at_zero(linear, mixed_fit, sketch):
    tight = sketch(cp.MixedEffects(priors=cp.Priors(effect=1e-3)), linear.panel)
    assert abs(tight.coefficients().loc["treatment:x1", "mean"]) < 0.05
    assert mixed_fit.coefficients().loc["treatment:x1", "mean"] == pytest.approx(0.5, abs=0.1)


def test_only_a_mixed_model_has_coefficients(cdvae_fit):
    with pytest.raises(cp.SettingError, match="MixedEffects"):
        cdvae_fit.coefficients()
