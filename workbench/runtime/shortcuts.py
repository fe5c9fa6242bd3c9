"""The short way to launch a call that is like an earlier one.

Checking a call in full takes many times as long as a launch. So a call is reduced to a key that holds all
that the checks look at. If that key has passed them before, only scalars and overlap are left to test.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from workbench.ir import BFLOAT16, Var
from workbench.runtime import arrays
from workbench.runtime.caches import remember
from workbench.runtime.devices import load_cupy
from workbench.runtime.launch import Placed, as_parameter
from workbench.runtime.libraries import TorchLibrary
from workbench.runtime.signature import scalar_converter, shape_of
from workbench.runtime.variants import Variants
from workbench.targets import WIDEST_ACCESS


class Shortcut:
    """What is left to do for a call whose key is known."""

    __slots__ = ("allocators", "hazards", "launcher", "marks_out", "returns_tuple", "scalars")

    def __init__(self, variants: Variants, placed: Placed) -> None:
        call, library = placed.call, placed.library
        graph = call.graph
        self.launcher, self.returns_tuple = placed.launcher, graph.returns_tuple
        self.marks_out = isinstance(library, TorchLibrary)
        self.scalars = [
            (slot, _converter(graph.name, p)) for slot, p in enumerate(graph.params) if isinstance(p, Var)
        ]
        self.allocators = [
            library.allocator(shape_of(each, call.sizes), each.dtype) for each in graph.outputs
        ]

        names = [param.name for param in (*graph.params, *graph.outputs)]
        lengths = {name: array.nbytes for name, array in (placed.inputs | placed.results).items()}
        # A written array overlaps another when the distance between their starts lies between these lengths.
        self.hazards = [
            (
                written,
                other,
                -lengths[names[written]],
                lengths[name],
                (names[written], name) in variants.in_place,
            )
            for written in range(len(graph.params), len(names))
            for other, name in enumerate(names[:written])
            if name in lengths
        ]


def _converter(program: str, param: Var) -> Callable[[Any], Any]:
    to_scalar = scalar_converter(program, param)
    return (lambda value: as_parameter(to_scalar(value))) if param.dtype is BFLOAT16 else to_scalar


class Shortcuts:
    """The calls that one kernel or program has seen."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Shortcut] = {}
        self._cupy_type: type | None = None
        self._tensor_types: set[type] = set()
        self._current_device: Callable[[], int] = int

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcuts, ()

    def learn(self, variants: Variants, placed: Placed, constants: Hashable = None) -> None:
        """Remember a call that has run, if it needed no copy and no change of device."""
        cupy, call = load_cupy(), placed.call
        passed = [*placed.inputs.values(), *call.destinations.values()]
        scalars = [slot for slot, param in enumerate(call.graph.params) if isinstance(param, Var)]
        self._cupy_type, self._current_device = cupy.ndarray, cupy.cuda.runtime.getDevice
        self._tensor_types.update(map(type, filter(arrays.is_torch, passed)))
        if (
            placed.is_direct
            and self._current_device() == placed.library.device
            and all(isinstance(call.given[slot], int | float | np.generic) for slot in scalars)
            and all(type(array) is cupy.ndarray or arrays.is_torch(array) for array in passed)
            and not any(getattr(array, "requires_grad", False) for array in call.destinations.values())
        ):
            key, _ = self._describe(tuple(call.given), call.out, constants)
            remember(self._known, key, Shortcut(variants, placed))

    def _describe(
        self, args: tuple[Any, ...], out: Any, constants: Hashable
    ) -> tuple[tuple[Any, ...], list[Any]]:
        """The key of a call, and its slots: the address of each array, and each scalar as it came."""
        key: list[Any] = [constants, len(args), type(out), self._current_device()]
        slots = []
        for operand in args if out is None else args + out if type(out) is tuple else (*args, out):
            kind = type(operand)
            if kind is self._cupy_type:
                memory = operand.data
                address = memory.ptr
                key += (
                    operand.shape,
                    operand.strides,
                    operand.dtype,
                    memory.device_id,
                    address % WIDEST_ACCESS,
                )
                slots.append(address)
            elif kind in self._tensor_types and operand.is_cuda:
                address = operand.data_ptr()
                key += (operand.shape, operand.is_contiguous(), operand.dtype, operand.get_device())
                key += (address % WIDEST_ACCESS, operand.requires_grad)
                slots.append(address)
            else:
                key.append(kind)
                slots.append(operand)
        return tuple(key), slots

    def call(self, args: tuple[Any, ...], out: Any, constants: Hashable = None) -> Any:
        """The call's result, or None if it must go the long way."""
        if not self._known:
            return None
        try:
            key, slots = self._describe(args, out, constants)
            shortcut = self._known.get(key)
        except RuntimeError:  # a sparse tensor has no address
            return None
        if shortcut is None:
            return None
        for slot, to_scalar in shortcut.scalars:
            slots[slot] = to_scalar(slots[slot])
        launcher = shortcut.launcher
        if out is None:
            results = [allocator() for allocator in shortcut.allocators]
            slots += map(launcher.library.address, results)
            launcher(slots)
            return tuple(results) if shortcut.returns_tuple else results[0]
        for written, other, low, high, in_place in shortcut.hazards:
            distance = slots[written] - slots[other]
            if low < distance < high and (distance or not in_place):
                return None
        launcher(slots)
        if shortcut.marks_out:
            arrays.mark_changed(out)
        return out
