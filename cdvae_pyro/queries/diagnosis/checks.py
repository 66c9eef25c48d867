"""From measurements to findings."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr

from cdvae_pyro.errors import PanelError
from cdvae_pyro.queries.averages import gather
from cdvae_pyro.queries.diagnosis.findings import Diagnosis, Finding, Level, Run
from cdvae_pyro.queries.diagnosis.measurements import Measurements, balanced_inputs
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.terms import Encoding, Records
from cdvae_pyro.terms.contrasts import Contrast, standard_contrasts

#: The p-value below which a test is reported as a finding.
SIGNIFICANCE = 0.005
#: With fewer units than this, clustered tests are not attempted.
FEWEST_UNITS = 10
SPLIT = ("treatment", "propensity", "supported")
#: A finding but for its name.
Verdict = tuple[Level, str, dict[str, float]]


def diagnose(
    posterior: Posterior,
    records: Records,
    rows: int,
    seed: int,
    history: pd.DataFrame,
    run: Run,
) -> Diagnosis:
    """Measure a sample of units with about this many rows, and put every check into words."""
    found, encoding = Measurements.take(posterior, records, rows, seed), records.encoding
    if not len(found.treatment):
        raise PanelError(
            "No row has both a treatment and an outcome, so there is nothing to check."
        )
    contrasts, splits = standard_contrasts(encoding.treatment), []
    for k, contrast in enumerate(contrasts):
        own = replace(found, **{name: getattr(found, name)[:, k] for name in SPLIT})
        named = f"For {contrast}, the worst of {len(contrasts)}: " if len(contrasts) > 1 else ""
        splits.append((own, named, _balance_table(own, encoding)))
    overlap, (checked, *_) = _worst([_overlap(own) for own, *_ in splits], splits)
    balanced, (*_, balance) = _worst([_balance(table, own) for own, _, table in splits], splits)
    verdicts = {
        "overlap": overlap,
        "balance": balanced,
        "confounding": _confounding(found, run, _adjustment(posterior, records, rows, contrasts)),
        "placebo": _placebo(found),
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


def _effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def _overlap(found: Measurements) -> Verdict:
    rows, kept = len(found.supported), int(found.supported.sum())
    treated = found.treatment[found.supported] == 1
    e = found.propensity[found.supported].clip(1e-3, 1 - 1e-3)
    sizes = _effective_size(1 / e[treated]), _effective_size(1 / (1 - e[~treated]))
    text = (
        f"{kept:,} of {rows:,} complete rows ({kept / rows:.0%}) are supported. Weighted by "
        f"propensity they are worth {sizes[0]:,.0f} treated and {sizes[1]:,.0f} untreated rows."
    )
    level: Level = "ok"
    if kept < 0.9 * rows:
        level = "serious" if kept < 0.5 * rows else "note"
        text += " The rest lack a counterpart: averages omit them, and their effects are guesses."
    if min(sizes) < 20:
        level, text = "serious", text + " That is too few to compare the arms with any confidence."
    effective = {"effective_treated": sizes[0], "effective_untreated": sizes[1]}
    return level, text, {"rows": rows, "supported": kept, **effective}


def _balance_table(found: Measurements, encoding: Encoding) -> pd.DataFrame:
    names = list(balanced_inputs(encoding).values())
    values = found.balanced[found.supported].astype(np.float64)
    w, e = found.treatment[found.supported], found.propensity[found.supported]
    if not 0 < w.sum() < len(w):
        return pd.DataFrame(np.nan, names, ["before", "after"])

    def difference(treated: np.ndarray, untreated: np.ndarray) -> np.ndarray:
        shares = [x / x.sum().clip(min=1e-12) for x in (treated, untreated)]
        return (shares[0] - shares[1]) @ (values - values.mean(0)) / values.std(0).clip(min=1e-6)

    return pd.DataFrame(
        {"before": difference(w, 1 - w), "after": difference(w * (1 - e), (1 - w) * e)}, names
    )


def _balance(table: pd.DataFrame, found: Measurements) -> Verdict:
    if table["after"].isna().all():
        return "note", "There is nothing to balance among the supported rows.", {}
    before, after = (float(table[name].abs().max()) for name in ("before", "after"))
    w, e = found.treatment[found.supported], found.propensity[found.supported]
    chance = math.sqrt(sum(1 / max(_effective_size(x), 1) for x in (w * (1 - e), (1 - w) * e)))
    text = (
        f"The arms differ by at most {before:.2f} standard deviations before weighting and "
        f"{after:.2f} after (in {table['after'].abs().idxmax()})."
    )
    level: Level = "ok"
    if 0.25 < after <= 3 * chance:
        level = "note"
        text += (
            " So few rows may differ that much by chance, and averages lean on the outcome model."
        )
    elif after > max(0.1, 3 * chance):
        level = "serious" if after > max(0.25, 4 * chance) else "note"
        text += " The propensity misses something, so averages lean on the outcome model."
    return level, text, {"before": before, "after": after}


def _z(scores: np.ndarray) -> float:
    """How many clustered standard errors the units' mean score is above 0."""
    scores = scores.astype(np.float64)
    size = math.sqrt((scores**2).sum())
    return float(scores.sum() / size) if size > 0 and len(scores) >= FEWEST_UNITS else 0.0


