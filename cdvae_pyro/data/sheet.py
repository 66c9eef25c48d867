"""The cells under a file's header, and which of their rows are data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from cdvae_pyro.data.headers import name_columns
from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import TEXT, matches
from cdvae_pyro.panel.columns import Columns, loose, quoted
from cdvae_pyro.panel.tables import Table

# "SUM" and "ALL" are left alone, because they are also country and currency codes.
_TOTAL = r"(?i:(grand |sub-? ?)?totals?|average|mean):?|[Ss]um:?"


@dataclass
class Sheet:
    """A grid of cells as the file has them: text, or a workbook's own numbers and dates.

    ``lines`` numbers the rows of ``body``. ``line_word`` is what the format calls them.
    """

    header: Sequence[str]
    body: pd.DataFrame
    lines: np.ndarray
    line_word: str
    notes: list[str] = field(default_factory=list)
    separator: str | None = None

    def table(self, columns: Columns) -> Table:
        """Name the columns, and leave out the rows that hold no data, with a note for each."""
        names = name_columns(self.header, columns.names, self.notes)
        frame = self.body.set_axis(names, axis=1)
        text = {name: frame[name].astype(TEXT).str.strip() for name in names}
        filled = np.stack([(cells != "").to_numpy(bool) for cells in text.values()], axis=1)

        keep = filled.sum(axis=1) > 0
        self._note(~keep & (np.cumsum(keep[::-1])[::-1] > 0), "blank")
        repeats = np.ones_like(keep)
        for name in (columns.unit, columns.time):
            spellings = [name, self.header[names.index(name)].strip()]
            repeats &= text[name].isin(spellings).to_numpy(bool)
        self._note(repeats, "repeating the header")
        keep &= ~repeats
        for row in np.flatnonzero(keep)[::-1]:
            remark = text[names[filled[row].argmax()]].iloc[row]
            if filled[row].sum() > 1 or not _is_remark(remark, text[columns.unit]):
                break
            keep[row] = False
            where = f"{self.line_word} {self.lines[row]}"
            self.notes.append(f"Skipped a remark below the table on {where}: {quoted(remark)}.")

        named = np.array([bool(loose(cell)) for cell in self.header])
        frame = frame.loc[keep, named | filled[keep].any(axis=0)].reset_index(drop=True)
        if len(frame) == 0:
            raise PanelError("The file has a header but no rows.")
        table = Table(frame, columns, self.lines[keep], self.line_word)
        table.cells(columns.unit).refuse(
            matches(text[columns.unit], _TOTAL)[keep],
            "That looks like a row of totals: remove it. If it is a unit, give it another id.",
        )
        return table

    def _note(self, rows: np.ndarray, what: str) -> None:
        if rows.any():
            first = f"{self.line_word} {self.lines[rows.argmax()]}"
            self.notes.append(f"Skipped rows that are {what}: {rows.sum():,}, first on {first}.")


def title_note(rows_above: int) -> list[str]:
    """Return the note for the rows above a header, if there are any."""
    return [f"Skipped title rows above the header: {rows_above}."] if rows_above else []


def _is_remark(text: str, ids: pd.Series) -> bool:
    """Tell a footnote from a row of data of which only the id is left."""
    words = " " in text or (not text[0].isalnum() and not text[-1].isdigit()) or ":" in text
    return words and (ids == text).sum() <= 1
