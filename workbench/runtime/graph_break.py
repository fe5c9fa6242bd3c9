"""A graph break for kernel calls under torch.compile. Importing this loads Dynamo, which takes seconds."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def call_eagerly(function: Callable[..., Any], args: tuple[Any, ...], out: Any, named: dict[str, Any]) -> Any:
    """Make the call as ordinary Python. An operator from `as_torch_op` needs no such break."""
    return function(*args, out=out, **named)
