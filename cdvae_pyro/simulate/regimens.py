"""Worlds with a dose, with several arms, and with both at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.kinds import Arms, Dose, Kind, column_of
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.contrasts import OBSERVED, Shift

#: Treatments by column, for each unit or row.
Treatments = dict[str, np.ndarray]


class Study(ABC):
    """A simulated panel with three covariates, three traits u, and a normal outcome::

        y = 0.3 y_t−1 + 0.5 x1 + 0.3 x2 x3 + 0.5 u1 + response(w) + 0.3 response(w_t−1) + 0.5 ε

    where the response in the last term is that of a unit with x = u = 0.

    Attributes
    ----------
    frame : pandas.DataFrame
        ``unit, time``, the treatments, ``outcome, x1, x2, x3``, sorted by unit and then by time.
    latents : numpy.ndarray
        The true u, ``[unit, dim]``.
    """

    kinds: ClassVar[tuple[Kind, ...]]

    def __init__(self, units: int = 1_000, periods: int = 20, seed: int | list[int] = 0) -> None:
        if units < 1 or periods < 1 or np.min(seed) < 0:
            raise SettingError("units and periods must be at least 1, and seed at least 0.")
        rng, self._seed, self._periods = np.random.default_rng(seed), np.ravel(seed), periods
        u, x, y = rng.normal(size=(3, units)), rng.normal(size=(3, units)), np.zeros(units)
        w: Treatments | None = None
        rows, bases = [], []
        for time in range(periods):
            x = 0.6 * x + rng.normal(0, 0.8, x.shape)
            carried = 0 if w is None else self.response(w, 0 * x, 0 * u)
            bases.append(0.3 * y + 0.5 * x[0] + 0.3 * x[1] * x[2] + 0.5 * u[0] + 0.3 * carried)
            w = self.assign(x, y, w, rng)
            y = rng.normal(bases[-1] + self.response(w, x, u), 0.5)
            columns = {"unit": np.arange(units), "time": time, **w, "outcome": y}
            rows.append(pd.DataFrame(columns | {f"x{i + 1}": own for i, own in enumerate(x)}))
        self.frame = pd.concat(rows).sort_values(["unit", "time"], ignore_index=True)
        self.latents, self._base = u.T, np.transpose(bases).ravel()

    @abstractmethod
    def assign(
        self, x: np.ndarray, y: np.ndarray, w: Treatments | None, rng: Generator
    ) -> Treatments:
        """Draw the treatments, from the covariates and the outcome and treatments before."""

    @abstractmethod
    def response(self, w: Treatments, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """What the treatments add to the outcome."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.latents):,} units × {self._periods} periods)"

    @cached_property
    def panel(self) -> Panel:
        """``frame`` as a ``Panel``."""
        roles: dict[str, Any] = {role: role for role in ("unit", "time", "outcome")}
        return Panel(self.frame, **roles, treatment=self.kinds, covariates=["x1", "x2", "x3"])

    def new_units(self, n: int = 500, seed: int = 0) -> Self:
        """Draw ``n`` other units, with other ids."""
        other = type(self)(n, self._periods, [*self._seed.tolist(), 1 + seed])
        other.frame["unit"] += int(self.frame["unit"].max()) + 1
        return other

    def outcome(self, treatment: Any = OBSERVED) -> np.ndarray:
        """Each row's true expected outcome, under a ``treatment`` as ``Fit.predict`` takes it."""
        names, w = list(map(column_of, self.kinds)), {}
        values = treatment if isinstance(treatment, Mapping) else dict.fromkeys(names, treatment)
        for name in names:
            w[name], value = self.frame[name].to_numpy(), values.get(name, OBSERVED)
            if isinstance(value, Shift):
                w[name] = value.times * w[name] + value.by
            elif value != OBSERVED:
                w[name] = np.full(len(self.frame), value)
        x, u = self.frame[["x1", "x2", "x3"]].to_numpy(), self.latents.repeat(self._periods, 0)
        return self._base + self.response(w, x.T, u.T)

    def effect(self, treatment: Any, versus: Any) -> np.ndarray:
        """Each row's true effect."""
        return self.outcome(treatment) - self.outcome(versus)


class Doses(Study):
    """A dose that is often zero and otherwise skewed, and whose response levels off."""

    kinds = (Dose("mg"),)

    def assign(
        self, x: np.ndarray, y: np.ndarray, w: Treatments | None, rng: Generator
    ) -> Treatments:
        before = 0 if w is None else np.log1p(w["mg"]) - 2
        given = rng.random(len(y)) < expit(1.2 + 0.6 * x[0] - 0.2 * y + 0.3 * before)
        return {"mg": given * rng.lognormal(3 + 0.25 * x[0] - 0.08 * y + 0.1 * before, 0.55)}

    def response(self, w: Treatments, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        half = 15 * np.exp(0.3 * u[2])
        return (2.5 + u[1] + 0.8 * np.tanh(x[1])) * w["mg"] / (w["mg"] + half)


class Diets(Study):
    """Four arms, one of them rare, which tend to be kept."""

    kinds = (Arms("diet"),)

    def assign(
        self, x: np.ndarray, y: np.ndarray, w: Treatments | None, rng: Generator
    ) -> Treatments:
        arms = np.array([*"ABCD"])
        odds = np.array([0 * y, 0.6 * x[0] - 0.3, 0.3 * y - 0.5 * x[1] - 0.5, 0.4 * x[2] - 1.8])
        odds += 0 if w is None else 0.7 * (arms[:, None] == w["diet"])
        return {"diet": arms[(odds + rng.gumbel(size=odds.shape)).argmax(0)]}

    def response(self, w: Treatments, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        shared = 1 + 0.7 * u[1] + 0.5 * np.sin(1.5 * x[0])
        gains = [shared, 0.5 * shared + 0.6 * u[2] - 0.4 * abs(x[1]), 0.3 + shared]
        return np.select([w["diet"] == arm for arm in "BCD"], gains, 0.0)


class Combined(Study):
    """A dose with a best amount for each unit, and an on-off aid that interacts with it."""

    kinds = ("aid", Dose("hours"))

    def assign(
        self, x: np.ndarray, y: np.ndarray, w: Treatments | None, rng: Generator
    ) -> Treatments:
        aid = 1 * (rng.random(len(y)) < expit(0.7 * x[1] - 0.2 * y))
        mean = expit(
            0.3 * x[0] + 0.3 * aid - 0.1 * y + (0 if w is None else 0.1 * w["hours"] - 0.5)
        )
        return {"aid": aid, "hours": 10 * rng.beta(5 * mean, 5 * (1 - mean))}

    def response(self, w: Treatments, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        peak = 2 * np.exp(-((w["hours"] - 6 - 0.5 * x[0]) ** 2) / 12)
        personal = 0.2 * u[1] * w["hours"] + w["aid"] * (0.3 + 0.7 * u[2] + 0.1 * w["hours"])
        return peak + personal