def _adjustment(
    posterior: Posterior, records: Records, rows: int, contrasts: list[Contrast]
) -> tuple[str, float, float] | None:
    """The average that lasting confounding has moved most: its name, that move, and its error."""
    if posterior.confounding == "none":
        return None
    scores = gather(posterior, records, [c.sides for c in contrasts], records.sample(rows))[1]
    moves, scale = [], records.encoding.outcome.scale
    for contrast, own in zip(contrasts, scores, strict=True):
        if not own.obstacle(contrast.names):
            terms, name = own.terms("all"), f" of {contrast}" * (len(contrasts) > 1)
            moves.append((name, scale * terms.adjustment, scale * terms.average().se))
    return max(moves, key=lambda move: abs(move[1]) / max(move[2], 1e-300), default=None)


def _confounding(found: Measurements, run: Run, move: tuple[str, float, float] | None) -> Verdict:
    z = [max(map(_z, scores), key=abs) for scores in found.confounding.T]
    # For each contrast two tests, of a unit's level and its response, with Bonferroni's correction.
    p = min(found.confounding[0].size * float(chdtrc(1, max(value**2 for value in z))), 1.0)
    numbers = {"z_level": z[0], "z_response": z[1], "p": p, "moved": move[1] if move else 0.0}
    level: Level = "ok"
    text = "Results are not adjusted for lasting traits. "
    if run.separable is not None:
        numbers |= {"chance": 1.0 if run.chance is None else run.chance, "separable": run.separable}
        text = "Lasting traits are assumed to drive treatment. "
        if run.chance is not None:
            text = f"The chance that lasting traits drive treatment is {run.chance:.0%}. "
        if run.separable < 0.5:
            level = "note"
            text = (
                "These data cannot tell lasting confounding from an effect: records are too short "
                "or too few, or treatment hardly ever changes. "
            )
    if move is not None:
        name, moved, se = move
        level = "note" if abs(moved) > se else level
        text += f"Allowing for it moves the average effect{name} by {moved:+.3g} (se {se:.2g}). "
    if p < SIGNIFICANCE and not (move and numbers.get("chance", 0) > 0.5):
        trait = "level" if abs(z[0]) > abs(z[1]) else "response to treatment"
        remedy = 'add the covariates that the choice depends on, or try confounding="lasting"'
        text += (
            f"Treatment anticipates what only later rows reveal about a unit's {trait} "
            f"(p = {p:.1g}). Something unmeasured may drive both treatment and outcome: {remedy}."
        )
        return "serious", text, numbers
    return level, text + "Passing shocks can only be bounded, by a sensitivity analysis.", numbers


def _placebo(found: Measurements) -> Verdict:
    products, *squares = found.placebo.astype(np.float64).T
    if not (sizes := np.sqrt(squares[0].sum(1) * squares[1].sum(1))).all():
        return "ok", "Records are too short for a placebo check.", {}
    worst = max(range(len(products)), key=lambda k: abs(_z(products[k])))
    z, correlation = _z(products[worst]), float(products[worst].sum() / sizes[worst])
    p = min(len(products) * float(chdtrc(1, z**2)), 1.0)
    numbers = {"z": z, "p": p, "correlation": correlation}
    figures = f"(correlation {correlation:.2f}, p = {p:.2g})"
    if p >= SIGNIFICANCE:
        return "ok", f"Treatment does not predict an earlier outcome {figures}.", numbers
    text = (
        f"Treatment predicts an outcome from before the lags that are adjusted for {figures}, "
        "which it cannot have caused. The propensity misses some of the past; try more lags."
    )
    return "serious" if abs(correlation) > 0.1 else "note", text, numbers


def _calibration(found: Measurements) -> Verdict:
    inside = [float((np.abs(found.pit - 0.5) < prob / 2).mean()) for prob in (0.5, 0.9)]
    text = f"Held-out 50% and 90% intervals hold {inside[0]:.0%} and {inside[1]:.0%} of outcomes."
    chance = 3 / math.sqrt(len(found.pit))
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
    z, outcome = _z(found.heterogeneity), encoding.outcome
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
    z = _z(found.drift)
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
