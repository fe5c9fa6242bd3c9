"""Device memory and streams, through the library that the caller's arrays belong to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments, outs_of
from workbench.runtime.launcher.arrays import (
    Array,
    cuda_interface,
    cupy_dtype,
    device_of,
    is_cupy,
    is_torch,
    to_cupy,
    to_torch,
    torch_dtype,
)


class CupyLibrary:
    """CuPy's memory pool and current stream. NumPy arrays and CPU tensors are copied through it too."""

    address = attrgetter("data.ptr")

    def __init__(self, device: int) -> None:
        self.cupy, self.device = load_cupy(), device
        self.stream: Callable[[], Any] = partial(self.cupy.cuda.get_current_stream, device)

    def holds(self, array: Array) -> bool:
        return is_cupy(array)

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        """A function that makes a new uninitialized array of this shape and type at each call."""
        return partial(self.cupy.empty, shape, cupy_dtype(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.cupy.zeros(shape, cupy_dtype(dtype))

    def adopt(self, array: Array) -> Array:
        """Convert the array to this library's type, with no copy if it is on the GPU."""
        return to_cupy(array)

    def copy(self, array: Array) -> Array:
        return array.copy(order="C")


class TorchLibrary:
    """PyTorch's caching allocator and current stream."""

    def __init__(self, device: int) -> None:
        self.torch, self.device = sys.modules["torch"], device
        self.place = self.torch.device("cuda", device)
        self.address = self.torch.Tensor.data_ptr

    def holds(self, array: Array) -> bool:
        return is_torch(array) and array.is_cuda

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        """A function that makes a new uninitialized tensor of this shape and type at each call."""
        return partial(self.torch.empty, shape, dtype=torch_dtype(dtype), device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.allocator(shape, dtype)().zero_()

    def adopt(self, array: Array) -> Array:
        return array if self.holds(array) else to_torch(array).detach().to(self.place)

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self.torch.contiguous_format)

    def stream(self) -> Any:
        # Triton and torch.compile ask this way too: torch.cuda.current_stream() takes as long as a launch.
        return SimpleNamespace(ptr=self.torch._C._cuda_getCurrentRawStream(self.device))


Library = CupyLibrary | TorchLibrary


def library_for(array: Array | None) -> Library:
    """The library and GPU of this array. For the host's arrays, it is CuPy on the current GPU."""
    device = None if array is None else device_of(array)
    if device is None:
        return CupyLibrary(load_cupy().cuda.runtime.getDevice())
    return TorchLibrary(device) if is_torch(array) else CupyLibrary(device)


def wait_for(waiting: int, streams: Collection[int]) -> None:
    """Make the stream `waiting` wait for the work now queued on `streams`. The host does not wait."""
    for stream in streams:
        cuda = load_cupy().cuda
        event = cuda.Event(disable_timing=True)
        event.record(SimpleNamespace(ptr=stream))
        cuda.runtime.streamWaitEvent(waiting, event.ptr)


@contextmanager
def working_on(arguments: Arguments, library: Library) -> Iterator[None]:
    """Make the library's GPU current, for a call that runs on the library's stream.

    Arrays of other libraries have their own streams. The call waits for the work queued on those, and their
    later work waits for the call. This also keeps each library's stream-ordered allocator safe.
    """
    given = [*arguments.given, *outs_of(arguments.out, arguments.signature.returns_tuple)]
    with load_cupy().cuda.Device(library.device):
        own = library.stream().ptr
        foreign = [array for array in arguments.arrays if not library.holds(array)]
        others = {library_for(array).stream().ptr for array in foreign if device_of(array) == library.device}
        others |= {cuda_interface(value).get("stream") or own for value in given}
        others.discard(own)
        wait_for(own, others)
        try:
            yield
        finally:
            wait_for(own, others)  # another library may be copying from a result that is about to be freed
            for other in others:
                wait_for(other, [own])
