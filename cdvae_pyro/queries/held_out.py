"""One-step-ahead predictions for each unit by the member that never trained on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Belief
from cdvae_pyro.guides.messages import Evidence, hermite_rule
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.decoder import Arm, Decoded
from cdvae_pyro.terms import Batch


@dataclass(frozen=True)
class HeldOut:
    """Some units of one fold, as their own member sees them. Tensors are ``(1, unit, time)``.

    Moments and densities are the program's, with u integrated out in closed form or by quadrature.
    """

    member: Ensemble
    batch: Batch
    #: The units' positions in the panel.
    units: np.ndarray
    #: Each cell's position among the panel's sorted rows.
    rows: Tensor  # (unit, time)

    @cached_property
    def decoded(self) -> Decoded:
        """The member's network on the batch."""
        return self.member.model.decode(self.batch)

    @cached_property
    def past(self) -> Belief:
        """The posterior of u before each row."""
        return self.member.guide.belief(self.batch, self.decoded.observed, "past")

    @cached_property
    def contrast(self) -> list[Arm]:
        """The predictor under each side of the treatment's contrast, the treated one first."""
        return list(map(self.decoded.arm, self.member.model.encoding.treatment.contrast))

    @cached_property
    def treated(self) -> Tensor:
        """1 where a row is on the treated side of the contrast, ``(unit, time)``."""
        return (self.batch.treatment == self.member.model.encoding.treatment.contrast[0]).float()

    @cached_property
    def propensity(self) -> Tensor:
        """The probability of that side, given the history."""
        model = self.member.model
        treated = torch.tensor(model.encoding.treatment.contrast[0])
        return model.propensity(self.batch).log_prob(treated).exp()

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
