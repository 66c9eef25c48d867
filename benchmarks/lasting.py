"""Lasting confounding, as in ``docs/confounding.md``: ``python -m benchmarks.lasting STUDY``.

``removal`` sets the average effect beside fixed effects where traits drive treatment. ``cost``
sets the default beside ``confounding="none"``.
"""

import time
from functools import cache

import pandas as pd
import statsmodels.api as sm

import cdvae_pyro as cp
from benchmarks.studies import run
from benchmarks.worlds import WORLDS, World, lasting


@cache
def _population(name: str) -> float:
    return lasting(10_000, *name.split("_"), units=200_000).effect.mean()


def fixed_effects(frame: pd.DataFrame) -> tuple[float, float]:
    """The within estimate given x and the previous outcome, and its clustered error."""
    frame = frame.assign(lag=frame.groupby("unit").outcome.shift()).dropna()
    within = frame - frame.groupby("unit").transform("mean")
    model = sm.OLS(within.outcome, within[["treatment", "x1", "lag"]])
    found = model.fit(cov_type="cluster", cov_kwds={"groups": frame.unit})
    return found.params["treatment"], found.bse["treatment"]


def _individual(fit: cp.Fit, world: World) -> dict[str, float]:
    found = fit.ite(world.panel, draws=100).summary().assign(truth=world.effect).query("supported")
    return {
        "RMSE": cp.metrics.rmse(found["mean"], found.truth),
        "coverage of rows": cp.metrics.coverage(found.lower, found.upper, found.truth),
    }


def removal(name: str, seed: int) -> dict[str, float]:
    world, truth = World(lasting(seed, *name.split("_"))), _population(name)
    fit, (within, error) = cp.CDVAE().fit(world.panel, seed=seed), fixed_effects(world.frame)
    estimate, se, lower, upper = (table := fit.average_effect(world.panel)).iloc[0, :4]
    return {
        "bias": estimate - truth,
        "unadjusted": estimate - table.attrs["adjustment"]["all"] - truth,
        "fixed effects": within - truth,
        "se ÷ theirs": se / error,
        "coverage": float(lower <= truth <= upper),
        **_individual(fit, world),
    }


def cost(name: str, seed: int) -> dict[str, float]:
    if name in cp.simulate.SCENARIOS:
        world = cp.simulate.SCENARIOS[name](seed=seed)
    else:
        world = World(WORLDS[name](seed) if name in WORLDS else lasting(seed, name))
    found = {}
    for setting in ("auto", "none")[:: (-1) ** seed]:  # The first fit of a process is slower.
        start = time.process_time()
        fit = cp.CDVAE(confounding=setting).fit(world.panel, seed=seed)
        found[f"seconds, {setting}"] = time.process_time() - start
        found[f"RMSE, {setting}"] = _individual(fit, world)["RMSE"]
        found[f"se, {setting}"] = fit.average_effect(world.panel).se.iloc[0]
    return dict(sorted(found.items()))


VARIANTS = "level gain both feedback responsive level_skewed level_nonlinear level_count"
PLAIN = "ignorable mixed_linear confounded tangled wagepan_varied"
STUDIES = {"removal": (removal, VARIANTS.split(), 50), "cost": (cost, PLAIN.split(), 5)}


if __name__ == "__main__":
    run(STUDIES, __doc__)
