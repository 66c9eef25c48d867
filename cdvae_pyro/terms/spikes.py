"""Outcomes so far from all others that they look like a slip, or a code for a blank."""

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel

#: A spike is this many times farther from the median than any ordinary outcome. A long tail,
#: however heavy, has no such gap.
GAP = 10.0
#: At most this share of the outcomes can be spikes, of at least this many.
LARGEST_SHARE, FEWEST_ROWS = 0.02, 100


def find_spikes(panel: Panel) -> np.ndarray:
    """The sorted rows of any spikes. One unit that is simply far larger than the rest has none."""
    rows = np.flatnonzero(~np.isnan(panel.outcome))
    if len(rows) < FEWEST_ROWS:
        return rows[:0]
    distance = np.abs(panel.outcome[rows] - np.median(panel.outcome[rows]))
    most = int(LARGEST_SHARE * len(rows))
    farthest = np.sort(np.partition(distance, -most - 1)[-most - 1 :])
    gaps = np.flatnonzero((farthest[1:] > GAP * farthest[:-1]) & (farthest[0] > 0))
    if not len(gaps):
        return rows[:0]
    beyond = distance > farthest[gaps[0]]
    unit = panel.unit_of_row[rows]
    large = np.bincount(unit, beyond) > np.maximum(np.bincount(unit) / 2, 1)
    return rows[:0] if large.any() else rows[beyond]


def refuse_spikes(panel: Panel) -> None:
    """Refuse a panel in which a few outcomes would decide a fit by least squares."""
    spikes = find_spikes(panel)
    if len(spikes):
        raise PanelError(
            f"Outcome {panel.columns.outcome!r} is {panel.outcome[spikes[0]]:g} in "
            f"{panel.where(int(spikes[0]))}, over {GAP:g} times as far from the median as any "
            f"ordinary value ({len(spikes):,} such in all), and would decide a normal fit by "
            "itself. If it is a slip or a code, mend or blank it; if not, use "
            "likelihood='student_t'."
        )
