"""A long table of units over time, checked and sorted."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from cdvae_pyro.arguments import check_whole
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.cells import spell
from cdvae_pyro.panel.clock import Clock, read_clock
from cdvae_pyro.panel.columns import Columns, check_covariate_width, listed, quoted
from cdvae_pyro.panel.covariates import read_covariate
from cdvae_pyro.panel.design import read_design
from cdvae_pyro.panel.events import looks_like_event, read_ended
from cdvae_pyro.panel.future import periods_after
from cdvae_pyro.panel.kinds import Event, Kind, Label, column_of
from cdvae_pyro.panel.limits import MAX_PERIODS
from cdvae_pyro.panel.tables import Table
from cdvae_pyro.panel.treatment import check_combinations, read_treatment
from cdvae_pyro.panel.units import hash_ids, read_clusters, read_units


class Panel:
    """Units followed over time, with treatments and an outcome in each period.

    Rows may come in any order, and units may enter late, leave early and skip periods.
    Treatments, outcomes and covariates may be blank. The table is never changed, and later
    changes to it do not reach the panel.

    Parameters
    ----------
    data : pandas.DataFrame, polars.DataFrame or pyarrow.Table
        One row per unit and period.
    unit, time : str
        Names of columns, or of levels of a pandas index.
    outcome : str or Event
    treatment : str, Arms, Dose, or a list of them
        A bare name is a column with two values.
    covariates : sequence of str
        Columns measured before the same row's treatment. Text columns are categories.
    exposure : str, optional
        A column of positive sizes, such as weeks at risk, for a count outcome.
    treated : str, number or bool, optional
        In a bare column, the label that means treated. Not needed for 0/1, yes/no or true/false.
    probability : str, float or mapping, optional
        The known chance of treatment where it was available, as a column or a number. For
        :class:`Arms`, a mapping from labels to those, which may leave one arm out.
    available : str, optional
        A column that is 1 where treatment was possible, and 0 where it was not.
    cluster : str, optional
        A column that groups units which share their assignment, or shocks. A unit has one cluster.
    ends : str, optional
        A column that is 1 where an event such as death ends the record, beside a measured outcome.
    event : bool, optional
        Whether the outcome is an :class:`Event`. By default it is if it is 0 or 1, and every 1
        ends its record.

    Attributes
    ----------
    columns : Columns
        The arguments above, with ``treated`` and ``event`` filled in and the design's columns as
        covariates.
    order : int64 array (rows,)
        Positions in ``frame``, sorted by unit and time. The arrays below follow this order.
    units : pandas.Index (n_units,)
        The ids, sorted.
    starts : int64 array (n_units + 1,)
        Unit i has the rows ``starts[i]:starts[i + 1]``.
    clock : float64 array (rows,)
        Time as a number; dates and durations are in days.
    time_kind : str
        "number", "date", "duration", "label" or "category". Clocks of one kind are comparable.
    treatment : float32 array (rows,), or (rows, treatments) if there are several
        An arm's place among its labels, a dose, or NaN.
    labels : dict
        For each treatment the names of its arms, the reference first. A dose has none.
    outcome : float64 array (rows,)
        NaN where blank.
    ended : bool array (n_units,)
        Whether an event, the outcome's or that of ``ends``, ended each record.
    exposure : float64 array (rows,) or None
        NaN only where the outcome is blank.
    covariates : dict
        For each name a read-only float array with NaN for blanks, or a ``pandas.Categorical``.

    Raises
    ------
    PanelError
        If the table cannot be used. The message names the column, the row and the mend.
    """

    def __init__(
        self,
        data: Any,
        *,
        unit: str,
        time: str,
        treatment: Kind | Sequence[Kind],
        outcome: str | Event,
        covariates: Iterable[str] = (),
        exposure: str | None = None,
        treated: Label | None = None,
        probability: str | float | Mapping[Any, str | float] | None = None,
        available: str | None = None,
        cluster: str | None = None,
        ends: str | None = None,
        event: bool | None = None,
    ) -> None:
        columns = Columns.named(
            unit, time, treatment, outcome, covariates, exposure, treated, probability, available,
            cluster, ends, event,
        )  # fmt: skip
        self._table = table = data if isinstance(data, Table) else Table.of(data, columns)

        unit_codes, self.units = read_units(table.cells(columns.unit))
        self.starts = _offsets(np.bincount(unit_codes))
        self._check_lengths()
        clock = read_clock(table.cells(columns.time))
        sort = _sort_rows(table, unit_codes, clock)
        self.order: np.ndarray = np.arange(len(table.frame))[sort]
        self.clock: np.ndarray = clock.ticks[clock.codes[sort]]
        self.time_kind = clock.kind

        coded = [
            read_treatment(table.cells(column_of(kind)), kind, columns) for kind in columns.kinds
        ]
        self.labels = {name: c.arms for name, c in zip(columns.treatments, coded, strict=True)}
        check_combinations(self.labels)
        values = np.column_stack([c.values for c in coded])
        bare = isinstance(columns.treatment, str)
        design = read_design(table, values, self.arms)
        self.treatment: np.ndarray = values[sort] if len(coded) > 1 else values[sort, 0]
        self.columns = replace(columns, treated=coded[0].treated) if bare else columns

        outcomes = table.cells(columns.outcome).numbers()
        self.outcome: np.ndarray = outcomes[self.order].astype(np.float64, copy=False)
        self.exposure: np.ndarray | None = None
        if columns.exposure is not None:
            self.exposure = _read_exposure(table, columns.exposure, outcomes)[self.order]
        self._read_ends()
        self._cluster_keys = None
        if columns.cluster is not None:
            self._cluster_keys = read_clusters(
                table.cells(columns.cluster), self.order, self.starts
            )
        self.covariates = self._read_covariates(sort, design)
        if columns.available is not None:
            self._fill_unavailable()
        if bare and columns.treated is None and self.n_units > 1:
            self._check_treatment_varies()

    @property
    def frame(self) -> pd.DataFrame:
        """The input as a pandas frame, with all its columns, its index and its row order."""
        return self._table.frame

    @property
    def notes(self) -> tuple[str, ...]:
        """How the file was read; empty for a panel made from a table."""
        return self._table.notes

    @property
    def n_units(self) -> int:
        """The number of units."""
        return len(self.units)

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows of each unit."""
        return np.diff(self.starts)

    @property
    def unit_of_row(self) -> np.ndarray:
        """Each sorted row's position in ``units``."""
        return np.repeat(np.arange(self.n_units, dtype=np.int32), self.lengths)

    @property
    def arms(self) -> tuple[str, ...]:
        """The names of the first treatment's arms."""
        return next(iter(self.labels.values()))

    @property
    def by_column(self) -> np.ndarray:
        """``treatment`` as (rows, treatments), however many there are."""
        return self.treatment.reshape(len(self), -1)

    @property
    def assigned(self) -> np.ndarray:
        """Whether each sorted row has all its treatments."""
        return ~np.isnan(self.by_column).any(1)

    @property
    def complete(self) -> np.ndarray:
        """Whether each sorted row has both its treatments and an outcome."""
        return self.assigned & ~np.isnan(self.outcome)

    @property
    def available(self) -> np.ndarray:
        """Whether treatment was possible in each sorted row."""
        name = self.columns.available
        return np.ones(len(self), bool) if name is None else self.covariates[name] != 0

    @cached_property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each unit's id, the same in every process and on every platform."""
        return hash_ids(self.units)

    @property
    def cluster_keys(self) -> np.ndarray:
        """The same of each unit's cluster. Without any, a unit is its own."""
        return self.keys if self._cluster_keys is None else self._cluster_keys

    @cached_property
    def clusters(self) -> np.ndarray:
        """Each unit's cluster, as a number from 0 up."""
        keys = self._cluster_keys
        return np.arange(self.n_units) if keys is None else np.unique(keys, return_inverse=True)[1]

    @cached_property
    def final(self) -> np.ndarray:
        """Each unit's last sorted row with a treatment or an outcome, or else its first.

        That is where an event counts, if it was written in a blank row of its own.
        """
        rows = np.arange(len(self)) * (self.assigned | ~np.isnan(self.outcome))
        return np.maximum(np.maximum.reduceat(rows, self.starts[:-1]), self.starts[:-1])

    @cached_property
    def fixed(self) -> bool:
        """Whether each unit keeps one treatment throughout its rows, as in a parallel trial."""
        rows = self.assigned
        follows, values = np.diff(self.unit_of_row[rows]) == 0, self.by_column[rows]
        return bool(follows.any() and not np.diff(values, axis=0)[follows].any())

    def folds(self, k: int) -> np.ndarray:
        """Return each unit's fold, from 0 to ``k - 1``, which depends on its cluster's id alone."""
        check_whole("The number of folds", k, 1, MAX_PERIODS)
        return (self.cluster_keys % np.uint64(k)).astype(np.int64)

    def sample(self, rows: int) -> np.ndarray:
        """Return the positions of units with about this many rows in all, chosen by their hash."""
        order = np.argsort(self.keys, kind="stable")
        return order[: np.searchsorted(np.cumsum(self.lengths[order]), rows) + 1]

    def future_times(self, horizon: int, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the periods that follow each unit's last row.

        Parameters
        ----------
        horizon : int
            The number of periods.
        step : float
            Their spacing in the clock's units. Dates that are months, quarters or years apart
            advance by calendar months.

        Returns
        -------
        labels : array (n_units, horizon)
            In the type of the time column, where that can be continued.
        clock : float64 array (n_units, horizon)
        """
        check_whole("The horizon", horizon, 1, MAX_PERIODS)
        if not 0 < step < math.inf:
            raise SettingError(f"The step must be a positive number, not {step!r}.")
        last = self.starts[1:] - 1
        before = np.maximum(last - 1, self.starts[:-1])
        times = self._table.cells(self.columns.time).values.take(self.order[last])
        return periods_after(
            times, self.clock[last], self.clock[before], self.time_kind, horizon, step
        )

    def where(self, sorted_row: int) -> str:
        """Describe a row for a message, as in "row 17 (nr 13, year 1984)"."""
        return self._table.locate(int(self.order[sorted_row]))

    def select(self, unit_ids: Any) -> Self:
        """Return the panel of one unit or of several, with rows in their original order."""
        if isinstance(unit_ids, str | bytes) or not isinstance(unit_ids, Iterable):
            unit_ids = [unit_ids]
        wanted = dict.fromkeys(spell(unit) for unit in unit_ids)
        texts = [spell(unit) for unit in self.units.tolist()]
        if not wanted:
            raise PanelError("Select at least one unit.")
        if unknown := sorted(wanted.keys() - texts):
            raise PanelError(f"Column {self.columns.unit!r} has no unit {listed(unknown)}.")
        chosen = np.array([text in wanted for text in texts])
        return self._part(chosen * self.lengths)

    def with_event(self, event: bool) -> Self:
        """Return the same panel, with its outcome read as an event or not."""
        other = copy.copy(self)
        other.columns = replace(self.columns, event=event)
        other._read_ends()
        return other

    def until(self, rows: np.ndarray) -> Self:
        """Return these sorted rows' units as they were then, before the treatment was chosen."""
        lengths, units = np.zeros(self.n_units, int), self.unit_of_row[rows]
        lengths[units] = rows + 1 - self.starts[units]
        part = self._part(lengths)
        part.treatment[part.starts[1:] - 1] = part.outcome[part.starts[1:] - 1] = np.nan
        part.ended[:] = False
        return part

    def __len__(self) -> int:
        return len(self.order)

    def __repr__(self) -> str:
        columns, lengths = self.columns, self.lengths
        periods = " to ".join(f"{n:,}" for n in sorted({lengths.min(), lengths.max()}))
        treatments = [
            _describe(name, values, _treatment_facts(values, self.labels[name]))
            for name, values in zip(self.labels, self.by_column.T, strict=True)
        ]
        covariates = [
            _describe(name, values)
            for name, values in self.covariates.items()
            if name not in columns.design
        ]
        if len(covariates) > 12:
            covariates[10:] = [f"and {len(covariates) - 10:,} more"]
        ended = f"ends {self.ended.sum():,} records"
        event = [f"an event that {ended}"] * bool(columns.event)
        lines = {
            "time": f"{columns.time} ({self.time_kind}), {periods} periods per unit",
            "treatment": ", ".join(treatments) + "; fixed for each unit" * self.fixed,
            "outcome": _describe(columns.outcome, self.outcome, *event),
            "ends": columns.ends and f"{columns.ends} ({ended})",
            "cluster": columns.cluster
            and f"{columns.cluster} ({self.clusters.max() + 1:,} in all)",
            "exposure": columns.exposure,
            "probability": columns.probability,
            "available": columns.available and f"{columns.available} ({self.available.mean():.1%})",
            "covariates": ", ".join(covariates) or "none",
        }
        head = f"Panel of {self.n_units:,} units ({columns.unit}) in {len(self):,} rows"
        return "\n".join([head, *(f"  {k:<12}{text}" for k, text in lines.items() if text)])

    def _part(self, lengths: np.ndarray) -> Self:
        """So many of each unit's first rows."""
        chosen = lengths > 0
        rows = np.arange(len(self)) < np.repeat(self.starts[:-1] + lengths, self.lengths)
        positions, order = np.unique(self.order[rows], return_inverse=True)

        # Slicing keeps the reading of each column, which a few rows alone might not settle.
        part = copy.copy(self)
        for cached in ("keys", "clusters", "fixed", "final"):
            part.__dict__.pop(cached, None)
        part._table, part.order = self._table.take(positions), order
        part.units, part.starts = self.units[chosen], _offsets(lengths[chosen])
        part.clock, part.treatment = self.clock[rows], self.treatment[rows]
        part.outcome, part.ended = self.outcome[rows], self.ended[chosen]
        part.exposure = None if self.exposure is None else self.exposure[rows]
        part._cluster_keys = None if self._cluster_keys is None else self._cluster_keys[chosen]
        part.covariates = {name: _take(values, rows) for name, values in self.covariates.items()}
        return part

    def _read_ends(self) -> None:
        """Settle whether the outcome is an event, and which records one has ended."""
        columns, unit, advice = self.columns, self.unit_of_row, ""
        if columns.event is None:
            free = columns.ends is None and columns.exposure is None
            columns = replace(columns, event=free and looks_like_event(self.outcome, unit))
            advice = ", or pass event=False if it can recur" * bool(columns.event)
        self.columns, self.ended = columns, np.zeros(self.n_units, bool)
        if columns.ending is not None:
            self.ended = read_ended(self._table.cells(columns.ending), self.order, unit, advice)

    def _check_lengths(self) -> None:
        longest = int(self.lengths.argmax())
        if self.lengths[longest] > MAX_PERIODS:
            raise PanelError(
                f"Unit {quoted(spell(self.units[longest]))} of column {self.units.name!r} has "
                f"{self.lengths[longest]:,} rows; the limit is {MAX_PERIODS:,}. Check that this "
                "column identifies the units, or use longer periods."
            )

    def _check_treatment_varies(self) -> None:
        present = [arm for code, arm in enumerate(self.arms) if (self.treatment == code).any()]
        if len(present) < 2:
            raise PanelError(
                f"Column {self.columns.title!r} never varies: it is always "
                f"{listed(present) or 'blank'}, so no effect can be learned from it. To score "
                "new units with a model that is already fitted, pass treated=1."
            )

    def _fill_unavailable(self) -> None:
        """Such rows are untreated even if blank, but for today's, at which a plan begins."""
        untreated, last = ~self.available, self.starts[1:] - 1
        untreated[last] &= ~np.isnan(self.outcome[last])
        self.treatment[untreated] = 0

    def _read_covariates(self, sort: np.ndarray | slice, design: dict[str, Any]) -> dict[str, Any]:
        covariates: dict[str, Any] = {}
        width = 0
        for name in self.columns.covariates:
            if name == self.columns.time:
                values = _take(self.clock, slice(None))
            elif name in design:
                values = _take(design[name], sort)
            else:
                values = _take(read_covariate(self._table.cells(name)), sort)
            width += len(values.categories) if isinstance(values, pd.Categorical) else 1
            covariates[name] = values
        check_covariate_width(width)
        return covariates


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64, copy=False)


