"""Registers' values. A register is untyped bits, so each keeps the dtype of the instruction that wrote it."""

from typing import Any

import numpy as np

from workbench.sim.lanes import LAUNCH_AXES, Mask, Value

Dtype = np.dtype[Any]
UNSIGNED: dict[int, Dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
UNSIGNED[16] = np.dtype("V16")  # for `.b128`, which is only moved and compared
BOOL, U32, U64, ADDRESS = np.dtype(bool), UNSIGNED[4], UNSIGNED[8], np.dtype(np.int64)


def lanes(value: Value, dtype: Dtype) -> Value:
    """A number or an array as a value of this dtype, with all the axes of a launch."""
    value = np.asarray(value).astype(dtype)
    return value.reshape((1,) * (LAUNCH_AXES - value.ndim) + value.shape)


def immediate(number: Any, dtype: Dtype) -> Value:
    """A number from the text, as an operand of this dtype. An integer operand takes a float's bits."""
    if dtype.kind not in "iu":
        return lanes(number, dtype)
    return reinterpreted(
        lanes(number % 2**64, U64) if isinstance(number, int) else lanes(number, number.dtype), dtype
    )


def reinterpreted(value: Value, dtype: Dtype) -> Value:
    """The same bits as another dtype. A wider value is cut, and a narrower one extended by its own sign."""
    if value.itemsize != dtype.itemsize:
        whole = value if value.dtype.kind in "iu" else value.view(UNSIGNED[value.itemsize])
        value = whole.astype(UNSIGNED[dtype.itemsize])
    return value.view(dtype)


def selected(mask: Mask, chosen: Value, other: Value) -> Value:
    """`chosen` for the threads in the mask and `other` for the rest, kept small if the two are one number."""
    if mask is True or chosen is other:
        return chosen
    if chosen.dtype != other.dtype:
        chosen, other = _in_one_dtype(chosen, other)
    if chosen.size == other.size == 1 and chosen.tobytes() == other.tobytes():
        return chosen
    return np.where(mask, chosen, other)


def _in_one_dtype(first: Value, second: Value) -> tuple[Value, Value]:
    """Two values of one register in the wider of their dtypes."""
    dtype = first.dtype if first.itemsize >= second.itemsize else second.dtype
    return reinterpreted(first, dtype), reinterpreted(second, dtype)


def stacked(values: Any) -> Value:
    """Several values along a new first axis."""
    return values[0][None] if len(values) == 1 else np.stack(np.broadcast_arrays(*values))
