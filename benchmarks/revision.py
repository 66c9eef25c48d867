"""This tree against an earlier revision, in one run: ``python -m benchmarks.revision REVISION``.

Each case runs in a new single-threaded process, first under one tree and then under the other, so
that both meet the same load. Only the public interface is used. Ratios are this tree's figure over
the revision's: of mean RMSE, and of CPU seconds as the median over the seeds' pairs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
#: Each case's scenario, its size if that is not the usual one, the estimator and its settings.
CASES = {
    **{
        name: (name, (), "CDVAE", {})
        for name in (
            *("exponential", "mixed_linear", "autoregressive", "counts", "binary"),
            *("homogeneous", "responsive", "confounded", "absorbing", "calendar"),
        )
    },
    "exponential_small": ("exponential", (100, 10), "CDVAE", {}),
    "drifting": ("drifting", (), "CDVAE", {"latent": "drifting"}),
    "mixed_effects": ("mixed_linear", (), "MixedEffects", {}),
}


def measure(case: str, seed: int) -> dict[str, float]:
    """Errors on new units, and the CPU seconds of each call."""
    import cdvae_pyro as cp

    scenario, size, estimator, settings = CASES[case]
    train = cp.simulate.SCENARIOS[scenario](*size, seed=seed)
    test, unfitted = train.new_units(500), getattr(cp, estimator)(train.likelihood, **settings)
    few, found = test.panel.select(test.panel.units[:50]), {}

    def timed(name, call):
        start = time.process_time()
        result = call()
        found[name] = time.process_time() - start
        return result

    fit = timed("fit", lambda: unfitted.fit(train.panel, seed=seed))
    for given in ("all", "past"):
        table = timed(f"ite {given}", lambda given=given: fit.ite(test.panel, given).summary())
        error = cp.metrics.rmse(table["mean"][test.scored], test.effect[test.scored])
        found[f"RMSE {given}"] = error
    timed("predict", lambda: fit.predict(test.panel).summary())
    timed("average", lambda: fit.average_effect(test.panel))
    timed("plan", lambda: fit.plan_effect(few, [1] * 5, [0] * 5).summary())
    timed("simulate", lambda: fit.simulate(few).summary())
    timed("diagnose", lambda: fit.diagnose(test.panel))
    return found


@contextmanager
def package_at(revision: str) -> Iterator[Path]:
    """A temporary folder that holds the package as it was."""
    archive = subprocess.check_output(["git", "archive", revision, "cdvae_pyro"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def _under(tree: Path, case: str, seed: int) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "", "--here", "--cases", case, "--seeds", str(seed)]
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="a commit, a branch or a tag")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--here", action="store_true", help="measure one case in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(arguments.cases[0], arguments.seeds[0])))
        return
    ratios = {}
    with package_at(arguments.revision) as earlier:
        for case in arguments.cases:
            pairs = [[_under(t, case, s) for t in (earlier, ROOT)] for s in arguments.seeds]
            then, now = (pd.DataFrame(list(side)) for side in zip(*pairs, strict=True))
            errors = now.filter(like="RMSE").mean() / then.filter(like="RMSE").mean()
            ratios[case] = pd.concat([errors, (now / then).median().drop(errors.index)])
            print(case, ratios[case].round(3).to_dict(), file=sys.stderr, flush=True)
    print(pd.DataFrame(ratios).T.round(2).to_string())


if __name__ == "__main__":
    main()
