"""Dates, weeks, months and quarters written as text."""

import datetime as dt
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from cdvae_pyro.errors import PanelError

#: Makes the error for the label at a position, given the problem.
Blame = Callable[[int, str], PanelError]

MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME_OF_DAY = re.compile(
    r"(?:,? |t)(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|([+-])(\d\d):?(\d\d))?$"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?", re.ASCII)
_PARTS_OF_YEAR = (
    re.compile(r"(?P<year>\d{4})[-/:_ ]?(?P<kind>[qhsmw]) ?(?P<part>\d\d?)"),
    re.compile(r"(?P<kind>[qhsmw])(?P<part>\d\d?)[-/_, ]+(?P<year>\d{4})"),
    re.compile(r"(?P<part>\d)(?P<kind>[qh]) ?(?P<year>\d{4})"),
)
_MONTHS_IN = {"q": 3, "h": 6, "s": 6, "m": 1}
#: Two-digit years from here on are in the 1900s, as in POSIX.
_PIVOT = 69


def parse_dates(
    labels: Sequence[str], blame: Blame, dayfirst: bool | None = None
) -> pd.DatetimeIndex | None:
    """Return the instant at which each label starts, or None if no label is a date.

    Whether the day or the month comes first is settled once, for all the labels together.
    """
    if all(_ISO.fullmatch(label) for label in labels):
        dates = pd.to_datetime(labels, format="ISO8601", errors="coerce")
        if not dates.hasnans:
            return dates.as_unit("us")

    parts = [_split_time(label) for label in labels]
    fields = [_fields(date) for date, _ in parts]
    if not any(fields):
        return None
    if dayfirst is None:
        dayfirst = _day_comes_first(labels, fields, blame)
    short_years = {i: int(f[0]) for i, f in enumerate(fields) if f and len(f[0]) == 2}
    if wraps_around({(year - _PIVOT) % 100 for year in short_years.values()}, 100):
        raise blame(min(short_years), "Its century is unclear: write years with four digits.")

    instants = []
    for index, (found, (_, time_of_day)) in enumerate(zip(fields, parts, strict=True)):
        if found is None:
            raise blame(index, "Other times are dates: correct this one, or remove its row.")
        year, month, day, either_way = found
        if either_way and dayfirst:
            month, day = day, month
        century = 0 if len(year) == 4 else 1900 if int(year) >= _PIVOT else 2000
        try:
            instants.append(dt.datetime(century + int(year), month, day) + time_of_day)
        except (ValueError, OverflowError) as error:
            order = f", with the {'day' if dayfirst else 'month'} first" if either_way else ""
            raise blame(index, f"There is no such date{order}. Correct it.") from error
    return pd.DatetimeIndex(np.array(instants, dtype="datetime64[us]"))


def names_a_day(label: str) -> bool:
    """Say whether a label is a full date, and not a week, month or quarter."""
    date = _split_time(label)[0]
    return _part_of_year(date) is None and len(_tokens(date)) == 3 and bool(_fields(date))


def month_number(word: str) -> int | None:
    """Return 1 to 12 for an English month's name or its abbreviation."""
    word = word.casefold().rstrip(".")
    return next((i for i, m in enumerate(MONTHS, 1) if len(word) > 2 and m.startswith(word)), None)


def wraps_around(points: Collection[int], cycle: int) -> bool:
    """Say whether points on a cycle lie closer together across its end than within it."""
    ordered = sorted(points)
    return len(ordered) > 1 and int(np.diff(ordered).max()) > ordered[0] + cycle - ordered[-1]


#: The year as written, the month, the day, and whether the last two may be swapped.
_Fields = tuple[str, int, int, bool]


def _split_time(label: str) -> tuple[str, dt.timedelta]:
    """Return a label's date part in lower case, and its time of day in UTC."""
    label = _WEEKDAY.sub("", " ".join(label.casefold().split()))
    found = _TIME_OF_DAY.search(label)
    if found is None:
        return label, dt.timedelta()
    hour, minute, second, half, sign, zone_hours, zone_minutes = found.groups()
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    minutes = int(minute)
    if sign:
        minutes -= int(sign + "1") * (60 * int(zone_hours) + int(zone_minutes))
    time_of_day = dt.timedelta(hours=hours, minutes=minutes, seconds=float(second or 0))
    return label[: found.start()], time_of_day


def _tokens(date: str) -> list[str]:
    return re.findall(r"[0-9]+|[^-/.,_' 0-9]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", date))


def _part_of_year(date: str) -> _Fields | None:
    for pattern in _PARTS_OF_YEAR:
        if found := pattern.fullmatch(date):
            year, kind, part = found["year"], found["kind"], int(found["part"])
            if kind != "w":
                return year, (part - 1) * _MONTHS_IN[kind] + 1, 1, False
            try:
                monday = dt.date.fromisocalendar(int(year), part, 1)
            except ValueError:
                return None
            return f"{monday.year:04}", monday.month, monday.day, False
    return None


def _fields(date: str) -> _Fields | None:
    if found := _part_of_year(date):
        return found
    tokens = _tokens(date)
    # One letter a token: Y has four digits, n has one or two, M is a month's name.
    shape = "".join(
        {1: "n", 2: "n", 4: "Y"}.get(len(token), "?")
        if token.isascii() and token.isdigit()
        else ("M" if month_number(token) else "?")
        for token in tokens
    )
    if shape.endswith("n") and "Y" not in shape:
        # "Jan-20" is how spreadsheets print a month; "Jan 20" is more likely a day.
        if len(tokens[-1]) != 2 or (shape == "Mn" and not re.search("[-']", date)):
            return None
        shape = shape[:-1] + "Y"
    order = {
        **{"Ynn": "ymd", "YMn": "ymd", "nMY": "dmy", "MnY": "mdy", "nnY": "mdy"},
        **{"Yn": "ym", "YM": "ym", "MY": "my", "nY": "my"},
    }.get(shape)
    if order is None:
        return None
    field = dict(zip(order, tokens, strict=True))
    if shape == "nY" and len(field["y"]) == 2:
        return None
    month = month_number(field["m"]) or int(field["m"])
    return field["y"], month, int(field.get("d", 1)), shape == "nnY"


def _day_comes_first(labels: Sequence[str], fields: list[_Fields | None], blame: Blame) -> bool:
    pairs = {i: f[1:3] for i, f in enumerate(fields) if f and f[3] and f[1] != f[2]}
    day_first = [i for i, (first, _) in pairs.items() if first > 12]
    month_first = [i for i, (_, second) in pairs.items() if second > 12]
    if day_first or month_first or not pairs:
        return len(day_first) >= len(month_first)
    # Where dates are written with dots, the day comes first.
    if all(re.match(r"\d+\. ?\d+\.", labels[i]) for i in pairs):
        return True
    raise blame(
        min(pairs),
        "Nothing shows whether the day or the month comes first. Pass dayfirst=True or False to "
        "read_panel or pandas.to_datetime, or write dates as 2020-01-31.",
    )
