"""A saved fit as a :class:`Fit` again."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from cdvae_pyro.atomic import expanded
from cdvae_pyro.errors import StorageError
from cdvae_pyro.estimators.cdvae import CDVAE
from cdvae_pyro.estimators.fit import Fit
from cdvae_pyro.estimators.mixed import MixedEffects
from cdvae_pyro.estimators.parts import built, restored
from cdvae_pyro.inference.ensemble import Blueprint, Ensemble, Parts
from cdvae_pyro.precision import in_float32
from cdvae_pyro.seeding import seeded
from cdvae_pyro.storage import schema

ESTIMATORS = {"CDVAE": CDVAE, "MixedEffects": MixedEffects}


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
    path = expanded(path)
    try:
        return _rebuild(schema.read(path), parts)
    except StorageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        suspects = "the classes passed to load" if parts else "this release of cdvae_pyro"
        cause = " ".join(str(error).split())[:300]
        raise StorageError(
            f"{str(path)!r} does not match {suspects} ({type(error).__name__}: {cause})."
        ) from error


def _rebuild(saved: schema.Saved, own: Mapping[str, Any]) -> Fit:
    def ensemble(state: dict[str, Tensor]) -> Ensemble:
        members = blueprint.build(len(state["model.propensity.staying"]))
        members.load_state_dict(state)
        return members.eval()

    with seeded(0):  # Building draws initial weights, which must not move the user's generator.
        settings = restored(saved.settings, own)
        parts = {key: settings[key] if p.own else built(p) for key, p in saved.parts.items()}
        blueprint = Blueprint(
            saved.encoding, saved.architecture, saved.transition, Parts(**parts), saved.lasting
        )
        members, samples = ensemble(saved.parameters), saved.samples and ensemble(saved.samples)
        estimator = ESTIMATORS[saved.estimator](**settings)
    history, learned = pd.DataFrame(saved.history).rename_axis("step"), (saved.roots, saved.support)
    return Fit(estimator, blueprint, members, *learned, history, saved.run, samples or None)
