"""Rows by the values of one column of a table."""

from typing import Any

import numpy as np
import pandas as pd

from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.columns import unknown_column


def grouped(frame: pd.DataFrame, by: Any, rows: np.ndarray) -> tuple[pd.Index, list[np.ndarray]]:
    """The column's sorted values, and for each its places among these positions in the frame."""
    if not isinstance(by, str):
        raise SettingError(f"by must be the name of one column, not {by!r}.")
    if by not in frame.columns:
        raise unknown_column(by, list(frame.columns))
    codes, labels = pd.factorize(frame[by], sort=True, use_na_sentinel=False)
    bounds = np.cumsum(np.bincount(codes[rows], minlength=len(labels)))[:-1]
    return pd.Index(labels, name=by), np.split(np.argsort(codes[rows], kind="stable"), bounds)
