"""A user's table as a pandas frame of our own, and where its rows came from."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import Cells, spell
from cdvae_pyro.panel.columns import Columns, quoted, unknown_column

_BOXED_NUMBERS = ("integer", "floating", "boolean")


@dataclass(frozen=True)
class Table:
    """A frame with named roles.

    ``lines`` holds each row's number in its file, where ``line_word`` is "line" or "row".
    ``notes`` say how the file was read.
    """

    frame: pd.DataFrame
    columns: Columns
    lines: np.ndarray | None = None
    line_word: str = "row"
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Any, columns: Columns) -> Self:
        """Take a pandas, Polars or Arrow table that has rows and the named columns."""
        frame = _to_pandas(data)
        frame.columns = pd.Index([str(name) for name in frame.columns], name=frame.columns.name)
        if frame.columns.has_duplicates:
            repeated = frame.columns[frame.columns.duplicated()][0]
            raise PanelError(f"Two columns are named {repeated!r}. Rename or drop one.")
        for name in columns.names:
            if name in frame.columns:
                continue
            if list(frame.index.names).count(name) != 1:
                raise unknown_column(name, list(frame.columns))
            frame[name] = frame.index.get_level_values(name)
        if len(frame) == 0:
            raise PanelError("The table has no rows.")
        return cls(frame, columns)

    def cells(self, name: str) -> Cells:
        """Return one column."""
        values = self.frame[name]
        if isinstance(values.dtype, pd.SparseDtype):
            values = values.sparse.to_dense()
        if values.dtype == np.float16:  # pandas cannot index by half floats.
            values = values.astype(np.float32)
        elif isinstance(values.dtype, np.dtype) and not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        elif values.dtype == object and types.infer_dtype(values) in _BOXED_NUMBERS:
            values = values.infer_objects()
        return Cells(name, values, self.locate)

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows at some positions."""
        lines = None if self.lines is None else self.lines[rows]
        return replace(self, frame=self.frame.take(rows), lines=lines)

    def place(self, row: int) -> str:
        """Name the row at a position as the user would look it up."""
        index = self.frame.index
        if self.lines is not None:
            return f"{self.line_word} {self.lines[row]}"
        if index.nlevels == 1 and index.is_unique:
            return f"row {_shown(index[row])}"
        return f"the row at position {row}"

    def locate(self, row: int) -> str:
        """Name the row at a position, with its unit and time."""
        unit, time = (
            f"{name} {_shown(self.frame[name].iloc[row])}"
            for name in (self.columns.unit, self.columns.time)
        )
        return f"{self.place(row)} ({unit}, {time})"


def _shown(value: object) -> str:
    if pd.isna(value) is True or not spell(value):
        return "blank"
    return quoted(spell(value).removesuffix(" 00:00:00"))[1:-1]


def _to_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)  # Copy-on-write shields it from writes to the original.
    if isinstance(data, str | os.PathLike):
        raise PanelError("Panel takes a table. To read a file, use read_panel.")
    if not (hasattr(data, "to_pandas") and hasattr(data, "columns")):
        raise PanelError(
            "Panel takes a pandas or Polars data frame or an Arrow table, and was given a "
            f"{type(data).__name__}."
        )
    try:
        return data.to_pandas()
    except (pa.ArrowException, ValueError) as error:
        raise PanelError(f"The table cannot be converted to pandas: {error}") from error
