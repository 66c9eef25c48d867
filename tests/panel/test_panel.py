import dataclasses
import hashlib
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel import limits
from cdvae_pyro.panel.panel import Panel

ROLES = {"unit": "nr", "time": "year", "treatment": "union", "outcome": "wage"}
NAN = np.nan


def table(**changes):
    columns = {
        "nr": [13, 2, 13, 2, 100, 13],
        "year": [1984, 1981, 1980, 1980, 1983, 1981],
        "union": [1, 0, 0, NAN, 1, 1],
        "wage": [6.0, 2.0, 4.0, 1.0, NAN, 5.0],
        "hours": np.array([60, 20, 40, 10, 30, NAN], dtype=np.float32),
        "region": ["south", "north", None, "north", "east", "south"],
    }
    return pd.DataFrame(columns | changes, index=range(10, 16))


def panel(frame=None, **options):
    return Panel(table() if frame is None else frame, **ROLES | options)


def test_arrays_follow_unit_then_time():
    made = panel(covariates=["hours", "region", "year"])
    assert made.units.tolist() == [2, 13, 100]
    assert (len(made), made.n_units) == (6, 3)
    assert_array_equal(made.order, [3, 1, 2, 5, 0, 4])
    assert_array_equal(made.starts, [0, 2, 5, 6])
    assert_array_equal(made.clock, [1980, 1981, 1980, 1981, 1984, 1983])
    assert_array_equal(made.treatment, np.float32([NAN, 0, 0, 1, 1, 1]), strict=True)
    assert_array_equal(made.outcome, np.array([1, 2, 4, 5, 6, NAN]), strict=True)
    assert_array_equal(made.covariates["hours"], np.float32([10, 20, 40, NAN, 60, 30]), strict=True)
    assert_array_equal(made.covariates["year"], made.clock)
    assert made.covariates["region"].categories.tolist() == ["east", "north", "south"]
    assert_array_equal(made.covariates["region"].codes, [1, 1, -1, 2, 2, 0])
    assert made.where(4) == "row 10 (nr 13, year 1984)"
    assert made.notes == ()


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.iloc[::-1],
        lambda frame: frame.sort_values(["nr", "year"]),
        lambda frame: frame.set_axis([0] * 6),
        lambda frame: frame.set_index(["nr", "year"]),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"nr": str, "year": str, "wage": str, "hours": str}),
        lambda frame: frame.astype({"nr": float, "year": "category", "region": "category"}),
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
)
def test_row_order_and_container_change_nothing(convert):
    expected = panel(covariates=["hours", "region"])
    made = panel(convert(table()), covariates=["hours", "region"])
    for name in ("starts", "keys", "clock", "treatment", "outcome"):
        assert_array_equal(getattr(made, name), getattr(expected, name))
    assert_array_equal(made.covariates["hours"], expected.covariates["hours"])
    assert made.covariates["region"].equals(expected.covariates["region"])


def test_panel_and_frame_are_independent():
    frame = table().sort_values(["nr", "year"])
    before = frame.copy()
    made = panel(frame, covariates="hours")
    pd.testing.assert_frame_equal(frame, before)
    frame.loc[:, ["wage", "hours"]] = 0
    pd.testing.assert_frame_equal(made.frame, before)
    assert_array_equal(made.covariates["hours"], before["hours"])
    assert_array_equal(made.outcome, before["wage"])


def test_sorted_covariates_are_not_copied():
    made = panel(table().sort_values(["nr", "year"]), covariates="hours")
    assert np.shares_memory(made.covariates["hours"], made.frame["hours"].to_numpy())


def test_keys_hash_the_text_of_an_id():
    made = panel(table(nr=[13, "007", "13", "007", 7, 13.0]))
    digests = [hashlib.blake2b(text, digest_size=8).digest() for text in (b"7", b"13", b"007")]
    keys = [int.from_bytes(digest, "little") for digest in digests]
    assert made.keys.tolist() == keys
    assert made.folds(5).tolist() == [key % 5 for key in keys]
    with pytest.raises(SettingError):
        made.folds(0)


@pytest.mark.parametrize(
    ("off", "on", "treated", "resolved"),
    [
        (False, True, None, 1),
        ("no", " Yes", None, 1),
        ("FALSE", "TRUE", 1, 1),
        ("0", "1.0", "yes", 1),
        (1, 0, np.int64(0), 0),
        ("None", "Drug", "drug", "drug"),
        (1, 2, "2", "2"),
    ],
)
def test_treatment_labels_survive_json(off, on, treated, resolved):
    frame = table(union=[on, off, off, None, on, on])
    made = panel(frame, treated=treated)
    assert made.columns.treated == resolved
    assert made.arms[0] == str(off)
    assert_array_equal(made.treatment, [NAN, 0, 0, 1, 1, 1])
    stored = json.loads(json.dumps(dataclasses.asdict(made.columns)))
    assert Panel(frame, **stored).columns == made.columns
    assert not Panel(table(union=[off] * 6), **stored).treatment.any()


