"""Scores of estimates against a known truth. Arguments hold one value per row, in one order."""

import numpy as np
from numpy.typing import ArrayLike

from cdvae_pyro.errors import SettingError


def _aligned(**values: ArrayLike) -> list[np.ndarray]:
    """The arguments as arrays of one shape. Broadcasting would hide a misplaced column."""
    arrays = {name: np.asarray(value, dtype=float) for name, value in values.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise SettingError(f"A score needs arrays of one shape, not {shapes}.")
    for name, array in arrays.items():
        if array.size == 0 or np.isnan(array).any():
            raise SettingError(f"{name} is empty or has blanks. Select the rows to score first.")
    return list(arrays.values())


def _errors(estimate: ArrayLike, truth: ArrayLike) -> np.ndarray:
    return np.subtract(*_aligned(estimate=estimate, truth=truth))


def ate_error(estimate: ArrayLike, truth: ArrayLike) -> float:
    """ε_ATE: the distance between the mean estimated effect and the mean true effect."""
    return float(abs(_errors(estimate, truth).mean()))


def mae(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Mean absolute error."""
    return float(abs(_errors(estimate, truth)).mean())


def rmse(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Root mean squared error. For effects it is also known as √PEHE."""
    return float(np.sqrt(np.square(_errors(estimate, truth)).mean()))


def excess_error(estimate: ArrayLike, truth: ArrayLike, bayes: ArrayLike) -> float:
    """Mean squared error minus that of the Bayes rule's estimates on the same rows."""
    return rmse(estimate, truth) ** 2 - rmse(bayes, truth) ** 2


def coverage(lower: ArrayLike, upper: ArrayLike, truth: ArrayLike) -> float:
    """The share of intervals that contain the truth, ends included."""
    low, high, value = _aligned(lower=lower, upper=upper, truth=truth)
    return float(((low <= value) & (value <= high)).mean())
