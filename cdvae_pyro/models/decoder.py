"""What a model has to say about each row before it knows the treatment and u."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn
from torch.distributions import Distribution

from cdvae_pyro.likelihoods import Likelihood
from cdvae_pyro.models.designs import Designs
from cdvae_pyro.models.layers import Column
from cdvae_pyro.terms import Batch
from cdvae_pyro.terms.outcome import OutcomeScale

#: What all units share, by name: the values of a decoder's sites and, for posterior draws, the
#: ``"layer"`` of :class:`Designs` and the weights of the ``"transition"``. Under lasting
#: confounding it may also hold the ``"traits"`` that treatments imply, the ``"doubt"`` of them,
#: and the units' ``"standing"``, which their covariates follow.
Theta = dict[str, Tensor]


class Decoder(nn.Module):
    """Base class of decoders. A call gives a :class:`Decoded`.

    It takes a batch, θ, a recurrent state, and the propensity's mean of the treatment's basis.
    """

    latent_dim: int
    #: The scale of what it predicts.
    outcome: OutcomeScale
    #: Whether η is linear in u.
    linear = True
    #: Whether it reads that mean. If not, it is given None.
    follows = False
    #: Where the last layer holds the shocks of a period that training never saw.
    unseen_shocks: tuple[int, ...] = ()

    @property
    def sides(self) -> list[Decoder]:
        """The decoder of η, and of any hurdle's log odds. Each sends the guide a message a row."""
        return [self]

    def last_layer(self) -> list[list[Column]]:
        """The weights that the offset of the baseline, and of each effect, is linear in."""
        raise NotImplementedError

    def estimates(self) -> Theta:
        """The fitted value, ``(member, 1, 1, size)``, of each site that all units share."""
        return {}

    def priors(self) -> dict[str, TorchDistributionMixin]:
        """The prior of each of those sites."""
        return {}

    def weight_priors(self) -> dict[str, TorchDistributionMixin]:
        """By name, the prior of each weight that is no site, before any variance is learned."""
        return {}

    def state_after(self, batch: Batch) -> Tensor | None:
        """A recurrent history's state after each unit's last row, ``(unit, ...)``."""
        return None


