"""What every generator shares: the record of the past, and one period's step forward.

Arrays broadcast over leading dimensions that end in ``unit``. Covariates and latents have one
more dimension on the right. The same equations therefore simulate a panel (``[unit]``), roll
plans forward (``[draw, unit]``) and weigh candidate latents (``[particle, unit]``).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from cdvae_pyro.simulate.families import Family

#: The most periods that any world looks back at covariates.
MEMORY = 10


def lag(series: Sequence[np.ndarray], periods: int = 1) -> np.ndarray:
    """The value so many periods ago, or 0 before the first period."""
    return series[-periods] if periods <= len(series) else np.zeros(())


def equicorrelated(
    rng: Generator, shape: tuple[int, ...], sd: float, correlation: float
) -> np.ndarray:
    """Normal noise whose entries along the last dimension share one correlation."""
    noise = rng.normal(0, sd * np.sqrt(1 - correlation), shape)
    noise += rng.normal(0, sd * np.sqrt(correlation), (*shape[:-1], 1))
    return noise


@dataclass(frozen=True)
class Past:
    """Covariates ``x``, treatments ``w`` and outcomes ``y`` so far, one array per period."""

    x: tuple[np.ndarray, ...] = ()
    w: tuple[np.ndarray, ...] = ()
    y: tuple[np.ndarray, ...] = ()

    def __len__(self) -> int:
        return len(self.y)

    def before(self, period: int) -> Past:
        """The record as it stood at the start of a period."""
        return Past(self.x[:period], self.w[:period], self.y[:period])

    def of(self, units: slice) -> Past:
        """The record of some of the units."""
        return Past(*(tuple(row[units] for row in series) for series in (self.x, self.w, self.y)))


@dataclass(frozen=True)
class Step:
    """The state after one period, and the truth about that period."""

    past: Past
    latents: np.ndarray
    effect: np.ndarray
    expected_effect: np.ndarray
    expected_outcome: np.ndarray


@dataclass(frozen=True)
class World(ABC):
    """The structural equations of a scenario. The ``seed`` fixes whatever all its units share."""

    seed: int = 0
    family: ClassVar[Family]
    #: Periods that run before the panel's first row.
    hidden_periods: ClassVar[int] = 0
    #: The panel's first periods, whose effects depend on treatments that it does not show.
    unscored_periods: ClassVar[int] = 0

    @abstractmethod
    def latents(self, units: int, rng: Generator) -> np.ndarray:
        """Draw u from its prior, ``[unit, dim]``."""

    def drift(self, u: np.ndarray, rng: Generator) -> np.ndarray:
        """Carry u into the next period."""
        return u

    @abstractmethod
    def covariates(self, past: Past, shape: tuple[int, ...], rng: Generator) -> np.ndarray:
        """Draw x_t, ``[*shape, covariate]``."""

    @abstractmethod
    def log_odds(self, past: Past, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The log odds of treatment."""

    @abstractmethod
    def predictor(self, past: Past, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outcome's linear predictor when untreated, and what treatment adds to it."""

    def arm_noise(self, past: Past, u: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Noise of mean zero that enters the untreated and the treated predictor separately."""
        return np.zeros(()), np.zeros(())

    def step(
        self, past: Past, u: np.ndarray, rng: Generator, treatment: np.ndarray | None = None
    ) -> Step:
        """Run one period, under the world's own treatment rule unless `treatment` is given."""
        shape = u.shape[:-1]
        u = self.drift(u, rng)
        x = self.covariates(past, shape, rng)
        if treatment is None:
            treatment = rng.random(shape) < expit(self.log_odds(past, x, u))
        w = treatment.astype(float)
        base, lift = self.predictor(past, x, u)
        noise0, noise1 = self.arm_noise(past, u, rng)
        y = self.family.sample(base + w * lift + np.where(w, noise1, noise0), rng)
        expected_effect = self.family.contrast(base, lift)
        return Step(
            past=Past((*past.x, x), (*past.w, w), (*past.y, y)),
            latents=u,
            effect=expected_effect + noise1 - noise0,
            expected_effect=expected_effect,
            expected_outcome=self.family.mean(base + w * lift),
        )
