"""Whole outcome trajectories under the observed treatments and covariates."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.queries.drawn import Drawn, Shares, Values, by_row, with_means
from cdvae_pyro.queries.handlers import Redraw, afresh
from cdvae_pyro.queries.posterior import CHUNK_VALUES, Posterior
from cdvae_pyro.seeding import isolated
from cdvae_pyro.terms import CHUNK_ROWS, Records


def trajectories(
    posterior: Posterior, records: Records, draws: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Draws, by input position, in which each outcome feeds the next, in the model's units.

    A blank treatment is drawn from the propensity. A blank outcome is simulated too, but stays out
    of later histories as it did in the data.
    """
    members = (posterior.samples or posterior.ensemble).view(slice(draws))

    def chunks() -> Iterator[Shares]:
        for chunk in records.chunks(max(CHUNK_VALUES // draws, 1)):
            pieces = min(math.ceil(len(chunk) * draws / CHUNK_ROWS), len(chunk))
            for units in np.array_split(chunk, pieces):
                shares = [drawn for _, drawn in posterior.drawn(records, units, "all", draws, seed)]
                yield units, [(slice(None), _together(members, shares))]

    held = posterior.support.outcomes(records.encoding)
    quantity = partial(_outcomes, records=records, held=held, draws=draws)
    return by_row(records, chunks, quantity, draws, np.ones(len(records.panel), bool))


def _together(members: Ensemble, shares: list[Drawn]) -> Drawn:
    """All members' draws as ``(member, draw × unit, ...)``, so that one pass serves them all."""
    each, units = shares[0].latent.shape[:2]

    def stack(values: list[Tensor]) -> Tensor:
        """A member that has a draw fewer than the first repeats one."""
        return torch.stack([own[torch.arange(each) % len(own)] for own in values])

    theta = {name: stack([drawn.theta[name] for drawn in shares]) for name in shares[0].theta}
    theta["layer"] = theta["layer"].flatten(0, 1)
    theta["doubt"] = theta["doubt"].repeat_interleave(units, 1)[:, :, None]
    if "traits" in theta:
        theta["traits"] = theta["traits"].flatten(1, 2)
    latent = stack([drawn.latent for drawn in shares]).flatten(1, 2)
    return replace(shares[0], member=members, theta=theta, latent=latent)


def _outcomes(drawn: Drawn, records: Records, held: tuple[float, float], draws: int) -> Values:
    """Run the rows in turn. ``held`` bounds what feeds back."""
    encoding, (members, paths), outcomes = records.encoding, drawn.latent.shape[:2], []
    rows, present = records.rows(drawn.units)
    own, event = torch.arange(paths) % len(rows), encoding.columns.event

    def spread(values: Tensor) -> Tensor:
        return values[own].expand(members, paths, *values.shape[1:])

    real, history, row = drawn.batch, records.history(rows[:, :1]).map(spread), None
    happened = records.treatment[rows], records.outcome[rows], real.extra, real.period, present
    given = real.covariates, real.elapsed, real.trend, *happened
    latent = drawn.latent.expand(-1, -1, real.shape[1], -1)
    with isolated(*drawn.key):
        for u, *columns in zip(latent.split(1, 2), *(x.split(1, 1) for x in given), strict=True):
            x, elapsed, trend, *rest = map(spread, columns)
            if row is not None:
                # The rows after an event are never seen, and the model knows no history with one.
                before = replace(row.batch, outcome=0 * row.batch.outcome) if event else row.batch
                history = encoding.advance(history, before, elapsed, trend, held)
            now = encoding.batch(replace(history, covariates=x), *rest)
            row = drawn.run_on(now, u, row, Redraw(y=afresh), fill=True)
            outcomes.append(with_means(row))
    kinds = (
        torch.cat(each, -1).unflatten(1, (-1, len(rows))) for each in zip(*outcomes, strict=True)
    )
    found = [values.transpose(0, 1).flatten(0, 1)[:draws] for values in kinds]
    return [values * (values.cumsum(-1) == 1) for values in found] if event else found