@dataclass(frozen=True)
class Arm:
    """The linear predictor under given treatments: η = offset + loadings · u [+ curve(u)]."""

    offset: Tensor  # (member, unit, time)
    loadings: Tensor  # (member, unit, time, latent)
    #: The likelihood's further predictors, each ``(member, unit, time)``.
    predictors: dict[str, Tensor]
    #: The part that is not linear in u, if any.
    curve: Callable[[Tensor], Tensor] | None = None
    #: The same for a hurdle's log odds.
    hurdle: Arm | None = None

    @property
    def sides(self) -> list[Arm]:
        """This arm, and any hurdle's."""
        return [self] if self.hurdle is None else [self, self.hurdle]

    @cached_property
    def by_message(self) -> Tensor:
        """The loadings of the sides in turn, ``(member, unit, message, latent)``."""
        return in_turn([side.loadings for side in self.sides], -2)

    def at(self, latent: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """All that the likelihood takes, for these values of u."""
        hurdle = {} if self.hurdle is None else {"hurdle": self.hurdle.eta(latent)}
        return self.eta(latent), self.predictors | hurdle

    def eta(self, latent: Tensor) -> Tensor:
        """η for ``(..., unit, time or 1, latent)`` values of u."""
        eta = inner(self.loadings, latent).add_(self.offset)
        return eta if self.curve is None else eta + self.curve(latent)

    def linearised(self) -> Arm:
        """This arm if it is linear in u, or else its secant through u = ±1."""
        if self.curve is None:
            return self
        hurdle = self.hurdle and self.hurdle.linearised()
        axes = torch.eye(self.loadings.shape[-1], device=self.offset.device)[:, None, None, None]
        axes = axes.expand(-1, len(self.offset), -1, -1, -1)
        slopes = (self.eta(axes) - self.eta(-axes)).movedim(0, -1) / 2
        return Arm(self.eta(axes.new_zeros(axes.shape[1:])), slopes, self.predictors, None, hurdle)


def in_turn(values: list[Tensor], time: int = -1) -> Tensor:
    """Each side's values in turn along the dimension ``time``, which then counts messages."""
    if len(values) == 1:
        return values[0]
    return torch.stack(torch.broadcast_tensors(*values), time).flatten(time - 1, time)


def inner(loadings: Tensor, latent: Tensor) -> Tensor:
    """The dot product over the last dimension, with the others broadcast."""
    if latent.shape[:-2] == loadings.shape[:-2]:
        return (loadings * latent).sum(-1)
    # With draws in place of members, that product would be too large to form.
    if latent.shape[-2] == 1 or not latent.shape[-1]:
        return torch.einsum("...k,...k->...", loadings, latent)  # a matrix product over the draws
    total = latent[..., 0] * loadings[..., 0]
    for k in range(1, latent.shape[-1]):
        total.addcmul_(latent[..., k], loadings[..., k])
    return total


@dataclass(frozen=True)
class Decoded:
    """Every row under any treatment w: ``baseline + Σ_k (φ_k(w) − centre_k) effect_k``."""

    #: The baseline and each effect, as the offset, the loadings and the further predictors.
    parts: tuple[Tensor, ...]  # each (member, unit, time, 1 + latent + predictor)
    #: The names of the further predictors.
    names: tuple[str, ...]
    basis: Callable[[Tensor], Tensor]  # φ
    centre: tuple[float, ...]
    #: The terms of φ that each effect multiplies.
    effects: tuple[tuple[int, ...], ...]
    recorded: Tensor  # the batch's own treatments
    designs: Designs
    #: Maps φ(w) and u to the part of η that is not linear in u, if any.
    curve: Callable[[Tensor, Tensor], Tensor] | None = None
    #: A recurrent history's state after the last column.
    state: Tensor | None = None
    #: The parts before lasting confounding moved their offsets, and draws of the error in that.
    unmoved: tuple[Tensor, ...] | None = None
    moves: Tensor | None = None  # (part, draw, unit, time)
    #: The most that such a draw may move η.
    reach: float = math.inf
    #: All of this for a hurdle's log odds.
    hurdle: Decoded | None = None
    #: In training, the weight that the loss gives each row.
    weights: Tensor | None = None  # (member, unit, time)

    @property
    def sides(self) -> list[Decoded]:
        """This, and any hurdle's."""
        return [self] if self.hurdle is None else [self, self.hurdle]

    @cached_property
    def received(self) -> Tensor:
        """φ of the recorded treatments."""
        return self.basis(self.recorded)

    def predictor(self, treatment: Tensor, latent: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """η and the further predictors, at any draws of the treatments, u and the last layer."""
        if self.weights is not None:
            # The guide must feel each row unweighted. Or it would pay to let u memorise the rows
            # of a rare arm, whose weights are above 1, and to shrink their noise to nothing.
            latent = latent.detach().lerp(latent, 1 / self.weights.clamp(min=1e-3)[..., None])
        return self._predictor(None if treatment is self.recorded else self._phi(treatment), latent)

    def arm(self, treatment: Tensor | float) -> Arm:
        """The predictor at the last layer's estimate, under one treatment or one for each row."""
        return self.arm_at(self._phi(treatment))

    def arm_at(self, basis: Tensor) -> Arm:
        """The same under any ``(..., term)`` value of φ, such as its mean."""
        curve = self.curve and partial(self.curve, basis)
        arm = self._split(self.sum(basis[..., None, :], list(self.parts)), curve)
        return arm if self.hurdle is None else replace(arm, hurdle=self.hurdle.arm_at(basis))

    def given(self, known: dict[str, Tensor]) -> Decoded:
        """The same rows, with these as further predictors that no treatment changes."""
        if not known:
            return self
        baseline, *effects = (part.movedim(-1, 0) for part in self.parts)
        added = torch.stack([values.expand_as(baseline[0]) for values in known.values()])
        parts = torch.cat([baseline, added]), *(torch.cat([x, 0 * added]) for x in effects)
        return replace(
            self, parts=tuple(x.movedim(0, -1) for x in parts), names=(*self.names, *known)
        )

    def fixed_at(self, arm: Arm) -> Decoded:
        """The same rows, with this linear arm as their predictor under any treatment."""
        part = torch.stack([arm.offset, *arm.loadings.unbind(-1), *arm.predictors.values()], -1)
        hurdle = self.hurdle and self.hurdle.fixed_at(arm.sides[-1])
        return replace(self, parts=(part,), effects=(), curve=None, hurdle=hurdle)

    @cached_property
    def observed(self) -> Arm:
        """The predictor under the recorded treatments."""
        return self.arm_at(self.received)

    def contrasts(self, basis: Tensor) -> list[Tensor]:
        """What each effect is multiplied by, under these values of φ."""
        centred = [basis[..., k] - centre for k, centre in enumerate(self.centre)]
        return [reduce(torch.add, (centred[k] for k in terms)) for terms in self.effects]

    def sum(self, basis: Tensor, parts: list[Tensor]) -> Tensor:
        """Add up some quantity of the baseline and of each effect, under these values of φ."""
        total = parts[0]
        for contrast, effect in zip(self.contrasts(basis), parts[1:], strict=True):
            total = torch.addcmul(total, contrast, effect)
        return total

    def departure(self, basis: Tensor) -> Tensor:
        """What the last layer's draws add to η under these values of φ, ``(draw, unit, time)``."""
        moved = self.sum(basis, self._departures)
        return moved if self.reach == math.inf else moved.clamp(-self.reach, self.reach)

    def departures(self) -> list[Tensor]:
        """Each side's :meth:`departure` under the recorded treatments."""
        return [side.departure(self.received) for side in self.sides]

    def with_fixed_noise(self) -> Decoded:
        """The same values, but no gradient reaches the likelihood's further predictors."""
        size = self.parts[0].shape[-1]
        free = torch.arange(size, device=self.recorded.device) < size - len(self.names)
        return replace(self, parts=tuple(torch.where(free, x, x.detach()) for x in self.parts))

    def _phi(self, treatment: Tensor | float) -> Tensor:
        return self.basis(torch.as_tensor(treatment).to(self.recorded))

    def _predictor(self, given: Tensor | None, latent: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        basis = self.received if given is None else given
        if basis[..., 0].numel() <= self.parts[0][..., 0].numel():
            arm = self.observed if given is None else self.arm_at(basis)
            eta, predictors = arm.eta(latent), arm.predictors
        else:  # Treatments are draws too, and loadings for each would be too large to form.
            arms, total = [self._split(part) for part in self.parts], partial(self.sum, basis)
            eta = total([arm.eta(latent) for arm in arms])
            eta = eta if self.curve is None else eta + self.curve(basis, latent)
            predictors = {n: total([arm.predictors[n] for arm in arms]) for n in self.names}
        if self.hurdle is not None:
            predictors = predictors | {"hurdle": self.hurdle._predictor(given, latent)[0]}
        return eta if self.designs.layer is None else self.departure(basis).add_(eta), predictors

    @cached_property
    def _departures(self) -> list[Tensor]:
        found = self.designs.departures
        return found if self.moves is None else list(map(torch.add, found, self.moves, strict=True))

    def _split(self, values: Tensor, curve: Callable[[Tensor], Tensor] | None = None) -> Arm:
        extra = len(self.names)
        offset, loadings, rest = values.split([1, values.shape[-1] - 1 - extra, extra], -1)
        predictors = dict(zip(self.names, rest.movedim(-1, 0).contiguous(), strict=True))
        return Arm(offset[..., 0], loadings, predictors, curve)


@dataclass(frozen=True)
class Outcome:
    """A likelihood at some values of η and its further predictors."""

    likelihood: Likelihood
    eta: Tensor
    predictors: dict[str, Tensor]

    @cached_property
    def distribution(self) -> Distribution:
        """The distribution of the site ``y``."""
        return self.likelihood.distribution(self.eta, **self.predictors)

    @property
    def mean(self) -> Tensor:
        """The expected outcome, in the model's units."""
        if type(self.likelihood).mean is Likelihood.mean:
            return self.distribution.mean
        return self.likelihood.mean(self.eta, **self.predictors)

    def at(self, period: int) -> Outcome:
        """One column, which keeps its time dimension."""
        predictors = {name: value[..., period, None] for name, value in self.predictors.items()}
        return Outcome(self.likelihood, self.eta[..., period, None], predictors)
