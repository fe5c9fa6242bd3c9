"""A program may read just a part of an input, so one that needs shapes to match has to say so."""

from __future__ import annotations

from typing import Any

import workbench as wb


def require(tensor: Any, *shape: Any) -> None:
    if str(tensor.shape) != str(shape):  # as text, symbolic sizes compare too
        reason = f"its shape is {tensor.shape}, and the other arguments call for {shape}"
        raise wb.ArgumentError("use", repr(tensor.name), reason, "pass an array of that shape")
