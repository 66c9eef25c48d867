"""What an outcome family is: a map from a linear predictor η to a Pyro distribution."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from cdvae_pyro.errors import SettingError
from cdvae_pyro.likelihoods.links import LINKS, Link


class Likelihood(nn.Module):
    """Base class of outcome families. Subclass it and write :meth:`distribution`.

    Declare any parameters as for a single model, on an unconstrained scale; each member gets its
    own copy. No derivatives and no guide are needed.

    Attributes
    ----------
    support : {"real", "positive", "count", "binary"}
        The values that outcomes take. It names the :attr:`link`, and so the scale of η: the
        outcome itself (standardised), its log, the log rate, or the log odds.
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

    support: ClassVar[str] = "real"
    predictors: ClassVar[tuple[str, ...]] = ()

    @property
    def link(self) -> Link:
        """How outcomes relate to η, how they are scaled, and which further columns they need."""
        return LINKS[self.support]

    @property
    def refuses_spikes(self) -> bool:
        """Whether a few wild outcomes would decide a fit by themselves."""
        return False

    def distribution(self, eta: Tensor, *args: Any, **predictors: Any) -> Distribution:
        """The distribution of the outcome. Arguments broadcast against each other."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution(eta, ...).")

    def mean(self, eta: Tensor, **predictors: Tensor) -> Tensor:
        """The expected outcome. Override it if the distribution has no ``mean``."""
        return self.distribution(eta, **predictors).mean

    def conjugate(self, outcome: Tensor, **predictors: Tensor) -> tuple[Tensor, Tensor] | None:
        """``(z, precision)`` if the density is exactly proportional to N(z; η, 1/precision)."""
        return None

    def precision(self, squared_error: Tensor, **predictors: Tensor) -> Tensor | None:
        """For a scale mixture of normals about η, the precision to expect after such an error."""
        return None


def check_family(family: Likelihood) -> None:
    """Refuse a likelihood that is declared wrongly, or that has no mean to take effects on."""
    name = type(family).__name__
    if family.support not in LINKS:
        raise SettingError(f"{name}.support must be one of {list(LINKS)}, not {family.support!r}.")
    if family.link.hurdle and not hasattr(family, "amount"):
        raise SettingError(f"{name} cannot be a hurdle by itself: use Hurdle(a positive family).")
    if isinstance(family.predictors, str):
        raise SettingError(f"{name}.predictors must be a tuple, as in ({family.predictors!r},).")
    eta = torch.ones(1, 1, 1, dtype=torch.float32)
    predictors = dict.fromkeys([*family.predictors, *["hurdle"] * family.link.hurdle], 0 * eta)
    predictors |= {"previous": eta, "least": eta} if family.link.relative else {}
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
