"""Ranking fits by how well they predict units they never trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.estimators.fit import Fit


def compare(fits: Mapping[str, Fit], panel: Any) -> pd.DataFrame:
    """Rank fits by expected log predictive density, one step ahead, on held-out units.

    Each unit is scored by the member whose fold it is in, each outcome given only the unit's past
    and its treatment, in the outcome's own units.

    Parameters
    ----------
    fits : mapping of str to Fit
        Fits of one outcome, with the same number of members so that they share their folds.
    panel : Panel or table
        The training panel, new units, or both.

    Returns
    -------
    pandas.DataFrame
        Best first: ``elpd`` and its ``se``; ``difference`` from the best (0 or less) and
        ``difference_se``; and the ``rows`` scored. Standard errors are by unit or cluster.
    """
    _check_comparable(fits)
    totals, rows = {}, 0
    for name, fit in fits.items():
        read = fit.panel(panel)
        densities = fit.log_density(read).to_numpy()[read.order]
        totals[name] = np.bincount(read.clusters[read.unit_of_row], np.nan_to_num(densities))
        rows = int(np.count_nonzero(~np.isnan(densities)))
    if rows == 0:
        raise PanelError(
            "No row has both a treatment and an outcome, so there is nothing to score."
        )

    by_unit = pd.DataFrame(totals)
    behind = by_unit.sub(by_unit[by_unit.sum().idxmax()], axis=0)
    root = np.sqrt(len(by_unit))
    columns = {
        "elpd": by_unit.sum(),
        "se": root * by_unit.std(),
        "difference": behind.sum(),
        "difference_se": root * behind.std(),
        "rows": rows,
    }
    return pd.DataFrame(columns).rename_axis("model").sort_values("elpd", ascending=False)


def _check_comparable(fits: Mapping[str, Fit]) -> None:
    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(f, Fit) for f in fits.values())
    ):
        raise SettingError("Pass the fits by name, as in compare({'a': fit_a, 'b': fit_b}, panel).")
    links = {name: fit.encoding.outcome.link for name, fit in fits.items()}
    kinds = {
        name: "mass" if link.discrete else "mass at 0" if link.hurdle else "density"
        for name, link in links.items()
    }
    if len(set(kinds.values())) > 1:
        raise SettingError(
            f"A density cannot be ranked against a probability mass, as its size depends on the "
            f"outcome's units: {kinds}. Compare discrete families with each other only, and "
            "hurdles likewise."
        )
    outcomes = {name: fit.encoding.columns.outcome for name, fit in fits.items()}
    if len(set(outcomes.values())) > 1:
        raise SettingError(f"The fits model different outcomes: {outcomes}.")
    clusters = {name: fit.encoding.columns.cluster for name, fit in fits.items()}
    if len(set(clusters.values())) > 1:
        raise SettingError(f"Fits share held-out folds only with the same clusters: {clusters}.")
    members = {name: fit.model.members for name, fit in fits.items()}
    if len(set(members.values())) > 1 or 1 in members.values():
        raise SettingError(
            f"Fits share held-out folds only with one number of members, at least 2: {members}."
        )
