"""A fitted encoder and decoder."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cdvae_pyro.baselines.fit import BaselineFit
from cdvae_pyro.baselines.sequences import SequenceNetwork, Spans
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.simulate.plan_pairs import paired_plans


@methods_in_float32
@dataclass(frozen=True, repr=False)
class RecurrentFit(BaselineFit):
    """A fitted `RMSM` or `CRN`.

    Attributes
    ----------
    trials : pandas.DataFrame
        One row per candidate tried: ``stage, setting, loss, epochs, seconds, chosen``.
    """

    encoder: SequenceNetwork
    decoder: SequenceNetwork | None
    horizon: int
    trials: pd.DataFrame

    def plan_effect(self, panel: Panel, plan: ArrayLike, versus: ArrayLike) -> pd.DataFrame:
        """The effect of one plan against another, in the periods after each unit's last row.

        Parameters
        ----------
        plan, versus : array_like
            Treatments, 0 or 1, as ``(step,)`` or as ``(unit, step)`` in the order of `panel.units`.

        Returns
        -------
        pandas.DataFrame
            ``unit, step, mean``, ordered by unit and then by step, which counts from 1.
        """
        plans = torch.tensor(paired_plans(plan, versus, panel.n_units)).float()
        steps = plans.shape[-1]
        if self.decoder is None or steps > self.horizon:
            raise SettingError(f"This plan needs a fit with horizon={steps}, not {self.horizon}.")
        last = panel.starts[1:] - 1
        representation = self._represent(panel)[last]
        previous = torch.tensor(self.inputs.known_after(panel)[last])
        first, second = (
            _decode(self.decoder, representation, previous, treatments) for treatments in plans
        )
        index = pd.MultiIndex.from_product(
            [panel.units, range(1, steps + 1)], names=["unit", "step"]
        )
        effect = self.inputs.scale * (first - second).double().numpy().ravel()
        return index.to_frame(index=False).assign(mean=effect)

    def _represent(self, panel: Panel) -> Tensor:
        history = torch.tensor(self.inputs.history(panel, lags=1))
        return self.encoder.read(history, Spans.records(panel))

    def _potential_outcomes(self, panel: Panel) -> np.ndarray:
        return self.encoder.outcomes(self._represent(panel)).double().numpy()


def _decode(
    decoder: SequenceNetwork, representation: Tensor, previous: Tensor, plan: Tensor
) -> Tensor:
    """Standardised outcomes ``(unit, step)``, each step's standing in for the next one's lag."""
    state, outcomes = decoder.start(torch.hstack([representation, previous])), []
    for treatment in plan.T:
        representation, state = decoder(previous[:, None, : decoder.lstm.input_size], state)
        untreated, treated = decoder.outcomes(representation[:, 0]).T
        outcomes.append(untreated.lerp(treated, treatment))
        previous = torch.stack([2 * treatment - 1, outcomes[-1], torch.ones_like(treatment)], -1)
    return torch.stack(outcomes, -1)
