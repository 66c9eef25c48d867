"""One-step-ahead predictions for each unit by the member that never trained on it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import Belief
from cdvae_pyro.guides.messages import Evidence, InTurn, hermite_rule
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.models.decoder import Arm, Decoded
from cdvae_pyro.models.lasting import shifts
from cdvae_pyro.models.treatment_law import TreatmentLaw
from cdvae_pyro.queries.support import Judge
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
    judge: Judge

    @cached_property
    def decoded(self) -> Decoded:
        """The member's network on the batch."""
        model = self.member.model
        needed = model.decoder.follows or model.lasting is not None
        return model.decode(self.batch, law=self.propensity if needed else None)

    @cached_property
    def past(self) -> Belief:
        """The posterior of u before each row."""
        return self.member.guide.belief(self.batch, self.decoded.observed, "past")

    @cached_property
    def propensity(self) -> TreatmentLaw:
        """The distribution of each row's treatment, given its history."""
        return self.member.model.propensity(self.batch)

    @cached_property
    def latent(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of u before each row."""
        return self.past.mean(), self.past.covariance().float()

    @cached_property
    def factual(self) -> Arm:
        """The arm that was received, :meth:`reduced`."""
        return self.reduced(self.decoded.observed)

    def loadings(self, arm: Arm) -> Tensor:
        """How u moves η or, under a hurdle, the log of the expected outcome."""
        arm = arm.linearised()
        if arm.hurdle is None:
            return arm.loadings
        zero = (-arm.hurdle.eta(self.latent[0])).sigmoid()
        return arm.loadings + zero[..., None] * arm.hurdle.loadings

    def reduced(self, arm: Arm) -> Arm:
        """The arm given the past, on which all of u acts as one standard normal number a side."""
        means, lefts, rights = zip(*map(self._factored, arm.sides), strict=True)
        spread = (lefts[0] * rights[0]).sum(-1).clamp(min=0).sqrt()
        if arm.hurdle is None:
            return Arm(means[0], spread[..., None], arm.predictors)
        shared = (lefts[0] * rights[1]).sum(-1) / spread.clamp(min=1e-6)
        own = ((lefts[1] * rights[1]).sum(-1) - shared**2).clamp(min=0).sqrt()
        hurdle = Arm(means[1], torch.stack([shared, own], -1), {})
        return Arm(means[0], torch.stack([spread, 0 * own], -1), arm.predictors, hurdle=hurdle)

    def expected(self, arm: Arm, shift: Tensor | float = 0.0) -> Tensor:
        """The expected outcome given the past, in the model's units, with ``shift`` added to η."""
        return self._mean(self.reduced(arm), shift)

    def selection(self) -> Tensor:
        """How much of each expected outcome is only what its treatment says of the unit's traits.

        It is ``(unit, time, column)``: the estimate and then a root of its covariance, or nothing.
        """
        if (lasting := self.member.model.lasting) is None:
            return self.batch.inputs[..., :0]
        now, past = (lasting.traits(self.propensity, self.batch, x) for x in ("now", "past"))
        arm, step, found = self.factual, 0.01 * self.batch.spread, []
        mean, news = self._mean(arm), now - past
        nudged = [replace(side, offset=side.offset + step) for side in arm.sides]
        nudged[1:] = [replace(arm, hurdle=hurdle) for hurdle in nudged[1:]]
        for k, side in enumerate(self.decoded.sides):
            slope = (self._mean(nudged[k]) - mean) / step
            parts = shifts(side, self.propensity.kind, news[..., k:, :, :])
            found.append(slope[..., None] * side.sum(side.received[..., None, :], list(parts)))
        return torch.cat(found).sum(0)

    def log_density(self, moves: list[Tensor] | None = None) -> Tensor:
        """log p(y_t | h_t, w_t) in the data's units, with u integrated out.

        ``moves`` are draws of what to add to each side, which then lead the result.
        """
        model, arm = self.member.model, self.factual
        evidence = Evidence.of(model.likelihood, self.batch, arm)
        moves, spread = moves or [0 * arm.offset] * len(arm.sides), arm.loadings[..., 0]
        first = evidence.sides[0] if isinstance(evidence, InTurn) else evidence
        found, mean, variance = first.tilted(moves[0], spread.square().expand_as(moves[0]))
        if isinstance(evidence, InTurn) and arm.hurdle is not None:
            # Times the hurdle's chance, given what any amount says about u.
            shared, own = arm.hurdle.loadings.unbind(-1)
            slope = shared / spread.clamp(min=1e-3) * first.observed
            left = own**2 + shared**2 + slope**2 * (variance - spread**2)
            chance = evidence.sides[1].tilted(moves[1] + slope * (mean - moves[0]), left)[0]
            found = found.where(first.observed, 0) + chance
        return found - model.encoding.outcome.log_jacobian(self.batch.outcome)

    def store(self, target: np.ndarray, values: Tensor) -> None:
        """Write ``(1, unit, time)`` values into an array with one entry per sorted row."""
        present = self.batch.present
        target[self.rows[present].numpy()] = values[0][present].numpy()

    def _mean(self, arm: Arm, shift: Tensor | float = 0.0) -> Tensor:
        """The same for an arm that is :meth:`reduced` already."""
        nodes, weights = (x.flatten() for x in hermite_rule(7, arm.offset))
        grid = torch.cartesian_prod(*[torch.arange(7)] * len(arm.sides)).view(
            -1, 1, 1, len(arm.sides)
        )
        eta, predictors = arm.at(nodes[grid])
        means = self.member.model.likelihood.mean(eta + shift, **predictors)
        return (weights[grid].prod(-1) * means).sum(0, keepdim=True)

    def _factored(self, side: Arm) -> tuple[Tensor, Tensor, Tensor]:
        """The mean given the past, and two vectors whose dot products are (co)variances."""
        mean, covariance = self.latent
        if side.curve is None or not (size := mean.shape[-1]):
            return side.eta(mean), (covariance * side.loadings[..., None, :]).sum(-1), side.loadings
        # Sigma points: two on each axis of the posterior.
        root = torch.linalg.cholesky_ex(covariance + 1e-6 * torch.eye(size)).L
        steps = size**0.5 * root[0].movedim(-1, 0)
        values = side.eta(mean + torch.cat([steps, -steps]))[None].movedim(1, -1)
        apart = values - values.mean(-1, keepdim=True)
        return values.mean(-1), apart / (2 * size), apart
