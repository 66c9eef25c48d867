"""Independence from the caller's choice of torch's default type and of inference mode."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def in_float32() -> Iterator[None]:
    """Run a block as torch would by default, then restore the caller's settings."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            yield
    finally:
        torch.set_default_dtype(theirs)


def methods_in_float32[Class: type](cls: Class) -> Class:
    """Run each public method that a class defines :func:`in_float32`."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, in_float32()(method))
    return cls
