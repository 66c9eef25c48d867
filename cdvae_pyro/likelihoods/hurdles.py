"""Families for amounts that are often zero: whether there is any, and if so how much."""

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from cdvae_pyro.errors import SettingError
from cdvae_pyro.likelihoods.base import Likelihood


class Hurdle(Likelihood):
    """y is above 0 with log odds ``hurdle``, and then follows the ``amount`` family at η.

    Like η, the log odds have an offset and loadings on u of their own.

    Parameters
    ----------
    amount : Likelihood
        A family whose support is ``"positive"``.
    """

    support = "hurdle"

    def __init__(self, amount: Likelihood) -> None:
        super().__init__()
        if not isinstance(amount, Likelihood) or amount.support != "positive":
            raise SettingError(
                "A hurdle's amount must be a likelihood whose support is 'positive'."
            )
        self.amount = amount

    @property
    def predictors(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.amount.predictors

    def distribution(self, eta: Tensor, hurdle: Tensor, **predictors: Tensor) -> Distribution:
        return ZeroOr(self.amount.distribution(eta, **predictors), hurdle)

    def mean(self, eta: Tensor, **predictors: Tensor) -> Tensor:
        return predictors.pop("hurdle").sigmoid() * self.amount.mean(eta, **predictors)


class ZeroOr(TorchDistribution):
    """A draw of a positive ``amount`` with these log odds, and otherwise 0."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.nonnegative

    def __init__(self, amount: Distribution, log_odds: Tensor) -> None:
        self.amount, self.any = amount, dist.Bernoulli(logits=log_odds, validate_args=False)
        shape = dist.util.broadcast_shape(amount.batch_shape, log_odds.shape)
        super().__init__(torch.Size(shape), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.any.probs * self.amount.mean

    @property
    def variance(self) -> Tensor:
        return self.any.probs * self.amount.variance + self.any.variance * self.amount.mean**2

    def log_prob(self, value: Tensor) -> Tensor:
        positive = value > 0
        amount = self.amount.log_prob(value.where(positive, 1)).where(positive, 0)
        return self.any.log_prob(positive.to(self.any.logits.dtype)) + amount

    def sample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self.icdf(torch.rand(self._extended_shape(sample_shape)))

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile. If the amount has none, a draw takes its place wherever there is any."""
        within = 1 - (1 - value) / self.any.probs
        try:
            amount = self.amount.icdf(within.clamp(1e-6, 1 - 1e-6))
        except NotImplementedError:
            amount = self.amount.expand(within.shape).sample()
        return amount.where(within > 0, 0)
