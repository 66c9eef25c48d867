"""Posterior draws of one quantity for many rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from cdvae_pyro.arguments import MOST_VALUES, check_prob, check_size
from cdvae_pyro.errors import SettingError
from cdvae_pyro.panel.panel import Panel
from cdvae_pyro.precision import methods_in_float32
from cdvae_pyro.queries.groups import grouped

if TYPE_CHECKING:
    import xarray as xr

#: Makes the draws in pieces: positions among the rows, and ``(row, draw)`` values. One more
#: column, if there is one, holds a better estimate of their mean.
Chunks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
STATISTICS = ("mean", "sd", "lower", "upper", "prob_positive")


def in_input_order(panel: Panel, values: np.ndarray) -> np.ndarray:
    """Reorder values from the panel's sorted rows to the rows of its input."""
    result = np.empty_like(values)
    result[panel.order] = values
    return result


def row_labels(panel: Panel) -> pd.DataFrame:
    """Each row's unit and time, with the input's index and row order."""
    unit = in_input_order(panel, panel.unit_of_row)
    labels = {"unit": panel.units.take(unit).array, "time": panel.frame[panel.columns.time].array}
    return pd.DataFrame(labels, panel.frame.index)


def summarise(
    values: np.ndarray, prob: float, shift: float = 0.0, scale: float = 1.0
) -> np.ndarray:
    """The :data:`STATISTICS` of ``shift + scale * values`` for ``(row, draw)`` values."""
    ordered, count = np.sort(values, axis=1), values.shape[1]

    def quantile(level: float) -> np.ndarray:
        # Positions of k / (count + 1), at which a new draw falls inside with the stated chance.
        place = min(max(level * (count + 1) - 1, 0), count - 1)
        below, above = (ordered[:, int(f(place))].astype(float) for f in (np.floor, np.ceil))
        return shift + scale * (below + place % 1 * (above - below))

    mean = values.mean(1, dtype=np.float64)
    apart = values - mean[:, None].astype(values.dtype)
    sd = np.sqrt(np.einsum("ij,ij->i", apart, apart) / max(count - 1, 1), dtype=np.float64)
    positive = np.count_nonzero(values > -shift / scale, axis=1) / count
    interval = quantile((1 - prob) / 2), quantile((1 + prob) / 2)
    return np.column_stack([shift + scale * mean, scale * sd, *interval, positive])


class Planned(NamedTuple):
    """What draws hold besides, if their rows are each unit's steps under a plan."""

    #: Each unit's last row in the table.
    latest: pd.DataFrame
    #: The share of its spread that each row kept, when the noise of simulation was taken out.
    kept: np.ndarray
    cumulative: Draws | None


