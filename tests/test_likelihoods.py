"""Every outcome family, the library's and a user's own, from its density to a whole fit."""

from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import cdvae_pyro as cp
from cdvae_pyro.likelihoods import LIKELIHOODS, Normal


class Laplace(cp.Likelihood):
    predictors = ("log_scale",)

    def distribution(self, eta, log_scale):
        return dist.Laplace(eta, log_scale.exp())


class FixedNoise(cp.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_noise = torch.nn.Parameter(torch.tensor(0.0))

    def distribution(self, eta):
        return dist.Normal(eta, self.log_noise.exp())


class VaryingNoise(cp.Likelihood):
    predictors = ("noise",)

    def distribution(self, eta, noise):
        return dist.Normal(eta, noise.exp())


OWN = {"laplace": Laplace(), "parameter": FixedNoise(), "predictor": VaryingNoise()}
FAMILIES = [*LIKELIHOODS, *OWN]
ETA, SIGMA = 0.7, 0.5
REFERENCES = {
    "normal": stats.norm(ETA, SIGMA),
    "student_t": stats.t(2 + np.exp(1.5), ETA, SIGMA),
    "lognormal": stats.lognorm(SIGMA, scale=np.exp(ETA)),
    "gamma": stats.gamma(SIGMA**-2, scale=np.exp(ETA) * SIGMA**2),
    "bernoulli": stats.bernoulli(expit(ETA)),
    "poisson": stats.poisson(np.exp(ETA)),
    "negative_binomial": stats.nbinom(SIGMA**-2, 1 / (1 + np.exp(ETA) * SIGMA**2)),
}


@pytest.mark.parametrize("name", REFERENCES)
@torch.no_grad()
def test_a_family_is_the_distribution_it_names(name):
    family, reference = LIKELIHOODS[name](), REFERENCES[name]
    predictors = dict.fromkeys(family.predictors, torch.tensor(SIGMA).log())
    outcomes = reference.ppf([0.05, 0.5, 0.99])
    log_density = getattr(reference, "logpmf", None) or reference.logpdf
    distribution = family.distribution(torch.tensor(ETA), **predictors)
    assert_allclose(distribution.log_prob(torch.tensor(outcomes)), log_density(outcomes), atol=1e-5)
    assert_allclose(family.mean(torch.tensor(ETA), **predictors), reference.mean(), rtol=1e-5)


def test_zero_inflation_moves_mass_to_zero_and_lowers_the_mean():
    family, counts = LIKELIHOODS["zero_inflated_poisson"](), np.arange(40.0)
    eta, gate = torch.tensor(ETA), torch.tensor(0.5)
    mass = family.distribution(eta, gate).log_prob(torch.tensor(counts)).exp().numpy()
    kept = mass[1:8] / REFERENCES["poisson"].pmf(counts[1:8])
    assert mass.sum() == pytest.approx(1) and kept[0] < 0.9
    assert_allclose(kept, kept[0], rtol=1e-5)
    assert_allclose(family.mean(eta, gate=gate), mass @ counts, rtol=1e-5)


def test_a_subclass_with_another_density_is_not_taken_for_gaussian():
    class Peaked(Normal):
        distribution = Laplace.distribution

    assert Peaked().conjugate(torch.zeros(1), log_scale=torch.zeros(1)) is None


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, family_frame):
    """A likelihood, and data of its kind."""
    name = request.param
    return OWN.get(name, name), family_frame("normal" if name in OWN else name, periods=10)


