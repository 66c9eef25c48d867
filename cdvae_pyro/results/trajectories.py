"""Whole outcome trajectories under the observed treatments and covariates."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.results.paths import Paths
from cdvae_pyro.results.posterior import Drawn


def trajectories(drawn: Drawn, records: Records) -> Tensor:
    """Outcomes ``(draw, unit, time)`` in which each one feeds the next, in the model's units.

    A blank treatment is drawn from the propensity. A blank outcome is simulated too, but stays out
    of later histories as it did in the data.
    """
    batch, member = drawn.batch, drawn.member
    real = records.history(records.rows(drawn.units)[0])
    paths = Paths.start(drawn, records.encoding, real.map(lambda x: x[:, 0]), drawn.latent[:, :, 0])
    outcomes = []
    with seeded(*drawn.key):
        for t in range(batch.shape[1]):
            if drawn.latent.shape[2] > 1:
                paths.latent = drawn.latent[:, :, t].flatten(0, 1)[:, None]
            paths.set_covariates(paths.spread(real.covariates[:, t]))
            row = paths.row(
                paths.spread(batch.log_exposure[:, t]), paths.spread(batch.period[:, t])
            )
            treatment, assigned = (
                paths.spread(batch.treatment[:, t]),
                paths.spread(batch.assigned[:, t]),
            )
            if not assigned.all():
                guess = torch.bernoulli(member.propensity(row)[0].sigmoid().nan_to_num(0.5))
                treatment = torch.where(assigned, treatment, guess)
            row = replace(row, treatment=treatment, assigned=assigned)
            eta, predictors = paths.predictor(row)
            outcome = member.model.likelihood.distribution(eta, **predictors).sample()[0]
            outcomes.append(paths.gather(outcome)[:, 0])

            row = replace(row, outcome=outcome, recorded=paths.spread(batch.recorded[:, t]))
            following = min(t + 1, batch.shape[1] - 1)
            paths.advance(
                row, *(paths.spread(x[:, following]) for x in (batch.elapsed, batch.trend))
            )
    return torch.stack(outcomes, -1)
