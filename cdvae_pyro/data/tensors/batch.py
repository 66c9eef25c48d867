"""Padded tensors for some units: what a model and a guide are called with."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Whole records of some units, padded at the end to one length.

    Every field is ``(unit, time)`` unless stated. Blanks and padding hold harmless fill values,
    since a masked NaN would still poison gradients.

    Attributes
    ----------
    inputs : ``(unit, time, input)``
        The standardised history h_t.
    treatment, outcome
        w_t, and y_t in the model's units.
    log_exposure
        Added to the linear predictor; 0 for a panel without exposure.
    anchor, spread
        A first guess of the linear predictor from the previous outcome, and its typical error.
    period, trend
        The index of the calendar period, and calendar time.
    elapsed
        Typical steps since the unit's previous row.
    previous_treatment
        −1 untreated, 1 treated, 0 blank or no earlier row.
    first
        Whether the unit has no earlier recorded outcome.
    present, assigned, recorded, observed
        Whether the row exists; has a treatment; has an outcome; has both.
    """

    inputs: Tensor
    treatment: Tensor
    outcome: Tensor
    log_exposure: Tensor
    anchor: Tensor
    spread: Tensor
    period: Tensor
    trend: Tensor
    elapsed: Tensor
    previous_treatment: Tensor
    first: Tensor
    present: Tensor
    assigned: Tensor
    recorded: Tensor
    observed: Tensor

    @property
    def shape(self) -> torch.Size:
        """The number of units and of periods."""
        return self.present.shape

    def to(self, device: torch.device | str) -> Batch:
        """The same batch on a device."""
        return Batch(*(field.to(device) for field in vars(self).values()))

    def take(self, units: Tensor) -> Batch:
        """The units at these positions."""
        return Batch(*(field.index_select(0, units) for field in vars(self).values()))

    def __repr__(self) -> str:
        units, periods = self.shape
        return f"Batch({units} units, {periods} periods, {self.inputs.shape[-1]} inputs)"
