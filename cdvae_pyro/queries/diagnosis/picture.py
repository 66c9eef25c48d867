"""A diagnosis as a picture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cdvae_pyro import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BINS, MOST_BALANCED = 30, 12


def draw(
    rows: pd.DataFrame, balance: pd.DataFrame, activity: pd.Series, levels: pd.Series, axes: Any
) -> np.ndarray:
    """Overlap, balance, calibration and latent activity, each titled with its finding's level."""
    axes = canvas.several(axes, 2, 2, (10.0, 7.0))

    def title(name: str) -> str:
        return f"{name.capitalize()}: {levels[name]}"

    _overlap(axes[0], rows)
    canvas.label(axes[0], "held-out propensity", "rows", title("overlap"))
    hidden = _balance(axes[1], balance)
    canvas.label(axes[1], "standardised difference between arms", "", title("balance") + hidden)
    _calibration(axes[2], rows["pit"].to_numpy())
    canvas.label(
        axes[2], "outcome's rank in its held-out prediction", "density", title("calibration")
    )
    _activity(axes[3], activity)
    canvas.label(axes[3], "direction of u", "share of variance revealed", title("latent"))
    return axes


def _overlap(ax: Axes, rows: pd.DataFrame) -> None:
    edges = np.linspace(0, 1, BINS + 1)

    def steps(chosen: pd.Series, **style: Any) -> Any:
        return ax.stairs(np.histogram(rows["propensity"][chosen], edges)[0], edges, **style)

    entries = [
        (steps(rows["treatment"] == arm, color=canvas.ARMS[arm], linestyle=line, lw=1.5), name)
        for arm, (name, line) in enumerate((("untreated", "--"), ("treated", "-")))
    ]
    if not rows["supported"].all():
        area = steps(~rows["supported"], fill=True, fc="none", ec=canvas.GREY, hatch="xxx", lw=0)
        entries.append((area, "unsupported"))
    canvas.legend(ax, entries)


def _balance(ax: Axes, table: pd.DataFrame) -> str:
    """Draw the least balanced inputs, and return a note if some were left out."""
    table = table.dropna().abs()
    if table.empty:
        canvas.notice(ax, "Nothing to balance among the supported rows.")
        return ""
    worst = table.iloc[np.argsort(table.max(axis=1).to_numpy())[-MOST_BALANCED:]]
    places = np.arange(len(worst))
    ax.hlines(places, worst["before"], worst["after"], canvas.GREY, linewidth=0.7)
    (before,) = ax.plot(worst["before"], places, "o", color=canvas.VERMILION, fillstyle="none")
    (after,) = ax.plot(worst["after"], places, "o", color=canvas.BLUE)
    ax.axvline(0.1, color=canvas.INK, linewidth=0.7, linestyle=":")
    canvas.ticks(ax.yaxis, places, worst.index, fontsize="small")
    canvas.legend(ax, [(before, "before weighting"), (after, "after")])
    return f" (the worst {len(worst)} of {len(table):,} inputs)" if len(worst) < len(table) else ""


def _calibration(ax: Axes, ranks: np.ndarray) -> None:
    density, edges = np.histogram(ranks, 10, (0, 1), density=True)
    # The normal approximation to one bin's binomial count.
    chance = 1.96 * np.sqrt((len(density) - 1) / len(ranks))
    band = ax.axhspan(1 - chance, 1 + chance, color=canvas.GREY, alpha=0.3, linewidth=0)
    line = ax.stairs(density, edges, color=canvas.BLUE, linewidth=1.5)
    ax.set_ylim(0, max(2.0, 1.3 * density.max()))
    canvas.legend(ax, [(line, "observed"), (band, "95% range if calibrated")])


def _activity(ax: Axes, activity: pd.Series) -> None:
    if activity.empty:
        canvas.notice(ax, "This fit has no latent.")
        return
    ax.bar(np.arange(1, len(activity) + 1), activity, color=canvas.BLUE)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set_ylim(0, max(1.0, 1.05 * activity.max()))