def test_one_unit_need_not_vary():
    assert panel(table(union=[1] * 6).query("nr == 13")).treatment.all()


def test_yes_and_no_are_outcomes():
    made = panel(table(wage=["yes", "no", True, False, None, "NA"]))
    assert_array_equal(made.outcome, [0, 0, 1, NAN, 1, NAN])


def test_exposure_may_be_blank_with_the_outcome():
    made = panel(table(weeks=[1, 2, 3, 4, NAN, 6]), exposure="weeks")
    assert_array_equal(made.exposure, [4, 2, 3, 6, 1, NAN])


def test_select_equals_a_panel_of_those_rows():
    whole = panel(covariates="hours")
    assert len(whole.keys) == 3
    part = pickle.loads(pickle.dumps(whole.select(["100", 13])))
    expected = panel(table().query("nr != 2"), covariates="hours")
    pd.testing.assert_frame_equal(part.frame, expected.frame)
    for name in ("order", "starts", "units", "keys", "clock", "treatment", "outcome"):
        assert_array_equal(getattr(part, name), getattr(expected, name))
    assert_array_equal(part.covariates["hours"], expected.covariates["hours"])
    with pytest.raises(PanelError, match="no unit '5'"):
        whole.select(5)


def test_repr_summarises():
    text = repr(panel(covariates=["hours", "region"]))
    for fact in ("3 units", "6 rows", "1 to 3 periods", "60.0% treated", "3 categories, 1 blank"):
        assert fact in text


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"outcome": "Wages"}, "Did you mean 'wage'"),
        ({}, {"covariates": ["nr"]}, "both the unit and a covariate"),
        ({}, {"outcome": "union"}, "both the treatment and the outcome"),
        ({}, {"covariates": ["hours", "hours"]}, "twice"),
        ({}, {"treated": "drug"}, "not a label"),
        ({"union": ["a"] * 6}, {"treated": 1}, "not a label"),
        ({"union": [0] * 6}, {}, "never varies.*treated=1"),
        ({"union": list("ababab")}, {}, "treated="),
        ({"union": [0, 1, 0, 2, 1, 1]}, {}, "'2' in row 13.*two values"),
        ({"nr": [1, 2, None, 4, 5, 6]}, {}, "'nr' is blank in row 12"),
        ({"nr": list("ab def")}, {}, "'nr' is blank in row 12"),
        ({"nr": [[1]] * 6}, {}, "one value in each cell"),
        ({"year": [1, 2, 3, None, 5, 6]}, {}, "'year' is blank in row 13"),
        ({"year": [1, 2, 3, 4, 5, 1]}, {}, r"row 15 \(nr 13, year 1\) repeats .* row 10"),
        ({"wage": [1, 2, np.inf, 4, 5, 6]}, {}, "'wage' holds 'inf' in row 12"),
        ({"wage": [1, 2, 3, "no", 5, 6]}, {}, "'wage' holds 'no' in row 13"),
        ({"x": ["1", "2", "3", "4", "five", "6"]}, {"covariates": "x"}, "'five' in row 14"),
        ({"x": ["1,5", "2,5"] * 3}, {"covariates": "x"}, "'1,5' in row 10"),
        ({"x": [1, 0, 1, 1, 1, 1]}, {"exposure": "x"}, "row 11.*positive"),
        ({"x": [1, NAN, 1, 1, 1, 1]}, {"exposure": "x"}, "row 11.*needs its exposure"),
    ],
)
def test_bad_input_is_named(changes, options, message):
    with pytest.raises(PanelError, match=message):
        panel(table(**changes), **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (table().iloc[:0], "no rows"),
        (table().rename(columns={"hours": "wage"}), "Two columns"),
        ("wages.csv", "read_panel"),
        (np.zeros((3, 4)), "ndarray"),
    ],
)
def test_bad_tables_are_named(data, message):
    with pytest.raises(PanelError, match=message):
        panel(data)


def test_limits_are_exact():
    def long(rows, levels=1, copies=1):
        words = np.char.add("level ", (np.arange(rows) % levels).astype(str))
        covariates = {f"x{i}": pd.Categorical(words) for i in range(copies)}
        frame = pd.DataFrame({"nr": 1, "year": range(rows), "union": 0, "wage": 0} | covariates)
        return panel(frame, covariates=list(covariates))

    assert len(long(limits.MAX_PERIODS, limits.MAX_LEVELS, 10)) == 10_000
    with pytest.raises(PanelError, match="10,001 rows"):
        long(limits.MAX_PERIODS + 1)
    with pytest.raises(PanelError, match="201 categories"):
        long(300, limits.MAX_LEVELS + 1)
    with pytest.raises(PanelError, match="2,200 columns"):
        long(300, limits.MAX_LEVELS, 11)
