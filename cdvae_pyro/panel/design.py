"""What a study's protocol fixed: where treatment was possible, and with what probability."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.columns import Columns, Probability, listed
from cdvae_pyro.panel.kinds import Arms
from cdvae_pyro.panel.tables import Table
from cdvae_pyro.panel.treatment import arm_key


def arm_chances(probability: Probability, arms: Sequence[str], read: Callable) -> list[Any]:
    """Each arm's probability, from what ``read`` makes of a column's name or a number.

    An arm that is not named has what the others leave.
    """
    named = probability if isinstance(probability, dict) else {arms[1]: probability}
    found = {arm_key(label): read(source) for label, source in named.items()}
    return [found.get(arm_key(label), 1 - sum(found.values())) for label in arms]


def read_design(
    table: Table, treatments: np.ndarray, arms: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """The design's columns in the table's order, once checked against ``(row, column)`` treatments.

    Where treatment was not available its probability is blank, whatever the table holds there.
    """
    columns, found, known = table.columns, {}, ~np.isnan(treatments).all(1)
    unavailable = np.zeros(len(treatments), bool)
    if columns.available is not None:
        cells = table.cells(columns.available)
        values = found[columns.available] = cells.numbers()
        advice = "Write 1 or yes where treatment was possible, and 0 or no where it was not."
        cells.refuse(np.where(np.isnan(values), known, ~np.isin(values, (0, 1))), advice)
        unavailable, named = values == 0, any(isinstance(kind, Arms) for kind in columns.kinds)
        cells.refuse(
            unavailable & np.nan_to_num(treatments).any(1),
            f"Yet that row was treated: its {columns.title} is not {_untreated(columns, arms)}. "
            "Correct one of the two" + ", or the reference= of its Arms" * named + ".",
        )
    if columns.probability is None:
        return found

    def read(source: str | float) -> np.ndarray:
        if not isinstance(source, str):
            return np.full(len(treatments), source)
        cells = table.cells(source)
        values = found[source] = np.where(unavailable, np.nan, cells.numbers())
        wrong = np.where(np.isnan(values), known & ~unavailable, (values < 0) | (values > 1))
        cells.refuse(wrong, "A row's probability of treatment must be a number from 0 to 1.")
        return values

    if isinstance(columns.probability, dict):
        _check_named(columns.probability, arms)
    chances = np.column_stack(arm_chances(columns.probability, arms, read))
    received = chances[np.arange(len(chances)), np.nan_to_num(treatments[:, 0]).astype(int)]
    cells, drawn = table.cells(columns.title), known & ~unavailable
    cells.refuse(
        drawn & ((chances.sum(1) > 1.02) | (chances.min(1) < -0.02)),
        "The probabilities of its arms add up to more than 1 there.",
    )
    cells.refuse(
        drawn & (received < 1e-6),
        f"By probability={columns.probability!r} that had no chance. Correct one of the two.",
    )
    return found


def check_complete(columns: Columns, covariates: dict[str, Any], arms: tuple[str, ...]) -> None:
    """Refuse a training panel whose arms leave probability over. Only new units may lack an arm."""
    if isinstance(named := columns.probability, dict):
        total = sum(arm_chances(named, arms, lambda source: covariates.get(source, source)))
        if np.any(total < 0.98):
            raise PanelError(
                f"The probabilities of the arms {listed(arms, 12)} add up to as little as "
                f"{np.nanmin(total):.3g}, not 1. probability= names {listed(list(named), 12)}."
            )


def _untreated(columns: Columns, arms: tuple[str, ...]) -> str:
    if len(columns.kinds) > 1:
        return "the reference arm, or no dose, throughout"
    return repr(arms[0]) if arms else "0"


def _check_named(probability: dict[str, str | float], arms: tuple[str, ...]) -> None:
    named = set(map(arm_key, probability))
    if len(others := [label for label in arms if arm_key(label) not in named]) > 1:
        raise PanelError(
            f"probability= names {listed(list(probability))}, but not {listed(others)}. Only one "
            "arm may be left out, which then has what the others leave."
        )
