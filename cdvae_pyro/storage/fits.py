"""Saving a fit, and rebuilding it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdvae_pyro.errors import StorageError
from cdvae_pyro.inference.ensemble import Ensemble
from cdvae_pyro.inference.seeding import seeded
from cdvae_pyro.precision import in_float32
from cdvae_pyro.results.fit import Fit
from cdvae_pyro.storage import container, settings
from cdvae_pyro.storage.values import Packer, arguments


def save(fit: Fit, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a fit to one safetensors file, which appears whole or not at all.

    Parameters
    ----------
    overwrite : bool
        Whether to replace a file that is already there.

    Raises
    ------
    StorageError
        If the file exists or cannot be written.
    """
    path = destination(path, overwrite=overwrite)
    values = arguments(fit) | {"estimator": settings.describe(fit.estimator)}
    ensembles = {
        name: {"members": value.model.members, "state": value.state_dict()}
        for name, value in values.items()
        if isinstance(value, Ensemble)
    }
    values = {name: value for name, value in values.items() if name not in ensembles}
    packer = Packer()
    description = packer.pack({"values": values, "ensembles": ensembles}, "fit")
    container.write(path, description, packer.tensors)


@in_float32()
def load(path: str | os.PathLike[str], **parts: Any) -> Fit:
    """Open a fit that :meth:`Fit.save` wrote. Nothing that the file names is imported or run.

    Parameters
    ----------
    **parts
        Your own ``likelihood``, ``prior``, ``heads``, ``guide`` or ``latent``, if the fit used
        any, each as an instance or a class. Your own ``weighting`` or ``kl_schedule`` is needed
        only to train again with ``fit.estimator``.

    Raises
    ------
    StorageError
        If the file is missing, damaged or from a newer release, or a part is missing or wrong.

    Examples
    --------
    >>> fit = cp.load("fit.safetensors", likelihood=Laplace)
    """
    path = _local(path)
    description, tensors = container.read(path)
    try:
        return _rebuild(Packer(tensors).unpack(description), parts)
    except StorageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        suspects = "the classes passed to load" if parts else "this release of cdvae_pyro"
        cause = " ".join(str(error).split())[:300]
        raise StorageError(
            f"{str(path)!r} does not match {suspects} ({type(error).__name__}: {cause})."
        ) from error


def destination(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Where to write. A file that is already there is refused, unless ``overwrite``."""
    path = _local(path)
    if os.path.lexists(path) and not overwrite:
        raise StorageError(f"{str(path)!r} exists. Pass overwrite=True to replace it.")
    return path


def _rebuild(saved: Mapping[str, Any], parts: Mapping[str, Any]) -> Fit:
    values = dict(saved["values"])
    with seeded(0):  # Building draws initial weights, which must not move the user's generator.
        values["estimator"] = estimator = settings.restore(values["estimator"], parts)
        for name, learned in saved["ensembles"].items():
            ensemble = estimator.build(values["encoding"], learned["members"])
            ensemble.load_state_dict(learned["state"])
            values[name] = ensemble.eval()
    return Fit(**values)


def _local(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on "~nobody")
