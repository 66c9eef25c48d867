"""The strategies that reports show unasked, and the step that they lead with."""

from typing import Any

import pandas as pd

from cdvae_pyro.terms import Encoding
from cdvae_pyro.terms.contrasts import Contrast

#: Where treatment changes, few units keep to one for longer than this.
USUAL_STEPS = 6
#: Two plans, by their names.
Pair = dict[str, Any]


def throughout(contrast: Contrast) -> Pair:
    """Each side of a contrast at every step."""
    sides = zip(contrast.names, contrast.asked.values(), strict=True)
    return {f"{name} throughout": side for name, side in sides}


def usual_horizon(encoding: Encoding, longest: int) -> int | None:
    """How many steps of such plans to show, or None for the whole of the longest record."""
    whole = encoding.fixed or encoding.columns.event or longest <= USUAL_STEPS
    return None if whole else USUAL_STEPS


def headline(table: pd.DataFrame) -> tuple[pd.Series, str]:
    """The last step that the weights answer for, and any warning that there is none."""
    if len(weighted := table[table["model"] == 0]):
        return weighted.iloc[-1], ""
    warning = (
        " This rests on the model's form: too few units follow the plans, or they are unalike."
    )
    return table.iloc[-1], warning
