"""What every fitted baseline answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.baselines.inputs import Inputs
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.draws import in_input_order, row_labels
from cdvae_pyro.terms.contrasts import OBSERVED, Setting, read_contrast, read_setting


@dataclass(frozen=True, repr=False)
class BaselineFit(ABC):
    """Answers for any panel, new units included, given each row's past alone.

    Each is a data frame with the input's index and row order, and the columns ``unit``, ``time``
    and ``mean``, in the outcome's own units.
    """

    inputs: Inputs

    @abstractmethod
    def _expected(self, panel: Panel, treatments: list[Tensor]) -> list[np.ndarray]:
        """Standardised expected outcomes, under each of some treatments of the sorted rows."""

    def ite(self, panel: Panel, *, treatment: Any = None, versus: Any = None) -> pd.DataFrame:
        """Each row's effect in that period, of a contrast as :meth:`Fit.ite` takes it."""
        sides = read_contrast(self.inputs.treatment, treatment, versus).sides
        treated, untreated = self._outcomes(panel, sides)
        return by_row(panel, mean=self.inputs.scale * (treated - untreated))

    def predict(self, panel: Panel, treatment: Any = None) -> pd.DataFrame:
        """Each row's expected outcome under a treatment, as :meth:`Fit.predict` takes it.

        By default the row's own treatment is used, and a row without one gets a blank.
        """
        value = OBSERVED if treatment is None else treatment
        (outcome,) = self._outcomes(
            panel, [read_setting(self.inputs.treatment, "treatment", value)]
        )
        return by_row(panel, mean=self.inputs.centre + self.inputs.scale * outcome)

    def _set(self, panel: Panel, sides: Sequence[Setting]) -> tuple[list[Tensor], np.ndarray]:
        """Each side's treatments with any blank filled, and which rows have such a blank."""
        kind = self.inputs.treatment
        natural = kind.values(panel)
        values = torch.stack([side.of(kind, natural).expand_as(natural) for side in sides])
        blank = kind.split(values).isnan().any(-1).any(0).numpy()
        return list(values.where(~values.isnan(), kind.typical)), blank

    def _outcomes(self, panel: Panel, sides: Sequence[Setting]) -> np.ndarray:
        treatments, blank = self._set(panel, sides)
        return np.where(blank, np.nan, self._expected(panel, treatments))


def by_row(panel: Panel, **columns: np.ndarray) -> pd.DataFrame:
    """Columns that follow the panel's sorted order, put back in the order of its input."""
    return row_labels(panel).assign(**{k: in_input_order(panel, v) for k, v in columns.items()})
