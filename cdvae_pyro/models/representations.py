"""Networks that sum up a row's history."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.nn.utils.rnn import pack_padded_sequence

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.features import Features
from cdvae_pyro.models.layers import Dense
from cdvae_pyro.models.members import PerMember

#: Hidden layers see inputs clipped here, so that one wild value cannot swing them.
LARGEST_INPUT = 5.0


class Perceptron(nn.Module):
    """Hidden layers on a window of recent history. The first input must be the constant."""

    def __init__(self, members: int, families: list[str], widths: tuple[int, ...]) -> None:
        super().__init__()
        self.width = widths[-1]
        self.layers = nn.ModuleList()
        for width in widths:
            self.layers.append(Dense(members, families, width, gain=1.0, tied=True))
            families = ["hidden"] * width

    def forward(self, inputs: Tensor, state: None = None) -> tuple[Tensor, None]:
        """The representation, ``(member, unit, time, width)``. There is no state to carry."""
        hidden = inputs.clamp(-LARGEST_INPUT, LARGEST_INPUT)
        for layer in self.layers:
            hidden = silu(layer(hidden))
        return hidden, None

    def state_after(self, inputs: Tensor, batch: Batch) -> None:
        """The state after each unit's last row."""
        return None


class Recurrence(nn.Module):
    """An LSTM for each member over the whole history, every past outcome included."""

    def __init__(self, members: int, inputs: int, width: int = 32) -> None:
        super().__init__()
        self.width = width
        self.cells = PerMember(nn.LSTM(inputs, width, batch_first=True) for _ in range(members))

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The representation, and the state ``(unit, 2, member, width)`` after the last column."""
        inputs = inputs.clamp(-LARGEST_INPUT, LARGEST_INPUT)
        outputs, states = [], []
        for member, cell in enumerate(self.cells):
            start = None if state is None else tuple(state[:, :, member, None].permute(1, 2, 0, 3))
            output, end = cell(inputs, start)
            outputs.append(output)
            states.append(torch.cat(end).transpose(0, 1))
        return torch.stack(outputs), torch.stack(states, 2)

    def state_after(self, inputs: Tensor, batch: Batch) -> Tensor:
        """The state after each unit's last row, wherever the padding begins."""
        inputs = inputs.clamp(-LARGEST_INPUT, LARGEST_INPUT)
        packed = pack_padded_sequence(inputs, batch.present.sum(1).cpu(), True, False)
        return torch.stack([torch.cat(cell(packed)[1]).transpose(0, 1) for cell in self.cells], 2)


def latest_inputs(features: Features) -> list[int]:
    """The inputs that a recurrent network needs: x_t, w_t−1, y_t−1 and where the row stands."""
    wanted = features.positions(
        "constant", "covariates", "scores", "outcomes", "position", "calendar"
    )
    return sorted(
        wanted + [i for i, name in enumerate(features.names) if name == "treatment lag 1"]
    )
