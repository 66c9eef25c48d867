"""Run the notebooks and store their outputs: ``python notebooks/execute.py [NOTEBOOK ...]``."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path, first: str = "") -> nbformat.NotebookNode:
    """The notebook with fresh outputs, from a new kernel. A cell that fails raises its error.

    Any ``first`` code becomes a cell before the others.
    """
    notebook = nbformat.read(path, as_version=4)
    if first:
        notebook.cells.insert(0, nbformat.v4.new_code_cell(first))
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    # Importing Pyro makes tqdm ask for ipywidgets, which no notebook here uses.
    return client.execute(env={**os.environ, "PYTHONWARNINGS": "ignore:IProgress not found"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    for path in parser.parse_args().notebooks:
        nbformat.write(execute(path), path)
        print(path.name)


if __name__ == "__main__":
    main()
