"""The one test statistic, for scores whose errors are clustered by unit."""

import numpy as np
from numpy.typing import ArrayLike


def z_score(scores: ArrayLike) -> float:
    """How many standard errors the units' mean score is above 0.

    It is at most the root of their number, so a handful of units can show nothing.
    """
    values = np.asarray(scores).astype(np.float64)
    size = np.linalg.norm(values)
    return float(values.sum() / size) if size > 0 else 0.0
