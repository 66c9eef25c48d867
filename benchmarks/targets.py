"""The accuracy and speed that the default CDVAE aims for, against what was measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.methods import METHODS
from benchmarks.results import Results
from benchmarks.task import MAIN_SCENARIO as MAIN
from benchmarks.task import PLAN
from benchmarks.worlds import PLANTED, REAL, WORLDS

PAST_ONLY = ("rmsm", "crn", "forest")
WITH_UNIT_EFFECTS = ("mixedlm", "gpboost", "bcf")


@dataclass(frozen=True)
class Target:
    scenario: str
    measure: str
    measured: float
    at_most: float = math.inf
    at_least: float = -math.inf

    @property
    def bound(self) -> str:
        if self.at_least == -math.inf:
            return f"≤ {self.at_most:.3g}"
        if self.at_most == math.inf:
            return f"≥ {self.at_least:.3g}"
        return f"{self.at_least:.3g} to {self.at_most:.3g}"

    @property
    def verdict(self) -> str:
        if math.isnan(self.measured):
            return "not run"
        return "met" if self.at_least <= self.measured <= self.at_most else "**missed**"


def targets(results: Results) -> Iterator[Target]:
    yield from _accuracy(results)
    yield from _elsewhere(results)
    yield from _coverage(results)
    yield from _speed(results)


def _accuracy(results: Results) -> Iterator[Target]:
    limits = {
        MAIN: 0.063,
        "tangled": 0.07,
        "exponential_small": 0.19,
        "autoregressive": 0.5,
        "counts": 1.0,
        "binary": 0.14,
        "homogeneous": 0.045,
    }
    for scenario, limit in limits.items():
        yield Target(scenario, "RMSE τ, all", results.mean("cdvae", scenario, "rmse_all"), limit)
    yield Target(MAIN, "ε_ATE, all", results.mean("cdvae", MAIN, "ate_error_all"), 0.003)

    def against(peer: str, scenario: str) -> float:
        theirs = "rmse_past" if peer in PAST_ONLY else "rmse_all"
        return results.ratio("cdvae", peer, scenario, "rmse_all", theirs)

    for peer in ("forest", "mixedlm", "bcf"):
        yield Target(MAIN, f"RMSE τ, all ÷ {METHODS[peer].label}'s", against(peer, MAIN), 1 / 3)
    for scenario in ("counts", "binary"):
        worst = np.max([against(peer, scenario) for peer in PAST_ONLY + WITH_UNIT_EFFECTS])
        yield Target(scenario, "RMSE τ, all ÷ the best peer's", worst, 1)
    ratio = against("mixedlm_correct", "mixed_linear")
    yield Target("mixed_linear", "RMSE τ, all ÷ MixedLM's with the true terms", ratio, 1.1)
    for peer in PAST_ONLY:
        ratio = results.ratio("cdvae", peer, MAIN, "excess_past")
        yield Target(MAIN, f"Excess error of τ, past ÷ {METHODS[peer].label}'s", ratio, 1 / 3)
    for peer in ("rmsm", "crn"):
        steps = range(1, len(PLAN) + 1)
        worst = np.max([results.ratio("cdvae", peer, MAIN, f"excess_step{s}") for s in steps])
        measure = f"Excess error of the plan ÷ {METHODS[peer].label}'s, worst step"
        yield Target(MAIN, measure, worst, 0.5)


def planted_errors(results: Results, method: str, kind: str) -> np.ndarray:
    """Each real panel's RMSE of τ. A peer has the better of its two answers, if it has two."""
    givens = ("all", "past") if METHODS[method].group == "peer" else ("all",)
    errors = [[results.mean(method, f"{p}_{kind}", f"rmse_{g}") for p in REAL] for g in givens]
    return np.fmin.reduce(errors)


def _elsewhere(results: Results) -> Iterator[Target]:
    def over_constant(world: str) -> float:
        return results.ratio("cdvae", "cdvae", world, "rmse_all", "true_spread")

    spread = results.mean("cdvae", "parallel_trial_300", "spread")
    yield Target("parallel_trial_300", "Sd of the estimated effects, truly 0", spread, 0.5)
    yield Target("spend", "RMSE τ ÷ the constant's", over_constant("spend"), 0.9)
    gaps = pd.concat([results.values("cdvae", world, "gap") for world in WORLDS])
    measure = f"Mean `ite` within one se of `average_effect` ({len(gaps)} runs)"
    yield Target("other worlds", measure, (gaps <= 1).mean(), at_least=0.9)

    constant, varied = (planted_errors(results, "cdvae", kind) for kind in ("constant", "varied"))
    yield Target("planted", "RMSE τ, constant, mean", constant.mean(), 0.12)
    yield Target("planted", "RMSE τ, constant, worst panel", constant.max(), 0.25)
    yield Target("planted", "RMSE τ, varied, mean", varied.mean(), 0.46)
    worst = np.max([over_constant(f"{panel}_varied") for panel in REAL])
    yield Target("planted", "RMSE τ, varied ÷ the constant's, worst panel", worst, 0.85)
    peers = [n for n, m in METHODS.items() if m.group == "peer" and set(PLANTED) <= {*m.scenarios}]
    for kind, ours in (("constant", constant), ("varied", varied)):
        best = np.min([planted_errors(results, peer, kind).mean() for peer in peers])
        yield Target("planted", f"RMSE τ, {kind}, mean ÷ the best peer's", ours.mean() / best, 1)


def _coverage(results: Results) -> Iterator[Target]:
    for scenario in METHODS["cdvae"].scenarios:
        varies = scenario not in WORLDS or scenario.endswith(("varied", "spend"))
        if "10x" in scenario or not varies:
            continue
        ceiling = math.inf if scenario == "homogeneous" else 0.95
        for given in ("all", "past"):
            measured = results.mean("cdvae", scenario, f"coverage_{given}")
            yield Target(scenario, f"Coverage of τ, {given}", measured, ceiling, 0.86)
    steps = [results.mean("cdvae", MAIN, f"coverage_step{s + 1}") for s in range(len(PLAN))]
    for name, extreme in (("lowest", np.min), ("highest", np.max)):
        yield Target(MAIN, f"Coverage of the plan, {name} step", extreme(steps), 0.95, 0.85)


def _speed(results: Results) -> Iterator[Target]:
    for peer, limit in (("forest", 1 / 4), ("bcf", 1 / 8)):
        ratio = results.ratio("cdvae", peer, MAIN, "fit_seconds")
        yield Target(MAIN, f"Fit time ÷ {METHODS[peer].label}'s", ratio, limit)
    ratio = results.ratio("mixed_effects_no_slopes", "mixedlm_no_slopes", MAIN, "fit_seconds")
    yield Target(MAIN, "MixedEffects' fit time ÷ MixedLM's, two random terms", ratio, 1 / 2)
    for given in ("all", "past"):
        ratio = results.ratio("cdvae", "cdvae", MAIN, f"ite_{given}_seconds", "fit_seconds")
        yield Target(
            MAIN, f"Time of `ite`, {given} (400 draws, 15,000 rows) ÷ fit time", ratio, 0.1
        )
    for scenario in ("exponential_10x_units", "exponential_10x_periods"):
        for name, measure in (("Fit time", "fit_seconds"), ("Peak memory", "fit_megabytes")):
            ratio = results.mean("cdvae", scenario, measure) / results.mean("cdvae", MAIN, measure)
            yield Target(scenario, f"{name} ÷ that on `{MAIN}`", ratio, 11)
