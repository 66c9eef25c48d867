"""The periods that follow each unit's last row."""

import re

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.panel.cells import spell
from cdvae_pyro.panel.clock import COUNTED, in_days
from cdvae_pyro.panel.dates import MONTHS, month_number, names_a_day

_MONTH, _DAY = np.timedelta64(1, "M"), np.timedelta64(1, "D")
_DAYS_IN_MONTH = 365.25 / 12
_SECONDS_IN_DAY = 86_400


def periods_after(
    last: pd.Series, clock: np.ndarray, before: np.ndarray, kind: str, horizon: int, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return labels and clock values, both of shape (units, horizon).

    ``last`` and ``clock`` give each unit's last time as written and as a number. ``before`` is
    the clock of the row before that, or of the same row for a unit that has only one.
    """
    steps = np.arange(1, horizon + 1)
    if kind != "category" and isinstance(last.dtype, pd.CategoricalDtype):
        last = last.astype(last.dtype.categories.dtype)
    if kind == "date":
        dates = _dates_after(last, clock, before, steps, step)
        ahead, labels = in_days(dates), _date_labels(dates, last)
    else:
        ahead = (clock[:, None] + step * steps).ravel()
        labels = _other_labels(ahead, last, kind)
    return labels.reshape(-1, horizon), ahead.reshape(-1, horizon)


def _durations(days: np.ndarray) -> np.ndarray:
    return np.round(days * _SECONDS_IN_DAY * 1000).astype("timedelta64[ms]")


def _dates_after(
    last: pd.Series, clock: np.ndarray, before: np.ndarray, steps: np.ndarray, step: float
) -> pd.DatetimeIndex:
    # Days and months are counted on the wall clock, which daylight saving does not shift.
    zone = getattr(last.iloc[0], "tzinfo", None)
    zone = zone if zone is not None and step > 0.9 else "UTC"
    start, previous = (
        pd.DatetimeIndex(np.datetime64(0, "ms") + _durations(days), tz="UTC")
        .tz_convert(zone)
        .tz_localize(None)
        for days in (clock, before)
    )
    month_ends = start.is_month_end & previous.is_month_end
    gaps = (start - previous).days.to_numpy()
    # Four-weekly visits are as far apart as months, but drift through them.
    drifts = ((start.day != previous.day) & ~month_ends).any() and not (gaps % step).any()
    months = round(step / _DAYS_IN_MONTH)
    if months and abs(step - months * _DAYS_IN_MONTH) <= 2.5 and not drifts:
        month = start.to_numpy().astype("datetime64[M]")[:, None] + months * steps * _MONTH
        first_day = month.astype("datetime64[D]")
        length = ((month + _MONTH).astype("datetime64[D]") - first_day).astype(int)
        day = np.minimum(np.where(month_ends, 31, start.day)[:, None], length)
        dates = first_day + (day - 1) * _DAY + (start - start.normalize()).to_numpy()[:, None]
    else:
        if step > 0.9 and (start == start.normalize()).all():
            step = round(step)
        dates = start.to_numpy()[:, None] + _durations(step * steps)
    return pd.DatetimeIndex(dates.ravel()).tz_localize(
        zone, ambiguous=np.ones(dates.size, dtype=bool), nonexistent="shift_forward"
    )


def _date_labels(dates: pd.DatetimeIndex, last: pd.Series) -> np.ndarray:
    example = last.iloc[0]
    if getattr(example, "tzinfo", None) is not None:
        return dates.tz_convert(example.tzinfo).to_numpy(object)
    dates = dates.tz_localize(None)
    if isinstance(example, pd.Period):
        return dates.to_period(example.freq).to_numpy(object)
    if isinstance(example, str):
        if re.search(r"\dq|q ?\d", example, re.IGNORECASE):
            dates = dates.to_period("Q")
        elif (dates.day == 1).all() and not names_a_day(example):
            dates = dates.to_period("M")
        return dates.astype(str).to_numpy(object)
    if types.infer_dtype(last) == "date":
        return dates.date
    return dates.to_numpy().astype(last.dtype if last.dtype.type is np.datetime64 else "M8[us]")


def _other_labels(ahead: np.ndarray, last: pd.Series, kind: str) -> np.ndarray:
    if kind == "duration":
        return _durations(ahead)
    if kind == "number" and types.is_numeric_dtype(last):
        whole = not types.is_float_dtype(last) and not (ahead % 1).any()
        return ahead.astype(np.int64) if whole and (abs(ahead) < 2**62).all() else ahead
    ticks, codes = np.unique(ahead, return_inverse=True)
    labels = np.empty(len(ticks), dtype=object)
    for index, tick in enumerate(ticks):
        if kind == "category":
            labels[index] = _category(tick, last.dtype.categories)
        else:
            labels[index] = _label(tick, spell(last.iloc[0]))
    return labels[codes]


def _category(position: float, categories: pd.Index) -> object:
    known = min(int(position), len(categories) - 1)
    if known == position:
        return categories[known]
    return f"{categories[known]} + {position - known:g}"


def _label(tick: float, example: str) -> str:
    if month_number(example):
        return MONTHS[round(tick - 1) % 12].title()[: 3 if len(example) == 3 else None]
    if found := COUNTED.fullmatch(example):
        return f"{found[1]}{spell(round(tick, 9))}{found[3]}"
    return spell(tick)
