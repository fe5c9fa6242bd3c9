"""How the sanitizer knows a buffer: its name, its scope and the cells that it is divided into."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from workbench.sim.lanes import Value


@dataclass(frozen=True, eq=False)
class Allocation:
    """A buffer's description for the sanitizer, which uses neither the IR nor PTX. Offsets count cells.

    A cell is an element, unless `element_bytes` is given. Then the buffer is untyped, as memory is in PTX:
    its cells are unsigned integers of the narrowest access's width, and `shape` counts elements of that size.
    """

    name: str
    scope: str  # "global", "shared" or "local"; or "constant" or "param", which are only read
    dtype: np.dtype[Any]  # of a cell
    shape: tuple[int, ...]
    is_misaligned: bool = False  # whether it may start off a 16-byte boundary
    element_bytes: int = 0
    padding: bytes = b""  # for structs: 1 for each byte of one that is in no field
    address: int = 0  # of its start on a GPU, modulo 1,024, as far as alignment and swizzles depend on it

    @property
    def cells(self) -> int:
        return prod(self.shape) * (self.element_bytes or self.dtype.itemsize) // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.cells * self.dtype.itemsize

    def cell_at(self, address: Value) -> Value:
        """The cell of a byte, whose address counts from `address` bytes before the buffer's start."""
        return (address - self.address) // self.dtype.itemsize

    def is_padding(self, offset: Value) -> Value:
        """Whether each cell starts in the padding of a struct."""
        return np.frombuffer(self.padding, bool)[offset * self.dtype.itemsize % len(self.padding)]

    def describe(self, offset: int) -> tuple[str, dict[str, Any]]:
        """How to name a cell in a message, and in a fault's attributes."""
        index = offset * self.dtype.itemsize // self.element_bytes if self.element_bytes else offset
        element = element_at(self.shape, index)
        text = f"{self.scope} {self.name}{list(element) if element else ''}"
        return text, {"buffer": self.name, "element": element, "scope": self.scope}

    def uninitialized(self) -> Value:
        """The cells before anything writes them. Untyped ones have every bit set, which is NaN as a float."""
        cells = uninitialized(self.cells, self.dtype)
        return ~cells if self.element_bytes else cells


def uninitialized(size: int, dtype: np.dtype[Any]) -> Value:
    """The contents of uninitialized memory: NaN for floats, so that a use shows, and otherwise zero."""
    return np.zeros(size, dtype) if dtype.kind in "biu" else np.full(size, np.nan, dtype)


def element_at(shape: tuple[int, ...], offset: int) -> tuple[int, ...]:
    """The indices of an offset. One that is out of bounds shows in the first index."""
    indices: list[int] = []
    for extent in shape[:0:-1]:
        offset, index = divmod(offset, max(extent, 1))
        indices.insert(0, index)
    return (offset, *indices) if shape or offset else ()
