"""How effects differ across a panel."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cdvae_pyro import canvas
from cdvae_pyro.arguments import check_prob
from cdvae_pyro.errors import PanelError
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.panel.cells import spell
from cdvae_pyro.plots.sample import Sample, commonest
from cdvae_pyro.queries.draws import summarise

#: Up to this many units are named on the axis.
MOST_NAMED = 30
#: The most groups that a covariate is cut into, and the most rows drawn as points.
MOST_GROUPS, MOST_POINTS = 12, 4_000


def ranked_effects(
    fit: Fit,
    panel: Any,
    *,
    prob: float = 0.9,
    treatment: Any = None,
    versus: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Units in order of their mean effect over supported rows, each with its interval.

    The mean is taken within each draw. A unit with no supported row is shown as a grey cross, at
    the mean over all its rows.
    """
    check_prob(prob)
    sample = Sample.of(fit, panel)
    effects, count = fit.ite(sample.panel, treatment=treatment, versus=versus), sample.panel.n_units
    means, supported = sample.unit_means(*sample.values(effects))
    order = np.argsort(means.mean(1), kind="stable")
    mean, _, lower, upper, _ = summarise(means[order], prob).T
    rank, kept = np.arange(1, count + 1), supported[order]

    ax = canvas.one(ax)
    entries: canvas.Entries = []
    width, size = np.clip(250 / count, 0.4, 3), np.clip(400 / count, 1.5, 5)
    if kept.any():
        bars = ax.vlines(
            rank[kept], lower[kept], upper[kept], canvas.PALETTE[5], lw=width, alpha=0.6
        )
        (dots,) = ax.plot(rank[kept], mean[kept], "o", color=canvas.BLUE, markersize=size)
        entries.append(((bars, dots), f"mean and {canvas.percent(prob)} interval"))
    if not kept.all():
        ax.vlines(rank[~kept], lower[~kept], upper[~kept], canvas.GREY, lw=width, alpha=0.3)
        (crosses,) = ax.plot(rank[~kept], mean[~kept], markersize=5, **canvas.UNSUPPORTED)
        entries.append((crosses, "unsupported in every period"))
    canvas.zero_line(ax)
    canvas.legend(ax, entries)
    title = sample.title("Each unit's mean over its supported rows")
    canvas.label(ax, f"{sample.panel.columns.unit}, ranked", effects.name, title)
    if count <= MOST_NAMED:
        names = [spell(unit) for unit in sample.panel.units[order]]
        canvas.ticks(ax.xaxis, rank, names, rotation=90, fontsize="small")
    return ax


def effect_by_covariate(
    fit: Fit,
    panel: Any,
    covariate: str,
    *,
    treatment: Any = None,
    versus: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Each row's mean effect against a column, with the mean over supported rows in groups.

    A numeric column is cut at its quantiles. Each group's 90% interval is that of its mean within
    a draw. The plot describes who responds: it is not the effect of changing the column.

    Parameters
    ----------
    covariate : str
        A covariate or any other column of the panel's table. Rows where it is blank are left out.
    """
    sample = Sample.of(fit, panel)
    column = sample.column(covariate)
    if pd.isna(column).all():
        raise PanelError(
            f"Column {covariate!r} is blank in every row, so there is nothing to plot."
        )
    effects = fit.ite(sample.panel, treatment=treatment, versus=versus)
    values, supported = sample.values(effects)
    x, group, names = _groups(column)
    ax = canvas.one(ax)
    entries: canvas.Entries = []

    random = np.random.default_rng(0)
    shown = (group >= 0) & (random.permutation(len(x)) < MOST_POINTS)
    spread = x + random.uniform(-0.25, 0.25, len(x)) if names else x
    point = {"marker": "o", "color": canvas.PALETTE[5], "linestyle": "none", "markeredgewidth": 0}
    for rows, style, name in (
        (shown & supported, point, "a row's mean"),
        (shown & ~supported, canvas.UNSUPPORTED, "unsupported"),
    ):
        if rows.any():
            (points,) = ax.plot(spread[rows], values[rows].mean(1), ms=3.5, alpha=0.5, **style)
            entries.append((points, name))

    members = [supported & (group == g) for g in np.unique(group[supported & (group >= 0)])]
    if members:
        centres = [x[rows].mean() for rows in members]
        mean, _, lower, upper, _ = summarise(np.stack([values[r].mean(0) for r in members]), 0.9).T
        bars = ax.vlines(centres, lower, upper, canvas.INK, zorder=3)
        (line,) = ax.plot(centres, mean, "o" if names else "o-", color=canvas.INK, markersize=4)
        entries.append(((bars, line), "group mean and 90% interval"))
    canvas.zero_line(ax)
    if entries:
        canvas.legend(ax, entries)
    canvas.label(ax, covariate, effects.name, sample.title(f"Effect by {covariate}"))
    if names:
        canvas.ticks(ax.xaxis, range(len(names)), names, **canvas.slanted(names))
    return ax


def dose_response(
    fit: Fit,
    panel: Any,
    doses: Any = None,
    *,
    treatment: str | None = None,
    versus: Any = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The curve of :meth:`Fit.dose_response` with its band.

    A cross marks a dose that fewer than half of the rows support.
    """
    sample = Sample.of(fit, panel)
    table = fit.dose_response(sample.panel, doses, treatment=treatment, versus=versus, prob=prob)
    table, ax, outcome = table.sort_index(), canvas.one(ax), sample.panel.columns.outcome
    x, kept = table.index.to_numpy(), (table["supported"] >= 0.5).to_numpy()
    band = ax.fill_between(x, table["lower"], table["upper"], color=canvas.BLUE, alpha=0.18, lw=0)
    dotted = np.flatnonzero(kept).tolist()
    (line,) = ax.plot(x, table["estimate"], "o-", color=canvas.BLUE, ms=4, markevery=dotted)
    entries: canvas.Entries = [((band, line), f"estimate and {canvas.percent(prob)} interval")]
    if not kept.all():
        style = {**canvas.UNSUPPORTED, "color": canvas.INK}
        (crosses,) = ax.plot(x[~kept], table["estimate"][~kept], markersize=7, **style)
        entries.append((crosses, "unsupported in most rows"))
    if versus is not None:
        canvas.zero_line(ax)
    canvas.legend(ax, entries)
    name = f"mean {outcome}" if versus is None else f"effect on {outcome}, against {versus}"
    canvas.label(ax, str(table.index.name), name, sample.title("Had every row had each dose"))
    return ax


def _groups(column: np.ndarray | pd.Categorical) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each row's place and group (−1 if it is blank), and the groups' names if they have any."""
    if not isinstance(column, pd.Categorical):
        levels = np.unique(column[~np.isnan(column)])
        if len(levels) > 2:
            cuts = levels[:-1]
            if len(levels) > MOST_GROUPS:
                cuts = np.nanquantile(column, np.arange(1, MOST_GROUPS) / MOST_GROUPS)
            return column, np.where(np.isnan(column), -1, np.searchsorted(cuts, column)), []
        column = pd.Categorical(column).rename_categories(spell)
    codes, names = commonest(column, MOST_GROUPS)
    return codes.astype(float), codes, names
