"""The posterior of each unit's adjustment variables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from cdvae_pyro.arguments import check_prob, check_size
from cdvae_pyro.queries.draws import STATISTICS, row_labels, summarise
from cdvae_pyro.queries.posterior import CHUNK_VALUES, Posterior
from cdvae_pyro.terms import Records

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, repr=False)
class Latents:
    """Draws of u given each unit's whole record, in the axes of the first member.

    The axes have no meaning of their own, and those that the data do not need keep their prior.

    Attributes
    ----------
    rows : pandas.DataFrame
        Each ``unit`` or, for a drifting u, each ``unit`` and ``time`` in the input's row order.
    values : ``(row, dim, draw)``
    """

    rows: pd.DataFrame
    values: np.ndarray

    @classmethod
    @torch.no_grad()
    def infer(cls, posterior: Posterior, records: Records, draws: int, seed: int) -> Latents:
        """Draw from the first member's posterior."""
        model, panel = posterior.ensemble.model, records.panel
        labels = row_labels(panel) if model.latent.drifts else pd.DataFrame({"unit": panel.units})
        check_size(len(labels) * model.latent_dim, draws, "Ask for fewer draws or fewer units.")
        values = np.empty((len(labels), model.latent_dim, draws), np.float32)
        for units in records.chunks(CHUNK_VALUES // (4 * draws)):
            ((_, drawn),) = posterior.drawn(records, units, "all", draws, seed, only=0)
            latent = drawn.latent.permute(1, 2, 3, 0)
            if model.latent.drifts:
                rows, present = records.rows(units)
                values[panel.order[rows[present].numpy()]] = latent[present].numpy()
            else:
                values[units] = latent[:, 0].numpy()
        return cls(labels, values)

    @property
    def draws(self) -> xr.DataArray:
        """``(draw, unit, dim)``, or ``(draw, obs, dim)`` for a drifting u."""
        import xarray as xr

        along = "obs" if "time" in self.rows else "unit"
        coords = {name: (along, column.to_numpy()) for name, column in self.rows.items()}
        coords["dim"] = ("dim", np.arange(self.values.shape[1]))
        return xr.DataArray(self.values.transpose(2, 0, 1), coords, ("draw", along, "dim"), "u")

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """One row per unit and dimension: ``unit, [time,] dim, mean, sd, lower, upper``."""
        check_prob(prob)
        rows, size, draws = self.values.shape
        statistics = summarise(self.values.reshape(-1, draws), prob)
        labels = self.rows.iloc[np.repeat(np.arange(rows), size)].reset_index(drop=True)
        columns = dict(zip(STATISTICS[:4], statistics.T, strict=False))
        return labels.assign(dim=np.tile(np.arange(size), rows), **columns)

    def __repr__(self) -> str:
        rows, size, draws = self.values.shape
        kind = "rows" if "time" in self.rows else "units"
        return f"Latents({draws:,} draws × {rows:,} {kind} × {size} dimensions)"
