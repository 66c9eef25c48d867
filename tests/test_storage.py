import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from torch import nn

import cdvae_pyro as cp
from cdvae_pyro.inference import nuts
from cdvae_pyro.inference.stepwise import MOST_TERMS
from cdvae_pyro.likelihoods import LIKELIHOODS, StudentT
from cdvae_pyro.storage import container
from cdvae_pyro.terms.terms import NormalScores

FIXTURES = Path(__file__).parent / "fixtures"
ROLES = {
    "unit": "unit",
    "time": "time",
    "treatment": "treatment",
    "covariates": ["x1", "x2", "région"],
    "treated": "on",
}

# Run here on the fits in memory, and in a new process on the loaded ones.
ANSWERS = """
def answers(fit, frame):
    return np.concatenate([
        fit.ite(frame, draws=4).draws.values.ravel(),
        fit.predict(frame, draws=4).draws.values.ravel(),
        fit.forecast(frame, [1, 0], draws=4).draws.values.ravel(),
        fit.log_density(frame),
    ])
"""
NEW_PROCESS = f"""
import pathlib, numpy as np, pandas as pd, cdvae_pyro as cp
{ANSWERS}
frame = pd.read_parquet("rows.parquet")
for path in pathlib.Path().glob("*.safetensors"):
    np.save(path.stem, answers(cp.load(path), frame))
"""


class Quantile(cp.Likelihood):
    def __init__(self, level=0.5):
        super().__init__()
        self.level, self.log_scale = level, nn.Parameter(torch.tensor(0.0))

    def distribution(self, eta):
        asymmetry = math.sqrt(self.level / (1 - self.level))
        return dist.AsymmetricLaplace(eta, self.log_scale.exp(), asymmetry)


class HeavyTailed(cp.Prior):
    def distribution(self):
        return dist.StudentT(5.0, self.origin, 1.0).to_event(1)


class Rooted(cp.Weighting):
    def raw(self, received, marginal):
        return received**-0.5


@pytest.fixture(scope="module", autouse=True)
def hurried(few_steps):
    with few_steps(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(nuts, "SAMPLES", 6)
        patch.setattr(nuts, "WARMUP", 2)
        yield


@pytest.fixture(scope="module")
def frame():
    frame = cp.simulate.mixed_linear(units=30, periods=5).frame
    rng = np.random.default_rng(0)
    frame["unit"] = "patient-" + frame["unit"].astype(str)
    frame["treatment"] = np.where(frame["treatment"] == 1, "on", "off")
    frame["région"] = rng.choice(["nord", 'su"d', "東"], len(frame))
    frame["x2"] = np.where(frame.index % 7, rng.normal(size=len(frame)), np.nan)
    frame["real"] = frame["outcome"]
    frame["positive"] = np.exp(frame["real"] / 4)
    frame["growth"] = frame["positive"]
    frame["hurdle"] = frame["positive"] * (frame.index % 3 > 0)
    frame["count"] = rng.poisson(frame["positive"])
    frame["binary"] = (frame["real"] > frame["real"].median()).astype(int)
    return frame


def fitted(estimator, frame, **options):
    return estimator.fit(cp.Panel(frame, outcome=estimator.family().support, **ROLES), **options)


def effects(fit, frame):
    return fit.ite(frame, draws=5).draws.values


@pytest.fixture(scope="module")
def fit(frame):
    return fitted(cp.CDVAE(members=2), frame)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.safetensors")
    return tmp_path / "fit.safetensors"


@pytest.mark.filterwarnings("ignore:NUTS has not mixed")
def test_a_new_process_gives_identical_draws(frame, tmp_path):
    estimators = {name: cp.CDVAE(name, 2) for name in LIKELIHOODS} | {
        "literal": cp.CDVAE(members=2, heads="mlp", guide="recurrent", outcome_lags=None),
        "objects": cp.CDVAE(
            StudentT(),
            2,
            prior=cp.GaussianMixture(3),
            heads=cp.MLPHeads(5),
            guide=cp.RecurrentEncoder(7),
            weighting=cp.Overlap(spread=math.inf),
            kl_schedule=cp.Cyclical(cycles=2),
        ),
        "drifting": cp.CDVAE(members=2, latent=cp.Drifting((0.9, 0.7))),
        "no_latent": cp.CDVAE(members=1, latent_dim=0),
        "mixed": cp.MixedEffects("poisson", 2, random_slopes=["x1"], priors=cp.Priors(effect=1)),
    }
    fits = {name: fitted(estimator, frame) for name, estimator in estimators.items()}
    fits["nuts"] = fitted(cp.MixedEffects(members=2), frame, method="nuts")
    for name, fit in fits.items():
        fit.save(tmp_path / f"{name}.safetensors")
    rows = frame.head(20)
    rows.to_parquet(tmp_path / "rows.parquet")

    subprocess.run([sys.executable, "-c", NEW_PROCESS], cwd=tmp_path, check=True)

    here = {"np": np}
    exec(ANSWERS, here)
    for name, fit in fits.items():
        there = np.load(tmp_path / f"{name}.npy")
        assert np.isfinite(there).all(), name
        np.testing.assert_array_equal(there, here["answers"](fit, rows), err_msg=name)
    objects = cp.load(tmp_path / "objects.safetensors").estimator
    assert (objects.weighting, objects.kl_schedule) == (cp.Overlap(math.inf), cp.Cyclical(2))
    assert cp.load(tmp_path / "drifting.safetensors").estimator.latent.persistence == (0.9, 0.7)
    assert cp.load(tmp_path / "mixed.safetensors").estimator == estimators["mixed"]


def test_a_loaded_fit_describes_itself_as_before(fit, path):
    state = torch.get_rng_state()
    loaded = cp.load(path)
    assert torch.equal(torch.get_rng_state(), state)
    assert repr(loaded) == repr(fit)
    assert loaded.encoding.columns == fit.encoding.columns
    assert not loaded.ensemble.training
    pd.testing.assert_frame_equal(loaded.history, fit.history)


def test_the_file_holds_no_ids_and_does_not_grow_with_the_rows(frame, path, tmp_path):
    assert b"patient-" not in path.read_bytes()
    copies = pd.concat([frame.assign(unit=frame["unit"] + f"-{i}") for i in range(20)])
    # The data choose whether there is an adjustment for lasting traits, so neither fit has one.
    for name, rows in {"small": frame, "large": copies}.items():
        fitted(cp.CDVAE(members=2, confounding="none"), rows).save(tmp_path / name)

    def numbers(file):
        description, tensors, _ = container.read(file)
        history = [column["tensor"] for column in description["history"].values()]
        # The data choose the covariates' terms, up to a limit.
        for regression in description["transition"]["regressions"]:
            assert len(regression["terms"]) <= MOST_TERMS
            history += [regression[part]["tensor"] for part in ("weights", "root", "spread")]
        return sum(t.numel() for name, t in tensors.items() if name not in history)

    assert numbers(tmp_path / "large") == numbers(tmp_path / "small")


@pytest.mark.parametrize("name", ["cdvae", "mixed"])
def test_earlier_files_still_give_their_answers(name):
    saved = FIXTURES / "format-1" / f"{name}.safetensors"
    fit, rows = cp.load(saved), pd.read_csv(saved.with_name("answers.csv"))
    np.testing.assert_allclose(fit.log_density(rows), rows[f"{saved.stem}_log_density"], atol=2e-3)
    # Another processor may draw other random numbers, so allow for Monte Carlo error.
    summary, sd = fit.ite(rows, draws=20_000).summary(), rows[f"{saved.stem}_sd"]
    assert (abs(summary["mean"] - rows[f"{saved.stem}_mean"]) < 0.05 * sd).all()
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.05)


