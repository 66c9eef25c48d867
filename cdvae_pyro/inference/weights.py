"""Weights α_t on each row's likelihood, from its propensity."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cdvae_pyro.errors import SettingError

#: By default the weights' standard deviation is at most this, and half of it at FEW_UNITS.
WIDEST_SPREAD, FEW_UNITS = 0.25, 1000
#: Propensities are held this far from 0 and 1.
MARGIN = 1e-3


@dataclass(frozen=True)
class Weighting:
    """Base class of weightings. Subclass it and write :meth:`raw`.

    Weights are scaled to mean 1, so that they move evidence between rows without shrinking it.

    Attributes
    ----------
    spread : float, optional
        Weights are drawn toward 1 until their standard deviation is at most this. Uneven weights
        cost precision, which small panels can least afford, so the default grows with the number
        of units, and goes at least halfway. ``math.inf`` leaves them as they are.
    """

    spread: float | None = None

    def __post_init__(self) -> None:
        if self.spread is not None and not self.spread >= 0:
            raise SettingError(f"spread must not be negative, but is {self.spread}.")

    def raw(self, received: Tensor, marginal: Tensor) -> Tensor:
        """Weights from the probability of the treatment received, given the history and overall."""
        raise NotImplementedError(f"{type(self).__name__} must define raw(received, marginal).")

    @torch.no_grad()
    def __call__(
        self, received: Tensor, marginal: Tensor, counted: Tensor, *, units: int
    ) -> Tensor:
        """Weights with mean 1 over the ``counted`` rows; tensors are ``(..., unit, time)``.

        ``units`` is the number of units in the whole panel.
        """

        def mean(values: Tensor) -> Tensor:
            rows = counted.sum((-2, -1), keepdim=True).clamp(min=1)
            return (values * counted).sum((-2, -1), keepdim=True) / rows

        raw = self.raw(received.clamp(MARGIN, 1 - MARGIN), marginal.clamp(MARGIN, 1 - MARGIN))
        excess = raw / mean(raw).clamp(min=1e-12) - 1
        limit = WIDEST_SPREAD * units / (units + FEW_UNITS) if self.spread is None else self.spread
        # A few rows whose treatment is certain hardly raise the spread, but must still be learned.
        most = 0.5 if self.spread is None else 1
        kept = (limit / mean(excess**2).sqrt().clamp(min=1e-12)).clamp(max=most)
        return torch.where(counted, 1 + kept * excess, 1)


class Overlap(Weighting):
    """The probability of any other arm (Li, Morgan and Zaslavsky 2018)."""

    def raw(self, received: Tensor, marginal: Tensor) -> Tensor:
        return 1 - received


class InversePropensity(Weighting):
    """Stabilised inverse propensity: P(w) / P(w | h)."""

    def raw(self, received: Tensor, marginal: Tensor) -> Tensor:
        return marginal / received


class ContextAware(Weighting):
    """1 + the odds of w overall over its odds given h (Hassanpour and Greiner 2019)."""

    def raw(self, received: Tensor, marginal: Tensor) -> Tensor:
        return 1 + marginal / (1 - marginal) * (1 - received) / received


class Unweighted(Weighting):
    """Every row counts alike."""

    def raw(self, received: Tensor, marginal: Tensor) -> Tensor:
        return torch.ones_like(received)


WEIGHTINGS: dict[str, type[Weighting]] = {
    "overlap": Overlap,
    "inverse": InversePropensity,
    "context": ContextAware,
    "none": Unweighted,
}
