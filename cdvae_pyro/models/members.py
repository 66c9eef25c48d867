"""Several independent copies of a module, trained as one batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def stacked(make: Callable[[], M], members: int) -> M:
    """One module whose parameters are ``(member, 1, 1, ...)``, so they broadcast in the plates."""
    copies = [make() for _ in range(members)]
    memo: dict[int, Any] = {
        id(versions[0]): nn.Parameter(
            torch.stack(versions).detach()[:, None, None], versions[0].requires_grad
        )
        for versions in zip(*(module.parameters() for module in copies), strict=True)
    }
    return copy.deepcopy(copies[0], memo)


class PerMember(nn.ModuleList):
    """A copy for each member of a module, such as an LSTM, that cannot be batched."""

    @classmethod
    def built(cls, template: nn.Module, members: int, *sizes: int) -> PerMember:
        """Copy a template and call each copy's ``build(*sizes)``."""
        copies: list[Any] = [copy.deepcopy(template) for _ in range(members)]
        for module in copies:
            module.build(*sizes)
        return cls(copies)


def member_view(module: M, member: int) -> M:
    """The module as one member sees it. It shares its parameters' memory with the original."""
    memo: dict[int, Any] = {}

    def visit(part: nn.Module) -> None:
        if isinstance(part, PerMember):
            memo[id(part)] = PerMember([part[member]])
            return
        for parameter in part.parameters(recurse=False):
            memo[id(parameter)] = nn.Parameter(parameter.data[member : member + 1], False)
        for child in part.children():
            visit(child)

    visit(module)
    return copy.deepcopy(module, memo)
