"""Files that store their own types: workbooks, Parquet and Stata."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from python_calamine import CalamineWorkbook, MergedCellsNotSupported

from cdvae_pyro.data.headers import HEADER_ROWS, find_header, holds, name_columns
from cdvae_pyro.data.sheet import Sheet, title_note
from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import spell
from cdvae_pyro.panel.columns import Columns, listed, loose
from cdvae_pyro.panel.kinds import Arms
from cdvae_pyro.panel.tables import Table


def read_workbook(data: bytes, names: Sequence[str], sheet: str | None) -> Sheet:
    """Return the named sheet, or the only one that has the given columns."""
    with _opening("a workbook"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    titles = [t for t in book.sheet_names if sheet is None or loose(t) == loose(str(sheet))]
    if not titles:
        raise PanelError(f"There is no sheet {sheet!r}. The sheets are {listed(book.sheet_names)}.")
    with _opening("a workbook"):
        grids = {t: _grid(book, t) for t in titles}

    candidates = [
        ((title, above), [spell(cell) for cell in row])
        for title, grid in grids.items()
        for above, row in enumerate(grid[:HEADER_ROWS])
    ]
    fitting = {title: 0 for (title, _), row in candidates if holds(row, names) == len(names)}
    if len(fitting) > 1:
        raise PanelError(
            f"The sheets {listed(list(fitting))} all have these columns. Choose one with sheet=."
        )
    (title, above), header = find_header(candidates, names)
    body = pd.DataFrame(grids[title][above + 1 :], columns=range(len(header)), dtype=object)
    lines = np.arange(len(body)) + above + 2
    return Sheet(header, body, lines, "row", [f"Read the sheet {title!r}.", *title_note(above)])


def _grid(book: CalamineWorkbook, title: str) -> list[list[Any]]:
    """Return a sheet's rows. A cell merged down a column, as ids often are, fills its rows."""
    sheet = book.get_sheet_by_name(title, load_merged_cells=True)
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            for row in grid[top + 1 : bottom + 1]:
                if left == right < len(row):
                    row[left] = grid[top][left]
    return grid


def read_parquet(data: bytes, columns: Columns, notes: list[str]) -> Table:
    """Return a Parquet file's table, with any named index as columns."""
    with _opening("Parquet"):
        frame = pd.read_parquet(io.BytesIO(data))
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    notes.append("Read as Parquet.")
    return _table(frame, columns, notes)


def read_stata(data: bytes, columns: Columns, notes: list[str]) -> Table:
    """Return a Stata file's table.

    Value labels make a covariate categorical, and name arms, if all its values have one. A dose
    keeps its numbers. So do other treatments, if ``treated`` or a reference is none of the labels.
    """
    with (
        _opening("a Stata file"),
        pd.read_stata(io.BytesIO(data), convert_categoricals=False, iterator=True) as reader,
    ):
        frame = reader.read()
        label_sets = list(reader.value_labels().values())
    notes.append("Read as a Stata file.")
    table = _table(frame, columns, notes)
    stored = dict(zip(table.frame.columns, frame.columns, strict=True))

    named = {k.column: k.reference for k in columns.kinds if isinstance(k, Arms)}
    named |= {kind: str(columns.treated) for kind in columns.kinds if isinstance(kind, str)}
    for name in (*named, *columns.covariates):
        codes = table.frame[name].dropna()
        if name == columns.time or not any(codes.isin(list(s)).all() for s in label_sets):
            continue
        labelled = _labelled(data, stored[name])
        if labelled is None:
            continue
        labels = {loose(label) for label in labelled.cat.categories}
        if named.get(name) is None or loose(str(named[name])) in labels:
            table.frame[name] = labelled
            notes.append(f"Column {name!r} was read by its value labels.")
    return table


def _labelled(data: bytes, name: str) -> pd.Series | None:
    """Return a Stata variable's labels, if every value has one."""
    try:
        values = pd.read_stata(io.BytesIO(data), columns=[name], order_categoricals=False)[name]
    except ValueError:  # Two codes share a label, so only the codes tell them apart.
        codes = pd.read_stata(io.BytesIO(data), columns=[name], convert_categoricals=False)[name]
        return codes.map(spell, na_action="ignore").astype("category")
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return None
    return values if types.infer_dtype(values.cat.categories) == "string" else None


def _table(frame: pd.DataFrame, columns: Columns, notes: list[str]) -> Table:
    names = name_columns([str(name) for name in frame.columns], columns.names, notes)
    frame = Table.of(frame.set_axis(names, axis=1).reset_index(drop=True), columns).frame
    return Table(frame, columns, np.arange(len(frame)) + 1)


@contextmanager
def _opening(kind: str) -> Iterator[None]:
    """Report a damaged file, on which the parsers raise errors of almost any type."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise PanelError(f"The file cannot be read as {kind}: {cause}") from error