class Quadrature:
    """The exact posterior of a two-dimensional u on a grid, for a fit with one member."""

    @torch.no_grad()
    def __init__(self, fit, panel):
        self.batch = batch = fit.batch(panel)
        axis = torch.linspace(-5, 5, 61, dtype=torch.float64)
        self.grid = torch.cartesian_prod(axis, axis)
        arm = fit.model.decode(batch).observed
        eta, *hurdle = (
            side.offset + torch.einsum("ntk,gk->gnt", side.loadings[0].double(), self.grid)
            for side in arm.sides
        )
        self.outcome = fit.model.likelihood.distribution(eta, *hurdle, **arm.predictors)
        self.rows = self.outcome.log_prob(batch.outcome.double()) * batch.observed
        prior = -self.grid.square().sum(-1)[:, None] / 2
        self.given_all = (prior + self.rows.sum(-1)).softmax(0)
        self.given_past = (prior[..., None] + self.rows.cumsum(-1) - self.rows).softmax(0)

    def latent(self):
        mean = self.given_all.T @ self.grid
        return mean, (self.given_all.T @ self.grid**2 - mean**2).sqrt()

    def predictive(self):
        mean = (self.given_past * self.outcome.mean).sum(0)
        second = (self.given_past * (self.outcome.variance + self.outcome.mean**2)).sum(0)
        return mean.flatten().numpy(), (second - mean**2).sqrt().flatten().numpy()

    def log_density(self):
        return (self.given_past * self.rows.exp()).sum(0).log().flatten().numpy()


@pytest.fixture(scope="module")
def exact(case, sketch, as_panel):
    """A fit whose parameters are certain and whose u matters, beside its quadrature."""
    likelihood, frame = case
    panel = as_panel(frame)
    if str(likelihood).startswith("hurdle"):  # whose mixed model has four dimensions
        fit = sketch(cp.CDVAE(likelihood, members=1, latent_dim=2, prior="normal"), panel)
        for side, loadings in zip(fit.model.decoder.sides, ([0.7, 0], [0.6, 0.9]), strict=True):
            side.loadings()[0].data[0, 0, 0] = torch.tensor(loadings)
    else:
        fit = sketch(cp.MixedEffects(likelihood, members=1, random_slopes=[]), panel)
        fit.model.decoder.scale.data[:] = torch.tensor([0.8, 0.9])
    fit = replace(fit, roots=torch.zeros_like(fit.roots))
    return fit, panel, Quadrature(fit, panel)


@torch.no_grad()
def test_the_guide_agrees_with_quadrature(exact):
    fit, _, quadrature = exact
    mean, sd = quadrature.latent()
    posterior = fit.guide.posterior(quadrature.batch)
    assert sd.mean() < 0.8, "the records must say something about u"
    error = (posterior.mean[0, :, 0] - mean).abs() / sd
    ratio = posterior.stddev[0, :, 0] / sd
    assert error.mean() < 0.06 and error.max() < 0.4
    assert ratio.mean() == pytest.approx(1, abs=0.08)
    assert ratio.min() > 0.65 and ratio.max() < 1.4


def test_predictive_draws_have_the_exact_centre_and_spread(exact):
    fit, panel, quadrature = exact
    mean, sd = quadrature.predictive()
    found, units = fit.predict(panel, draws=2000).summary(), fit.encoding.outcome
    assert np.mean(abs((found["mean"] - units.shift) / units.scale - mean) / sd) < 0.05
    assert np.mean(found["sd"] / units.scale / sd) == pytest.approx(1, abs=0.04)


def test_the_predictive_density_agrees_with_quadrature(exact):
    fit, panel, quadrature = exact
    has_density = (panel.outcome > 0) | (fit.model.likelihood.support != "hurdle")
    expected = quadrature.log_density() - has_density * np.log(fit.encoding.outcome.scale)
    error = fit.log_density(panel) - expected
    assert abs(error.mean()) < 0.01 and error.abs().mean() < 0.03


MODELS = {
    "evidence": lambda family: cp.CDVAE(family, 2, latent_dim=2),
    "recurrent": lambda family: cp.CDVAE(family, 2, latent_dim=2, guide="recurrent"),
    "drifting": lambda family: cp.CDVAE(family, 2, latent_dim=2, latent="drifting"),
    "mixed": lambda family: cp.MixedEffects(family, 2),
}


