"""A covariate column as numbers or as categories."""

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import CODE, NUMBER, Cells, is_blank, matches, spell
from cdvae_pyro.panel.clock import in_days, is_temporal
from cdvae_pyro.panel.limits import MAX_LEVELS

#: Numbers with separators, a currency or a percent sign: never to be taken for categories.
_DRESSED_NUMBER = r"[-+−($€£¥ ]*[0-9][0-9.,'’ ]*[%$€£¥) ]*"


def read_covariate(cells: Cells) -> np.ndarray | pd.Categorical:
    """Return floats with NaN for blanks, or a categorical with sorted text categories."""
    values = cells.values
    if isinstance(values.dtype, pd.CategoricalDtype):
        return _categories(cells)
    if types.is_numeric_dtype(values):
        return cells.numbers()

    codes, distinct = cells.distinct()
    if is_temporal(distinct):
        return np.append(in_days(distinct), np.nan)[codes]
    text = cells.text().str.lower()
    filled = ~is_blank(text)
    numeric = matches(text, f"{NUMBER}|true|false|{_DRESSED_NUMBER}")
    words = filled & ~numeric
    if not words.any():
        return _categories(cells) if matches(text, CODE).any() else cells.numbers()
    if numeric.sum() >= words.sum() or text[numeric].nunique() > text[words].nunique():
        cells.refuse(
            words,
            "Its other values are numbers: correct this one or leave it blank. If they are all "
            "categories, give the column the dtype 'category', or write them as words.",
        )
    return _categories(cells)


def _categories(cells: Cells) -> pd.Categorical:
    codes, distinct = cells.distinct()
    texts = [spell(value) for value in distinct.tolist()]
    levels = sorted(set(texts) - {""})
    if len(levels) > MAX_LEVELS:
        raise PanelError(
            f"Covariate {cells.name!r} has {len(levels):,} categories; the limit is "
            f"{MAX_LEVELS}. Merge the rare ones, or leave the column out."
        )
    position = {level: index for index, level in enumerate(levels)}
    # The last entry serves the code -1 of missing cells.
    recoded = np.array([position.get(text, -1) for text in [*texts, ""]], dtype=np.int16)
    return pd.Categorical.from_codes(recoded[codes], pd.Index(levels, dtype=object))
