"""Tensor maps: what the driver makes of an array's address and shape, for a kernel's bulk copies."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import ArgumentError, KernelError
from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.signature import Formula, extents_at

_MAP_BYTES, _MAP_ALIGNMENT = 128, 128
_KEPT_MAPS = 64  # for each parameter of a launch
# The values of the driver's enums. A copy only moves bits, so any type of the right size will do.
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by its bytes
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, likewise
_NOT_INTERLEAVED, _FETCH_128_BYTES, _ZEROS_OUTSIDE = 0, 2, 0
_NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT


class TensorMapParam(NamedTuple):
    """A parameter through which a kernel copies boxes of one of its arrays. Dimensions go slowest first."""

    array: str
    itemsize: int
    shape: tuple[Formula, ...]
    box: tuple[int, ...]
    swizzle: int  # in bytes, or 0
    strides: tuple[int, ...] = ()  # in elements, if the shape is that of a view of the array
    start: int = 0  # of that view

    def encoder(self, sizes: Mapping[str, int]) -> Callable[[int], Any]:
        """A function from the array's address to the kernel's argument. It remembers the latest ones."""
        shape = [max(extent, 1) for extent in reversed(extents_at(self.shape, sizes))]
        if max(shape) >= 2**31:
            reason = f"a dimension has {max(shape):,} elements, and their coordinates have 32 bits"
            raise ArgumentError("make bulk copies of", repr(self.array), reason, "stage it without `bulk`")
        rank = len(shape)
        steps = self.strides[::-1] or [math.prod(shape[:count]) for count in range(rank)]
        strides = [self.itemsize * step for step in steps[1:]]
        layout = (
            *((ctypes.c_uint64 * rank)(*values) for values in (shape, strides)),
            *((ctypes.c_uint32 * rank)(*values) for values in (self.box[::-1], [1] * rank)),
            *(_NOT_INTERLEAVED, _SWIZZLES[self.swizzle], _FETCH_128_BYTES, _ZEROS_OUTSIDE),
        )

        @lru_cache(maxsize=_KEPT_MAPS)
        def encoded(pointer: int) -> Any:
            room = np.zeros(_MAP_BYTES + _MAP_ALIGNMENT, np.uint8)
            argument = room[-room.ctypes.data % _MAP_ALIGNMENT :][:_MAP_BYTES].view(f"V{_MAP_BYTES}")
            to, array = (
                ctypes.c_void_p(argument.ctypes.data),
                ctypes.c_void_p(pointer + self.start * self.itemsize),
            )
            encode = partial(driver().cuTensorMapEncodeTiled, to, _DATA_TYPES[self.itemsize], rank, array)
            if (status := encode(*layout)) == _NO_CONTEXT:  # as in the thread of PyTorch's backward pass
                runtime = load_cupy().cuda.runtime
                runtime.setDevice(runtime.getDevice())  # this gives the thread one
                status = encode(*layout)
            if status:
                reason = f"the driver's cuTensorMapEncodeTiled gave error {status}"
                raise KernelError("make bulk copies of", repr(self.array), reason, "stage it without `bulk`")
            return argument  # CuPy passes a NumPy array of one element by value

        return encoded


@cache
def driver() -> Any:
    """NVIDIA's driver. CuPy has loaded it already, but does not wrap tensor maps."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
