"""A panel as the standardised columns that the baselines read, in the panel's sorted order."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.calendar import Calendar
from cdvae_pyro.terms.covariates import Covariate, carry_forward
from cdvae_pyro.terms.treatment import Treatment


def lagged(values: np.ndarray, panel: Panel, lag: int = 1) -> np.ndarray:
    """Each row's ``(row, column)`` values from so many rows earlier, or 0 if its unit has none."""
    position = np.arange(len(panel)) - np.repeat(panel.starts[:-1], panel.lengths)
    return np.where(position[:, None] >= lag, np.roll(values, lag, axis=0), 0)


@dataclass(frozen=True)
class Inputs:
    """The scales and levels of a training panel."""

    treatment: Treatment
    covariates: tuple[Covariate, ...]
    calendar: Calendar
    has_exposure: bool
    centre: float
    scale: float

    @classmethod
    def learn(cls, panel: Panel) -> Self:
        """Read them off a panel, which must be able to show an effect."""
        rows = panel.complete
        for name, values in zip(panel.labels, panel.by_column[rows].T, strict=True):
            if len(np.unique(values)) < 2:
                raise PanelError(
                    f"Outcome {panel.columns.outcome!r} is not recorded under both values of "
                    f"{name!r}, or under any two, so no effect can be learned."
                )
        outcome = panel.outcome[rows]
        if outcome.min() == outcome.max():
            raise PanelError(f"Outcome {panel.columns.outcome!r} never varies. Check the column.")
        covariates = tuple(Covariate.learn(panel, name) for name in panel.columns.covariates)
        has_exposure = panel.exposure is not None
        scales = Calendar.learn(panel), has_exposure, outcome.mean(), outcome.std()
        return cls(Treatment.learn(panel), covariates, *scales)

    def outcome(self, panel: Panel) -> np.ndarray:
        """Standardised outcomes, NaN where blank."""
        return ((panel.outcome - self.centre) / self.scale).astype(np.float32)

    def cells(self, treatment: Tensor) -> Tensor:
        """Each combination of arms as its number, and NaN if any treatment is blank."""
        blank = self.treatment.split(treatment).isnan().any(-1)
        return torch.where(blank, torch.nan, self.treatment.cell(treatment.nan_to_num()))

    def known_before(self, panel: Panel) -> np.ndarray:
        """What a row shows before its treatment: covariates, time since the last row, exposure."""
        missing = [c.name for c in self.covariates if c.name not in panel.covariates]
        if missing:
            raise PanelError(f"The fit needs the covariates {missing}. Name them in covariates=.")
        if (
            self.has_exposure != (panel.exposure is not None)
            or panel.time_kind != self.calendar.kind
        ):
            raise PanelError(
                "Build this panel with exposure= and the kind of time used in fitting."
            )
        columns = [covariate.columns(panel) for covariate in self.covariates]
        columns.append(self.calendar.elapsed(panel).log().numpy())
        if panel.exposure is not None:
            columns.append(np.nan_to_num(np.log(carry_forward(panel.exposure, panel))))
        return np.column_stack(columns).astype(np.float32)

    def known_after(self, panel: Panel) -> np.ndarray:
        """What a row adds to later histories.

        Its columns are the treatments' codes (0 if blank), the latest recorded outcome, and whether
        that outcome is this row's own.
        """
        outcome = self.outcome(panel)
        code = self.treatment.code(self.treatment.values(panel)).numpy()
        columns = [code, carry_forward(outcome, panel), ~np.isnan(outcome)]
        return np.nan_to_num(np.column_stack(columns))

    def history(self, panel: Panel, lags: int) -> np.ndarray:
        """`known_before`, and `known_after` of so many earlier rows."""
        after = self.known_after(panel)
        earlier = [lagged(after, panel, lag) for lag in range(1, lags + 1)]
        return np.hstack([self.known_before(panel), *earlier])
