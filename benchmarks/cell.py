"""Run and score one cell in this process: ``python -m benchmarks.cell METHOD SCENARIO SEED``."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cache import Cell
from benchmarks.methods import METHODS
from benchmarks.task import PLAN, VERSUS, Answers, Task
from cdvae_pyro import metrics
from cdvae_pyro.simulate import Simulation


def score(answers: Answers, test: Simulation) -> dict[str, Any]:
    """Errors count every scored row; coverage counts those that the method calls supported."""
    scores, rows = {}, test.scored
    for given, effects in answers.effects.items():
        estimate, truth = effects["mean"][rows], test.effect[rows]
        scores[f"ate_error_{given}"] = metrics.ate_error(estimate, truth)
        scores[f"mae_{given}"] = metrics.mae(estimate, truth)
        scores[f"rmse_{given}"] = metrics.rmse(estimate, truth)
        if "lower" in effects:
            claimed = rows & np.asarray(effects.get("supported", True))
            scores[f"coverage_{given}"] = _coverage(effects[claimed], test.expected_effect[claimed])
    if answers.average is not None:
        effects = answers.effects["all"].query("supported")["mean"]
        scores["spread"], scores["true_spread"] = effects.std(), test.effect[rows].std()
        scores["gap"] = abs(effects.mean() - answers.average.estimate) / answers.average.se
    if answers.outcome is not None:
        estimate, truth = answers.outcome[rows], test.frame.outcome[rows]
        scores["mae_outcome"] = metrics.mae(estimate, truth)
        scores["rmse_outcome"] = metrics.rmse(estimate, truth)
    if answers.plan is not None:
        for step, truth in enumerate(test.plan_effect(PLAN, VERSUS).T):
            effects = answers.plan.iloc[step :: len(PLAN)]
            scores[f"rmse_step{step + 1}"] = metrics.rmse(effects["mean"], truth)
            if "lower" in effects:
                scores[f"coverage_step{step + 1}"] = _coverage(effects, truth)
    return scores


def _coverage(effects: pd.DataFrame, truth: np.ndarray) -> float:
    return metrics.coverage(effects["lower"], effects["upper"], truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("scenario")
    parser.add_argument("seed", type=int)
    parser.add_argument("--quick", action="store_true")
    cell = Cell(**vars(parser.parse_args()))
    task = Task(cell, METHODS[cell.method].group == "peer")
    answers = METHODS[cell.method].run(task)
    cell.write(score(answers, task.test) | task.measured)


if __name__ == "__main__":
    main()
