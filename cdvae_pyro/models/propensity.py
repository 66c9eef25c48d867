"""The propensity e(h_t) = P(w_t = 1 | h_t)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cdvae_pyro.data.tensors.batch import Batch
from cdvae_pyro.data.tensors.encoding import Encoding
from cdvae_pyro.models.layers import CalendarTerm, Dense
from cdvae_pyro.models.representations import Perceptron

WIDTH = 12


class Propensity(nn.Module):
    """A logistic regression with period effects, plus one small hidden layer.

    It shares nothing with the outcome model, so that a doubly robust average has two chances.
    Each previous treatment has its own intercept and period effects: starting and stopping are
    different decisions, and either may be rare.
    """

    def __init__(self, encoding: Encoding, members: int) -> None:
        super().__init__()
        families = list(encoding.features.families)
        self.start = math.log(encoding.treated_share / (1 - encoding.treated_share))
        self.representation = Perceptron(members, families, (WIDTH,))
        self.skip = Dense(members, families, 1)
        self.readout = Dense(members, ["hidden"] * WIDTH, 1, gain=0.1)
        self.staying = nn.Parameter(torch.zeros(members, 1, 1))
        self.calendar = CalendarTerm(members, encoding.calendar.periods)
        self.staying_calendar = CalendarTerm(members, encoding.calendar.periods)
        self.skip.flat[0] = True
        self.calendar.flat[:] = self.staying_calendar.flat[:] = False

    def forward(self, batch: Batch) -> Tensor:
        """The log odds of treatment, ``(member, unit, time)``."""
        hidden, _ = self.representation(batch.inputs)
        history = (self.skip(batch.inputs) + self.readout(hidden))[..., 0]
        previous = batch.previous_treatment
        calendar = self.calendar.at(batch.period, batch.trend)
        staying = self.staying_calendar.at(batch.period, batch.trend)
        # The multiples let log odds reach several units in the few hundred steps of a fit.
        return (
            self.start + history + 2 * (calendar + previous * staying) + 8 * self.staying * previous
        )


def cross_entropy(log_odds: Tensor, batch: Batch) -> Tensor:
    """The propensity's loss for each row, and 0 where the treatment is blank."""
    treatment = batch.treatment.expand_as(log_odds)
    return binary_cross_entropy_with_logits(log_odds, treatment, reduction="none") * batch.assigned
