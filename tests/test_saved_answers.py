"""Fits saved in every format still give the answers that were recorded with them."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FIXTURES = Path(__file__).parent / "fixtures"
CASES = runpy.run_path(str(FIXTURES / "cases.py"))


def departures(fit, recorded):
    """The names of the answers that are further from the record than chance and rounding allow."""
    found = CASES["answers"](fit, pd.read_csv(recorded.with_name("rows.csv")), seed=0)
    expected = {name: np.array(pair) for name, pair in json.loads(recorded.read_text()).items()}
    assert found.keys() == expected.keys()
    return {
        name
        for name, (value, error) in expected.items()
        if not np.allclose(found[name], value, rtol=1e-3, atol=1e-4 + 6 * error)
    }


@pytest.mark.parametrize("case", CASES["CASES"])
def test_a_format_1_fit_gives_its_recorded_answers(case):
    saved = FIXTURES / "format-1" / f"{case}.safetensors"
    assert departures(CASES["opened"](saved), saved.with_suffix(".json")) == set()
