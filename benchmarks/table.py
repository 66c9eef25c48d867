"""Run the cells that are not cached yet, seed by seed, each in a single-threaded process."""

import argparse
import os
import subprocess
import sys
from contextlib import nullcontext

from benchmarks.cache import Cell
from benchmarks.methods import METHODS, TABLE_SCENARIOS, TARGET_SCENARIOS
from benchmarks.revision import ONE_THREAD, ROOT, package_at
from benchmarks.worlds import WORLDS


def _arguments() -> argparse.Namespace:
    groups = sorted({method.group for method in METHODS.values()})
    scenarios = (*TABLE_SCENARIOS, *TARGET_SCENARIOS, *WORLDS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed of small panels")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[*groups, *METHODS],
        default=groups,
        metavar="NAME",
        help="groups or methods: %(choices)s",
    )
    parser.add_argument(
        "--scenarios", nargs="+", choices=scenarios, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 0 to 4")
    parser.add_argument("--refresh", action="store_true", help="run cached cells again too")
    arguments = parser.parse_args()
    arguments.seeds = arguments.seeds or ([0] if arguments.quick else range(5))
    arguments.scenarios = arguments.scenarios or (scenarios[:2] if arguments.quick else scenarios)
    return arguments


def run(cell: Cell) -> bool:
    """Run one cell, report it in a line, and say whether it succeeded."""
    arguments = [cell.method, cell.scenario, str(cell.seed), *["--quick"] * cell.quick]
    revision = METHODS[cell.method].revision
    with package_at(revision) if revision else nullcontext(ROOT) as package:
        process = subprocess.run(
            [sys.executable, "-P", "-m", "benchmarks.cell", *arguments],
            env=os.environ | ONE_THREAD | {"PYTHONPATH": f"{package}{os.pathsep}{ROOT}"},
            capture_output=True,
            text=True,
        )
    if process.returncode:
        print(f"{cell.path.stem}: failed\n{process.stderr}", file=sys.stderr, flush=True)
        return False
    shown = ("rmse_all", "rmse_past", "coverage_all", "coverage_past", "fit_seconds")
    figures = [f"{name} {value:.3f}" for name, value in cell.read().items() if name in shown]
    print(f"{cell.path.stem}: {', '.join(figures)}", flush=True)
    return True


def main() -> None:
    arguments = _arguments()
    cells = [
        Cell(name, scenario, seed, arguments.quick)
        for seed in arguments.seeds
        for scenario in arguments.scenarios
        for name, method in METHODS.items()
        if {name, method.group} & set(arguments.methods) and scenario in method.scenarios
    ]
    if not cells:
        sys.exit("None of these methods runs on these scenarios.")
    failed = [
        cell.path.stem
        for cell in cells
        if (arguments.refresh or not cell.path.exists()) and not run(cell)
    ]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
