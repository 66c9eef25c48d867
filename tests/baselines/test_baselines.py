"""What all three baselines promise, on a panel as untidy as real ones."""

import random

import numpy as np
import pandas as pd
import pytest
import torch

from cdvae_pyro import metrics, simulate
from cdvae_pyro.baselines import CRN, RMSM, CausalForest, Search, Setting
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.panel import Panel

QUICK = Search.only(Setting(hidden=16, epochs=6))
ESTIMATORS = {"rmsm": RMSM(0, QUICK), "crn": CRN(0, QUICK), "forest": CausalForest(trees=40)}
SIM = simulate.homogeneous(300, 8)
ROLES = {role: role for role in ("unit", "time", "treatment", "outcome")}


def panel_of(frame, covariates=("x1", "site")):
    return Panel(frame, **ROLES, covariates=covariates)


def untidy(sim):
    """Shuffled and ragged, with blanks, a category, and an outcome in other units."""
    rng = np.random.default_rng(0)
    frame = sim.frame.assign(effect=100 * sim.effect, outcome=100 * sim.frame.outcome + 1000)
    frame["site"] = np.array(["north", "south", "west"])[frame.unit % 3]
    for column in ("x1", "site", "treatment", "outcome"):
        frame[column] = frame[column].mask(rng.random(len(frame)) < 0.03)
    return frame.sample(frac=0.9, random_state=0)


def random_states():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return (
        torch.get_rng_state().tolist(),
        numpy_state[1].tolist(),
        numpy_state[2],
        random.getstate(),
    )


TRAIN, NEW = untidy(SIM), untidy(SIM.new_units(100))


@pytest.fixture(scope="module", params=ESTIMATORS)
def estimator(request):
    return ESTIMATORS[request.param]


@pytest.fixture(scope="module")
def fit(estimator):
    return estimator.fit(panel_of(TRAIN), seed=0)


def test_effects_of_new_units_are_recovered_in_the_inputs_order(fit):
    effects = fit.ite(panel_of(NEW))
    pd.testing.assert_frame_equal(effects[["unit", "time"]], NEW[["unit", "time"]])
    assert metrics.rmse(effects["mean"], NEW.effect) < 0.5 * NEW.effect.std()


def test_predictions_follow_the_outcome_and_differ_by_the_effect(fit):
    panel, known = panel_of(NEW), NEW.dropna()
    predicted = fit.predict(panel)["mean"]
    pd.testing.assert_series_equal(predicted.isna(), NEW.treatment.isna(), check_names=False)
    assert metrics.rmse(predicted[known.index], known.outcome) < 0.4 * known.outcome.std()
    difference = fit.predict(panel, 1)["mean"] - fit.predict(panel, 0)["mean"]
    np.testing.assert_allclose(difference, fit.ite(panel)["mean"], atol=1e-3)


def test_an_effect_depends_only_on_its_own_units_past(fit):
    changed = NEW[NEW.unit % 2 == 0].copy()
    changed.loc[changed.time >= 4, "outcome"] += 300
    changed.loc[changed.time >= 4, "treatment"] = 1 - changed.treatment
    changed.loc[changed.time > 4, "x1"] = 5.0
    moved = (fit.ite(panel_of(changed))["mean"] - fit.ite(panel_of(NEW))["mean"])[changed.index]
    np.testing.assert_allclose(moved[changed.time <= 4], 0, atol=1e-3)
    assert moved[changed.time > 4].abs().mean() > 10


def test_the_seed_alone_decides_a_fit_and_global_generators_are_untouched(estimator, fit):
    torch.rand(1)
    before = random_states()
    again, other = (estimator.fit(panel_of(TRAIN), seed).ite(panel_of(NEW)) for seed in (0, 1))
    assert random_states() == before
    pd.testing.assert_frame_equal(again, fit.ite(panel_of(NEW)))
    assert not np.allclose(other["mean"], again["mean"])


def test_unusable_panels_are_refused(estimator, fit):
    with pytest.raises(PanelError, match="site"):
        fit.ite(panel_of(NEW, ["x1"]))
    with pytest.raises(PanelError, match="under both values"):
        estimator.fit(panel_of(TRAIN.assign(outcome=TRAIN.outcome.where(TRAIN.treatment == 1))))
    with pytest.raises(PanelError, match="few units"):
        estimator.fit(panel_of(SIM.frame[SIM.frame.unit == 0], []))


def test_roles_may_be_levels_of_the_index(fit):
    indexed = NEW.set_index(["unit", "time"])
    effects = fit.ite(panel_of(indexed))
    pd.testing.assert_index_equal(effects.index, indexed.index)
    np.testing.assert_array_equal(effects, fit.ite(panel_of(NEW)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: CRN(horizon=-1),
        lambda: Setting(dropout=1),
        lambda: Search(encoder=()),
        lambda: CausalForest(trees=10),
    ],
)
def test_impossible_settings_are_refused(build):
    with pytest.raises(SettingError):
        build()
