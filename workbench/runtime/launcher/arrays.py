"""NumPy, CuPy and PyTorch arrays behind one set of functions. None of them imports PyTorch."""

from __future__ import annotations

import sys
from array import ArrayType
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, SetupError
from workbench.runtime.devices import load_cupy

Array = Any  # of NumPy, CuPy or PyTorch
_DLPACK_CPU = 1
_ON_THE_HOST = (np.ndarray, int, float, list, tuple, range)


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def dtype_name(array: Array) -> str:
    """The name of the array's dtype, such as "float32", whatever the library and the byte order."""
    return _name_of(array.dtype)


@lru_cache
def _name_of(dtype: Any) -> str:
    """This is cached because NumPy takes microseconds to spell a name."""
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    if name.startswith("void"):  # NumPy prints such a name for a struct, but does not read it
        return np.dtype(f"V{int(name.removeprefix('void')) // 8}")
    return np.dtype(name)


def is_struct(array: Array) -> bool:
    return dtype_name(array).startswith("void")


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name)


def cupy_dtype(name: str) -> np.dtype[Any]:
    """The dtype for a CuPy array, or an error if this CuPy has no such arrays."""
    dtype = numpy_dtype(name)
    if name == "bfloat16":
        try:
            load_cupy().asarray(np.empty(0, dtype))
        except ValueError:
            reason = "CuPy has that type only from version 14, and only with NumPy 2.1.2 or later"
            fix = "upgrade both; only a call on PyTorch's CUDA tensors needs neither"
            raise SetupError("keep", "bfloat16 on the GPU", reason, fix) from None
    return dtype


def as_array(value: Any, name: str) -> Array | None:
    """The argument as a NumPy, CuPy or PyTorch array, or None. Arrays are not copied; lists are converted."""
    if type(value) is np.ndarray or is_cupy(value):
        return value
    if is_torch(value):
        if value.layout is not sys.modules["torch"].strided or not (value.is_cpu or value.is_cuda):
            reason = f"it is a {value.layout} tensor on {value.device}"
            raise ArgumentError("use", f"argument {name!r}", reason, "pass a dense CPU or CUDA tensor")
        functorch = sys.modules["torch"]._C._functorch
        # Under grad and jvp, even a constant gets wrapped as soon as it is used.
        if functorch.peek_interpreter_stack() and functorch.is_functorch_wrapped_tensor(value.detach()):
            reason = "under torch.func's transforms it has no memory of its own"
            fix = "use program.as_torch_op, whose operator works with vmap and with torch.autograd"
            raise ArgumentError("use", f"argument {name!r}", reason, fix)
        return value
    if isinstance(value, np.generic | type):
        return None
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            fix = f"pass {name}.filled(value), or the mask as an array of its own"
            raise ArgumentError("use", f"argument {name!r}", "kernels would ignore its mask", fix)
        return np.asarray(value)
    if hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.from_dlpack(value)
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return _cupy_view(value, name)
    is_buffer = isinstance(value, memoryview | ArrayType)
    if is_buffer or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if isinstance(value, list | tuple | range):
        try:
            with getattr(sys.modules.get("torch"), "no_grad", nullcontext)():  # it may hold Parameters
                return np.array(value)
        except (ValueError, TypeError, RuntimeError):
            reason = "it is not a list of numbers, or of equally long lists"
            raise ArgumentError("use", f"argument {name!r}", reason, "pass a NumPy array") from None
    return None


def _cupy_view(value: Any, name: str) -> Array:
    """A CuPy array on the memory of another library's GPU array."""
    cupy = load_cupy()
    try:
        if hasattr(value, "__dlpack__"):
            return cupy.from_dlpack(value)
        # `asarray` would copy an array from any GPU but the current one. An empty one has no address.
        pointer = value.__cuda_array_interface__["data"][0]
        with cupy.cuda.Device(cupy.cuda.runtime.pointerGetAttributes(pointer).device if pointer else None):
            return cupy.asarray(value)
    except (ValueError, TypeError, NotImplementedError, BufferError) as error:
        reason = f"CuPy cannot take it: {str(error).rstrip('.')}"
        raise ArgumentError("use", f"argument {name!r}", reason, "pass a CuPy or PyTorch array") from error


def cuda_interface(value: Any) -> dict[str, Any]:
    """The value's `__cuda_array_interface__`. It is empty for CuPy arrays and those that support DLPack."""
    return (
        {}
        if is_cupy(value) or hasattr(value, "__dlpack__")
        else getattr(value, "__cuda_array_interface__", {})
    )


def device_of(array: Array) -> int | None:
    """The number of the GPU that holds the array, or None for the host."""
    if type(array) is np.ndarray:
        return None
    if is_cupy(array):
        return array.data.device_id
    return array.get_device() if is_torch(array) and array.is_cuda else None


