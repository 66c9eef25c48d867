"""Everything that training learns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from cdvae_pyro.guides.amortised import AmortisedGuide
from cdvae_pyro.models.members import member_view
from cdvae_pyro.models.outcome import OutcomeModel
from cdvae_pyro.models.propensity import Propensity

if TYPE_CHECKING:
    from cdvae_pyro.data.panel import Panel

#: A lone member holds out one of this many folds.
LONE_FOLDS = 5


class Ensemble(nn.Module):
    """The members' model, guide and propensity. Member m never trains on the units of fold m."""

    def __init__(self, model: OutcomeModel, guide: AmortisedGuide, propensity: Propensity) -> None:
        super().__init__()
        self.model, self.guide, self.propensity = model, guide, propensity

    def folds(self, panel: Panel) -> np.ndarray:
        """Each unit's fold."""
        return panel.folds(self.model.members if self.model.members > 1 else LONE_FOLDS)

    def views(self) -> list[Ensemble]:
        """Each member by itself, sharing this ensemble's parameters."""
        return [member_view(self, member).eval() for member in range(self.model.members)]
