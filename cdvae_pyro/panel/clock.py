"""A time column, whatever its type, as numbers that mean the same in every panel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.cells import BLANKS, NUMBER, Cells, spell
from cdvae_pyro.panel.dates import Blame, month_number, parse_dates, wraps_around

#: A label with one number in it. A hyphen after a letter is read as a minus only if need be.
COUNTED = re.compile(r"(\D*?)((?:(?<!\w)-)?\d{1,15}(?:\.\d+)?)(\D*)", re.ASCII)
#: "03.2020" is March, though it also reads as a number.
MONTH_DOT_YEAR = r"(?:0?[1-9]|1[0-2])\.(?:19|20)[0-9]{2}"
_SIGNED = re.compile(r"(\D*?)([-+]?\d{1,15}(?:\.\d+)?)(\D*)", re.ASCII)
_YEAR_SPAN = re.compile(r"\D*(\d{4}) ?[-/–] ?(\d\d|\d{4})", re.ASCII)
_DATES = ("datetime64", "datetime", "date", "period")
_DURATIONS = ("timedelta64", "timedelta")
_MISSING = "Every row needs a time: fill it in, or remove the row if it is a total or a note."


@dataclass(frozen=True)
class Clock:
    """A time column: row i is at ``ticks[codes[i]]``, and ``ticks`` increase.

    ``kind`` is "number", "date" or "duration" (both in days), "label" or "category".
    """

    codes: np.ndarray
    ticks: np.ndarray
    kind: str


def read_clock(cells: Cells) -> Clock:
    """Put a time column on a numeric scale, or raise if its values have no evident order."""
    dtype = cells.values.dtype
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        codes = cells.values.cat.codes.to_numpy(np.int64)
        cells.refuse(codes < 0, _MISSING)
        return Clock(codes, np.arange(len(dtype.categories), dtype=float), "category")

    codes, times = cells.distinct()
    cells.refuse(codes < 0, _MISSING)
    blame = blame_distinct(cells, codes)
    if types.is_numeric_dtype(times) and not types.is_complex_dtype(times):
        values, kind = times.to_numpy(float), "number"
    elif is_temporal(times):
        values, kind = in_days(times), "duration" if _is_duration(times) else "date"
    else:
        values, kind = _read_labels([spell(time) for time in times.tolist()], blame)
    if not np.isfinite(values).all():
        raise blame(int(np.isfinite(values).argmin()), "A time must be finite.")
    ticks, ranks = np.unique(values, return_inverse=True)
    return Clock(ranks[codes], ticks, kind)


def blame_distinct(cells: Cells, codes: np.ndarray) -> Blame:
    """Return a maker of errors that point at the first row holding a distinct value."""

    def blame(index: int, problem: str) -> PanelError:
        return cells.error(int(np.argmax(codes == index)), problem)

    return blame


def is_temporal(values: pd.Index) -> bool:
    """Say whether values are dates, periods or durations."""
    return values.dtype.kind in "mM" or types.infer_dtype(values) in _DATES + _DURATIONS


def in_days(values: pd.Index) -> np.ndarray:
    """Return durations in days, and dates and periods in days since 1970 began in UTC."""
    try:
        if _is_duration(values):
            return pd.TimedeltaIndex(values).to_numpy() / np.timedelta64(1, "D")
        if types.infer_dtype(values) == "period":
            values = pd.PeriodIndex(values).to_timestamp()
        instants = pd.DatetimeIndex(pd.to_datetime(values, utc=True)).tz_localize(None).to_numpy()
    except (ValueError, OverflowError) as error:
        raise PanelError(f"Some dates cannot be put on one calendar: {error}") from error
    return (instants - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _is_duration(values: pd.Index) -> bool:
    return values.dtype.kind == "m" or types.infer_dtype(values) in _DURATIONS


def _read_labels(labels: Sequence[str], blame: Blame) -> tuple[np.ndarray, str]:
    lowered = [label.casefold() for label in labels]
    for index, label in enumerate(lowered):
        if label in BLANKS:
            raise blame(index, _MISSING)
    numeric = all(re.fullmatch(NUMBER, label) for label in lowered)
    if numeric and not all(re.fullmatch(MONTH_DOT_YEAR, label) for label in lowered):
        return np.array([float(label) for label in lowered]), "number"
    if counts := _year_spans(lowered) or _months(lowered):
        return np.array(counts, dtype=float), "label"
    if (dates := parse_dates(labels, blame)) is not None:
        return in_days(dates), "date"
    if counts := _counts(lowered, COUNTED) or _counts(lowered, _SIGNED):
        return np.array(counts, dtype=float), "label"

    wordings = [re.sub(r"[\d.]+", "0", label) for label in lowered]
    frequency = pd.Series(wordings, dtype=object).value_counts()
    raise blame(
        wordings.index(frequency.index[-1]),
        "That has no evident place in time. Use numbers, dates, labels that differ in one "
        "number such as 'wave 3', or an ordered categorical; remove the row if it is a total.",
    )


def _counts(labels: Sequence[str], pattern: re.Pattern[str]) -> list[float] | None:
    """Read labels that differ only in one number, such as "wave 3"."""
    found = [match for label in labels if (match := pattern.fullmatch(label))]
    wordings = {(match[1].strip(), match[3].strip().removesuffix("s")) for match in found}
    ordinals = {suffix[:2] for _, suffix in wordings} <= {"st", "nd", "rd", "th", ""}
    if ordinals:
        wordings = {(prefix, suffix[2:]) for prefix, suffix in wordings}
    if len(found) < len(labels) or len(wordings) > 1:
        return None
    return [float(match[2]) for match in found]


def _year_spans(labels: Sequence[str]) -> list[float] | None:
    """Read school or fiscal years, such as "2019/20", as their first year."""
    found = [match for label in labels if (match := _YEAR_SPAN.fullmatch(label))]
    if len(found) < len(labels) or any((int(m[2]) - int(m[1])) % 100 != 1 for m in found):
        return None
    if len(found) == 1 and re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", labels[0]):
        return None  # A lone "2011-12" is December.
    return [float(match[1]) for match in found]


def _months(labels: Sequence[str]) -> list[float] | None:
    """Read bare month names, unless they seem to run over a new year."""
    numbers = [number for label in labels if (number := month_number(label))]
    if len(numbers) < len(labels) or wraps_around(set(numbers), 12):
        return None
    return [float(number) for number in numbers]
