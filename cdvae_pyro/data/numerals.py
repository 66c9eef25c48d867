"""Numbers as people write them: decimal commas, grouped thousands, currencies and percents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from cdvae_pyro.panel.cells import Cells, matches

MARKS = {".": "point", ",": "comma"}

_SPACES = " \u00a0\u202f\u2009"
_SYMBOL = "[$€£¥₹%]"


@dataclass(frozen=True)
class Numerals:
    """A column of written numbers. ``text`` is empty where a cell needs no reading."""

    cells: Cells
    text: pd.Series

    @cached_property
    def _bare(self) -> pd.Series:
        """The text without currency or percent signs, and with plain minus signs."""
        text = self.text.str.replace("−", "-").str.replace("–", "-")
        if self.symbols.any():
            text = text.str.replace(f"[{_SPACES}]*{_SYMBOL}[{_SPACES}]*", "", regex=True)
        if text.str.endswith((")", "-")).any():  # Accountants write -5 as (5) or 5-.
            text = text.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)
        return text

    @cached_property
    def symbols(self) -> np.ndarray:
        """Which cells have a currency or percent sign."""
        return self.text.str.contains(_SYMBOL).to_numpy(bool)

    @cached_property
    def readable(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the cells that are numbers under it."""
        return {mark: matches(self._bare, _pattern(mark)) for mark in MARKS}

    @cached_property
    def only(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the cells that are numbers under it alone."""
        point, comma = self.readable["."], self.readable[","]
        return {".": point & ~comma, ",": comma & ~point}

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell can only be read with."""
        return {mark for mark, rows in self.only.items() if rows.any()}

    def either_way(self, sign: str) -> np.ndarray:
        """Return the cells, like 1,234, in which ``sign`` may group thousands or start decimals."""
        has_sign = self._bare.str.contains(sign, regex=False).to_numpy(bool)
        return self.readable["."] & self.readable[","] & has_sign

    def plain(self, mark: str, notes: list[str]) -> pd.Series:
        """Return the text with each number in Python's spelling, and other words as they are."""
        other = "," if mark == "." else "."
        self.cells.refuse(
            self.only[other],
            f"The column is read with a decimal {MARKS[mark]}. Write all its numbers one way, "
            "or pass decimal=.",
        )
        numeric = self.readable[mark]
        digits = self._bare.str.replace(f"[{other}'’{_SPACES}]", "", regex=True)
        if self.either_way(other).any():
            notes.append(f"In column {self.cells.name!r}, a {MARKS[other]} groups thousands.")
        if mark == ",":
            digits = digits.str.replace(",", ".")
            notes.append(f"Column {self.cells.name!r} has decimal commas.")
        if (self.symbols & numeric).any():
            digits = self._apply_symbol(digits, numeric, notes)
        return digits.where(numeric, self.text)

    def _apply_symbol(self, digits: pd.Series, numeric: np.ndarray, notes: list[str]) -> pd.Series:
        signs = self.text.str.extract(f"({_SYMBOL})")[0].fillna("").to_numpy(object)
        sign = signs[(self.symbols & numeric).argmax()]
        # A bare amount among dollars is dollars, but a bare 5 among percents may be 5% or 500%.
        differs = (signs != sign) & ((signs != "") | (sign == "%"))
        self.cells.refuse(numeric & differs, f"Other values are in {sign}. Write all in one unit.")
        if sign != "%":
            notes.append(f"Column {self.cells.name!r} is in {sign}.")
            return digits
        notes.append(f"Percents in column {self.cells.name!r} were read as fractions.")
        return digits + "e-2"


def _pattern(mark: str) -> str:
    group = "[" + ("," if mark == "." else ".") + f"'’{_SPACES}]"
    thousands = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"
    lakhs = f"[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
    whole = f"(?:[0-9]+|{thousands}|{lakhs})"
    return f"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
