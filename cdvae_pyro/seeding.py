"""Use of torch's generators and Pyro's handlers, which all threads and callers share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from pyro import poutine

_TURN = threading.RLock()


@contextmanager
def seeded(*key: int, device: torch.device | None = None) -> Iterator[None]:
    """Run a block with torch's generators seeded from ``key``, then restore them."""
    seed = int(np.random.SeedSequence([*key, len(key)]).generate_state(1)[0])
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with _TURN:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def isolated(*key: int) -> Iterator[None]:
    """Run a Pyro program :func:`seeded`, and out of sight of the caller's own handlers."""
    with seeded(*key), poutine.block():
        yield
