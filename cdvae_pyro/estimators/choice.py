"""Choosing an outcome family from the data, before anything is fitted."""

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri, stdtrit
from torch.distributions import Distribution, Gamma, Normal, StudentT

from cdvae_pyro.inference.significance import z_score
from cdvae_pyro.likelihoods.links import LINKS
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.outcome import regrowth
from cdvae_pyro.terms.spikes import find_spikes, refuse_spikes

#: Errors are lopsided if one side's 10% quantile reaches this much further than the other's, as a
#: lognormal's does from σ = 0.4.
LOPSIDED = 5 / 3
#: Their tails are heavy if their root mean square is this much above a normal's with the same
#: quartiles, as a Student-t's is below 4.5 degrees of freedom.
HEAVY = 1.25
#: What a log link must gain, in nats a row. Small errors look alike on either scale, and then
#: nothing shows that effects multiply.
MARGIN = 0.1
#: The χ² by which an effect that adds must beat one that multiplies, to rule a log link out.
ADDS = 4.0


def suited_family(panel: Panel) -> str:
    """The name of a likelihood that suits the outcome, and whose location is its mean.

    It goes by the outcome's values, and by the errors of a pooled regression on the row before.
    """
    outcome = panel.outcome[~np.isnan(panel.outcome)]
    possible = {name for name, link in LINKS.items() if link.admits(outcome).all()}
    if panel.exposure is not None:
        return "negative_binomial"
    if "binary" in possible:
        return "bernoulli"
    spikes = panel.outcome[find_spikes(panel)]
    if len(np.unique(spikes)) < len(spikes):  # A wild value that recurs is a code for something.
        refuse_spikes(panel)
    errors, sizes, _ = _errors(panel, panel.outcome)
    plain, zeros = "student_t" if len(spikes) else "normal", panel.outcome == 0
    # Scores and measurements are whole numbers too, but stay clear of 0, vary less than counts,
    # or pile up at a ceiling.
    counted = np.quantile(outcome, 0.05) <= 1 and errors.var() > outcome.mean() / 2
    capped = np.sum(outcome == outcome.max()) > 2 + len(outcome) / 100
    # Zeros are a kind of their own if all arms have many, and no small counts lead up from them.
    more = _treatments(panel, np.flatnonzero(panel.complete)).T > 0
    arms = [arm for arm in (*more, *~more) if arm.any()]
    apart = all(zeros[panel.complete][arm].mean() > 0.02 for arm in arms)
    small = "count" in possible and np.quantile(outcome[outcome > 0], 0.05) <= 2
    if "hurdle" in possible and not small and _grows(panel) and _adding(panel).sum() <= ADDS:
        return "growth"
    if "hurdle" in possible and apart and not small and not capped:
        return "hurdle_" + _best_on_log_scale(panel)[1]
    if "count" in possible and counted and not capped:
        return plain if z_score(_adding(panel)) > 2 else "negative_binomial"  # by Vuong's test

    scaled = errors / sizes - np.median(errors / sizes)
    shorter, longer = np.sort(np.abs(np.quantile(scaled, [0.1, 0.9])))
    lopsided, quartile = longer > LOPSIDED * shorter, np.median(np.abs(scaled))
    if "positive" in possible and quartile > 0:
        laws = Normal(0, scaled.std()), StudentT(3, 0, quartile / stdtrit(3, 0.75))
        additive = max(_density(law, scaled) for law in laws) - np.log(sizes).mean()
        (density, name), adding = _best_on_log_scale(panel), _adding(panel)
        multiplies = z_score(adding) < -3
        if lopsided or density > additive + (-MARGIN if multiplies else MARGIN):
            return plain if adding.sum() > ADDS else name
    # A Student-t would follow the bulk of lopsided errors, or a value that recurs, not the mean.
    recurring = max(np.mean(np.diff(outcome) == 0), np.mean(outcome == outcome.min())) > 0.2
    heavy = np.sqrt(np.mean(scaled**2)) > HEAVY * quartile / ndtri(0.75)
    return "student_t" if heavy and not lopsided and not recurring else plain


def _grows(panel: Panel) -> bool:
    """Whether the outcome changes by shares of itself, and zeros are for good.

    The errors of those shares must be far likelier than errors of the outcome itself, and less
    skewed than errors of its log.
    """
    outcome = np.where(panel.outcome > 0, panel.outcome, np.nan)
    before = np.where(
        np.diff(panel.unit_of_row, prepend=-1) == 0, np.roll(panel.outcome, 1), np.nan
    )
    ratios = outcome / np.where(before > 0, before, np.nan)
    if len(regrowth(panel)) or np.mean(ratios[panel.complete] > 0) < 0.5:
        return False

    (plain, sizes, rows), (logs, *_), (shares, share_sizes, _) = (
        _errors(panel, np.where(ratios > 0, values, np.nan))
        for values in (outcome, np.log(outcome), ratios)
    )
    if not shares.std() > 1e-6:
        return False
    gain = np.log(
        abs(plain / sizes).mean()
        * sizes
        / (abs(shares / share_sizes).mean() * share_sizes * before[rows])
    )
    return gain.mean() > 10 * MARGIN and _skew(shares) < _skew(logs)