@methods_in_float32
class Draws:
    """Joint posterior draws of an effect or an outcome, in the outcome's own units.

    Within a draw all rows share their parameters and a unit keeps one u, so any function of a
    draw, such as a mean over rows, has its proper posterior.

    A result past the size limit holds nothing: :meth:`summary` then computes it in chunks, and
    :attr:`draws` is refused.

    Attributes
    ----------
    name : str
        What the values are, such as ``"effect of union on lwage"``.
    rows : pandas.DataFrame
        Each row's ``unit`` and ``time``, and for plans its ``step``.
    supported : numpy.ndarray
        Whether the training data can speak for each row.
    confounding : {"none", "lasting"}
        Whether the values are adjusted for lasting traits that drive treatment.
    about : str
        Whom they are about, if an event can end a record.
    """

    def __init__(
        self,
        name: str,
        rows: pd.DataFrame,
        supported: np.ndarray,
        count: int,
        source: Chunks | np.ndarray,
        units: tuple[float, float] = (0.0, 1.0),
        planned: Planned | None = None,
        confounding: str = "none",
        about: str = "all units",
    ) -> None:
        self.name, self.rows, self.supported, self.confounding = name, rows, supported, confounding
        self._count, (self._shift, self._scale), self._planned = count, units, planned
        self._source, self.about = source, about
        if callable(source) and len(rows) * count <= MOST_VALUES:
            for positions, values in source():
                if callable(self._source):
                    self._source = np.empty((len(rows), values.shape[1]), np.float32)
                self._source[positions] = values

    @cached_property
    def draws(self) -> xr.DataArray:
        """The draws, ``(draw, obs)``, with unit, time and supported as coordinates of ``obs``."""
        import xarray as xr

        check_size(len(self.rows), self._count, "Use summary(), fewer draws, or panel.select().")
        values = np.multiply(self._source[:, : self._count], self._scale, dtype=np.float64)  # type: ignore[index]
        values += self._shift
        labels = {name: ("obs", column.to_numpy()) for name, column in self.rows.items()}
        coords = {"draw": np.arange(self._count), **labels, "supported": ("obs", self.supported)}
        return xr.DataArray(values.T, dims=("draw", "obs"), coords=coords, name=self.name)

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """One row for each of :attr:`rows`.

        Parameters
        ----------
        prob : float
            The probability of the equal-tailed interval from ``lower`` to ``upper``.

        Returns
        -------
        pandas.DataFrame
            ``unit, time, mean, sd, lower, upper, prob_positive, supported``. Under a log link an
            outcome's ``mean`` is that of its expectations, so that it rests on no extreme draw.
        """
        check_prob(prob)
        statistics = np.empty((len(self.rows), len(STATISTICS)))
        for positions, values in self._chunks():
            draws, mean = values[:, : self._count], values[:, self._count :]
            statistics[positions] = summarise(draws, prob, self._shift, self._scale)
            statistics[positions, : mean.shape[1]] = self._shift + self._scale * mean
        columns = dict(zip(STATISTICS, statistics.T, strict=True))
        table = self.rows.assign(**columns, supported=self.supported)
        table.attrs = {"confounding": self.confounding, "about": self.about}
        return table

    def cumulative(self) -> Draws:
        """For a plan or a forecast, the running total over its steps. For an event, the risk."""
        if self._planned is None or self._planned.cumulative is None:
            raise SettingError("Only the results of plan_effect and forecast can be accumulated.")
        return self._planned.cumulative

    def population(self, by: str | None = None, prob: float = 0.9) -> pd.DataFrame:
        """For a plan or a forecast, the mean over its units at each step, taken within each draw.

        Parameters
        ----------
        by : str, optional
            Any column of the panel's table, for one mean per value in the units' last rows.

        Returns
        -------
        pandas.DataFrame
            ``estimate, se, lower, upper, units``, and the share of those that is ``supported``.
        """
        check_prob(prob)
        if self._planned is None or callable(self._source):
            raise SettingError("Only the results of plan_effect and forecast have a population.")
        latest, kept, _ = self._planned
        values, every = self._source[:, : self._count], np.arange(len(latest))
        centre = values.mean(1, keepdims=True)
        # The noise that was taken out of each row averages away by itself.
        values = np.c_[centre + (values - centre) / kept[:, None], self._source[:, self._count :]]
        values, supported = (
            values.reshape(len(every), -1, values.shape[1]),
            self.supported.reshape(len(every), -1),
        )

        def mean_of(units: np.ndarray) -> pd.DataFrame:
            means = values[units].mean(0)
            found = summarise(means[:, : self._count], prob)[:, :4]
            found[:, : means.shape[1] - self._count] = means[:, self._count :]
            steps = pd.RangeIndex(1, len(found) + 1, name="step")
            table = pd.DataFrame(found, steps, ["estimate", "se", "lower", "upper"])
            return table.assign(units=len(units), supported=supported[units].mean(0))

        if by is None:
            table = mean_of(every)
        else:
            labels, groups = grouped(latest, by, every)
            table = pd.concat(map(mean_of, groups), keys=labels)
        table.attrs = {"confounding": self.confounding, "about": self.about}
        return table

    def __repr__(self) -> str:
        unsupported = int((~self.supported).sum())
        note = f", {unsupported:,} unsupported" if unsupported else ""
        note += ", adjusted for lasting traits" * (self.confounding == "lasting")
        note += f", for {self.about}" * (self.about != "all units")
        return f"Draws({self.name}: {self._count:,} draws × {len(self.rows):,} rows{note})"

    def _chunks(self) -> Iterable[tuple[np.ndarray | slice, np.ndarray]]:
        source = self._source
        if callable(source):
            return source()
        pieces = (slice(start, start + 2048) for start in range(0, len(source), 2048))
        return ((piece, source[piece]) for piece in pieces)
