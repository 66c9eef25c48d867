"""A panel as flat tensors, from which padded batches are cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.errors import PanelError
from cdvae_pyro.likelihoods.links import Link
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.terms.batch import Batch
from cdvae_pyro.terms.calendar import Calendar
from cdvae_pyro.terms.covariates import Covariate
from cdvae_pyro.terms.encoding import Encoding
from cdvae_pyro.terms.history import History
from cdvae_pyro.terms.inputs import Inputs
from cdvae_pyro.terms.outcome import OutcomeScale, extra_columns, step_sizes
from cdvae_pyro.terms.terms import Zeros
from cdvae_pyro.terms.treatment import Treatment

#: About how many rows are worked on at once, and how many are enough to learn about rare events.
CHUNK_ROWS, SAMPLE_ROWS = 20_000, 100_000


@dataclass(frozen=True)
class Records:
    """An encoded panel: one entry per row, sorted by unit and time, with NaN for a blank."""

    panel: Panel
    encoding: Encoding
    covariates: Tensor
    treatment: Tensor
    outcome: Tensor
    extra: Tensor
    elapsed: Tensor
    period: Tensor
    trend: Tensor

    @classmethod
    def learn(cls, panel: Panel, link: Link, outcome_lags: int) -> Self:
        """Learn an encoding from a training panel and apply it."""
        treatment = Treatment.learn(panel)
        extra, some = extra_columns(panel, link), slice(None, None, len(panel) // SAMPLE_ROWS + 1)
        covariates = tuple(Covariate.learn(panel, name) for name in panel.columns.covariates)
        columns = _covariate_columns(panel, covariates)
        scale = OutcomeScale.learn(panel, link, extra, lagged=outcome_lags > 0)
        further = [Zeros()] * link.hurdle + step_sizes(panel, scale, extra) if outcome_lags else []
        encoding = Encoding(
            panel.columns.for_new_units(panel.labels),
            treatment,
            covariates,
            Calendar.learn(panel),
            scale,
            Inputs.draft(
                covariates,
                columns[some],
                panel.unit_of_row[some],
                int(panel.lengths.max()),
                len(treatment.coded),
                outcome_lags,
                further,
            ),
            panel.fixed,
        )
        draft = cls._encode(panel, encoding, extra, columns)
        history = draft.flat_history(draft.sample(2 * CHUNK_ROWS))
        inputs = encoding.inputs.standardised_on(history)
        return replace(draft, encoding=replace(encoding, inputs=inputs))

    @classmethod
    def encode(cls, panel: Panel, encoding: Encoding) -> Self:
        """Apply a fit's encoding to any panel."""
        _check_matches(panel, encoding)
        if panel.columns.event != encoding.columns.event:  # A few units may not show which it is.
            panel = panel.with_event(bool(encoding.columns.event))
        extra = extra_columns(panel, encoding.outcome.link)
        return cls._encode(panel, encoding, extra, _covariate_columns(panel, encoding.covariates))

    @classmethod
    def _encode(cls, panel: Panel, encoding: Encoding, extra: Tensor, columns: Tensor) -> Self:
        calendar, scale = encoding.calendar, encoding.outcome
        return cls(
            panel,
            encoding,
            columns,
            treatment=encoding.treatment.values(panel),
            outcome=torch.from_numpy((panel.outcome - scale.shift) / scale.scale).float(),
            extra=extra,
            elapsed=calendar.elapsed(panel),
            period=calendar.period(panel.clock),
            trend=calendar.trend(panel.clock),
        )

    def rows(self, units: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each ``(unit, time)`` cell's row and whether it exists. Padding repeats the last row."""
        starts = torch.from_numpy(self.panel.starts[units])[:, None]
        lengths = torch.from_numpy(self.panel.starts[units + 1])[:, None] - starts
        time = torch.arange(int(lengths.max()))
        return starts + time.minimum(lengths - 1), time < lengths

    def history(self, rows: Tensor) -> History:
        """The history of each cell of :meth:`rows`."""
        return History.of(
            self.covariates.index_select(0, rows.flatten()).unflatten(0, rows.shape),
            self.encoding.treatment.code(self.treatment[rows]),
            self.encoding.outcome.signal(self.outcome[rows], self.extra[rows]),
            self.elapsed[rows],
            self.trend[rows],
            self.encoding.inputs.memory,
        )

    def flat_history(self, units: np.ndarray) -> History:
        """The histories of these units' rows, without padding, along one dimension."""
        parts = []
        for chunk in self.chunks(SAMPLE_ROWS, units):
            rows, present = self.rows(chunk)
            parts.append([field[present] for field in vars(self.history(rows)).values()])
        return History(*map(torch.cat, zip(*parts, strict=True)))

    def batch(self, units: np.ndarray) -> Batch:
        """The padded batch of these units."""
        rows, present = self.rows(units)
        happened = self.treatment[rows], self.outcome[rows], self.extra[rows], self.period[rows]
        return self.encoding.batch(self.history(rows), *happened, present)

    def sample(self, rows: int = SAMPLE_ROWS) -> np.ndarray:
        """Units with about this many rows in all, chosen by their hash."""
        return np.sort(self.panel.sample(rows))

    @cached_property
    def cells(self) -> Tensor:
        """For each row a number from 0 up, which a cluster's rows in one period share."""
        if self.panel.columns.cluster is None:
            return torch.arange(len(self.panel))
        cluster = torch.from_numpy(self.panel.clusters[self.panel.unit_of_row])
        cell = cluster * (self.encoding.calendar.periods + 1) + self.period
        return cell.unique(return_inverse=True)[1]

    def sharing(self, rows: np.ndarray, scores: np.ndarray) -> float:
        """How many of these sorted rows count as one, since a cluster's scores in one period agree.

        It is the design effect of their sum (Moulton 1986), and 1 without clusters.
        """
        if self.panel.columns.cluster is None:
            return 1.0
        cell = self.cells.numpy()[rows]
        sums = pd.DataFrame(scores.astype(np.float64)).groupby(cell).sum().to_numpy()
        return max(float(np.square(sums).sum() / (np.square(scores).sum() + 1e-30)), 1.0)

    @cached_property
    def shared_treatment(self) -> float:
        """The :meth:`sharing` of the treatments, less their period's mean."""
        if self.panel.columns.cluster is None:
            return 1.0
        rows = np.flatnonzero(self.panel.assigned & self.panel.available)
        code = pd.DataFrame(self.encoding.treatment.code(self.treatment[rows]).numpy())
        usual = code.groupby(self.period.numpy()[rows]).transform("mean")
        return self.sharing(rows, (code - usual).to_numpy())

    def buckets(self, units: np.ndarray | None = None) -> list[np.ndarray]:
        """Units grouped so that padding at most doubles a record, or brings it to 16 rows."""
        units = np.arange(self.panel.n_units) if units is None else units
        lengths = self.panel.lengths[units].clip(min=9)
        size = np.floor(np.log2(lengths.max(initial=9) / lengths))
        return [units[size == value] for value in np.unique(size)]

    def chunks(self, cells: int, units: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Every unit once, in groups of similar length with about ``cells`` padded cells."""
        for bucket in self.buckets(units):
            size = max(cells // int(self.panel.lengths[bucket].max()), 1)
            yield from np.array_split(bucket, -(-len(bucket) // size))


def _check_matches(panel: Panel, encoding: Encoding) -> None:
    """Refuse a panel whose columns are not those that the fit learned about."""
    if (given := panel.columns.outcome) != (fitted := encoding.columns.outcome):
        raise PanelError(f"The fit's outcome is {fitted!r}, but this panel's is {given!r}.")
    for role in ("probability", "available", "cluster", "ends"):
        if (given := getattr(panel.columns, role)) != (fitted := getattr(encoding.columns, role)):
            raise PanelError(
                f"The fit has {role}={fitted!r} but this panel has {role}={given!r}. Build the "
                "panel as for fitting."
            )
    missing = [c.name for c in encoding.covariates if c.name not in panel.covariates]
    if missing:
        raise PanelError(f"The fit needs the covariates {missing}. Name them in covariates=.")
    if (panel.exposure is None) != (encoding.columns.exposure is None):
        raise PanelError(
            f"The fit has exposure={encoding.columns.exposure!r} but this panel has "
            f"exposure={panel.columns.exposure!r}. Build the panel as for fitting."
        )
    if panel.time_kind != encoding.calendar.kind:
        raise PanelError(
            f"Time {panel.columns.time!r} is of the kind {panel.time_kind!r}, but the fit's "
            f"was {encoding.calendar.kind!r}. Write times as they were for fitting."
        )


def _covariate_columns(panel: Panel, covariates: tuple[Covariate, ...]) -> Tensor:
    columns = np.empty((len(panel), sum(len(c.labels) for c in covariates)), dtype=np.float32)
    start = 0
    for covariate in covariates:
        stop = start + len(covariate.labels)
        columns[:, start:stop] = covariate.columns(panel)
        start = stop
    return torch.from_numpy(columns)
