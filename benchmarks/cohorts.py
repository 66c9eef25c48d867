"""Studies that follow units from entry, whose truth under a plan comes from running them again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit


def cohort(
    seed: int,
    units: int = 1_000,
    plan: int | Callable | None = None,
    *,
    outcome: str = "linear",
    leaving: str = "",
    periods: int = 6,
) -> pd.DataFrame:
    """Treatment lowers a marker x, which drives later treatment, the outcome and dropout.

    The ``outcome`` is ``"linear"``, with no lasting traits; ``"bent"``, which is nonlinear;
    ``"personal"``, with a level and a response; or an ``"event"``. Units are ``leaving`` by their
    ``"history"`` or their ``"traits"``, or by ``"death"``, which follows both and goes on under a
    ``plan``. That is one treatment throughout, or a function of x.
    """
    rng, rows = np.random.default_rng(seed), []
    u, x = rng.normal(size=(2, units)), rng.normal(size=units)
    w, y, there = np.zeros(units), np.zeros(units), np.ones(units, bool)
    for time in range(periods):
        x = 0.6 * x - 0.5 * w + rng.normal(0, 0.8, units)
        natural = rng.random(units) < expit(x + 2.5 * w - 1 + (time == 0))
        w = 1.0 * natural if plan is None else 0 * x + (plan(x) if callable(plan) else plan)
        noise, coins = rng.normal(size=units), rng.random((2, units))
        y = {
            "linear": 0.3 * y + 0.6 * x - 0.4 * w + noise,
            "bent": 0.3 * y + 0.6 * x - w * x**2 / 2 + noise,
            "personal": 0.3 * y + 0.6 * x + 0.7 * u[0] + w * (0.6 * u[1] - 0.4) + noise,
            "event": 1.0 * (coins[0] < expit(0.7 * x - 0.4 * w + 0.5 * u[0] - 2.5)),
        }[outcome]
        odds = {"": -np.inf, "history": 0.8 * (x if outcome == "event" else y) - w / 2 - 2}
        odds |= {"traits": u[0] + w * u[1] - 2, "death": 0.8 * u[0] + 0.3 * y - w / 2 - 2.5}
        leaves = (coins[1] < expit(odds[leaving])) & (plan is None or leaving == "death")
        columns = {"unit": np.arange(units), "time": time, "treatment": w, "outcome": y, "x1": x}
        rows.append(
            pd.DataFrame(columns | {"died": 1 * leaves} if leaving == "death" else columns)[there]
        )
        there = there & ~leaves & ((y == 0) | (outcome != "event"))
    return pd.concat(rows).sort_values(["unit", "time"], ignore_index=True)


def truth(plan: int | Callable, column: str = "outcome", **world: Any) -> np.ndarray:
    """A :func:`cohort`'s mean outcome at each step under a plan or, for an event, its risk."""
    steps = cohort(10_000, 200_000, plan, **world).groupby("time")[column]
    risk = column == "died" or world.get("outcome") == "event"
    return (steps.sum().cumsum() / 200_000 if risk else steps.mean()).to_numpy()


def districts(seed: int, count: int, size: int = 20, personal: float = 0.0) -> pd.DataFrame:
    """A district is treated as one in each of six periods, and its units share a level and shocks.

    The effect is 0.3, plus ``personal`` times a trait.
    """
    rng, units = np.random.default_rng(seed), count * size
    district, time = np.indices((count, size, 6))[[0, 2]].reshape(2, -1)
    unit, x = np.arange(units).repeat(6), rng.normal(size=6 * units)
    w = (rng.random((count, 6)) < 0.5)[district, time]
    shared = (rng.normal(0, 0.7, (count, 6)) + rng.normal(0, 0.4, (count, 1)))[district, time]
    level, response = rng.normal(size=(2, units))[:, unit]
    effect = 0.3 + personal * response
    y = x + shared + 0.5 * level + w * effect + rng.normal(0, 0.5, len(x))
    columns = {"unit": unit, "time": time, "treatment": 1 * w, "outcome": y, "x1": x}
    return pd.DataFrame(columns | {"district": district, "effect": effect})
