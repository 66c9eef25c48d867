"""Values so far from all others that they look like a slip, or a code for a blank."""

import numpy as np

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel

#: A spike is this many times farther from the median than any ordinary value. A long tail,
#: however heavy, has no such gap.
GAP = 10.0
#: At most this share of the values can be spikes.
LARGEST_SHARE = 0.02


def find_spikes(panel: Panel, values: np.ndarray | None = None) -> np.ndarray:
    """The sorted rows of any spikes in some values, by default the outcome.

    One unit that is simply far larger than the rest has none.
    """
    values = panel.outcome if values is None else values
    rows = np.flatnonzero(~np.isnan(values))
    if not (most := int(LARGEST_SHARE * len(rows))):
        return rows[:0]
    distance = np.abs(values[rows] - np.median(values[rows]))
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
    advice = "a normal fit by itself. If it is a slip or a code, mend or blank it; if not, use"
    name = f"Outcome {panel.columns.outcome!r}"
    _refuse(panel, panel.outcome, name, f"{advice} likelihood='student_t'.")


def refuse_wild_doses(panel: Panel, name: str, doses: np.ndarray) -> None:
    """Refuse a panel in which a few doses would decide the slope of the response."""
    advice = "the response by itself. Mend or blank it or, if it is right, use the dose's log."
    _refuse(panel, np.where(doses == 0, np.nan, doses), f"Dose {name!r}", advice)


def _refuse(panel: Panel, values: np.ndarray, name: str, decides: str) -> None:
    if len(spikes := find_spikes(panel, values)):
        raise PanelError(
            f"{name} is {values[spikes[0]]:g} in {panel.where(int(spikes[0]))}, over {GAP:g} times "
            f"as far from the median as any ordinary value ({len(spikes):,} such in all), and "
            f"would decide {decides}"
        )
