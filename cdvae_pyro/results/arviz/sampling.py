"""Joint draws for the complete rows of a panel, in the outcome's own units."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.scaling import OutcomeScale
from cdvae_pyro.guides.messages import Evidence
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.models.heads import inner
from cdvae_pyro.models.mixed import MixedModel
from cdvae_pyro.results import posterior, prior
from cdvae_pyro.results.held_out import HeldOut

if TYPE_CHECKING:
    from cdvae_pyro.data.panel import Panel
    from cdvae_pyro.data.tensors.batch import Batch
    from cdvae_pyro.data.tensors.records import Records
    from cdvae_pyro.results.fit import Fit

QUANTITIES = ("effect", "expected_outcome", "y")
#: About how many rows times draws are integrated over u at once.
QUADRATURE_VALUES = 50_000


@dataclass(frozen=True)
class Layout:
    """Which rows and units are exported: the complete rows, and the units that have any.

    Attributes
    ----------
    rows
        Positions among the panel's sorted rows, in the order of its input.
    units
        Positions in ``panel.units``.
    column
        For each sorted row, its place in ``rows``.
    """

    rows: np.ndarray
    units: np.ndarray
    column: np.ndarray

    @classmethod
    def of(cls, panel: Panel) -> Layout:
        complete = panel.complete
        rows = np.flatnonzero(complete)
        rows = rows[np.argsort(panel.order[rows])]
        column = np.full(len(panel), -1)
        column[rows] = np.arange(len(rows))
        return cls(
            rows, np.flatnonzero(np.logical_or.reduceat(complete, panel.starts[:-1])), column
        )

    def store(self, target: np.ndarray, rows: Tensor, batch: Batch, values: Tensor) -> None:
        """Write ``(draw, unit, time, ...)`` values into a ``(draw, obs, ...)`` array."""
        target[:, self.column[rows[batch.observed].numpy()]] = values[:, batch.observed].numpy()


@dataclass(frozen=True)
class PosteriorDraws:
    """The draws that ``Fit.ite`` makes with the same seed, and all that goes with each.

    Attributes
    ----------
    by_row
        Each of :data:`QUANTITIES`, ``(draw, obs)``.
    log_likelihood : ``(draw, obs)`` or ``(draw, unit)``
    layer : ``(draw, weight)``
        The last layer's departure from its member's mode.
    latent : ``(draw, unit or obs, latent)``
        None if the members' axes cannot be compared.
    """

    by_row: dict[str, np.ndarray]
    log_likelihood: np.ndarray
    layer: np.ndarray
    latent: np.ndarray | None

    @staticmethod
    def latent_size(fit: Fit, layout: Layout) -> int:
        """How many values of u one draw keeps."""
        model = fit.model
        if model.members > 1 and not isinstance(model, MixedModel):
            return 0
        return model.latent_dim * len(layout.rows if model.latent.drifts else layout.units)

    @classmethod
    @torch.no_grad()
    def take(
        cls, fit: Fit, records: Records, layout: Layout, draws: int, seed: int, by_unit: bool
    ) -> PosteriorDraws:
        """Draw everything in one pass over the units."""
        by_row = {name: np.empty((draws, len(layout.rows))) for name in QUANTITIES}
        log_likelihood = np.empty((draws, len(layout.units if by_unit else layout.rows)))
        layer, latent = np.empty((draws, fit.roots.shape[-1])), None
        if size := cls.latent_size(fit, layout):
            latent = np.empty((draws, size)).reshape(draws, -1, fit.model.latent_dim)
        jacobian = math.log(fit.encoding.outcome.scale)

        for units in records.chunks(max(posterior.CHUNK_VALUES // draws, 1), layout.units):
            rows, places = records.rows(units)[0], np.searchsorted(layout.units, units)
            for own, drawn in fit.posterior.drawn(records, units, "all", draws, seed):
                batch, layer[own] = drawn.batch, drawn.layer.numpy()
                off, on = drawn.expected(0.0), drawn.expected(1.0)
                values = _quantities(batch, off, on, drawn.outcomes(batch.treatment))
                for name, value in values.items():
                    layout.store(by_row[name][own], rows, batch, value)

                if by_unit:
                    terms = _one_step_ahead(drawn, rows) - jacobian
                    log_likelihood[own, places] = terms.where(batch.observed, 0).sum(-1).numpy()
                else:
                    layout.store(log_likelihood[own], rows, batch, _given_u(drawn) - jacobian)

                if latent is not None and fit.model.latent.drifts:
                    layout.store(latent[own], rows, batch, drawn.latent)
                elif latent is not None:
                    latent[own, places] = drawn.latent[:, :, 0].numpy()
        return cls(_in_own_units(by_row, fit.encoding.outcome), log_likelihood, layer, latent)


@torch.no_grad()
def prior_draws(
    fit: Fit, records: Records, layout: Layout, draws: int, seed: int
) -> dict[str, np.ndarray]:
    """Each of :data:`QUANTITIES` as ``(draw, obs)``, with one untrained member for each draw."""
    by_row = {name: np.empty((draws, len(layout.rows))) for name in QUANTITIES}
    with seeded(seed):
        model = fit.estimator.build(fit.encoding, draws).model
        model.draw_parameters()
        for units in records.chunks(max(prior.CHUNK_VALUES // draws, 1), layout.units):
            batch = records.batch(units)
            decoded, law = (
                model.decode(batch),
                model.latent.distribution(model.prior, batch.elapsed),
            )
            latent = model.latent.by_row(law.expand((draws, len(units), 1)).sample())
            off, on = (
                model.likelihood.mean(arm.eta(latent), **arm.predictors)
                for arm in (decoded.arm(0.0), decoded.arm(1.0))
            )
            arm = decoded.observed
            outcomes = model.likelihood.distribution(arm.eta(latent), **arm.predictors).sample()
            for name, value in _quantities(batch, off, on, outcomes).items():
                layout.store(by_row[name], records.rows(units)[0], batch, value)
    return _in_own_units(by_row, fit.encoding.outcome)


def _quantities(batch: Batch, off: Tensor, on: Tensor, outcomes: Tensor) -> dict[str, Tensor]:
    expected = torch.where(batch.treatment == 1, on, off)
    return dict(zip(QUANTITIES, (on - off, expected, outcomes), strict=True))


def _in_own_units(by_row: dict[str, np.ndarray], outcome: OutcomeScale) -> dict[str, np.ndarray]:
    for name, values in by_row.items():
        values *= outcome.scale
        values += 0.0 if name == "effect" else outcome.shift
    return by_row


def _given_u(drawn: posterior.Drawn) -> Tensor:
    """log p(y_t | h_t, w_t, u, θ), ``(draw, unit, time)`` in the model's units."""
    arm, (eta, _) = drawn.decoded.observed, drawn.predictor(drawn.batch.treatment)
    evidence = Evidence.of(drawn.member.model.likelihood, drawn.batch, arm)
    return evidence.log_density(eta.double() - arm.offset)


def _one_step_ahead(drawn: posterior.Drawn, rows: Tensor) -> Tensor:
    """log p(y_t | h_t, w_t, θ), ``(draw, unit, time)``. A unit's sum has u marginalised.

    A draw of the last layer moves η directly, and also through what earlier rows then say about u.
    """
    batch, arm = drawn.batch, drawn.decoded.observed
    part = HeldOut(drawn.member, batch, drawn.units, rows)
    mean, variance = part.moments(arm)
    departure = drawn.departure(batch.treatment)
    still = torch.zeros(
        batch.shape[0], drawn.member.guide.noise_size(batch.shape[1]), len(departure)
    )
    moved, unmoved = (part.past.sample(still, d) for d in (departure, torch.zeros_like(departure)))
    means = mean - arm.offset + departure + inner(arm.linearised().loadings, moved - unmoved)
    evidence = Evidence.of(drawn.member.model.likelihood, batch, arm)
    pieces = means.split(max(QUADRATURE_VALUES // batch.shape.numel(), 1))
    return torch.cat([evidence.tilted(piece, variance.expand_as(piece))[0] for piece in pieces])