def _sort_rows(table: Table, unit_codes: np.ndarray, clock: Clock) -> np.ndarray | slice:
    """Return the index that sorts the rows: a slice, which copies nothing, if they are sorted."""
    key = unit_codes * len(clock.ticks) + clock.codes
    if (key[1:] > key[:-1]).all():
        return slice(None)
    order = np.argsort(key)
    key = key[order]
    repeated = np.flatnonzero(key[1:] == key[:-1])
    if len(repeated):
        first, second = np.sort(order[key == key[repeated[0]]])[:2].tolist()
        raise PanelError(
            f"A unit has one row per period, but {table.locate(second)} repeats the unit and time "
            f"of {table.place(first)}. Drop or merge the repeats ({len(repeated):,} in all)."
        )
    return order


def _read_exposure(table: Table, name: str, outcomes: np.ndarray) -> np.ndarray:
    cells = table.cells(name)
    exposure = cells.numbers().astype(np.float64, copy=False)
    cells.refuse(exposure <= 0, "An exposure must be positive, or blank with a blank outcome.")
    cells.refuse(np.isnan(exposure) & ~np.isnan(outcomes), "An outcome needs its exposure.")
    return exposure


def _take(values: Any, rows: np.ndarray | slice) -> Any:
    values = values[rows]
    if isinstance(values, np.ndarray):
        values.flags.writeable = False  # It may share memory with the frame.
    return values


def _treatment_facts(values: np.ndarray, arms: tuple[str, ...]) -> str:
    known = values[~np.isnan(values)]
    if not arms:
        return f"a dose from {known.min():.4g} to {known.max():.4g}" if known.size else "a dose"
    treated = np.count_nonzero(known) / max(known.size, 1)
    return f"{', '.join(arms[1:]) or 'nothing'} against {arms[0]}, {treated:.1%} treated"


def _describe(name: str, values: Any, *facts: str) -> str:
    if isinstance(values, pd.Categorical):
        facts += (f"{len(values.categories)} categories",)
    if blanks := np.count_nonzero(pd.isna(values)):
        facts += (f"{blanks:,} blank",)
    return f"{name} ({', '.join(facts)})" if facts else name
