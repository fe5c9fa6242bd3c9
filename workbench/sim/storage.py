"""The contents of a buffer, for all the blocks or threads that have a copy of it at once."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.sim.lanes import Mask, Value, of_active


def inside(offset: Value, size: int) -> bool:
    """Whether every lane's offset, active or not, is in [0, size)."""
    if not offset.ndim:
        return bool(0 <= offset < size)
    return bool(offset.view(np.uint64).max() < max(size, 0))  # a negative one reads as huge


def regrouped(parts: Value, size: int) -> Value:
    """Unsigned values along a first axis, as the same bytes in values of another size."""
    if parts.itemsize == size:
        return parts
    in_memory_order = np.ascontiguousarray(np.moveaxis(parts, 0, -1))
    dtype = f"u{size}" if size <= 8 else f"V{size}"  # NumPy has no wider integers
    return np.ascontiguousarray(np.moveaxis(in_memory_order.view(dtype), -1, 0))


def regrouped_poison(poison: Value | None, count: int) -> Value | None:
    """The poison of `count` values, from that of the same bytes in other values along a first axis.

    A value is poisoned only if all its parts are, since compilers move padding and unused halves about.
    """
    if poison is None or len(poison) == count:
        return poison
    if len(poison) < count:
        return poison.repeat(count // len(poison), axis=0)
    return poison.reshape(count, -1, *poison.shape[1:]).min(axis=1)


class Storage:
    """The cells of one buffer, as an array over (cell, *owner axes).

    The owner axes are a value's last axes, those that tell the buffer's copies apart: none for global memory,
    the block for shared memory, all for registers. Each has length 1 until the owners' contents differ.
    """

    def __init__(self, data: Value, owner_axes: int = 0) -> None:
        self.size, self.axes = len(data), owner_axes
        self.data = (data if self.size else np.zeros(1, data.dtype)).reshape((-1,) + (1,) * owner_axes)

    def _split(self, value: Value) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A value's shape, as the part left of the owner axes and the part along them."""
        cut = max(value.ndim - self.axes, 0)
        return value.shape[:cut], value.shape[cut:]

    def _flat(self, offset: Value) -> Value:
        """Each owner's own position of a cell, in the flattened array."""
        owners = self.data.shape[1:]
        count = prod(owners)
        return offset if count == 1 else offset * count + np.arange(count).reshape(owners)

    def load(self, offset: Value) -> Value:
        """Read a cell for each lane. An offset out of range gives some other cell: the caller checks."""
        outer, owners = self._split(offset)
        if prod(owners) == 1:
            return self.data.take(offset.reshape(outer), axis=0, mode="clip")
        return self.data.take(self._flat(offset), mode="clip")

    def view(self, offset: Value, value: Value) -> Value | None:
        """A writable view of the cells at `offset`, if they are evenly spaced and `value` fits them."""
        outer, owners = self._split(offset)
        shape = outer + self.data.shape[1:]
        if prod(owners) > 1 or not inside(offset, self.size):
            return None
        if np.broadcast_shapes(shape, value.shape) != shape:
            return None
        cells = offset.reshape(outer)
        steps = [np.diff(cells, axis=axis) if n > 1 else np.zeros(1, int) for axis, n in enumerate(outer)]
        if any(step.min() != step.max() for step in steps):
            return None
        strides = [step.flat[0] * self.data.strides[0] for step in steps]
        return as_strided(self.data[cells.flat[0] :], shape, (*strides, *self.data.strides[1:]))

    def store(self, offset: Value, value: Value, mask: Mask = True) -> None:
        """Write a cell for each active lane. Whole rows are written where all owners use the same offsets."""
        outer, owners = self._split(np.broadcast(offset, value, mask, self.data[0]))
        if owners != self.data.shape[1:]:
            narrow, self.data = self.data, np.empty((len(self.data), *owners), self.data.dtype)
            self.data[...] = narrow
        rows, varying = self._split(offset)
        if prod(varying) == 1:  # all owners write the same cells
            cells = offset.reshape(rows)
            if rows != outer:
                cells = np.broadcast_to(cells, outer)
            if mask is True:
                self.data[cells] = value
                return
            if prod(self._split(mask)[1]) == 1:
                chosen = np.broadcast_to(mask.reshape(self._split(mask)[0]), outer)
                self.data[cells[chosen]] = np.broadcast_to(value, outer + owners)[chosen]
                return
            if self.axes > 1 and inside(cells, self.size):  # registers: no two lanes share a cell
                self.data[cells] = np.where(mask, value, self.data[cells])
                return
        places, values = of_active(mask, self._flat(offset), value)
        self.data.reshape(-1)[places] = values

    def by_thread(self, shape: tuple[int, ...]) -> Value:
        """A writable view of registers over (cell, thread, block), for a group of this shape."""
        if self.data.shape[1:] != shape:
            self.data = np.broadcast_to(self.data, (len(self.data), *shape)).copy()
        return self.data.reshape(len(self.data), -1, shape[-1])

    def combine(self, ufunc: np.ufunc, offset: Value, value: Value, mask: Value) -> None:
        """Combine each active lane's value into its cell, one after another. `mask` has every lane."""
        if (owners := self._split(mask)[1]) != self.data.shape[1:]:
            self.data = np.broadcast_to(self.data, (len(self.data), *owners)).copy()
        ufunc.at(self.data.reshape(-1), *of_active(mask, self._flat(offset), np.asarray(value)))