def _skew(errors: np.ndarray) -> float:
    return float(abs(np.mean((errors - errors.mean()) ** 3)) / errors.std() ** 3)


def _adding(panel: Panel) -> np.ndarray:
    """Each unit's χ² for an effect that is the same at any level, against one in proportion to it.

    A log link would read the first as spread. A row's level is what its unit's earlier outcomes and
    its covariates predict.
    """
    rows, past = _sample(panel, panel.outcome)
    earlier = pd.Series(panel.outcome).groupby(panel.unit_of_row).shift()
    sums = pd.DataFrame({"total": earlier.fillna(0), "count": earlier.notna()})
    total, count = sums.groupby(panel.unit_of_row).cumsum().to_numpy(float)[rows].T
    y, w, typical = panel.outcome[rows], _treatments(panel, rows), np.median(panel.outcome[rows])
    size = (total + max(typical, y.mean() / 10)) / (count + 1)
    baseline = np.column_stack([past, 1 / size])

    def fitted(effect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        design = np.column_stack([baseline, effect])
        weights = np.linalg.lstsq(design, y / size, rcond=None)[0]
        return baseline @ weights[: -w.shape[1]], (y / size - design @ weights) ** 2

    level, adding = fitted(w / size[:, None])
    gains = (fitted(w * level[:, None])[1] - adding) / max(adding.mean(), 1e-300)
    return np.bincount(panel.clusters[panel.unit_of_row[rows]], gains)


def _best_on_log_scale(panel: Panel) -> tuple[float, str]:
    """The mean log density of a positive outcome under the better family, and its name."""
    logs, _, rows = _errors(panel, np.log(np.where(panel.outcome > 0, panel.outcome, np.nan)))
    logs, jacobian = logs - np.log(np.exp(logs).mean()), np.log(panel.outcome[rows]).mean()
    # Minka's (2002) closed form is within 1.5% of the gamma's most likely shape.
    gap = max(-logs.mean(), 1e-9)
    shape = torch.tensor((3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap))
    lognormal = _density(Normal(-gap, max(logs.std(), 1e-6)), logs)
    gamma = _density(Gamma(shape, shape), np.exp(logs)) - gap
    return max((lognormal - jacobian, "lognormal"), (gamma - jacobian, "gamma"))


def _density(law: Distribution, values: np.ndarray) -> float:
    return float(law.log_prob(torch.from_numpy(values)).mean())


def _treatments(panel: Panel, rows: np.ndarray) -> np.ndarray:
    """For some rows, an indicator of each arm but the references, and each standardised dose."""
    columns = []
    for values, labels in zip(panel.by_column.T, panel.labels.values(), strict=True):
        if labels:
            columns += [values[rows] == arm for arm in range(1, len(labels))]
        else:
            columns.append((values[rows] - np.nanmean(values)) / np.nanstd(values))
    return np.column_stack(columns).astype(float)


def _sample(panel: Panel, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, and their design: 1, the previous outcome and treatment, and the covariates."""
    follows = np.diff(panel.unit_of_row, prepend=-1) == 0
    complete = panel.complete & ~np.isnan(outcome)
    later = complete & follows & np.roll(complete, 1)
    rows = np.flatnonzero(later if later.sum() > complete.sum() / 4 else complete)
    rows = rows[:: len(rows) // 20_000 + 1]
    numbers = [values for values in panel.covariates.values() if isinstance(values, np.ndarray)]
    before = np.column_stack([outcome[rows - 1], _treatments(panel, rows - 1)])
    before = np.where(later[rows, None], before, 0)
    past = np.column_stack([before, *(x[rows] for x in numbers[: min(len(rows) // 20, 30)])])
    past = np.ma.masked_invalid(past).anom(axis=0).filled(0)
    return rows, np.column_stack([np.ones(len(rows)), past / past.std(0).clip(min=1e-300)])


def _errors(panel: Panel, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a sample of rows: the regression's errors, their size at that level and arm, the rows."""
    rows, past = _sample(panel, outcome)
    w, y = _treatments(panel, rows), outcome[rows]
    design = np.hstack([past, w[:, :1] * past, w[:, 1:]])
    sizing, size, y = np.hstack([past[:, :2], w]), np.ones(len(rows)), y - y.mean()
    for _ in range(2):  # The second round keeps the largest outcomes from deciding the first's fit.
        errors = y - design @ np.linalg.lstsq(design / size[:, None], y / size, rcond=None)[0]
        size = sizing @ np.linalg.lstsq(sizing / size[:, None], abs(errors) / size, rcond=None)[0]
        size = size.clip(min=0.2 * np.median(abs(errors)) + 1e-9 * y.std() + 1e-30)
    return errors, size, rows
