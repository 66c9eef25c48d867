"""Known probabilities, rows in which treatment was not available, and ratios."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.cli import main

DESIGN = {"probability": "p", "available": "free"}


@pytest.fixture(scope="module")
def frame(long_frame):
    """The effect is 1 + x / 2. The chance follows a hidden state, and those with low x are free."""
    rng = np.random.default_rng(0)
    x, hidden = rng.normal(size=(2, 200, 12))
    free, p = rng.random(x.shape) < expit(0.5 - 2 * x), np.where(hidden > 0, 0.8, 0.2)
    w = 1 * (free & (rng.random(x.shape) < p))
    outcome = rng.normal(x + hidden + w * (1 + x / 2), 0.5)
    return long_frame(treatment=w, outcome=outcome, x1=x, p=p, free=free)


@pytest.fixture(scope="module", params=[cp.MixedEffects, cp.CDVAE])
def fit(request, frame, as_panel, sketch):
    return sketch(request.param(members=2), as_panel(frame, **DESIGN))


def test_the_average_is_right_for_available_rows_however_poor_the_outcome_model(fit, frame):
    table = fit.average_effect(frame)
    truth = 1 + frame.x1[frame.free].mean() / 2
    assert abs(table.estimate.iloc[0] - truth) < 2.5 * table.se.iloc[0] < 0.25
    assert table.rows.iloc[0] == frame.free.sum() and table.attrs["unsupported"] == 0
    assert table.attrs["confounding"] == fit.estimator.confounding == "none"


def test_the_propensity_is_the_known_one(fit, frame):
    chances = fit.model.propensity(fit.batch(frame)).log_chances[1].exp()
    assert_allclose(chances.flatten(1), [frame.p * frame.free] * 2, atol=1e-5)
    found = fit.diagnose(frame)
    assert found["overlap"].level == found["balance"].level == "ok"
    assert "known probabilities" in found["confounding"].text


@pytest.mark.parametrize("given", ["all", "past"])
def test_unavailable_rows_have_no_effect(fit, frame, given):
    few = frame[frame.unit < 20]
    effects = fit.ite(few, given, draws=6)
    assert ((effects.draws == 0).all("draw") == ~few.free.to_numpy()).all()
    assert (effects.supported == few.free).all() and fit.predict(few, draws=1).supported.all()


def test_a_plan_treats_only_where_that_is_available(fit, frame):
    few, asked = frame[frame.unit < 20], {"plan": [1, 1], "versus": [0, 0], "draws": 20}
    found = fit.plan_effect(few, **asked, known={"free": [0, 1]}).summary()
    assert (found["mean"] == 0).tolist() == [True, False] * 20 and found.supported.all()
    simulated = fit.plan_effect(few, **asked).summary().query("step == 1")["mean"].mean()
    assert 0.3 < simulated / found["mean"][found.step == 2].mean() < 0.8


def test_a_simulated_design_follows_its_own_rows_covariates(fit, frame):
    seen = []

    def rule(rows):
        seen.append(rows)
        return 1

    fit.forecast(frame[frame.unit < 50], rule, horizon=1, draws=40)
    rows = pd.concat(seen)
    assert rows.x1.corr(rows.free) == pytest.approx(frame.x1.corr(frame.free), abs=0.08)
    with pytest.raises(cp.SettingError, match="is the probability"):
        fit.forecast(frame, [1], known={"p": [70]})


def test_probabilities_that_treatment_did_not_follow_are_a_serious_finding(fit, frame):
    assert fit.diagnose(frame.assign(p=0.8))["confounding"].level == "serious"


def test_a_chance_of_a_half_beside_none_is_supported(frame, as_panel, sketch):
    half = frame.assign(p=frame.free / 2)
    fit = sketch(cp.MixedEffects(members=2), as_panel(half, probability="p"))
    assert (fit.ite(half, draws=1).supported == half.free).all()


def test_what_unavailable_rows_hold_does_not_matter(fit, frame, tmp_path):
    fit.save(tmp_path / "fit")
    typed = frame.assign(
        treatment=frame.treatment.where(frame.free),
        p=frame.p.where(frame.free, 0),
        free=frame.free.map({True: "Yes", False: "no"}),
    )
    found = cp.load(tmp_path / "fit").average_effect(typed)
    pd.testing.assert_frame_equal(found, fit.average_effect(frame))


def test_an_arm_with_no_chance_is_unsupported(fit, frame):
    few = frame[frame.unit < 20]
    never = few.assign(p=few.p.mask((few.time == 3) & (few.treatment == 0), 0))
    assert (fit.ite(never, draws=1).supported == (never.free & (never.p > 0))).all()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("free", 0, "was treated"),
        ("free", 2, "Write 1 or yes"),
        ("free", np.nan, "Write 1 or yes"),
        ("p", 0, "had no chance"),
        ("p", 60, "from 0 to 1"),
        ("p", np.nan, "from 0 to 1"),
    ],
)
def test_a_row_that_breaks_the_design_is_named(frame, as_panel, column, value, message):
    row = frame.treatment.idxmax()
    broken = frame.assign(**{column: (1.0 * frame[column]).mask(frame.index == row, value)})
    with pytest.raises(cp.PanelError, match=rf"in row {row} \(unit .*{message}"):
        as_panel(broken, **DESIGN)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"probability": 50}, "above 0 and below 1"),
        ({"probability": "treatment"}, "both the treatment and the probability"),
        ({"probability": "free", "available": "free"}, "both the probability and"),
        ({"probability": 0.5, "treatment": cp.Dose("treatment")}, "two values or several arms"),
        ({"probability": 0.5, "treatment": cp.Arms("treatment")}, "each one's probability"),
        ({"probability": {"A": 0.5}, "treatment": cp.Arms("treatment")}, "but not '0', '1'"),
        ({"probability": {0: 0.6, 1: 0.6}, "treatment": cp.Arms("treatment")}, "more than 1"),
    ],
)
def test_a_design_that_cannot_be_is_refused(frame, as_panel, roles, message):
    with pytest.raises(cp.PanelError, match=message):
        as_panel(frame, **roles)


def test_a_fit_keeps_to_its_design(fit, frame, as_panel):
    with pytest.raises(cp.PanelError, match="The fit has probability='p'"):
        fit.ite(as_panel(frame, probability=0.5, available="free"))
    short = as_panel(frame, treatment=cp.Arms("treatment"), probability={0: 0.3, 1: 0.3})
    with pytest.raises(cp.PanelError, match=r"as little as 0\.6"):
        cp.CDVAE().fit(short)
    with pytest.raises(cp.SettingError, match="no room"):
        cp.CDVAE(confounding="lasting").fit(as_panel(frame, **DESIGN))


def test_arms_take_a_probability_each_and_keep_their_reference(frame, as_panel, sketch):
    drug = np.random.default_rng(1).choice(["A", "B"], len(frame))
    arms = frame.assign(arm=np.where(frame.treatment, drug, "usual"), half=frame.p / 2)
    roles = {"probability": {"a": "half", "B": "half"}, "available": "free"}
    panel = as_panel(arms, treatment=cp.Arms("arm", "usual"), **roles)
    fit = sketch(cp.MixedEffects(members=2), panel)
    table = fit.average_effect(arms)
    assert (abs(table.estimate - 1 - frame.x1[frame.free].mean() / 2) < 2.5 * table.se).all()
    new = arms[arms.unit == 0].assign(arm=np.where(frame.free[:12], "B", None))
    assert (fit.ite(new, draws=1, treatment="A").supported == new.free).all()


def test_a_dose_curve_leaves_unavailable_rows_out(frame, as_panel, sketch):
    mg = frame.treatment * np.random.default_rng(1).uniform(5, 15, len(frame))
    panel = as_panel(frame.assign(mg=mg), treatment=cp.Dose("mg"), available="free")
    fit = sketch(cp.MixedEffects(members=2), panel)
    assert fit.dose_response(panel, [10]).rows.item() == frame.free.sum()
    assert (fit.ite(panel, draws=1, treatment=10).draws[0, ~frame.free.to_numpy()] == 0).all()


@pytest.fixture(scope="module")
def counts(long_frame):
    """A rate that a dose multiplies by exp(dose / 2), and that confounds it."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 8))
    dose = (rng.logistic(x) > 0) * rng.uniform(0.5, 1.5, x.shape)
    return long_frame(treatment=dose, outcome=rng.poisson(np.exp(x / 2 + dose / 2)), x1=x)


