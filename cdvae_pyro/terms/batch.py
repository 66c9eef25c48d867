"""Padded tensors for some units: what a model and a guide are called with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Whole records of some units, padded at the end to one length.

    Every field is ``(unit, time)`` unless stated. Blanks and padding hold harmless fill values,
    since a masked NaN would still poison gradients. Simulated rows have their draws in front.

    Attributes
    ----------
    inputs : ``(unit, time, input)``
        The standardised history h_t.
    covariates : ``(unit, time, column)``
    treatment, outcome
        x_t, w_t and y_t, in the model's units. Several treatments have a last dimension.
    known
        Shaped like ``treatment``: where that is not blank.
    extra : ``(unit, time, column)``
        The further columns that the likelihood's link reads.
    previous
        Under a relative link the latest outcome, and otherwise 1.
    anchor, spread
        A first guess of η, from the previous outcome and ``extra``, and its typical error.
    period, trend
        The index of the calendar period, and calendar time.
    elapsed
        Typical steps since the unit's previous row.
    previous_treatment : ``(unit, time, code)``
        As :meth:`Treatment.code` gives it; 0 also if there is no earlier row.
    first
        Whether the unit has no earlier recorded outcome.
    present, assigned, recorded, observed
        Whether the row exists; has its treatments; has an outcome; has both.
    """

    inputs: Tensor
    covariates: Tensor
    treatment: Tensor
    known: Tensor
    outcome: Tensor
    extra: Tensor
    previous: Tensor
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

    @classmethod
    def in_turn(cls, batches: Sequence[Batch]) -> Batch:
        """The same units' rows, one batch after another."""
        fields = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(torch.cat(field, 1) for field in fields))

    @property
    def shape(self) -> torch.Size:
        """The number of units and of periods."""
        return self.present.shape[-2:]

    @property
    def treatment_or_blank(self) -> Tensor:
        """The treatments, with NaN for a blank."""
        return self.treatment.where(self.known, torch.nan)

    def read(self, positions: Tensor | Sequence[int]) -> Tensor:
        """The inputs at these positions, which increase, ``(..., unit, time, position)``."""
        if len(positions) == self.inputs.shape[-1]:
            return self.inputs
        index = torch.as_tensor(positions, dtype=torch.long, device=self.inputs.device)
        chosen = self.inputs.flatten(0, -2).index_select(1, index)
        return chosen.unflatten(0, self.inputs.shape[:-1])

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Apply one function, such as indexing the leading dimensions, to every field."""
        return Batch(*map(function, vars(self).values()))

    def to(self, device: torch.device | str) -> Batch:
        """The same batch on a device."""
        return self.map(lambda field: field.to(device))

    def take(self, units: Tensor) -> Batch:
        """The units at these positions."""
        return self.map(lambda field: field.index_select(0, units))

    def __repr__(self) -> str:
        units, periods = self.shape
        return f"Batch({units} units, {periods} periods, {self.inputs.shape[-1]} inputs)"
