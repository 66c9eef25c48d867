"""Covariates as standardised numeric columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.disclosure import FEWEST_HOLDERS, blurred

#: Indicators are divided by no less than this, so that a rare level is not a huge input.
SMALLEST_INDICATOR_SCALE = 0.25


def carry_forward(values: np.ndarray, panel: Panel) -> np.ndarray:
    """Fill each blank with the unit's latest earlier value; leading blanks stay blank."""
    known = ~np.isnan(values)
    if known.all():
        return values
    known[panel.starts[:-1]] = True
    return values[np.maximum.accumulate(np.where(known, np.arange(len(values)), 0))]


@dataclass(frozen=True)
class Covariate:
    """How one covariate becomes columns.

    A number gives one column and a categorical one for each level after the first. A covariate
    that had blanks in training gives one more, which flags them.
    """

    name: str
    levels: tuple[str, ...] | None
    flagged: bool
    #: Whether it ever changes within a unit.
    varies: bool
    #: One entry per column: ``column = (value - centre) / scale``.
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    #: Whether the levels were numbers in the user's table.
    numbered: bool = False

    @classmethod
    def learn(cls, panel: Panel, name: str) -> Self:
        """Read levels and scales off a training panel."""
        given = panel.covariates[name]
        levels = None
        if isinstance(given, pd.Categorical):
            levels = tuple(given.remove_unused_categories().categories)
        values = _as_numbers(panel, name, levels)
        blank = np.isnan(values)
        if blank.all():
            raise PanelError(f"Covariate {name!r} is blank in every row. Leave it out.")
        changed = np.abs(np.diff(carry_forward(values, panel))) > 0
        changed[panel.starts[1:-1] - 1] = False

        known = values[~blank]
        if levels is None:
            centre = [float(known.mean(dtype=np.float64))]
            scale = [float(known.std(dtype=np.float64)) if known.min() < known.max() else 1.0]
            if ((known == 0) | (known == 1)).all():
                scale = [max(scale[0], SMALLEST_INDICATOR_SCALE)]
            elif _holders(known, panel.unit_of_row[~blank]) < min(FEWEST_HOLDERS, panel.n_units):
                # Exact moments would give their values away.
                scale = [float(blurred(scale[0], scale[0]))]
                centre = [float(blurred(centre[0], max(scale[0], abs(centre[0]) / 8)))]
        else:
            centre = list(np.bincount(known.astype(int), minlength=len(levels))[1:] / known.size)
            scale = [max(np.sqrt(p * (1 - p)), SMALLEST_INDICATOR_SCALE) for p in centre]
        # A simulated row has no blanks, and the design's would only repeat where none is treated.
        if flagged := bool(blank.any()) and name not in panel.columns.design:
            centre, scale = [*centre, 0.0], [*scale, 1.0]
        return cls(
            name,
            levels,
            flagged,
            bool(changed.any()),
            tuple(map(float, centre)),
            tuple(map(float, scale)),
            levels is not None and _has_numbered_levels(panel.frame[name]),
        )

    @property
    def labels(self) -> list[str]:
        """The name of each column."""
        values = [self.name]
        if self.levels is not None:
            values = [f"{self.name}[{level}]" for level in self.levels[1:]]
        return [*values, f"{self.name} is blank"] if self.flagged else values

    @property
    def width(self) -> int:
        """The number of columns that hold the value, without the flag."""
        return len(self.centre) - self.flagged

    def columns(self, panel: Panel) -> np.ndarray:
        """The columns for every row of a panel, ``(row, column)``."""
        given = _as_numbers(panel, self.name, self.levels)
        columns = self.standardise(carry_forward(given, panel))
        return np.column_stack([columns, np.isnan(given)]) if self.flagged else columns

    def raw(self, columns: Tensor) -> Tensor:
        """Value columns in the covariate's own units, or as indicators."""
        centre, scale = self._affine()
        return centre + scale * columns

    def scaled(self, raw: Tensor) -> Tensor:
        """The inverse of :meth:`raw`."""
        centre, scale = self._affine()
        return ((raw - centre) / scale).float()

    def _affine(self) -> Tensor:
        return torch.tensor([self.centre, self.scale], dtype=torch.float64)[:, : self.width]

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Turn numbers, or positions of levels, into value columns. A blank is the mean."""
        values = values.astype(np.float64)[..., None]
        raw = values if self.levels is None else values == np.arange(1, len(self.levels))
        return np.where(np.isnan(values), 0, self.scaled(torch.from_numpy(raw).double()).numpy())


def _holders(values: np.ndarray, units: np.ndarray) -> int:
    """How many units have anything but the usual value."""
    others = units[values != np.median(values[:: len(values) // 1000 + 1])]
    return int(np.count_nonzero(np.diff(others))) + 1


def _has_numbered_levels(column: pd.Series) -> bool:
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return categorical and column.cat.categories.dtype.kind in "iuf"


def _as_numbers(panel: Panel, name: str, levels: tuple[str, ...] | None) -> np.ndarray:
    """A numeric covariate as it is, a categorical as positions in ``levels``; NaN where blank."""
    given = panel.covariates[name]
    if levels is None:
        if isinstance(given, pd.Categorical):
            if (given.codes < 0).all():
                return np.full(len(given), np.nan)
            raise PanelError(f"Covariate {name!r} held numbers in training but holds text here.")
        return given
    if not isinstance(given, pd.Categorical):
        given = pd.Categorical(given).rename_categories(lambda value: f"{value:.15g}")
    codes = given.set_categories(list(levels)).codes
    unseen = (codes < 0) & (given.codes >= 0)
    if unseen.any():
        row = int(unseen.argmax())
        raise PanelError(
            f"Covariate {name!r} is {given[row]!r} in {panel.where(row)}, a level that the fit "
            "never saw. Recode it as a known level, leave it blank, or fit again."
        )
    return np.where(codes < 0, np.nan, codes)
