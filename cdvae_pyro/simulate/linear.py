"""The linear mixed-effects world, u = (a1, a2), and variants that each change one thing."""

from typing import ClassVar

import numpy as np
from numpy.random import Generator

from cdvae_pyro.simulate.families import Normal
from cdvae_pyro.simulate.world import Past, World, lag


class MixedLinear(World):
    """τ = 0.1 y_t−1 + (0.5 + a1) x_t + a2."""

    family: ClassVar[Normal] = Normal(0.3)
    latent_sd: ClassVar[tuple[float, ...]] = (0.3, 0.5)
    #: The correlation of u between one period and the next.
    persistence: ClassVar[float] = 1.0

    def latents(self, units: int, rng: Generator) -> np.ndarray:
        return rng.normal(0, self.latent_sd, (units, len(self.latent_sd)))

    def covariates(self, past: Past, shape: tuple[int, ...], rng: Generator) -> np.ndarray:
        return 0.6 * lag(past.x) + rng.normal(0, 0.8, (*shape, 1))

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return 0.8 * x[..., 0] + 0.3 * lag(past.y) - 0.3

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base = 0.4 * lag(past.y) + 0.2 * lag(past.y, 2) + 0.8 * x[..., 0]
        return base, 0.1 * lag(past.y) + (0.5 + u[..., 0]) * x[..., 0] + u[..., 1]


class Homogeneous(MixedLinear):
    """Units do not differ."""

    latent_sd = (0.0, 0.0)


class Responsive(MixedLinear):
    """Treatment follows the unit's observed past response, once it has been seen in both arms."""

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        w, y = np.array(past.w), np.array(past.y)
        treated, untreated = w.sum(0), (1 - w).sum(0)
        treated_mean = (w * y).sum(0) / np.maximum(treated, 1)
        untreated_mean = ((1 - w) * y).sum(0) / np.maximum(untreated, 1)
        response = np.where(treated * untreated > 0, treated_mean - untreated_mean, 0)
        return super().log_odds(past, x, u) + response


class Confounded(MixedLinear):
    """Treatment follows a2 itself, which breaks sequential ignorability."""

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return super().log_odds(past, x, u) + 2 * u[..., 1]


class Absorbing(MixedLinear):
    """Treatment starts rarely and never stops."""

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.where(lag(past.w), np.inf, super().log_odds(past, x, u) - 3)


class Drifting(MixedLinear):
    """u follows a stationary autoregression."""

    persistence = 0.95

    def drift(self, u: np.ndarray, rng: Generator) -> np.ndarray:
        innovation = rng.normal(0, self.latent_sd, u.shape)
        return self.persistence * u + np.sqrt(1 - self.persistence**2) * innovation


class Calendar(MixedLinear):
    """A persistent outcome with common shocks and rare switches. u = (a1, a2, level)."""

    latent_sd = (0.3, 0.5, 0.3)
    hidden_periods = 20

    def shock(self, period: int) -> float:
        """The shock that all units share, fixed by the world's seed for any period."""
        stream = np.random.SeedSequence(self.seed, spawn_key=(period,))
        return np.random.default_rng(stream).normal(0, 0.5)

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        change = lag(past.y) - lag(past.y, 2)
        return np.where(lag(past.w), 3.0, -3 - 0.5 * change)

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        base = 0.95 * lag(past.y) + 0.8 * x[..., 0] + u[..., 2] + self.shock(len(past))
        return base, (0.5 + u[..., 0]) * x[..., 0] + u[..., 1]
