"""Simulated futures, one row at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from pyro.distributions import Bernoulli, TorchDistribution
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.data.tensors.history import History
from cdvae_pyro.results.posterior import Drawn


@dataclass
class Paths:
    """Many simulated continuations of some units, under one member's draws.

    Paths run along one dimension, ordered by draw, then copy, then unit, and every tensor is
    ``(path, 1, ...)``: a batch one period long.

    Attributes
    ----------
    history
        What each path has seen before its next row.
    layer : ``(draw, weight)``
    state
        A recurrent history's state, if the model has one.
    """

    drawn: Drawn
    encoding: Encoding
    copies: int
    history: History
    latent: Tensor
    layer: Tensor
    state: Tensor | None = None

    @classmethod
    def start(
        cls, drawn: Drawn, encoding: Encoding, history: History, latent: Tensor, copies: int = 1
    ) -> Paths:
        """Begin at a ``(unit,)`` history with ``(draw, unit, latent)`` values of u."""
        latent = latent[:, None].expand(-1, copies, -1, -1).flatten(0, 2)[:, None]
        paths = cls(drawn, encoding, copies, history, latent, drawn.layer)
        paths.history = history.map(paths.spread)
        return paths

    def spread(self, by_unit: Tensor) -> Tensor:
        """Give each path its unit's value: from ``(unit, ...)`` to ``(path, 1, ...)``."""
        return by_unit.repeat(len(self.layer) * self.copies, *[1] * (by_unit.dim() - 1))[:, None]

    def gather(self, by_path: Tensor) -> Tensor:
        """From ``(path, 1)`` to ``(draw, copy, unit)``."""
        return by_path.reshape(len(self.layer), self.copies, -1)

    def row(self, log_exposure: Tensor, period: Tensor) -> Batch:
        """Each path's next row, before its treatment and outcome are known."""
        unknown = torch.zeros_like(log_exposure)
        return self.encoding.batch(
            self.history,
            treatment=unknown,
            outcome=unknown,
            log_exposure=log_exposure,
            period=period,
            present=torch.ones_like(unknown, dtype=torch.bool),
        )

    def predictor(self, row: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """η and the further predictors of a row whose treatment is set, each ``(1, path, 1)``."""
        decoded = self.drawn.member.model.decode(row, self.state)
        self.state = decoded.state
        designs = [part.reshape(len(self.layer), -1, part.shape[-1]) for part in decoded.basis()]
        layers = self.layer.split([design.shape[-1] for design in designs], -1)
        baseline, effect = (
            (d @ w[..., None]).view(-1, 1) for d, w in zip(designs, layers, strict=True)
        )
        departure = baseline + (row.treatment - decoded.centre) * effect
        return decoded.observed.eta(self.latent[None]) + departure, decoded.observed.predictors

    def advance(self, row: Batch, elapsed: Tensor, trend: Tensor) -> None:
        """Add a finished row to the history; the next row's covariates are still to be set."""
        signal = self.encoding.signal(row.outcome, row.log_exposure)
        self.history = self.history.advance(
            torch.where(row.assigned, row.treatment, torch.nan),
            torch.where(row.recorded, signal, torch.nan),
            elapsed,
            trend,
            self.encoding.features.projection,
        )

    def set_covariates(self, covariates: Tensor) -> None:
        """Set the next row's ``(path, 1, column)`` covariates."""
        self.history = replace(self.history, covariates=covariates)


def at_quantile(outcome: TorchDistribution, uniform: Tensor) -> Tensor:
    """Outcomes at these quantiles if the family can say, and plain draws otherwise."""
    if isinstance(outcome, Bernoulli):
        return (uniform < outcome.probs).float()
    try:
        return outcome.icdf(uniform.clamp(1e-6, 1 - 1e-6))
    except NotImplementedError:
        return outcome.sample()
