"""Units that share their treatment and their shocks."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose

import cdvae_pyro as cp
from benchmarks.cohorts import districts
from cdvae_pyro.inference.sharing import correlation, decorrelated


@pytest.fixture(scope="module")
def frame():
    return districts(2, 20)


@pytest.fixture(scope="module")
def fit(frame, as_panel):
    return cp.CDVAE(members=3).fit(as_panel(frame, cluster="district"))


def test_errors_are_taken_between_clusters(fit, frame):
    theirs = smf.ols("outcome ~ treatment + x1", frame).fit(
        "pinv", "cluster", {"groups": frame.district}
    )
    for table in (fit.average_effect(frame), fit.average_effect(frame, plan=[1], versus=[0])):
        estimate, se, lower, upper = table.iloc[0, :4]
        assert lower < 0.3 < upper and upper - estimate > 1.7 * se > 1.4 * theirs.bse["treatment"]
    assert fit.average_effect(frame).se.iloc[0] < 1.3 * theirs.bse["treatment"]


def test_shared_shocks_are_no_personal_responses(fit, frame):
    effects = fit.ite(frame, draws=100)
    luck = frame.groupby(["district", "treatment"]).outcome.mean().unstack().diff(axis=1)[1]
    assert effects.summary().groupby("unit")["mean"].mean().std() < luck.std() / 5
    assert effects.supported.all()
    assert effects.draws.mean("obs").std() > 0.9 * fit.average_effect(frame).se.iloc[0]
    found = fit.diagnose(frame)
    assert found["heterogeneity"].level == "note" and found.serious == ()
    assert found.rows.propensity.std() < 0.12


def test_a_cluster_has_one_fold_in_any_table(frame, as_panel, tmp_path):
    panel = as_panel(frame, cluster="district")
    folds = panel.folds(5).reshape(20, 20)
    assert (folds == folds[:, :1]).all() and len(np.unique(folds)) == 5
    assert panel.select([45, 399]).folds(5).tolist() == folds[[2, 19], 0].tolist()
    frame.astype({"district": float}).to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    roles = {role: role for role in ("unit", "time", "treatment", "outcome")}
    read = cp.read_panel(tmp_path / "a.csv", **roles, cluster="district")
    assert (read.folds(5) == folds.ravel()).all() and "district (20 in all)" in repr(read)


def test_what_clusters_cannot_be_is_refused(fit, frame, as_panel):
    moved = frame.assign(district=frame.district.mask(frame.index == 9, 7))
    with pytest.raises(cp.PanelError, match=r"'7' in row 9 \(unit 1, time 3\).* in '0' in row 6"):
        as_panel(moved, cluster="district")
    with pytest.raises(cp.PanelError, match="needs a cluster id"):
        as_panel(frame.assign(district=frame.district.mask(frame.index == 9)), cluster="district")
    with pytest.raises(cp.PanelError, match="cluster='district'"):
        fit.ite(as_panel(frame))
    with pytest.raises(cp.PanelError, match=r"too few clusters .* \(1\)"):
        cp.CDVAE().fit(as_panel(frame.assign(district=1), cluster="district"))


def test_decorrelating_is_generalised_least_squares():
    generator, cell = torch.Generator().manual_seed(0), torch.arange(600) % 150 // 2 * 3
    shocks, noise, x = torch.randn(3, 600, generator=generator).double()
    errors = shocks[cell] + noise
    rho = correlation(cell, errors)
    covariance = (1 - rho) * torch.eye(600) + rho * (cell == cell[:, None]).double()
    own, columns = decorrelated(cell, errors, x[:, None])
    assert rho == pytest.approx(0.5, abs=0.1)
    assert_allclose(own @ columns / (1 - rho), errors @ covariance.inverse() @ x, rtol=1e-4)
