"""The library's objects as JSON and tensors, and back.

A file names classes only by their keys in :data:`CLASSES`, so it can import and run nothing.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cdvae_pyro.data.columns import Columns
from cdvae_pyro.data.tensors.coding import Covariate
from cdvae_pyro.data.tensors.encoding import Calendar, Encoding
from cdvae_pyro.data.tensors.features import Features
from cdvae_pyro.data.tensors.scaling import OutcomeScale
from cdvae_pyro.errors import StorageError
from cdvae_pyro.guides.encoder import RecurrentEncoder
from cdvae_pyro.inference.schedules import SCHEDULES
from cdvae_pyro.inference.weights import WEIGHTINGS
from cdvae_pyro.likelihoods import LIKELIHOODS
from cdvae_pyro.models.dynamics import Domain, Dynamics
from cdvae_pyro.models.heads import MLPHeads
from cdvae_pyro.models.latent import LATENTS
from cdvae_pyro.models.mixed import Priors
from cdvae_pyro.models.priors import PRIORS
from cdvae_pyro.results.diagnosis.findings import Finding
from cdvae_pyro.results.fit import Run
from cdvae_pyro.results.support import CommonSupport

_LEARNED = (
    Calendar, Columns, CommonSupport, Covariate, Domain, Dynamics, Encoding, Features, Finding,
    OutcomeScale, Run,
)  # fmt: skip
_PARTS: tuple[Any, ...] = (
    *LIKELIHOODS.values(), *PRIORS.values(), *LATENTS.values(), *WEIGHTINGS.values(),
    *SCHEDULES.values(), MLPHeads, RecurrentEncoder, Priors,
)  # fmt: skip
#: Every class that a file may name.
CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*_LEARNED, *_PARTS)}


def is_plain(value: object) -> bool:
    """Whether a value is a number, a text, None or a sequence of them."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float | np.number | np.bool_)


def is_built_in(value: object) -> bool:
    """Whether a value's class is one of :data:`CLASSES`, and not just a namesake or a subclass."""
    return CLASSES.get(type(value).__name__) is type(value)


def arguments(value: Any) -> dict[str, Any]:
    """What a built-in class is constructed from: its fields, or the arguments it keeps."""
    if is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in fields(value) if f.init}
    return accepted(type(value), vars(value))


def accepted(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a class's constructor takes."""
    return {name: settings[name] for name in inspect.signature(kind).parameters if name in settings}


@dataclass
class Packer:
    """Turns values into JSON, keeping their tensors aside under the names that the JSON gives."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def pack(self, value: Any, name: str) -> Any:
        """A value as JSON. ``name`` is its dotted path within the fit."""
        match value:
            case np.generic():
                return self.pack(value.item(), name)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | str() | int() | float():
                return value
            case tuple() | list():
                return [self.pack(item, f"{name}.{i}") for i, item in enumerate(value)]
            case Mapping():
                return {"mapping": self._pack_each(value, name)}
            case Tensor():
                # Products round differently in another memory layout, so the layout is kept.
                order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
                laid_out = value.detach().cpu().permute(order)
                self.tensors[name] = laid_out.clone(memory_format=torch.contiguous_format)
                return {"tensor": name, "axes": np.argsort(order).tolist()}
            case pd.DataFrame():
                columns = {
                    str(key): torch.tensor(c.to_numpy(copy=True)) for key, c in value.items()
                }
                return {"table": self._pack_each(columns, name), "index": value.index.name}
            case _ if is_built_in(value):
                packed = self._pack_each(arguments(value), name)
                return {"class": type(value).__name__, "arguments": packed}
        raise StorageError(f"The fit cannot be saved, as its {name} is a {type(value).__name__}.")

    def unpack(self, packed: Any) -> Any:
        """The inverse of :meth:`pack`. Sequences come back as tuples."""
        match packed:
            case list():
                return tuple(map(self.unpack, packed))
            case {"float": text}:
                return float(text)
            case {"mapping": items}:
                return self._unpack_each(items)
            case {"tensor": name, "axes": axes}:
                return self.tensors[name].clone().permute(axes)
            case {"table": items, "index": index}:
                columns = {key: c.numpy() for key, c in self._unpack_each(items).items()}
                return pd.DataFrame(columns).rename_axis(index)
            case {"class": name, "arguments": items}:
                return CLASSES[name](**self._unpack_each(items))
        return packed

    def _pack_each(self, items: Mapping[str, Any], name: str) -> dict[str, Any]:
        return {key: self.pack(item, f"{name}.{key}") for key, item in items.items()}

    def _unpack_each(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.unpack(item) for key, item in items.items()}
