"""Whole outcome trajectories under the observed treatments and covariates."""

from dataclasses import replace

import torch
from torch import Tensor

from cdvae_pyro.queries.drawn import Drawn
from cdvae_pyro.queries.handlers import Redraw, afresh
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import Records


def trajectories(drawn: Drawn, records: Records) -> Tensor:
    """Outcomes ``(draw, unit, time)`` in which each one feeds the next, in the model's units.

    A blank treatment is drawn from the propensity. A blank outcome is simulated too, but stays out
    of later histories as it did in the data.
    """
    encoding, draws, outcomes = records.encoding, len(drawn.latent), []

    def column(field: Tensor, t: int) -> Tensor:
        return field[:, t, None].expand(draws, -1, 1, *field.shape[2:])

    history = records.history(records.rows(drawn.units)[0][:, :1]).map(lambda x: column(x, 0))
    latent, row = drawn.latent.expand(-1, *drawn.batch.shape, -1), None
    with isolated(*drawn.key):
        for t in range(drawn.batch.shape[1]):
            real = drawn.batch.map(lambda field, t=t: column(field, t))  # type: ignore[misc]
            if row is not None:
                history = encoding.advance(history, row.batch, real.elapsed, real.trend)
            history = replace(history, covariates=real.covariates)
            w = real.treatment.where(real.assigned, torch.nan)
            y = real.outcome.where(real.recorded, torch.nan)
            now = encoding.batch(history, w, y, real.extra, real.period, real.present)
            row = drawn.run_on(now, latent[:, :, t, None], row, Redraw(y=afresh), fill=True)
            outcomes.append(row.batch.outcome)
    return torch.cat(outcomes, -1)
