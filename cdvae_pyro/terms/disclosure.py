"""Keeping the values of single rows out of what a fit learns, since fits are saved and shared."""

import numpy as np
import pandas as pd

#: A value that this many units have is a fact about the study, and may be kept as it is.
FEWEST_HOLDERS = 3


def common(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The distinct values that several units have, in order."""
    holders = pd.Series(units).groupby(values).nunique()
    return holders.index[holders >= FEWEST_HOLDERS].to_numpy()


def blurred(values: np.ndarray | float, width: np.ndarray | float) -> np.ndarray:
    """The middle of the cell that each value is in, on a grid at most this wide."""
    cell = 2.0 ** np.floor(np.log2(width))
    return (np.floor(values / cell) + 0.5) * cell
