"""Generated tables and files give a sound panel or one of the library's own errors."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cdvae_pyro.data.reading import read_panel
from cdvae_pyro.errors import PanelError
from cdvae_pyro.panel.panel import Panel

ROLES = {"unit": "id", "time": "t", "treatment": "w", "outcome": "y", "covariates": ["x"]}
SOUND = {"id": [1, 1, 2, 2], "t": [1, 2, 1, 3], "w": [0, 1, 1, 0], "y": [0.5] * 4, "x": [1, 2] * 2}
seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

PIECES = [*"0129.,-/: %$e()\"'\n;q", "2020", "12", "31", "Jan", "NA", "yes", "wave ", "é", "inf"]
words = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=4)
KINDS = [
    words,
    st.integers(),
    st.floats(),
    st.booleans(),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.times(),
    st.decimals(allow_nan=False),
    st.complex_numbers(),
    st.binary(max_size=3),
    st.tuples(st.integers(0, 2), words),
    st.lists(st.integers(), max_size=2),
]
columns = st.sampled_from([*KINDS, st.one_of(KINDS)]).flatmap(
    lambda kind: (
        st.lists(kind, min_size=4, max_size=4) | st.lists(kind | st.none(), min_size=4, max_size=4)
    )
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


def assert_sound_or_refused(make, source):
    try:
        panel = make(source, **ROLES)
    except PanelError as error:
        assert "\n" not in str(error)
        return
    assert sorted(panel.order) == list(range(len(panel.frame)))
    assert len(set(panel.keys)) == panel.n_units
    for clock in np.split(panel.clock, panel.starts[1:-1]):
        assert np.isfinite(clock).all()
        assert (np.diff(clock) > 0).all()
    assert set(panel.treatment[~np.isnan(panel.treatment)]) <= {0, 1}
    assert not np.isinf(panel.outcome).any()
    assert panel.select(panel.units[:1]).where(0) == panel.where(0)
    assert f"{len(panel)} rows" in repr(panel)
    assert panel.future_times(2, 1.0)[0].shape == (panel.n_units, 2)


@seeded
@given(st.sampled_from(list(SOUND)), columns, st.sampled_from(["object", "inferred", "category"]))
def test_any_column(name, values, dtype):
    column = pd.Series(values, dtype=object)
    try:
        column = column if dtype == "object" else column.infer_objects()
        column = column.astype("category") if dtype == "category" else column
    except TypeError, ValueError, OverflowError:
        column = pd.Series(values, dtype=object)
    assert_sound_or_refused(Panel, pd.DataFrame(SOUND | {name: column}))


@seeded
@given(st.sampled_from(list(SOUND)), st.lists(words, min_size=4, max_size=4), st.integers(1, 4))
def test_any_cells_in_a_file(folder, name, values, count):
    frame = pd.DataFrame(SOUND | {name: values[:count] + SOUND[name][count:]})
    frame.to_csv(folder / "cells.csv", sep=";", index=False)
    assert_sound_or_refused(read_panel, folder / "cells.csv")


@pytest.mark.parametrize("suffix", ["csv", "excel", "parquet", "stata"])
def test_damaged_files(folder, suffix):
    buffer = io.BytesIO()
    getattr(pd.DataFrame(SOUND), f"to_{suffix}")(buffer)
    data = buffer.getvalue()
    path = folder / f"damaged.{'dta' if suffix == 'stata' else suffix}"

    @settings(seeded, max_examples=seeded.max_examples // 3)
    @given(st.integers(0, len(data)), st.integers(0, 8), st.binary(max_size=4))
    def check(start, length, inserted):
        path.write_bytes(data[:start] + inserted + data[start + length :])
        assert_sound_or_refused(read_panel, path)

    check()


@settings(seeded, max_examples=seeded.max_examples // 2)
@given(
    outcomes=st.lists(st.floats(allow_infinity=False), min_size=3, max_size=3),
    town=st.sampled_from(["Köln", "Besançon", "Århus", "a;b", 'a "b"', "a\nb", "Œuf – 5 €"]),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Results, 2020\r\n\r\n", 'A 5" title\r\n']),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_dialect_gives_the_values_written(
    folder, outcomes, town, separator, mark, encoding, title, quoting
):
    outcomes = [0.5, *outcomes]
    written = [repr(outcome).replace(".", mark) for outcome in outcomes]
    frame = pd.DataFrame(SOUND | {"y": written, "x": town})
    text = title + frame.to_csv(sep=separator, quoting=quoting, index=False)
    (folder / "dialect.csv").write_bytes(text.encode(encoding))
    panel = read_panel(folder / "dialect.csv", **ROLES)
    assert_array_equal(panel.outcome, outcomes)
    assert list(panel.covariates["x"]) == [town] * 4
