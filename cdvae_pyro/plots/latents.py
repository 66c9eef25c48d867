"""Where units lie in the space of adjustment variables."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cdvae_pyro import canvas
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.plots.sample import Sample, commonest

DRAWS = 200
MARKERS = "o^sDvP*"
#: For a drifting u, how many units' paths are traced.
PATHS = 5


def latent_space(
    fit: Fit, panel: Any, *, colour: str | None = None, ax: Axes | None = None
) -> Axes:
    """Posterior means of u along the two directions in which they vary most.

    A point is a unit or, for a drifting u, a row, with a few units' paths traced. Each axis says
    what share of u's variance in its direction the records reveal; near 0, it shows only noise.
    A u with one dimension is drawn against the effect.

    Parameters
    ----------
    colour : str, optional
        A column of the panel's table. A unit takes its mean, or its last recorded category. By
        default points are coloured by their effect under the first of :meth:`Fit.contrasts`, and
        unsupported ones are grey crosses.
    """
    sample, size, drifts = Sample.of(fit, panel), fit.model.latent_dim, fit.model.latent.drifts
    column = None if colour is None else sample.column(colour)
    ax = canvas.one(ax)
    if size == 0:
        canvas.notice(ax, "This fit has no latent (latent_dim=0).")
        return ax

    effects = fit.ite(sample.panel, draws=DRAWS, **next(iter(fit.contrasts().values())))
    values, supported = sample.values(effects)
    effect, latent = values.mean(1, keepdims=True), fit.latents(sample.panel, DRAWS).values
    if drifts:
        latent = latent[sample.panel.order]
    else:
        effect, supported = sample.unit_means(effect, supported)
        column = None if column is None else _by_unit(sample, column)
    points, names = _principal(latent)
    if size == 1:
        points, names = np.hstack([points, effect]), [*names, effects.name]

    style = {"s": float(np.clip(8000 / len(points), 4, 28)), "linewidths": 0}
    if isinstance(column, pd.Categorical):
        entries = _by_category(ax, points, column, style)
    elif column is None:
        shade = np.where(supported, effect[:, 0], np.nan)
        entries = _by_number(ax, points, shade, effects.name, "unsupported", style)
    else:
        entries = _by_number(ax, points, column, str(colour), "blank", style)
    if drifts:
        for path in np.split(points, sample.panel.starts[1:-1])[:PATHS]:
            (line,) = ax.plot(*path.T, ".-", color=canvas.INK, linewidth=0.9, markevery=[-1], ms=9)
        entries.append((line, "a unit's path, to its last row"))
    if entries:
        canvas.legend(ax, entries, str(colour) if isinstance(column, pd.Categorical) else "")
    canvas.label(ax, names[0], names[1], sample.title("Posterior means of u"))
    return ax


def _principal(latent: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The means of ``(point, dim, draw)`` values on up to two principal axes, and their names."""
    means = latent.mean(-1, dtype=np.float64)
    centred = means - means.mean(0)
    between, directions = np.linalg.eigh(centred.T @ centred / len(means))
    between, directions = between[::-1][:2].clip(min=0), directions[:, ::-1][:, :2]
    within = (directions.T.astype(np.float32) @ latent).var(-1).mean(0)
    shares = between / (between + within)
    names = [f"direction {i + 1} ({share:.0%} revealed)" for i, share in enumerate(shares)]
    return means @ directions, names


def _by_unit(sample: Sample, column: np.ndarray | pd.Categorical) -> np.ndarray | pd.Categorical:
    units = np.repeat(np.arange(sample.panel.n_units), sample.panel.lengths)
    rows = pd.Series(column).groupby(units)
    return rows.last().array if isinstance(column, pd.Categorical) else rows.mean().to_numpy()


def _by_number(
    ax: Axes, points: np.ndarray, values: np.ndarray, name: str, missing: str, style: dict[str, Any]
) -> canvas.Entries:
    known = ~np.isnan(values)
    if known.any():
        x, y = points[known].T
        dots = ax.scatter(x, y, c=values[known], cmap="viridis", zorder=1.5, **style)
        ax.figure.colorbar(dots, ax=ax).set_label(name, parse_math=False)
    return _crosses(ax, points[~known], missing)


def _by_category(
    ax: Axes, points: np.ndarray, values: pd.Categorical, style: dict[str, Any]
) -> canvas.Entries:
    codes, names = commonest(values, len(MARKERS))
    entries: canvas.Entries = [
        (
            ax.scatter(*points[codes == i].T, color=canvas.PALETTE[i], marker=MARKERS[i], **style),
            name,
        )
        for i, name in enumerate(names)
    ]
    return entries + _crosses(ax, points[codes < 0], "blank")


def _crosses(ax: Axes, points: np.ndarray, name: str) -> canvas.Entries:
    if not len(points):
        return []
    return [(ax.plot(*points.T, markersize=4, zorder=1, **canvas.UNSUPPORTED)[0], name)]
