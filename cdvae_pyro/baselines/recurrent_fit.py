"""A fitted encoder and decoder."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.baselines.fit import BaselineFit
from cdvae_pyro.baselines.sequences import SequenceNetwork, Spans
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.queries.regimen import Plan, read_plans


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

    def plan_effect(self, panel: Panel, plan: Plan, versus: Plan) -> pd.DataFrame:
        """The effect of one plan against another, in the periods after each unit's last row.

        Parameters
        ----------
        plan, versus
            Sequences as :meth:`Fit.plan_effect` takes them, which set every treatment.

        Returns
        -------
        pandas.DataFrame
            ``unit, step, mean``, ordered by unit and then by step, which counts from 1.
        """
        first, second = self._follow(panel, {"plan": plan, "versus": versus})
        return _by_step(panel, self.inputs.scale * (first - second))

    def forecast(self, panel: Panel, plan: Plan) -> pd.DataFrame:
        """The expected outcomes under a plan, as :meth:`plan_effect` gives effects."""
        (outcomes,) = self._follow(panel, {"plan": plan})
        return _by_step(panel, self.inputs.centre + self.inputs.scale * outcomes)

    def _follow(self, panel: Panel, plans: dict[str, Plan]) -> list[np.ndarray]:
        """Standardised outcomes ``(unit, step)``, each standing in for the next one's lag."""
        kind, last, found = self.inputs.treatment, panel.starts[1:] - 1, []
        steps, read = read_plans(kind, panel, plans, {}, None)
        if self.decoder is None or steps > self.horizon:
            raise SettingError(f"This plan needs a fit with horizon={steps}, not {self.horizon}.")
        decoder, after = self.decoder, torch.tensor(self.inputs.known_after(panel)[last])
        start = decoder.start(torch.hstack([self._represent(panel)[last], after]))
        for plan in read:
            if callable(plan) or not plan.fixed:
                raise SettingError("A baseline's plan must set every treatment in every step.")
            state, previous, outcomes = start, after, []
            for treatment in kind.joined(plan.add).unbind(1):
                hidden, state = decoder(previous[:, None, : decoder.lstm.input_size], state)
                outcomes.append(outcome := decoder.outcome(hidden[:, 0], kind.cell(treatment)))
                previous = torch.column_stack([kind.code(treatment), outcome, 0 * outcome + 1])
            found.append(torch.stack(outcomes, -1).double().numpy())
        return found

    def _represent(self, panel: Panel) -> Tensor:
        history = torch.tensor(self.inputs.history(panel, lags=1))
        return self.encoder.read(history, Spans.records(panel))

    def _expected(self, panel: Panel, treatments: list[Tensor]) -> list[np.ndarray]:
        hidden, cell = self._represent(panel), self.inputs.treatment.cell
        return [self.encoder.outcome(hidden, cell(own)).double().numpy() for own in treatments]


def _by_step(panel: Panel, means: np.ndarray) -> pd.DataFrame:
    steps = range(1, means.shape[1] + 1)
    index = pd.MultiIndex.from_product([panel.units, steps], names=["unit", "step"])
    return index.to_frame(index=False).assign(mean=means.ravel())
