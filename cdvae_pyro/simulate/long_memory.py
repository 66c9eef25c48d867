"""The autoregressive world: 100 mostly useless covariates and a memory of ten periods."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from cdvae_pyro.simulate.families import Normal
from cdvae_pyro.simulate.world import MEMORY, Past, World, equicorrelated


def _total(series: Sequence[np.ndarray]) -> np.ndarray:
    return sum(series[-MEMORY:], np.zeros(()))


def _mean(series: Sequence[np.ndarray]) -> np.ndarray:
    return _total(series) / MEMORY


def _covariate_mean(past: Past, x: np.ndarray) -> np.ndarray:
    return _mean([row.mean(-1) for row in (*past.x[-MEMORY:], x)])


class Autoregressive(World):
    """The effect is proportional to u and to the number of recent treatments."""

    # Each arm has noise of its own, which is part of τ, so none is left for the family to add.
    family = Normal(0.0)
    hidden_periods = 75
    unscored_periods = MEMORY

    def latents(self, units: int, rng: Generator) -> np.ndarray:
        return rng.integers(8, size=(units, 1)) + rng.normal(0, 0.02, (units, 1))

    def covariates(self, past: Past, shape: tuple[int, ...], rng: Generator) -> np.ndarray:
        mean = 0.02 * _mean(past.x) + 0.05 * _total(past.w)[..., None]
        return mean + equicorrelated(rng, (*shape, 100), sd=np.sqrt(0.3), correlation=0.5)

    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        season = np.sin(len(past) / np.pi)
        return 0.02 * _total(past.w) + season * _covariate_mean(past, x) + 0.02 * _mean(past.y)

    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dose = u[..., 0] * _total(past.w)
        untreated = 0.2 * _covariate_mean(past, x) + 0.1 * dose + 0.1 * _mean(past.y)
        treated = 0.7 * dose + 0.2 * _mean(past.y)
        return untreated, treated - untreated

    def arm_noise(self, past: Past, u: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        dose = u[..., 0] * _total(past.w)
        delta, noise = rng.normal(0, 0.01, (2, 2, *dose.shape))
        untreated, treated = delta * dose + noise
        return untreated, treated
