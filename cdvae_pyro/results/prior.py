"""Draws from a model that has seen no outcomes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch

from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.seeding import seeded

#: About how many rows times draws go through the networks at once.
CHUNK_VALUES = 250_000


def prior_outcomes(
    build: Callable[[int], Ensemble], records: Records, draws: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chunks of prior predictive outcomes: positions in the input, and ``(row, draw)`` values.

    Each draw is one member of an ensemble that ``build`` makes, with its parameters redrawn.
    """
    with seeded(seed):
        model = build(draws).model
        model.draw_parameters()
    for index, units in enumerate(records.chunks(max(CHUNK_VALUES // draws, 1))):
        batch, (rows, present) = records.batch(units), records.rows(units)
        with seeded(seed, index), torch.no_grad():
            arm = model.decode(batch).observed
            prior = model.latent.distribution(model.prior, batch.elapsed)
            eta = arm.eta(model.latent.by_row(prior.expand((draws, len(units), 1)).sample()))
            outcomes = model.likelihood.distribution(eta, **arm.predictors).sample()
        yield records.panel.order[rows[present].numpy()], outcomes[:, present].T.numpy()
