"""Quantiles of covariates whose standardised values are nearly all alike."""

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.terms.disclosure import blurred, common

#: A column is skewed if its kurtosis is above this; a normal's is 3.
LARGEST_KURTOSIS = 6.0
#: An input with this many values counts as continuous.
MANY_VALUES = 5


def is_continuous(column: Tensor) -> bool:
    """Whether a sample takes many values."""
    return len(column[:: len(column) // 2000 + 1].unique()) >= MANY_VALUES


def skewed_columns(columns: Tensor) -> tuple[int, ...]:
    """Which of these ``(row, column)`` values have a standard deviation that a few of them set."""
    centred = columns.double() - columns.double().mean(0)
    kurtosis = centred.pow(4).mean(0) / centred.square().mean(0).square()
    heavy = (kurtosis > LARGEST_KURTOSIS).nonzero()[:, 0].tolist()
    return tuple(i for i in heavy if is_continuous(columns[:, i]))


def knots(column: Tensor, units: np.ndarray, scores: Tensor) -> Tensor:
    """The quantiles at these normal scores. One that few units have moves, but keeps its rank."""
    values = column.double().numpy()
    places = (torch.special.ndtr(scores) * (len(values) - 1)).round().long().numpy()
    distinct, repeats = np.unique(np.sort(values)[places], return_inverse=True)
    gaps = np.pad(np.diff(distinct), 1, constant_values=1)
    moved = blurred(distinct, np.minimum(gaps[:-1], gaps[1:]))
    held = np.isin(values, distinct)
    exact = np.isin(distinct, common(values[held], units[held]))
    return torch.from_numpy(np.where(exact, distinct, moved)[repeats]).float()
