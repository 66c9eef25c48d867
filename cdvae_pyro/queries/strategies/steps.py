"""Which row is each unit's first step, its second, and so on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.terms import Records


@dataclass(frozen=True)
class Steps:
    """Records from their first known treatment, for as long as a plan can be followed in them."""

    #: Each step's sorted row, or −1. A unit whose treatment is fixed may miss a visit and return,
    #: and its latest row then stands in.
    rows: np.ndarray  # (unit, step)
    #: Whether that row is the step's own, and has an outcome.
    measured: np.ndarray
    #: Whether the panel goes on long enough to have held the unit's next step.
    open: np.ndarray
    #: Each sorted row's treatments, with those that are fixed filled in.
    treatment: Tensor

    @classmethod
    def of(cls, records: Records) -> Self:
        """Lay a panel out."""
        panel, kind = records.panel, records.encoding.treatment
        unit, treatment = panel.unit_of_row, pd.DataFrame(kind.split(records.treatment).numpy())
        started = pd.Series(panel.assigned).groupby(unit).cummax().to_numpy()
        if not len(own := np.flatnonzero(started)):
            raise PanelError(f"No row has a {panel.columns.title!r}, so no unit has an entry.")
        step = _numbered(records, own)
        rows = np.full((panel.n_units, step.max() + 1), -1)
        rows[unit[own], step] = own
        measured = (rows >= 0) & ~np.isnan(panel.outcome[rows])
        followed = (rows >= 0) & panel.assigned[rows]
        if fixed := records.encoding.fixed and panel.fixed:
            treatment, followed = treatment.groupby(unit).ffill(), _until_last(followed | measured)
        if panel.columns.event:  # Any later outcome shows that the event had not yet happened.
            measured = followed = followed & _until_last(measured)
        followed = np.logical_and.accumulate(followed, 1)
        rows = np.where(followed, np.maximum.accumulate(rows, 1) if fixed else rows, -1)
        values = kind.joined(torch.tensor(treatment.to_numpy()))
        return cls(rows, measured & followed, panel.clock[rows] < panel.clock.max(), values)

    @cached_property
    def waiting(self) -> int:
        """How many steps pass before units differ in their treatment, if they ever do."""
        taken = (self.treatment[rows[rows >= 0]] for rows in self.rows.T)
        return next((step for step, own in enumerate(taken) if (own != own[:1]).any()), 0)

    def after(self, count: int) -> Steps:
        """Without so many first steps, which then serve as history."""
        rows, measured, lasts = (x[:, count:] for x in (self.rows, self.measured, self.open))
        return Steps(rows, measured, lasts, self.treatment)

    def first(self, horizon: int) -> Steps:
        """Exactly so many steps, of which the last may be beyond every record."""
        more = (0, 0), (0, max(horizon - self.rows.shape[1], 0))
        fields = (self.rows, -1), (self.measured, False), (self.open, False)
        rows, measured, lasts = (np.pad(x, more, constant_values=v)[:, :horizon] for x, v in fields)
        return Steps(rows, measured, lasts, self.treatment)


def _numbered(records: Records, rows: np.ndarray) -> np.ndarray:
    """Steps from 0, by the schedule or the calendar that units share, or else by their visits."""
    unit, clock = records.panel.unit_of_row[rows], records.panel.clock[rows]
    entry = np.maximum.accumulate(np.arange(len(rows)) * (np.diff(unit, prepend=-1) > 0))
    passed = np.cumsum(records.elapsed.numpy()[rows], dtype=np.float64)
    ranks = (
        np.unique(x, return_inverse=True)[1] for x in ((passed - passed[entry]).round(3), clock)
    )
    last = np.diff(unit, append=-1) != 0
    shared = min((rank - rank[entry] for rank in ranks), key=lambda step: step[last].sum())
    return shared if (shared[last] + 1).sum() <= 2 * len(rows) else np.arange(len(rows)) - entry


def _until_last(marked: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(marked[:, ::-1], 1)[:, ::-1]
