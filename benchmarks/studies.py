"""Running a study on some worlds, seed by seed, and printing its means."""

import argparse
from collections.abc import Callable

import pandas as pd
import torch

from benchmarks.cache import Cell

#: What measures a world at a seed; its worlds; and its number of seeds.
Study = tuple[Callable[[str, int], dict[str, float]], list[str], int]


def run(studies: dict[str, Study], description: str | None) -> None:
    """Run the study that the command line names. Finished cells are read from the cache."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--worlds", nargs="+")
    parser.add_argument("--runs", type=int)
    given, found = parser.parse_args(), {}
    study, names, runs = studies[given.study]
    torch.set_num_threads(1)
    for seed in range(given.runs or runs):
        for name in given.worlds or names:
            if not (cell := Cell(given.study, name, seed)).path.exists():
                cell.write(study(name, seed))
            found[name, seed] = cell.read()
    table = pd.DataFrame(found).T.drop(columns=list(vars(cell))).astype(float)
    means = table.groupby(level=0, sort=False).agg(["mean", "sem"])
    print(means.T.round(3).to_string())
