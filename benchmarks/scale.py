"""Time and memory of each operation on panels of several sizes: ``python -m benchmarks.scale``."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import pandas as pd

from benchmarks.cache import Cell
from benchmarks.results import Results
from benchmarks.table import ONE_THREAD
from benchmarks.targets import Target
from benchmarks.task import Meter
from cdvae_pyro import simulate

#: Units and periods of ``exponential``. The ragged panel has one more unit, of LONG periods.
SIZES = {"tiny": (60, 5), "usual": (2_000, 30), "ragged": (5_000, 10), "huge": (200_000, 50)}
LONG = 5_000
OPERATIONS = {
    "import": "import",
    "panel": "`Panel`",
    "fit": "`fit`",
    "ite": "`ite().summary()`",
    "predict": "`predict().summary()`",
    "average": "`average_effect`",
    "diagnose": "`diagnose`",
    "arviz": "`to_arviz`",
    "command": "`cdvae-pyro fit`, file to report",
}
ROLES = {role: role for role in ("unit", "time", "treatment", "outcome")}


def _frame(size: str) -> pd.DataFrame:
    frame = simulate.exponential(*SIZES[size]).frame
    if size != "ragged":
        return frame
    return pd.concat([frame, simulate.exponential(1, LONG, seed=1).frame.assign(unit=-1)])


def measure(size: str) -> dict[str, float]:
    """Run every operation that fits within the library's limits on one panel."""
    frame, meter = _frame(size), Meter()
    covariates = [name for name in frame if name not in ROLES]
    with meter.timing("import"):
        cp = import_module("cdvae_pyro")
        estimator = cp.CDVAE()
    with meter.timing("panel"):
        panel = cp.Panel(frame, **ROLES, covariates=covariates)
    with meter.timing("fit"):
        fit = estimator.fit(panel, progress=False)
    steps = {
        "ite": lambda: fit.ite(panel).summary(),
        "average": partial(fit.average_effect, panel),
        "diagnose": partial(fit.diagnose, panel),
    }
    if size != "huge":
        steps["predict"] = lambda: fit.predict(panel).summary()
        steps["arviz"] = partial(fit.to_arviz, panel)
        meter.measured["command_seconds"] = _command_seconds(frame, covariates)
    for name, step in steps.items():
        with meter.timing(name):
            step()
    return meter.measured


def _command_seconds(frame: pd.DataFrame, covariates: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(file := Path(folder) / "panel.csv", index=False)
        options = {**ROLES, "covariates": ",".join(covariates), "out": f"{folder}/out"}
        words = [word for name, value in options.items() for word in (f"--{name}", value)]
        before = os.times()
        subprocess.run(
            [sys.executable, "-m", "cdvae_pyro", "fit", file, *words],
            check=True,
            capture_output=True,
        )
        after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def targets(results: Results) -> Iterator[Target]:
    name = "exponential, 200,000 × 50"
    yield Target(name, "Fit time on one core, s", results.mean("scale", "huge", "fit_seconds"), 300)
    peak = results.mean("scale", "huge", "ite_megabytes") / 1024
    yield Target(name, "Peak memory through the fit and the effect summary, GB", peak, 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--refresh", action="store_true", help="run cached sizes again too")
    parser.add_argument("--here", choices=SIZES, help="measure one size in this process")
    arguments = parser.parse_args()
    if arguments.here:
        cell = Cell("scale", arguments.here, 0)
        cell.write(measure(arguments.here))
        print(f"{cell.path.stem}: {cell.read()}", flush=True)
        return
    for size in arguments.sizes:
        if arguments.refresh or not Cell("scale", size, 0).path.exists():
            command = [sys.executable, "-m", "benchmarks.scale", "--here", size]
            subprocess.run(command, env=os.environ | ONE_THREAD, check=True)


if __name__ == "__main__":
    main()
