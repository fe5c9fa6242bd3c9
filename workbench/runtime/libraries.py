"""Device memory and streams, through the library that the caller's arrays belong to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from workbench.ir import DType
from workbench.runtime import arrays
from workbench.runtime.arrays import Array
from workbench.runtime.devices import load_cupy


class CupyLibrary:
    """CuPy's memory pool and current stream. NumPy arrays and CPU tensors are copied through it too."""

    def __init__(self, device: int) -> None:
        self.cupy, self.device = load_cupy(), device

    def holds(self, array: Array) -> bool:
        return arrays.is_cupy(array)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        return partial(self.cupy.empty, shape, dtype.numpy)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.cupy.zeros(shape, dtype.numpy)

    def plain(self, array: Array) -> Array:
        """The array as a kernel needs it, copied only if it must be."""
        array = arrays.to_cupy(array)
        return array if arrays.is_plain(array) else array.copy(order="C")

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr

    def stream(self) -> Any:
        return None  # a launch then takes CuPy's current one


class TorchLibrary:
    """PyTorch's caching allocator and current stream."""

    def __init__(self, device: int) -> None:
        self.torch, self.device = sys.modules["torch"], device
        self.place = self.torch.device("cuda", device)
        self.address = self.torch.Tensor.data_ptr

    def holds(self, array: Array) -> bool:
        return arrays.is_torch(array) and array.is_cuda

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        return partial(self.torch.empty, shape, dtype=arrays.torch_dtype(dtype), device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.allocator(shape, dtype)().zero_()

    def plain(self, array: Array) -> Array:
        if self.holds(array) and arrays.is_plain(array):
            return array
        return arrays.to_torch(array).detach().to(self.place).resolve_neg().contiguous()

    def stream(self) -> Any:
        # Triton and torch.compile ask this way too: torch.cuda.current_stream() takes as long as a launch.
        return SimpleNamespace(ptr=self.torch._C._cuda_getCurrentRawStream(self.device))


Library = CupyLibrary | TorchLibrary


def library_for(model: Array | None) -> Library:
    device = None if model is None else arrays.device_of(model)
    if device is None:
        return CupyLibrary(load_cupy().cuda.runtime.getDevice())
    return TorchLibrary(device) if arrays.is_torch(model) else CupyLibrary(device)
