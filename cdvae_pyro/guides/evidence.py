"""The evidence guide: every row sends a Gaussian message about u, and the messages add up."""

from functools import cached_property

import torch
from torch import Tensor

from cdvae_pyro.guides.amortised import AmortisedGuide, Given
from cdvae_pyro.guides.drifting import DriftingPosterior
from cdvae_pyro.guides.kalman import Filter, Pass, messages_from_the_past
from cdvae_pyro.guides.messages import Evidence, Messages
from cdvae_pyro.guides.static import StaticPosterior
from cdvae_pyro.models.decoder import Arm, in_turn, inner
from cdvae_pyro.models.latent import Autoregression
from cdvae_pyro.models.priors import Components
from cdvae_pyro.terms import Batch


class EvidenceGuide(AmortisedGuide):
    """q(u | record) ∝ p(u) Π_t exp(r_t b_t·u − c_t (b_t·u)² / 2).

    b_t is the decoder's loading and c_t the likelihood's curvature in η, so the guide has no
    parameters of its own and is exact for a normal outcome. It reads the unweighted likelihood,
    and gradients flow through it to the decoder.
    """

    def posterior(self, batch: Batch) -> StaticPosterior | DriftingPosterior:
        arm = self.model.decode(batch).observed.linearised()
        return self._combine(batch, arm, self.messages(batch, arm, quickly=self.training))

    def belief(self, batch: Batch, arm: Arm, given: Given) -> EvidenceBelief:
        arm, prior = arm.linearised(), self.model.prior.components()
        decay = self.decay(batch)
        evidence = Evidence.of(self.model.likelihood, batch, arm)
        if given == "all":
            messages = self.messages(batch, arm)
        else:
            mean, variance = (torch.atleast_2d(m.flatten()) for m in prior.moments())
            messages = evidence.exact() or messages_from_the_past(
                evidence, arm.by_message, mean, variance, decay
            )
        return EvidenceBelief(prior, decay, arm.by_message, messages, given, len(arm.sides))

    def noise_size(self, periods: int) -> int:
        size, messages = self.model.latent_dim, periods * len(self.model.decoder.sides)
        return 1 + (messages * (size + 1) if self.model.latent.drifts else size + messages)

    def decay(self, batch: Batch) -> Tensor | None:
        """A drifting u's correlation with itself at the message before, which in one row is 1."""
        decay, others = self.model.latent.decay(batch.elapsed), len(self.model.decoder.sides) - 1
        return None if decay is None else in_turn([decay, *[torch.ones_like(decay)] * others], -2)

    def messages(self, batch: Batch, arm: Arm, *, quickly: bool = False) -> Messages:
        """Each row's message given the whole record. Training is content with rougher ones."""
        evidence = Evidence.of(self.model.likelihood, batch, arm)

        def marginals(messages: Messages) -> tuple[Tensor, Tensor]:
            return self._combine(batch, arm, messages).marginals()

        if (found := evidence.exact()) is not None:
            return found
        # Expectation propagation needs smoothed variances, which a drifting posterior lacks.
        if (quickly or not self.model.latent.drifts) and (
            found := evidence.reweighted(marginals, arm.loadings.square().sum(-1))
        ):
            return found if quickly else evidence.propagated(marginals, found)
        return evidence.fitted(marginals, passes=2 if quickly else 8)

    def _combine(
        self, batch: Batch, arm: Arm, messages: Messages
    ) -> StaticPosterior | DriftingPosterior:
        if (decay := self.decay(batch)) is None:
            return StaticPosterior(self.model.prior.components(), arm.by_message, messages)
        return DriftingPosterior(decay, arm.by_message, messages, len(arm.sides))


