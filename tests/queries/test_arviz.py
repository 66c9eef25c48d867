"""The export against closed forms, and through ArviZ itself."""

from dataclasses import asdict, replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats

import cdvae_pyro as cp
from cdvae_pyro.seeding import seeded

DRAWS = 100


def values(tree, group, name):
    return tree[group][name].to_numpy()[0]


def reread(frame, like):
    return cp.Panel(frame, **asdict(like.columns))


@pytest.fixture(scope="module")
def ragged():
    """Counts with text ids, shuffled rows, blanks, and a unit that has no complete row."""
    simulation = cp.simulate.counts(60, 10)
    frame = simulation.frame.sample(frac=0.9, random_state=0).astype({"outcome": float})
    frame.loc[frame.index[:20], "outcome"] = np.nan
    frame["treatment"] = frame["treatment"].where(frame["unit"] != 7)
    frame["unit"] = "id " + frame["unit"].astype(str)
    return reread(frame, simulation.panel)


@pytest.fixture(scope="module")
def counts(ragged):
    return cp.CDVAE(likelihood="poisson").fit(ragged)


@pytest.fixture(scope="module")
def tree(counts, ragged):
    return counts.to_arviz(ragged, DRAWS)


@pytest.fixture(scope="module")
def linear():
    """A lone mixed model far from unit scale, and rows that all have both their lags."""
    simulation = cp.simulate.mixed_linear(60, 12)
    frame = simulation.frame.assign(outcome=lambda f: 500 + 40 * f["outcome"])
    fit = cp.MixedEffects(members=1).fit(reread(frame, simulation.panel))
    lags = {f"lag{k}": frame.groupby("unit")["outcome"].shift(k) for k in (1, 2)}
    return fit, frame.assign(treatment=frame["treatment"].where(frame["time"] >= 2), **lags)


def designs(rows):
    """The columns of the fixed and of the random effects, by the names the export uses."""
    w, x = rows["treatment"], rows["x1"]
    random = pd.DataFrame({"intercept": 1.0, "treatment": w, "treatment:x1": w * x})
    lags = {"outcome lag 1": rows["lag1"], "outcome lag 2": rows["lag2"]}
    return random.assign(x1=x, **lags, **{"treatment:outcome lag 1": w * rows["lag1"]}), random


def test_only_complete_rows_are_exported_in_the_input_order(tree, ragged):
    complete = ragged.frame.dropna(subset=["treatment", "outcome"])
    observed = tree["observed_data"]["y"]
    np.testing.assert_array_equal(observed, complete["outcome"])
    np.testing.assert_array_equal(ragged.frame["unit"].iloc[observed["row"]], complete["unit"])
    np.testing.assert_array_equal(tree["constant_data"]["treatment"], complete["treatment"])
    for group in (
        "posterior",
        "prior",
        "posterior_predictive",
        "prior_predictive",
        "log_likelihood",
    ):
        names = complete["unit"] + ", " + complete["time"].astype(str)
        np.testing.assert_array_equal(tree[group]["obs"], names)
        if group not in ("prior", "posterior"):
            np.testing.assert_array_equal(tree[group]["unit"], complete["unit"])
            np.testing.assert_array_equal(tree[group]["time"], complete["time"])
        assert all(np.isfinite(variable).all() for variable in tree[group].data_vars.values())


def test_effects_are_the_draws_of_ite(tree, counts, ragged):
    effects = counts.ite(ragged, draws=DRAWS).draws.isel(obs=tree["observed_data"]["row"].values)
    np.testing.assert_allclose(values(tree, "posterior", "effect"), effects, rtol=1e-3, atol=1e-3)
    supported = effects.to_numpy()[:, effects["supported"].to_numpy()]
    np.testing.assert_allclose(values(tree, "posterior", "mean_effect"), supported.mean(1), 1e-3)


