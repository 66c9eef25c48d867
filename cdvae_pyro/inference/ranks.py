"""Sharing a fit between the processes that ``torchrun`` starts."""

import atexit
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that fit together; alone, rank 0 of 1.

    Every rank reads the same panel, works on its share of each batch's units, and ends with the
    same fit.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> Self:
        """Use the process group if there is one, and start it if ``torchrun`` launched us."""
        if not distributed.is_available():
            return cls()
        if distributed.is_torchelastic_launched() and not distributed.is_initialized():
            distributed.init_process_group(None if torch.cuda.is_available() else "gloo")
            atexit.register(_leave)
        if not distributed.is_initialized():
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size())

    def share[Items: (np.ndarray, list)](self, items: Items) -> Items:
        """This rank's part of some items."""
        return items[self.rank :: self.size]

    def add(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size == 1:
            return
        total = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(total)
        for tensor, part in zip(tensors, total.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
