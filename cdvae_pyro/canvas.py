"""Axes, colours and text. Ids and column names are never read as mathtext."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from cdvae_pyro.errors import SettingError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

#: Okabe and Ito's palette for the colour-blind.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREY, INK = PALETTE[0], PALETTE[1], "#8C8C8C", "#222222"
#: The colours of treatments 0 and 1.
ARMS = (BLUE, VERMILION)
#: How a point that the data cannot speak for is drawn.
UNSUPPORTED: dict[str, Any] = {"marker": "x", "color": GREY, "linestyle": "none"}
LONGEST_TICK = 24
#: Artists and their names, for a legend.
Entries = list[tuple[Any, str]]


def one(ax: Axes | None) -> Axes:
    """The caller's axes, or those of a new figure."""
    return _new(1, 1, (6.4, 4.0))[0] if ax is None else ax


def several(axes: Any, rows: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    """The caller's axes as a flat array, or those of a new figure with this grid."""
    if axes is None:
        return _new(rows, columns, size)
    flat = np.ravel(axes)
    if len(flat) != rows * columns:
        raise SettingError(f"This plot needs {rows * columns} axes, not {len(flat)}.")
    return flat


def label(ax: Axes, x: str, y: str, title: str = "") -> None:
    """Name the axes and the plot, and drop the frame's top and right."""
    ax.set_xlabel(textwrap.fill(x, 64), parse_math=False)
    ax.set_ylabel(textwrap.fill(y, 40), parse_math=False)
    ax.set_title(textwrap.fill(title, 72), loc="left", fontsize="medium", parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def ticks(axis: Axis, places: Any, names: Iterable[object], **style: Any) -> None:
    """Put named ticks at these places."""
    axis.set_ticks(places, [_clipped(name) for name in names], parse_math=False, **style)


def slanted(names: Iterable[object]) -> dict[str, Any]:
    """The style that keeps these names apart along a horizontal axis."""
    lengths = [len(str(name)) + 2 for name in names]
    crowded = max(lengths, default=0) * len(lengths) > 60
    return {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}


def legend(ax: Axes, entries: Entries, title: str = "") -> None:
    """A legend of artists and their names."""
    handles, names = zip(*entries, strict=True)
    # Names are filled in afterwards, since Matplotlib may drop those that start with "_".
    box = ax.legend(
        handles, ["?"] * len(names), fontsize="small", framealpha=0.85, edgecolor="none"
    )
    box.set_title(title)
    box.get_title().set(fontsize="small", parse_math=False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def zero_line(ax: Axes) -> None:
    """Mark where there is no effect."""
    ax.axhline(0, color=INK, linewidth=0.7, zorder=1)


def notice(ax: Axes, text: str) -> None:
    """Say, in place of a plot, why there is nothing to draw."""
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes, parse_math=False)
    ax.set(xticks=[], yticks=[])


def percent(prob: float) -> str:
    """An interval's probability, as in "90%"."""
    return f"{100 * prob:g}%"


def _clipped(name: object) -> str:
    text = str(name)
    return text if len(text) <= LONGEST_TICK else f"{text[: LONGEST_TICK - 1]}…"


def _new(rows: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    from matplotlib import pyplot

    _, axes = pyplot.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    return axes.ravel()
