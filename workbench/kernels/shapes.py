"""The gallery's shape checks. Without them, NumPy's broadcasting would hide a mismatched argument."""

from typing import Any

import numpy as np

import workbench as wb


def require_shape(tensor: Any, *shape: Any) -> None:
    """Refuse an argument that lacks the shape which the others call for."""
    if str(tensor.shape) != str(shape):  # as text, symbolic sizes compare too
        reason = f"its shape is {tensor.shape}, and the other arguments call for {shape}"
        raise wb.ArgumentError("use", _name(tensor), reason, "pass an array of that shape")


def require_rank(rank: int, tensor: Any) -> None:
    """Refuse an argument with another number of dimensions than the schedules are written for."""
    if np.ndim(tensor) != rank:
        wanted = ("a number", "a vector", "a matrix")[rank] if rank < 3 else f"{rank} dimensions"
        reason = f"its shape is {np.shape(tensor)}, and this program takes {wanted} there"
        raise wb.ArgumentError("use", _name(tensor), reason, f"pass {wanted}")


def _name(tensor: Any) -> str:
    return repr(tensor.name) if hasattr(tensor, "name") else "this argument"  # NumPy's arrays have none
