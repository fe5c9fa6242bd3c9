"""Transposed and permuted arrays: finding the order of their dimensions in memory, and viewing them in it.

An order lists an array's dimensions from the slowest to the fastest, so a transposed matrix has (1, 0).
Row-major order is written as (), whatever the rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from workbench.runtime.launcher.arrays import Array, byte_strides, is_plain, is_torch

Order = tuple[int, ...]


def as_stored(array: Array, order: Order) -> Array:
    """A view with the dimensions in this order. It is contiguous if the array is stored in that order."""
    if not order:
        return array
    return array.permute(order) if is_torch(array) else array.transpose(order)


def stored_shape(shape: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple([shape[dimension] for dimension in order] if order else shape)


def from_stored(stored: Array, order: Order) -> Array:
    """The inverse of `as_stored`."""
    return as_stored(stored, tuple(map(order.index, range(len(order)))))


def simplest_order(shape: Sequence[Any], order: Order) -> Order:
    """One name for all the orders that give this shape the same addresses.

    A dimension of 1 may stand anywhere, so it keeps its own place. An empty array has no addresses.
    """
    moving = [dimension for dimension in order if shape[dimension] != 1]
    if moving == sorted(moving) or 0 in shape:
        return ()
    rest = iter(moving)
    return tuple([dimension if extent == 1 else next(rest) for dimension, extent in enumerate(shape)])


def order_of(array: Array) -> Order | None:
    """The order in which a kernel can read the array in place. None if it is sliced or broadcast."""
    if is_plain(array):
        return ()
    strides = byte_strides(array)
    order = tuple(sorted(range(len(strides)), key=lambda dimension: -strides[dimension]))
    return simplest_order(array.shape, order) if is_plain(as_stored(array, order)) else None
