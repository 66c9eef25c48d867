"""Every notebook runs at a small size, and is stored with clean outputs."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "notebooks" / "execute.py"))
each_notebook = pytest.mark.parametrize("path", SCRIPT["NOTEBOOKS"], ids=lambda path: path.stem)
#: A step takes as long on a tiny panel as on a large one, so the kernel takes only a few.
FEW_STEPS = """
from cdvae_pyro.estimators import cdvae, mixed
from cdvae_pyro.inference import stopping, training

cdvae.PACE = cdvae.SLOW_PACE = mixed.PACE = stopping.Pace(8, 200, 0.02)
training.MOST_PHASES = 2
"""


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_runs_small_and_draws_what_is_stored(path, monkeypatch):
    monkeypatch.setenv("CDVAE_NOTEBOOK_SIZE", "small")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    found = SCRIPT["execute"](path, FEW_STEPS)
    assert pictures(found) == pictures(nbformat.read(path, as_version=4)) > 0


@each_notebook
def test_is_stored_as_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(?<!\S)/\w+/", text), "an output shows a path"
    assert path.stat().st_size < 600_000
