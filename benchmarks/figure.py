"""Accuracy against fit time on the main scenario."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.methods import METHODS
from benchmarks.results import Results
from benchmarks.task import MAIN_SCENARIO

# Shape tells methods apart, and fill as well as colour (Okabe–Ito) tells the two groups apart.
MARKERS = {
    "cdvae": "o",
    "literal_cyclical": "^",
    "literal_constant": "v",
    "mixed_effects": "s",
    "rmsm": "<",
    "crn": ">",
    "forest": "P",
    "mixedlm": "s",
    "dr_learner": "*",
    "gpboost": "D",
    "bcf": "X",
}
EDGE_AND_FILL = {"library": ("#0072B2", "#0072B2"), "peer": ("#D55E00", "none")}
TITLES = {"all": "Given the unit's whole record", "past": "Given the past only"}


def draw(results: Results, path: Path) -> None:
    figure, legend = Figure(figsize=(11, 4.2), layout="constrained"), {}
    for axes, given in zip(figure.subplots(1, 2, sharex=True, sharey=True), TITLES, strict=True):
        for name, marker in MARKERS.items():
            seconds = results.mean(name, MAIN_SCENARIO, "fit_seconds")
            error = results.mean(name, MAIN_SCENARIO, f"rmse_{given}")
            if not math.isnan(error):
                edge, fill = EDGE_AND_FILL[METHODS[name].group]
                (legend[name],) = axes.plot(seconds, error, marker, mec=edge, mfc=fill, ms=9)
        floor = results.mean("bayes", MAIN_SCENARIO, f"rmse_{given}")
        if not math.isnan(floor):
            legend["bayes"] = axes.axhline(floor, color="0.4", linestyle="--", linewidth=1)
        axes.set(title=TITLES[given], xscale="log", xlabel="CPU seconds to fit", ylabel="RMSE of τ")
        axes.label_outer()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylim(bottom=0)
    shown = [name for name in METHODS if name in legend]
    handles, labels = [legend[name] for name in shown], [METHODS[name].label for name in shown]
    figure.legend(handles, labels, loc="outside right center", frameon=False)
    figure.suptitle(f"Scenario {MAIN_SCENARIO}, mean over seeds: lower and further left is better")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
