"""Events that end a unit's record: the outcome itself, or one beside it."""

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import Cells

#: How unlikely it must be that every 1 is a last outcome by chance, if blank rows follow some.
COINCIDENCE = 0.001


def looks_like_event(outcome: np.ndarray, unit: np.ndarray) -> bool:
    """Whether these sorted outcomes are 0 or 1, and only a 0 is ever followed by another."""
    recorded = ~np.isnan(outcome)
    values, last = outcome[recorded], _last(unit[recorded])
    ones = values == 1
    if not ones.any() or last.all() or values[~ones].any() or not last[ones].all():
        return False
    return bool(_last(unit)[outcome == 1].all() or last.mean() ** ones.sum() < COINCIDENCE)


def read_ended(cells: Cells, order: np.ndarray, unit: np.ndarray, advice: str = "") -> np.ndarray:
    """Whether each unit's record ends in this column's event, given how rows sort into units."""
    values = cells.numbers()
    wrong = ~np.isnan(values) & ~np.isin(values, (0, 1))
    cells.refuse(wrong, "Write 1 or yes in the row in which the event happens, and 0 or no before.")
    happens, last = values[order] == 1, _last(unit)
    if len(early := np.flatnonzero(happens & ~last)):
        raise PanelError(
            f"Column {cells.name!r} has an event in {cells.locate(int(order[early[0]]))}, which "
            f"ends the record, yet {cells.locate(int(order[early[0] + 1]))} comes after it. "
            f"Drop the rows after each unit's first event{advice}."
        )
    return happens[last]


def _last(unit: np.ndarray) -> np.ndarray:
    return np.diff(unit, append=-1) != 0
