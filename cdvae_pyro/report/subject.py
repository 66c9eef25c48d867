"""What a report is about, and the results that several of its sections share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cdvae_pyro.data.panel import Panel
from cdvae_pyro.results.diagnosis.findings import Diagnosis
from cdvae_pyro.results.fit import Fit

#: Averages, the comparison and the diagnosis use units with this many rows at most.
MOST_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class Subject:
    """A fit and a panel. The fields are described under :class:`Report`."""

    fit: Fit
    panel: Panel
    source: str = ""
    seed: int = 0

    @cached_property
    def sample(self) -> Panel:
        """The panel or, if it is large, some of its units, chosen by the hash of their ids."""
        panel = self.panel
        if len(panel) <= MOST_ROWS:
            return panel
        order = np.argsort(panel.keys)
        return panel.select(panel.units[order[panel.lengths[order].cumsum() <= MOST_ROWS]])

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The checks of the fit on :attr:`sample`."""
        return self.fit.diagnose(self.sample, self.seed)
