"""Tumour growth under chemotherapy and radiotherapy (Geng, Paganetti and Grassberger 2017).

The constants and the rule of treatment are those of the benchmark of Lim, Alaa and van der Schaar
(2018). Time is in days and volume in cm³.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, ndtr, ndtri

from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel

#: The diameter at which a patient dies, the volume there, and the volume that growth tends to.
DEADLY = 13.0
LARGEST, CAPACITY = np.pi * DEADLY**3 / 6, np.pi * 30**3 / 6
#: For each stage: its number of patients, the mean and sd of the log diameter, and the largest.
STAGES = np.array(
    [
        (1_432, 1.72, 4.70, 5),
        (128, 1.96, 1.63, 13),
        (1_306, 1.91, 9.40, 13),
        (7_248, 2.76, 6.87, 13),
        (12_840, 3.86, 8.82, 13),
    ]
)
#: How many days past a record's end its noise is drawn, for plans.
LONGEST_PLAN = 10


class Tumour:
    """Patients whose larger tumours are treated more, and whose response was never measured.

    Parameters
    ----------
    units, periods : int
        Patients, and the most days that each is followed.
    seed : int
    confounding : float
        γ, how strongly the recent diameter drives both treatments.
    chance : float, optional
        A constant chance of each treatment in place of that rule.
    first_day : bool
        Whether day 0 may be treated, as in test histories but not in training.

    Attributes
    ----------
    frame : pandas.DataFrame
        ``unit, time, chemo, radio, volume, type``. The row at time t + 1 holds day t's treatments
        and the volume after them. The row at time 0 holds the first volume and blank treatments. A
        record ends with 0 at a cure, or with the largest volume at death.
    latents : numpy.ndarray
        Each patient's α, β and ρ: the response to radiotherapy and chemotherapy, and the growth.
    """

    def __init__(
        self,
        units: int = 10_000,
        periods: int = 59,
        seed: int | list[int] = 0,
        *,
        confounding: float = 2.0,
        chance: float | None = None,
        first_day: bool = False,
    ) -> None:
        if units < 1 or periods < 1 or np.min(seed) < 0:
            raise SettingError("units and periods must be at least 1, and seed at least 0.")
        rng = np.random.default_rng(seed)
        kind, first, self.latents = _patients(units, rng)
        self._noise = rng.normal(0, 0.01, (units, periods + LONGEST_PLAN))
        # By day: the volume at its start, the drug left from earlier days, and its treatments.
        self._volume, self._drug = np.zeros((2, units, periods + 1))
        treated, present = np.full((units, periods + 1, 2), np.nan), np.ones_like(self._drug, bool)
        self._volume[:, 0] = first
        for day in range(periods):
            recent = np.cbrt(6 / np.pi * self._volume[:, max(day - 15, 0) : max(day, 1)]).mean(1)
            rule = expit(confounding / DEADLY * (recent - DEADLY / 2))
            chances = (rule if chance is None else np.full(units, chance)) * (day > 0 or first_day)
            treated[:, day + 1] = both = rng.random((units, 2)) < chances[:, None]
            now = self._volume[:, day], self._drug[:, day]
            volume, self._drug[:, day + 1] = self._grow(np.arange(units), day, *now, *both.T)
            cured = rng.random(units) < np.exp(-5.8e8 * volume.clip(min=0))
            self._volume[:, day + 1] = np.where(cured, 0, volume.clip(max=LARGEST))
            present[:, day + 1] = present[:, day] & (now[0] > 0) & (now[0] < LARGEST)
        unit, time = present.nonzero()
        chemo, radio = treated[present].T
        columns = {"chemo": chemo, "radio": radio, "volume": self._volume[present]}
        self.frame = pd.DataFrame({"unit": unit, "time": time, **columns, "type": kind[unit]})
        self.frame["type"] = self.frame["type"].astype(pd.CategoricalDtype([1, 2, 3]))

    def __repr__(self) -> str:
        return f"Tumour({len(self.latents):,} patients in {len(self.frame):,} rows)"

    @cached_property
    def panel(self) -> Panel:
        """``frame`` as a ``Panel`` with two treatments."""
        roles: dict[str, Any] = {"unit": "unit", "time": "time", "outcome": "volume"}
        return Panel(self.frame, **roles, treatment=["chemo", "radio"], covariates=["type"])

    def volumes(self, rows: ArrayLike, chemo: ArrayLike, radio: ArrayLike) -> np.ndarray:
        """The volumes after some rows, had a plan been followed from there, ``[row, step]``.

        Each day has the noise that it had in fact, and nothing is clipped: a volume may turn
        negative, and is NaN after that.

        Parameters
        ----------
        rows : array_like
            Positions in ``frame``.
        chemo, radio : array_like
            0 or 1, as ``[step]`` or ``[row, step]``.
        """
        unit, day = self.frame[["unit", "time"]].to_numpy()[np.asarray(rows)].T
        plans = np.broadcast_arrays(np.atleast_2d(chemo), np.atleast_2d(radio))
        if plans[0].shape[1] > LONGEST_PLAN:
            raise SettingError(f"A plan may have at most {LONGEST_PLAN} steps.")
        volume, drug, found = self._volume[unit, day], self._drug[unit, day], []
        for step, both in enumerate(zip(plans[0].T, plans[1].T, strict=True)):
            volume = np.where(volume < 0, np.nan, volume)
            volume, drug = self._grow(unit, day + step, volume, drug, *both)
            found.append(volume)
        return np.column_stack(found)

    def _grow(
        self,
        unit: np.ndarray,
        day: np.ndarray | int,
        volume: np.ndarray,
        drug: np.ndarray,
        chemo: np.ndarray,
        radio: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        (alpha, beta, rho), drug = self.latents[unit].T, drug / 2 + 5 * chemo
        growth = rho * np.log(CAPACITY / volume.clip(min=1e-300)) + self._noise[unit, day]
        return volume * (1 + growth - beta * drug - 2.4 * alpha * radio), drug


def _patients(units: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each patient's type, first volume, and α, β and ρ."""
    _, mean, sd, upper = rng.choice(STAGES, units, p=STAGES[:, 0] / STAGES[:, 0].sum()).T
    ends = (ndtr((np.log(bound) - mean) / sd) for bound in (0.3, upper))
    diameter = np.exp(mean + sd * ndtri(rng.uniform(*ends)))
    kind, pairs = rng.integers(1, 4, units), np.empty((0, 2))
    while len(pairs) < units:
        normal = rng.multivariate_normal(
            [0, 0], [[1, 0.87], [0.87, 1]], 3 * units, method="cholesky"
        )
        drawn = [0.0398, 7e-5] + normal * [0.168, 7.23e-3]
        pairs = np.vstack([pairs, drawn[(drawn > 0).all(1)]])
    alpha, rho = pairs[:units].T
    beta = rng.normal(0.028, 0.0007, units) + 0.0028 * (kind == 3)
    latents = np.column_stack([alpha + 0.00398 * (kind == 1), beta, rho])
    return kind, np.pi * diameter**3 / 6, latents
