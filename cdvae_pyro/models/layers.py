"""The one kind of layer that all members share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

#: The prior variance of a weight that should not be shrunk, in standardised units.
FLAT_VARIANCE = 100.0


class Dense(nn.Module):
    """A linear map for each member, whose weights have zero-mean normal priors.

    Parameters
    ----------
    members, outputs
        The weight is ``(member, input, output)``.
    families
        A label for each input. Inputs with one label share a learned prior variance.
    gain
        The initial size of the outputs.
    tied
        Whether all outputs share their variances, as hidden units should.

    Attributes
    ----------
    flat : ``(input, output)``
        Weights that are exempt from shrinkage.
    prior_variance
        Set where the model states the weights' prior itself, so that none is learned.
    """

    family: Tensor
    flat: Tensor
    prior_variance: float | None = None

    def __init__(
        self,
        members: int,
        families: Sequence[str],
        outputs: int,
        *,
        gain: float = 0.0,
        tied: bool = False,
    ) -> None:
        super().__init__()
        inputs, labels = len(families), list(dict.fromkeys(families))
        self.tied = tied
        self.weight = nn.Parameter(
            torch.randn(members, inputs, outputs) * gain / max(inputs, 1) ** 0.5
        )
        family = torch.tensor([labels.index(label) for label in families], dtype=torch.long)
        self.register_buffer("family", family, persistent=False)
        self.register_buffer("flat", torch.zeros(inputs, outputs, dtype=torch.bool), False)

    @property
    def learns_variance(self) -> Tensor:
        """Which weights have a prior variance that is learned, ``(input, output)``."""
        return ~self.flat & (self.prior_variance is None)

    def forward(self, inputs: Tensor) -> Tensor:
        """``([member,] unit, time, input)`` to ``(member, unit, time, output)``."""
        # Rows run fastest in memory: outputs are few, so that is the layout that vectorises.
        columns, weight = inputs.flatten(-3, -2).mT, self.weight.mT
        if inputs.dim() == 3:
            outputs = (weight.flatten(0, 1) @ columns).unflatten(0, weight.shape[:2])
        else:
            outputs = weight @ columns
        return outputs.mT.unflatten(1, inputs.shape[-3:-1])


class Column(NamedTuple):
    """The weights from which a layer computes one of its outputs."""

    layer: Dense
    output: int


class Curves(Dense):
    """A smooth function of each of some standardised inputs, added up.

    A small network is slow to find a sharp bend or a wave along one input. These bumps are there
    from the start, and each input's are shrunk together.
    """

    KNOTS = (-1.6, -0.8, 0.0, 0.8, 1.6)
    reads: Tensor
    knots: Tensor

    def __init__(self, members: int, reads: Sequence[int], outputs: int) -> None:
        super().__init__(members, [str(i) for _ in self.KNOTS for i in reads], outputs)
        self.register_buffer("reads", torch.tensor(reads, dtype=torch.long), persistent=False)
        self.register_buffer("knots", torch.tensor(self.KNOTS)[:, None, None], persistent=False)

    def basis(self, inputs: Tensor) -> Tensor:
        """The bumps, less their mean under a standard normal, ``(unit, time, bump)``."""
        distance = inputs.flatten(0, 1).T.index_select(0, self.reads) - self.knots
        mean = (-(self.knots**2) / 2.5).exp() / 5**0.5
        bumps = distance.square_().clamp_(max=16).mul_(-2).exp_().sub_(mean).mul_(3)
        return bumps.flatten(0, 1).T.unflatten(0, inputs.shape[:2])


class CalendarTerm(Dense):
    """A shock for each period plus a linear trend, common to all units.

    One more shock stands for periods that training never saw. No row informs it, so it keeps its
    prior: mean 0 and the spread of the others.
    """

    def __init__(self, members: int, periods: int) -> None:
        super().__init__(members, ["shock"] * (periods + 1) + ["trend"], 1)
        self.flat[-1] = True

    def at(self, period: Tensor, trend: Tensor) -> Tensor:
        """The term for ``(unit, time)`` rows, ``(member, unit, time)``."""
        shocks = self.weight[..., 0].index_select(1, period.flatten()).unflatten(1, period.shape)
        return shocks + self.weight[:, -1:] * trend

    def basis(self, period: Tensor, trend: Tensor) -> Tensor:
        """The inputs of which :meth:`at` is the linear function."""
        basis = trend.new_zeros(*period.shape, self.weight.shape[1])
        basis[..., -1] = trend
        return basis.scatter_(-1, period[..., None], 1.0)
