"""The table of operators, which the other files of this package fill."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from workbench.errors import ProgramError

aten, prims = torch.ops.aten, torch.ops.prims

# A key is one overload, or a packet if all of its overloads take the same arguments.
OPERATORS: dict[Any, Callable[..., Any]] = {}

Entry = TypeVar("Entry", bound=Callable[..., Any])


def implements(*operators: Any) -> Callable[[Entry], Entry]:
    """Enter the decorated function in the table. It takes the arguments of the operators' schema."""

    def enter(function: Entry) -> Entry:
        for operator in operators:
            assert operator not in OPERATORS, f"{operator} has two entries"
            OPERATORS[operator] = function
        return function

    return enter


def refuse(culprit: str, reason: str, fix: str = "compute that part in PyTorch, and pass it in") -> NoReturn:
    """Raise the error for an argument that an entry cannot honour."""
    raise ProgramError("trace", culprit, reason, fix)
