"""Writing a table of results so that a spreadsheet shows it as it is."""

import codecs
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
from pandas.api import types

from cdvae_pyro.atomic import written_whole
from cdvae_pyro.errors import SettingError, StorageError

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a frame's columns, without its index, as CSV, TSV or Parquet.

    The file appears whole or not at all, and replaces any file of that name. In CSV and TSV,
    text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers are
    written in full and blanks as empty cells. Parquet keeps text unchanged.

    Parameters
    ----------
    frame : pandas.DataFrame
    path : str or path
        Ends in ".csv", ".tsv" or ".parquet".

    Raises
    ------
    StorageError
        If the file cannot be written.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (*_SEPARATORS, ".parquet"):
        raise SettingError(f"{str(path)!r} must end in .csv, .tsv or .parquet.")
    with written_whole(path) as file:
        try:
            if suffix == ".parquet":
                _write_parquet(frame, file)
            else:
                _write_delimited(frame, file, _SEPARATORS[suffix])
        except (ValueError, pa.ArrowException) as error:
            raise StorageError(f"{str(path)!r} cannot be written: {error}.") from error


def _write_parquet(frame: pd.DataFrame, file: BinaryIO) -> None:
    frame = frame.rename(columns=str)
    # A Parquet column has one type, so ids such as 13 and "A7" are stored as text.
    mixed = [n for n, values in frame.items() if types.infer_dtype(values).startswith("mixed")]
    frame.astype(dict.fromkeys(mixed, "string")).to_parquet(file, index=False)


def _write_delimited(frame: pd.DataFrame, file: BinaryIO, separator: str) -> None:
    names = [_as_text(str(name)) for name in frame.columns]
    arrays = [_cells(values) for _, values in frame.items()]
    texts = [pa.array(names, pa.string()), *(a for a in arrays if pa.types.is_string(a.type))]
    if any(pa.compute.string_is_ascii(text).false_count for text in texts):
        file.write(codecs.BOM_UTF8)  # Without it, Excel assumes a legacy code page.
    options = pyarrow.csv.WriteOptions(delimiter=separator)
    pyarrow.csv.write_csv(pa.table(arrays, names=names), file, options)


def _cells(values: pd.Series) -> pa.Array:
    if values.dtype.kind in "iufb":
        return pa.array(values, from_pandas=True)
    codes, distinct = pd.factorize(values)
    # The index prints its dates without a time of day if none has one.
    texts = [
        _as_text(text) if not isinstance(value, int | float | np.number) else text
        for value, text in zip(distinct, distinct.astype(str), strict=True)
    ]
    return pa.array(texts, pa.string()).take(pa.array(codes, mask=codes < 0))


def _as_text(text: str) -> str:
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if risky else text
