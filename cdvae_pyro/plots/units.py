"""One unit over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cdvae_pyro import canvas
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.guides.amortised import Given
from cdvae_pyro.panel.cells import spell
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.draws import Draws
from cdvae_pyro.terms.contrasts import describe, read_setting, standard_contrasts

MOST_TICKS = 8
MARKERS = "o^DvP*X"
#: Up to this many periods, each gets a dot.
MOST_DOTS = 60


def unit_effect(
    fit: Fit,
    panel: Any,
    unit: Any,
    *,
    given: Given = "all",
    prob: float = 0.9,
    treatment: Any = None,
    versus: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """One unit's effect in each period, with its interval. Unsupported periods get a cross.

    Parameters
    ----------
    unit
        The unit's id.
    given : {"all", "past"}
        As for :meth:`Fit.ite`.
    """
    record = _record(fit, panel, unit)
    effects = fit.ite(record, given=given, treatment=treatment, versus=versus)
    table = effects.summary(prob).iloc[record.order]
    ax = canvas.one(ax)
    band = _band(ax, record.clock, table, canvas.BLUE)
    canvas.zero_line(ax)
    canvas.legend(ax, [(band, _interval(prob)), *_unsupported(ax, record.clock, table)])
    basis = "its whole record" if given == "all" else "its past"
    canvas.label(ax, record.columns.time, effects.name, f"{_name(record)}, given {basis}")
    _time_ticks(ax, record)
    return ax


def potential_outcomes(
    fit: Fit,
    panel: Any,
    unit: Any,
    *,
    treatments: Sequence[Any] | None = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """One unit's outcome under each treatment, and the outcomes that were observed.

    Each period starts from the observed history, with u given the whole record, and the intervals
    include the outcome's noise. A cross marks a treatment that the data cannot speak for there.

    Parameters
    ----------
    treatments : sequence, optional
        Up to seven, each as :meth:`Fit.predict` takes it. By default the sides of
        :meth:`Fit.contrasts`.
    """
    record, kind = _record(fit, panel, unit), fit.encoding.treatment
    if treatments is None:
        treatments = [side for c in standard_contrasts(kind) for side in (c.versus, c.treatment)]
    elif not isinstance(treatments, list | tuple) or not 0 < len(treatments) <= len(MARKERS):
        raise SettingError(f"treatments must be a list of 1 to {len(MARKERS)} treatments.")
    named = {describe(kind, read_setting(kind, "treatments", w)): w for w in treatments}
    columns, x, ax = record.columns, record.clock, canvas.one(ax)
    entries, crosses, groups, natural = [], [], [], kind.values(record)
    left = np.ones(len(record), bool)
    for k, ((name, w), marker) in enumerate(zip(named.items(), MARKERS, strict=False)):
        table = fit.predict(record, w, "all").summary(prob).iloc[record.order]
        band = _band(ax, x, table, canvas.PALETTE[k], linestyle=("--", "-", ":")[k % 3], marker="")
        entries.append((band, f"if {name}"))
        crosses += _unsupported(ax, x, table)
        if (setting := read_setting(kind, "treatments", w)).fixed:
            had = kind.split(setting.of(kind, natural) == natural).all(-1).numpy()
            groups.append((had, f"observed, {name}", canvas.PALETTE[k], marker))
            left &= ~had
    groups.append((left & record.assigned, "observed", canvas.GREY, "o"))
    groups.append((~record.assigned, f"observed, {columns.title} = blank", "white", "s"))
    for rows, name, colour, marker in groups:
        if (rows := rows & ~np.isnan(record.outcome)).any():
            points = ax.scatter(
                x[rows], record.outcome[rows], 36, colour, marker=marker, ec=canvas.INK, zorder=4
            )
            entries.append((points, name))
    canvas.legend(ax, [*entries, *crosses[:1]])
    title = f"{_name(record)}, with {canvas.percent(prob)} predictive intervals"
    canvas.label(ax, columns.time, columns.outcome, title)
    _time_ticks(ax, record)
    return ax


def plan(draws: Draws, unit: Any, *, prob: float = 0.9, ax: Axes | None = None) -> Axes:
    """One unit's steps from ``plan_effect`` or ``forecast``, or from their ``cumulative()``."""
    if "step" not in getattr(draws, "rows", ()):
        raise SettingError("plan() draws the result of fit.plan_effect or fit.forecast.")
    codes, units = pd.factorize(draws.rows["unit"])
    names = [spell(name) for name in units]
    if spell(unit) not in names:
        raise PanelError(f"These draws, which are for {draws.about}, have no unit {spell(unit)!r}.")
    table = draws.summary(prob)[codes == names.index(spell(unit))]
    steps = table["step"].to_numpy()
    ax = canvas.one(ax)
    band = _band(ax, steps, table, canvas.BLUE)
    if draws.name.removeprefix("cumulative ").startswith("effect of "):
        canvas.zero_line(ax)
    canvas.legend(ax, [(band, _interval(prob)), *_unsupported(ax, steps, table)])
    canvas.label(ax, "step of the plan", draws.name, f"unit {spell(unit)}")
    shown = steps[:: -(-len(steps) // MOST_TICKS)]
    canvas.ticks(ax.xaxis, shown, shown)
    return ax


def _record(fit: Fit, panel: Any, unit: Any) -> Panel:
    return fit.panel(panel).select([unit])


def _name(record: Panel) -> str:
    return f"{record.columns.unit} {spell(record.units[0])}"


def _interval(prob: float) -> str:
    return f"mean and {canvas.percent(prob)} interval"


def _band(ax: Axes, x: np.ndarray, table: pd.DataFrame, colour: str, **style: Any) -> Any:
    """Draw a summary's mean and interval, and return their handle for a legend."""
    if len(x) == 1:
        area: Any = ax.vlines(x, table["lower"], table["upper"], colour, alpha=0.3, linewidth=8)
        style["marker"] = "_"
    else:
        area = ax.fill_between(x, table["lower"], table["upper"], color=colour, alpha=0.18, lw=0)
    style.setdefault("marker", "o" if len(x) <= MOST_DOTS else "")
    dotted = np.flatnonzero(table["supported"]).tolist()
    (line,) = ax.plot(x, table["mean"], color=colour, markersize=4, markevery=dotted, **style)
    return area, line


def _unsupported(ax: Axes, x: np.ndarray, table: pd.DataFrame) -> canvas.Entries:
    """Cross out the unsupported rows, and return their legend entry if there are any."""
    rows = ~table["supported"].to_numpy()
    if not rows.any():
        return []
    style = {**canvas.UNSUPPORTED, "color": canvas.INK}
    (crosses,) = ax.plot(x[rows], table["mean"][rows], markersize=7, zorder=3, **style)
    return [(crosses, "unsupported")]


def _time_ticks(ax: Axes, record: Panel) -> None:
    """Space the periods by the clock, and name them as the table does."""
    clock = record.clock
    least = (clock[-1] - clock[0]) / MOST_TICKS
    shown = [0]
    for row in range(1, len(clock)):
        if clock[row] - clock[shown[-1]] >= least:
            shown.append(row)
    if record.time_kind == "number":
        names = [f"{time:.12g}" for time in clock[shown]]
    else:
        names = record.frame[record.columns.time].iloc[record.order[shown]].astype(str).tolist()
    canvas.ticks(ax.xaxis, clock[shown], names, **canvas.slanted(names))
