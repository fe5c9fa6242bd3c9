"""Where Hopper's `wgmma` and bulk tensor copies find each element in shared memory.

The layouts follow the PTX manual's "Shared Memory Matrix Layout" and "Tensor Swizzling Modes", and the limits
of a tensor map follow `cuTensorMapEncodeTiled`. All of it is arithmetic on numbers or on NumPy arrays.

A *chunk* is 16 aligned bytes, which a swizzle moves as a whole. A swizzle is named by the bytes of the row
within which it moves them: 32, 64 or 128, and 0 for none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import ArgumentError

Value = Any  # a number, or a NumPy array of them

CHUNK = 16  # bytes
SWIZZLES = (0, 32, 64, 128)  # in the order of `CUtensorMapSwizzle`
PATTERN_ROWS = 8  # after which a swizzle repeats
BOX_ALIGNMENT = 128  # bytes, for the shared side of a tensor copy
OPERAND_DEPTH = 32  # the bytes along k of one `wgmma`, whatever the type
DESCRIPTOR_REACH = 2**18  # a descriptor holds addresses and offsets modulo this
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
MAX_RANK, MAX_BOX, MAX_SIZE, MAX_STRIDE = 5, 256, 2**31, 2**40

_ALL_BANKS = 128  # bytes
_DESCRIPTOR_SWIZZLES = (0, 128, 64, 32)  # by the value of a descriptor's two highest bits
# The bytes of each dtype, and its `CUtensorMapDataType`. A copy only moves bits, so some share a type.
TENSOR_MAP_TYPES = {
    **dict.fromkeys(("uint8", "int8", "bool", "float8_e4m3fn", "float8_e5m2"), (1, 0)),
    **dict.fromkeys(("uint16", "int16"), (2, 1)),
    **{"uint32": (4, 2), "int32": (4, 3), "uint64": (8, 4), "int64": (8, 5)},
    **{"float16": (2, 6), "float32": (4, 7), "float64": (8, 8), "bfloat16": (2, 9)},
}


def swizzled(address: Value, swizzle: int) -> Value:
    """Where a byte of shared memory goes: the number of its 128-byte line is XORed into that of its chunk.

    The pattern is fixed to addresses, and not to a tile's start. It is its own inverse.
    """
    return address ^ address // _ALL_BANKS % (swizzle // CHUNK) * CHUNK if swizzle else address


def pattern_bytes(swizzle: int) -> int:
    """The bytes after which a swizzle repeats. A swizzled tile should start at a multiple of them."""
    return PATTERN_ROWS * max(swizzle, CHUNK)


class MatrixDescriptor(NamedTuple):
    """The fields of the 64 bits by which `wgmma` finds an operand. All are in bytes."""

    start: Value
    leading: int  # the leading dimension byte offset
    stride: int  # the stride dimension byte offset
    swizzle: int

    @classmethod
    def from_bits(cls, bits: int) -> "MatrixDescriptor":
        start, leading, stride = ((bits >> shift) * CHUNK % DESCRIPTOR_REACH for shift in (0, 16, 32))
        return cls(start, leading, stride, _DESCRIPTOR_SWIZZLES[bits >> 62])

    @property
    def bits(self) -> int:
        start, leading, stride = (field % DESCRIPTOR_REACH // CHUNK for field in self[:3])
        return start | leading << 16 | stride << 32 | _DESCRIPTOR_SWIZZLES.index(self.swizzle) << 62

    def address(self, mn: Value, k: Value, itemsize: int, is_k_major: bool = True) -> Value:
        """The byte address of element (mn, k): mn is a row of A, or a column of B.

        An operand is made of groups of 8 rows, each as wide as the swizzle, or one chunk with none. If it is
        K-major, k runs along a row, and otherwise mn does. `stride` leads to the next 8 rows and `leading` to
        the next part of a row, except that they change places for MN-major with no swizzle.
        """
        width = self.swizzle or CHUNK
        row, byte = (mn, k * itemsize) if is_k_major else (k, mn * itemsize)
        down, across = self.stride, self.leading
        if not is_k_major and not self.swizzle:
            down, across = across, down
        within = row % PATTERN_ROWS * width + byte % width
        return swizzled(
            self.start + row // PATTERN_ROWS * down + byte // width * across + within, self.swizzle
        )

    def operand(self, extent: int, itemsize: int, is_k_major: bool = True) -> Value:
        """The byte addresses of a whole operand, over (mn, k). `extent` is 64 for A, and n for B."""
        return self.address(
            np.arange(extent)[:, None], np.arange(OPERAND_DEPTH // itemsize), itemsize, is_k_major
        )


@dataclass(frozen=True)
class TensorMap:
    """A tensor in global memory, and the box of it that one bulk copy moves.

    As for `cuTensorMapEncodeTiled`, the innermost dimension comes first, and it has no stride. `sizes` and
    `box` count elements, and `strides` bytes. A box lies densely in shared memory, and is then swizzled.
    """

    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ArgumentError("make", "a tensor map", *problem)

    @classmethod
    def of_array(
        cls, dtype: str, shape: Sequence[int], box: Sequence[int], swizzle: int = 0, steps: Sequence[int] = ()
    ) -> "TensorMap":
        """The map of an array, in NumPy's order. Without `steps`, in elements, it is C-contiguous."""
        sizes, itemsize = tuple(shape[::-1]), TENSOR_MAP_TYPES.get(dtype, (1,))[0]
        steps = steps[::-1] or [prod(sizes[:axis]) for axis in range(len(sizes))]
        return cls(dtype, sizes, tuple([itemsize * step for step in steps[1:]]), tuple(box[::-1]), swizzle)

    @property
    def itemsize(self) -> int:
        return TENSOR_MAP_TYPES[self.dtype][0]

    @property
    def box_bytes(self) -> int:
        """What a load reports to its `mbarrier`. The zeros beyond the tensor's edges count too."""
        return prod(self.box) * self.itemsize

    def global_offset(self, corner: Sequence[Value], byte: Value) -> tuple[Value, Value]:
        """Where a byte of the box at `corner` is in the tensor, and whether it is within the tensor's edges.

        A load gives zero for the others, and a store skips them. `byte` counts through the box row by row. In
        shared memory it is at `swizzled(start + byte, swizzle)`.
        """
        rest, column = divmod(byte, self.box[0] * self.itemsize)
        offset = corner[0] * self.itemsize + column
        inside = (offset >= 0) & (offset < self.sizes[0] * self.itemsize)
        for start, extent, size, stride in zip(corner[1:], self.box[1:], self.sizes[1:], self.strides):
            rest, step = divmod(rest, extent)
            index = start + step
            offset, inside = offset + index * stride, inside & (index >= 0) & (index < size)
        return offset, inside

    def _problem(self) -> tuple[str, str] | None:
        """The first limit that it breaks, with a fix."""
        rank = len(self.sizes)
        if self.dtype not in TENSOR_MAP_TYPES:
            return f"it cannot hold {self.dtype}", "view the array as integers of the same size"
        if not 1 <= rank <= MAX_RANK:
            return f"it has {rank} dimensions", f"reshape the array to between 1 and {MAX_RANK}"
        if len(self.box) != rank or len(self.strides) != rank - 1:
            counts = f"{rank} sizes, {len(self.strides)} strides and a box of {len(self.box)} extents"
            return f"it has {counts}", "give each dimension an extent, and each but the innermost a stride"
        if not all(1 <= size <= MAX_SIZE for size in self.sizes):
            return f"its sizes are {self.sizes}", f"keep each between 1 and {MAX_SIZE:,}"
        if any(stride % CHUNK or not 0 <= stride < MAX_STRIDE for stride in self.strides):
            reason = (
                f"its strides are {self.strides} bytes, and each must be a multiple of {CHUNK} below 2**40"
            )
            return reason, f"pad the rows to a multiple of {CHUNK} bytes"
        if not all(1 <= extent <= MAX_BOX for extent in self.box):
            return (
                f"its box is {self.box}",
                f"keep each extent between 1 and {MAX_BOX}, and copy several boxes",
            )
        if self.swizzle not in SWIZZLES:
            return f"there is no swizzle of {self.swizzle!r} bytes", f"use one of {SWIZZLES}"
        row = self.box[0] * self.itemsize
        if row % CHUNK:
            return f"a row of its box has {row} bytes", f"make that a multiple of {CHUNK}"
        if (
            self.swizzle and row != self.swizzle
        ):  # the driver takes a shorter row, whose layout is not documented
            reason = f"a row of its box has {row} bytes, and its swizzle is of {self.swizzle}"
            return reason, "make the two equal, and copy a wider tile as several boxes"
        return None