def test_row_log_likelihood_is_the_poisson_mass(tree):
    mass = stats.poisson(values(tree, "posterior", "expected_outcome"))
    expected = mass.logpmf(tree["observed_data"]["y"].to_numpy())
    np.testing.assert_allclose(values(tree, "log_likelihood", "y"), expected, atol=1e-3)


@pytest.mark.parametrize("group", ["prior", "posterior"])
def test_replicates_belong_to_the_same_draw_as_their_means(tree, group):
    mean = values(tree, group, "expected_outcome")
    surprise = (values(tree, f"{group}_predictive", "y") - mean) / np.sqrt(mean)
    assert surprise.mean() == pytest.approx(0, abs=0.03)
    assert surprise.std() == pytest.approx(1, abs=0.05)


def test_the_prior_is_wider_than_the_posterior(tree):
    prior, posterior = (
        values(tree, group, "mean_effect").std() for group in ("prior", "posterior")
    )
    assert prior > 2 * posterior


def test_members_are_not_passed_off_as_chains(tree):
    assert tree["posterior"].sizes["chain"] == 1
    assert "u" not in tree["posterior"]
    assert not hasattr(tree, "sample_stats")


def test_coefficients_and_random_effects_give_the_row_log_likelihood(linear):
    fit, frame = linear
    tree, rows = fit.to_arviz(frame, 20), frame.dropna()
    posterior, (fixed, random) = tree["posterior"], designs(rows)
    mean = values(tree, "posterior", "coefficient") @ fixed[posterior["term"].values].to_numpy().T
    own = posterior["random_effect"].sel(unit_id=rows["unit"].to_numpy()).to_numpy()[0]
    mean += (own * random[posterior["random_term"].values].to_numpy()).sum(-1)
    np.testing.assert_allclose(values(tree, "posterior", "expected_outcome"), mean, atol=0.01)
    noise = fit.coefficients().loc["sd(residual)", "mean"]
    expected = stats.norm(mean, noise).logpdf(rows["outcome"])
    np.testing.assert_allclose(values(tree, "log_likelihood", "y"), expected, atol=0.01)


def test_unit_log_likelihood_is_the_multivariate_normal_marginal(linear):
    frame = linear[1]
    fit = cp.MixedEffects(members=1, confounding="none").fit(linear[0].panel(frame))
    tree, table = fit.to_arviz(frame, 5, log_likelihood="unit"), fit.coefficients()["mean"]
    terms = tree["posterior"]["random_term"].values
    sd = np.array([table[f"sd({term})"] for term in terms])
    upper = np.array([[table.get(f"corr({a}, {b})", 0) for b in terms] for a in terms])
    covariance = np.outer(sd, sd) * (np.eye(len(terms)) + upper + upper.T)
    for unit, rows in frame.dropna().groupby("unit"):
        fixed, random = designs(rows)
        x, z = fixed[tree["posterior"]["term"].values].to_numpy(), random[terms].to_numpy()
        law = stats.multivariate_normal(
            cov=z @ covariance @ z.T + table["sd(residual)"] ** 2 * np.eye(len(rows))
        )
        residuals = rows["outcome"].to_numpy() - values(tree, "posterior", "coefficient") @ x.T
        found = tree["log_likelihood"]["y"].sel(unit_id=unit)[0]
        np.testing.assert_allclose(found, law.logpdf(residuals), atol=0.01)


def test_unit_log_likelihood_of_counts_matches_plain_monte_carlo(counts, ragged):
    some = ragged.select([f"id {i}" for i in range(12)])
    at_the_mode = replace(counts, roots=torch.zeros_like(counts.roots))
    found = at_the_mode.to_arviz(some, 1, log_likelihood="unit")["log_likelihood"]["y"][0, 0]
    model, batch = counts.ensemble.views()[0].model, counts.batch(some)
    with torch.no_grad(), seeded(0):
        u = model.prior.distribution().sample((20_000,)).reshape(-1, 1, 1, model.latent_dim)
        eta = model.decode(batch).observed.eta(u.expand(-1, some.n_units, -1, -1))
    rows = torch.distributions.Poisson(eta.exp()).log_prob(batch.outcome) * batch.observed
    expected = pd.Series(rows.sum(-1).logsumexp(0).numpy() - np.log(len(u)), some.units)
    assert "id 7" not in found["unit_id"]
    np.testing.assert_allclose(found, expected[found["unit_id"].values], atol=0.3)


