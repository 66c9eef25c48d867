"""How far a hidden confounder could move an average effect."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cdvae_pyro import canvas
from cdvae_pyro.errors import SettingError
from cdvae_pyro.queries.sensitivity import Sensitivity


def sensitivity(found: Sensitivity, *, ax: Axes | None = None) -> Axes:
    """Contours of the bound that is nearer to 0, with the robustness value and any benchmarks.

    Parameters
    ----------
    found : Sensitivity
        What :meth:`Fit.sensitivity` returns.
    """
    if not isinstance(found, Sensitivity):
        raise SettingError("Pass the result of fit.sensitivity(panel).")
    ax, value, marks = canvas.one(ax), found.robustness_value, found.benchmarks
    largest = marks[["cf_y", "cf_d"]].to_numpy(float).max(initial=0.01)
    shares = np.linspace(0, min(max(2 * value, 1.2 * largest), 0.99), 101)
    bias = found.scale * found.strength(shares[:, None], shares)
    bound = found.estimate - np.copysign(bias, found.estimate)
    levels = [
        x
        for x in MaxNLocator(8).tick_values(bound.min(), bound.max())
        if abs(x) > 1e-9 * found.scale
    ]
    lines = ax.contour(shares, shares, bound, levels, colors=canvas.GREY, linewidths=0.8)
    ax.clabel(lines, fontsize="small")
    ax.contour(shares, shares, bound, [0], colors=canvas.VERMILION, linewidths=2)
    ax.plot(value, value, "o", color=canvas.VERMILION)
    ax.plot(marks["cf_d"], marks["cf_y"], "D", color=canvas.BLUE, clip_on=False)
    points = [(f"robustness value, {value:.1%}", value, value)]
    for name, x, y in [*points, *marks[["cf_d", "cf_y"]].itertuples()]:
        ax.annotate(name, (x, y), (5, 5), textcoords="offset points", parse_math=False)
    names = "share of the treatment's weights (cf_d)", "share of the outcome's residual (cf_y)"
    canvas.label(ax, *names, f"The {found.name} at worst, by what a hidden confounder explains")
    return ax
