"""Joint draws for the complete rows of a panel, in the outcome's own units."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.models.cdvae import Model
from cdvae_pyro.models.decoder import Outcome, inner
from cdvae_pyro.models.lasting import moved
from cdvae_pyro.models.mixed import MixedDecoder
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.drawn import Drawn
from cdvae_pyro.queries.handlers import Draw, Redraw, afresh, period_by_period
from cdvae_pyro.queries.held_out import HeldOut
from cdvae_pyro.queries.posterior import CHUNK_VALUES, Posterior
from cdvae_pyro.queries.prior import prior_chunks
from cdvae_pyro.terms import CHUNK_ROWS, Batch, Records
from cdvae_pyro.terms.contrasts import Contrast
from cdvae_pyro.terms.outcome import OutcomeScale

#: What is drawn for each row. An effect has a last dimension, for the contrasts.
QUANTITIES = ("effect", "expected_outcome", "y")


@dataclass(frozen=True)
class Layout:
    """Which rows and units are exported: the complete rows, and the units that have any."""

    #: Positions among the panel's sorted rows, in the order of its input.
    rows: np.ndarray
    #: Positions in ``panel.units``.
    units: np.ndarray
    #: For each sorted row, its place in ``rows``.
    column: np.ndarray

    @classmethod
    def of(cls, panel: Panel) -> Self:
        rows = np.flatnonzero(panel.complete)
        rows = rows[np.argsort(panel.order[rows])]
        column = np.full(len(panel), -1)
        column[rows] = np.arange(len(rows))
        return cls(rows, np.unique(panel.unit_of_row[rows]), column)

    def empty(self, draws: int, contrasts: int) -> dict[str, np.ndarray]:
        """An array for each of :data:`QUANTITIES`."""
        shape = draws, len(self.rows)
        return {n: np.empty((*shape, contrasts) if n == "effect" else shape) for n in QUANTITIES}

    def store(self, target: np.ndarray, rows: Tensor, batch: Batch, values: Tensor) -> None:
        """Write ``(draw, unit, time, ...)`` values into a ``(draw, obs, ...)`` array."""
        target[:, self.column[rows[batch.observed].numpy()]] = values[:, batch.observed].numpy()


@dataclass(frozen=True)
class PosteriorDraws:
    """The draws that ``Fit.ite`` makes with the same seed, and all that goes with each."""

    #: Each of :data:`QUANTITIES`, ``(draw, obs)``.
    by_row: dict[str, np.ndarray]
    log_likelihood: np.ndarray  # (draw, obs) or (draw, unit)
    #: The last layer's departure from its member's mode.
    layer: np.ndarray  # (draw, weight)
    #: None if the members' axes cannot be compared. A mixed model's shifts of its traits follow u.
    latent: np.ndarray | None  # (draw, unit or obs, latent)

    @staticmethod
    def latent_size(posterior: Posterior, layout: Layout) -> int:
        """How many values of u one draw keeps."""
        model = posterior.ensemble.model
        if model.members > 1 and not isinstance(model.decoder.sides[0], MixedDecoder):
            return 0
        return (model.latent_dim + len(_shifted(model))) * len(
            layout.rows if model.latent.drifts else layout.units
        )

    @classmethod
    @torch.no_grad()
    def take(
        cls,
        posterior: Posterior,
        records: Records,
        layout: Layout,
        contrasts: list[Contrast],
        draws: int,
        seed: int,
        by_unit: bool,
    ) -> Self:
        """Draw everything in one pass over the units."""
        by_row = layout.empty(draws, len(contrasts))
        log_likelihood = np.empty((draws, len(layout.units if by_unit else layout.rows)))
        model = posterior.ensemble.model
        layer, latent = np.empty((draws, posterior.roots.shape[1])), None
        if size := cls.latent_size(posterior, layout):
            latent = np.empty((draws, size)).reshape(
                draws, -1, model.latent_dim + len(_shifted(model))
            )

        for units in records.chunks(max(CHUNK_VALUES // draws, 1), layout.units):
            rows, places = records.rows(units)[0], np.searchsorted(layout.units, units)
            for own, drawn in posterior.drawn(records, units, "all", draws, seed):
                batch, layer[own] = drawn.batch, drawn.theta["layer"].numpy()
                values, law = _quantities(drawn, contrasts, period_by_period(*drawn.key))
                for name, value in values.items():
                    layout.store(by_row[name][own], rows, batch, value)

                if by_unit:
                    part = HeldOut(drawn.member, batch, units, rows, posterior.judge(batch))
                    terms = _one_step_ahead(drawn, part)
                    log_likelihood[own, places] = terms.where(batch.observed, 0).sum(-1).numpy()
                else:
                    layout.store(log_likelihood[own], rows, batch, _given_u(drawn, law))

                if latent is not None and model.latent.drifts:
                    layout.store(latent[own], rows, batch, drawn.latent)
                elif latent is not None:
                    latent[own, places] = _unit_values(drawn).numpy()
        return cls(_in_own_units(by_row, records.encoding.outcome), log_likelihood, layer, latent)


@torch.no_grad()
def prior_draws(
    posterior: Posterior,
    records: Records,
    layout: Layout,
    contrasts: list[Contrast],
    draws: int,
    seed: int,
) -> dict[str, np.ndarray]:
    """Each of :data:`QUANTITIES` as ``(draw, obs)``, with one untrained member for each draw."""
    by_row = layout.empty(draws, len(contrasts))
    chunks = prior_chunks(posterior.blueprint, records, draws, seed, layout.units)
    for units, ((_, drawn),) in chunks:
        for name, value in _quantities(drawn, contrasts, afresh)[0].items():
            layout.store(by_row[name], records.rows(units)[0], drawn.batch, value)
    return _in_own_units(by_row, records.encoding.outcome)


def _quantities(
    drawn: Drawn, contrasts: list[Contrast], noise: Draw
) -> tuple[dict[str, Tensor], Outcome]:
    """Each of :data:`QUANTITIES`, and the outcome's law under the recorded treatments."""
    row = drawn.run(Redraw(y=noise))
    effects = torch.stack([drawn.effect(contrast.sides) for contrast in contrasts], -1)
    values = effects, row.outcome.mean, row.batch.outcome
    return dict(zip(QUANTITIES, values, strict=True)), row.outcome