def first_on_gpu(arrays: Iterable[Array]) -> Array | None:
    """The first array that is on a GPU. An empty array may not know its GPU, so those come last."""
    empty = None
    for array in arrays:
        if device_of(array) is not None:
            if array.nbytes:
                return array
            empty = array if empty is None else empty
    return empty


def device_among(values: Iterable[Any]) -> int | None:
    """The GPU of the first array that is on one."""
    arrays = (as_array(value, "array") for value in values if not isinstance(value, _ON_THE_HOST))
    return device_of(first_on_gpu(arrays))


def on_device_of(array: Array) -> AbstractContextManager[Any]:
    """Make a CuPy array's GPU current, since CuPy works on the current one wherever the array is."""
    return array.device if is_cupy(array) else nullcontext()


def address(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.data_ptr() if is_torch(array) else array.data.ptr


def byte_strides(array: Array) -> tuple[int, ...]:
    return tuple([step * array.itemsize for step in array.stride()]) if is_torch(array) else array.strides


def is_plain(array: Array) -> bool:
    """Whether a kernel can use the memory without a copy: C-contiguous, and in native byte order."""
    if is_torch(array):
        return array.is_contiguous() and not array.is_neg()
    return array.flags.c_contiguous and array.dtype.isnative and address(array) % array.dtype.alignment == 0


def is_same_view(first: Array, second: Array) -> bool:
    """Whether two arrays have the same elements at the same addresses."""
    layouts = [
        (device_of(x), address(x), tuple(x.shape), byte_strides(x), dtype_name(x)) for x in (first, second)
    ]
    return layouts[0] == layouts[1]


def overlap(first: Array, second: Array, exactly: bool = False) -> bool:
    """Whether two arrays' address ranges overlap. With `exactly`, whether they really share a byte."""
    if device_of(first) != device_of(second) or not (first.nbytes and second.nbytes):
        return False
    return (np.shares_memory if exactly else np.may_share_memory)(_outline(first), _outline(second))


def _outline(array: Array) -> np.ndarray:
    """A NumPy array at the same addresses, for NumPy's overlap tests. They may be a GPU's: never read it."""
    layout = {
        "version": 3,
        "data": (address(array), True),
        "shape": tuple(array.shape),
        "strides": byte_strides(array),
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def to_numpy(array: Array) -> np.ndarray:
    """The values on the host, with no copy if they are there already."""
    if is_cupy(array):
        with array.device:
            return array.get()
    if not is_torch(array):
        return np.asarray(array)
    if (name := dtype_name(array)).startswith(("bfloat16", "float8")):
        # NumPy has no such types of its own, so the bits cross as integers.
        return (
            array.detach()
            .view(torch_dtype(f"int{8 * array.itemsize}"))
            .numpy(force=True)
            .view(numpy_dtype(name))
        )
    return array.numpy(force=True)


def plain_numpy(array: Array) -> np.ndarray:
    values = to_numpy(array)
    return values if is_plain(values) else np.array(values, values.dtype.newbyteorder("="), order="C")


def _as_bytes(array: Array) -> Array:
    """A host array that CuPy and PyTorch may have no dtype for, as rows of bytes. Others stay as they are."""
    if isinstance(array, np.ndarray) and dtype_name(array).startswith(("void", "bytes", "float8")):
        return plain_numpy(array)[..., None].view(np.uint8)
    return array


def to_cupy(array: Array) -> Array:
    if is_cupy(array):
        return array
    array = _as_bytes(array)
    cupy_dtype(dtype_name(array))
    if device_of(array) is None:
        return load_cupy().asarray(plain_numpy(array))
    return load_cupy().from_dlpack(array.detach().resolve_neg())


def to_torch(array: Array) -> Array:
    """A tensor on the device that holds the array."""
    torch = sys.modules["torch"]
    if is_torch(array):
        return array
    if is_cupy(array):
        with array.device:  # PyTorch has no negative strides
            return torch.from_dlpack(array if is_plain(array) else array.copy())
    values = np.require(plain_numpy(_as_bytes(array)), requirements="W")
    if dtype_name(values) == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def like(model: Array, array: Array) -> Array:
    """The values of `array` in the library of `model`, and on its device."""
    if is_torch(model):
        return to_torch(array if model.is_cuda else to_numpy(array)).to(model.device)
    if is_cupy(model):
        with model.device:
            return to_cupy(array)
    return to_numpy(array)


def assign(destination: Array, values: Array) -> None:
    if is_torch(destination):
        destination.copy_(like(destination, values).view(destination.dtype).reshape(destination.shape))
    elif isinstance(destination, np.ndarray) and len(values.shape) > destination.ndim:  # see `_as_bytes`
        destination[...] = to_numpy(values).view(destination.dtype.newbyteorder("="))[..., 0]
    else:
        with on_device_of(destination):
            destination[...] = like(destination, values)


def mark_changed(tensor: Array) -> None:
    """Tell autograd that a tensor was overwritten: it may have saved the old values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
