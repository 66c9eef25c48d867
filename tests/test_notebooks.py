"""Every notebook runs at a small size, and is stored with clean outputs."""

import re
import runpy
from copy import deepcopy
from itertools import islice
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
%reset -f
"""


@pytest.fixture(scope="module")
def small_runs():
    """Each notebook's cells, run in turn by one kernel, since its imports take as long as a run."""
    own = {path: nbformat.read(path, as_version=4).cells for path in SCRIPT["NOTEBOOKS"]}
    whole = nbformat.v4.new_notebook()
    for path, cells in own.items():
        whole.cells += [nbformat.v4.new_code_cell(f"# {path.name}{FEW_STEPS}"), *cells]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDVAE_NOTEBOOK_SIZE", "small")
        patch.delenv("MPLBACKEND", raising=False)
        found = iter(SCRIPT["execute"](deepcopy(whole)).cells)
    return {path: list(islice(found, 1, 1 + len(cells))) for path, cells in own.items()}


def outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def pictures(cells):
    return sum("image/png" in output.get("data", {}) for output in outputs(cells))


@each_notebook
def test_runs_small_and_draws_what_is_stored(path, small_runs):
    assert pictures(small_runs[path]) == pictures(nbformat.read(path, as_version=4).cells) > 0


@each_notebook
def test_is_stored_as_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    for output in outputs(notebook.cells):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(?<!\S)/\w+/", text), "an output shows a path"
    assert path.stat().st_size < 600_000
