"""Every answer comes from the one Pyro program, and plain Pyro gets the same ones from it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

import cdvae_pyro as cp
from cdvae_pyro.inference import nuts
from cdvae_pyro.seeding import seeded
from cdvae_pyro.terms import Records
from cdvae_pyro.terms.contrasts import read_setting

ESTIMATORS = {
    "normal": cp.CDVAE("normal", 1),
    "poisson": cp.CDVAE("poisson", 1, latent_dim=2),
    "literal": cp.CDVAE("normal", 1, heads="mlp", guide="recurrent", outcome_lags=None),
    "drifting": cp.CDVAE("normal", 1, latent="drifting", latent_dim=2),
    "mixed": cp.MixedEffects("bernoulli", 1),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=ESTIMATORS)
def case(request, sketch, certain, family_frame, roughen, as_panel):
    """A lone member whose parameters are certain, as they are to ``fit.model``, and its panel."""
    estimator = ESTIMATORS[request.param]
    panel = as_panel(roughen(family_frame(estimator.likelihood)))
    return certain(sketch(estimator, panel)), panel


def site(model, name, batch):
    return poutine.trace(model).get_trace(batch).nodes[name]


def test_do_on_w_gives_each_draw_of_ite(case):
    fit, panel = case
    batch, latents = fit.batch(panel), fit.latents(panel, draws=3).values
    effects = fit.ite(panel, draws=3).draws.values
    for draw, expected in enumerate(effects):
        u = torch.from_numpy(latents[..., draw])
        if fit.model.latent.drifts:
            u = torch.zeros(*batch.shape, u.shape[-1]).masked_scatter(batch.present[..., None], u)
        model = poutine.condition(
            fit.model, fit.model.decoder.estimates() | {"u": u[None, :, None]}
        )
        on, off = (site(poutine.do(model, {"w": w}), "y", batch)["fn"].mean[0] for w in (1, 0))
        assert expected.std() > 0.01
        assert_allclose(fit.encoding.outcome.scale * (on - off)[batch.present], expected, atol=1e-4)


def test_uncondition_redraws_outcomes_under_the_recorded_treatments(case):
    fit, panel = case
    batch = fit.batch(panel)
    program = poutine.uncondition(fit.model)
    with seeded(0):
        drawn = Predictive(program, guide=fit.guide, num_samples=400, parallel=True)(batch)
    assert (drawn["w"] == batch.treatment).all() and "x" not in drawn
    scale, found = fit.encoding.outcome, fit.predict(panel, given="all", draws=400).summary()
    replicates = scale.shift + scale.scale * drawn["y"][:, 0, batch.present].numpy()
    gaps = ((replicates.mean(0) - found["mean"]) / found["sd"])[panel.complete]
    assert abs(gaps.mean()) < 0.02 and gaps.std() < 0.1


def test_the_joint_bound_adds_the_propensitys_cross_entropy(case):
    fit, panel = case
    batch, losses = fit.batch(panel), []
    for model in (fit.model.joint, fit.model):
        with seeded(0):
            losses.append(Trace_ELBO().loss(model, fit.guide, batch))
    log_odds = fit.model.propensity.predictor(batch)[0, ..., 0]
    entropy = binary_cross_entropy_with_logits(log_odds, batch.treatment, reduction="none")
    assert losses[0] - losses[1] == pytest.approx(entropy[batch.assigned].sum().item(), rel=1e-4)


def test_the_joint_draws_covariates_and_treatments_as_the_data_have_them(cdvae_fit, linear):
    batch = cdvae_fit.batch(linear.panel)
    with seeded(0):
        drawn = poutine.trace(poutine.uncondition(cdvae_fit.model.joint)).get_trace(batch).nodes
    covariate = cdvae_fit.encoding.covariates[0]
    real, x = (covariate.raw(v)[..., 0] for v in (batch.covariates, drawn["x"]["value"]))
    assert_close(x[0, :, 0], real[:, 0])
    noise = x[..., 1:] - 0.6 * real[:, :-1]
    assert_allclose([noise.mean(), noise.std()], [0, 0.8], atol=0.05)
    follows = np.corrcoef(x.flatten(), drawn["w"]["value"].flatten())[0, 1]
    assert follows == pytest.approx(linear.frame.x1.corr(linear.frame.treatment), abs=0.08)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_predictive_redraws_every_site_of_the_joint(name, parallel, sketch, family_frame, as_panel):
    panel = as_panel(family_frame(ESTIMATORS[name].likelihood))
    fit = sketch(replace(ESTIMATORS[name], members=2), panel)
    model = poutine.uncondition(fit.model.joint)
    with seeded(0):
        drawn = Predictive(model, guide=fit.guide, num_samples=9, parallel=parallel)(
            fit.batch(panel)
        )
    for site in ("x", "w", "y"):
        assert drawn[site].shape[:4] == (9, 2, 30, 8) and drawn[site].std(0).mean() > 0.1


def test_do_on_x_is_the_row_with_that_covariate(case):
    fit, panel = case
    batch, last = fit.batch(panel), ~panel.frame.unit.duplicated(keep="last")
    moved = fit.batch(panel.frame.assign(x1=panel.frame.x1 + 2 * last))
    with seeded(0):
        joint = poutine.replay(fit.model.joint, poutine.trace(fit.guide).get_trace(batch))
    found = site(poutine.do(joint, {"x": moved.covariates}), "y", batch)["fn"].mean
    expected, before = (site(joint, "y", rows)["fn"].mean for rows in (moved, batch))
    assert_close(found[0, batch.present], expected[0, batch.present], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, before, atol=1e-2)


QUERIES = {
    "ite": lambda fit, panel: fit.ite(panel, draws=5),
    "predict": lambda fit, panel: fit.predict(panel, draws=5),
    "simulate": lambda fit, panel: fit.simulate(panel, draws=5),
    "forecast": lambda fit, panel: fit.forecast(panel, [1, 0], draws=5),
    "plan": lambda fit, panel: fit.plan_effect(panel, [1, 0], [0, 0], draws=5),
    "prior": lambda fit, panel: fit.estimator.prior_predictive(panel, draws=5),
    "arviz": lambda fit, panel: fit.to_arviz(panel, draws=5),
    "diagnose": lambda fit, panel: fit.diagnose(panel),
}


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_runs_the_programs_sites_unseen_by_the_caller(
    query, linear_fit, linear, monkeypatch
):
    names, sample = set(), pyro.sample
    monkeypatch.setattr(pyro, "sample", lambda n, *a, **k: names.add(n) or sample(n, *a, **k))
    with poutine.trace() as outer:
        QUERIES[query](linear_fit, linear.panel.select(range(12)))
    assert names >= {"x", "w", "y"} and not outer.trace.nodes


def test_queries_in_threads_give_the_serial_answers(cdvae_fit, linear):
    panel, asked = linear.panel.select(range(12)), ["ite", "plan", "predict", "simulate"] * 3

    def ask(query):
        return QUERIES[query](cdvae_fit, panel).draws

    with ThreadPoolExecutor(4) as pool:
        for query, found in zip(asked, list(pool.map(ask, asked)), strict=True):
            assert_array_equal(found, ask(query))


def test_the_closed_form_of_held_out_means_is_the_programs(case):
    fit, panel = case
    records = fit.records(panel)
    (part,) = fit.posterior.held_out(records)
    ((_, drawn),) = fit.posterior.drawn(records, part.units, "past", 4000, 0)
    drawn = replace(drawn, decoded=drawn.factual)  # Averages hear each row's own treatment.
    for treatment in (0.0, 1.0):
        means = drawn.under(read_setting(fit.encoding.treatment, "w", treatment)).mean
        closed = part.expected(part.decoded.arm(treatment))
        assert ((means.mean(0) - closed).abs() < 0.1 * means.std(0) + 1e-3)[
            0, part.batch.present
        ].all()


def test_nuts_targets_the_programs_joint_density(sketch, family_frame, as_panel):
    # With a normal outcome u drops out, and leaves the bound, which the evidence guide makes exact.
    fit = sketch(cp.MixedEffects(members=1), panel := as_panel(family_frame("normal")))
    batch = fit.batch(panel)
    halves = [batch.take(units) for units in torch.arange(panel.n_units).chunk(2)]
    target = nuts.LogJoint(fit.model, halves, fit.model)(torch.zeros(0))
    with seeded(0):
        assert -target.item() == pytest.approx(Trace_ELBO().loss(fit.model, fit.guide, batch), 1e-4)


@pytest.mark.parametrize("estimator", [cp.CDVAE("normal", 1), cp.MixedEffects(members=1)], ids=repr)
def test_the_program_learns_a_treatment_with_another_basis(estimator, family_frame, as_panel):
    frame, rng = family_frame("normal", 150, 6), np.random.default_rng(0)
    arm = frame.treatment * rng.choice([1, 2], len(frame))
    frame["outcome"] -= 1.5 * (arm == 2)
    panel = as_panel(frame.assign(treatment=arm), treatment=cp.Arms("treatment"))
    records = Records.learn(panel, estimator.family().link, 2)
    encoding, batch = records.encoding, records.batch(np.arange(150))

    with seeded(0), torch.enable_grad():
        ensemble = estimator._blueprint(encoding).build(1)
        model, adam = ensemble.model, torch.optim.Adam(ensemble.parameters(), 0.02)
        for _ in range(80):
            adam.zero_grad()
            Trace_ELBO().differentiable_loss(model.joint, ensemble.guide, batch).backward()
            adam.step()
        model = poutine.replay(model, poutine.trace(ensemble.guide).get_trace(batch))
    a, b, c = (site(poutine.do(model, {"w": w}), "y", batch)["fn"].mean.mean() for w in range(3))
    assert_allclose(encoding.outcome.scale * np.array([b - a, c - a]), [0.5, -1], atol=0.15)
    chances = ensemble.model.propensity(batch).log_chances.exp()
    assert_allclose(chances.mean((1, 2, 3)), [0.5, 0.25, 0.25], atol=0.05)
