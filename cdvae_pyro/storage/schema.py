"""What a saved fit consists of, and the way from that to a file and back."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from cdvae_pyro.errors import StorageError
from cdvae_pyro.models.architecture import Architecture, Plain
from cdvae_pyro.models.lasting import Lasting
from cdvae_pyro.models.transition import Transition
from cdvae_pyro.queries.diagnosis.findings import Run
from cdvae_pyro.queries.support import CommonSupport
from cdvae_pyro.storage import container, format_1
from cdvae_pyro.terms import Encoding

#: For each earlier format, the pure function that turns its contents into those of the next.
MIGRATIONS = {1: format_1.upgraded}


class Part(Plain, frozen=True):
    """A built-in class and its arguments, or the name and plain attributes of a user's ``own``."""

    name: str
    attributes: dict[str, Any]
    own: bool


class Saved(Plain, frozen=True):
    """A fit as plain data and tensors."""

    #: The class and the arguments that made the fit. They serve only to fit again.
    estimator: str
    settings: dict[str, Part | int | str | tuple[str, ...] | None]
    #: The model's replaceable modules, with the sizes that a setting such as ``"mlp"`` stood for.
    parts: dict[str, Part]
    encoding: Encoding
    architecture: Architecture
    transition: Transition
    lasting: Lasting | None
    support: CommonSupport
    run: Run
    history: dict[str, Tensor]
    roots: Tensor
    #: The state of the members and, after NUTS, of its draws.
    parameters: dict[str, Tensor]
    samples: dict[str, Tensor] | None


def write(path: Path, saved: Saved) -> None:
    """Write a fit in the current format."""
    tensors: dict[str, Tensor] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            raise StorageError(f"The fit cannot be saved, as it holds a {type(value).__name__}.")
        # Products round differently in another memory layout, so the layout is kept.
        name = str(len(tensors))
        order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        tensors[name] = value.detach().permute(order).clone(memory_format=torch.contiguous_format)
        return {"tensor": name, "axes": np.argsort(order).tolist()}

    container.write(path, msgspec.to_builtins(saved, enc_hook=plain), tensors)


def read(path: Path) -> Saved:
    """Read a fit of any format so far, and check it against the schema."""
    description, tensors, version = container.read(path)

    def whole(node: Any) -> Any:
        match node:
            case {"tensor": str(name), "axes": list(axes)}:
                return tensors[name].clone().permute(axes)
            case dict():
                return {key: whole(value) for key, value in node.items()}
        return list(map(whole, node)) if isinstance(node, list) else node

    contents = whole(description)
    for earlier in range(version, container.FORMAT):
        contents = MIGRATIONS[earlier](contents)
    return msgspec.convert(contents, Saved)
