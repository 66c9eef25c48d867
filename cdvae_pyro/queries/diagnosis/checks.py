"""A diagnosis from its measurements, with the checks of the fitted model itself."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
from scipy.special import ndtr

from cdvae_pyro.errors import PanelError
from cdvae_pyro.inference.significance import z_score
from cdvae_pyro.queries.averages import Gathering
from cdvae_pyro.queries.diagnosis import design
from cdvae_pyro.queries.diagnosis.findings import (
    SIGNIFICANCE,
    Diagnosis,
    Finding,
    Level,
    Run,
    Verdict,
)
from cdvae_pyro.queries.diagnosis.measurements import Measurements
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.terms import Encoding, Records
from cdvae_pyro.terms.contrasts import standard_contrasts

SPLIT = ("treatment", "propensity", "supported")


def diagnose(
    posterior: Posterior,
    records: Records,
    rows: int,
    seed: int,
    history: pd.DataFrame,
    run: Run,
) -> Diagnosis:
    """Measure a sample of units with about this many rows, and put every check into words."""
    encoding, parts = records.encoding, posterior.held_out(records, records.sample(rows))
    contrasts, adjusted = standard_contrasts(encoding.treatment), posterior.confounding != "none"
    gathering = Gathering(encoding.treatment, [contrast.sides for contrast in contrasts])
    found = Measurements.take(records, map(gathering.add, parts) if adjusted else parts, seed)
    if not len(found.treatment):
        raise PanelError(
            "No row has both a treatment and an outcome, so there is nothing to check."
        )
    move, splits = None, []
    if adjusted:
        move = design.largest_move(contrasts, gathering.scores(records)[1], encoding)
    for k, contrast in enumerate(contrasts):
        own = replace(found, **{name: getattr(found, name)[:, k] for name in (*SPLIT, "compared")})
        named = f"For {contrast}, the worst of {len(contrasts)}: " if len(contrasts) > 1 else ""
        splits.append((own, named, design.balance_table(own, encoding)))
    overlap, (checked, *_) = _worst(
        [design.overlap(own, encoding.fixed) for own, *_ in splits], splits
    )
    balanced, (*_, balance) = _worst(
        [design.balance(table, own) for own, _, table in splits], splits
    )
    randomised = encoding.columns.probability is not None
    verdicts = {
        "overlap": overlap,
        "balance": balanced,
        "confounding": design.randomisation(found)
        if randomised
        else design.confounding(found, run, move),
        "placebo": design.placebo(found),
        "calibration": _calibration(found),
        "outliers": _outliers(found),
        "heterogeneity": _heterogeneity(found, encoding),
        "latent": _latent(found),
        "drift": _drift(found, posterior.ensemble.model.latent.drifts),
        "convergence": _convergence(history, run.stopped),
    }
    findings = tuple(Finding(name, *verdict) for name, verdict in verdicts.items())
    table = pd.DataFrame({name: getattr(checked, name) for name in (*SPLIT, "pit")})
    activity = pd.Series(found.activity, name="activity").rename_axis("direction")
    return Diagnosis(findings, table, balance, activity, history)


def _worst(verdicts: list[Verdict], splits: list[tuple]) -> tuple[Verdict, tuple]:
    """The gravest of the contrasts' verdicts, with its contrast named, and its split."""

    def gravity(k: int) -> tuple[int, float]:
        level, _, numbers = verdicts[k]
        return get_args(Level).index(level), numbers.get("after", -numbers.get("supported", 0))

    level, text, numbers = verdicts[k := max(range(len(splits)), key=gravity)]
    return (level, splits[k][1] + text, numbers), splits[k]


