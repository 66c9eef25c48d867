import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from cdvae_pyro.data.reading import read_panel
from cdvae_pyro.errors import PanelError, SettingError
from cdvae_pyro.panel.panel import Panel

ROLES = {"unit": "shop id", "time": "day", "treatment": "promo", "outcome": "sales"}
FRAME = pd.DataFrame(
    {
        "shop id": ["007", "007", "012", "012"],
        "day": pd.to_datetime(["2020-02-01", "2020-02-15"] * 2),
        "promo": [0, 1, 1, 0],
        "sales": [1234.5, np.nan, -0.25, 8.0],
        "town": ["Zürich", "Zürich", "São Paulo", "São Paulo"],
    }
)
CLEAN = """shop id,day,promo,sales,town
007,2020-02-01,0,1234.5,Zürich
007,2020-02-15,1,,Zürich
012,2020-02-01,1,-0.25,São Paulo
012,2020-02-15,0,8,São Paulo
"""
GERMAN = """Umsätze; shop id und day

Shop ID ; DAY;Promo;Sales;Town;
007;01.02.2020;no;1.234,5;Zürich;
007;15.02.2020;YES;.;Zürich;
;;;;;
012;01.02.2020;yes;−0,25;São Paulo;
012;15.02.2020;No;8;São Paulo;

Source: the tills
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_panel(path, **ROLES | options)

    return read


def assert_clean(made):
    expected = Panel(FRAME, **ROLES, covariates="town")
    for name in ("units", "keys", "clock", "treatment", "outcome"):
        assert_array_equal(getattr(made, name), getattr(expected, name))
    assert made.covariates["town"].equals(expected.covariates["town"])


def rows(sales, separator=",", ids="12"):
    lines = [["shop id", "day", "promo", "sales"]]
    lines += [[ids[i % 2], str(i), str(i % 2), value] for i, value in enumerate(sales)]
    return "".join(separator.join(line) + "\n" for line in lines)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, content in sheets.items():
        sheet = book.create_sheet(title)
        for row in content:
            sheet.append(row)
    return book.save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n")),
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", " , ")),
        CLEAN.replace(",,", ",NA,").rstrip(),
        CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
        CLEAN.replace("2020-02-01", "2/1/2020").replace("2020-02-15", "2/15/2020"),
        CLEAN.replace(",0,", ",FALSE,").replace(",1,", ",TRUE,"),
        CLEAN.replace("shop id", '"shop\nid"').replace(",Zürich", ', "Zürich"'),
        CLEAN.replace("012,2020-02-01", "shop id,day,promo,sales,town\n012,2020-02-01"),
        CLEAN.replace("shop id", "Shop_ID").replace(",8,", ",８,"),
        "sep=,\n" + CLEAN,
    ],
    ids=lambda content: "",
)
def test_text_as_people_save_it(read, content):
    assert_clean(read(content, covariates="town"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.xlsx", lambda path: FRAME.to_excel(path, startrow=3, startcol=2, index=False)),
        ("a.xlsx", FRAME.set_index(["shop id", "day"]).to_excel),
        ("a.parquet", FRAME.rename(columns=str.upper).to_parquet),
        ("a.parquet", FRAME.set_index(["shop id", "day"]).to_parquet),
        ("a.xls", CLEAN.replace(",", "\t")),
        ("a.dta", FRAME.rename(columns={"shop id": "ShopId"}).to_stata),
    ],
    ids=["excel", "merged ids", "parquet", "parquet index", "text named xls", "stata"],
)
def test_other_formats(read, name, write):
    assert_clean(read(write, name, covariates="town"))


def test_notes_and_lines_tell_what_happened(read):
    made = read(GERMAN)
    notes = " ".join(made.notes)
    for fact in ("semicolons", "title rows", "first on line 6", "the tills", "decimal commas"):
        assert fact in notes
    assert made.frame.columns.tolist() == [*ROLES.values(), "Town"]
    assert made.select("012").where(0) == "line 7 (shop id 012, day 2020-02-01)"


@pytest.mark.parametrize(
    ("ids", "units"),
    [
        (["10", "9"], [9, 10]),
        (["10.0", "9.0"], [9, 10]),
        (["1 300", "９"], [9, 1300]),
        (["1.100", "1.200"], ["1.100", "1.200"]),
        (["007", "7"], ["7", "007"]),
        (["NA", "ZA"], ["NA", "ZA"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["9007199254740993", "9007199254740992"], [2**53, 2**53 + 1]),
    ],
)
def test_ids_lose_nothing(read, ids, units):
    assert read(rows(["1", "2"], ids=ids)).units.tolist() == units


@pytest.mark.parametrize(
    ("sales", "options", "expected"),
    [
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.234", "2"], {"decimal": ","}, [1234, 2]),
        (["1.234", "2"], {"decimal": "."}, [1.234, 2]),
        (["1 234,5", "1'000"], {}, [1234.5, 1000]),
        (["12,5 %", "7%"], {}, [0.125, 0.07]),
        (["−0,25", "−0,25"], {}, [-0.25, -0.25]),
        (["5-", "1E-3"], {}, [-5, 0.001]),
        (["0.30000000000000004", "1e308"], {}, [0.1 + 0.2, 1e308]),
    ],
)
def test_spellings_of_numbers(read, sales, options, expected):
    assert read(rows(sales, ";"), **options).outcome.tolist() == expected


def test_a_late_comma_is_seen(read):
    assert read(rows(["1.000"] * 1500 + ["2,5"], ";")).outcome.sum() == 1_500_002.5


def test_options_settle_dates_and_encodings(read):
    text = CLEAN.replace("2020-02-01", "01/02/2020").replace("2020-02-15", "02/03/2020")
    with pytest.raises(PanelError, match=r"'01/02/2020' in line 2.*dayfirst"):
        read(text)
    assert read(text, dayfirst=True).frame["day"].dt.month.tolist() == [2, 3, 2, 3]
    assert read(text, dayfirst=False).frame["day"].dt.month.tolist() == [1, 2, 1, 2]
    russian = rows(["1", "2"], ids="яю").encode("cp1251")
    assert read(russian, encoding="cp1251").units.tolist() == ["ю", "я"]
    with pytest.raises(SettingError):
        read(CLEAN, decimal=";")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (CLEAN.splitlines()[0], "no rows"),
        ("A title\n" + CLEAN.replace("sales", "sale"), "Did you mean 'sale'"),
        (CLEAN.replace("town", "sales"), "both named 'sales'"),
        (CLEAN.replace("-0.25", "closed"), "'sales' holds 'closed' in line 4"),
        (CLEAN.replace("Zürich", '"a\nb"').replace("-0.25", "x"), "'x' in line 6"),
        (GERMAN.replace(";8;", ";acht;"), "'acht' in line 8"),
        (CLEAN + "Total,2020-02-15,1,1242.25,\n", "line 6.*totals"),
        (CLEAN + ",,,1242.25,\n", "blank in line 6"),
        (CLEAN.replace("1234.5", "1,234.5"), "Line 2 has 6 cells"),
        (CLEAN.replace(",-0.25", ""), "Line 4 has 4 cells"),
        (CLEAN.replace(",Zürich", ',"Zürich', 1), "Line 2.*quotation"),
        (rows(["1.234", "2"], ";"), "'1.234' in line 2.*decimal="),
        (rows(["1,234", "2"], "\t"), "'1,234' in line 2.*decimal="),
        (rows(["1,5", "2,5", "3.5"], ";"), "'3.5' in line 4"),
        (rows(["5%", "5"]), "line 3.*one unit"),
        (rows(["1", "2"], ids=["1", "NA"]), "'shop id' is blank in line 3"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        (b"PK\x03\x04 cut short", "workbook"),
    ],
    ids=lambda value: "",
)
def test_what_is_unclear_is_named(read, content, message):
    with pytest.raises(PanelError, match=message):
        read(content)


def test_only_local_files_are_read(tmp_path):
    for path, message in [(tmp_path, "no file"), (f"file://{tmp_path}/a.csv", "Only local")]:
        with pytest.raises(PanelError, match=message):
            read_panel(path, **ROLES)


def test_workbook_sheets_and_cells(read):
    day = dt.date(2020, 1, 1)
    first = [list(ROLES.values()), [1, day, True, 1.234], [2, day, False, "2,5"]]
    second = [["A title"], *first, [3, day, True, "#DIV/0!"]]
    made = read(workbook(About=[["Sales"]], A=[*first, [3, day, True, "#N/A"]]), "a.xlsx")
    assert_array_equal(made.outcome, [1.234, 2.5, np.nan])
    assert made.units.tolist() == [1, 2, 3]
    assert "#N/A" in " ".join(made.notes)
    both = workbook(A=first, B=second)
    for sheet, message in [(None, "sheet="), ("C", "no sheet"), ("b", "'#DIV/0!' in row 5")]:
        with pytest.raises(PanelError, match=message):
            read(both, "a.xlsx", sheet=sheet)


def test_stata_value_labels(read):
    frame = pd.DataFrame({"shopid": [1, 2], "day": 1, "promo": [0, 1], "sales": 0.5})
    frame = frame.assign(size=[1, 2], age=[1, 2])
    labels = {"promo": {0: "off", 1: "on"}, "size": {1: "small", 2: "big"}, "age": {1: "new"}}

    def write(path):
        frame.to_stata(path, value_labels=labels)

    made = read(write, "a.dta", covariates=["size", "age"])
    assert list(made.covariates["size"]) == ["small", "big"]
    assert made.covariates["age"].tolist() == [1, 2]
    assert made.treatment.tolist() == [0, 1]
    assert read(write, "a.dta", treated="off").treatment.tolist() == [1, 0]
