"""Putting a call's arrays where a kernel needs them, and launching it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.errors import ArgumentError
from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments, index_error, outs_of
from workbench.runtime.launcher.arrays import (
    Array,
    address,
    device_of,
    dtype_name,
    is_plain,
    is_same_view,
    is_struct,
    is_torch,
    mark_changed,
    numpy_dtype,
    overlap,
    plain_numpy,
    to_numpy,
)
from workbench.runtime.launcher.layouts import as_stored
from workbench.runtime.launcher.libraries import Library, library_for, working_on
from workbench.runtime.launcher.pointers import read_only_error
from workbench.runtime.launcher.signature import ArrayParam, Formula, ScalarParam, extents_at
from workbench.runtime.launcher.structs import packed_bytes
from workbench.runtime.launcher.tensor_maps import TensorMapParam

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute


class LaunchConfig(NamedTuple):
    """One `__global__` function, and how to launch it."""

    entry: str
    grid: tuple[Formula, ...]
    block: tuple[Formula, ...]
    dynamic_shared_bytes: int
    index_bits: int  # also the width at which it takes symbolic sizes
    params: tuple[str, ...]
    takes_fault_flag: bool
    is_cooperative: bool = False  # whether all its blocks must run at once, for `grid.sync()`
    # ("copy", "check" or "update", output, input), if it is that part of a scatter that can run in place
    role: tuple[str, str, str] | None = None
    tensor_maps: tuple[TensorMapParam, ...] = ()  # its last parameters


def in_running_order(launches: Sequence[Any], in_place: Collection[tuple[str, str]]) -> list[Any]:
    """The launches of a call in which these (output, input) names are one array.

    It needs no copy of such an input. It checks the indices of all its updates before the first, since a
    bad index in an update that is not in place must leave the inputs as they were too.
    """

    def has(launch: Any, role: str) -> bool:
        return bool(launch.role and launch.role[0] == role)

    skipped = [x for x in launches if has(x, "copy") and x.role[1:] in in_place]
    checks = [x for x in launches if has(x, "check")]
    kept = [x for x in launches if x not in skipped + checks]
    first = next((place for place, launch in enumerate(kept) if has(launch, "update")), 0)
    return kept[:first] + checks + kept[first:] if skipped else kept


class LaunchSequence(NamedTuple):
    """One variant of a kernel: its launches in order, and what they need."""

    launches: tuple[LaunchConfig, ...]
    checked_tensors: tuple[str, ...]  # the fault flag is 1 plus a position in this
    module_on: Callable[[int], Any]  # CuPy's Module for the GPU of this number, which is the current one


class Launchable(Protocol):
    """What the launcher needs of a kernel: its variants, and the rules for choosing among them."""

    alignment: int  # in bytes, for wide accesses
    takes_misaligned: bool  # if not, a misaligned array is copied

    @property
    def workspaces(self) -> tuple[ArrayParam, ...]:
        """The arrays that pass values from one launch to the next."""

    @property
    def in_place(self) -> frozenset[tuple[str, str]]:
        """The (output, input) names that may be one array."""

    def sequence_for(
        self, sizes: Mapping[str, int], arrays: Mapping[str, Array], aliased: frozenset[str]
    ) -> LaunchSequence:
        """The variant for these sizes and addresses. Each array named in `aliased` is written in place."""


def as_parameter(scalar: Any) -> Any:
    """A NumPy scalar as a kernel argument. Types that CuPy may lack are passed as their bits."""
    if is_struct(scalar):
        return np.array([scalar])  # CuPy passes a NumPy array of one element by value
    return (
        scalar.view(f"u{scalar.itemsize}") if dtype_name(scalar).startswith(("bfloat", "float8")) else scalar
    )


def store_symbols(module: Any, symbols: Mapping[str, bytes]) -> None:
    """Give the `__constant__` and `__device__` variables of a module on the current GPU their values."""
    runtime = load_cupy().cuda.runtime
    for name, data in symbols.items():
        values = np.frombuffer(data, np.uint8)
        runtime.memcpy(module.get_global_var(name), address(values), len(data), runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()  # the copy may still be under way, and any stream may launch next


def never_empty(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape with each 0 raised to 1: a bad index reads element 0, so that element must exist."""
    return tuple([max(extent, 1) for extent in shape])


def _with_tensor_maps(
    pick: Callable[[Sequence[Any]], Any],
    maps: Sequence[tuple[int, Callable[[int], Any]]],
    slots: Sequence[Any],
) -> tuple[Any, ...]:
    """A launch's arguments, and then a tensor map for the array, or the address, in each of some slots."""
    pointers = (slots[slot] if isinstance(slots[slot], int) else address(slots[slot]) for slot, _ in maps)
    return *pick(slots), *(encode(pointer) for (_, encode), pointer in zip(maps, pointers))


