"""Worlds with ten covariates and a four-dimensional u that falls into three clusters."""

import numpy as np
from numpy.random import Generator

from cdvae_pyro.simulate.families import Bernoulli, Normal, Poisson
from cdvae_pyro.simulate.world import Past, World, equicorrelated, lag


class Clustered(World):
    """The latents, covariates and treatment rule that these worlds share."""

    def latents(self, units: int, rng: Generator) -> np.ndarray:
        return rng.choice([-0.5, 0.0, 0.5], (units, 1)) + rng.normal(0, 0.4, (units, 4))

    def covariates(self, past: Past, shape: tuple[int, ...], rng: Generator) -> np.ndarray:
        mean = 0.5 * lag(past.x) + 0.2 * lag(past.x, 2) + 0.1 * (lag(past.w)[..., None] - 0.5)
        return mean + equicorrelated(rng, (*shape, 10), sd=0.4, correlation=0.3)

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return 2 * x.mean(-1) + 0.5 * (lag(past.w) - 0.5) + 0.3 * (self.feedback(past) - 1)

    def feedback(self, past: Past) -> np.ndarray:
        """z_t−1, the form in which the last outcome acts on this period."""
        return lag(past.y)


class Exponential(Clustered):
    """τ = exp(x̄ + ū), on a normal outcome."""

    family = Normal(0.2)

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level = 0.3 * lag(past.y) + 0.1 * lag(past.y, 2) + x.mean(-1)
        slopes = x[..., :4] / 4 + [0.5, -0.5, 0, 0]
        base = level + np.einsum("...j,...j->...", slopes, u, optimize=True)
        return base, np.exp(x.mean(-1)) * np.exp(u.mean(-1))


class Counts(Clustered):
    """A Poisson outcome."""

    family = Poisson()

    def feedback(self, past: Past) -> np.ndarray:
        return np.log1p(lag(past.y))

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base = 1 + 0.2 * self.feedback(past) + x.mean(-1) + 0.5 * (u[..., 0] - u[..., 1])
        return base, 0.3 + 0.5 * x[..., 0] + u.mean(-1)


class Binary(Clustered):
    """A Bernoulli outcome."""

    family = Bernoulli()

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base = -0.5 + 0.5 * self.feedback(past) + x.mean(-1) + (u[..., 0] - u[..., 1])
        return base, 0.5 + x[..., 0] + 3 * u.mean(-1)
