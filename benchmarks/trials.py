"""A micro-randomised trial, as in ``docs/designs.md``: ``python -m benchmarks.trials``."""

import argparse

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch

import cdvae_pyro as cp
from benchmarks.worlds import micro_randomised


def centred_least_squares(frame: pd.DataFrame) -> tuple[float, float]:
    """The weighted and centred estimate of Boruvka et al. (2018), and its clustered error."""
    rows = frame.assign(lag=frame.groupby("unit").outcome.shift(fill_value=0)).query("free")
    share = rows.treatment.mean()
    weights = np.where(rows.treatment, share / rows.p, (1 - share) / (1 - rows.p))
    terms = rows[["x1", "lag", "time", "p"]].assign(one=1, centred=rows.treatment - share)
    found = sm.WLS(rows.outcome, terms, weights).fit("pinv", "cluster", {"groups": rows.unit})
    return found.params["centred"], found.bse["centred"]


def trial(seed: int, truth: float) -> dict[str, float]:
    frame, roles = micro_randomised(seed), {r: r for r in ("unit", "time", "treatment", "outcome")}
    panel = cp.Panel(frame, **roles, covariates=["x1"], probability="p", available="free")
    fit, (theirs, error) = cp.CDVAE().fit(panel, seed=seed), centred_least_squares(frame)
    estimate, se, lower, upper = fit.average_effect(panel).iloc[0, :4]
    rows = fit.ite(panel, draws=100).summary().assign(truth=frame.effect).query("supported")
    return {
        "bias": estimate - truth,
        "less theirs": estimate - theirs,
        "se ÷ theirs": se / error,
        "coverage": float(lower <= truth <= upper),
        "coverage of rows": cp.metrics.coverage(rows.lower, rows.upper, rows.truth),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    torch.set_num_threads(1)
    truth = micro_randomised(10_000, units=50_000).query("free").effect.mean()
    found = pd.DataFrame([trial(seed, truth) for seed in range(parser.parse_args().runs)])
    print(found.agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
