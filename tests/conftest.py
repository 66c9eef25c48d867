"""Small panels, and fits that are made once or in a few steps."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cdvae_pyro as cp
from cdvae_pyro.estimators import cdvae, mixed
from cdvae_pyro.inference import training
from cdvae_pyro.inference.stopping import Pace

ROLES = {"unit": "unit", "time": "time", "treatment": "treatment", "outcome": "outcome"}

SAMPLERS = {
    "normal": lambda rng, eta: rng.normal(eta, 0.4),
    "student_t": lambda rng, eta: eta + 0.3 * rng.standard_t(2.5, eta.shape),
    "lognormal": lambda rng, eta: rng.lognormal(eta, 0.4),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
    "growth": lambda rng, eta: 50 * rng.normal(1 + eta / 10, 0.04).cumprod(-1),
    "hurdle_lognormal": lambda rng, eta: rng.lognormal(eta, 0.4) * SAMPLERS["bernoulli"](rng, eta),
    "hurdle_gamma": lambda rng, eta: SAMPLERS["gamma"](rng, eta) * SAMPLERS["bernoulli"](rng, eta),
    "bernoulli": lambda rng, eta: rng.random(eta.shape) < 1 / (1 + np.exp(-eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(1 + eta)),
    "negative_binomial": lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(1 + eta) / 2)),
    "zero_inflated_poisson": lambda rng, eta: (
        rng.poisson(np.exp(1 + eta)) * (rng.random(eta.shape) > 0.25)
    ),
}


@pytest.fixture(scope="session")
def as_panel():
    """Reads a frame whose columns are named for their roles, and whose covariates begin with x."""

    def read(frame, **roles):
        covariates = [name for name in frame if name.startswith("x")]
        return cp.Panel(frame, **(ROLES | {"covariates": covariates} | roles))

    return read


@pytest.fixture(scope="session")
def long_frame():
    """Lays ``(unit, time)`` arrays out as a long table."""

    def lay_out(**columns):
        unit, time = np.indices(columns["outcome"].shape)
        columns = {"unit": unit, "time": time, **columns}
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    return lay_out


@pytest.fixture(scope="session")
def family_frame(long_frame):
    """Draws outcomes of a family at η = level + a0 + 0.3 x + w (0.5 + a2), with η as a column."""

    def draw(family, units=30, periods=8, level=0.0):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(units, periods))
        w = 1.0 * (rng.random(x.shape) < 1 / (1 + np.exp(-0.5 * x)))
        a0, a2 = rng.normal(0, [[[0.4]], [[0.3]]], (2, units, 1))
        eta, lift = level + a0 + 0.3 * x + w * (0.5 + a2), 0.5 + a2 + 0 * x
        outcome = SAMPLERS[family](rng, eta).astype(float)
        return long_frame(treatment=w, outcome=outcome, x1=x, eta=eta, lift=lift)

    return draw


@pytest.fixture(scope="session")
def roughen():
    """Gives a frame late entry, early exit, gaps, and blanks in every column."""

    def spoil(frame):
        rng = np.random.default_rng(1)
        frame = frame[(frame.time >= frame.unit % 3) & (rng.random(len(frame)) > 0.1)]
        frame = frame[(frame.unit % 4 > 0) | (frame.time < frame.time.max() - 2)]
        columns = ("treatment", "outcome", "x1")
        blanked = {name: frame[name].mask(rng.random(len(frame)) < 0.07) for name in columns}
        return frame.assign(**blanked).reset_index(drop=True)

    return spoil


@pytest.fixture(scope="session")
def few_steps():
    """A context in which training takes ``phases`` times eight steps."""

    @contextmanager
    def hurry(phases=1):
        with pytest.MonkeyPatch.context() as patch:
            for module, name in ((cdvae, "PACE"), (cdvae, "SLOW_PACE"), (mixed, "PACE")):
                patch.setattr(module, name, Pace(8, 200, 0.02))
            patch.setattr(training, "MOST_PHASES", phases)
            yield

    return hurry


@pytest.fixture(scope="session")
def sketch(few_steps):
    """Fits in a few steps, for properties that hold at any parameter values.

    The parameters are then shaken, so that none is still at 0, where it could hide a fault.
    """

    def fit(estimator, panel, **options):
        with few_steps():
            fitted = estimator.fit(panel, **options)
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in fitted.ensemble.parameters():
                parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
        return fitted

    return fit


@pytest.fixture(scope="session")
def certain():
    """Takes the uncertainty out of a fit's last layer, and out of any lasting confounding."""

    def without_doubt(fit):
        if fit.model.lasting is not None:
            fit.model.lasting.weights[..., 1:] = 0
        return replace(fit, roots=0 * fit.roots)

    return without_doubt


@pytest.fixture(scope="session")
def linear():
    return cp.simulate.mixed_linear(200, 12)


@pytest.fixture(scope="session")
def mixed_fit(linear):
    return cp.MixedEffects().fit(linear.panel)


@pytest.fixture(scope="session")
def cdvae_fit(linear):
    return cp.CDVAE().fit(linear.panel)


@pytest.fixture(params=["mixed_fit", "cdvae_fit"])
def linear_fit(request):
    """Each model with its defaults, fitted to ``linear``."""
    return request.getfixturevalue(request.param)
