"""What each plot draws, against the numbers that the fit gives."""

import io
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import cdvae_pyro as cp
from cdvae_pyro import plots
from cdvae_pyro.plots import sample

#: Mathtext would fail on the first, and a legend would drop the second.
OUTCOME, GROUP, UNIT = r"$\nope{ y$", "_group", "$^_$"
COLUMNS = {"unit": "id", "time": "month", "treatment": "on", "outcome": OUTCOME}


def fresh(count=None):
    return Figure().subplots(1, count or 1)


def svg(axes):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        np.ravel(axes)[0].figure.savefig(page := io.StringIO(), format="svg")
    return page.getvalue()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def marked(ax, marker):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


@pytest.fixture(scope="module")
def panel():
    """Treatment that stays on, so that many rows are unsupported; shuffled, with awkward names."""
    source = cp.simulate.absorbing(150, 10).frame
    adopter = source.query("time == 4 and treatment == 1")["unit"].iloc[-1]
    frame = pd.DataFrame(
        {
            "id": source["unit"].astype(str).where(source["unit"] != adopter, UNIT),
            "month": pd.date_range("2020-01-01", periods=10, freq="MS")[source["time"]],
            "on": source["treatment"],
            OUTCOME: source["outcome"],
            "x1": source["x1"],
            GROUP: np.array(["_a", "$b$", None])[source["unit"] % 3],
            "site": (source["unit"] % 40).astype(str) + " street",
            "empty": np.nan,
        }
    )
    return cp.Panel(frame.sample(frac=1, random_state=0), **COLUMNS, covariates=["x1", GROUP])


@pytest.fixture(scope="module")
def fit(panel):
    return cp.CDVAE().fit(panel)


@pytest.fixture(scope="module")
def effects(fit, panel):
    return fit.ite(panel).summary().join(panel.frame)


@pytest.mark.parametrize("given", ["all", "past"])
def test_unit_effect_draws_the_summary_and_crosses_out_unsupported_rows(fit, panel, given):
    ax = plots.unit_effect(fit, panel, UNIT, given=given, prob=0.5, ax=fresh())
    table = fit.ite(panel, given).summary(0.5).query("unit == @UNIT").sort_values("time")
    np.testing.assert_allclose(marked(ax, "o")[:, 1], table["mean"], atol=1e-3)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx(
        (table["lower"].min(), table["upper"].max()), abs=1e-3
    )
    np.testing.assert_allclose(marked(ax, "x")[:, 1], table["mean"][~table["supported"]], atol=1e-3)
    assert legend(ax) == ["mean and 50% interval", "unsupported"]
    assert (ax.get_xlabel(), ax.get_xticklabels()[0].get_text()) == ("month", "2020-01-01")
    assert OUTCOME in svg(ax)


def test_potential_outcomes_shows_both_arms_and_every_observation(fit, panel, effects):
    ax = plots.potential_outcomes(fit, panel, UNIT, ax=fresh())
    rows = effects[effects["unit"] == UNIT].sort_values("time")
    untreated, treated = (line.get_ydata() for line in ax.lines if line.get_marker() != "x")
    np.testing.assert_allclose(treated - untreated, rows["mean"], atol=0.1)
    seen = np.concatenate([points.get_offsets()[:, 1] for points in ax.collections[2:]])
    np.testing.assert_allclose(seen, rows[OUTCOME])
    assert legend(ax)[:2] == ["if on = 0", "if on = 1"]
    assert UNIT in svg(ax)


def test_ranked_effects_averages_supported_rows_only(fit, panel, effects):
    ax = plots.ranked_effects(fit, panel, ax=fresh())
    means = effects[effects["supported"]].groupby("unit")["mean"].mean()
    np.testing.assert_allclose(marked(ax, "o")[:, 1], means.sort_values(), atol=1e-3)


