"""Run the notebooks and store their outputs: ``python notebooks/execute.py [NOTEBOOK ...]``."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """The notebook with fresh outputs, from a new kernel. A cell that fails raises its error."""
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    # Importing Pyro makes tqdm ask for ipywidgets, which no notebook here uses.
    return client.execute(env={**os.environ, "PYTHONWARNINGS": "ignore:IProgress not found"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    for path in parser.parse_args().notebooks:
        nbformat.write(execute(nbformat.read(path, as_version=4)), path)
        print(path.name)


if __name__ == "__main__":
    main()
