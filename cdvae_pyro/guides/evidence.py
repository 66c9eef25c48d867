"""The evidence guide: every row sends a Gaussian message about u, and the messages add up."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import AmortisedGuide, Given
from cdvae_pyro.guides.drifting import DriftingPosterior
from cdvae_pyro.guides.kalman import Filter, messages_from_the_past
from cdvae_pyro.guides.messages import Evidence, Messages
from cdvae_pyro.guides.static import StaticPosterior
from cdvae_pyro.models.decoder import Arm, inner
from cdvae_pyro.models.latent import Autoregression
from cdvae_pyro.models.priors import Components
from cdvae_pyro.terms import Batch

#: Newton passes for a likelihood that is not Gaussian: in each training step, and for results.
TRAINING_PASSES, FINAL_PASSES = 3, 8


class EvidenceGuide(AmortisedGuide):
    """q(u | record) ∝ p(u) Π_t exp(r_t b_t·u − c_t (b_t·u)² / 2).

    b_t is the decoder's loading and c_t the likelihood's curvature in η, so the guide has no
    parameters of its own and is exact for a normal outcome. It reads the unweighted likelihood,
    and gradients flow through it to the decoder.
    """

    def posterior(self, batch: Batch) -> StaticPosterior | DriftingPosterior:
        arm = self.model.decode(batch).observed.linearised()
        passes = TRAINING_PASSES if self.training else FINAL_PASSES
        return self._combine(batch, arm, self.messages(batch, arm, passes))

    def belief(self, batch: Batch, arm: Arm, given: Given) -> EvidenceBelief:
        arm, prior = arm.linearised(), self.model.prior.components()
        decay = self.model.latent.decay(batch.elapsed)
        evidence = Evidence.of(self.model.likelihood, batch, arm)
        if given == "all":
            messages = self.messages(batch, arm, FINAL_PASSES)
        else:
            mean, variance = (torch.atleast_2d(m.flatten()) for m in prior.moments())
            messages = evidence.exact() or messages_from_the_past(
                evidence, arm.loadings, mean, variance, decay
            )
        return EvidenceBelief(prior, decay, arm.loadings, messages, given)

    def noise_size(self, periods: int) -> int:
        drifts = self.model.latent.drifts
        size = self.model.latent_dim
        return 1 + (periods * (size + 1) if drifts else size + periods)

    def messages(self, batch: Batch, arm: Arm, passes: int) -> Messages:
        """Each row's message given the whole record, after this many Newton passes if need be."""
        evidence = Evidence.of(self.model.likelihood, batch, arm)

        def marginals(messages: Messages) -> tuple[Tensor, Tensor]:
            return self._combine(batch, arm, messages).marginals()

        found = evidence.exact()
        if found is None and passes < FINAL_PASSES:
            found = evidence.reweighted(marginals, arm.loadings.square().sum(-1))
        return found or evidence.fitted(marginals, passes)

    def _combine(
        self, batch: Batch, arm: Arm, messages: Messages
    ) -> StaticPosterior | DriftingPosterior:
        decay = self.model.latent.decay(batch.elapsed)
        if decay is None:
            return StaticPosterior(self.model.prior.components(), arm.loadings, messages)
        return DriftingPosterior(decay, arm.loadings, messages)


class EvidenceBelief:
    """One member's posterior for every row at once, from one run of the Kalman filter.

    A draw starts from the prior and is corrected row by row, so a unit keeps one u: the draw
    given the past arrives, after the last row, at the draw given all.
    """

    def __init__(
        self,
        prior: Components,
        decay: Tensor | None,
        loadings: Tensor,
        messages: Messages,
        given: Given,
    ) -> None:
        size = loadings.shape[-1]
        self._logits = prior.logits.flatten()
        self._centres = prior.means.reshape(len(self._logits), size).T
        self._variance = prior.variance.reshape(1, size)
        self._decay, self._loadings = None if decay is None else decay[0], loadings[0]
        self.precision, self.shift = (part[0, ..., None].float() for part in messages)
        self.filter = Filter(self._loadings, self.precision[..., 0], self._variance, self._decay)
        self._given = given
        self._estimate = self.filter.smoothed if given == "all" else self.filter.filtered

    def sample(self, noise: Tensor, offset: Tensor) -> Tensor:
        size, choice, noise = self._loadings.shape[-1], noise[:, :1], noise[:, 1:]
        if self._decay is None:
            start = self._variance.sqrt() * noise[:, :size].permute(2, 0, 1)[:, :, None]
            scatter = noise[:, size:]
        else:
            steps = noise.unflatten(1, (-1, size + 1))
            start = Autoregression(self._decay).path(steps[:, :, 1:].permute(3, 0, 1, 2))
            scatter = steps[:, :, 0]
        imagined = (inner(self._loadings[None], start) + offset).permute(1, 2, 0)
        residual = torch.addcmul(self.shift, self.precision, imagined, value=-1)
        residual = residual.addcmul_(self.precision.sqrt(), scatter)
        draws = self._estimate(self.filter.run(residual)).add_(start.permute(1, 2, 3, 0))
        if self._centres.any():
            centres, weights = self._components
            uniform = torch.special.ndtr(choice)[:, :, None]
            chosen = (weights.cumsum(-1)[..., :-1, None] < uniform).sum(-2, keepdim=True)
            draws += centres.gather(-1, chosen.expand(-1, -1, size, -1))
        return draws.permute(3, 0, 1, 2)

    def mean(self) -> Tensor:
        return (self._estimate(self.filter.run(self.shift))[..., 0] + self._centre)[None]

    def covariance(self) -> Tensor:
        within = torch.stack(self.filter.covariances, -3)
        if len(self._logits) == 1:
            return within[None]
        centres, weights = self._components
        apart = centres - self._centre[..., None]
        return (within + (weights[..., None, :] * apart) @ apart.mT)[None]

    def residual(self) -> Tensor:
        """Each row's shift without the unit's expected component mean, ``(unit, time, 1)``."""
        if not self._centres.any():
            return self.shift
        centre = self._components[1][:, -1:] @ self._centres.T
        return self.shift - self.precision * (self._loadings @ centre.mT)

    @property
    def _centre(self) -> Tensor:
        if not self._centres.any():
            return self._centres[:, 0]
        centres, weights = self._components
        return (centres * weights[..., None, :]).sum(-1)

    @cached_property
    def _components(self) -> tuple[Tensor, Tensor]:
        """What each component's mean adds to u, and the component's posterior probability."""
        run = self.filter.run(self.precision * (self._loadings @ self._centres))
        own, data = (
            torch.cat(r.innovations, -2).double() for r in (run, self.filter.run(self.shift))
        )
        variance = self.precision * (1 + self.precision * self.filter.spread)
        gains = torch.where(variance > 0, own * (data - own / 2) / variance, 0)
        fit = gains.sum(1, keepdim=True) if self._given == "all" else gains.cumsum(1) - gains
        return self._centres - self._estimate(run), (self._logits + fit).softmax(-1).float()