def numbers_in(path):
    description, tensors, _ = container.read(path)
    written = re.findall(r"-?\d+\.\d+(?:e-?\d+)?", json.dumps(description))
    return np.concatenate([np.array(written, float), *(t.flatten() for t in tensors.values())])


def test_the_file_holds_no_single_rows_value(tmp_path):
    rng, frame = np.random.default_rng(0), cp.simulate.mixed_linear(100, 5).frame
    frame["time"] = 19_000 + 30 * frame.time + 20 * rng.random(len(frame))
    frame["income"] = np.repeat(rng.lognormal(10, 2, 100), 5)
    frame["dose"] = np.where(frame.index == 7, 7.3137, rng.choice([1, 2, 4], len(frame)))
    frame["rare"] = np.where(frame.index == 11, 81.234, np.nan)
    frame["own"] = np.where(frame.unit == 3, 87654.321, np.nan)
    frame["once"] = np.where(frame.index == 13, 54321.987, 0)
    frame.loc[3, "outcome"] = 999.25
    roles = {role: role for role in ("unit", "time", "treatment", "outcome")}
    panel = cp.Panel(frame, **roles, covariates=["x1", "income", "dose", "rare", "own", "once"])
    fit = cp.CDVAE("student_t", 2).fit(panel)
    fit.save(tmp_path / "fit")

    records, inputs = fit.records(panel), fit.encoding.inputs
    assert fit.encoding.outcome.lag_range and inputs.positions(NormalScores)
    gaps = frame.groupby("unit").time.diff().dropna()
    as_typed = np.concatenate(
        [frame.time, gaps, frame.income, frame.outcome, frame.own, [7.3137, 81.234]]
    )
    assert not np.isclose(numbers_in(tmp_path / "fit")[:, None], as_typed, 1e-12, 0).any()
    # The same in the model's units, among the numbers that describe the data.
    knots = next(term.knots for term in inputs.terms if isinstance(term, NormalScores))
    assert not np.isin(knots[0], records.covariates[:, 1]).any()
    assert not np.isin(fit.encoding.outcome.lag_range, records.outcome).any()
    assert (fit.support.reach % 1 == 0).all()
    (mean,), (sd,) = fit.encoding.covariates[-1].centre, fit.encoding.covariates[-1].scale
    assert (mean**2 + sd**2) / mean != pytest.approx(54321.987, rel=0.01)


