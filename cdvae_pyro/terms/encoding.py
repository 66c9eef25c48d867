"""Everything learned from a training panel that is needed to read another one."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cdvae_pyro.panel.columns import Columns
from cdvae_pyro.panel.design import arm_chances
from cdvae_pyro.terms.batch import Batch
from cdvae_pyro.terms.calendar import Calendar
from cdvae_pyro.terms.covariates import Covariate
from cdvae_pyro.terms.history import History
from cdvae_pyro.terms.inputs import Inputs
from cdvae_pyro.terms.outcome import OutcomeScale
from cdvae_pyro.terms.terms import TreatmentLags
from cdvae_pyro.terms.treatment import Treatment


@dataclass(frozen=True)
class Encoding:
    """Column roles, scales, levels, the calendar and the terms. It holds no training rows."""

    columns: Columns
    treatment: Treatment
    covariates: tuple[Covariate, ...]
    calendar: Calendar
    outcome: OutcomeScale
    inputs: Inputs
    #: Whether every training unit kept one treatment throughout.
    fixed: bool

    @property
    def labels(self) -> list[str]:
        """The name of each covariate column, for display."""
        return [label for covariate in self.covariates for label in covariate.labels]

    def spans(self) -> list[tuple[Covariate, slice]]:
        """Each covariate with the positions of its value columns. Any flag comes right after."""
        starts = accumulate((len(covariate.centre) for covariate in self.covariates), initial=0)
        return [
            (c, slice(at, at + c.width)) for c, at in zip(self.covariates, starts, strict=False)
        ]

    def previous_treatment(self) -> list[int]:
        """Where the previous treatment stands among the inputs."""
        codes = range(len(self.treatment.coded))
        return [at for i in codes for at in self.inputs.positions(TreatmentLags, column=i)]

    def available(self, covariates: Tensor) -> Tensor:
        """Whether treatment is possible in rows with these ``(..., column)`` covariates."""
        if self.columns.available is None:
            return covariates.new_ones(covariates.shape[:-1], dtype=torch.bool)
        return self._designed(covariates, self.columns.available) > 0.5

    def permitted(self, treatment: Tensor, covariates: Tensor) -> Tensor:
        """These treatments where they are available, and elsewhere none."""
        if self.columns.available is None:
            return treatment
        kind = self.treatment
        return kind.joined(kind.split(treatment).where(self.available(covariates)[..., None], 0))

    def chances(self, batch: Batch) -> Tensor | None:
        """Each arm's known probability where treatment is available, ``(..., arm)``.

        A treatment that is fixed for each unit was drawn once, and is then certain.
        """
        if self.columns.probability is None:
            return None
        arms, read = self.treatment.columns[0].labels, partial(self._designed, batch.covariates)
        # Rounding undoes the error of standardising, so that a chance of 0 is none again.
        found = torch.stack(arm_chances(self.columns.probability, arms, read), -1)
        found = found.round(decimals=6).clamp(0, 1).float()
        if not self.fixed:
            return found
        kept = one_hot(self.treatment.coded_cell(batch.previous_treatment), len(arms) + 1)
        return kept[..., :-1] + kept[..., -1:] * found

    def _designed(self, covariates: Tensor, source: str | float) -> Tensor:
        """One of the design's columns in its own units, or a number for every row."""
        if not isinstance(source, str):
            return covariates.new_full(covariates.shape[:-1], source)
        covariate, span = self.spans()[self.columns.covariates.index(source)]
        return covariate.scale[0] * covariates[..., span.start] + covariate.centre[0]

    def batch(
        self,
        history: History,
        treatment: Tensor,
        outcome: Tensor,
        extra: Tensor,
        period: Tensor,
        present: Tensor,
    ) -> Batch:
        """Assemble a batch from histories and what then happened; NaN marks a blank."""
        scale, first = self.outcome, history.seen == 0
        guess = scale.level + scale.persistence * history.outcomes[..., 0]
        known, recorded = ~treatment.isnan(), present & ~outcome.isnan()
        assigned = present & self.treatment.split(known).all(-1)
        return Batch(
            inputs=self.inputs(history),
            covariates=history.covariates,
            treatment=treatment.where(known, self.treatment.typical),
            known=known,
            outcome=outcome.nan_to_num(1.0),  # Every link admits 1.
            extra=extra,
            previous=(history.outcomes[..., 0] * scale.link.relative).exp(),
            anchor=torch.where(first, scale.first_level, guess) + scale.link.offset(extra),
            spread=torch.where(first, scale.first_spread, scale.spread),
            period=period,
            trend=history.trend,
            elapsed=history.elapsed,
            previous_treatment=history.treatments[..., 0].contiguous(),
            first=first,
            present=present,
            assigned=assigned,
            recorded=recorded,
            observed=assigned & recorded,
        )

    def with_covariates(self, batch: Batch, covariates: Tensor) -> Batch:
        """Rows with the same past, but these covariates."""
        if covariates is batch.covariates:
            return batch
        inputs = self.inputs.with_covariates(batch.inputs, covariates)
        return replace(batch, inputs=inputs, covariates=covariates)

    def advance(
        self,
        history: History,
        row: Batch,
        elapsed: Tensor,
        trend: Tensor,
        held: tuple[float, float],
    ) -> History:
        """The history once a simulated row has happened. What the row has as blank stays out.

        Its linked outcome goes no further beyond the range ``held`` than the one before did, or a
        path could feed on itself without end.
        """
        code = self.treatment.code(row.treatment_or_blank)
        signal = torch.where(row.recorded, self.outcome.signal(row.outcome, row.extra), torch.nan)
        before = history.outcomes[..., 0]
        bounded = signal.clamp(before.clamp(max=held[0]), before.clamp(min=held[1]))
        signal = signal.where(signal.isneginf(), bounded) if self.outcome.link.hurdle else bounded
        history = replace(history, covariates=row.covariates)
        return history.advance(code, signal, elapsed, trend, self.inputs.memory)
