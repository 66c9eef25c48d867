"""Whether a fit can be trusted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cdvae_pyro.errors import PanelError
from cdvae_pyro.plots import canvas
from cdvae_pyro.plots.sample import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from cdvae_pyro.results.diagnosis.findings import Diagnosis
    from cdvae_pyro.results.fit import Fit

BINS = 30
REPLICATES = 200
MOST_BALANCED = 12


def training(fit: Fit, *, axes: Any = None) -> np.ndarray:
    """The reconstruction term, the KL term and β at each step, on three axes.

    A KL that falls to 0 and stays there is posterior collapse. Draw two fits on the same axes to
    compare them; each takes the next colour and line style.
    """
    axes, history = canvas.several(axes, 1, 3, (10.0, 3.0)), fit.history
    names = {"reconstruction": "reconstruction per row", "kl": "KL per unit", "beta": "β"}
    steps = np.arange(1, len(history) + 1)
    for ax, (column, name) in zip(axes, names.items(), strict=True):
        earlier = len(ax.lines)
        colour = canvas.PALETTE[earlier % len(canvas.PALETTE)]
        ax.plot(steps, history[column], ("-", "--", ":")[earlier % 3], color=colour, linewidth=1.2)
        canvas.label(ax, "step", name)
    axes[1].update_datalim([(1, 0)])
    axes[1].autoscale_view()
    axes[2].set_ylim(-0.05, 1.05 * max(axes[2].dataLim.y1, 1))
    return axes


def predictive_check(fit: Fit, panel: Any, *, ax: Axes | None = None) -> Axes:
    """The distribution of the observed outcomes against replicates drawn one step ahead.

    Each replicate draws every complete row given only its past. The vertical scale is a square
    root, which gives the tails room, and the outer bins collect everything beyond them.
    """
    sample = Sample.of(fit, panel)
    outcome = sample.panel.outcome
    complete = ~np.isnan(outcome) & ~np.isnan(sample.panel.treatment)
    if not complete.any():
        raise PanelError(
            "No row has both a treatment and an outcome, so there is nothing to check."
        )
    replicates = sample.values(fit.predict(sample.panel, draws=REPLICATES))[0][complete]
    discrete = fit.encoding.outcome.support in ("count", "binary")
    edges = _edges(outcome[complete], discrete)

    def shares(values: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(edges[1:-1], values)
        return np.bincount(bins, minlength=len(edges) - 1) / len(values)

    lower, middle, upper = np.quantile([shares(r) for r in replicates.T], [0.05, 0.5, 0.95], axis=0)
    ax, centres = canvas.one(ax), (edges[1:] + edges[:-1]) / 2
    band = ax.stairs(upper, edges, baseline=lower, fill=True, color=canvas.BLUE, alpha=0.25, lw=0)
    line = ax.stairs(middle, edges, baseline=None, color=canvas.BLUE)
    (dots,) = ax.plot(centres, shares(outcome[complete]), "o", color=canvas.INK, markersize=4)
    ax.set_yscale(
        "function", functions=(lambda y: np.sign(y) * np.abs(y) ** 0.5, lambda r: r * abs(r))
    )
    ax.set_ylim(0, 1.15 * ax.dataLim.y1)
    if discrete:
        ax.locator_params(axis="x", integer=True)
    canvas.legend(ax, [(dots, "observed"), ((band, line), "replicates: median and 90% interval")])
    title = sample.title("Predictions one step ahead")
    canvas.label(ax, sample.panel.columns.outcome, "share of rows (square-root scale)", title)
    return ax


def diagnosis(diagnosis: Diagnosis, *, axes: Any = None) -> np.ndarray:
    """Overlap, balance, calibration and latent activity, on four axes."""
    axes = canvas.several(axes, 2, 2, (10.0, 7.0))

    def title(name: str) -> str:
        return f"{name.capitalize()}: {diagnosis[name].level}"

    _overlap(axes[0], diagnosis.rows)
    canvas.label(axes[0], "held-out propensity", "rows", title("overlap"))
    hidden = _balance(axes[1], diagnosis.balance)
    canvas.label(axes[1], "standardised difference between arms", "", title("balance") + hidden)
    _calibration(axes[2], diagnosis.rows["pit"].to_numpy())
    canvas.label(
        axes[2], "outcome's rank in its held-out prediction", "density", title("calibration")
    )
    _activity(axes[3], diagnosis.activity)
    canvas.label(axes[3], "direction of u", "share of variance revealed", title("latent"))
    return axes


def _edges(outcome: np.ndarray, discrete: bool) -> np.ndarray:
    """Even bins over the bulk of the outcomes; for counts, each holds as many whole numbers."""
    low, high = np.quantile(outcome, [0.002, 0.99 if discrete else 0.998], method="nearest")
    if discrete:
        width = np.ceil((high - low + 1) / BINS)
        return np.arange(low, max(high, 1) + width + 1, width) - 0.5
    return np.histogram_bin_edges(outcome, BINS, (low, high))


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