def test_ranked_effects_names_few_units_and_marks_those_without_support(fit, panel):
    nowhere = replace(fit.support, occurs=fit.support.occurs & False)
    few = panel.select([UNIT, "0", "1"])
    ax = plots.ranked_effects(replace(fit, support=nowhere), few, ax=fresh())
    assert {tick.get_text() for tick in ax.get_xticklabels()} == {UNIT, "0", "1"}
    assert len(marked(ax, "x")) == 3
    assert legend(ax) == ["unsupported in every period"]
    assert UNIT in svg(ax)


def test_effect_by_a_number_follows_its_quantiles(fit, panel, effects):
    ax = plots.effect_by_covariate(fit, panel, "x1", ax=fresh())
    rows = effects.assign(group=pd.qcut(effects["x1"], 12)).query("supported")
    expected = rows.groupby("group", observed=True)[["x1", "mean"]].mean()
    np.testing.assert_allclose(marked(ax, "o")[-len(expected) :], expected, atol=0.02)
    assert len(marked(ax, "x")) == (~effects["supported"]).sum()


def test_effect_by_a_category_names_its_levels(fit, panel, effects):
    ax = plots.effect_by_covariate(fit, panel, GROUP, ax=fresh())
    names = [tick.get_text() for tick in ax.get_xticklabels()]
    expected = effects[effects["supported"]].groupby(GROUP)["mean"].mean()
    np.testing.assert_allclose(marked(ax, "o")[-2:, 1], expected[names], atol=1e-3)
    assert "$b$" in svg(ax)
    many = plots.effect_by_covariate(fit, panel, "site", ax=fresh())
    assert many.get_xticklabels()[-1].get_text() == "29 others"


def test_latent_space_shows_the_leading_directions(fit, panel):
    ax = plots.latent_space(fit, panel, colour="x1", ax=fresh())
    means = fit.latents(panel).values.mean(-1)
    leading = np.linalg.svd(means - means.mean(0), compute_uv=False)[:2] / np.sqrt(len(means))
    np.testing.assert_allclose(ax.collections[0].get_offsets().std(0), leading, rtol=0.05)
    shades = panel.frame.groupby("id")["x1"].mean()[panel.units]
    np.testing.assert_allclose(ax.collections[0].get_array(), shades, atol=1e-5)


def test_latent_space_keeps_awkward_categories_in_its_legend(fit, panel):
    ax = plots.latent_space(fit, panel, colour=GROUP, ax=fresh())
    assert sorted(legend(ax)) == ["$b$", "_a", "blank"]
    assert "$b$" in svg(ax)


def test_a_drifting_latent_of_one_dimension_is_drawn_by_row_against_the_effect(sketch):
    panel = cp.simulate.drifting(30, 6).panel
    fit = sketch(cp.CDVAE(latent="drifting", latent_dim=1, members=1), panel)
    ax = plots.latent_space(fit, panel, colour="time", ax=fresh())
    effects = fit.ite(panel, draws=200).summary()["mean"]
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], effects, atol=1e-4)
    assert [len(path.get_xdata()) for path in ax.lines] == [6] * 5


def test_a_binary_fit_without_a_latent(sketch):
    panel = cp.simulate.binary(40, 6).panel
    fit = sketch(cp.CDVAE(likelihood="bernoulli", latent_dim=0, members=1), panel)
    assert "no latent" in svg(plots.latent_space(fit, panel, ax=fresh()))
    assert "no latent" in svg(fit.diagnose(panel).plot(fresh(4)))
    share = panel.outcome.mean()
    dots = marked(plots.predictive_check(fit, panel, ax=fresh()), "o")
    np.testing.assert_allclose(dots, [[0, 1 - share], [1, share]])


