"""Runs of consecutive rows, and the recurrent network that reads them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from cdvae_pyro.panel.panel import Panel

State = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Spans:
    """Runs of a panel's sorted rows, each within one unit, and whether each is held out."""

    first: Tensor
    length: Tensor
    held_out: Tensor

    @classmethod
    def records(cls, panel: Panel) -> Spans:
        """Each unit's whole record. Every fifth unit, in the order of their hashes, is held out."""
        held_out = np.argsort(np.argsort(panel.keys)) % 5 == 0
        return cls(*map(torch.tensor, (panel.starts[:-1], panel.lengths, held_out)))

    def windows(self, horizon: int) -> Spans:
        """The rows that follow each row of these records, up to `horizon` of them."""
        end = (self.first + self.length).repeat_interleave(self.length)
        first = torch.arange(len(end)) + 1
        held_out = self.held_out.repeat_interleave(self.length)
        return Spans(first, (end - first).clamp(max=horizon), held_out)[first < end]

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: Tensor) -> Spans:
        return Spans(self.first[index], self.length[index], self.held_out[index])

    def batches(self, size: int, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Each ``(span, step)`` cell's row and whether it exists. Padding repeats the last row."""
        order = torch.randperm(len(self)) if shuffle else self.length.argsort()
        for index in order.split(size):
            first, length = self.first[index, None], self.length[index, None]
            step = torch.arange(int(length.max()))
            yield first + step.minimum(length - 1), step < length


def reverse_gradient(values: Tensor, strength: float) -> Tensor:
    """Make whatever produced `values` work against whatever is trained on the result."""
    return values.detach() - strength * (values - values.detach())


class SequenceNetwork(nn.Module):
    """An LSTM's representation of the history, with heads for the arm and for each arm's outcome.

    Parameters
    ----------
    inputs, hidden : int
        The widths of a step's input and of every layer.
    arms : int
        The number of combinations of the treatments' arms.
    dropout : float
        The share of the LSTM's outputs dropped in training, the same ones at every step.
    context : int
        For a decoder, the width of the vector from which its memory starts.
    """

    def __init__(
        self, inputs: int, hidden: int, arms: int, dropout: float, context: int = 0
    ) -> None:
        super().__init__()

        def head(outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(hidden, hidden), nn.ELU(), nn.Linear(hidden, outputs))

        self.lstm = nn.LSTM(inputs, hidden, batch_first=True)
        self.dropout = nn.Dropout1d(dropout)
        self.represent = nn.Sequential(nn.Linear(hidden, hidden), nn.ELU())
        self.outcomes, self.log_odds = head(arms), head(arms - 1)
        if context:
            self.adapter = nn.Sequential(nn.Linear(context, 2 * hidden), nn.ELU())

    def surprise(self, representation: Tensor, arm: Tensor) -> Tensor:
        """−log P(arm) for ``(row, hidden)`` representations, and 0 where the arm is blank."""
        log_odds = pad(self.log_odds(representation), (1, 0))
        return cross_entropy(log_odds, arm.nan_to_num(-1).long(), ignore_index=-1, reduction="none")

    def outcome(self, representation: Tensor, arm: Tensor) -> Tensor:
        """The expected outcome of each row under its arm."""
        return self.outcomes(representation).gather(1, arm.long()[:, None])[:, 0]

    def start(self, context: Tensor) -> State:
        """A decoder's first state, from ``(span, context)``."""
        output, cell = self.adapter(context)[None].chunk(2, dim=-1)
        return output.contiguous(), cell.contiguous()

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Representations ``(span, step, hidden)`` of inputs ``(span, step, input)``."""
        outputs, last = self.lstm(inputs, state)
        return self.represent(self.dropout(outputs.mT).mT), last

    @torch.no_grad()
    def read(self, inputs: Tensor, records: Spans) -> Tensor:
        """Every row's representation, ``(row, hidden)``, from ``(row, input)``."""
        representations = torch.empty(len(inputs), self.lstm.hidden_size)
        for rows, present in records.batches(256):
            representations[rows[present]] = self(inputs[rows])[0][present]
        return representations
