"""Outcome distributions of the generators, in NumPy and apart from the models that they test."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from scipy.special import expit


class Family(ABC):
    """An outcome distribution as a function of its linear predictor η."""

    name: ClassVar[str]

    @abstractmethod
    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected outcome."""

    @abstractmethod
    def sample(self, eta: np.ndarray, rng: Generator) -> np.ndarray:
        """Draw outcomes."""

    @abstractmethod
    def log_likelihood(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The log density of y, up to terms free of η."""

    def contrast(self, base: np.ndarray, lift: np.ndarray) -> np.ndarray:
        """The effect, on the response scale, of adding `lift` to the predictor `base`."""
        return self.mean(base + lift) - self.mean(base)


@dataclass(frozen=True)
class Normal(Family):
    """y ~ N(η, sd²)."""

    sd: float
    name = "normal"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def sample(self, eta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.normal(eta, self.sd)

    def log_likelihood(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (y - eta) ** 2 * (-0.5 / self.sd**2)


class Poisson(Family):
    """y ~ Poisson(exp η)."""

    name = "poisson"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def sample(self, eta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.poisson(self.mean(eta)).astype(float)

    def log_likelihood(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return y * eta - self.mean(eta)


class Bernoulli(Family):
    """y ~ Bernoulli σ(η)."""

    name = "bernoulli"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return expit(eta)

    def sample(self, eta: np.ndarray, rng: Generator) -> np.ndarray:
        return (rng.random(eta.shape) < self.mean(eta)).astype(float)

    def log_likelihood(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return y * eta - np.log1p(np.exp(eta))
