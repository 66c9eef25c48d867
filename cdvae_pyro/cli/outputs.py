"""Making sure, before any work, that results can be written and that nothing is lost by it."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from cdvae_pyro.errors import StorageError


def check_free(outputs: Iterable[Path], inputs: Iterable[Path] = (), *, overwrite: bool) -> None:
    """Refuse outputs that are inputs, that exist unless ``overwrite``, or that cannot be made."""
    inputs = list(inputs)
    for path in outputs:
        name = repr(str(path))
        if any(_same(path, source) for source in inputs):
            raise StorageError(f"{name} is both read and written by this command. Rename one.")
        if path.is_dir():
            raise StorageError(f"{name} is a folder, so no file can take its name.")
        if os.path.lexists(path) and not overwrite:
            raise StorageError(f"{name} exists. Choose another --out, or pass --overwrite.")
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise StorageError(f"{name} cannot be made: {str(folder)!r} is not a writable folder.")


def with_folder(path: Path) -> Path:
    """The path, once its folder exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def unused(name: str) -> Path:
    """The first of ``name``, ``name-2``, ``name-3``, ... that does not exist."""
    paths = (Path(name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
