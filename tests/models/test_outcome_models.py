"""The models and guides as plain Pyro callables, and with a user's own parts."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn
from torch.testing import assert_close

import cdvae_pyro as cp
from cdvae_pyro.estimators import cdvae
from cdvae_pyro.inference.stopping import Pace
from cdvae_pyro.seeding import seeded

ESTIMATORS = {
    "default": cp.CDVAE(members=3),
    "literal": cp.CDVAE(members=3, heads="mlp", guide="recurrent", outcome_lags=None),
    "mixture": cp.CDVAE(members=3, prior="mixture"),
    "drifting": cp.CDVAE(members=3, latent="drifting"),
    "mixed": cp.MixedEffects(members=3),
}


@pytest.fixture(scope="module")
def panel(family_frame, roughen, as_panel):
    return as_panel(roughen(family_frame("normal")))


@pytest.fixture(scope="module", params=ESTIMATORS)
def fit(request, sketch, panel):
    return sketch(ESTIMATORS[request.param], panel)


def test_the_model_is_the_plain_generative_model(fit, panel):
    batch = fit.batch(panel)
    with seeded(0):
        trace = poutine.trace(fit.model).get_trace(batch)
    trace.compute_log_prob()
    u, y = trace.nodes["u"], trace.nodes["y"]
    assert {plate.name for plate in u["cond_indep_stack"]} == {"member", "unit"}
    assert {plate.name for plate in y["cond_indep_stack"]} == {"member", "unit", "time"}
    assert u["scale"] == y["scale"] == 1
    assert torch.equal(y["log_prob"] != 0, batch.observed.expand(3, -1, -1))


def test_sharing_the_network_changes_neither_loss_nor_gradient(fit, panel):
    batch, parameters = fit.batch(panel), list(fit.model.parameters())

    def evaluate():
        with seeded(0):
            loss = Trace_ELBO().differentiable_loss(fit.model, fit.guide, batch)
        return loss, torch.autograd.grad(loss, parameters, materialize_grads=True)

    with fit.model.sharing(batch):
        shared = evaluate()
    assert_close(shared, evaluate(), rtol=1e-3, atol=1e-2)


@torch.no_grad()
def test_a_member_alone_computes_what_it_does_in_the_ensemble(fit, panel):
    batch = fit.batch(panel)
    for index, view in enumerate(fit.ensemble.views()):
        for compute in (
            lambda part: part.model.decode(batch).observed.offset,
            lambda part: part.guide.posterior(batch).mean,
            lambda part: part.model.propensity(batch).predictor,
        ):
            assert_close(compute(view)[0], compute(fit.ensemble)[index], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_new_outcomes_once_unconditioned(fit, panel, parallel):
    batch = fit.batch(panel)
    model = poutine.uncondition(fit.model)
    with seeded(0):
        predictive = Predictive(model, guide=fit.guide, num_samples=20, parallel=parallel)
        outcomes = predictive(batch)["y"]
    assert outcomes.shape == (20, 3, *batch.shape) and (outcomes.std(0) > 0).all()
    pair = torch.stack([outcomes.mean((0, 1)), batch.outcome])[:, batch.observed]
    assert pair.corrcoef()[0, 1] > 0.3


def test_pyros_own_svi_improves_the_bound(sketch, panel):
    fit = sketch(cp.CDVAE(members=1), panel)

    def model(batch):
        return pyro.module("cdvae", fit.model)(batch)

    with pyro.get_param_store().scope(), seeded(0):
        svi = SVI(model, fit.guide, pyro.optim.Adam({"lr": 0.005}), Trace_ELBO())
        losses = [svi.step(fit.batch(panel)) for _ in range(20)]
    assert losses[-1] < losses[0] - 5


class HeavyTailed(cp.Prior):
    def distribution(self):
        return dist.StudentT(5.0, self.origin, 1.0).to_event(1)


class LearnedCentre(cp.Prior):
    def build(self, latent_dim):
        super().build(latent_dim)
        self.centre = nn.Parameter(torch.ones(latent_dim))

    def distribution(self):
        return dist.Normal(self.centre, 0.5).to_event(1)


class Bilinear(cp.Heads):
    def build(self, width, latent_dim):
        self.from_history = nn.Linear(width, 2)
        self.from_latent = nn.Linear(latent_dim, 2, bias=False)

    def forward(self, representation, latent):
        return (1 + self.from_history(representation)) * self.from_latent(latent)


@pytest.mark.parametrize(
    "part",
    [{"prior": HeavyTailed()}, {"prior": LearnedCentre()}, {"heads": Bilinear()}, {"heads": "mlp"}],
    ids=["heavy-tailed prior", "learned prior", "own heads", "mlp heads"],
)
def test_other_parts_recover_the_effects_of_units(part, linear, monkeypatch):
    for name in ("PACE", "SLOW_PACE"):
        monkeypatch.setattr(cdvae, name, Pace(60, 1000, 0.02))
    monkeypatch.setattr("cdvae_pyro.inference.training.MOST_PHASES", 3)
    fit = cp.CDVAE(members=2, latent_dim=3, **part).fit(linear.panel)
    found = fit.ite(linear.panel, draws=100).summary()
    assert cp.metrics.rmse(found["mean"], linear.effect) < 0.7 * np.hypot(0.3, 0.5)


def test_a_users_prior_is_the_one_in_the_model(sketch, panel):
    fit = sketch(cp.CDVAE(members=2, prior=HeavyTailed()), panel)
    with seeded(0):
        site = poutine.trace(fit.model).get_trace(fit.batch(panel)).nodes["u"]
    expected = dist.StudentT(5.0, 0.0, 1.0).log_prob(site["value"]).sum(-1)
    assert_close(site["fn"].log_prob(site["value"]), expected)
