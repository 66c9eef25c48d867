"""The distribution of one covariate's next value, for each kind of covariate."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cdvae_pyro.terms.covariates import Covariate


@dataclass(frozen=True)
class Motion:
    """How a covariate that changes follows from its predictor η and from noise.

    ========== ==================================================================================
    ``linear`` normal about η
    ``log``    lognormal
    ``hurdle`` zero, with log odds of its own, or else lognormal
    ``count``  Poisson, with a lognormal rate whose mean is exp(η)
    ``logit``  one of two values; or a category, each level with log odds against all the others
    ========== ==================================================================================
    """

    link: Literal["linear", "log", "hurdle", "count", "logit"]
    #: The values that several units have, if there are only a few; otherwise empty.
    values: tuple[float, ...]
    whole: bool
    nonnegative: bool
    #: On a log scale, η and the covariate's signal are ``(log(value + lift) - centre) / scale``.
    lift: float = 0.0
    centre: float = 0.0
    scale: float = 1.0
    #: The standard deviation of the log of a count's rate.
    dispersion: float = 0.0

    @property
    def logged(self) -> bool:
        """Whether it moves on a log scale."""
        return self.link in ("log", "hurdle", "count")

    @property
    def chancy(self) -> bool:
        """Whether a draw takes a uniform number besides its normal noise."""
        return self.link not in ("linear", "log") or self.whole or bool(self.values)

    def signal(self, covariate: Covariate, columns: Tensor) -> Tensor:
        """A covariate's ``(..., column)`` values on the scale of η."""
        if not self.logged:
            return columns
        # Standardised float32 tells nothing smaller from 0.
        lifted = (covariate.raw(columns) + self.lift).clamp(min=1e-7 * abs(covariate.centre[0]))
        return ((lifted.log() - self.centre) / self.scale).float()

    def draw(
        self, covariate: Covariate, eta: Tensor, noise: Tensor, uniform: Tensor | None
    ) -> Tensor:
        """The covariate's columns, from its ``(..., output)`` predictors and their noise."""
        if uniform is None and self.link == "linear" and not self.nonnegative:
            return eta + noise
        if self.link == "logit" or covariate.levels is not None or len(self.values) == 2:
            # A chance is all of its distribution, so there is no further noise.
            value = eta.sigmoid() if self.link == "logit" else covariate.raw(eta)
            if self.link == "logit" and self.values:
                value = self.values[0] + value * (self.values[1] - self.values[0])
        elif self.link == "count":
            spread = self.dispersion * (noise - self.dispersion / 2)
            value = self._amount(eta) * spread.exp()
        else:
            value = self._amount(eta + noise) if self.logged else covariate.raw(eta + noise)
        if uniform is None:
            return covariate.scaled(value.clamp(min=0))
        if covariate.levels is not None:
            return covariate.scaled(_category(value, uniform))
        value = value[..., 0]
        if self.link == "hurdle":
            chance = eta[..., 1].sigmoid()
            value = self._nearest(value, uniform / chance) * (uniform < chance)
        else:
            value = (_poisson if self.link == "count" else self._nearest)(value, uniform)
        return covariate.scaled(value[..., None])

    def _amount(self, eta: Tensor) -> Tensor:
        return (self.centre + self.scale * eta.clamp(-12, 12).double()).exp()

    def _nearest(self, value: Tensor, uniform: Tensor) -> Tensor:
        """A valid value, chosen at random between the two neighbours so that the mean is kept."""
        if self.values:
            grid = value.new_tensor(self.values)
            above = torch.searchsorted(grid, value.contiguous()).clamp(max=len(grid) - 1)
            high, low = grid[above], grid[(above - 1).clamp(min=0)]
            return torch.where(value - low > uniform * (high - low), high, low)
        value = (value + uniform).floor() if self.whole else value
        return value.clamp(min=0) if self.nonnegative else value


def _category(others: Tensor, uniform: Tensor) -> Tensor:
    """Indicators of the levels after the first, from their chances."""
    others = others.clamp(min=0)
    chances = torch.cat([(1 - others.sum(-1, keepdim=True)).clamp(min=0), others], -1).cumsum(-1)
    level = (chances[..., :-1] < uniform[..., None] * chances[..., -1:]).sum(-1)
    return one_hot(level, chances.shape[-1])[..., 1:]


def _poisson(rate: Tensor, uniform: Tensor) -> Tensor:
    """The quantile: Cornish and Fisher's guess, mended by a step either way."""
    z = torch.special.ndtri(uniform)
    count = (rate + rate.sqrt() * z + (z**2 - 1) / 6 * rate.clamp(max=1)).round().clamp(min=0)
    below, through = (torch.special.gammaincc(count + k, rate) for k in (0, 1))
    return count + 1.0 * (through < uniform) - 1.0 * ((below >= uniform) & (count > 0))
