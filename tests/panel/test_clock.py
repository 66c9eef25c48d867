import datetime as dt

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel


def panel(times):
    frame = pd.DataFrame({"id": 1, "t": times, "w": 0, "y": 0.0}).iloc[::-1]
    return Panel(frame, unit="id", time="t", treatment="w", outcome="y")


def days(*dates):
    return [(dt.date.fromisoformat(date) - dt.date(1970, 1, 1)).days for date in dates]


@pytest.mark.parametrize(
    "times",
    [
        pd.to_datetime(["2019-10-01", "2020-01-01"]),
        pd.to_datetime(["2019-10-01", "2020-01-01"], utc=True).tz_convert("Asia/Tokyo"),
        pd.period_range("2019Q4", periods=2, freq="Q"),
        pd.array([dt.date(2019, 10, 1), dt.date(2020, 1, 1)], dtype="date32[pyarrow]"),
        [dt.date(2019, 10, 1), dt.date(2020, 1, 1)],
        ["2019-10-01", "2020-01-01"],
        ["2019-10-01T02:00:00+02:00", "2020-01-01T00:00:00Z"],
        ["2019Q4", "Q1 2020"],
        ["2019m10", "2020m1"],
        ["2019-10", "2020-01"],
        ["10.2019", "01.2020"],
        ["Oct 2019", "January 2020"],
        ["Oct-19", "Jan-20"],
        ["01oct2019", "Wednesday, January 1st, 2020 12:00 AM"],
        ["01.10.2019", "01.01.2020"],
    ],
)
def test_dates_share_one_clock(times):
    made = panel(times)
    assert made.time_kind == "date"
    assert made.clock.tolist() == days("2019-10-01", "2020-01-01")


@pytest.mark.parametrize(
    ("times", "kind", "clock"),
    [
        (["2", "10"], "number", [2, 10]),
        (["wave 2", "Wave 10"], "label", [2, 10]),
        (["visit-2", "visit-10"], "label", [2, 10]),
        (["t-2", "t-1", "t0", "t+1"], "label", [-2, -1, 0, 1]),
        (["week -1", "week 3"], "label", [-1, 3]),
        (["1 month", "12 months"], "label", [1, 12]),
        (["1st visit", "2nd visit"], "label", [1, 2]),
        (["2011-12", "2012-13"], "label", [2011, 2012]),
        (["Feb", "April"], "label", [2, 4]),
        (["2020-W53", "2021-W01"], "date", days("2020-12-28", "2021-01-04")),
        (["01/02/2020", "13/02/2020"], "date", days("2020-02-01", "2020-02-13")),
        (["1/2/99", "2/13/00"], "date", days("1999-01-02", "2000-02-13")),
        (pd.to_timedelta(["12h", "2D"]), "duration", [0.5, 2]),
        (pd.Categorical(["pre", "post"], ["pre", "mid", "post"], True), "category", [0, 2]),
    ],
)
def test_labels_take_their_evident_order(times, kind, clock):
    made = panel(times)
    assert (made.time_kind, made.clock.tolist()) == (kind, clock)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["pre", "post"], "ordered categorical"),
        (["1980", "1981", "Total"], "'Total' in row 2"),
        (["day 3", "week 1"], "no evident"),
        (["Nov", "Dec", "Jan"], "no evident"),
        (["01/02/2020", "01/03/2020"], "dayfirst"),
        (["13/01/2020", "14/01/2020", "01/15/2020"], "'01/15/2020'.*no such date"),
        (["2021-02-28", "2021-02-29"], "'2021-02-29'.*no such date"),
        (["31/12/65", "31/12/75"], "century"),
        ([1.0, np.inf], "finite"),
    ],
)
def test_times_without_an_order_are_refused(times, message):
    with pytest.raises(PanelError, match=message):
        panel(times)


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (np.arange(1980, 1990, 2), 2),
        (np.arange(5) / 2, 0.5),
        (pd.date_range("2019-11-30", periods=5, freq="ME"), 31),
        (pd.date_range("2021-02-01", periods=5, freq="MS"), 29.5),
        (pd.date_range("2020-02-29", periods=5, freq="28D"), 28),
        (pd.date_range("2021-07-15", periods=5, freq=pd.DateOffset(years=1)), 365),
        (pd.date_range("2020-03-26", periods=5, freq="D", tz="Europe/Paris"), 1),
        (pd.date_range("2020-03-26", periods=5, freq="6h"), 0.25),
        (pd.date_range("2020-01-01", periods=5, freq="7D").date, 7),
        (pd.period_range("2020Q2", periods=5, freq="Q"), 91.5),
        (pd.to_timedelta(range(5), unit="h"), 1 / 24),
        ([f"wave {number}" for number in range(7, 12)], 1),
        (["2020Q2", "2020Q3", "2020Q4", "2021Q1", "2021Q2"], 92),
        (pd.Categorical(list("edcba"), list("edcba"), ordered=True), 1),
    ],
)
def test_future_times_continue_the_series(times, step):
    labels, clock = panel(times[:3]).future_times(2, step)
    assert labels.shape == clock.shape == (1, 2)
    assert pd.Series(labels[0]).tolist() == list(times[3:])
    assert_allclose(clock[0], panel(times).clock[3:], rtol=1e-12)


def test_each_unit_continues_from_its_own_last_row():
    frame = pd.DataFrame({"id": list("bab"), "t": [1, 7, 2], "w": [0, 1, 1], "y": 0})
    made = Panel(frame, unit="id", time="t", treatment="w", outcome="y")
    assert made.future_times(2, 1.0)[0].tolist() == [[8, 9], [3, 4]]