def _shifted(model: Model) -> list[tuple[int, int]]:
    """The side and the part of each of a mixed model's intercepts that confounding moves."""
    sides = model.decoder.sides
    if model.lasting is None or not isinstance(sides[0], MixedDecoder):
        return []
    return [*np.ndindex(len(sides), 1 + len(model.encoding.treatment.mains))]


def _unit_values(drawn: Drawn) -> Tensor:
    """u, and what confounding adds to a mixed model's intercepts, ``(draw, unit, value)``."""
    values = list(drawn.latent[:, :, 0].unbind(-1))
    for i, k in _shifted(drawn.member.model):
        side = drawn.decoded.sides[i]
        assert side.unmoved is not None and side.moves is not None
        values.append(((side.parts[k] - side.unmoved[k])[..., 0] + side.moves[k])[..., 0])
    return torch.stack(values, -1)


def _in_own_units(by_row: dict[str, np.ndarray], outcome: OutcomeScale) -> dict[str, np.ndarray]:
    for name, values in by_row.items():
        values *= outcome.scale
        values += 0.0 if name == "effect" else outcome.shift
    return by_row


def _given_u(drawn: Drawn, law: Outcome) -> Tensor:
    """log p(y_t | h_t, w_t, u, θ), ``(draw, unit, time)``."""
    outcome, predictors = drawn.batch.outcome, {n: x.double() for n, x in law.predictors.items()}
    found = law.likelihood.distribution(law.eta.double(), **predictors).log_prob(outcome.double())
    return found - drawn.member.model.encoding.outcome.log_jacobian(outcome)


def _one_step_ahead(drawn: Drawn, part: HeldOut) -> Tensor:
    """log p(y_t | h_t, w_t, θ), ``(draw, unit, time)``. A unit's sum has u marginalised.

    A draw of the last layer moves η directly, and also through what earlier rows then say about u.
    """
    batch, decoded, law = drawn.batch, drawn.decoded, part.propensity
    if (lasting := drawn.member.model.lasting) is not None:  # No row may hear of later treatments.
        decoded = moved(decoded, law.kind, lasting.traits(law, batch, "now"), drawn.theta["doubt"])
    direct, size = decoded.departures(), drawn.member.guide.noise_size
    still = torch.zeros(batch.shape[0], size(batch.shape[1]), len(direct[0]))
    pulled = part.past.sample(still, direct) - part.past.sample(still, [0 * d for d in direct])
    pairs = zip(direct, decoded.observed.linearised().sides, strict=True)
    moves = torch.stack([own + inner(side.loadings, pulled) for own, side in pairs])
    pieces = moves.split(max(2 * CHUNK_ROWS // batch.shape.numel(), 1), 1)
    return torch.cat([part.log_density(list(piece)) for piece in pieces])
