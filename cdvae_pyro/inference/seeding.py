"""Random streams that follow from one seed and leave the global generators as they were."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from cdvae_pyro.errors import SettingError


def check_seed(seed: object) -> None:
    """Refuse what is not a seed."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise SettingError(f"seed must be a whole number from 0 up, not {seed!r}.")


@contextmanager
def seeded(*key: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block with torch's generators seeded from ``key``, then restore them."""
    seed = int(np.random.SeedSequence([*key, len(key)]).generate_state(1)[0])
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