def test_a_ratio_is_that_of_the_two_means(counts, as_panel, sketch):
    frame = counts.assign(treatment=counts.treatment > 0, p=expit(counts.x1))
    fit = sketch(cp.MixedEffects("normal", 2), as_panel(frame, probability="p"))
    ratio, se, lower, upper = fit.average_effect(frame, scale="ratio").iloc[0, :4]
    assert abs(ratio - 2 * (np.exp(0.75) - np.exp(0.25))) < 2.5 * se < 0.2
    assert lower * upper == pytest.approx(ratio**2)
    # Among the treated, one of the means is simply what they had.
    scales = ("ratio", "difference")
    ratio, gap = (fit.average_effect(frame, "treated", scale=s).iloc[0] for s in scales)
    had = frame.outcome[frame.treatment & fit.ite(frame, draws=1).supported].mean()
    assert ratio.estimate == pytest.approx(had / (had - gap.estimate), rel=1e-4)


def test_a_dose_has_ratios_too(counts, as_panel):
    fit = cp.MixedEffects(members=2).fit(as_panel(counts, treatment=cp.Dose("treatment")))
    found = fit.average_effect(counts, treatment=1, scale="ratio").iloc[0]
    assert abs(found.estimate - np.exp(0.5)) < 2.5 * found.se < 0.4


def test_a_ratio_that_has_no_meaning_is_refused(fit, frame):
    with pytest.raises(cp.SettingError, match="never negative"):
        fit.average_effect(frame, scale="ratio")
    with pytest.raises(cp.SettingError, match="target='all' or 'treated'"):
        fit.average_effect(frame, "overlap", scale="ratio")


def test_the_command_takes_the_design_and_reports_it(frame, few_steps, tmp_path):
    few = frame[frame.unit < 60].assign(outcome=lambda rows: 1 * (rows.outcome > 0))
    few.to_csv(tmp_path / "trial.csv", index=False, sep=";", decimal=",")
    options = [f"--{role}={role}" for role in ("unit", "time", "treatment", "outcome")]
    options += ["--probability=p", "--available=free", "--model=mixed", f"--out={tmp_path}"]
    with few_steps():
        assert main(["fit", str(tmp_path / "trial.csv"), *options]) == 0
    effects = pd.read_csv(tmp_path / "effects.csv")
    assert ((effects["mean"] != 0) == few.free).all()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"not available in {(~few.free).sum():,} rows" in page and "As ratios" in page
