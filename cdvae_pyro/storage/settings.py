"""An estimator's settings, among which may be classes of the user's that no file can hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from cdvae_pyro.errors import StorageError
from cdvae_pyro.estimators import CDVAE, MixedEffects
from cdvae_pyro.estimators.base import Estimator
from cdvae_pyro.inference.weights import Weighting
from cdvae_pyro.storage.values import accepted, arguments, is_built_in, is_plain

ESTIMATORS: dict[str, type[Estimator]] = {kind.__name__: kind for kind in (CDVAE, MixedEffects)}
#: Parts that only training uses, and that a loaded fit can therefore do without.
TRAINING_ONLY = ("weighting", "kl_schedule")


@dataclass(frozen=True, repr=False)
class LeftOut(Weighting):
    """Stands in for a user's weighting or schedule, and refuses to train."""

    setting: str = ""
    name: str = ""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StorageError(
            f"To fit again with these settings, pass your own {self.name} to load, as "
            f"{self.setting}=."
        )

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


def describe(estimator: Estimator) -> dict[str, Any]:
    """An estimator's class, its built-in settings, and what identifies each part of the user's."""
    kind = type(estimator).__name__
    if ESTIMATORS.get(kind) is not type(estimator):
        raise StorageError(f"Only fits of {' and '.join(ESTIMATORS)} can be saved, not of {kind}.")
    given = arguments(estimator)
    settings = {key: part for key, part in given.items() if is_plain(part) or is_built_in(part)}
    own = {key: _identify(part) for key, part in given.items() if key not in settings}
    return {"kind": kind, "settings": settings, "own": own}


def restore(described: Mapping[str, Any], parts: Mapping[str, Any]) -> Estimator:
    """The estimator that was described, with the user's ``parts`` put back."""
    own = described["own"]
    if unused := sorted(parts.keys() - own.keys()):
        wanted = f"only {', '.join(f'{key}=' for key in own)}" if own else "no keywords"
        raise StorageError(f"This fit has no {unused[0]} of your own; load needs {wanted}.")
    if missing := [key for key in own if key not in parts and key not in TRAINING_ONLY]:
        call = ", ".join(f"{key}={own[key]['name']}" for key in missing)
        raise StorageError(
            f"This fit uses your own {' and '.join(missing)}, and a saved fit holds no code. "
            f"Open it in Python with load(path, {call})."
        )
    restored: dict[str, Any] = {
        key: _matching(key, parts[key], **was) if key in parts else LeftOut(None, key, was["name"])
        for key, was in own.items()
    }
    return ESTIMATORS[described["kind"]](**described["settings"], **restored)


def _identify(part: object) -> dict[str, Any]:
    """A part's name and its plain attributes, such as a quantile, which change its answers."""
    if isinstance(part, LeftOut):
        return {"name": part.name, "attributes": {}}
    attributes = {
        key: value
        for key, value in getattr(part, "__dict__", {}).items()
        if is_plain(value) and not key.startswith("_") and key != "training"
    }
    return {"name": getattr(part, "__name__", type(part).__name__), "attributes": attributes}


def _matching(setting: str, part: Any, name: str, attributes: Mapping[str, Any]) -> Any:
    """An instance like the one that was fitted, from the instance or the class given."""
    if (given := _identify(part)["name"]) != name:
        raise StorageError(f"This fit was made with the {setting} {name}, not {given}.")
    if isinstance(part, type):
        try:
            part = part(**accepted(part, attributes))
        except TypeError as error:
            raise StorageError(f"Pass an instance of {name}, as {setting}=: {error}.") from error
    for key, saved in attributes.items():
        found = _as_tuples(getattr(part, key, None))
        if found != saved and repr(found) != repr(saved):  # NaN is only like itself in print
            raise StorageError(f"This fit's {name} had {key}={saved!r}, but yours has {found!r}.")
    return part


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else value
