"""A safetensors file with a format version, a JSON description and a checksum of every byte."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cdvae_pyro.atomic import written_whole
from cdvae_pyro.errors import StorageError
from cdvae_pyro.version import __version__

#: Raised whenever an older release would misread the file.
FORMAT = 2
#: Stands in for the checksum while that is computed.
_BLANK = "0" * 64


def write(path: Path, description: Any, tensors: dict[str, Tensor]) -> None:
    """Write the file whole, or not at all."""
    header = {
        "cdvae_pyro": __version__,
        "format_version": str(FORMAT),
        "sha256": _BLANK,
        "fit": json.dumps(description, separators=(",", ":")),
    }
    data = safetensors.torch.save(tensors, header)
    with written_whole(path) as file:
        file.write(_with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest()))


def read(path: Path) -> tuple[Any, dict[str, Tensor], int]:
    """The description, the tensors and the format of a file that is intact and not too new."""
    name = repr(str(path))
    if not path.is_file():
        raise StorageError(f"There is no file {name}.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
        if "cdvae_pyro" not in header:
            raise StorageError(f"{name} is not a saved fit: Fit.save did not write it.")
        version = header.get("format_version", "")
        if version.isdecimal() and int(version) > FORMAT:
            raise StorageError(
                f"{name} was saved by a newer cdvae_pyro ({header['cdvae_pyro']}, format "
                f"{version}). This one ({__version__}) reads format {FORMAT}; upgrade it."
            )
        data = path.read_bytes()
    except SafetensorError as error:
        raise StorageError(f"{name} is damaged, or is not a saved fit ({error}).") from error
    except OSError as error:
        raise StorageError(f"{name} cannot be read: {error.strerror or error}.") from error
    checksum = header.get("sha256", "")
    if hashlib.sha256(_with_checksum(data, checksum, _BLANK)).hexdigest() != checksum:
        raise StorageError(f"{name} is damaged: its checksum is wrong. Copy it again, or refit.")
    return json.loads(header["fit"]), safetensors.torch.load(data), int(version)


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    # Quotes within the header's values are escaped, so only the key itself can match.
    return data.replace(f'"sha256":"{old}"'.encode(), f'"sha256":"{new}"'.encode(), 1)
