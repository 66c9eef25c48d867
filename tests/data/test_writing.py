import csv

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest

from cdvae_pyro.data.writing import write_table
from cdvae_pyro.errors import SettingError, StorageError

FRAME = pd.DataFrame(
    {
        "=id": ["=1+1", "-a", "@b", ' +c,"d"', "Zürich", None],
        "mixed": [-1, "-1", 2.5, "007", None, "a"],
        "day": pd.to_datetime(["2020-01-31"] * 5 + [None]),
        "mean": [-0.1 - 0.2, 1e-300, 2.5, np.nan, 4.5, 5.5],
    }
)


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".TSV", "\t")])
def test_text_stays_text_and_numbers_stay_numbers(tmp_path, suffix, separator):
    path = tmp_path / f"effects{suffix}"
    write_table(FRAME, path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        ids, mixed, days, means = zip(*csv.reader(file, delimiter=separator), strict=True)
    assert ids == ("'=id", "'=1+1", "'-a", "'@b", '\' +c,"d"', "Zürich", "")
    assert mixed == ("mixed", "-1", "'-1", "2.5", "007", "", "a")
    assert days[-2:] == ("2020-01-31", "")
    np.testing.assert_array_equal([float(mean or "nan") for mean in means[1:]], FRAME["mean"])
    assert list(tmp_path.iterdir()) == [path]


def test_plain_text_has_no_byte_order_mark(tmp_path):
    write_table(pd.DataFrame({"a": [1]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_bytes() == b'"a"\n1\n'


def test_parquet_keeps_text_as_it_is(tmp_path):
    write_table(FRAME, tmp_path / "a.parquet")
    back = pd.read_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(back.drop(columns="mixed"), FRAME.drop(columns="mixed"))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(table, file, options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "a.csv"
    path.write_text("old")
    monkeypatch.setattr(pyarrow.csv, "write_csv", fill_the_disk)
    with pytest.raises(StorageError, match="No space"):
        write_table(FRAME, path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(SettingError, match="must end in"):
        write_table(FRAME, tmp_path / "a.xlsx")
