"""Several independent copies of a module, trained as one batch."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn


def _copies[M: nn.Module](template: M, members: int, sizes: tuple[int, ...]) -> list[M]:
    copies: list[Any] = [copy.deepcopy(template) for _ in range(members)]
    for module in copies if sizes else ():
        module.build(*sizes)
    return copies


def stacked[M: nn.Module](template: M, members: int, *sizes: int) -> M:
    """One module whose parameters are ``(member, 1, 1, ...)``, so they broadcast in the plates.

    Given ``sizes``, each member's come from a call of ``build(*sizes)``.
    """
    copies = _copies(template, members, sizes)
    memo: dict[int, Any] = {
        id(versions[0]): nn.Parameter(
            torch.stack(versions).detach()[:, None, None], versions[0].requires_grad
        )
        for versions in zip(*(module.parameters() for module in copies), strict=True)
    }
    return copy.deepcopy(copies[0], memo).float()


class PerMember(nn.ModuleList):
    """A copy for each member of a module, such as an LSTM, that cannot be batched."""

    @classmethod
    def built(cls, template: nn.Module, members: int, *sizes: int) -> Self:
        """Copy a template and call each copy's ``build(*sizes)``."""
        return cls(_copies(template, members, sizes))


def tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and all its buffers, saved or not."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def member_view[M: nn.Module](module: M, members: slice, shared: Iterable[object]) -> M:
    """The module as some members see it. Tensors, and the ``shared`` objects, are not copied."""
    memo: dict[int, Any] = {id(value): value for value in shared}

    def visit(part: nn.Module) -> None:
        if isinstance(part, PerMember):
            memo[id(part)] = PerMember(list(part)[members])
            return
        for parameter in part.parameters(recurse=False):
            memo[id(parameter)] = nn.Parameter(parameter.data[members], False)
        memo.update((id(buffer), buffer) for buffer in part.buffers(recurse=False))
        for child in part.children():
            visit(child)

    visit(module)
    return copy.deepcopy(module, memo)
