"""Who leaves a panel without an event, and what staying says of a unit's traits."""

from typing import NamedTuple, Self

import numpy as np
import torch

from cdvae_pyro.inference.glm import glm
from cdvae_pyro.queries.strategies.features import Features
from cdvae_pyro.queries.strategies.steps import Steps
from cdvae_pyro.terms import SAMPLE_ROWS


class Dropout(NamedTuple):
    """A logit in each step's own rate, the row's columns and the traits that it shows."""

    #: The chance of leaving after each step.
    hazard: np.ndarray  # (unit, step)
    #: The weights of :attr:`Features.traits`, and then a root of their covariance.
    loadings: np.ndarray  # (column, 1 + direction)

    @classmethod
    def of(cls, steps: Steps, features: Features, ended: np.ndarray) -> Self:
        """Fit to the steps at which a unit could have stayed: not those that an event ``ended``."""
        there, size = steps.rows >= 0, features.traits.shape[1]
        leaves = there & ~np.roll(there, -1, 1)
        free = there & ~ended & (steps.open | ~leaves)
        free[:, -1] = False
        rate = (leaves & free).sum(0) / free.sum(0).clip(min=1)
        free &= (rate > 0) & (rate < 1)
        hazard = np.zeros(there.shape)
        if not free.any():
            return cls(hazard, np.zeros((size, 1)))
        rows, rate = steps.rows[free], rate[free.nonzero()[1]]
        x = np.concatenate([features.at(rows, after=True), features.traits[rows]], 1).clip(-6, 6)
        data = [torch.from_numpy(own) for own in (x, 1.0 * leaves[free], np.log(rate / (1 - rate)))]
        columns, left, offset = (own[:: len(rows) // SAMPLE_ROWS + 1] for own in data)
        weights, root = glm(columns.T, left, offset, torch.sigmoid)
        hazard[free] = (data[0] @ weights[:, 0].double() + data[2]).sigmoid().numpy()
        root = torch.linalg.cholesky_ex(root[-size:] @ root[-size:].T).L
        return cls(hazard, torch.cat([weights[-size:], root], 1).numpy())
