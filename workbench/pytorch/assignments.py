"""The forms of `x[key] = value` for which PyTorch's own steps would need a tensor's values in Python."""

from typing import Any

import torch


def assign(x: torch.Tensor, key: Any, value: Any) -> None:
    """`Tensor.__setitem__`."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(map(_is_position, parts)) and all(_is_position(part) or _is_basic(part) for part in parts):
        _assign_at_positions(x, parts, value)
    elif _is_learned_filling(x, key, value):
        x.copy_(torch.where(key[(..., *[None] * (x.ndim - key.ndim))], value.to(x.dtype), x))
    else:
        x[key] = value


def _is_position(part: Any) -> bool:
    return torch.is_tensor(part) and not part.ndim and part.dtype in (torch.int32, torch.int64)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice, torch.SymInt)


def _assign_at_positions(x: torch.Tensor, parts: tuple[Any, ...], value: Any) -> None:
    """As in `cache[:, position] = new`. PyTorch would make a Python int of a tensor of shape ()."""
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    indices: list[Any] = []
    for part in parts:
        if part is ...:
            indices += [None] * skipped
        elif not isinstance(part, int | torch.SymInt):
            indices.append(part if _is_position(part) else None)
    view = x[tuple(slice(None) if _is_position(part) else part for part in parts)]
    new = value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value)
    while new.ndim > view.ndim - sum(map(_is_position, parts)) and new.shape[0] == 1:
        new = new[0]
    torch.ops.aten.index_put_(view, indices, new)


def _is_learned_filling(x: torch.Tensor, key: Any, value: Any) -> bool:
    """Whether it is like `x[mask] = token`, whose gradient PyTorch would sum from `grad[mask]`."""
    if not (torch.is_tensor(key) and key.dtype is torch.bool and getattr(value, "requires_grad", False)):
        return False
    return bool(key.shape == x.shape[: key.ndim] and value.ndim <= x.ndim - key.ndim)
