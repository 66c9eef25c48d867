"""Giving a file's text columns their types, by the role of each."""

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.data.numerals import MARKS, Numerals
from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import CODE, NUMBER, TEXT, Cells, is_blank, matches, spell
from cdvae_pyro.panel.clock import MONTH_DOT_YEAR, blame_distinct
from cdvae_pyro.panel.columns import listed, quoted
from cdvae_pyro.panel.dates import names_a_day, parse_dates
from cdvae_pyro.panel.kinds import Arms, column_of
from cdvae_pyro.panel.tables import Table
from cdvae_pyro.panel.units import PLAIN_INTEGER

_FIRST_ROWS = 1_000
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
_GROUPED_INTEGER = (
    "[1-9][0-9]{0,2}(?:(?:[, \u00a0\u202f'][0-9]{3}){1,5}(?:[.,]00?)?|(?:[.][0-9]{3}){1,5},00?)"
)


def type_columns(
    table: Table, separator: str | None, decimal: str | None, notes: list[str]
) -> pd.DataFrame:
    """Return a sheet's columns as numbers where they are numbers, and as text elsewhere.

    A stray word leaves its column as text, for ``Panel`` to point at if the column is in use.
    """
    columns = table.columns
    amounts = [column_of(kind) for kind in columns.kinds if not isinstance(kind, Arms)]
    quantities = (
        columns.time,
        *amounts,
        columns.outcome,
        columns.exposure,
        *columns.design,
        columns.ends,
    )
    ids = [columns.unit]
    if columns.cluster and columns.cluster not in (*quantities, *columns.covariates):
        ids.append(columns.cluster)
    typed = {name: _ids(table.cells(name)) for name in ids}
    texts: dict[str, pd.Series] = {}
    marks: dict[str, set[str]] = {}
    unsettled: dict[str, Numerals] = {}
    remarks: dict[str, list[str]] = {}
    for name in table.frame.columns.drop(ids):
        cells = table.cells(name)
        text, written = _text(cells)
        remarks[name] = _blanks_note(name, text)
        if name == columns.time and matches(written, MONTH_DOT_YEAR).all():
            typed[name] = _strings(text, is_blank(text))
            continue
        typed[name] = _typed(text, text, keep_codes=name not in quantities)
        # Most columns are plain numbers, and their first rows spare the rest a slow scan.
        marks[name] = Numerals(cells, written.head(_FIRST_ROWS)).marks
        if not types.is_numeric_dtype(typed[name]) or (
            (decimal == "," or not marks[name]) and written.str.contains(".", regex=False).any()
        ):
            texts[name], unsettled[name] = text, Numerals(cells, written)
            marks[name] = unsettled[name].marks

    # Columns in use speak first: another may hold version numbers, or lists such as "1,2".
    file_marks = {mark for name in columns.names for mark in marks.get(name, ())}
    file_marks = file_marks or {mark for found in marks.values() for mark in found}
    for name, column in unsettled.items():
        try:
            mark = decimal or _decimal_mark(column, file_marks, separator, remarks[name])
            plain = column.plain(mark, remarks[name]).where(column.text != "", texts[name])
            typed[name] = _typed(plain, texts[name], keep_codes=name not in quantities)
        except PanelError:
            if name in columns.names:
                raise
            typed[name] = _strings(texts[name], is_blank(texts[name]))
    notes.extend(note for name in columns.names for note in remarks.get(name, ()))
    return pd.DataFrame({name: typed[name] for name in table.frame.columns}, copy=False)


