"""Whole strategies, step by step from entry."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cdvae_pyro import canvas
from cdvae_pyro.errors import SettingError

MOST_DOTS = 30


def strategies(
    table: pd.DataFrame, names: tuple[str, str] = ("plan", "versus"), *, axes: Any = None
) -> np.ndarray:
    """The mean under each plan, or its survival curve for an event, beside their contrast.

    A cross marks a step that is mostly left to the model. It takes two axes.

    Parameters
    ----------
    table : pandas.DataFrame
        What :meth:`Fit.average_effect` returns for a ``plan``, or one group's rows of that.
    names : pair of str
        What to call the two plans.
    """
    _check(table, "plan", "fit.average_effect(panel, plan=..., versus=...)")
    left, right = both = canvas.several(axes, 1, 2, (10.0, 4.0))
    outcome, risk, entries = table.attrs["outcome"], table.attrs["risk"], canvas.Entries()
    for column, name, colour in zip(("plan", "versus"), names, canvas.ARMS[::-1], strict=True):
        mean, se = 1 - table[column] if risk else table[column], table[f"{column}_se"]
        entries.append((_curve(left, mean, mean - se, mean + se, colour), name))
    canvas.legend(left, entries, "± one standard error")
    _label(
        left,
        f"share without the event {outcome}" if risk else f"mean {outcome}",
        table.attrs["about"],
    )

    ratio, modelled = table.attrs["scale"] == "ratio", table[table["model"] > 0.5]
    curve = _curve(right, table["estimate"], table["lower"], table["upper"], canvas.INK)
    entries = [(curve, f"estimate and {canvas.percent(table.attrs['prob'])} interval")]
    if len(modelled):
        style = {**canvas.UNSUPPORTED, "color": canvas.VERMILION}
        (crosses,) = right.plot(modelled["estimate"], markersize=8, **style)
        entries.append((crosses, "mostly the model's answer"))
    right.axhline(ratio, color=canvas.INK, linewidth=0.7, zorder=1)
    canvas.legend(right, entries)
    name = f"risk {table.attrs['scale']}" if risk else f"{table.attrs['scale']} of mean {outcome}"
    _label(right, name, " against ".join(names))
    return both


def natural_course(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """What :meth:`Fit.natural_course` returns. The observed course should lie within the band."""
    _check(table, "observed", "fit.natural_course(panel)")
    ax, seen = canvas.one(ax), table["observed"]
    model = _curve(
        ax, table["simulated"], seen + table["lower"], seen + table["upper"], canvas.BLUE
    )
    (dots,) = ax.plot(seen, "s", color=canvas.INK, markersize=5 if len(seen) <= MOST_DOTS else 2)
    canvas.legend(ax, [(model, "simulated from entry"), (dots, "observed, weighted for dropout")])
    name = f"{'risk of' if table.attrs['risk'] else 'mean'} {table.attrs['outcome']}"
    _label(ax, name, "The natural course")
    return ax


def _check(table: pd.DataFrame, column: str, call: str) -> None:
    if not isinstance(table, pd.DataFrame) or column not in table or "risk" not in table.attrs:
        raise SettingError(f"Pass the result of {call}.")
    if table.index.nlevels > 1:
        raise SettingError("Pass one group's steps, as in table.loc[group].")


def _curve(ax: Axes, mean: pd.Series, lower: pd.Series, upper: pd.Series, colour: str) -> Any:
    band = ax.fill_between(mean.index, lower, upper, color=colour, alpha=0.18, lw=0)
    (line,) = ax.plot(mean, "o-" if len(mean) <= MOST_DOTS else "-", color=colour, markersize=4)
    return band, line


def _label(ax: Axes, name: str, title: str) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.label(ax, "step from entry", name, title)
