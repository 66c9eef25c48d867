"""Each row's likelihood as a Gaussian message about its linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.likelihoods import Bernoulli, Likelihood
from cdvae_pyro.models.decoder import Arm, in_turn
from cdvae_pyro.terms import Batch

#: The width over which a log-density is smoothed before anything is known.
FIRST_WIDTH = 0.3
#: The least variance, and the least precision.
TINY = 1e-8
#: The most that one pass may move η on a log or logit scale.
LONGEST_STEP = 2.0


class Messages(NamedTuple):
    """exp(shift · s − precision · s² / 2) in s = loadings · u, for each row; 0 if unobserved."""

    precision: Tensor
    shift: Tensor


#: From messages to the mean and variance of each row's s under the posterior they imply.
Marginals = Callable[[Messages], tuple[Tensor, Tensor]]

_hermegauss = cache(np.polynomial.hermite_e.hermegauss)


def hermite_rule(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a standard normal, along a new leading dimension of ``like``."""
    nodes, weights = _hermegauss(size)
    shape = (size, *[1] * like.dim())
    return like.new_tensor(nodes).view(shape), like.new_tensor(weights / weights.sum()).view(shape)


@dataclass(frozen=True)
class Evidence:
    """The likelihood of some rows as a function of s = η − offset.

    It uses only values of the log-density, never derivatives, so it serves any family, smooth or
    not. Its arithmetic is float64, because counts in the thousands leave float32 no digits for
    the small differences taken here.
    """

    likelihood: Likelihood
    outcome: Tensor
    observed: Tensor
    offset: Tensor
    predictors: dict[str, Tensor]

    @classmethod
    def of(cls, likelihood: Likelihood, batch: Batch, arm: Arm) -> Evidence:
        """The evidence of a batch's rows. Under a hurdle each row has two columns."""
        if arm.hurdle is None:
            return cls(likelihood, batch.outcome, batch.observed, arm.offset, arm.predictors)
        some, family = batch.outcome > 0, likelihood.get_submodule("amount")
        assert isinstance(family, Likelihood)
        amount = batch.outcome.where(some, 1), batch.observed & some, arm.offset, arm.predictors
        hurdle = Evidence(Bernoulli(), some.float(), batch.observed, arm.hurdle.offset, {})
        sides = Evidence(family, *amount), hurdle
        names = "outcome", "observed", "offset"
        columns = [in_turn([getattr(side, name) for side in sides]) for name in names]
        return InTurn(likelihood, *columns, {}, sides)  # type: ignore[call-arg, arg-type]

    def linked(self) -> Tensor:
        """The outcomes roughly on the scale of η."""
        return self.likelihood.link.on_eta(self.outcome, self.predictors.get("previous"))

    def at(self, period: int) -> Evidence:
        """The evidence of one column, which keeps its time dimension."""
        column = slice(period, period + 1)
        return Evidence(
            self.likelihood,
            self.outcome[..., column],
            self.observed[..., column],
            self.offset[..., column],
            {name: value[..., column] for name, value in self.predictors.items()},
        )

    def exact(self) -> Messages | None:
        """The messages, if the likelihood is itself Gaussian in η."""
        conjugate = self.likelihood.conjugate(self.outcome, **self.predictors)
        if conjugate is None:
            return None
        precision = conjugate[1] * self.observed
        return Messages(precision, precision * (conjugate[0] - self.offset))

    def reweighted(self, marginals: Marginals, spread: Tensor) -> Messages | None:
        """Rough messages for a scale mixture of normals, by one round of reweighting.

        They cost a third of :meth:`fitted`. ``spread`` is the prior
        variance of s, which at first explains its share of each error.
        """
        error = self.outcome - self.offset
        if (peak := self.likelihood.precision(0 * error, **self.predictors)) is None:
            return None

        def after(squares: Tensor) -> Messages:
            precision = self.likelihood.precision(squares, **self.predictors)
            assert precision is not None
            precision = precision * self.observed
            return Messages(precision, precision * error)

        with torch.no_grad():
            mean, variance = marginals(after(error**2 / (1 + peak * spread)))
            squares = ((error - mean) ** 2 + variance).float()
        return after(squares)

    @torch.no_grad()
    def propagated(self, marginals: Marginals, messages: Messages) -> Messages:
        """Those messages after a few damped rounds of expectation propagation.

        Under heavy tails a row may be an outlier or the truth. An expansion follows one of the
        two, and only matched moments are as wide as both.
        """
        for share in (1.0, 0.5, 0.5):
            mean, variance = marginals(messages)
            others = variance / (1 - variance * messages.precision).clamp(min=1e-6)
            found = self.matched(
                mean + others * (messages.precision * mean - messages.shift), others
            )
            messages = Messages(
                *(a + share * (b - a) for a, b in zip(messages, found, strict=True))
            )
        return messages

    def log_density(self, s: Tensor) -> Tensor:
        """log p(y | s), for ``s`` with any further leading dimensions."""
        predictors = {name: value.double() for name, value in self.predictors.items()}
        outcome = self.likelihood.distribution(self.offset + s, **predictors)
        return outcome.log_prob(self.outcome.double())

    def fitted(self, marginals: Marginals, passes: int) -> Messages:
        """Messages that agree with the posterior they imply: damped Newton steps on the ELBO.

        The first pass expands each row about its own outcome, as a GLM does. A later pass may not
        place a row's pseudo-observation much farther away than that outcome, which keeps the
        steps short where the log-density is flat or convex, as in the tails of a Student-t.

        The result is differentiable in the offset, and treats the expansion itself as fixed.
        """
        with torch.no_grad():
            offset = self.offset.double()
            mean = home = self.linked() - offset
            slope, precision = self._expansion(mean, torch.full_like(mean, FIRST_WIDTH))
            precision = precision.clamp(min=0.05)  # an extra zero, say, has almost none
            reach = precision.rsqrt()
            for step in range(passes):
                target, variance = marginals(self._about(mean, slope, precision))
                if step and self.likelihood.link.compression:
                    move = ((target - mean) * self.observed).abs().amax(-1, keepdim=True)
                    target = torch.lerp(mean, target, (LONGEST_STEP / move).clamp(max=1))
                mean = target
                slope, precision = self._expansion(mean, variance.clamp(TINY, 1.0).sqrt())
                caution = 0.3 if step == passes - 1 else 1.0
                least = caution * slope.abs() / ((home - mean).abs() + reach)
                precision = precision.maximum(least).clamp(min=TINY)
        return self._about(mean + offset - self.offset, slope, precision)

    @torch.no_grad()
    def tilted(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Combine s ~ N(mean, variance) with each row alone, by quadrature.

        Returns the log predictive density of the outcome, and the new mean and variance of s.
        """
        mean, variance = mean.double(), variance.double().clamp(min=TINY)

        def alone(messages: Messages) -> tuple[Tensor, Tensor]:
            narrowed = variance / (1 + variance * messages.precision)
            return mean + narrowed * (messages.shift - messages.precision * mean), narrowed

        exact = self.exact()
        peak, narrowed = alone(exact or self.fitted(alone, passes=3))
        if exact is not None:
            ratio = _log_normal(peak, mean, variance) - _log_normal(peak, peak, narrowed)
            return self.log_density(peak) + ratio, peak, narrowed

        # Nodes around the peak catch a sharp likelihood, and nodes over the prior its heavy tails.
        nodes, weights = hermite_rule(10, mean)
        narrowed = narrowed * 1.3
        s = torch.cat([mean + variance.sqrt() * nodes, peak + narrowed.sqrt() * nodes])
        prior = _log_normal(s, mean, variance)
        proposal = torch.logaddexp(prior, _log_normal(s, peak, narrowed))
        mass = torch.cat([weights, weights]).log() + prior - proposal + self.log_density(s)
        share = mass.softmax(0)
        new_mean = (share * s).sum(0)
        spread = (share * (s - new_mean) ** 2).sum(0)
        return mass.logsumexp(0), new_mean, spread.maximum(narrowed / 4)

    def matched(self, mean: Tensor, variance: Tensor) -> Messages:
        """The messages that take N(mean, variance) to the moments of :meth:`tilted`."""
        variance = variance.clamp(min=TINY)
        _, new_mean, new_variance = self.tilted(mean, variance)
        precision = (1 / new_variance - 1 / variance).clamp(min=TINY)
        return self._about(new_mean, (new_mean - mean) / variance, precision)

    def _expansion(self, mean: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density's slope and curvature averaged over N(mean, width²), by 3 nodes."""
        step = math.sqrt(3) * width
        below, at, above = self.log_density(torch.stack([mean - step, mean, mean + step]))
        return (above - below) / (2 * step), (2 * at - above - below) / step**2

    def _about(self, mean: Tensor, slope: Tensor, precision: Tensor) -> Messages:
        precision = torch.where(self.observed, precision, 0)
        return Messages(precision, torch.where(self.observed, slope + precision * mean, 0))


@dataclass(frozen=True)
class InTurn(Evidence):
    """The evidence of a likelihood that factors, with a row's factors in neighbouring columns."""

    sides: tuple[Evidence, ...]

    def at(self, period: int) -> Evidence:
        row, side = divmod(period, len(self.sides))
        return self.sides[side].at(row)

    def linked(self) -> Tensor:
        return in_turn([side.linked() for side in self.sides])

    def log_density(self, s: Tensor) -> Tensor:
        pairs = zip(self.sides, s.unflatten(-1, (-1, len(self.sides))).unbind(-1), strict=True)
        return in_turn([side.log_density(own) for side, own in pairs])


def _log_normal(value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return -0.5 * ((value - mean) ** 2 / variance + (2 * math.pi * variance).log())
