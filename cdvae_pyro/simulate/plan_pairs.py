"""Pairs of fixed treatment plans."""

import numpy as np
from numpy.typing import ArrayLike

from cdvae_pyro.errors import SettingError


def paired_plans(plan: ArrayLike, versus: ArrayLike, units: int) -> np.ndarray:
    """Check two plans, each ``[step]`` or ``[unit, step]``, and return ``[2, unit, step]``."""
    plans = {"plan": np.asarray(plan), "versus": np.asarray(versus)}
    for name, given in plans.items():
        shaped = given.ndim > 0 and given.size > 0 and given.shape[:-1] in ((), (units,))
        if not (shaped and np.isin(given, (0, 1)).all()):
            raise SettingError(f"{name} must hold 0s and 1s, as [step] or [{units} units, step].")
    steps = plans["plan"].shape[-1]
    if plans["versus"].shape[-1] != steps:
        raise SettingError("plan and versus must have the same number of steps.")
    return np.stack([np.broadcast_to(given, (units, steps)) for given in plans.values()])
