"""Doses and arms against the causal forest: ``python -m benchmarks.treatments STUDY``.

``effects`` scores individual effects on new units, over five seeds. ``averages`` counts how often
90% intervals hold the population's averages, over 50 small panels.
"""

import argparse
import time

import numpy as np
import pandas as pd

import cdvae_pyro as cp
from cdvae_pyro.simulate import Combined, Diets, Doses

#: Each world's contrasts, as a treatment and what it is against.
CONTRASTS = {
    Doses: [(20, 0), (35, 10), (cp.Shift(times=1.5), "observed")],
    Diets: [("B", "A"), ("C", "A"), ("D", "A")],
    Combined: [
        ({"hours": 6}, {"hours": 3}),
        ({"aid": 1}, {"aid": 0}),
        ({"hours": cp.Shift(by=1)}, "observed"),
    ],
}
CURVES = {Doses: [0, 10, 20, 35], Combined: [3, 5, 7]}
#: No number of a dose's bends suits the forest in every contrast, so it is credited with its best.
BENDS = (0, 1, 2, 3, 6)


def effects(world: type, seed: int, periods: int = 20):
    train = world(periods=periods, seed=seed)
    test, fits = train.new_units(500), {}
    bends = BENDS if world in CURVES else BENDS[:1]
    forests = {f"forest with {n} bends": cp.baselines.CausalForest(bends=n) for n in bends}
    for name, estimator in {"CDVAE": cp.CDVAE(), "mixed": cp.MixedEffects(), **forests}.items():
        start = time.process_time()
        fits[name] = estimator.fit(train.panel, seed=seed), time.process_time() - start
    for treatment, versus in CONTRASTS[world]:
        truth, asked = test.effect(treatment, versus), {"treatment": treatment, "versus": versus}
        tables = {(name, "past"): fits[name][0].ite(test.panel, **asked) for name in forests}
        for name, given in (("CDVAE", "all"), ("CDVAE", "past"), ("mixed", "all")):
            tables[name, given] = fits[name][0].ite(test.panel, given, **asked).summary()
        for (name, given), table in tables.items():
            # A shift that leaves a row as it is has an effect of exactly 0, and is no test.
            rows = (truth != 0) & np.asarray(table.get("supported", True))
            yield (
                (f"{treatment} against {versus}", f"{name}, {given}"),
                {
                    "RMSE": cp.metrics.rmse(table["mean"], truth),
                    "coverage": cp.metrics.coverage(
                        table.lower[rows], table.upper[rows], truth[rows]
                    ),
                    "time ÷ CDVAE's": fits[name][1] / fits["CDVAE"][1],
                },
            )


def averages(world: type, seed: int, periods: int = 8):
    sample, population = world(300, periods, seed), world(40_000, periods, 10_000)
    fit, found = cp.CDVAE().fit(sample.panel, seed=seed), {}
    for treatment, versus in CONTRASTS[world]:
        asked, every = {"treatment": treatment, "versus": versus}, sample.effect(treatment, versus)
        rows = fit.ite(sample.panel, draws=1, **asked).supported
        # The population's mean, moved by as much as leaving out the unsupported rows moves it here.
        truth = population.effect(treatment, versus).mean() + every[rows].mean() - every.mean()
        found[f"{treatment} against {versus}"] = fit.average_effect(sample.panel, **asked), truth
    curve = fit.dose_response(sample.panel, CURVES[world]) if world in CURVES else pd.DataFrame()
    for dose in curve.index:
        truth = population.outcome({world.kinds[-1].column: dose}).mean()
        found[f"curve at {dose}"] = curve.loc[[dose]], truth
    for name, (table, truth) in found.items():
        estimate, se, lower, upper = table.iloc[0, :4]
        covered = lower <= truth <= upper
        yield (name, "CDVAE"), {"coverage": covered, "bias": estimate - truth, "se": se}


def main() -> None:
    parser, worlds = (
        argparse.ArgumentParser(description=__doc__),
        {w.__name__: w for w in CONTRASTS},
    )
    parser.add_argument("study", choices=("effects", "averages"))
    parser.add_argument("--worlds", nargs="+", choices=worlds, default=list(worlds))
    parser.add_argument("--runs", type=int)
    parser.add_argument("--periods", type=int)
    given = parser.parse_args()
    study, runs = (effects, 5) if given.study == "effects" else (averages, 50)
    found = {
        (name, *key, seed): scores
        for name in given.worlds
        for seed in range(given.runs or runs)
        for key, scores in study(worlds[name], seed, *filter(None, [given.periods]))
    }
    print(pd.DataFrame(found).T.astype(float).groupby(level=[0, 1, 2]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
