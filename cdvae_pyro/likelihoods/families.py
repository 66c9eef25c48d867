"""The built-in outcome families."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from cdvae_pyro.likelihoods.base import Likelihood
from cdvae_pyro.likelihoods.hurdles import Hurdle

#: A log mean is held below this, where samplers and float32 still work.
LARGEST_LOG_MEAN = 30.0


class Normal(Likelihood):
    """y ~ Normal(η, σ), where σ may vary with the history."""

    predictors = ("log_scale",)

    @property
    def refuses_spikes(self) -> bool:
        return type(self) is Normal

    def distribution(self, eta: Tensor, log_scale: Tensor) -> Distribution:
        return dist.Normal(eta, log_scale.exp(), validate_args=False)

    def conjugate(self, outcome: Tensor, **predictors: Tensor) -> tuple[Tensor, Tensor] | None:
        if type(self).distribution is not Normal.distribution:
            return None
        return outcome, (-2 * predictors["log_scale"]).exp()


class StudentT(Likelihood):
    """y ~ StudentT(ν, η, σ), with ν above 2 so that the variance exists."""

    predictors = ("log_scale",)

    def __init__(self) -> None:
        super().__init__()
        self.log_excess_df = nn.Parameter(torch.tensor(1.5))

    def distribution(self, eta: Tensor, log_scale: Tensor) -> Distribution:
        df = 2 + self.log_excess_df.exp()
        return dist.StudentT(df, eta, log_scale.exp(), validate_args=False)

    def precision(self, squared_error: Tensor, **predictors: Tensor) -> Tensor | None:
        if type(self).distribution is not StudentT.distribution:
            return None
        df = 2 + self.log_excess_df.exp()
        return (df + 1) / (df * (2 * predictors["log_scale"]).exp() + squared_error)


class LogNormal(Likelihood):
    """log y ~ Normal(η, σ)."""

    support = "positive"
    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> Distribution:
        # The mean is exp(η + σ²/2), which a wider σ would take beyond float32.
        return dist.LogNormal(_bounded(eta), log_scale.clamp(max=2).exp(), validate_args=False)

    def conjugate(self, outcome: Tensor, **predictors: Tensor) -> tuple[Tensor, Tensor] | None:
        if type(self).distribution is not LogNormal.distribution:
            return None
        return outcome.log(), (-2 * predictors["log_scale"].clamp(max=2)).exp()


class Gamma(Likelihood):
    """y ~ Gamma with mean exp(η) and coefficient of variation σ."""

    support = "positive"
    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> Distribution:
        shape = (-2 * log_scale).exp()
        return dist.Gamma(shape, shape / _bounded(eta).exp(), validate_args=False)


class Growth(Likelihood):
    """y ~ Normal(η y_t−1, σ y_t−1): changes, effects and noise are shares of the outcome before.

    The noise stops shrinking at a learned floor, where rounding or a limit of detection takes over.
    """

    support = "growth"
    predictors = ("log_scale",)

    def __init__(self) -> None:
        super().__init__()
        self.floor = nn.Parameter(torch.tensor(0.0))

    def distribution(
        self, eta: Tensor, log_scale: Tensor, previous: Tensor, least: Tensor
    ) -> Distribution:
        return dist.Normal(eta * previous, self._noise(log_scale, previous, least), False)

    def conjugate(self, outcome: Tensor, **predictors: Tensor) -> tuple[Tensor, Tensor] | None:
        if type(self).distribution is not Growth.distribution:
            return None
        previous = predictors["previous"]
        return outcome / previous, (previous / self._noise(**predictors)) ** 2

    def _noise(self, log_scale: Tensor, previous: Tensor, least: Tensor) -> Tensor:
        return log_scale.exp() * (previous + least * (4 * self.floor).exp())


class HurdleLogNormal(Hurdle):
    """Zero, or else a lognormal amount."""

    def __init__(self) -> None:
        super().__init__(LogNormal())


class HurdleGamma(Hurdle):
    """Zero, or else a gamma amount."""

    def __init__(self) -> None:
        super().__init__(Gamma())


class Bernoulli(Likelihood):
    """y ~ Bernoulli with log odds η."""

    support = "binary"

    def distribution(self, eta: Tensor) -> Distribution:
        return dist.Bernoulli(logits=eta, validate_args=False)


class Poisson(Likelihood):
    """y ~ Poisson with mean exp(η)."""

    support = "count"

    def distribution(self, eta: Tensor) -> Distribution:
        return _Poisson(_bounded(eta).exp(), validate_args=False)


class NegativeBinomial(Likelihood):
    """y ~ NegativeBinomial with mean μ = exp(η) and variance μ + σ²μ²."""

    support = "count"
    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> Distribution:
        # Past e⁸ the family is Poisson for any practical purpose, and lgamma loses its digits.
        log_shape = (-2 * log_scale).clamp(max=8)
        logits = _bounded(eta) - log_shape
        return dist.NegativeBinomial(log_shape.exp(), logits=logits, validate_args=False)


class ZeroInflatedPoisson(Likelihood):
    """y is 0 with a probability that varies with the history, and otherwise Poisson(exp(η))."""

    support = "count"
    predictors = ("gate",)

    def distribution(self, eta: Tensor, gate: Tensor) -> Distribution:
        # Training starts with few extra zeros, and the log odds may move quickly from there.
        rate, gate_logits = torch.broadcast_tensors(_bounded(eta).exp(), 2 * gate - 2)
        return dist.ZeroInflatedPoisson(rate, gate_logits=gate_logits, validate_args=False)


class _Poisson(dist.Poisson):
    """Takes each count's factorial once, and not for every member and node, as torch's does."""

    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.rate.log() - self.rate - (value + 1).lgamma()


def _bounded(log_mean: Tensor) -> Tensor:
    return log_mean.clamp(-LARGEST_LOG_MEAN, LARGEST_LOG_MEAN)


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "normal": Normal,
    "student_t": StudentT,
    "lognormal": LogNormal,
    "gamma": Gamma,
    "growth": Growth,
    "hurdle_lognormal": HurdleLogNormal,
    "hurdle_gamma": HurdleGamma,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "zero_inflated_poisson": ZeroInflatedPoisson,
}
