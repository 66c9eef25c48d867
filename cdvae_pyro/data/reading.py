"""From a file on disk to a panel."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cdvae_pyro.data.column_types import type_columns, type_dates
from cdvae_pyro.data.delimited import read_delimited
from cdvae_pyro.data.formats import read_parquet, read_stata, read_workbook
from cdvae_pyro.data.numerals import MARKS
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.columns import Columns
from cdvae_pyro.panel.kinds import Event, Kind, Label
from cdvae_pyro.panel.panel import Panel

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_panel(
    path: str | os.PathLike[str],
    *,
    unit: str,
    time: str,
    treatment: Kind | Sequence[Kind],
    outcome: str | Event,
    covariates: Iterable[str] = (),
    exposure: str | None = None,
    treated: Label | None = None,
    probability: str | float | Mapping[Any, str | float] | None = None,
    available: str | None = None,
    cluster: str | None = None,
    ends: str | None = None,
    event: bool | None = None,
    sheet: str | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Panel:
    """Read a panel from a local CSV, TSV, Excel, Parquet or Stata file.

    The header is the row, and the separator the one, that yields the named columns, whatever
    their spaces and letter case. ``Panel.notes`` lists what was skipped or interpreted.

    Parameters
    ----------
    path : str or path
        The file.
    unit, time, treatment, outcome, covariates, exposure, treated
    probability, available, cluster, ends, event
        As for :class:`Panel`.
    sheet : str, optional
        The name of a workbook's sheet, if several have the columns.
    dayfirst : bool, optional
        Whether 01/02/2020 is in February, if no date in the column shows it.
    decimal : {".", ","}, optional
        The decimal mark, if no number in the file shows it.
    encoding : str, optional
        The encoding of a text file that is neither Unicode nor Windows-1252.

    Raises
    ------
    PanelError
        If the file cannot be read or is ambiguous. The message names the line and the mend.
    """
    columns = Columns.named(
        unit, time, treatment, outcome, covariates, exposure, treated, probability, available,
        cluster, ends, event,
    )  # fmt: skip
    if decimal not in (None, *MARKS):
        raise SettingError(f"decimal= takes '.' or ',', not {decimal!r}.")
    if dayfirst not in (None, True, False):
        raise SettingError(f"dayfirst= takes True or False, not {dayfirst!r}.")
    data = _read_bytes(path)
    suffix = Path(path).suffix.lower()
    # Going by content also reads the text files that some programs export as ".xls".
    workbook = data.startswith(_WORKBOOK_SIGNATURES)
    if sheet is not None and not workbook:
        raise SettingError(f"sheet= is for workbooks, and {os.fspath(path)!r} is not one.")

    notes: list[str] = []
    if suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        table = read_parquet(data, columns, notes)
    elif suffix == ".dta":
        table = read_stata(data, columns, notes)
    else:
        if workbook:
            grid = read_workbook(data, columns.names, sheet)
        else:
            grid = read_delimited(data, columns.names, encoding)
        table, notes = grid.table(columns), grid.notes
        table = replace(table, frame=type_columns(table, grid.separator, decimal, notes))
    type_dates(table, dayfirst, notes)
    return Panel(replace(table, notes=tuple(notes)), **asdict(columns))


def _read_bytes(path: object) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise PanelError(
            f"read_panel takes a path, not a {type(path).__name__}. For a table, use Panel."
        )
    name = os.fspath(path)
    if "://" in name:
        raise PanelError(f"Only local files are read. Download {name!r} first.")
    try:
        file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on "~$a.xlsx")
        if not file.is_file():
            raise PanelError(f"There is no file {name!r}.")
        return file.read_bytes()
    except OSError as error:
        raise PanelError(f"The file {name!r} cannot be read: {error.strerror}.") from error
