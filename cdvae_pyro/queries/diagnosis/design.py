"""Checks of how treatment was assigned, on which any effect rests whatever the model."""

import math

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from cdvae_pyro.inference.significance import z_score
from cdvae_pyro.queries.diagnosis.findings import SIGNIFICANCE, Level, Run, Verdict
from cdvae_pyro.queries.diagnosis.measurements import Measurements, balanced_inputs
from cdvae_pyro.queries.dose_scores import DoseScores
from cdvae_pyro.queries.scores import Scores
from cdvae_pyro.terms import Encoding
from cdvae_pyro.terms.contrasts import Contrast


def _effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def overlap(found: Measurements, fixed: bool) -> Verdict:
    """How many rows have a counterpart, and what their weights are worth."""
    rows, kept = int(found.available.sum()), int(found.supported.sum())
    which = "complete" if found.available.all() else "complete and available"
    treated = found.treatment[found.supported] == 1
    e = found.propensity[found.supported].clip(1e-3, 1 - 1e-3)
    sizes = _effective_size(1 / e[treated]), _effective_size(1 / (1 - e[~treated]))
    text = (
        f"{kept:,} of {rows:,} {which} rows ({kept / max(rows, 1):.0%}) are supported. Weighted by "
        f"propensity they are worth {sizes[0]:,.0f} treated and {sizes[1]:,.0f} untreated rows."
    )
    level: Level = "ok"
    if fixed:
        level = "note"
        text += (
            " Treatment is fixed for each unit, so the effect of one period's shows only in first "
            "rows. To compare the arms at every visit, give average_effect a plan= and a versus=."
        )
    elif kept < 0.9 * rows:
        level = "serious" if kept < 0.5 * rows else "note"
        text += " The rest lack a counterpart: averages omit them, and their effects are guesses."
    if min(sizes) < 20:
        level, text = "serious", text + " That is too few to compare the arms with any confidence."
    effective = {"effective_treated": sizes[0], "effective_untreated": sizes[1]}
    return level, text, {"rows": rows, "supported": kept, **effective}


def balance_table(found: Measurements, encoding: Encoding) -> pd.DataFrame:
    """The arms' standardised differences, before and after overlap weights."""
    names = list(balanced_inputs(encoding).values())
    values = found.balanced[found.compared].astype(np.float64)
    w, e = found.treatment[found.compared], found.propensity[found.compared]
    if not 0 < w.sum() < len(w):
        return pd.DataFrame(np.nan, names, ["before", "after"])

    def difference(treated: np.ndarray, untreated: np.ndarray) -> np.ndarray:
        shares = [x / x.sum().clip(min=1e-12) for x in (treated, untreated)]
        return (shares[0] - shares[1]) @ (values - values.mean(0)) / values.std(0).clip(min=1e-6)

    return pd.DataFrame(
        {"before": difference(w, 1 - w), "after": difference(w * (1 - e), (1 - w) * e)}, names
    )


def balance(table: pd.DataFrame, found: Measurements) -> Verdict:
    """Whether those differences are more than chance would leave."""
    if table["after"].isna().all():
        return "note", "There is nothing to balance among the supported rows.", {}
    before, after = (float(table[name].abs().max()) for name in ("before", "after"))
    w, e = found.treatment[found.compared], found.propensity[found.compared]
    chance = math.sqrt(sum(1 / max(_effective_size(x), 1) for x in (w * (1 - e), (1 - w) * e)))
    chance *= math.sqrt(found.sharing[0])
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


def largest_move(
    contrasts: list[Contrast], scores: list[Scores | DoseScores], encoding: Encoding
) -> tuple[str, float, float] | None:
    """The average that lasting confounding has moved most: its name, that move, and its error."""
    moves, scale = [], encoding.outcome.scale
    for contrast, own in zip(contrasts, scores, strict=True):
        if not own.obstacle(contrast.names):
            obvious = isinstance(encoding.columns.treatment, str)
            terms, name = own.terms("all"), f" of {contrast}" * (not obvious)
            moves.append((name, scale * terms.adjustment, scale * terms.average().se))
    return max(moves, key=lambda move: abs(move[1]) / max(move[2], 1e-300), default=None)


def confounding(found: Measurements, run: Run, move: tuple[str, float, float] | None) -> Verdict:
    """What the fit made of lasting traits, and whether treatment still anticipates them."""
    z = [max(map(z_score, scores), key=abs) for scores in found.confounding.T]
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
        if run.inseparable:
            level = "note"
            text = (
                "These data cannot tell lasting confounding from an effect: records are too short "
                "or too few, or end at their event, or treatment hardly ever changes. "
            )
    if move is not None:
        name, moved, se = move
        level = "note" if abs(moved) > se else level
        text += f"Allowing for it moves the average effect{name}, whose se is {se:.2g}, "
        text += f"by {moved:+.3g}. "
    if p < SIGNIFICANCE and not (move and numbers.get("chance", 0) > 0.5):
        trait = "level" if abs(z[0]) > abs(z[1]) else "response to treatment"
        remedy = 'add the covariates that the choice depends on, or try confounding="lasting"'
        text += (
            f"Treatment anticipates what only later rows reveal about a unit's {trait} "
            f"(p = {p:.1g}). Something unmeasured may drive both treatment and outcome: {remedy}."
        )
        return "serious", text, numbers
    return level, text + "Passing shocks can only be bounded, by a sensitivity analysis.", numbers


def randomisation(found: Measurements) -> Verdict:
    """Whether each arm was given as often as its known probabilities say."""
    e = found.propensity.astype(np.float64)
    variance = found.sharing[0] * (e * (1 - e)).sum(0)
    z = max((found.treatment - e).sum(0) / np.sqrt(variance + 1e-6), key=abs)
    numbers = {"z": float(z), "p": (p := min(e.shape[1] * float(chdtrc(1, z**2)), 1.0))}
    if p >= SIGNIFICANCE:
        return "ok", "Treatment has known probabilities, so nothing hidden can drive it.", numbers
    text = (
        f"An arm was given {'more' if z > 0 else 'less'} often than its stated probabilities allow "
        f"(p = {p:.1g}). Check them, and whether some rows were unavailable."
    )
    return "serious", text, numbers


def placebo(found: Measurements) -> Verdict:
    """Whether treatment predicts an earlier outcome that the adjustment left out."""
    products, *squares = found.placebo.astype(np.float64).T
    if not (sizes := np.sqrt(squares[0].sum(1) * squares[1].sum(1))).all():
        return "ok", "Records are too short for a placebo check, or treatment never changes.", {}
    worst = max(range(len(products)), key=lambda k: abs(z_score(products[k])))
    z, correlation = z_score(products[worst]), float(products[worst].sum() / sizes[worst])
    p = min(len(products) * float(chdtrc(1, z**2)), 1.0)
    numbers = {"z": z, "p": p, "correlation": correlation}
    figures = f"(correlation {correlation:.2f}, p = {p:.2g})"
    if p >= SIGNIFICANCE:
        return "ok", f"Treatment does not clearly predict an earlier outcome {figures}.", numbers
    text = (
        f"Treatment predicts an outcome from before the lags that are adjusted for {figures}, "
        "which it cannot have caused. The propensity misses some of the past; try more lags."
    )
    return "serious" if abs(correlation) > 0.1 else "note", text, numbers
