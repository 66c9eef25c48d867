"""What every fitted baseline answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cdvae_pyro.baselines.inputs import Inputs
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.draws import in_input_order, row_labels


@dataclass(frozen=True, repr=False)
class BaselineFit(ABC):
    """Answers for any panel, new units included, given each row's past alone.

    Each is a data frame with the input's index and row order, and the columns ``unit``, ``time``
    and ``mean``, in the outcome's own units.
    """

    inputs: Inputs

    @abstractmethod
    def _potential_outcomes(self, panel: Panel) -> np.ndarray:
        """Standardised expected outcomes, ``(sorted row, arm)``."""

    def ite(self, panel: Panel) -> pd.DataFrame:
        """Each row's effect of being treated in that period."""
        untreated, treated = self._potential_outcomes(panel).T
        return by_row(panel, mean=self.inputs.scale * (treated - untreated))

    def predict(self, panel: Panel, treatment: int | None = None) -> pd.DataFrame:
        """Each row's expected outcome under treatment 0 or 1.

        By default the row's own treatment is used, and a row without one gets a blank.
        """
        if treatment not in (None, 0, 1):
            raise SettingError(f"treatment must be 0, 1 or None, not {treatment!r}.")
        w = panel.treatment if treatment is None else treatment
        untreated, treated = self._potential_outcomes(panel).T
        outcome = (1 - w) * untreated + w * treated
        return by_row(panel, mean=self.inputs.centre + self.inputs.scale * outcome)


def by_row(panel: Panel, **columns: np.ndarray) -> pd.DataFrame:
    """Columns that follow the panel's sorted order, put back in the order of its input."""
    return row_labels(panel).assign(**{k: in_input_order(panel, v) for k, v in columns.items()})
