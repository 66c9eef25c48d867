"""Doubly robust average effects, with standard errors clustered by unit."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit

from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.columns import unknown_column
from cdvae_pyro.queries.posterior import Posterior
from cdvae_pyro.terms import Records

Target = Literal["all", "treated", "overlap"]


class Scores(NamedTuple):
    """What an average is made from, for each row. Outcomes are in one unit of measurement."""

    unit: np.ndarray
    treatment: np.ndarray
    outcome: np.ndarray
    untreated: np.ndarray
    treated: np.ndarray
    propensity: np.ndarray

    @classmethod
    @torch.no_grad()
    def gather(
        cls, posterior: Posterior, records: Records, units: np.ndarray | None = None
    ) -> Scores:
        """Collect out-of-fold predictions given the past, in the panel's sorted order."""
        panel = records.panel
        columns = np.empty((4, len(panel)), np.float32)
        for part in posterior.held_out(records, units):
            found = part.treated[None], *map(part.expected, part.contrast), part.propensity
            for column, values in zip(columns, found, strict=True):
                part.store(column, values)
        side, treated, untreated, propensity = columns
        return cls(panel.unit_of_row, side, records.outcome.numpy(), untreated, treated, propensity)

    def take(self, rows: np.ndarray) -> Scores:
        """Some of the rows."""
        return Scores(*(column[rows] for column in self))


def doubly_robust(scores: Scores, target: Target) -> tuple[float, float, int]:
    """The estimate, its standard error and the number of units; NaN unless both arms occur.

    For ``"all"`` and ``"treated"`` this is the outcome model's mean effect plus each arm's
    inverse-propensity mean residual, and is right if either model is. For ``"overlap"`` it
    regresses the outcome's residual on the treatment's, and the propensity defines the target.
    """
    w, y, m0, m1, e = (column.astype(np.float64) for column in scores[1:])
    units, cluster = np.unique(scores.unit, return_inverse=True)
    if len(units) < 2 or w.min() == w.max():
        return math.nan, math.nan, len(units)

    def ratio(top: np.ndarray, bottom: np.ndarray) -> tuple[float, np.ndarray]:
        """Σ top / Σ bottom, and each row's influence on it."""
        value = top.sum() / bottom.sum()
        return value, (top - value * bottom) / bottom.sum()

    if target == "overlap":
        terms = [ratio((w - e) * (y - m0 - e * (m1 - m0)), (w - e) ** 2)]
    else:
        e = e.clip(*_propensity_bounds(w))
        population = np.ones_like(w) if target == "all" else w
        to_treated, to_untreated = w / e, (1 - w) / (1 - e)
        if target == "treated":
            to_treated, to_untreated = w, e * to_untreated
        terms = [
            ratio(population * (m1 - m0), population),
            ratio(to_treated * (y - m1), to_treated),
            ratio(to_untreated * (m0 - y), to_untreated),
        ]
    influence = np.bincount(cluster, sum(term[1] for term in terms))
    variance = (influence**2).sum() * len(units) / (len(units) - 1)
    return float(sum(term[0] for term in terms)), math.sqrt(variance), len(units)


def _propensity_bounds(treatment: np.ndarray) -> tuple[float, float]:
    """Bounds that keep one row from carrying an arm, and that vanish as the rows grow."""
    rows, share = len(treatment), treatment.mean()
    margin = 5 / (math.sqrt(rows) * math.log(rows + 1))
    return min(margin, share / 2), 1 - min(margin, (1 - share) / 2)


def average_table(
    posterior: Posterior, records: Records, target: Target, by: str | None, prob: float
) -> pd.DataFrame:
    """One row for the whole panel, or for each group, over its supported complete rows."""
    panel, scale, complete = records.panel, records.encoding.outcome.scale, records.panel.complete
    if not isinstance(by, str | None):
        raise SettingError(f"by must be the name of one column, not {by!r}.")
    if by is not None and by not in panel.frame.columns:
        raise unknown_column(by, list(panel.frame.columns))
    scores, supported = Scores.gather(posterior, records), posterior.supported(records).all(1)
    used = np.flatnonzero(complete & supported)
    if by is None:
        index, members = pd.Index([target], name="target"), [used]
        if not len(used) or np.ptp(scores.treatment[used]) == 0:
            raise PanelError(
                f"No average effect: the {len(used):,} supported rows with a treatment and an "
                f"outcome do not include both values of {panel.columns.treatment!r}. "
                "fit.diagnose(panel) shows where overlap is lacking."
            )
    else:
        codes, labels = pd.factorize(panel.frame[by], sort=True, use_na_sentinel=False)
        index, codes = pd.Index(labels, name=by), codes[panel.order][used]
        bounds = np.cumsum(np.bincount(codes, minlength=len(index)))[:-1]
        members = np.split(used[np.argsort(codes, kind="stable")], bounds)

    lines = []
    for rows in members:
        estimate, se, units = doubly_robust(scores.take(rows), target)
        half = se * stdtrit(max(units - 1, 1), (1 + prob) / 2)
        count = int(scores.treatment[rows].sum()) if target == "treated" else len(rows)
        lines.append(
            (*(scale * x for x in (estimate, se, estimate - half, estimate + half)), count)
        )
    table = pd.DataFrame(lines, index, ["estimate", "se", "lower", "upper", "rows"])
    table.attrs["unsupported"] = int((complete & ~supported).sum())
    return table