def type_dates(table: Table, dayfirst: bool | None, notes: list[str]) -> None:
    """Turn the time and the covariates into datetimes where they are written as full dates."""
    for name in dict.fromkeys([table.columns.time, *table.columns.covariates]):
        cells = table.cells(name)
        if types.infer_dtype(cells.values) != "string":
            continue
        codes, distinct = cells.distinct()
        labels = [spell(label) for label in distinct.tolist()]
        sample = labels[:20]
        if 2 * sum(map(names_a_day, sample)) < max(len(sample), 1):
            continue
        dates = parse_dates(labels, blame_distinct(cells, codes), dayfirst)
        if dates is not None:
            table.frame[name] = dates.take(codes, allow_fill=True, fill_value=pd.NaT)
            shown = next((i for i, date in enumerate(dates) if date.day != date.month), 0)
            notes.append(
                f"Column {name!r} holds dates: {quoted(labels[shown])} is "
                f"{dates[shown].day} {dates[shown].month_name()} {dates[shown].year}."
            )


def _text(cells: Cells) -> tuple[pd.Series, pd.Series]:
    """Return a column as text, and the same with a workbook's own numbers left empty."""
    if cells.values.dtype != object:
        text = _narrow_digits(cells.text())
        return text, text
    values = cells.values.tolist()
    text = _narrow_digits(pd.Series([spell(value) for value in values], dtype=TEXT))
    return text, text.where(np.array([isinstance(value, str) for value in values]), "")


def _narrow_digits(text: pd.Series) -> pd.Series:
    """Respell numbers that were typed in full-width digits, as East Asian keyboards do."""
    wide = matches(text, "[０-９．，－]+")
    return text.mask(wide, text[wide].str.translate(_FULL_WIDTH)) if wide.any() else text


def _blanks_note(name: str, text: pd.Series) -> list[str]:
    spellings = sorted(set(text[is_blank(text)].unique()) - {""})
    return [f"In column {name!r}, {listed(spellings)} was read as blank."] if spellings else []


def _decimal_mark(
    column: Numerals, file_marks: set[str], separator: str | None, notes: list[str]
) -> str:
    """Settle the decimal mark by the column's own cells, or else by the rest of the file."""
    if column.marks:
        return max(MARKS, key=lambda mark: column.only[mark].sum())
    commas, points = column.either_way(","), column.either_way(".")
    if not (commas | points).any():
        return "."
    if len(file_marks) == 1:
        return next(iter(file_marks))
    # Semicolons are the separator of places that write a thousand as 1.000.
    column.cells.refuse(
        commas | points if separator == ";" or file_marks else commas,
        "Nothing shows whether that mark starts decimals or groups thousands. Pass decimal='.' "
        "or decimal=','.",
    )
    if separator != ",":
        notes.append(f"Column {column.cells.name!r} was taken to have decimal points.")
    return "."


def _typed(plain: pd.Series, text: pd.Series, keep_codes: bool) -> pd.Series:
    """Return integers, floats or text, given cells in Python's spelling and as written."""
    blank = is_blank(text)
    if keep_codes and matches(text[text.str.startswith("0")], CODE).any():
        return _strings(text, blank)
    try:
        floats = plain.mask(blank).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        # Among words, numbers such as "5%" may be labels, and keep their spelling.
        numbers = matches(plain, f"(?i:{NUMBER})").sum()
        return _strings(plain if 2 * numbers >= (~blank).sum() else text, blank)
    if (floats == np.round(floats)).all() and matches(plain, "-?[0-9]{1,18}").all():
        return plain.astype("int64[pyarrow]").astype(np.int64)
    return pd.Series(floats)


def _ids(cells: Cells) -> pd.Series:
    text = _text(cells)[0]
    blank = is_blank(text)
    # Programs that keep ids as floats write 13 as 13.0, and spreadsheets 1300 as 1,300.
    if matches(text[~blank], f"(?:{PLAIN_INTEGER})(?:[.,]00?)?|{_GROUPED_INTEGER}").all():
        text = text.str.replace("[.,]00?$|[^-0-9]", "", regex=True)
        if not blank.any():
            return text.astype("int64[pyarrow]").astype(np.int64)
        return _strings(text, blank)
    # Among text ids, NA is Namibia.
    return _strings(text, blank & (text != "NA").to_numpy(bool))


def _strings(text: pd.Series, blank: np.ndarray) -> pd.Series:
    """Return text in the dtype that pandas gives it by default."""
    return text.astype(str).mask(blank)
