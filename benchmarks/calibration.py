"""Repeated fits that check intervals and tests: ``python -m benchmarks.calibration``."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import pandas as pd
import torch

import cdvae_pyro as cp
from benchmarks.cache import Cell
from benchmarks.results import Results
from benchmarks.targets import Target
from benchmarks.worlds import REAL, World, placebo
from cdvae_pyro import metrics, simulate

Figures = dict[str, float]
AVERAGED = ("exponential", "mixed_linear")


@cache
def _population(scenario: str) -> Figures:
    """The mean effect in a population of units, over all rows and over treated ones."""
    sim = simulate.SCENARIOS[scenario](100_000, 10, seed=10_000)
    return {"all": sim.effect.mean(), "treated": sim.effect[sim.frame.treatment == 1].mean()}


def averages(scenario: str, seed: int) -> Figures:
    sim = simulate.SCENARIOS[scenario](200, 10, seed=seed)
    fit, figures = cp.CDVAE().fit(sim.panel, seed=seed), {}
    for target in ("all", "treated"):
        row = fit.average_effect(sim.panel, target).iloc[0]
        figures[target] = float(row.lower <= _population(scenario)[target] <= row.upper)
    means = fit.ite(sim.panel).draws.mean("obs").quantile([0.05, 0.95])
    return figures | {"draws": float(means[0] <= sim.effect.mean() <= means[1])}


def confounding(scenario: str, seed: int) -> Figures:
    panel = simulate.SCENARIOS[scenario](seed=seed).panel
    finding = cp.CDVAE(confounding="none").fit(panel, seed=seed).diagnose(panel)["confounding"]
    return {"flagged": float(finding.level == "serious"), **finding.numbers}


def overlap(scenario: str, seed: int) -> Figures:
    sim = simulate.SCENARIOS[scenario](seed=seed)
    fit = cp.CDVAE().fit(sim.panel, seed=seed)
    supported, row = fit.ite(sim.panel, draws=5).supported, fit.average_effect(sim.panel).iloc[0]
    truth = sim.effect[supported].mean()
    covered = float(row.lower <= truth <= row.upper)
    return {"covered": covered, "error": row.estimate - truth, "supported": supported.mean()}


def drift(scenario: str, seed: int) -> Figures:
    sim, figures = simulate.SCENARIOS[scenario](seed=seed), {}
    new = sim.new_units(500)
    for latent in ("static", "drifting"):
        start = time.process_time()
        fit = cp.CDVAE(latent=latent).fit(sim.panel, seed=seed)
        figures[f"{latent}_seconds"] = time.process_time() - start
        for given in ("all", "past"):
            effects = fit.ite(new.panel, given).summary()
            figures[f"{latent}_rmse_{given}"] = metrics.rmse(effects["mean"], new.effect)
            covered = metrics.coverage(effects.lower, effects.upper, new.effect)
            figures[f"{latent}_coverage_{given}"] = covered
    for given in ("all", "past"):
        figures[f"bayes_rmse_{given}"] = metrics.rmse(new.bayes_effect(given), new.effect)
    return figures


def ranking(name: str, seed: int) -> Figures:
    """Under a coin toss, the z of the top half by ``ite(given="past")`` against the bottom half."""
    frame = placebo(seed, name)
    fit = cp.CDVAE().fit(World(frame).panel, seed=seed)
    effect = fit.ite(frame, "past").summary()["mean"]
    halves = fit.average_effect(frame.assign(top=effect.rank() > len(frame) / 2), by="top")
    z = halves.estimate.diff().iloc[1] / (halves.se**2).sum() ** 0.5
    return {"z": z, "confirmed": float(z > 2)}


@dataclass(frozen=True)
class Study:
    run: Callable[[str, int], Figures]
    scenarios: tuple[str, ...]
    repetitions: int


STUDIES = {
    "averages": Study(averages, AVERAGED, 100),
    "confounding": Study(confounding, ("confounded", "mixed_linear", "responsive"), 10),
    "overlap": Study(overlap, ("absorbing", "calendar"), 10),
    "ranking": Study(ranking, tuple(REAL), 5),
    "drift": Study(drift, ("drifting", "mixed_linear"), 5),
}


def targets(results: Results) -> Iterator[Target]:
    """Each study's targets, with the number of runs behind the measurement."""

    def target(study: str, scenario: str, measure: str, value: float, *bounds: float) -> Target:
        return Target(
            scenario, f"{measure} ({results.seeds(study, scenario)} runs)", value, *bounds
        )

    kinds = {
        "all": "the average effect",
        "treated": "the average effect on the treated",
        "draws": "the panel's own mean effect by the mean of `ite` draws",
    }
    for scenario in AVERAGED:
        for key, kind in kinds.items():
            value = results.mean("averages", scenario, key)
            yield target("averages", scenario, f"Coverage of {kind}, 200 × 10", value, 0.95, 0.86)
    for scenario in STUDIES["confounding"].scenarios:
        bounds = (1, 0.9) if scenario == "confounded" else (0.1,)
        value = results.mean("confounding", scenario, "flagged")
        yield target("confounding", scenario, "Share flagged as confounded", value, *bounds)
    for scenario in STUDIES["overlap"].scenarios:
        value = results.mean("overlap", scenario, "covered")
        yield target("overlap", scenario, "Coverage of the mean over supported rows", value, 1, 0.8)
    confirmed = pd.concat([results.values("ranking", name, "confirmed") for name in REAL])
    measure = f"Share of rankings that confirm themselves, z > 2 ({len(confirmed)} runs)"
    yield Target("placebo", measure, confirmed.mean(), 0.1)

    for scenario in STUDIES["drift"].scenarios:
        ratio = partial(results.ratio, "drift", "drift", scenario)
        aim = partial(target, "drift", scenario)
        for given in ("all", "past"):
            rmse = f"drifting_rmse_{given}"
            if scenario == "drifting":
                name = f"Drifting fit's RMSE τ, {given} ÷ the true Kalman rule's"
                yield aim(name, ratio(rmse, f"bayes_rmse_{given}"), 1.2)
                value = results.mean("drift", scenario, f"drifting_coverage_{given}")
                yield aim(f"Drifting fit's coverage of τ, {given}", value, 0.95, 0.86)
            else:
                name = f"Drifting fit's RMSE τ, {given} ÷ the static fit's"
                yield aim(name, ratio(rmse, f"static_rmse_{given}"), 1.1)
        yield aim(
            "Drifting fit's time ÷ the static fit's", ratio("drifting_seconds", "static_seconds"), 3
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--most", type=int, default=100, help="the most repetitions of a study")
    parser.add_argument("--refresh", action="store_true", help="run cached repetitions again too")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.studies:
        study = STUDIES[name]
        for seed in range(min(study.repetitions, arguments.most)):
            for scenario in study.scenarios:
                cell = Cell(name, scenario, seed)
                if arguments.refresh or not cell.path.exists():
                    figures = study.run(scenario, seed)
                    cell.write(figures)
                    shown = ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
                    print(f"{cell.path.stem}: {shown}", flush=True)


if __name__ == "__main__":
    main()
