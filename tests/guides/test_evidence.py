"""The evidence guide against dense Gaussian algebra, where the outcome is normal."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats

import cdvae_pyro as cp
from cdvae_pyro.seeding import seeded

DIM, DRAWS = 2, 6000
SETTINGS = {
    "normal": {},
    "mixture": {"prior": cp.GaussianMixture(3)},
    "drifting": {"latent": cp.Drifting((0.9, 0.6))},
}


class Dense:
    """One unit's u in every row, stacked, as a mixture of normals conditioned by brute force."""

    def __init__(self, model, batch, unit, clock):
        self.periods = periods = len(clock)
        arm = model.decode(batch).observed
        loadings = arm.loadings[0, unit, :periods].double().numpy()
        self.design = np.einsum("st,tk->stk", np.eye(periods), loadings).reshape(periods, -1)
        self.residual = (batch.outcome - arm.offset)[0, unit, :periods].numpy()
        self.noise = (2 * arm.predictors["log_scale"])[0, unit, :periods].exp().numpy()
        self.observed = batch.observed[unit, :periods].numpy()

        self.logits, means, variance = np.zeros(1), np.zeros((1, DIM)), np.ones(DIM)
        if isinstance(model.prior, cp.GaussianMixture):
            self.logits, means = model.prior.logits[0, 0, 0], model.prior.means[0, 0, 0]
            variance = np.exp(2 * model.prior.log_scale.flatten().numpy())
        rate = model.latent.rate.flatten().numpy() if model.latent.drifts else np.zeros(DIM)
        kernel = variance * np.exp(-rate * abs(clock[:, None] - clock)[..., None])
        self.means = np.tile(means, periods)
        self.prior = np.einsum("stk,kl->sktl", kernel, np.eye(DIM)).reshape(periods * DIM, -1)

    def given(self, before=np.inf):
        """The mean, the covariance and the log evidence, from the rows before this one."""
        rows = self.observed & (np.arange(self.periods) < before)
        design = self.design[rows]
        marginal = design @ self.prior @ design.T + np.diag(self.noise[rows])
        gain = self.prior @ design.T @ np.linalg.inv(marginal)
        surprises = self.residual[rows] - self.means @ design.T
        means, logits = self.means + surprises @ gain.T, special.log_softmax(self.logits)
        if rows.any():
            logits = logits + stats.multivariate_normal(cov=marginal).logpdf(surprises)
        weights = special.softmax(logits)
        apart = means - weights @ means
        covariance = self.prior - gain @ design @ self.prior + (weights * apart.T) @ apart
        return weights @ means, covariance, special.logsumexp(logits)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def panel(family_frame, roughen, as_panel):
    return as_panel(roughen(family_frame("normal", 16, 8)))


def informative(sketch, panel, **settings):
    fit = sketch(cp.CDVAE(members=1, latent_dim=DIM, confounding="none", **settings), panel)
    constants = fit.model.decoder.skip.weight.data[0, 0].view(2, -1)
    constants[:, 1 : 1 + DIM] = torch.tensor([[0.8, 0.2], [-0.3, 1.2]])
    return fit


@pytest.fixture(scope="module", params=SETTINGS)
@torch.no_grad()
def case(request, sketch, panel):
    fit = informative(sketch, panel, **SETTINGS[request.param])
    batch, clocks = fit.batch(panel), np.split(panel.clock, panel.starts[1:-1])
    assert batch.elapsed.max() > 1 and (batch.present & ~batch.observed).any()
    return fit, batch, [Dense(fit.model, batch, *unit) for unit in enumerate(clocks)]


def stacked(latent, periods):
    """``(..., time or 1, latent)`` as the dense reference lays it out."""
    return latent[..., :periods, :].expand(*latent.shape[:-2], periods, DIM).flatten(-2).numpy()


def assert_draws_follow(draws, mean, covariance):
    assert_allclose(draws.mean(0), mean, atol=0.07)
    assert_allclose(np.cov(draws.T), covariance, atol=0.1)


def test_the_posterior_has_the_closed_form_moments(case):
    fit, batch, units = case
    posterior = fit.guide.posterior(batch)
    with seeded(0):
        draws = fit.model.latent.by_row(posterior.rsample((DRAWS,)))[:, 0]
    means = fit.model.latent.by_row(posterior.mean)[0]
    for i, dense in enumerate(units):
        mean, covariance, _ = dense.given()
        assert_allclose(stacked(means[i], dense.periods), mean, atol=1e-4)
        assert_draws_follow(stacked(draws[:, i], dense.periods), mean, covariance)
        if not fit.model.latent.drifts:
            assert_allclose(posterior.covariance_matrix[0, i, 0], covariance[:2, :2], atol=1e-4)


def test_the_bound_is_the_exact_evidence_at_every_draw(case):
    # Only the true posterior's density makes log p(y, u) − log q(u) free of u.
    fit, batch, units = case
    evidence = sum(dense.given()[2] for dense in units)
    for seed in range(3):
        with seeded(seed):
            bound = -cp.WeightedTraceELBO().loss(fit.model, fit.guide, batch)
        assert bound == pytest.approx(evidence, abs=0.01)


def test_the_belief_given_the_past_is_the_posterior_of_each_prefix(case):
    fit, batch, units = case
    belief = fit.guide.belief(batch, fit.model.decode(batch).observed, "past")
    means, covariances = belief.mean()[0], belief.covariance()[0]
    for i, dense in enumerate(units):
        for t in range(dense.periods):
            (mean, covariance, _), row = dense.given(t), slice(DIM * t, DIM * (t + 1))
            assert_allclose(means[i, t], mean[row], atol=1e-4)
            assert_allclose(covariances[i, t], covariance[row, row], atol=1e-4)


@pytest.mark.parametrize("given", ["all", "past"])
def test_the_draws_behind_results_follow_the_posterior(case, given):
    fit, batch, units = case
    belief = fit.guide.belief(batch, fit.model.decode(batch).observed, given)
    with seeded(0):
        noise = torch.randn(len(units), fit.guide.noise_size(batch.shape[1]), DRAWS)
    draws = belief.sample(noise, [torch.zeros(DRAWS, *batch.shape)])
    for i, dense in enumerate(units):
        last = dense.periods - 1
        mean, covariance, _ = dense.given(last if given == "past" else np.inf)
        kept = slice(DIM * last if given == "past" else 0, None)
        found = stacked(draws[:, i], dense.periods)[:, kept]
        assert_draws_follow(found, mean[kept], covariance[kept, kept])


@pytest.mark.parametrize("given", ["all", "past"])
def test_the_static_model_is_the_limit_of_slow_drift(given, sketch, panel):
    static, drifting = informative(sketch, panel), informative(sketch, panel, latent="drifting")
    drifting.model.decoder.load_state_dict(static.model.decoder.state_dict())
    batch = static.batch(panel)

    def distance():
        one, other = (
            fit.guide.belief(batch, fit.model.decode(batch).observed, given).mean()
            for fit in (static, drifting)
        )
        return (one - other).abs().max()

    assert distance() > 0.1
    drifting.model.latent.speed.fill_(-10)
    assert distance() < 0.01
