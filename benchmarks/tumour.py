"""The tumour-growth benchmark: ``python -m benchmarks.tumour``. ``docs/tumour.md`` has its rules.

Each cell is one method at one strength of confounding and one seed, in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import cdvae_pyro as cp
from benchmarks.revision import ONE_THREAD, ROOT
from benchmarks.task import Meter
from benchmarks.tumour_bayes import BayesRule
from benchmarks.yardstick import Yardstick
from cdvae_pyro.simulate.tumour import LARGEST, Tumour

CACHE = ROOT / "benchmarks" / "cache" / "tumour"
ARMS = [{"chemo": chemo, "radio": radio} for chemo, radio in product((0, 1), repeat=2)]
#: How many pairs of a history and a plan are scored for each kind of plan.
PLANS = 4_000
#: A method's next volume for every row under an arm, with any ``lower`` and ``upper``.
OneStep = Callable[[Tumour, dict[str, int]], pd.DataFrame]
#: Its ``[row, step]`` volumes after some rows, under plans of chemotherapy and radiotherapy.
Steps = Callable[[Tumour, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def histories(test: Tumour, rows: np.ndarray) -> pd.DataFrame:
    """The record up to each of these rows, each as a unit of its own."""
    lengths = test.frame.time.to_numpy()[rows] + 1
    positions = np.concatenate(
        [np.arange(1 - n, 1) + row for row, n in zip(rows, lengths, strict=True)]
    )
    return test.frame.iloc[positions].assign(unit=np.repeat(range(len(rows)), lengths))


def cdvae(train: Tumour, seed: int) -> tuple[OneStep, Steps]:
    fit = cp.CDVAE().fit(train.panel, seed=seed, progress=False)

    def steps(test, rows, chemo, radio):
        found = fit.forecast(histories(test, rows), {"chemo": chemo, "radio": radio})
        return found.summary()["mean"].to_numpy().reshape(chemo.shape)

    return lambda test, arm: fit.predict(test.panel, arm, draws=200).summary(), steps


def yardstick(train: Tumour, seed: int) -> tuple[OneStep, Steps]:
    fit = Yardstick(train.frame)

    def one_step(test, arm):
        plans = (np.full((len(test.frame), 1), value) for value in arm.values())
        before = np.arange(len(test.frame)) - 1
        return pd.DataFrame({"mean": fit.volumes(test.frame, before, *plans)[:, 0]})

    return one_step, lambda test, *plans: fit.volumes(test.frame, *plans)


def bayes(train: Tumour, seed: int) -> tuple[None, Steps]:
    rule = BayesRule(seed)
    return None, lambda test, *plans: rule.volumes(test.frame, *plans)


def recurrent(estimator: type, train: Tumour, seed: int) -> tuple[OneStep, Steps]:
    setting = cp.baselines.Setting(hidden=24, learning_rate=0.01, balance=0.1, epochs=30)
    fit = estimator(6, cp.baselines.Search.only(setting)).fit(train.panel, seed)

    def steps(test, rows, chemo, radio):
        panel = cp.Panel(histories(test, rows), **vars(test.panel.columns))
        found = fit.forecast(panel, {"chemo": chemo, "radio": radio})
        return found["mean"].to_numpy().reshape(chemo.shape)

    return lambda test, arm: fit.predict(test.panel, arm), steps


METHODS = {
    "cdvae": cdvae,
    "yardstick": yardstick,
    "bayes": bayes,
    "rmsm": lambda train, seed: recurrent(cp.baselines.RMSM, train, seed),
    "crn": lambda train, seed: recurrent(cp.baselines.CRN, train, seed),
}


def score_one_step(predict: OneStep, test: Tumour) -> dict[str, float]:
    """Every patient and day under all four arms. Only the factual volume is clipped."""
    frame, tables = test.frame, []
    rows = np.flatnonzero(frame.time > 0)
    for arm in ARMS:
        factual = (frame[list(arm)] == pd.Series(arm)).all(axis=1).to_numpy()[rows]
        truth = test.volumes(rows - 1, [arm["chemo"]], [arm["radio"]])[:, 0]
        truth = np.where(factual, frame.volume.to_numpy()[rows], truth)
        tables.append(predict(test, arm).iloc[rows].assign(truth=truth))
    table = pd.concat(tables)
    scores = {"one step": 100 * cp.metrics.rmse(table["mean"], table.truth) / LARGEST}
    if "lower" in table:
        scores["coverage"] = cp.metrics.coverage(table.lower, table.upper, table.truth)
    return scores


def score_plans(forecast: Steps, test: Tumour, seed: int) -> dict[str, float]:
    """The day's factual treatment, and then a plan for five days.

    Errors are proportional to the volume, so histories are drawn in proportion to its square and
    weighted back. Every method meets the same ones.
    """
    frame, rng, scores = test.frame, np.random.default_rng(seed), {}
    origins = np.flatnonzero(frame.time.shift(-1) > 0)
    chances = frame.volume.to_numpy()[origins] ** 2
    chances = 0.9 * chances / chances.sum() + 0.1 / len(origins)
    for kind in ("sliding", "random"):
        # Systematic sampling, in which a history that is drawn again gets the next sliding plan.
        drawn = np.searchsorted(chances.cumsum(), (np.arange(PLANS) + rng.random()) / PLANS)
        rows, plans = origins[drawn], rng.integers(2, size=(PLANS, 2, 5))
        if kind == "sliding":
            plans = np.eye(10, dtype=int)[np.arange(PLANS) * 3 % 10].reshape(plans.shape)
        factual = frame[["chemo", "radio"]].to_numpy()[rows + 1, :, None]
        chemo, radio = np.concatenate([factual, plans], -1).swapaxes(0, 1)
        truth = test.volumes(rows, chemo, radio)
        kept = ~np.isnan(truth[:, -1])
        squares = (forecast(test, rows, chemo, radio) - truth)[kept] ** 2
        errors = np.sqrt(np.average(squares, 0, 1 / chances[drawn][kept]))
        scores |= {f"{kind}, τ = {tau}": 100 * errors[tau - 1] / LARGEST for tau in (2, 4, 6)}
    return scores


def cell(method: str, gamma: int, seed: int) -> dict[str, float]:
    train, meter = Tumour(seed=[seed, gamma], confounding=gamma), Meter()
    assert train.panel.n_units == 10_000
    with meter.timing("fit"):
        one_step, steps = METHODS[method](train, seed)
    test = Tumour(1_000, seed=[seed, gamma, 1], chance=expit(-gamma / 2), first_day=True)
    if one_step is None:
        return score_plans(steps, test, seed)
    ruled = Tumour(1_000, seed=[seed, gamma, 2], confounding=gamma, first_day=True)
    by_rule = {f"{name}, by the rule": x for name, x in score_one_step(one_step, ruled).items()}
    return (
        score_one_step(one_step, test) | score_plans(steps, test, seed) | by_rule | meter.measured
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--gammas", nargs="+", type=int, default=range(5))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--here", action="store_true", help="measure one cell in this process")
    given, found = parser.parse_args(), {}
    for seed, gamma, method in product(given.seeds, given.gammas, given.methods):
        if given.here:
            return print(json.dumps(cell(method, gamma, seed)))
        if not (path := CACHE / f"{method}-{gamma}-{seed}.json").exists():
            options = f"--here --methods {method} --gammas {gamma} --seeds {seed}".split()
            command = [sys.executable, "-m", __spec__.name, *options]
            measured = subprocess.check_output(command, env=os.environ | ONE_THREAD)
            CACHE.mkdir(parents=True, exist_ok=True)
            path.write_bytes(measured)
        found[method, gamma, seed] = json.loads(path.read_text())
    means = pd.DataFrame(found).T.groupby(level=[0, 1]).mean().stack().dropna().unstack(1)
    return print(means.round(3).to_string())


if __name__ == "__main__":
    main()
