"""Handing a strategy's answer over from the weights to the model, step by step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Means(NamedTuple):
    """One plan's mean at each step, in the outcome's own units."""

    #: By the weights: ``(step, replicate)``; and ``(step, draw)`` draws of their bias.
    weighted: np.ndarray
    bias: np.ndarray
    #: By the model, ``(step, draw)``.
    simulated: np.ndarray


@dataclass(frozen=True)
class Blend:
    """Two plans' means. Where the weights run out, the model goes on from where they left off."""

    sides: tuple[Means, Means]
    #: At each step from 0 to 1: whether there are enough followers, and whether their traits are
    #: like the other plan's.
    enough: np.ndarray
    alike: np.ndarray
    #: Whether the means are risks, and otherwise the range that they lie in.
    risk: bool
    bounds: tuple[float, float]

    def of(self, link: Callable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A function of the two means: its estimate, its error, and the adjustment in it."""
        replicates = link(*(x.weighted - x.bias.mean(1, keepdims=True) for x in self.sides))
        doubt = link(*(x.weighted[:, :1] - x.bias for x in self.sides)).var(1)
        drawn = link(*(x.simulated for x in self.sides))
        found = _mixed(self.alike, replicates[:, 0], drawn.mean(1))
        own = _mixed(self.alike, jackknife(replicates) + doubt, drawn.var(1))
        estimate = link(*map(self._continued, self.sides))

        # The model is as far off as the weights show it to be, and goes on straying at that pace.
        gaps = estimate - link(*(x.simulated.mean(1) for x in self.sides))
        shown = np.nan_to_num((found - estimate) ** 2 - own).clip(min=0)
        growth, variance, idle, errors = np.diff(drawn.var(1), prepend=0).clip(min=0), 0.0, 0.0, []
        for k, share in enumerate(self.enough):
            variance = float(_mixed(share, own[k], np.nan_to_num(variance) + growth[k]))
            idle = (1 - share) * (idle + 1)
            misfit = max(shown[k], (gaps[k] * idle / max(k + 1 - idle, 1)) ** 2)
            errors.append(np.sqrt(variance + _mixed(share, 0, misfit)))
        unadjusted = link(*(x.weighted[:, 0] for x in self.sides))
        return estimate, np.array(errors), _mixed(self.enough, found - unadjusted, 0)

    def _continued(self, side: Means) -> np.ndarray:
        simulated, found = side.simulated.mean(1), [0.0]
        own = _mixed(self.alike, side.weighted[:, 0] - side.bias.mean(1), simulated)
        for share, mean, now, before in zip(
            self.enough, own, simulated, [0, *simulated], strict=False
        ):
            # The model's hazard acts on those that remain.
            scale = (1 - found[-1]) / max(1 - before, 1e-9) if self.risk else 1
            mean = _mixed(share, mean, found[-1] + scale * (now - before))
            found.append(float(mean.clip(*((found[-1], 1) if self.risk else self.bounds))))
        return np.array(found[1:])


def jackknife(replicates: np.ndarray) -> np.ndarray:
    """The variance at each step, from the whole panel's estimate and then each replicate's."""
    groups = replicates.shape[1] - 1
    return np.square(replicates[:, 1:] - replicates[:, :1]).sum(1) * (groups - 1) / groups


def _mixed(share: np.ndarray, one: np.ndarray | float, other: np.ndarray | float) -> np.ndarray:
    """A share of one and the rest of the other. What has no share may be NaN."""
    return np.where(share > 0, share * one, 0) + np.where(share < 1, (1 - share) * other, 0)