def test_predictive_check_tells_the_fitted_data_from_other_data(fit, panel):
    def inside(data):
        ax = plots.predictive_check(fit, data, ax=fresh())
        band, observed = ax.patches[0].get_data(), marked(ax, "o")[:, 1]
        assert observed.sum() == pytest.approx(1)
        return np.mean((band.baseline <= observed) & (observed <= band.values))

    assert inside(panel) > 0.7
    assert inside(panel.frame.assign(**{OUTCOME: panel.frame[OUTCOME].round()})) < 0.4


def test_training_draws_the_history_and_tells_two_fits_apart(fit):
    axes = plots.training(fit, axes=plots.training(fit, axes=fresh(3)))
    for ax, name in zip(axes, ["reconstruction", "kl", "beta"], strict=True):
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.history[name])
        assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()


def test_plan_draws_one_unit(fit, panel):
    draws = fit.plan_effect(panel.select([UNIT, "0"]), [1, 1, 1], [0, 0, 0], draws=20).cumulative()
    ax = plots.plan(draws, UNIT, ax=fresh())
    table = draws.summary().query("unit == @UNIT")
    np.testing.assert_allclose(marked(ax, "o"), table[["step", "mean"]])
    assert len(marked(ax, "x")) == 3, "stopping a treatment that always stays on is unsupported"
    assert OUTCOME in " ".join(ax.get_ylabel().split())
    assert UNIT in svg(ax)


def test_diagnosis_draws_its_four_tables(fit, panel):
    found = fit.diagnose(panel)
    overlap, balance, calibration, activity = plots.diagnosis(found, axes=Figure().subplots(2, 2))
    rows = found.rows
    counts = [(rows["treatment"] == 0).sum(), rows["treatment"].sum(), (~rows["supported"]).sum()]
    assert [patch.get_data().values.sum() for patch in overlap.patches] == counts
    assert balance.lines[1].get_xdata().max() == pytest.approx(found["balance"].numbers["after"])
    assert calibration.patches[1].get_data().values[0] == pytest.approx(
        10 * (rows["pit"] < 0.1).mean()
    )
    np.testing.assert_allclose([bar.get_height() for bar in activity.patches], found.activity)
    assert GROUP in svg(balance)


@pytest.mark.parametrize("plot", [plots.ranked_effects, plots.latent_space, plots.predictive_check])
def test_a_large_panel_is_sampled_and_says_so(fit, panel, plot, monkeypatch):
    assert "sample" not in plot(fit, panel, ax=fresh()).get_title("left")
    monkeypatch.setattr(sample, "MOST_ROWS", 200)
    title = plot(fit, panel, ax=fresh()).get_title("left")
    assert "sample of 20 of 150 units" in " ".join(title.split())


def test_mistakes_are_named(fit, panel):
    for error, message, call in [
        (cp.PanelError, "no unit", lambda: plots.unit_effect(fit, panel, "nobody")),
        (cp.SettingError, "prob", lambda: plots.ranked_effects(fit, panel, prob=90)),
        (cp.SettingError, "no column", lambda: plots.effect_by_covariate(fit, panel, "x9")),
        (cp.PanelError, "blank", lambda: plots.effect_by_covariate(fit, panel, "empty")),
        (cp.SettingError, "3 axes", lambda: plots.training(fit, axes=fresh(2))),
        (cp.SettingError, "plan_effect", lambda: plots.plan(fit.ite(panel, draws=5), UNIT)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_pyplot_is_used_only_without_axes_and_no_setting_changes():
    script = """
import sys, types
import matplotlib, pandas
from matplotlib.figure import Figure
matplotlib.use("svg")
settings = dict(matplotlib.rcParams)
from cdvae_pyro import plots
fit = types.SimpleNamespace(history=pandas.DataFrame({"reconstruction": [1], "kl": 1, "beta": 1}))
plots.training(fit, axes=Figure().subplots(3))
assert "matplotlib.pyplot" not in sys.modules
axes = plots.training(fit)
assert axes[0].figure is sys.modules["matplotlib.pyplot"].gcf()
assert dict(matplotlib.rcParams) == settings
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
