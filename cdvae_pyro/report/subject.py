"""What a report is about, and the results that several of its sections share."""

from dataclasses import dataclass
from functools import cached_property

from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.diagnosis.findings import Diagnosis

#: Averages, the comparison and the diagnosis use units with about this many rows at most.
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
        return (
            panel.select(panel.units[panel.sample(MOST_ROWS)]) if len(panel) > MOST_ROWS else panel
        )

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The checks of the fit on :attr:`sample`."""
        return self.fit.diagnose(self.sample, self.seed)
