"""One column's cells as text or as numbers, with errors that point at a row."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.columns import quoted

TEXT = "string[pyarrow]"

#: Spellings of a blank, in lower case. "None" and "-" are absent: they often mean zero.
BLANKS = ("", ".", "..", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n")

#: Spellings of a truth value, in lower case.
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}

NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"

#: Digits that keep a leading zero are a code, not a quantity.
CODE = r"0[0-9]+"


@dataclass(frozen=True)
class Cells:
    """A column in the table's row order. ``locate`` describes a row, given its position."""

    name: str
    values: pd.Series
    locate: Callable[[int], str]

    def error(self, row: int, problem: str) -> PanelError:
        """Return an error that names this column, a row and what it holds."""
        value = self.values.iloc[row]
        blank = (types.is_scalar(value) and pd.isna(value)) or not str(value).strip()
        held = "is blank" if blank else f"holds {quoted(value)}"
        return PanelError(f"Column {self.name!r} {held} in {self.locate(row)}. {problem}")

    def refuse(self, rows: np.ndarray, problem: str) -> None:
        """Raise an error about the first row of the mask ``rows``, if it has any."""
        if rows.any():
            raise self.error(int(rows.argmax()), problem)

    def distinct(self) -> tuple[np.ndarray, pd.Index]:
        """Return each row's position among the distinct values (-1 if missing), and those."""
        try:
            codes, values = pd.factorize(self.values)
        except (TypeError, NotImplementedError, UnicodeError) as error:
            raise self._not_plain() from error
        if isinstance(values, pd.CategoricalIndex):
            values = values.categories.take(values.codes)
        return codes, values

    def text(self) -> pd.Series:
        """Return the cells as text without outer spaces; missing cells are empty."""
        try:
            return self.values.astype(TEXT).fillna("").str.strip()
        except (TypeError, ValueError, NotImplementedError) as error:
            raise self._not_plain() from error

    def numbers(self, advice: str = "") -> np.ndarray:
        """Return the cells as finite floats, NaN where blank. Float32 stays float32.

        The result may be a read-only view of the table. ``advice`` ends the refusal of a word.
        """
        values = self.values
        if types.is_numeric_dtype(values) and not types.is_complex_dtype(values):
            single = getattr(values.dtype, "numpy_dtype", values.dtype) == np.float32
            numbers = values.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
        else:
            numbers, words = parse_numbers(self.text())
            self.refuse(
                words, f"That is not a number: correct it, or leave the cell blank.{advice}"
            )
        self.refuse(np.isinf(numbers), "Values must be finite: correct it, or leave it blank.")
        return numbers

    def _not_plain(self) -> PanelError:
        return PanelError(
            f"Column {self.name!r} holds values that are not plain numbers, dates or text, "
            "such as lists. Put one value in each cell."
        )


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Return which cells match a pattern in full."""
    return text.str.fullmatch(f"(?:{pattern})").to_numpy(bool, na_value=False)


def is_blank(text: pd.Series) -> np.ndarray:
    """Return which cells spell a blank."""
    blank = (text.str.len() <= max(map(len, BLANKS))).to_numpy(bool, copy=True)
    blank[blank] = text[blank].str.lower().isin(BLANKS).to_numpy(bool)
    return blank


def parse_numbers(text: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers and truth values in some text, and a mask of the other words."""
    text = text.str.lower()
    numeric = matches(text, NUMBER)
    numbers = np.full(len(text), np.nan)
    numbers[numeric] = text[numeric].astype("float64[pyarrow]").to_numpy(float)
    rest = text[~numeric]
    # Among quantities, a "no" or an "n" is a stray word and not a zero.
    if np.isin(numbers[numeric], (0, 1)).all():
        numbers[~numeric] = rest.map(FLAGS).to_numpy(float, na_value=np.nan)
    words = np.isnan(numbers)
    words[~numeric] &= ~is_blank(rest)
    return numbers, words


def spell(value: object) -> str:
    """Return a value's text, such that 13, 13.0 and "13" agree."""
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return str(value).strip()