def test_whole_numbered_times_of_single_units_share_their_periods(as_panel):
    frame = cp.simulate.mixed_linear(50, 6).frame.assign(time=lambda f: f.time + 7 * f.unit)
    fit = cp.MixedEffects(members=1).fit(as_panel(frame))
    assert np.median(np.bincount(fit.records(frame).period)) >= 5


def test_a_file_outside_the_schema_is_refused_with_the_place(path):
    description, tensors, _ = container.read(path)
    del description["architecture"]["decoder"]["bumps"]["knots"]
    container.write(path, description, tensors)
    with pytest.raises(cp.StorageError, match=r"knots.*architecture\.decoder\.bumps"):
        cp.load(path)


def test_an_existing_file_is_replaced_only_when_asked(fit, tmp_path):
    path = tmp_path / "earlier"
    path.write_text("earlier")
    with pytest.raises(cp.StorageError, match="overwrite=True"):
        fit.save(path)
    assert path.read_text() == "earlier"
    fit.save(path, overwrite=True)
    assert repr(cp.load(path)) == repr(fit)


def test_a_failed_write_leaves_the_earlier_file(fit, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(cp.StorageError, match="No space"):
        replace(fit, history=fit.history.head(1)).save(path, overwrite=True)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_flipped_bit_or_a_cut_is_refused_anywhere(path):
    data, rng = path.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(data[:8], "little")
    checksum = data.index(b'"sha256"')
    places = [*range(24), *range(checksum, checksum + 14), *range(header - 8, header + 2)]
    for place in [*places, *rng.integers(0, header, 60), *rng.integers(header, len(data), 30)]:
        flipped = bytearray(data)
        flipped[place] ^= 1 << int(rng.integers(8))
        for damaged in (flipped, data[:place]):
            path.write_bytes(damaged)
            with pytest.raises(cp.StorageError):
                cp.load(path)


def test_other_files_are_named_for_what_they_are(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "weights")
    torch.save({"weight": torch.ones(2)}, tmp_path / "pickle")
    for name, cause in {"weights": "not a saved", "pickle": "not a saved", "": "no file"}.items():
        with pytest.raises(cp.StorageError, match=cause):
            cp.load(tmp_path / name)


def test_a_newer_format_asks_for_an_upgrade(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", container.FORMAT + 1)
        fit.save(tmp_path / "newer")
    with pytest.raises(cp.StorageError, match=r"newer cdvae_pyro.*upgrade"):
        cp.load(tmp_path / "newer")


def test_a_class_outside_the_registry_is_not_imported(path):
    description, tensors, _ = container.read(path)
    description["parts"]["likelihood"]["name"] = "this.Columns"
    container.write(path, description, tensors)
    with pytest.raises(cp.StorageError, match=r"this\.Columns"):
        cp.load(path)
    assert "this" not in sys.modules


def test_your_own_parts_are_passed_to_load(frame, tmp_path):
    fit, path = fitted(cp.CDVAE(Quantile(0.7), 2, prior=HeavyTailed()), frame), tmp_path / "own"
    fit.save(path)
    for likelihood in (Quantile, Quantile(0.7)):
        loaded = cp.load(path, likelihood=likelihood, prior=HeavyTailed)
        np.testing.assert_array_equal(loaded.log_density(frame), fit.log_density(frame))
    mistakes = {
        "likelihood=Quantile, prior=HeavyTailed": {},
        "Quantile, not StudentT": {"likelihood": StudentT, "prior": HeavyTailed},
        "level=0.7, but yours has 0.5": {"likelihood": Quantile(), "prior": HeavyTailed},
        "no heads of your own": {"likelihood": Quantile, "prior": HeavyTailed, "heads": "mlp"},
    }
    for message, parts in mistakes.items():
        with pytest.raises(cp.StorageError, match=message):
            cp.load(path, **parts)


def test_your_own_weighting_and_schedule_are_needed_only_to_train(frame, tmp_path):
    estimator = cp.CDVAE("normal", 2, weighting=Rooted(), kl_schedule=lambda done: min(done, 1))
    fit = fitted(estimator, frame)
    fit.save(tmp_path / "first")
    cp.load(tmp_path / "first").save(tmp_path / "second")
    loaded = cp.load(tmp_path / "second")
    np.testing.assert_array_equal(effects(loaded, frame), effects(fit, frame))
    with pytest.raises(cp.StorageError, match="kl_schedule="):
        fitted(loaded.estimator, frame)
    whole = cp.load(tmp_path / "first", weighting=Rooted, kl_schedule=estimator.kl_schedule)
    assert whole.estimator == estimator
