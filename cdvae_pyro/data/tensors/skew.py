"""Normal scores for covariates whose standardised values are nearly all alike."""

from __future__ import annotations

import torch
from torch import Tensor

#: A column is skewed if its kurtosis is above this; a normal's is 3.
LARGEST_KURTOSIS = 6.0
#: An input with this many values counts as continuous.
MANY_VALUES = 5
_SCORES = torch.linspace(-2.5, 2.5, 21, dtype=torch.float32)


def is_continuous(column: Tensor) -> bool:
    """Whether a sample takes many values."""
    return len(column[:: len(column) // 2000 + 1].unique()) >= MANY_VALUES


def skewed_columns(columns: Tensor) -> tuple[Tensor, Tensor]:
    """From ``(row, column)`` values, the skewed columns and their ``(skewed, knot)`` quantiles.

    Dividing sales or income by a standard deviation that a few huge values set leaves the rest
    indistinguishable, and whatever they confound unadjusted.
    """
    centred = columns.double() - columns.double().mean(0)
    kurtosis = centred.pow(4).mean(0) / centred.square().mean(0).square()
    heavy = (kurtosis > LARGEST_KURTOSIS).nonzero()[:, 0].tolist()
    skewed = torch.tensor([i for i in heavy if is_continuous(columns[:, i])], dtype=torch.long)
    places = (torch.special.ndtr(_SCORES) * (len(columns) - 1)).round().long()
    return skewed, columns[:, skewed].sort(0).values[places].T.contiguous()


def normal_scores(values: Tensor, quantiles: Tensor) -> Tensor:
    """Interpolate ``(..., skewed)`` values between their quantiles' scores."""
    flat = values.flatten(0, -2).T.contiguous()
    above = torch.searchsorted(quantiles, flat).clamp(1, len(_SCORES) - 1)
    low, high = quantiles.gather(1, above - 1), quantiles.gather(1, above)
    share = ((flat - low) / (high - low)).nan_to_num(0.0).clamp(0, 1)
    return _SCORES[above - 1].lerp(_SCORES[above], share).T.reshape(values.shape)
