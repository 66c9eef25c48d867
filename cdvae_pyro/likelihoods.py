"""Outcome families: each maps a linear predictor η to a Pyro distribution."""

from __future__ import annotations

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from cdvae_pyro.data.tensors.scaling import SUPPORTS, Support
from cdvae_pyro.errors import SettingError

#: A log mean is held below this, where samplers and float32 still work.
LARGEST_LOG_MEAN = 30.0


class Likelihood(nn.Module):
    """Base class of outcome families. Subclass it and write :meth:`distribution`.

    Declare any parameters as for a single model, on an unconstrained scale; each member gets its
    own copy. No derivatives and no guide are needed.

    Attributes
    ----------
    support : {"real", "positive", "count", "binary"}
        The values that outcomes take. It also sets the scale of η: the outcome itself
        (standardised), its log, the log rate, or the log odds.
    predictors : tuple of str
        Further quantities that vary with the history and the treatment. Each reaches
        :meth:`distribution` as a keyword argument and starts at 0, except ``"log_scale"``, which
        starts at the log of the outcome's typical one-step error.

    Examples
    --------
    >>> class Laplace(Likelihood):
    ...     predictors = ("log_scale",)
    ...
    ...     def distribution(self, eta, log_scale):
    ...         return dist.Laplace(eta, log_scale.exp())
    """

    support: ClassVar[Support] = "real"
    predictors: ClassVar[tuple[str, ...]] = ()

    def distribution(self, eta: Tensor, *args: Any, **predictors: Any) -> TorchDistribution:
        """The distribution of the outcome. Arguments broadcast against each other."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution(eta, ...).")

    def mean(self, eta: Tensor, **predictors: Tensor) -> Tensor:
        """The expected outcome. Override it if the distribution has no ``mean``."""
        return self.distribution(eta, **predictors).mean

    def conjugate(self, outcome: Tensor, **predictors: Tensor) -> tuple[Tensor, Tensor] | None:
        """``(z, precision)`` if the density is exactly proportional to N(z; η, 1/precision)."""
        return None


class Normal(Likelihood):
    """y ~ Normal(η, σ), where σ may vary with the history."""

    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> TorchDistribution:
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

    def distribution(self, eta: Tensor, log_scale: Tensor) -> TorchDistribution:
        df = 2 + self.log_excess_df.exp()
        return dist.StudentT(df, eta, log_scale.exp(), validate_args=False)


class LogNormal(Likelihood):
    """log y ~ Normal(η, σ)."""

    support = "positive"
    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> TorchDistribution:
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

    def distribution(self, eta: Tensor, log_scale: Tensor) -> TorchDistribution:
        shape = (-2 * log_scale).exp()
        return dist.Gamma(shape, shape / _bounded(eta).exp(), validate_args=False)


class Bernoulli(Likelihood):
    """y ~ Bernoulli with log odds η."""

    support = "binary"

    def distribution(self, eta: Tensor) -> TorchDistribution:
        return dist.Bernoulli(logits=eta, validate_args=False)


class Poisson(Likelihood):
    """y ~ Poisson with mean exp(η)."""

    support = "count"

    def distribution(self, eta: Tensor) -> TorchDistribution:
        return dist.Poisson(_bounded(eta).exp(), validate_args=False)


class NegativeBinomial(Likelihood):
    """y ~ NegativeBinomial with mean μ = exp(η) and variance μ + σ²μ²."""

    support = "count"
    predictors = ("log_scale",)

    def distribution(self, eta: Tensor, log_scale: Tensor) -> TorchDistribution:
        # Past e⁸ the family is Poisson for any practical purpose, and lgamma loses its digits.
        log_shape = (-2 * log_scale).clamp(max=8)
        logits = _bounded(eta) - log_shape
        return dist.NegativeBinomial(log_shape.exp(), logits=logits, validate_args=False)


class ZeroInflatedPoisson(Likelihood):
    """y is 0 with a probability that varies with the history, and otherwise Poisson(exp(η))."""

    support = "count"
    predictors = ("gate",)

    def distribution(self, eta: Tensor, gate: Tensor) -> TorchDistribution:
        # Training starts with few extra zeros, and the log odds may move quickly from there.
        rate, gate_logits = torch.broadcast_tensors(_bounded(eta).exp(), 2 * gate - 2)
        return dist.ZeroInflatedPoisson(rate, gate_logits=gate_logits, validate_args=False)


def check_family(family: Likelihood) -> None:
    """Refuse a likelihood that is declared wrongly, or that has no mean to take effects on."""
    name = type(family).__name__
    if family.support not in SUPPORTS:
        raise SettingError(
            f"{name}.support must be one of {list(SUPPORTS)}, not {family.support!r}."
        )
    if isinstance(family.predictors, str):
        raise SettingError(f"{name}.predictors must be a tuple, as in ({family.predictors!r},).")
    eta = torch.ones(1, 1, 1, dtype=torch.float32)
    predictors = dict.fromkeys(family.predictors, 0 * eta)
    try:
        family.distribution(eta, **predictors)
    except (TypeError, NotImplementedError) as error:
        raise SettingError(
            f"{name} needs a distribution() that takes eta and the predictors "
            f"{family.predictors}: {error}"
        ) from error
    try:
        finite = bool(family.mean(eta, **predictors).isfinite().all())
    except NotImplementedError:
        finite = False
    if not finite:
        raise SettingError(
            f"{name} has no mean, and an effect is a difference of means. Override mean()."
        )


def _bounded(log_mean: Tensor) -> Tensor:
    return log_mean.clamp(-LARGEST_LOG_MEAN, LARGEST_LOG_MEAN)


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "normal": Normal,
    "student_t": StudentT,
    "lognormal": LogNormal,
    "gamma": Gamma,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "zero_inflated_poisson": ZeroInflatedPoisson,
}