def test_a_lone_drifting_member_exports_the_path_of_u(sketch):
    panel = cp.simulate.drifting(30, 6).panel
    fit = sketch(cp.CDVAE(latent="drifting", latent_dim=2, members=1), panel)
    tree = fit.to_arviz(panel, 10, log_likelihood="unit")
    np.testing.assert_allclose(
        values(tree, "posterior", "u"), fit.latents(panel, 10).draws, atol=1e-5
    )
    assert np.isfinite(values(tree, "log_likelihood", "y")).all()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
class TestInArviz:
    def test_summary(self, counts, ragged):
        tree = counts.to_arviz(ragged.select(["id 1", "id 2"]), DRAWS)
        table = az.summary(tree)
        assert len(table) == 2 * tree["posterior"].sizes["obs"] + 1
        mean = values(tree, "posterior", "mean_effect").mean()
        assert float(table.loc["mean_effect", "mean"]) == pytest.approx(mean, abs=0.06)

    @pytest.mark.parametrize("leave_out", ["row", "unit"])
    def test_loo_is_near_the_held_out_score(self, counts, ragged, leave_out):
        loo = az.loo(counts.to_arviz(ragged, log_likelihood=leave_out))
        assert loo.elpd == pytest.approx(counts.log_density(ragged).sum(), rel=0.1)

    def test_loo_pit_is_spread_over_the_unit_interval(self, tree):
        pit = np.asarray(az.loo_pit(tree)["y"])
        assert pit.shape == tree["observed_data"]["y"].shape
        assert 0.4 < pit.mean() < 0.7
        assert 0.2 < pit.std() < 0.35
        mean = values(tree, "posterior", "expected_outcome").mean(0)
        plug_in = stats.poisson(mean).cdf(tree["observed_data"]["y"])
        assert np.corrcoef(pit, plug_in)[0, 1] > 0.9

    def test_predictive_plots_draw(self, tree):
        plt.switch_backend("agg")
        before = set(plt.get_fignums())
        az.plot_ppc_rootogram(tree)
        az.plot_ppc_tstat(tree, group="prior_predictive")
        az.plot_loo_pit(tree)
        figures = [plt.figure(number) for number in set(plt.get_fignums()) - before]
        assert [figure.axes[0].has_data() for figure in figures] == [True] * 3
        for figure in figures:
            plt.close(figure)

    def test_netcdf_round_trip(self, tree, tmp_path):
        tree.to_netcdf(str(tmp_path / "fit.nc"))
        with xr.open_dataset(tmp_path / "fit.nc", group="posterior") as saved:
            xr.testing.assert_equal(saved["effect"], tree["posterior"]["effect"])


def test_the_seed_governs_every_group_and_leaves_torch_alone(counts, ragged):
    state = torch.get_rng_state()
    first, again, other = (counts.to_arviz(ragged, 5, seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    for group in ("prior_predictive", "posterior_predictive", "log_likelihood"):
        assert first[group]["y"].equals(again[group]["y"])
        assert not first[group]["y"].equals(other[group]["y"])


def test_what_cannot_be_exported_is_refused(counts, ragged):
    with pytest.raises(cp.SettingError, match="log_likelihood"):
        counts.to_arviz(ragged, log_likelihood="units")
    with pytest.raises(cp.PanelError, match="No row has both"):
        counts.to_arviz(ragged.select("id 7"))
    with pytest.raises(cp.LimitError, match="fewer draws"):
        counts.to_arviz(cp.simulate.counts(300, 10).panel, draws=20_000)