@pytest.fixture(scope="module", params=MODELS)
def sketched(request, case, sketch, as_panel, roughen):
    frame = roughen(case[1])
    return sketch(MODELS[request.param](case[0]), as_panel(frame)), frame


def test_the_future_does_not_leak_into_results_given_the_past(sketched):
    fit, frame = sketched
    others = frame.sample(frac=1, random_state=0).set_axis(frame.index)
    row = frame.groupby("unit").cumcount()
    changed = frame.assign(
        outcome=frame.outcome.where(row < 4, others.outcome),
        treatment=frame.treatment.where(row < 4, 1 - others.treatment),
        x1=frame.x1.where(row <= 4, others.x1 + 1),
    )
    upto = (row <= 4).to_numpy()
    for ask in (fit.ite, lambda data, **options: fit.predict(data, treatment=1, **options)):
        before, after = (ask(f, given="past", draws=8).draws.values for f in (frame, changed))
        assert_allclose(after[:, upto], before[:, upto], rtol=1e-4, atol=1e-5)
        assert not np.allclose(after[:, ~upto], before[:, ~upto], rtol=1e-3)
    before, after = (fit.ite(f, draws=8).draws.values[:, upto] for f in (frame, changed))
    assert not np.allclose(after, before, rtol=1e-3, atol=1e-4), "given all, the future must count"


def test_plans_and_trajectories_stay_within_the_support(sketched):
    fit, frame = sketched
    inside = {
        "real": np.isfinite,
        "positive": lambda y: np.isfinite(y) & (y > 0),
        "hurdle": lambda y: np.isfinite(y) & (y >= 0) & (y == 0).any(),
        "growth": np.isfinite,
        "count": lambda y: (y >= 0) & (y % 1 == 0),
        "binary": lambda y: (y == 0) | (y == 1),
    }[fit.model.likelihood.support]
    for outcomes in (fit.forecast(frame, [1, 0], draws=4), fit.simulate(frame, draws=4)):
        assert inside(outcomes.draws.values).all()
    effect = fit.plan_effect(frame, [1, 1], [1, 0], draws=4).draws
    assert (effect[:, effect.step == 1] == 0).all(), "plans that agree must meet the same futures"
    assert np.isfinite(effect).all() and (effect[:, effect.step == 2] != 0).mean() > 0.9


def test_counts_in_the_thousands_give_sharp_and_honest_effects(family_frame, as_panel):
    frame = family_frame("poisson", 80, 10, level=7.0)
    untreated = np.exp(1 + frame.eta - frame.treatment * frame.lift)
    truth = untreated * np.expm1(frame.lift)
    found = cp.CDVAE("poisson", members=2).fit(as_panel(frame)).ite(frame).summary()
    assert frame.outcome.median() > 2000
    assert np.median(abs(found["mean"] - truth) / untreated) < 0.1
    assert truth.between(found.lower, found.upper).mean() > 0.75


def test_student_t_shrugs_off_outliers(family_frame, as_panel):
    frame = family_frame("normal", 100, 10)
    rng = np.random.default_rng(2)
    frame.outcome += rng.choice([0, -8, 8], len(frame), p=[0.96, 0.02, 0.02])
    errors = {}
    for family in ("normal", "student_t"):
        found = cp.MixedEffects(family, members=2).fit(as_panel(frame)).ite(frame).summary()
        errors[family] = cp.metrics.rmse(found["mean"], frame.lift)
    assert errors["student_t"] < min(0.85 * errors["normal"], frame.lift.std())


def test_a_users_parameter_is_learned_on_a_copy(family_frame, as_panel):
    family = FixedNoise()
    fit = cp.MixedEffects(family, members=2).fit(as_panel(family_frame("normal", 100, 10)))
    noise = np.exp(fit.coefficients().loc["log_noise", "mean"]) * fit.encoding.outcome.scale
    assert noise == pytest.approx(0.4, rel=0.12)
    assert family.log_noise.item() == 0


