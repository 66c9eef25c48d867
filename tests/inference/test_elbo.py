"""The weighted bound, on a model small enough to do by hand: u ~ N(0, 1), y_t ~ N(u + b, 1)."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

import cdvae_pyro as cp
from cdvae_pyro.seeding import seeded

Y = torch.tensor([[1.0, 2.0, 4.0], [-1.0, 0.5, -3.0]])
ALPHA = torch.tensor([[0.5, 2.0, 0.0], [1.0, 0.2, 3.0]])


class Toy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor(0.3))
        self.loc = torch.nn.Parameter(torch.tensor([[0.5], [-0.2]]))
        self.log_scale = torch.nn.Parameter(torch.tensor([[-0.5], [0.1]]))

    def model(self, y):
        with pyro.plate("unit", 2, dim=-2):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.deterministic("twice", 2 * u, event_dim=0)
            with pyro.plate("time", 3, dim=-1):
                pyro.sample("y", dist.Normal(u + self.bias, 1.0), obs=y)

    def guide(self, y):
        with pyro.plate("unit", 2, dim=-2):
            pyro.sample("u", dist.Normal(self.loc, self.log_scale.exp()))

    def by_hand(self):
        """Each row's log-likelihood and each unit's log q − log p, at the guide's draw."""
        with seeded(0):
            noise = torch.randn(2, 1)
        u = self.loc + self.log_scale.exp() * noise
        rows = -((Y - u - self.bias) ** 2) / 2 - torch.tensor(2 * torch.pi).log() / 2
        return rows, (u**2 - noise**2) / 2 - self.log_scale

    def with_gradient(self, loss):
        return loss.detach(), torch.autograd.grad(loss, list(self.parameters()))

    def under(self, elbo):
        with seeded(0):
            return self.with_gradient(elbo.differentiable_loss(self.model, self.guide, Y))


@pytest.fixture
def store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("alpha", [ALPHA, ALPHA[:, :1], ALPHA[0], 0.0, 2.0])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_loss_and_its_gradient_equal_the_formula(alpha, beta):
    toy, elbo = Toy(), cp.WeightedTraceELBO(alpha, beta)
    rows, kl = toy.by_hand()
    assert_close(toy.under(elbo), toy.with_gradient(-(alpha * rows).sum() + beta * kl.sum()))
    assert elbo.terms == pytest.approx((rows.sum().item(), kl.sum().item()), abs=1e-5)


def test_it_is_trace_elbo_when_nothing_is_weighted():
    assert isinstance(cp.WeightedTraceELBO(), Trace_ELBO)
    assert_close(Toy().under(cp.WeightedTraceELBO()), Toy().under(Trace_ELBO()))


def test_a_share_of_zero_holds_a_unit_out():
    toy, share = Toy(), torch.tensor([[3.0], [0.0]])
    rows, kl = toy.by_hand()
    expected = toy.with_gradient(3 * (0.5 * kl[0].sum() - (ALPHA * rows)[0].sum()))
    assert_close(toy.under(cp.WeightedTraceELBO(ALPHA, 0.5, share=share)), expected)


def test_beta_spares_the_sites_that_are_not_named():
    spared = Toy().under(cp.WeightedTraceELBO(beta=0.1, latents=["other"]))
    assert_close(spared, Toy().under(Trace_ELBO()))


def test_the_weights_spare_the_observed_sites_that_are_not_named():
    spared = Toy().under(cp.WeightedTraceELBO(ALPHA, weighted=["other"], share=2.0))
    assert_close(spared, Toy().under(cp.WeightedTraceELBO(share=2.0)))


def test_callables_are_asked_and_weights_get_no_gradient():
    toy = Toy()
    elbo = cp.WeightedTraceELBO(lambda y: y.abs() * toy.bias, lambda: 0.4)
    assert_close(toy.under(elbo), toy.under(cp.WeightedTraceELBO(Y.abs() * 0.3, 0.4)))


def test_every_entry_point_gives_the_same_loss(store):
    toy, elbo = Toy(), cp.WeightedTraceELBO(ALPHA, 0.3)
    expected = toy.under(elbo)[0].item()
    svi = SVI(toy.model, toy.guide, pyro.optim.Adam({"lr": 0.1}), elbo)
    for entry in (svi.evaluate_loss, svi.step):
        with seeded(0):
            assert entry(Y) == pytest.approx(expected, rel=1e-5)


def test_svi_finds_the_tempered_posterior_of_a_users_model(store):
    toy, beta = Toy(), 0.5
    toy.bias.requires_grad_(False).zero_()

    def guide(y):
        pyro.param("loc", toy.loc), pyro.param("log_scale", toy.log_scale)
        toy.guide(y)

    elbo = cp.WeightedTraceELBO(
        ALPHA, beta, num_particles=200, vectorize_particles=True, max_plate_nesting=2
    )
    svi = SVI(toy.model, guide, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.98}), elbo)
    with seeded(0):
        for _ in range(200):
            svi.step(Y)
    precision = 1 + ALPHA.sum(1, keepdim=True) / beta
    mean = (ALPHA * Y).sum(1, keepdim=True) / beta / precision
    assert_close(toy.loc.data, mean, atol=0.05, rtol=0)
    assert_close(toy.log_scale.data.exp(), precision.rsqrt(), atol=0, rtol=0.1)


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 3, 1), (1, 2, 3), (6,)])
def test_misshaped_weights_are_refused(shape):
    with pytest.raises(cp.SettingError, match=r"site 'y'.*\(2, 3\)"):
        Toy().under(cp.WeightedTraceELBO(torch.ones(shape)))