class Launcher:
    """Launches one variant at given sizes. Grids, entry points and argument order are computed once.

    `run` takes a list with a slot for each of the program's parameters and then each output: a CuPy array,
    an address or a NumPy scalar. The sizes, the workspaces and the fault flag get the slots after those.
    """

    def __init__(
        self,
        call: Arguments,
        sequence: LaunchSequence,
        workspaces: Sequence[ArrayParam],
        library: Library,
        in_place: Collection[tuple[str, str]] = (),
    ) -> None:
        signature, sizes = call.signature, call.sizes
        self.name, self.sequence, self.library = signature.name, sequence, library
        self.workspaces = [
            (never_empty(array.shape_at(sizes)), numpy_dtype(array.dtype)) for array in workspaces
        ]
        self._allocators = [  # of bytes, as not every CuPy has every dtype
            library.allocator((math.prod(shape) * dtype.itemsize,), "uint8")
            for shape, dtype in self.workspaces
        ]
        self.may_fault = any(launch.takes_fault_flag for launch in sequence.launches)

        widths = sorted({launch.index_bits for launch in sequence.launches})
        size_slots = [(name, bits) for name in sizes for bits in widths]
        self.sizes = [np.int64(sizes[name]).astype(f"int{bits}") for name, bits in size_slots]
        slots: list[Any] = [*signature.declared_names, *(output.name for output in signature.outputs)]
        slots += [*size_slots, *(array.name for array in workspaces)]

        self.launches = []
        # The launches that run before the first one that changes an input, and whether a later one can fail.
        self.harmless, self.may_fault_later = 0, False
        is_changing = False
        for launch in in_running_order(sequence.launches, in_place):
            grid, block = extents_at(launch.grid, sizes), extents_at(launch.block, sizes)
            if 0 in grid + block:
                continue  # CuPy would launch one block
            updates = bool(launch.role and launch.role[0] == "update" and launch.role[1:] in in_place)
            is_changing |= updates
            self.harmless += not is_changing
            self.may_fault_later |= is_changing and launch.takes_fault_flag and not updates
            positions = [
                slots.index((name, launch.index_bits) if name in sizes else name) for name in launch.params
            ]
            positions += [len(slots)] * launch.takes_fault_flag
            # With fewer than two positions, itemgetter would not give a sequence.
            first = min(positions, default=0)
            pick: Callable[[Sequence[Any]], Any] = (
                itemgetter(*positions)
                if len(positions) > 1
                else itemgetter(slice(first, first + len(positions)))
            )
            if launch.tensor_maps:
                maps = [(slots.index(param.array), param.encoder(sizes)) for param in launch.tensor_maps]
                pick = partial(_with_tensor_maps, pick, maps)
            entry = sequence.module_on(library.device).get_function(launch.entry)
            if shared_bytes := launch.dynamic_shared_bytes:
                load_cupy().cuda.driver.funcSetAttribute(
                    entry.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
                )
            if launch.is_cooperative:
                entry = partial(entry, enable_cooperative_groups=True)
            self.launches.append((entry, grid, block, pick, shared_bytes))

    def scratch(self, allocate: Allocate | None = None) -> list[Array]:
        """Fresh workspaces and a cleared fault flag. Each call has its own, so streams never share them."""
        if allocate:
            made = [allocate(shape, dtype) for shape, dtype in self.workspaces]
        else:
            made = [allocator() for allocator in self._allocators]
        return [*made, self.library.zeros((1,), "int32")] if self.may_fault else made

    def enqueue(self, slots: Sequence[Any], launches: Sequence[Any] | None = None) -> None:
        """Launch on the current stream, given all the slots."""
        stream = self.library.stream()
        for entry, grid, block, pick, shared_bytes in self.launches if launches is None else launches:
            entry(grid, block, pick(slots), shared_bytes, stream)

    def run(self, slots: list[Any]) -> None:
        """Append sizes and scratch to `slots`, launch, and raise if an index was out of range."""
        slots += self.sizes
        if not (self._allocators or self.may_fault):
            return self.enqueue(slots)
        scratch = self.scratch()
        slots += map(self.library.address, scratch)
        if not self.may_fault:
            return self.enqueue(slots)
        self.enqueue(slots, self.launches[: self.harmless])
        self._raise_if_faulted(scratch[-1])
        self.enqueue(slots, self.launches[self.harmless :])
        if self.may_fault_later:
            self._raise_if_faulted(scratch[-1])

    def _raise_if_faulted(self, flag: Array) -> None:
        if fault := flag.item():  # the only wait for the GPU
            raise index_error(self.name, self.sequence.checked_tensors[fault - 1])


