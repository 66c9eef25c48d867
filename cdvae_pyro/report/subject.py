"""What a report is about, and the results that several of its sections share."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.queries.diagnosis.findings import Diagnosis
from cdvae_pyro.queries.strategies.standard import Pair, throughout, usual_horizon
from cdvae_pyro.terms.contrasts import Contrast, read_contrasts

#: Averages, the comparison and the diagnosis use units with about this many rows at most.
MOST_ROWS = 200_000
#: How many contrasts get plots and strategies of their own.
PLOTTED_CONTRASTS = 4


@dataclass(frozen=True, eq=False)
class Subject:
    """A fit and a panel. The fields are described under :class:`Report`."""

    fit: Fit
    panel: Panel
    source: str = ""
    seed: int = 0
    _: KW_ONLY
    treatment: Any = None
    versus: Any = None
    plans: Pair | None = None
    horizon: int | None = None

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """The contrasts that the report is about."""
        return read_contrasts(self.fit.encoding.treatment, self.treatment, self.versus)

    @property
    def obvious(self) -> bool:
        """Whether that is the one effect of a treatment with two arms, which needs no name."""
        unasked = self.treatment is None and self.versus is None
        return unasked and len(self.contrasts) == 1 and not self.fit.encoding.treatment.doses

    @cached_property
    def sample(self) -> Panel:
        """The panel or, if it is large, some of its units, chosen by the hash of their ids."""
        panel = self.panel
        return (
            panel.select(panel.units[panel.sample(MOST_ROWS)]) if len(panel) > MOST_ROWS else panel
        )

    @cached_property
    def strategies(self) -> dict[tuple[str, str], pd.DataFrame]:
        """By their plans' names, the strategies asked for, or else the first few contrasts'."""
        standard, found = list(map(throughout, self.contrasts[:PLOTTED_CONTRASTS])), {}
        usual = usual_horizon(self.fit.encoding, int(self.sample.lengths.max()))
        for pair in [self.plans] if self.plans else standard:
            (one, plan), (other, versus) = pair.items()
            horizon = self.horizon or (None if self.plans else usual)
            asked = {"plan": plan, "versus": versus, "horizon": horizon}
            found[one, other] = self.fit.average_effect(self.sample, **asked)
        return found

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The checks of the fit on :attr:`sample`."""
        return self.fit.diagnose(self.sample, self.seed)
