"""What a decoder's offsets are linear in, and what draws of those weights add to them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import starmap

import torch
from torch import Tensor

#: Some columns of a design, ``([member,] unit, time, weight)``, and what each row of them is times.
Block = tuple[Tensor, Tensor | float]


@dataclass(frozen=True)
class Designs:
    """The design of the baseline and of each effect, in the order of a decoder's last layer."""

    blocks: Callable[[], list[list[Block]]]
    #: That of the rows: ``(unit, time)``, or if they are simulated, with draws in front or else
    #: ``(member, draw × unit, time)``.
    shape: torch.Size
    #: Draws of the last layer's departure from its estimate, if any.
    layer: Tensor | None  # (draw, weight)

    def matrices(self) -> list[Tensor]:
        """One member's blocks side by side, ``(unit, time, weight)`` for each part."""
        return [
            torch.cat([(x * factor).expand(1, *self.shape, -1)[0] for x, factor in part], -1)
            for part in self.blocks()
        ]

    @cached_property
    def departures(self) -> list[Tensor]:
        """What :attr:`layer` adds to each part, ``(draw, unit, time)``."""
        assert self.layer is not None
        if len(self.shape) == 2:  # All draws share their rows, so one product serves.
            designs = self.matrices()
            pairs = zip(designs, self.layer.split([x.shape[-1] for x in designs], -1), strict=True)
            return [(design @ layer.T).permute(2, 0, 1) for design, layer in pairs]
        parts = self.blocks()
        layer = self.layer.unflatten(0, (self.shape[0], -1, 1))
        layers = iter(layer.split([x.shape[-1] for part in parts for x, _ in part], -1))

        def moved(columns: Tensor, factor: Tensor | float) -> Tensor:
            by_draw = columns.flatten(1, 2).unflatten(1, (layer.shape[1], -1))
            return (next(layers) @ by_draw.mT).view(*columns.shape[:-1], 1) * factor

        return [reduce(torch.add, starmap(moved, part))[..., 0] for part in parts]
