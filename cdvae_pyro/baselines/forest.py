"""EconML's causal forest with double machine learning, on a fixed window of the history."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cdvae_pyro.baselines.fit import BaselineFit, by_row
from cdvae_pyro.baselines.inputs import Inputs
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.contrasts import read_contrast
from cdvae_pyro.terms.treatment import Treatment


@dataclass(frozen=True)
class CausalForest:
    """``CausalForestDML`` with boosted nuisance models, cross-fitted by unit.

    Combinations of arms are its categories. With a dose, its treatments are the smoother curves and
    the interactions of the library's own models. It needs the extra ``cdvae_pyro[forest]``.

    Parameters
    ----------
    lags : int
        How many earlier outcomes and treatments stand beside the covariates.
    trees : int
        The size of the forest, a multiple of 4.
    tune : bool
        Whether EconML first chooses the trees' depth and leaves, which takes several times as long.
    bends : int
        How many of a dose's bends it gets, the smoothest first. It shrinks none of them.
    """

    lags: int = 2
    trees: int = 100
    tune: bool = False
    bends: int = 2

    def __post_init__(self) -> None:
        for name in ("lags", "bends"):
            if (value := getattr(self, name)) < 0:
                raise SettingError(f"{name} must not be negative, but is {value}.")
        if self.trees < 4 or self.trees % 4:
            raise SettingError(f"trees must be a positive multiple of 4, not {self.trees}.")

    def fit(self, panel: Panel, seed: int = 0) -> ForestFit:
        """Fit on the rows that have both a treatment and an outcome."""
        try:
            from econml.dml import CausalForestDML
            from sklearn.ensemble import HistGradientBoostingClassifier as Classifier
            from sklearn.ensemble import HistGradientBoostingRegressor as Regressor
            from sklearn.multioutput import MultiOutputRegressor
        except ModuleNotFoundError as error:
            raise ImportError("CausalForest needs: pip install 'cdvae_pyro[forest]'") from error

        inputs, rows = Inputs.learn(panel), panel.complete
        kind, half = inputs.treatment, np.repeat(panel.folds(2), panel.lengths)[rows]
        values = kind.values(panel)[rows]
        counts = pd.crosstab(half, kind.cell(values).numpy()).to_numpy()
        if len(counts) < 2 or counts.min() < 2:
            raise PanelError(
                "Cross-fitting splits the units in two, and each half needs outcomes under all "
                f"values of {panel.columns.title!r}. This panel has too few units for that."
            )
        boosting = {"early_stopping": True, "max_iter": 500, "random_state": seed}
        treatment, regressor = _encoded(kind, values, self.bends), Regressor(**boosting)
        model = CausalForestDML(
            model_y=regressor,
            model_t=MultiOutputRegressor(regressor) if kind.doses else Classifier(**boosting),
            discrete_treatment=not kind.doses,
            n_estimators=self.trees,
            drate=False,
            n_jobs=1,
            random_state=seed,
        )
        outcome, history = inputs.outcome(panel)[rows], inputs.history(panel, self.lags)[rows]
        if self.tune:
            model.tune(outcome, treatment, X=history)
        model.cv = [(np.flatnonzero(half != h), np.flatnonzero(half == h)) for h in (0, 1)]
        model.fit(outcome, treatment, X=history)
        return ForestFit(inputs, self.lags, self.bends, model)


@dataclass(frozen=True, repr=False)
class ForestFit(BaselineFit):
    """A fitted `CausalForest`. `model` is EconML's estimator, of the standardised outcome."""

    lags: int
    bends: int
    model: Any

    def ite(
        self, panel: Panel, prob: float = 0.9, *, treatment: Any = None, versus: Any = None
    ) -> pd.DataFrame:
        """Each row's effect, with EconML's confidence interval as ``lower`` and ``upper``.

        The interval treats rows as independent, and is for the mean effect of rows like this one.
        """
        if not 0 < prob < 1:
            raise SettingError(f"prob must lie between 0 and 1, not {prob}.")
        kind = self.inputs.treatment
        sides, blank = self._set(panel, read_contrast(kind, treatment, versus).sides)
        treated, untreated = (_encoded(kind, side, self.bends) for side in sides)
        history = self.inputs.history(panel, self.lags)
        inference = self.model.effect_inference(history, T0=untreated, T1=treated)
        estimates = np.array([inference.point_estimate, *inference.conf_int(alpha=1 - prob)])
        mean, lower, upper = np.where(blank, np.nan, self.inputs.scale * estimates)
        return by_row(panel, mean=mean, lower=lower, upper=upper)

    def _expected(self, panel: Panel, treatments: list[Tensor]) -> list[np.ndarray]:
        """m(h) + (w − e(h)) τ(h), the partially linear model that the forest fits."""
        history, kind, model = (
            self.inputs.history(panel, self.lags),
            self.inputs.treatment,
            self.model,
        )
        outcome = np.mean([each.predict(history) for each in model.models_y[0]], axis=0)
        assigned = [
            each.predict(history) if kind.doses else each.predict_proba(history)[:, 1:]
            for each in model.models_t[0]
        ]
        slopes = model.const_marginal_effect(history).reshape(len(history), -1)
        terms = (_encoded(kind, values, self.bends) for values in treatments)
        terms = (x if kind.doses else model.transformer.transform(x[:, None]) for x in terms)
        return [outcome + ((x - np.mean(assigned, 0)) * slopes).sum(1) for x in terms]


def _encoded(kind: Treatment, values: Tensor, bends: int) -> np.ndarray:
    if not kind.doses:
        return kind.cell(values).numpy()
    smooth = [all(arm >= -1 - bends for _, arm in term) for term in kind.terms]
    return kind.basis(values).numpy()[..., smooth]
