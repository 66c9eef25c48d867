"""What a method is asked in one cell of the benchmark, and what it answers."""

import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cache import Cell
from benchmarks.worlds import WORLDS, World, for_peers
from cdvae_pyro import simulate

PROB = 0.9
PLAN, VERSUS = [1] * 5, [0] * 5
#: The scenario on which plans, ablations and latents as covariates are compared.
MAIN_SCENARIO = "exponential"
#: The main scenario at other sizes, as units and periods.
RESIZED = {
    "exponential_small": (100, 10),
    "exponential_10x_units": (20_000, 30),
    "exponential_10x_periods": (2_000, 300),
}
QUICK_UNITS, QUICK_PERIODS = 100, 15


@dataclass
class Answers:
    """A method's estimates for the rows of the scored units.

    Effects have the column ``mean``, and may have ``lower``, ``upper`` and ``supported``.
    """

    effects: Mapping[Any, pd.DataFrame]
    outcome: np.ndarray | None = None
    plan: pd.DataFrame | None = None
    #: The average effect's ``estimate`` and ``se``, over the supported rows.
    average: pd.Series | None = None


class Meter:
    """CPU seconds and peak memory, by stage."""

    def __init__(self) -> None:
        self.measured: dict[str, Any] = {}

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the block's CPU time to the stage's, and note the peak memory so far."""
        start = time.process_time()
        yield
        key = f"{stage}_seconds"
        self.measured[key] = self.measured.get(key, 0) + time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.measured[f"{stage}_megabytes"] = peak / (2**20 if sys.platform == "darwin" else 2**10)


class Task(Meter):
    """Units to fit, new units to score, and a record of what was measured on the way."""

    def __init__(self, cell: Cell, peer: bool) -> None:
        super().__init__()
        self.cell, self.seed = cell, cell.seed
        self.wants_plan = cell.scenario == MAIN_SCENARIO
        if cell.scenario in WORLDS:
            frame = WORLDS[cell.scenario](cell.seed)
            self.train = self.test = World(for_peers(frame) if peer else frame)
            return
        name = MAIN_SCENARIO if cell.scenario in RESIZED else cell.scenario
        size = (QUICK_UNITS, QUICK_PERIODS) if cell.quick else RESIZED.get(cell.scenario, ())
        self.train = simulate.SCENARIOS[name](*size, seed=cell.seed)
        self.test = self.train.new_units(QUICK_UNITS if cell.quick else 500)

    def chosen_before(self) -> Any:
        """The settings that this method's search chose on seed 0, for other seeds to reuse."""
        return replace(self.cell, seed=0).read().get("chosen") if self.seed else None


def summarise(draws: np.ndarray) -> pd.DataFrame:
    """Means and central intervals of ``[row, draw]``."""
    lower, upper = np.quantile(draws, [(1 - PROB) / 2, (1 + PROB) / 2], axis=1)
    return pd.DataFrame({"mean": draws.mean(1), "lower": lower, "upper": upper})
