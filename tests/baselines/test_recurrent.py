"""What is particular to RMSM and CRN: weights, balancing, the search and the decoders."""

import numpy as np
import pytest
import torch

from cdvae_pyro import metrics, simulate
from cdvae_pyro.baselines import CRN, RMSM, Search, Setting
from cdvae_pyro.baselines.recurrent import stabilised_weights
from cdvae_pyro.baselines.sequences import Spans, reverse_gradient
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.simulate.linear import Homogeneous

SMALL = Setting(hidden=16, epochs=8)
SIM = simulate.homogeneous(500, 10)
ROLES = {role: role for role in ("unit", "time", "treatment", "outcome")}


class Randomised(Homogeneous):
    def log_odds(self, past, x, u):
        return np.zeros(())


# A decoder never sees future covariates, and only RMSM's weights allow for their confounding.
@pytest.mark.parametrize(
    ("estimator", "sim"), [(RMSM, SIM), (CRN, simulate.Simulation(Randomised(), 500, 10, seed=0))]
)
def test_decoders_recover_the_effect_of_a_plan(estimator, sim):
    fit = estimator(3, Search.only(SMALL)).fit(sim.panel)
    new = sim.new_units(100)
    effects = fit.plan_effect(new.panel, [1, 1, 1], [0, 0, 0])
    truth = new.plan_effect([1, 1, 1], [0, 0, 0]).ravel()
    assert effects.unit.tolist() == np.repeat(new.panel.units, 3).tolist()
    assert effects.step.tolist() == [1, 2, 3] * 100
    assert metrics.rmse(effects["mean"], truth) < 0.7 * truth.std()
    late = fit.plan_effect(new.panel, [1, 0, 1], [1, 0, 0])
    assert ((late["mean"] == 0) == (late.step < 3)).all()
    with pytest.raises(SettingError, match="horizon=4"):
        fit.plan_effect(new.panel, [1] * 4, [0] * 4)


@pytest.mark.parametrize("estimator", [RMSM, CRN])
def test_decoders_train_through_blanks_but_need_a_second_row(estimator):
    unfitted = estimator(3, Search.only(Setting(hidden=4, epochs=1)))
    frame = SIM.frame.sample(frac=0.3, random_state=0)
    frame = frame.assign(
        treatment=frame.treatment.mask(frame.index % 7 == 0),
        outcome=frame.outcome.mask(frame.index % 9 == 0),
    )
    panel = Panel(frame, **ROLES)
    assert np.isfinite(unfitted.fit(panel).plan_effect(panel, [1, 1], [0, 0])["mean"]).all()
    with pytest.raises(PanelError, match="horizon=0"):
        unfitted.fit(Panel(frame[frame.time == 0], **ROLES))


def test_the_search_keeps_the_lowest_held_out_loss_and_can_be_reused():
    stuck = Setting(hidden=4, learning_rate=1e-7, epochs=1)
    fit = CRN(0, Search(encoder=(stuck, SMALL, stuck))).fit(SIM.panel)
    assert fit.trials.chosen.tolist() == [False, True, False]
    alone = CRN(0, Search.only(SMALL)).fit(SIM.panel)
    np.testing.assert_array_equal(fit.ite(SIM.panel), alone.ite(SIM.panel))


def test_rmsm_weights_remove_the_association_of_covariate_and_treatment(monkeypatch):
    weights = []

    def record(*arguments):
        weights.append(stabilised_weights(*arguments))
        return weights[-1]

    monkeypatch.setattr("cdvae_pyro.baselines.recurrent.stabilised_weights", record)
    RMSM(0, Search.only(SMALL)).fit(SIM.panel)
    first = SIM.frame[SIM.frame.time < 3]
    plain = np.cov(first.x1, first.treatment)[0, 1]
    weighted = np.cov(first.x1, first.treatment, aweights=weights[0][first.index, 0])[0, 1]
    assert abs(weighted) < 0.4 * plain


def test_stabilised_weights_are_normalised_running_products():
    ratios = torch.tensor([2.0, 3.0, 0.5, 4.0])
    rows = torch.tensor([[0, 1], [2, 3]] * 100)
    weights = stabilised_weights(ratios.log(), rows, torch.ones(200, 2, dtype=torch.bool))
    np.testing.assert_allclose(weights[:2], [[2 / 1.25, 6 / 4], [0.5 / 1.25, 2 / 4]], rtol=1e-5)


def test_gradient_reversal_keeps_values_and_flips_gradients():
    values = torch.tensor([1.0, 2.0], requires_grad=True)
    total = reverse_gradient(values, 0.5).square().sum()
    total.backward()
    assert total == 5
    assert values.grad.tolist() == [-1, -2]


def test_windows_stay_within_their_unit():
    records = Spans(torch.tensor([0, 4, 5]), torch.tensor([4, 1, 2]), torch.tensor([0, 0, 1]) > 0)
    windows = records.windows(2)
    assert windows.first.tolist() == [1, 2, 3, 6]
    assert windows.length.tolist() == [2, 2, 1, 1]
    assert windows.held_out.tolist() == [False, False, False, True]
