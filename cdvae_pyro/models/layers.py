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
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / inputs**0.5)
        family = torch.tensor([labels.index(label) for label in families])
        self.register_buffer("family", family, persistent=False)
        self.register_buffer("flat", torch.zeros(inputs, outputs, dtype=torch.bool), False)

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