class PlacedCall:
    """A call with its inputs copied to the GPU if needed, and outputs allocated. That GPU must be current."""

    def __init__(self, variants: Launchable, call: Arguments, library: Library) -> None:
        self.variants, self.call, self.library = variants, call, library
        self.inputs: dict[str, Array] = {}  # each contiguous, with its dimensions in the order of memory
        self._views = {p.name: as_stored(call.values[p.name], p.order) for p in call.signature.inputs}
        for param in call.signature.inputs:
            self.inputs[param.name] = self._pointee(param) if call.signature.follows_c else self._input(param)
        self.results = {output.name: self._result(output) for output in call.signature.outputs}
        self.results |= {p.name: self.inputs[p.name] for p in call.signature.inputs if p.updated}
        # The (output, input) names that are one array in this call.
        self.in_place = {
            (output, name)
            for output in call.destinations
            for name, array in self.inputs.items()
            if name != output and address(self.results[output]) == address(array)
        }
        sequence = variants.sequence_for(
            call.sizes, self.inputs | self.results, frozenset().union(*self.in_place)
        )
        self.launcher = Launcher(call, sequence, variants.workspaces, library, self.in_place)

    def _is_usable(self, array: Array) -> bool:
        return is_plain(array) and (
            self.variants.takes_misaligned or address(array) % self.variants.alignment == 0
        )

    def _input(self, param: ArrayParam) -> Array:
        """The caller's array if the kernel can use it directly, else a copy on the GPU."""
        given = self._views[param.name]
        if not given.nbytes:
            return self.library.zeros(never_empty(given.shape), param.dtype)
        array = self.library.adopt(given)
        # A copy that another library made on the way would go back to its pool in the order of its stream.
        is_borrowed_copy = device_of(given) is not None and address(array) != address(given)
        updated = (self.call.values[p.name] for p in self.call.signature.inputs if p.updated and p != param)
        needs_copy = is_borrowed_copy or not self._is_usable(array) or any(overlap(array, x) for x in updated)
        return self.library.copy(array) if needs_copy else array

    def _pointee(self, param: ArrayParam) -> Array:
        """The array that a pointer points to on the GPU. Arguments that overlap still do so there."""
        given, signature = self.call.values[param.name], self.call.signature
        if not given.nbytes:
            return self.library.zeros((1,), "uint8")
        array = self.library.adopt(given)
        is_copy = address(array) != address(given)
        if not is_plain(array) or (
            device_of(given) is not None and (is_copy or param.name in signature.unwritable)
        ):
            array, is_copy = self.library.copy(array), True
        for name, placed in self.inputs.items():
            other, is_written = self.call.values[name], {name, param.name} & self.call.destinations.keys()
            was_copied = address(placed) != address(other)
            # Two that are only read share one copy too, since a third pointer may write it.
            if is_same_view(given, other) and (is_written or (is_copy and was_copied)):
                return placed
            if is_written and (is_copy or was_copied) and overlap(given, other, exactly=True):
                reason = (
                    f"arguments {name!r} and {param.name!r} overlap, and their copies on the GPU would not"
                )
                raise ArgumentError("call", signature.name, reason, "pass views of one CuPy or PyTorch array")
        return array

    def _result(self, output: ArrayParam) -> Array:
        """The caller's `out` if the kernel can write to it safely, else a new array."""
        wanted = self.call.destinations.get(output.name)
        if (
            wanted is not None
            and self.library.holds(wanted)
            and self._is_usable(wanted)
            and all(
                not overlap(wanted, array)
                or ((output.name, name) in self.variants.in_place and address(wanted) == address(array))
                for name, array in self.inputs.items()
            )
        ):
            return wanted
        return self.library.allocator(output.shape_at(self.call.sizes), output.dtype)()

    def slots(self) -> list[Any]:
        """The argument list for `Launcher.run`: each parameter's scalar or address, then the outputs'."""
        signature, values = self.call.signature, self.call.values
        slots = {
            param.name: as_parameter(values[param.name])
            if isinstance(param, ScalarParam)
            else address(self.inputs[param.name])
            for param in signature.params
        }
        for struct in (packing for packing in signature.packings if packing.container):
            if struct.boxes:
                array = self.inputs[struct.name]
                tensor = TensorMapParam(
                    struct.name, array.itemsize, tuple(values[struct.name].shape), *struct.boxes
                )
                slots[struct.name] = tensor.encoder({})(slots[struct.name])
                continue
            addresses = {name: np.uint64(address(array)) for name, array in self.inputs.items()}
            slots[struct.name] = as_parameter(np.void(packed_bytes(struct, values | addresses)))
        outputs = [address(self.results[output.name]) for output in signature.outputs]
        return [slots[name] for name in signature.declared_names] + outputs

    @property
    def is_direct(self) -> bool:
        """Whether the kernel got the caller's own arrays, so that a similar call needs no copies either."""
        call, outs = self.call, outs_of(self.call.out, returns_tuple=False)
        return (
            bool(self.inputs or outs)
            and all(
                call.values[p.name] is given and self.inputs[p.name] is self._views[p.name]
                for p, given in zip(call.signature.params, call.given)
                if p.name in self.inputs
            )
            and all(result is out for result, out in zip(self.results.values(), outs))
        )


def run_call(variants: Launchable, call: Arguments) -> tuple[Any, PlacedCall]:
    """Launch a call whose arguments are checked. Return its result, and a PlacedCall for the CallCache."""
    library = library_for(call.model)
    with working_on(call, library):
        placed = PlacedCall(variants, call, library)
        placed.launcher.run(placed.slots())
        for name in call.signature.unwritable:
            before = plain_numpy(call.values[name])
            if before.nbytes and to_numpy(placed.inputs[name]).tobytes() != before.tobytes():
                raise read_only_error(call.signature, name)
        for destination in filter(is_torch, call.destinations.values()):
            mark_changed(destination)
        return call.deliver(placed.results), placed
