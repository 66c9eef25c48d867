"""CSV, TSV and their kin as a grid of text."""

import csv
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from cdvae_pyro.data.headers import HEADER_ROWS, find_header, name_columns
from cdvae_pyro.data.sheet import Sheet, title_note
from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import TEXT

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}

# In order of preference: a table has too little prose for the detector's own ranking, which
# takes a UTF-8 minus sign for three Windows letters.
_ENCODINGS = ["ascii", "utf_8", "utf_32", "utf_16", "cp1252"]
_HEAD_CHARACTERS = 2_000_000


def read_delimited(data: bytes, names: Sequence[str], encoding: str | None) -> Sheet:
    """Split a text file at the separator, and below the line, that yield the given names."""
    text, encoding = _decode(data, encoding)
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    head = list(itertools.islice(io.StringIO(text[:_HEAD_CHARACTERS]), HEADER_ROWS))
    (separator, above, end), header = find_header(_possible_headers(head), names)
    # Under the wrong header every row is ragged, so a missing name must be reported first.
    name_columns(header, names, [])
    notes = [f"Read as {encoding} text, separated by {SEPARATORS[separator]}.", *title_note(above)]

    body = text[sum(map(len, head[:end])) :]
    cells = _split_regular(body, separator, len(header))
    if cells is not None:
        lines = np.arange(len(cells)) + end + 1
    else:
        rows, lines = _split_irregular(body, separator, end)
        cells = _even_out(rows, lines, len(header), notes)
    return Sheet(header, cells, lines, "line", notes, separator)


def _decode(data: bytes, encoding: str | None) -> tuple[str, str]:
    if encoding is not None:
        try:
            return data.decode(encoding), encoding
        except (LookupError, ValueError) as error:
            raise PanelError(f"The file cannot be read as {encoding!r}: {error}.") from error
    fitting = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if found is None or "\0" in str(found)[:4]:
        raise PanelError(
            "The file is not text in a usual encoding. Save it as UTF-8 CSV, or pass encoding=, "
            "such as 'utf-16-le' for UTF-16 without a byte-order mark."
        )
    return str(found), found.encoding


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _possible_headers(head: list[str]) -> Iterator[tuple[tuple[str, int, int], list[str]]]:
    """Yield each way to read a row near the top: its separator, first line and end."""
    # Spaces come last of all, or a title that mentions the columns would pass for the header.
    for separators in (list(SEPARATORS)[:-1], [" "]):
        for start, separator in itertools.product(range(len(head)), separators):
            reader = _reader(head[start:], separator, strict=False)
            try:
                row = next(reader)
            except csv.Error:
                continue
            if separator != " " or not any(other in head[start] for other in ",;\t|"):
                yield (separator, start, start + reader.line_num), row


def _split_regular(body: str, separator: str, width: int) -> pd.DataFrame | None:
    """Split quickly if every line is one full row; otherwise return None."""
    quotes = body.count('"')
    if separator == " " or (quotes and (quotes % 2 or f'{separator} "' in body)):
        return None
    names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != body.count("\n") + (not body.endswith("\n")):
        return None
    return table.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))


def _split_irregular(body: str, separator: str, above: int) -> tuple[list[list[str]], np.ndarray]:
    """Return rows of any length, and the line on which each starts."""
    reader = _reader(io.StringIO(body), separator, strict=True)
    rows, lines = [], [above + 1]
    try:
        for row in reader:
            rows.append(row)
            lines.append(above + reader.line_num + 1)
    except csv.Error as error:
        raise PanelError(
            f"Line {lines[-1]} cannot be split into cells ({error}). Check its quotation marks."
        ) from error
    return rows, np.array(lines[:-1], dtype=np.int64)


def _even_out(
    rows: list[list[str]], lines: np.ndarray, width: int, notes: list[str]
) -> pd.DataFrame:
    """Bring all rows to the header's width, unless that might shift a value."""
    ragged = [index for index, row in enumerate(rows) if len(row) != width]
    long = [index for index in ragged if "".join(rows[index][width:]).strip()]
    short = [i for i in ragged if len(rows[i]) < width and "".join(rows[i][1:]).strip()]
    # Some programs leave off trailing blanks. They do so throughout, and not on just one row.
    trimmed = len(short) > 1 and all(row[-1] for row in rows if len(row) == width and any(row))
    if wrong := long or ([] if trimmed else short):
        mend = "Put quotes around values that hold the separator" if long else "Complete it"
        raise PanelError(
            f"Line {lines[wrong[0]]} has {len(rows[wrong[0]])} cells where the header has "
            f"{width}. {mend}, or remove the line if it is not data."
        )
    if short:
        notes.append(
            f"Rows that end early were filled with blanks: {len(short):,}, first on line "
            f"{lines[short[0]]}."
        )
    for index in ragged:
        rows[index] = (rows[index] + [""] * width)[:width]
    return pd.DataFrame(rows, columns=range(width), dtype=object).astype(TEXT)