def _calibration(found: Measurements) -> Verdict:
    inside = [float((np.abs(found.pit - 0.5) < prob / 2).mean()) for prob in (0.5, 0.9)]
    text = f"Held-out 50% and 90% intervals hold {inside[0]:.0%} and {inside[1]:.0%} of outcomes."
    chance = 3 * math.sqrt(found.sharing[1] / len(found.pit))
    level: Level = "ok"
    tails_off = abs(inside[1] - 0.9) > max(0.03, 0.3 * chance)
    if tails_off or abs(inside[0] - 0.5) > max(0.06, 0.5 * chance):
        level = "serious" if 0.9 - inside[1] > max(0.08, 0.3 * chance) else "note"
        text += " Another likelihood may suit the outcome better; compare() will say."
    return level, text, {"coverage_50": inside[0], "coverage_90": inside[1]}


def _outliers(found: Measurements) -> Verdict:
    shortfall = np.median(found.log_density) - found.log_density
    count, worst = int((shortfall > 25).sum()), math.sqrt(2 * shortfall.max())
    numbers = {"count": float(count), "worst": worst}
    if not count:
        return "ok", "No outcome is wildly far from its prediction.", numbers
    text = (
        f"{count:,} of {len(shortfall):,} outcomes are wildly far from their prediction, the worst "
        f"as unlikely as {worst:.0f} standard deviations. Their units' effects may be artefacts. "
        "fit.log_density(panel).nsmallest() finds them; mend them, or use heavier tails."
    )
    return "serious" if worst > 20 else "note", text, numbers


def _heterogeneity(found: Measurements, encoding: Encoding) -> Verdict:
    z, outcome = z_score(found.heterogeneity), encoding.outcome
    rows = found.supported.any(1)
    spread = found.unit_spread[rows] if rows.any() else found.unit_spread
    sd, scale = math.sqrt(spread.mean()) * outcome.eta_units[1], outcome.link.compression
    numbers = {"z": z, "p": float(ndtr(-z)), "sd": sd}
    if ndtr(-z) < 2 * SIGNIFICANCE:
        text = (
            f"Units with the same history respond differently, with a spread of {sd:.3g}{scale}: "
            f"a held-out unit's past predicts its own response (z = {z:.1f})."
        )
        return "ok", text, numbers
    text = (
        f"There is no evidence that units with the same history respond differently (z = {z:.1f}). "
        "Do not rank individuals on these effects."
    )
    return "note", text, numbers


def _latent(found: Measurements) -> Verdict:
    size, active = len(found.activity), int((found.activity > 0.05).sum())
    numbers = {"dimensions": float(size), "active": float(active)}
    text = f"{active} of {size} latent dimensions carry information about units."
    if size and not active:
        text += (
            " The latent has collapsed: either units are alike, or records are too short to tell."
        )
        return "note", text, numbers
    if size and found.activity[-1] > 0.5:
        return "note", f"{text} With none to spare, more may fit better.", numbers
    text += " Any others have collapsed to the prior, which is harmless." * (active < size)
    return "ok", text, numbers


def _drift(found: Measurements, drifts: bool) -> Verdict:
    z = z_score(found.drift)
    numbers = {"z": z, "p": float(ndtr(-z))}
    if ndtr(-z) >= SIGNIFICANCE / 5:
        return "ok", f"A unit's surprises do not run in streaks (z = {z:.1f}).", numbers
    mend = 'Try CDVAE(latent="drifting"), and check with compare().'
    mend = "Try more outcome_lags." if drifts else mend
    text = f"A unit's surprises run in streaks (z = {z:.1f}), as if its traits drift. {mend}"
    return "serious" if z > 8 and not drifts else "note", text, numbers


def _convergence(history: pd.DataFrame, stopped: str) -> Verdict:
    steps, best = len(history), float(history["held_out"].max())
    numbers = {"steps": float(steps), "held_out_bound": best}
    if stopped == "converged":
        return "ok", f"The held-out bound levelled off within {steps:,} steps.", numbers
    if stopped == "interrupted":
        text = f"Training was interrupted after {steps:,} steps, so the fit is unfinished."
        return "serious", text, numbers
    text = (
        f"The held-out bound was still rising when training reached its limit of {steps:,} steps."
    )
    return "note", text, numbers
