"""The driver's `cuTensorMapEncodeTiled` on the fake GPU, with the prototype and the limits of cuda.h.

It is a C function, so the launcher's arguments cross as they would to the driver. A map has the PTX
simulator's bytes.
"""

import ctypes
import threading
import types
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p

import workbench as wb
from workbench.shared_layouts import SWIZZLES, TENSOR_MAP_BYTES, TENSOR_MAP_TYPES, TensorMap
from workbench.sim.ptx.tensor_maps import read_tensor_map, tensor_map_bytes

_INVALID_VALUE, _INVALID_CONTEXT = 1, 201
_DTYPES = {number: name for name, (_, number) in reversed(TENSOR_MAP_TYPES.items())}
_ARRAYS = *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2
_context = threading.local()


def set_device(device):
    """Since CUDA 12, `cudaSetDevice` gives a thread its context."""
    _context.device = device


@ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, c_void_p, *_ARRAYS, c_int, c_int, c_int, c_int)
def _encode(to, dtype, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    if threading.current_thread() is not threading.main_thread() and not vars(_context):
        return _INVALID_CONTEXT
    is_plain = not interleave and not fill and set(steps[:rank]) == {1}  # the only kind that is simulated
    if to % 64 or not address or address % 16 or not is_plain or promotion not in range(4):
        return _INVALID_VALUE
    extents = map(tuple, (sizes[:rank], strides[: rank - 1], box[:rank]))
    try:
        data = tensor_map_bytes(TensorMap(_DTYPES[dtype], *extents, SWIZZLES[swizzle]))
    except (wb.Error, LookupError):
        return _INVALID_VALUE
    ctypes.memmove(to, address.to_bytes(8, "little") + data[8:], TENSOR_MAP_BYTES)
    return 0


class Library(ctypes.CDLL):
    """In place of `ctypes.CDLL`, since an exported launcher opens the driver by itself."""

    def __new__(cls, name, *args, **options):
        if name != "libcuda.so.1":
            return super().__new__(cls)
        # As in a library that ctypes has opened, the function's parameters are not declared.
        untyped = ctypes.cast(_encode, ctypes.CFUNCTYPE(c_int))
        return types.SimpleNamespace(cuTensorMapEncodeTiled=untyped)


def check(argument, boxed, array):
    """A launch's map must describe the array, the box and the swizzle that the kernel was written for."""
    assert argument.shape == (1,) and argument.nbytes == TENSOR_MAP_BYTES, "CuPy would not pass it by value"
    address, given = read_tensor_map(argument.tobytes())
    assert given.itemsize == array.itemsize
    if array.size:
        shape, strides, start = boxed.view
        assert address == array.ctypes.data + start * array.itemsize
        shape = (
            [getattr(extent, "value", n) for extent, n in zip(shape, given.sizes[::-1])]
            if strides
            else array.shape
        )
        assert given == TensorMap.of_array(given.dtype, shape, boxed.box, boxed.swizzle, strides)
