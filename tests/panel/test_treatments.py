"""Arms, doses and lists of treatments, as a panel reads them."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import cdvae_pyro as cp

ROLES = {"unit": "unit", "time": "time", "outcome": "y"}


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "unit": [1, 1, 2, 2, 3, 3],
            "time": [0, 1] * 3,
            "y": np.arange(6.0),
            "diet": ["N", "F", " f", None, "None", "N"],
            "code": [10, 2, 2, 1, 10, 1],
            "mg": [0, 2.5, None, 10, 0, 5],
            "aid": ["yes", "no", "no", "yes", "", "no"],
        }
    )


def test_arms_are_sorted_with_the_reference_first(frame):
    panel = cp.Panel(frame, **ROLES, treatment=cp.Arms("diet", reference="none"))
    assert panel.arms == ("None", "F", "N")
    assert_array_equal(panel.treatment, [2, 1, 1, np.nan, 0, 2])
    assert cp.Panel(frame, **ROLES, treatment=cp.Arms("code")).arms == ("1", "2", "10")
    frame["code"] = pd.Categorical(frame.code, [10, 7, 1, 2])
    assert cp.Panel(frame, **ROLES, treatment=cp.Arms("code")).arms == ("10", "1", "2")


def test_several_treatments_are_columns_and_a_row_needs_them_all(frame):
    panel = cp.Panel(frame, **ROLES, treatment=["aid", cp.Dose("mg")])
    assert_array_equal(panel.treatment.T, [[1, 0, 0, 1, np.nan, 0], frame.mg])
    assert_array_equal(panel.complete, [1, 1, 0, 1, 0, 1])
    assert "aid (yes against no" in repr(panel) and "mg (a dose from 0 to 10" in repr(panel)
    assert_array_equal(cp.Panel(frame, **asdict(panel.columns)).treatment, panel.treatment)
    assert_array_equal(panel.select(2).treatment, panel.treatment[2:4])


def test_a_file_gives_the_panel_of_its_frame(frame, tmp_path):
    roles = ROLES | {"treatment": [cp.Arms("diet"), cp.Dose("mg"), "aid"]}
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    read, given = cp.read_panel(tmp_path / "a.csv", **roles), cp.Panel(frame, **roles)
    assert read.labels == given.labels
    assert_array_equal(read.treatment, given.treatment)


def test_stata_labels_name_arms_and_leave_doses_alone(frame, tmp_path):
    labels = {"code": {1: "low", 2: "mid", 10: "high"}, "dose": {1: "a", 2: "b", 10: "c"}}
    frame.assign(dose=frame.code).to_stata(tmp_path / "a.dta", value_labels=labels)
    panel = cp.read_panel(tmp_path / "a.dta", **ROLES, treatment=[cp.Arms("code"), cp.Dose("dose")])
    assert panel.arms == ("low", "mid", "high")
    assert_array_equal(panel.treatment[:, 1], frame.code)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"treatment": "code"}, r"Arms\('code'\).*Dose\('code'\)"),
        ({"treatment": cp.Arms("diet", reference="Z")}, "'Z' is not an arm.*'F', 'N', 'None'"),
        ({"treatment": cp.Dose("diet")}, "holds 'None' in row 4.*not a number"),
        ({"treatment": [cp.Arms("diet"), cp.Arms("code"), cp.Dose("mg"), "aid"]}, "54.*is 27"),
        ({"treatment": ["aid", cp.Dose("aid")]}, "listed twice"),
        ({"treatment": []}, "no column"),
        ({"treatment": cp.Arms("diet"), "treated": "F"}, "reference="),
        ({"treatment": cp.Dose("mg"), "covariates": ["mg"]}, "one role"),
    ],
)
def test_what_cannot_be_read_says_what_to_write(roles, message, frame):
    with pytest.raises(cp.PanelError, match=message):
        cp.Panel(frame, **ROLES, **roles)


def test_an_arm_is_one_however_it_is_typed(frame):
    typed = ["low fat", "Low\xa0fat.", "\uff4cow  fat", "caf\xe9", "cafe\u0301", "caf\xe9"]
    panel = cp.Panel(frame.assign(diet=typed), **ROLES, treatment=cp.Arms("diet"))
    assert_array_equal(panel.treatment, [1, 1, 1, 0, 0, 0])


def test_doses_too_close_for_their_size_are_refused(frame):
    with pytest.raises(cp.PanelError, match="Subtract a constant from them, such as 1000000000"):
        cp.Panel(frame.assign(mg=1e9 + frame.mg), **ROLES, treatment=cp.Dose("mg"))
