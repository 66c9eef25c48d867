"""Cached cells as figures per method, scenario and measure."""

import pandas as pd

from benchmarks.cache import finished_cells


class Results:
    """Every finished cell, with ``excess_`` beside each ``rmse_`` where the Bayes rule has run."""

    def __init__(self, quick: bool) -> None:
        cells = finished_cells(quick)
        if cells.empty:
            raise SystemExit("No cell has run yet. Start with: python -m benchmarks.table")
        cells = cells.set_index(["method", "scenario", "seed"]).sort_index().select_dtypes("number")
        squared = cells.filter(like="rmse_") ** 2
        bayes = squared[squared.index.get_level_values("method") == "bayes"].droplevel("method")
        excess = squared - bayes.reindex(squared.index.droplevel("method")).to_numpy()
        self._cells = cells.join(excess.rename(columns=lambda name: "excess" + name[4:]))

    def seeds(self, method: str, scenario: str) -> int:
        """How many seeds have run."""
        return int(self._cells.index.droplevel("seed").isin([(method, scenario)]).sum())

    def values(self, method: str, scenario: str, measure: str) -> pd.Series:
        """A measure by seed; empty if it has not been taken."""
        if measure not in self._cells or not self.seeds(method, scenario):
            return pd.Series(dtype=float)
        return self._cells[measure].xs((method, scenario)).dropna()

    def mean(self, method: str, scenario: str, measure: str) -> float:
        """The mean over seeds, or NaN."""
        return float(self.values(method, scenario, measure).mean())

    def ratio(
        self, method: str, other: str, scenario: str, measure: str, theirs: str = ""
    ) -> float:
        """The ratio of two methods' means over the seeds that both have run, or NaN."""
        ours, others = self.values(method, scenario, measure).align(
            self.values(other, scenario, theirs or measure), join="inner"
        )
        return float(ours.mean() / others.mean())
