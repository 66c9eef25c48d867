"""Networks that sum up a row's history."""

import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.nn.utils.rnn import pack_padded_sequence

from cdvae_pyro.models.architecture import Hidden
from cdvae_pyro.models.layers import Dense
from cdvae_pyro.models.members import PerMember
from cdvae_pyro.terms import Batch
from cdvae_pyro.terms.inputs import Inputs


class Representation(nn.Module):
    """Maps what it reads, and any state, to ``(member, unit, time, width)`` and a new state."""

    reads: Tensor

    def __init__(self, plan: Hidden, inputs: Inputs) -> None:
        super().__init__()
        self.width, self.bound = plan.widths[-1], plan.bound
        self.families = [inputs.sources[i][0].family for i in plan.reads]
        self.register_buffer("reads", torch.tensor(plan.reads), persistent=False)

    def state_after(self, batch: Batch) -> Tensor | None:
        """The state after each unit's last row, wherever the padding begins."""
        return None


class Perceptron(Representation):
    """Hidden layers on a window of recent history. The first input must be the constant."""

    def __init__(self, plan: Hidden, inputs: Inputs, members: int) -> None:
        super().__init__(plan, inputs)
        self.layers, families = nn.ModuleList(), self.families
        for width in plan.widths:
            self.layers.append(Dense(members, families, width, gain=1.0, tied=True))
            families = ["hidden"] * width

    def forward(self, inputs: Tensor, state: None = None) -> tuple[Tensor, None]:
        hidden = inputs.clamp(-self.bound, self.bound)
        for layer in self.layers:
            hidden = silu(layer(hidden))
        return hidden, None


class Recurrence(Representation):
    """An LSTM for each member, over the whole history. A state is ``(unit, 2, member, width)``."""

    def __init__(self, plan: Hidden, inputs: Inputs, members: int) -> None:
        super().__init__(plan, inputs)
        cells = (nn.LSTM(len(plan.reads), self.width, batch_first=True) for _ in range(members))
        self.cells = PerMember(cells)

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        inputs, outputs, states = inputs.clamp(-self.bound, self.bound), [], []
        # Each member may have rows of its own, and draws count as further units.
        shape = broadcast_shape(inputs.shape, (len(self.cells), 1, 1, 1))
        for member, rows in enumerate(inputs.expand(shape).chunk(len(self.cells), -4)):
            start = None if state is None else tuple(state[:, :, member, None].permute(1, 2, 0, 3))
            output, end = self.cells[member](rows.flatten(0, -3), start)
            outputs.append(output.unflatten(0, rows.shape[:-2]))
            states.append(torch.cat(end).transpose(0, 1))
        return torch.cat(outputs, -4), torch.stack(states, 2)

    def state_after(self, batch: Batch) -> Tensor:
        inputs = batch.read(self.reads).clamp(-self.bound, self.bound)
        lengths = batch.present.sum(1)
        packed = pack_padded_sequence(inputs, lengths.clamp(min=1).cpu(), True, False)
        states = [torch.cat(cell(packed)[1]).transpose(0, 1) for cell in self.cells]
        return torch.stack(states, 2) * (lengths > 0)[:, None, None, None]


def representation(plan: Hidden, inputs: Inputs, members: int) -> Representation:
    """The network that a plan describes."""
    return (Recurrence if plan.recurrent else Perceptron)(plan, inputs, members)
