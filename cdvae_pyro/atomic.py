"""Files that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cdvae_pyro.errors import StorageError


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Open a draft that replaces ``path`` only once the block has finished."""
    try:
        # A file in a private folder gets the usual permissions; a temporary file would not.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
            draft = Path(folder) / "draft"
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise StorageError(
            f"{str(path)!r} cannot be written: {error.strerror or error}."
        ) from error


def destination(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Where to write. A file that is already there is refused, unless ``overwrite``."""
    path = expanded(path)
    if os.path.lexists(path) and not overwrite:
        raise StorageError(f"{str(path)!r} exists. Pass overwrite=True to replace it.")
    return path


def expanded(path: str | os.PathLike[str]) -> Path:
    """A path with any ``~`` resolved."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on "~nobody")
