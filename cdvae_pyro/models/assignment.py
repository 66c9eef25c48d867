"""How a treatment follows from the history: by a learned propensity, or as it was recorded."""

from collections.abc import Callable

import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn
from torch.nn.functional import pad

from cdvae_pyro.models.architecture import Logistic
from cdvae_pyro.models.layers import CalendarTerm, Curves, Dense, bounded
from cdvae_pyro.models.representations import representation
from cdvae_pyro.models.treatment_law import TreatmentLaw, dose_outputs
from cdvae_pyro.terms import Batch, Encoding

#: From rows to the distribution of their treatments.
Assignment = Callable[[Batch], TorchDistribution]
#: The log probability of what cannot happen, which must be finite for gradients' sake.
NEVER = -30.0


def as_recorded(batch: Batch) -> TorchDistribution:
    """Treatments that are taken as given: they have no density, and are never drawn afresh."""
    several = batch.treatment.dim() - batch.present.dim()
    return Delta(batch.treatment, event_dim=several, validate_args=False).mask(False)


class Propensity(nn.Module):
    """p(w_t | h_t): a regression with curves and period effects, plus one small hidden layer.

    It shares nothing with the outcome model, so that a doubly robust average has two chances.
    Each previous treatment has its own intercept and period effects: starting and stopping are
    different decisions, and either may be rare. A dose is a correction to its first guess, from
    the dose before, in units of that guess's error.

    Known probabilities replace all of that, and nothing is given where it is not available.
    """

    start: Tensor

    def __init__(self, plan: Logistic, encoding: Encoding, members: int) -> None:
        super().__init__()
        self.plan, self.encoding, self.treatment = plan, encoding, (kind := encoding.treatment)
        self.arms, self.doses = kind.arms, dose_outputs(kind)
        size = max([len(kind.discrete), *(own.stop for own in self.doses.values())])
        odds = torch.tensor(kind.shares, dtype=torch.float64).log()
        start = torch.linalg.solve(kind.cell_basis[1:].double(), odds[1:] - odds[0]).float()
        self.register_buffer("start", pad(start, (0, size - len(start))), persistent=False)
        self.representation = hidden = representation(plan.hidden, encoding.inputs, members)
        self.skip = Dense(members, hidden.families, size)
        self.readout = Dense(members, ["hidden"] * hidden.width, size, gain=0.1)
        self.curves = Curves(members, plan.bumps, size)
        self.staying = nn.Parameter(torch.zeros(members, 1, 1, self.arms))
        self.calendar = CalendarTerm(members, encoding.calendar.periods, size)
        self.staying_calendar = CalendarTerm(members, encoding.calendar.periods, self.arms)
        self.skip.fix(0, slice(None))
        if self.doses:  # With no dose to go by, the history counts otherwise.
            self.afresh = Dense(members, hidden.families, 2 * len(self.doses))

    def forward(self, batch: Batch) -> TreatmentLaw:
        """The distribution of each row's treatment, ``(member, unit, time)``."""
        return TreatmentLaw(self.treatment, self.predictor(batch))

    def predictor(self, batch: Batch) -> Tensor:
        """Its parameters, such as log odds, ``(member, unit, time, output)``."""
        if (chances := self.encoding.chances(batch)) is None:
            found = self._learned(batch)
        else:
            logs = chances.log().clamp(min=NEVER)
            found = torch.broadcast_tensors(logs[..., 1:] - logs[..., :1], self.staying)[0]
        if self.encoding.columns.available is None:
            return found
        arms = torch.arange(found.shape[-1], device=found.device) < self.arms
        return found.masked_fill(
            arms & ~self.encoding.available(batch.covariates)[..., None], NEVER
        )

    def _learned(self, batch: Batch) -> Tensor:
        inputs, plan = batch.read(self.representation.reads), self.plan
        found = self.start + self.skip(inputs) + self.readout(self.representation(inputs)[0])
        found = found + self.curves(self.curves.basis(batch.inputs))
        found = found + plan.calendar_gain * self.calendar.at(batch.period, batch.trend)
        if self.arms:
            staying = plan.calendar_gain * self.staying_calendar.at(batch.period, batch.trend)
            staying = staying + plan.staying_gain * self.staying
            staying = staying * batch.previous_treatment[..., : self.arms]
            found = found + pad(staying, (0, len(self.start) - self.arms))
        if not self.doses:
            return found
        columns = list(found.unbind(-1))
        for (i, own), afresh in zip(
            self.doses.items(), self.afresh(inputs).split(2, -1), strict=True
        ):
            anchor, spread, given = self.first_guess(batch, i)
            location, noise, *slopes = columns[own]
            location, noise = location + afresh[..., 0] * ~given, noise + afresh[..., 1] * ~given
            intercept = self.skip.weight[:, :1, own.start + 1, None]
            noise = bounded(noise - intercept, plan.noise_range) + intercept + spread.log()
            columns[own] = [anchor + spread * location, noise, *(spread * x for x in slopes)]
        return torch.stack(columns).movedim(0, -1)

    def first_guess(self, batch: Batch, i: int) -> tuple[Tensor, Tensor, Tensor]:
        """The score that the previous dose suggests, its typical error, and if there was one."""
        dose = self.treatment.doses[i]
        previous, given = self.treatment.coded_dose(batch.previous_treatment, i)
        anchor = dose.persistence * dose.score(previous).clamp(-5, 5) * given
        return anchor, torch.where(given, dose.spread, 1.0), given
