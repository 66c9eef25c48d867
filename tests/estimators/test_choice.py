import numpy as np
import pytest

import cdvae_pyro as cp
from cdvae_pyro.estimators.choice import suited_family


def some(rng, eta):
    return rng.random(len(eta)) < 0.3


OUTCOMES = {
    "real": ("normal", lambda rng, eta: rng.normal(eta)),
    "heavy tails": ("student_t", lambda rng, eta: eta + rng.standard_t(2.5, len(eta))),
    "yes or no": ("bernoulli", lambda rng, eta: 1 * (rng.normal(eta) > 0)),
    "counts": ("negative_binomial", lambda rng, eta: rng.poisson(np.exp(eta))),
    "blood pressure": ("normal", lambda rng, eta: rng.normal(120 + 10 * eta, 8).round()),
    "a five-point score": ("normal", lambda rng, eta: rng.normal(2 + eta, 0.5).round().clip(0, 4)),
    "a score out of ten": (
        "normal",
        lambda rng, eta: rng.normal(3 + 3 * eta, 2).round().clip(0, 10),
    ),
    "incomes": ("lognormal", lambda rng, eta: rng.lognormal(10 + eta, 1)),
    "ten orders of magnitude": ("lognormal", lambda rng, eta: rng.lognormal(eta, 4)),
    "waiting times": ("gamma", lambda rng, eta: rng.exponential(np.exp(eta))),
    "mostly zeros": ("hurdle_lognormal", lambda rng, eta: rng.lognormal(eta) * some(rng, eta)),
    "whole dollars": (
        "hurdle_lognormal",
        lambda rng, eta: rng.lognormal(4 + eta).round() * some(rng, eta),
    ),
    "rainfall": ("hurdle_gamma", lambda rng, eta: rng.exponential(np.exp(eta)) * some(rng, eta)),
    "counts with extra zeros": (
        "negative_binomial",
        lambda rng, eta: rng.poisson(np.exp(1 + eta)) * some(rng, eta),
    ),
    # A Student-t would put its location at the zeros.
    "gains and losses": ("normal", lambda rng, eta: rng.normal(eta, 2) * some(rng, eta)),
}


@pytest.fixture(scope="module")
def frame(family_frame):
    return family_frame("normal", 200, 8)


@pytest.mark.parametrize("kind", OUTCOMES)
def test_the_family_suits_the_outcome(kind, frame, as_panel, roughen):
    family, draw = OUTCOMES[kind]
    drawn = frame.assign(outcome=draw(np.random.default_rng(0), frame.eta.to_numpy()))
    assert suited_family(as_panel(drawn)) == family
    assert suited_family(as_panel(roughen(drawn))) == family


@pytest.mark.parametrize("family", ["lognormal", "negative_binomial"])
def test_an_effect_that_adds_rules_a_log_link_out(family, long_frame, as_panel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 10))
    w, level = 1 * (rng.normal(0.5 * x) > 0), rng.lognormal(0.7 + 0.2 * x[:, :1], 1) * np.exp(x / 5)
    draw = (
        rng.poisson
        if family == "negative_binomial"
        else lambda m: m * rng.lognormal(0, 0.5, m.shape)
    )
    for outcome, suited in ((draw(level) + w, "normal"), (draw(level * (1 + w / 2)), family)):
        assert suited_family(as_panel(long_frame(treatment=w, outcome=outcome, x1=x))) == suited


def test_an_effect_in_proportion_asks_for_a_log_link_however_small_the_errors(long_frame, as_panel):
    rng = np.random.default_rng(0)
    w, start = rng.integers(2, size=(300, 10)), rng.lognormal(3, 0.5, (300, 1))
    steps = rng.normal(0.04 - 0.08 * w, 0.04)
    for outcome, logged in (
        (start * (1 + steps).cumprod(1), True),
        (50 + start + 20 * steps.cumsum(1), False),
    ):
        family = suited_family(as_panel(long_frame(treatment=w, outcome=outcome)))
        assert (family in ("gamma", "lognormal")) == logged


def test_growth_from_nothing_is_refused(family_frame, as_panel):
    frame = family_frame("growth")
    frame.loc[3, "outcome"] = 0
    with pytest.raises(cp.PanelError, match="rises from 0 in row 4"):
        cp.CDVAE("growth").fit(as_panel(frame))


@pytest.mark.parametrize("estimator", [cp.CDVAE(members=2), cp.MixedEffects(members=2)], ids=repr)
def test_a_fit_says_what_it_chose_and_saves_it(estimator, family_frame, as_panel, sketch, tmp_path):
    panel = as_panel(family_frame("poisson").assign(weeks=2.0), exposure="weeks")
    sketch(estimator, panel).save(tmp_path / "fit")
    assert "likelihood='negative_binomial'" in repr(cp.load(tmp_path / "fit"))
    assert estimator.likelihood == "auto"


def test_a_wild_value_that_recurs_is_refused_as_a_code(frame, as_panel):
    coded = frame.assign(outcome=np.exp(frame.outcome).mask(frame.index.isin([61, 700]), 9999))
    with pytest.raises(cp.PanelError, match="9999 in row 61"):
        cp.CDVAE().fit(as_panel(coded))