class EvidenceBelief:
    """One member's posterior for every row at once, from one run of the Kalman filter.

    A draw starts from the prior and is corrected row by row, so a unit keeps one u: the draw
    given the past arrives, after the last row, at the draw given all. Each row sends
    ``sides`` messages.
    """

    def __init__(
        self,
        prior: Components,
        decay: Tensor | None,
        loadings: Tensor,
        messages: Messages,
        given: Given,
        sides: int,
    ) -> None:
        size = loadings.shape[-1]
        self._logits = prior.logits.flatten()
        self._centres = prior.means.reshape(len(self._logits), size).T
        self._variance = prior.variance.reshape(1, size)
        self._decay, self._loadings = None if decay is None else decay[0], loadings[0]
        self.precision, self.shift = (part[0, ..., None].float() for part in messages)
        self.filter = Filter(self._loadings, self.precision[..., 0], self._variance, self._decay)
        self._given, self._rows = given, slice(None, None, sides)
        self._estimate = self.filter.smoothed if given == "all" else self.filter.filtered

    def sample(self, noise: Tensor, offsets: list[Tensor]) -> Tensor:
        size, choice, noise = self._loadings.shape[-1], noise[:, :1], noise[:, 1:]
        if self._decay is None:
            start = self._variance.sqrt() * noise[:, :size].permute(2, 0, 1)[:, :, None]
            scatter = noise[:, size:]
        else:
            steps = noise.unflatten(1, (-1, size + 1))
            start = Autoregression(self._decay).path(steps[:, :, 1:].permute(3, 0, 1, 2))
            scatter = steps[:, :, 0]
        imagined = (inner(self._loadings[None], start) + in_turn(offsets)).permute(1, 2, 0)
        residual = torch.addcmul(self.shift, self.precision, imagined, value=-1)
        residual = residual.addcmul_(self.precision.sqrt(), scatter)
        draws = self._estimate(self.filter.run(residual)).add_(start.permute(1, 2, 3, 0))
        if self._centres.any():
            centres, weights = self._components
            uniform = torch.special.ndtr(choice).repeat(1, weights.shape[1], 1)
            chosen = torch.searchsorted(weights[..., :-1].cumsum(-1), uniform)
            draws += centres.gather(-1, chosen[:, :, None].expand(-1, -1, size, -1))
        return draws[:, self._rows].permute(3, 0, 1, 2)

    def mean(self) -> Tensor:
        mean = self._estimate(self._data)[..., 0] + self._centre
        return mean[None, :, self._rows]

    def covariance(self) -> Tensor:
        within = torch.stack(self.filter.covariances[self._rows], -3)
        if len(self._logits) == 1:
            return within[None]
        centres, weights = self._components
        apart = centres - self._centre[..., None]
        return (within + ((weights[..., None, :] * apart) @ apart.mT)[:, self._rows])[None]

    def residual(self) -> Tensor:
        """Each row's shift without the unit's expected component mean, ``(unit, time, 1)``."""
        if not self._centres.any():
            return self.shift
        centre = self._components[1][:, -1:] @ self._centres.T
        return self.shift - self.precision * (self._loadings @ centre.mT)

    @cached_property
    def _data(self) -> Pass:
        return self.filter.run(self.shift)

    @cached_property
    def _centre(self) -> Tensor:
        if not self._centres.any():
            return self._centres[:, 0]
        centres, weights = self._components
        return (centres * weights[..., None, :]).sum(-1)

    @cached_property
    def _components(self) -> tuple[Tensor, Tensor]:
        """What each component's mean adds to u, and the component's posterior probability."""
        run = self.filter.run(self.precision * (self._loadings @ self._centres))
        own, data = (torch.cat(r.innovations, -2).double() for r in (run, self._data))
        variance = self.precision * (1 + self.precision * self.filter.spread)
        gains = torch.add(data, own, alpha=-0.5) * own * torch.where(variance > 0, 1 / variance, 0)
        fit = gains.sum(1, keepdim=True) if self._given == "all" else gains.cumsum(1) - gains
        return self._centres - self._estimate(run), (self._logits + fit).softmax(-1).float()
