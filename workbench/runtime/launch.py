"""Running a kernel on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from workbench import cuda
from workbench.errors import KernelError, SetupError
from workbench.ir import BFLOAT16, INT32, Buffer, Var, evaluate_size
from workbench.runtime import arrays
from workbench.runtime.arrays import Array
from workbench.runtime.devices import device_target, find_gpu, load_cupy
from workbench.runtime.libraries import Library, library_for
from workbench.runtime.signature import Call, index_error, shape_of
from workbench.runtime.variants import Variant, Variants

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute


def load(variant: Variant, device: int) -> list[Any]:
    """The variant's entry points on the current GPU, compiled if this is the first use."""
    if device not in variant.loaded:
        cupy, source = load_cupy(), variant.source
        cubin = cuda.compile_source(source.text, device_target(device).arch).cubin
        module = cupy.cuda.Module()
        try:
            module.load(cubin)
        except cupy.cuda.driver.CUDADriverError as error:
            gpu = find_gpu()
            fix = (
                "restart Python if an earlier kernel crashed; else install the NVRTC that matches the driver"
            )
            fix += f" (CUDA {gpu.driver_version // 1000})" if gpu else ""
            raise SetupError("load", "the compiled kernel", f"the driver answers {error}", fix) from error
        entries = [module.get_function(name) for name in source.entries]
        for entry, dynamic in zip(entries, source.dynamic_shared_bytes):
            if dynamic:
                cupy.cuda.driver.funcSetAttribute(entry.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        variant.loaded[device] = entries
    return variant.loaded[device]


def as_parameter(scalar: Any) -> Any:
    """CuPy passes a NumPy scalar at its own width. Not every release knows bfloat16, so that goes as bits."""
    return scalar.view(np.uint16) if scalar.dtype.name == BFLOAT16.name else scalar


def _never_empty(shape: Sequence[int]) -> tuple[int, ...]:
    """An index that is out of range reads element 0 before the call raises, so there must be one."""
    return tuple([max(extent, 1) for extent in shape])


class Launcher:
    """A variant's launches at given sizes, with all that can be worked out before a call.

    `run` takes a list with a slot for each of the program's parameters and then each output: a CuPy array,
    an address or a NumPy scalar. The sizes, the workspaces and the fault flag get the slots after those.
    """

    def __init__(
        self, variants: Variants, variant: Variant, sizes: Mapping[str, int], library: Library
    ) -> None:
        graph = self.graph = variants.graph
        self.library, self.variant = library, variant
        self.workspaces = [
            (_never_empty(shape_of(buffer, sizes)), buffer.dtype) for buffer in variants.workspaces
        ]
        self._allocators = [library.allocator(*workspace) for workspace in self.workspaces]
        self.may_fault = any(variant.source.takes_fault_flag)

        widths = sorted({function.index_bits or 64 for function in variant.functions})
        size_slots = [(name, bits) for name in sizes for bits in widths]
        self.sizes = [np.int64(sizes[name]).astype(f"int{bits}") for name, bits in size_slots]
        slots: list[Any] = [param.name for param in (*graph.params, *graph.outputs)]
        slots += [*size_slots, *(buffer.name for buffer in variants.workspaces)]

        self.launches = []
        for number, function in enumerate(variant.functions):
            grid, block = (
                tuple([evaluate_size(n, sizes) for n in dims]) for dims in (function.grid, function.block)
            )
            if min(grid + block) <= 0:
                continue  # CuPy would launch one block
            positions = [
                slots.index((param.name, function.index_bits or 64) if param in graph.sizes else param.name)
                for param in function.params
            ]
            positions += [len(slots)] * variant.source.takes_fault_flag[number]
            # With one position, itemgetter would give the item and not a sequence.
            pick = (
                itemgetter(*positions)
                if len(positions) > 1
                else itemgetter(slice(positions[0], positions[0] + 1))
            )
            entry = load(variant, library.device)[number]
            self.launches.append((entry, grid, block, pick, variant.source.dynamic_shared_bytes[number]))

    def scratch(self, allocate: Allocate | None = None) -> list[Array]:
        """Fresh workspaces and a cleared fault flag. Each call has its own, so streams never share them."""
        if allocate:
            made = [allocate(shape, dtype.numpy) for shape, dtype in self.workspaces]
        else:
            made = [allocator() for allocator in self._allocators]
        return [*made, self.library.zeros((1,), INT32)] if self.may_fault else made

    def enqueue(self, slots: Sequence[Any]) -> None:
        stream = self.library.stream()
        for entry, grid, block, pick, shared_bytes in self.launches:
            entry(grid, block, pick(slots), shared_bytes, stream)

    def run(self, slots: list[Any]) -> None:
        slots += self.sizes
        if not (self._allocators or self.may_fault):
            return self.enqueue(slots)
        scratch = self.scratch()
        slots += map(self.library.address, scratch)
        self.enqueue(slots)
        if self.may_fault and (fault := scratch[-1].item()):  # the only wait for the GPU
            raise index_error(self.graph, self.variant.source.checked_tensors[fault - 1])


class Placed:
    """A call whose arrays lie on the GPU as the kernel needs them. Make and use it with that GPU current."""

    def __init__(self, variants: Variants, call: Call, library: Library) -> None:
        self.call, self.library = call, library
        self.inputs = {each.name: self._input(each) for each in call.graph.inputs}
        self.results = {output.name: self._result(variants, output) for output in call.graph.outputs}
        variant = variants.select(call.sizes, self.inputs | self.results)
        self.launcher = Launcher(variants, variant, call.sizes, library)

    def _input(self, buffer: Buffer) -> Array:
        array = self.call.values[buffer.name]
        if not array.nbytes:
            return self.library.zeros(_never_empty(array.shape), buffer.dtype)
        return self.library.plain(array)

    def _result(self, variants: Variants, output: Buffer) -> Array:
        """The caller's `out` if the kernel can write to it safely, else a new array."""
        wanted = self.call.destinations.get(output.name)
        if (
            wanted is not None
            and self.library.holds(wanted)
            and arrays.is_plain(wanted)
            and all(
                not arrays.overlap(wanted, array)
                or (
                    (output.name, name) in variants.in_place
                    and arrays.address(wanted) == arrays.address(array)
                )
                for name, array in self.inputs.items()
            )
        ):
            return wanted
        return self.library.allocator(shape_of(output, self.call.sizes), output.dtype)()

    def slots(self) -> list[Any]:
        address, values = self.library.address, self.call.values
        return [
            as_parameter(values[param.name]) if isinstance(param, Var) else address(self.inputs[param.name])
            for param in self.call.graph.params
        ] + [address(result) for result in self.results.values()]

    @property
    def is_direct(self) -> bool:
        """Whether the kernel got the caller's own arrays, so that a like call needs no preparation."""
        call = self.call
        outs = () if call.out is None else call.out if type(call.out) is tuple else (call.out,)
        return (
            bool(self.inputs or outs)
            and all(
                self.inputs.get(p.name, given) is given for p, given in zip(call.graph.params, call.given)
            )
            and all(result is out for result, out in zip(self.results.values(), outs))
        )


def run(variants: Variants, call: Call) -> tuple[Any, Placed]:
    """What the call returns, and how it was placed."""
    library, cupy = library_for(call.model), load_cupy()
    with cupy.cuda.Device(library.device):
        placed = Placed(variants, call, library)
        try:
            placed.launcher.run(placed.slots())
        except cupy.cuda.driver.CUDADriverError as error:
            fix = "run kernel.check(...) to look for the cause; after an illegal address, restart Python"
            raise KernelError("launch", call.graph.name, f"the driver answers {error}", fix) from error
        for destination in filter(arrays.is_torch, call.destinations.values()):
            arrays.mark_changed(destination)
        return call.deliver(placed.results), placed


class Prepared:
    """A call that only launches: it checks nothing, allocates nothing and never waits. Made for timing."""

    def __init__(self, variants: Variants, call: Call, allocate: Allocate | None = None) -> None:
        self._placed = placed = Placed(variants, call, library_for(call.model))
        self._scratch = placed.launcher.scratch(allocate)
        self._slots = [*placed.slots(), *placed.launcher.sizes, *map(arrays.address, self._scratch)]

    @property
    def results(self) -> tuple[Array, ...]:
        """The device arrays that it writes. They are those of `out` if these are contiguous device arrays."""
        return tuple(self._placed.results.values())

    def __call__(self) -> None:
        self._placed.launcher.enqueue(self._slots)
