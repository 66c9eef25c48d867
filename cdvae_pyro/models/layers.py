"""The one kind of layer that all members share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cdvae_pyro.models.architecture import Bumps

#: The prior variance of a weight that should not be shrunk, in standardised units.
FLAT_VARIANCE = 100.0


def bounded(departure: Tensor, bound: float) -> Tensor:
    """A departure, bent smoothly so that it stays within a bound."""
    return departure * (1 + (departure / bound) ** 2).rsqrt()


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
    """

    family: Tensor
    #: Each weight's prior variance.
    variance: Tensor  # (member, input, output)
    #: Where training learns that variance, which is wherever the model does not :meth:`fix` it.
    learned: Tensor  # (input, output)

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
        self.register_buffer("variance", torch.ones(self.weight.shape), persistent=False)
        self.register_buffer("learned", torch.ones(inputs, outputs).bool(), persistent=False)

    def fix(self, inputs: Any, outputs: Any, variance: float = FLAT_VARIANCE) -> None:
        """State the prior variance of some weights."""
        self.variance[:, inputs, outputs], self.learned[inputs, outputs] = variance, False

    def shrink(self, rate: float, size: Tensor) -> None:
        """Follow the prior's gradient in steps of ``rate / size``, implicitly: none overshoots."""
        stiffness = size * self.variance
        self.weight.mul_(stiffness).div_(stiffness.add_(rate))

    def forward(self, inputs: Tensor, weight: Tensor | None = None) -> Tensor:
        """``([member,] unit, time, input)`` to ``(member, unit, time, output)``."""
        # Rows run fastest in memory: outputs are few, so that is the layout that vectorises.
        columns, weight = inputs.flatten(-3, -2).mT, (self.weight if weight is None else weight).mT
        if inputs.dim() == 3:
            outputs = (weight.flatten(0, 1) @ columns).unflatten(0, weight.shape[:2])
        else:
            outputs = weight @ columns
        return outputs.mT.unflatten(-2, inputs.shape[-3:-1])


class Column(NamedTuple):
    """The weights from which a layer computes one of its outputs."""

    layer: Dense
    output: int

    @property
    def learned(self) -> Tensor:
        """Which of these weights have a learned prior variance."""
        return self.layer.learned[:, self.output]


class Curves(Dense):
    """A smooth function of each of some standardised inputs, added up.

    A small network is slow to find a sharp bend or a wave along one input. These bumps are there
    from the start, and each input's are shrunk together.
    """

    reads: Tensor
    knots: Tensor
    #: Each bump's mean under a standard normal.
    means: Tensor

    def __init__(self, members: int, plan: Bumps, outputs: int) -> None:
        super().__init__(members, [str(i) for _ in plan.knots for i in plan.reads], outputs)
        self.plan = plan
        self.register_buffer("reads", torch.tensor(plan.reads, dtype=torch.long), persistent=False)
        knots, width = torch.tensor(plan.knots)[:, None, None], plan.width
        means = (-(knots**2) / (2 + 2 * width**2)).exp() / (1 + width**-2) ** 0.5
        self.register_buffer("knots", knots, persistent=False)
        self.register_buffer("means", means, persistent=False)

    def basis(self, inputs: Tensor) -> Tensor:
        """The bumps, less their means, ``(..., unit, time, bump)``."""
        width = self.plan.width
        distance = inputs.flatten(0, -2).T.index_select(0, self.reads) - self.knots
        # The floor keeps exp() clear of subnormal numbers, which are slow.
        bumps = distance.square_().mul_(-0.5 / width**2).clamp_(min=-32).exp_().sub_(self.means)
        return bumps.mul_(self.plan.height).flatten(0, 1).T.unflatten(0, inputs.shape[:-1])


class CalendarTerm(Dense):
    """A shock for each period plus a linear trend, common to all units.

    One more shock stands for periods that training never saw. No row informs it, so it keeps its
    prior: mean 0 and the spread of the others.
    """

    def __init__(self, members: int, periods: int, outputs: int) -> None:
        super().__init__(members, ["shock"] * (periods + 1) + ["trend"], outputs)

    def at(self, period: Tensor, trend: Tensor) -> Tensor:
        """The term for ``([draw,] unit, time)`` rows, ``(member or draw, unit, time, output)``."""
        weight, period = self.weight.movedim(-1, 0), period[0] if period.dim() > 2 else period
        shocks = weight.flatten(0, 1).index_select(1, period.flatten())
        shocks = shocks.view(len(weight), -1, *period.shape)
        return (shocks + weight[..., -1:, None] * trend).movedim(0, -1)

    def basis(self, period: Tensor, trend: Tensor) -> Tensor:
        """The inputs of which :meth:`at` is the linear function."""
        basis = trend.new_zeros(*period.shape, self.weight.shape[1])
        basis[..., -1] = trend
        return basis.scatter_(-1, period[..., None], 1.0)
