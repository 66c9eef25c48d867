"""One-step-ahead predictions for each unit by the member that never trained on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.records import Records
from cdvae_pyro.guides.amortised import Belief
from cdvae_pyro.guides.messages import Evidence, hermite_rule
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.heads import Arm, Decoded

CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class HeldOut:
    """Some units of one fold, as their own member sees them. Tensors are ``(1, unit, time)``.

    Attributes
    ----------
    units
        The units' positions in the panel.
    rows : ``(unit, time)``
        Each cell's position among the panel's sorted rows.
    """

    member: Ensemble
    batch: Batch
    units: np.ndarray
    rows: Tensor

    @cached_property
    def decoded(self) -> Decoded:
        """The member's network on the batch."""
        return self.member.model.decode(self.batch)

    @cached_property
    def past(self) -> Belief:
        """The posterior of u before each row."""
        return self.member.guide.belief(self.batch, self.decoded.observed, "past")

    @cached_property
    def propensity(self) -> Tensor:
        """P(treated | history)."""
        return self.member.propensity(self.batch).sigmoid()

    @cached_property
    def latent(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of u before each row."""
        return self.past.mean(), self.past.covariance().float()

    def moments(self, arm: Arm) -> tuple[Tensor, Tensor]:
        """The mean and variance of η given the past."""
        mean, covariance = self.latent
        if arm.curve is None:
            reach = (covariance * arm.loadings[..., None, :]).sum(-1)
            return arm.eta(mean), (reach * arm.loadings).sum(-1).clamp(min=0)
        size = mean.shape[-1]
        if size == 0:
            return arm.eta(mean), torch.zeros_like(arm.offset)
        # Sigma points: two on each axis of the posterior.
        root = torch.linalg.cholesky_ex(covariance + 1e-6 * torch.eye(size)).L
        steps = size**0.5 * root[0].movedim(-1, 0)
        values = arm.eta(mean + torch.cat([steps, -steps]))
        return values.mean(0, keepdim=True), values.var(0, correction=0, keepdim=True)

    def expected(self, arm: Arm, shift: Tensor | float = 0.0) -> Tensor:
        """The expected outcome given the past, in the model's units, with ``shift`` added to η."""
        mean, variance = self.moments(arm)
        nodes, weights = hermite_rule(7, mean)
        eta = mean + shift + variance.sqrt() * nodes
        return (weights * self.member.model.likelihood.mean(eta, **arm.predictors)).sum(0)

    def log_density(self) -> Tensor:
        """log p(y_t | h_t, w_t) in the model's units, with u integrated out."""
        arm = self.decoded.observed
        mean, variance = self.moments(arm)
        evidence = Evidence.of(self.member.model.likelihood, self.batch, arm)
        return evidence.tilted(mean - arm.offset, variance)[0]

    def store(self, target: np.ndarray, values: Tensor) -> None:
        """Write ``(1, unit, time)`` values into an array with one entry per sorted row."""
        present = self.batch.present
        target[self.rows[present].numpy()] = values[0][present].numpy()


def held_out(
    members: list[Ensemble], folds: np.ndarray, records: Records, units: np.ndarray | None = None
) -> Iterator[HeldOut]:
    """Every unit, or those given, once. A lone member also serves the units it trained on."""
    units = np.arange(records.panel.n_units) if units is None else units
    for index, member in enumerate(members):
        for chunk in records.chunks(CHUNK_ROWS, units[folds[units] % len(members) == index]):
            yield HeldOut(member, records.batch(chunk), chunk, records.rows(chunk)[0])
