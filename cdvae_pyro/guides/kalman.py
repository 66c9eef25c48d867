"""A Kalman filter and smoother for messages about u, at a cost linear in the periods.

Each row tells about one number, loadings · u, so no matrix is ever inverted. Pyro's
``GaussianHMM`` factorises a block for every row and gives no filtered state before the last,
which is what ``given="past"`` consists of.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from cdvae_pyro.guides.messages import Evidence, Messages


class Pass(NamedTuple):
    """The filter run on some columns of shifts. Lists have one entry per period."""

    #: The mean of u before each row, and last of all after the final row.
    means: list[Tensor]  # each (..., latent, column)
    #: ``shift - precision * loadings · mean``.
    innovations: list[Tensor]  # each (..., 1, column)


class Filter:
    """The covariances and gains for a zero-mean prior, which any shifts can then be run through.

    Parameters
    ----------
    loadings : ``(..., time, latent)``
    precision : ``(..., time)``
    variance : ``(..., 1, latent)``
        The prior's.
    decay : ``(..., time, latent)``
        Each row's correlation of u with the row before, or None for a static u. A drifting u has
        unit variance.

    Attributes
    ----------
    covariances : each ``(..., latent, latent)``
        Of u before each row.
    precision, spread : ``(..., time, 1)``
        Each row's precision, and the variance of loadings · u before it.
    """

    def __init__(
        self, loadings: Tensor, precision: Tensor, variance: Tensor, decay: Tensor | None
    ) -> None:
        loadings, precision = loadings.contiguous()[..., None], precision[..., None, None]
        covariance = _initial_covariance(variance, loadings[..., 0])
        # Covariances are float64: a precise row subtracts nearly all of one from itself.
        steps = zip(loadings.double().unbind(-3), precision.double().unbind(-3), strict=True)
        self.covariances: list[Tensor] = []
        gains, spreads = [], []
        for (loading, weight), drift in zip(steps, _drifts(decay), strict=False):
            self.covariances.append(drift(covariance))
            gain, spread, covariance = _absorb(self.covariances[-1], loading, weight)
            gains.append(gain)
            spreads.append(spread)

        self.precision = precision[..., 0].to(loadings.dtype)
        self.spread = torch.cat(spreads, -2).to(loadings.dtype)
        self.loadings, self.precisions = loadings.unbind(-3), self.precision[..., None].unbind(-3)
        self.gains = torch.stack(gains).to(loadings.dtype).unbind()
        self.decays = None if decay is None else decay[..., None].unbind(-3)

    def run(self, shifts: Tensor) -> Pass:
        """Filter ``(..., time, column)`` shifts."""
        means, innovations = map(list, zip(*self._steps(shifts), strict=True))
        return Pass(
            [*means, torch.addcmul(means[-1], self.gains[-1], innovations[-1])], innovations
        )

    def filtered(self, run: Pass) -> Tensor:
        """The mean of u given the rows before each, ``(..., time, latent, column)``."""
        return torch.stack(run.means[:-1], -3)

    def smoothed(self, run: Pass) -> Tensor:
        """The mean of u given all rows, ``(..., time or 1, latent, column)``."""
        if self.decays is None:
            return run.means[-1].unsqueeze(-3)
        # The Bryson–Frazier recursion: each row's mean is corrected by covariance @ adjoint.
        scaled = torch.cat(run.innovations, -2) / (1 + self.precision * self.spread)
        adjoint, adjoints = torch.zeros_like(run.means[0]), []
        for t, innovation in reversed(list(enumerate(scaled.unsqueeze(-2).unbind(-3)))):
            pull = torch.addcmul(
                innovation, self.precisions[t], _dot(self.gains[t], adjoint), value=-1
            )
            adjoints.append(torch.addcmul(adjoint, self.loadings[t], pull))
            adjoint = self.decays[t] * adjoints[-1]
        covariances = torch.stack(self.covariances, -3).to(adjoint.dtype)
        return self.filtered(run) + covariances @ torch.stack(adjoints[::-1], -3)

    def whitened(self, columns: Tensor) -> Tensor:
        """From ``precision * X``, a W with WᵀW = XᵀV⁻¹X, where V is the rows' joint covariance."""
        variance = self.precision * (1 + self.precision * self.spread)
        innovations = torch.cat([innovation for _, innovation in self._steps(columns)], -2)
        return innovations.mul_(torch.where(variance > 0, variance.rsqrt(), 0))

    def _steps(self, shifts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The mean before each row, and that row's innovation."""
        size = self.gains[0].shape[-2]
        mean = self.gains[0].new_zeros(*shifts.shape[:-2], size, shifts.shape[-1])
        for t, shift in enumerate(shifts.to(mean.dtype).unsqueeze(-2).unbind(-3)):
            mean = mean if self.decays is None else self.decays[t] * mean
            expected = _dot(self.loadings[t], mean)
            innovation = torch.addcmul(shift, self.precisions[t], expected, value=-1)
            yield mean, innovation
            mean = torch.addcmul(mean, self.gains[t], innovation)


def messages_from_the_past(
    evidence: Evidence, loadings: Tensor, mean: Tensor, variance: Tensor, decay: Tensor | None
) -> Messages:
    """Fit each row's message in turn, from the rows before it alone (assumed-density filtering).

    Messages fitted to the whole record would carry later outcomes into earlier rows.
    """
    covariance, mean = _initial_covariance(variance, loadings), mean.double().mT
    fitted = []
    steps = zip(loadings.double()[..., None].unbind(-3), _drifts(decay), strict=False)
    for t, (loading, drift) in enumerate(steps):
        mean = mean if decay is None else decay[..., t, :, None] * mean
        covariance = drift(covariance)
        expected, spread = _dot(loading, mean), _dot(loading, covariance @ loading)
        precision, shift = evidence.at(t).matched(expected[..., 0], spread[..., 0])
        gain, _, covariance = _absorb(covariance, loading, precision[..., None])
        mean = mean + gain * (shift[..., None] - precision[..., None] * expected)
        fitted.append((precision, shift))
    return Messages(*(torch.cat(parts, -1) for parts in zip(*fitted, strict=True)))


def _initial_covariance(variance: Tensor, loadings: Tensor) -> Tensor:
    shape = (*loadings.shape[:-2], 1, loadings.shape[-1])
    return torch.diag_embed(variance.double().expand(shape)[..., 0, :])


def _drifts(decay: Tensor | None) -> Iterable[Callable[[Tensor], Tensor]]:
    """For each period, what the passing of time does to the covariance of u."""
    if decay is None:
        return repeat(lambda covariance: covariance)
    decay = decay.double().movedim(-2, 0)
    kept, fresh = decay[..., None] * decay[..., None, :], torch.diag_embed(1 - decay**2)
    return [partial(torch.addcmul, new, old) for new, old in zip(fresh, kept, strict=True)]


def _absorb(
    covariance: Tensor, loading: Tensor, precision: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One row's gain, the variance of loadings · u before it, and the covariance after it."""
    reach = (covariance * loading).sum(-2)[..., None]
    spread = _dot(loading, reach)
    gain = reach / (1 + precision * spread)
    return gain, spread, torch.addcmul(covariance, precision * gain, reach.mT, value=-1)


def _dot(vector: Tensor, columns: Tensor) -> Tensor:
    if columns.shape[-1] > 16:
        return vector.mT @ columns
    return (vector * columns).sum(-2, keepdim=True)  # quicker than many tiny matrix products
