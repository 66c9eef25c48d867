"""What a model needs to know about a kind of treatment."""

from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from msgspec import Struct
from torch import Tensor

from cdvae_pyro.errors import SettingError


class Binary(Struct, frozen=True, tag=True):
    """A treatment that is given or not. Models reach a treatment only through these methods."""

    #: The name of each arm, the reference first. A treatment's value is its place among them.
    labels: tuple[str, ...]
    #: The mean of :meth:`basis` in training.
    centre: tuple[float, ...]

    @property
    def values(self) -> tuple[float, ...]:
        """The value of each arm."""
        return tuple(map(float, range(len(self.labels))))

    @property
    def contrast(self) -> tuple[float, float]:
        """The values that an effect compares: the first against the second."""
        return 1.0, 0.0

    def basis(self, treatment: Tensor) -> Tensor:
        """φ(w), ``(..., basis)``, in which the outcome's predictor is linear. A blank stays NaN."""
        return treatment[..., None]

    def code(self, treatment: Tensor) -> Tensor:
        """The basis as later rows remember it: from −1 to 1, and 0 for a blank."""
        return (2 * self.basis(treatment) - 1).nan_to_num()

    def distribution(self, predictor: Tensor) -> dist.TorchDistribution:
        """The treatment's distribution, from an assignment's ``(..., basis)`` predictor."""
        # A simulated history may have overflowed, and a sampler would refuse the NaN.
        return dist.Bernoulli(logits=predictor[..., 0].nan_to_num(), validate_args=False)

    def predictor(self, mean: Tensor) -> Tensor:
        """The predictor under which the basis has this mean."""
        return mean.logit(eps=1e-7)

    def mean(self, predictor: Tensor) -> Tensor:
        """The inverse of :meth:`predictor`."""
        return predictor.sigmoid()

    def log_odds(self, predictor: Tensor) -> Tensor:
        """The log odds of each arm, ``(..., arm)``."""
        return torch.cat([-predictor, predictor], -1)

    def read(self, name: str, values: Any) -> Tensor:
        """Check that a user's values are treatments."""
        values = np.asarray(values)
        numbers = values.dtype.kind in "biufO" and not pd.isna(values).any()
        if not numbers or not np.isin(values, self.values).all():
            raise SettingError(f"{name} must hold only 0 (untreated) and 1 (treated).")
        return torch.from_numpy(values.astype(np.float32))


#: Every kind of treatment.
Treatment = Binary


def arms(code: Tensor) -> Tensor:
    """Which arm each coded treatment is in, ``(..., arm)``. A blank is in none."""
    return torch.cat([(code < 0).all(-1, keepdim=True), code > 0], -1)
