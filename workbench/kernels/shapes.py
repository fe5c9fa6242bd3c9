"""The gallery's shape check. Tracing does not compare shapes, since a program may read part of an input."""

from typing import Any

import workbench as wb


def require_shape(tensor: Any, *shape: Any) -> None:
    if str(tensor.shape) != str(shape):  # as text, symbolic sizes compare too
        reason = f"its shape is {tensor.shape}, and the other arguments call for {shape}"
        raise wb.ArgumentError("use", repr(tensor.name), reason, "pass an array of that shape")
