"""Settings and parts as plain data. Some may be a user's classes, which no file holds."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from cdvae_pyro.errors import StorageError
from cdvae_pyro.guides.encoder import RecurrentEncoder
from cdvae_pyro.inference.schedules import SCHEDULES
from cdvae_pyro.inference.weights import WEIGHTINGS, Weighting
from cdvae_pyro.likelihoods.families import LIKELIHOODS
from cdvae_pyro.models.heads import MLPHeads
from cdvae_pyro.models.latent import LATENTS
from cdvae_pyro.models.priors import PRIORS, Priors
from cdvae_pyro.storage.schema import Part

_NAMED: tuple[Mapping[str, Any], ...] = (LIKELIHOODS, PRIORS, LATENTS, WEIGHTINGS, SCHEDULES)
_CLASSES = [MLPHeads, RecurrentEncoder, Priors, *(c for named in _NAMED for c in named.values())]
#: Every class that a file may name. It can therefore import and run nothing.
BUILT_IN: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES}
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


def described(value: Any) -> Any:
    """A plain setting as it is, and anything else as a :class:`Part`."""
    if _is_plain(value):
        return value
    if isinstance(value, LeftOut):
        return Part(value.name, {}, own=True)
    name = getattr(value, "__name__", type(value).__name__)
    attributes = getattr(value, "__dict__", {})
    if BUILT_IN.get(name) is type(value):
        return Part(name, _accepted(type(value), attributes), own=False)
    # Plain attributes, such as a quantile, change a part's answers.
    public = {key: item for key, item in attributes.items() if key[0] != "_" and key != "training"}
    return Part(name, {k: v for k, v in public.items() if _is_plain(v)}, own=True)


def built(part: Part) -> Any:
    """The built-in object that a part describes."""
    return BUILT_IN[part.name](**{key: _as_tuples(item) for key, item in part.attributes.items()})


def restored(settings: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were :func:`described`, with the user's ``parts`` put back."""
    own = {key: part for key, part in settings.items() if isinstance(part, Part) and part.own}
    if unused := sorted(parts.keys() - own.keys()):
        wanted = f"only {', '.join(f'{key}=' for key in own)}" if own else "no keywords"
        raise StorageError(f"This fit has no {unused[0]} of your own; load needs {wanted}.")
    if missing := [key for key in own if key not in parts and key not in TRAINING_ONLY]:
        call = ", ".join(f"{key}={own[key].name}" for key in missing)
        raise StorageError(
            f"This fit uses your own {' and '.join(missing)}, and a saved fit holds no code. "
            f"Open it in Python with load(path, {call})."
        )
    found = {k: built(v) if isinstance(v, Part) else v for k, v in settings.items() if k not in own}
    for key, was in own.items():
        found[key] = (
            _matching(key, parts[key], was) if key in parts else LeftOut(None, key, was.name)
        )
    return found


def _matching(setting: str, part: Any, was: Part) -> Any:
    """An instance like the one that was fitted, from the instance or the class given."""
    name, attributes = was.name, {key: _as_tuples(item) for key, item in was.attributes.items()}
    if (given := getattr(part, "__name__", type(part).__name__)) != name:
        raise StorageError(f"This fit was made with the {setting} {name}, not {given}.")
    if isinstance(part, type):
        try:
            part = part(**_accepted(part, attributes))
        except TypeError as error:
            raise StorageError(f"Pass an instance of {name}, as {setting}=: {error}.") from error
    for key, saved in attributes.items():
        found = _as_tuples(getattr(part, key, None))
        if found != saved and repr(found) != repr(saved):  # NaN is only like itself in print
            raise StorageError(f"This fit's {name} had {key}={saved!r}, but yours has {found!r}.")
    return part


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | np.number | np.bool_)


def _accepted(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in inspect.signature(kind).parameters if name in settings}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else value
