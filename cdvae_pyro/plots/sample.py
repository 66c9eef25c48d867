"""The part of a panel that a plot shows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from cdvae_pyro.errors import SettingError
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.draws import Draws

#: A plot shows at most this many units, and stops adding units at this many rows.
MOST_UNITS, MOST_ROWS = 2_000, 20_000


@dataclass(frozen=True)
class Sample:
    """Some or all of a panel's units. Arrays follow the panel's sorted rows."""

    panel: Panel
    #: How many units the whole panel has.
    units: int

    @classmethod
    def of(cls, fit: Fit, data: Any) -> Self:
        """Choose units by the hash of their ids, so that every plot shows the same ones."""
        panel = fit.panel(data)
        chosen = panel.sample(MOST_ROWS)[:MOST_UNITS]
        whole = len(chosen) == panel.n_units
        return cls(panel if whole else panel.select(panel.units[chosen]), panel.n_units)

    def title(self, text: str) -> str:
        """A title that says so if units were left out."""
        shown = self.panel.n_units
        return (
            text if shown == self.units else f"{text} (sample of {shown:,} of {self.units:,} units)"
        )

    def column(self, name: str) -> np.ndarray | pd.Categorical:
        """Any column of the table, as numbers or as categories."""
        panel = self.panel
        read = {**panel.covariates, panel.columns.outcome: panel.outcome}
        if panel.time_kind == "number":
            read[panel.columns.time] = panel.clock
        if not isinstance(name, str) or (name not in read and name not in panel.frame):
            raise SettingError(
                f"The panel has no column {name!r}. Its covariates are {list(panel.covariates)}."
            )
        if name in read:
            return read[name]
        values = panel.frame[name].iloc[panel.order]
        if values.dtype.kind in "iuf":
            numbers = values.to_numpy(float, na_value=np.nan)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        return pd.Categorical(values)

    def values(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """A result's ``(row, draw)`` values, and which rows are supported."""
        return draws.draws.to_numpy().T[self.panel.order], draws.supported[self.panel.order]

    def unit_means(self, values: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's mean of ``(row, n)`` values over its counted rows, and whether it has any.

        A unit with none gets the mean over all its rows.
        """
        starts = self.panel.starts[:-1]
        has_any = np.logical_or.reduceat(counted, starts)
        weights = (counted | ~np.repeat(has_any, self.panel.lengths))[:, None].astype(float)
        return np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts), has_any


def commonest(values: pd.Categorical, most: int) -> tuple[np.ndarray, list[str]]:
    """Codes and names of at most this many groups. The rarest levels share one; blanks get −1."""
    values = values.remove_unused_categories()
    codes, names = np.asarray(values.codes, int), [str(name) for name in values.categories]
    if len(names) <= most:
        return codes, names
    kept = np.sort(np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[: most - 1])
    group = np.full(len(names), most - 1)
    group[kept] = np.arange(most - 1)
    others = f"{len(names) - len(kept):,} others"
    return np.where(codes < 0, -1, group[codes]), [*(names[i] for i in kept), others]