def test_a_users_further_predictor_follows_the_history(family_frame, as_panel):
    frame = family_frame("normal", 100, 10)
    frame.outcome += 2 * frame.treatment * (frame.outcome - frame.eta)  # three times the noise
    fit = cp.CDVAE(VaryingNoise(), members=2, latent_dim=2).fit(as_panel(frame))
    off, on = (fit.predict(frame, w).summary()["sd"][frame.time > 4].mean() for w in (0, 1))
    assert off == pytest.approx(0.45, rel=0.25) and on == pytest.approx(1.25, rel=0.25)


def test_exposure_multiplies_the_rate(family_frame, as_panel):
    frame = family_frame("poisson", 100, 8)
    rng = np.random.default_rng(3)
    frame["weeks"] = rng.choice([1.0, 8.0], len(frame))
    frame["outcome"] = rng.poisson(frame.weeks * np.exp(frame.eta))
    fit = cp.MixedEffects("poisson", members=2).fit(as_panel(frame, exposure="weeks"))
    assert fit.coefficients().loc["treatment", "mean"] == pytest.approx(0.5, abs=0.15)

    last = (frame.time == 7).to_numpy()
    longer = frame.assign(weeks=frame.weeks * np.where(last, 3, 1))
    plain, tripled = (fit.ite(f, "past", draws=20).draws[:, last] for f in (frame, longer))
    assert_allclose(tripled, 3 * plain, rtol=1e-3, atol=1e-3)
    short, long = (fit.plan_effect(frame, [1], [0], known={"weeks": [n]}, draws=20) for n in (1, 5))
    assert_allclose(long.draws, 5 * short.draws, rtol=1e-3, atol=1e-3)
    with pytest.raises(cp.PanelError, match="exposure='weeks'"):
        fit.ite(as_panel(frame))
    with pytest.raises(cp.PanelError, match="applies only to counts"):
        cp.CDVAE("normal").fit(as_panel(frame, exposure="weeks"))


@pytest.mark.parametrize("model", [cp.CDVAE, cp.MixedEffects])
@pytest.mark.parametrize(
    ("family", "value", "suggestion"),
    [
        ("bernoulli", 2, "poisson"),
        ("poisson", -1, "normal"),
        ("negative_binomial", 1.5, "hurdle"),
        ("zero_inflated_poisson", -2, "normal"),
        ("lognormal", 0, "hurdle_lognormal"),
        ("hurdle_gamma", -1, "normal"),
        ("gamma", -0.5, "normal"),
    ],
)
def test_an_impossible_outcome_names_its_row_and_a_family(
    model, family, value, suggestion, family_frame, as_panel
):
    frame = family_frame(family)
    frame.loc[19, "outcome"] = value
    with pytest.raises(cp.PanelError, match=rf"is {value} in .*unit 2, time 3.*Try.*{suggestion}"):
        model(family).fit(as_panel(frame))


@pytest.mark.parametrize("slip", [{"support": "counts"}, {"predictors": "log_scale"}])
def test_a_slip_in_a_users_class_is_named(slip, family_frame, as_panel, sketch):
    family = type("Slipped", (Laplace,), slip)()
    with pytest.raises(cp.SettingError, match=next(iter(slip))):
        sketch(cp.CDVAE(family), as_panel(family_frame("normal")))


def test_a_family_without_a_mean_is_refused_rather_than_given_blank_effects(
    family_frame, as_panel, sketch
):
    class Cauchy(cp.Likelihood):
        def distribution(self, eta):
            return dist.Cauchy(eta, 1.0)

    frame = family_frame("student_t")
    with pytest.raises(cp.SettingError, match="mean"):
        sketch(cp.CDVAE(Cauchy()), as_panel(frame)).ite(frame)
