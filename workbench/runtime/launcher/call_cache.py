"""Cached launches, keyed by the arguments' types and shapes.

Checking a call in full takes many times as long as a launch. So once a call has passed, a later call whose
arguments have the same types, layouts and alignment goes straight to the launch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments, failure_finder, outs_of, scalar_converter
from workbench.runtime.launcher.arrays import mark_changed
from workbench.runtime.launcher.caches import remember
from workbench.runtime.launcher.launches import PlacedCall, as_parameter
from workbench.runtime.launcher.libraries import TorchLibrary
from workbench.runtime.launcher.signature import ScalarParam, Signature

MISS = object()  # returned in place of a result, when a call needs the full checks
Repeat = Callable[[Sequence[Any], Any], Any]  # takes a call's arguments and its `out`
_PER_SHAPE = 16  # calls of one shape that differ in dtype, alignment, library, device or `out`


class CallCache:
    """The calls that one kernel or program has run. Try `latest`, and after a MISS, `search`."""

    def __init__(self) -> None:
        self.latest: Repeat = lambda args, out: MISS
        self._by_shapes: dict[Hashable, list[Repeat]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CallCache, ()

    def search(self, args: Sequence[Any], out: Any) -> Any:
        """Run the call as a repeat of an earlier one than the latest, or return MISS."""
        for repeat in self._by_shapes.get(_shapes(args), ()) if self._by_shapes else ():
            if repeat is not self.latest and (result := repeat(args, out)) is not MISS:
                self.latest = repeat
                return result
        return MISS

    def add(self, placed: PlacedCall) -> None:
        """Remember a call that has run, if it needed no copy and its scalars are on the host."""
        call = placed.call
        scalars = [arg for p, arg in zip(call.signature.params, call.given) if isinstance(p, ScalarParam)]
        if placed.is_direct and all(isinstance(scalar, int | float | np.generic) for scalar in scalars):
            self.latest, key = _repeater(placed), _shapes(call.given)
            remember(self._by_shapes, key, [self.latest, *self._by_shapes.get(key, ())][:_PER_SHAPE])


def _shapes(args: Sequence[Any]) -> Hashable:
    return tuple([shape if isinstance(shape := getattr(x, "shape", ()), tuple) else () for x in args])


def _repeater(placed: PlacedCall) -> Repeat:
    """A function that launches a call if it is like this one in all that the full checks look at.

    The operands are the arguments and then the arrays of `out`. It keeps none of this call's alive.
    """
    call, library, signature = placed.call, placed.library, placed.call.signature
    params = [*signature.params, *signature.outputs]
    first = [*call.given, *outs_of(call.out, signature.returns_tuple)]
    layout_of, address, alignment = library.layout_of, library.address, placed.variants.alignment
    arrays = [
        (n, type(x), layout_of(x), address(x) % alignment) for n, x in enumerate(first) if library.holds(x)
    ]
    positions = [n for n, *_ in arrays]
    scalars = [
        (n, type(first[n]), _converter(signature, p))
        for n, p in enumerate(params)
        if isinstance(p, ScalarParam)
    ]
    written = [n for n in positions if params[n].name in call.destinations]
    pairs = [(n, m) for n in written for m in positions if m != n]
    aliased = [(n, m) for n, m in pairs if (params[n].name, params[m].name) in placed.in_place]
    # Two operands overlap if their addresses differ by more than the third number and less than the fourth.
    disjoint = [(n, m, -first[n].nbytes, first[m].nbytes) for n, m in pairs if (n, m) not in aliased]
    meets_preconditions, launch = _precondition_check(call), _launch_function(placed)
    is_torch, current_device = isinstance(library, TorchLibrary), load_cupy().cuda.runtime.getDevice
    device, out_type, count = current_device(), type(call.out), len(first)

    def repeat(args: Sequence[Any], out: Any) -> Any:
        operands = [*args] if out is None else [*args, *out] if type(out) is tuple else [*args, out]
        if type(out) is not out_type or len(operands) != count or current_device() != device:
            return MISS
        starts = [*operands]  # with an address in place of each array
        for n, kind, layout, offset in arrays:
            array = operands[n]
            if type(array) is not kind or layout_of(array) != layout:
                return MISS
            starts[n] = start = address(array)
            if start % alignment != offset:
                return MISS
        for n, m, low, high in disjoint:
            if low < starts[n] - starts[m] < high:
                return MISS
        for n, m in aliased:
            if starts[n] != starts[m]:
                return MISS
        for n, kind, convert in scalars:
            if type(operands[n]) is not kind:
                return MISS
            starts[n] = operands[n] = convert(operands[n])
        if meets_preconditions and not meets_preconditions(args):
            return MISS
        if not is_torch:
            result = launch(operands)  # CuPy takes its own arrays as they are
        elif _autograd_may_follow([operands[n] for n in positions]):
            return MISS
        else:
            result = launch(starts)
            for n in written:
                mark_changed(operands[n])
        return result if out is None else out

    return repeat


def _precondition_check(call: Arguments) -> Callable[[Sequence[Any]], bool] | None:
    """A test of other scalars with this call's shapes, or None if no precondition reads a scalar."""
    sizes, position = call.sizes, {param.name: n for n, param in enumerate(call.signature.params)}
    checks = [
        (failure_finder(code), names)
        for code, names, _ in call.signature.preconditions
        if position.keys() & names
    ]

    def holds(args: Sequence[Any]) -> bool:
        return all(
            find({name: int(args[position[name]]) if name in position else sizes[name] for name in names})
            is None
            for find, names in checks
        )

    return holds if checks else None


def _launch_function(placed: PlacedCall) -> Callable[[list[Any]], Any]:
    """A function of the operands' slots that launches on the arrays' GPU, and returns any new outputs."""
    call, library, run = placed.call, placed.library, placed.launcher.run
    returned, returns_tuple = call.signature.outputs if call.out is None else (), call.signature.returns_tuple
    is_torch = isinstance(library, TorchLibrary)
    allocators = [library.allocator(output.shape_at(call.sizes), output.dtype) for output in returned]

    def allocate_and_run(slots: list[Any]) -> Any:
        results = [allocate() for allocate in allocators]
        run([*slots, *(map(library.address, results) if is_torch else results)])
        return tuple(results) if returns_tuple else results[0]

    launch, cuda = allocate_and_run if allocators else run, load_cupy().cuda
    is_current = cuda.runtime.getDevice() == library.device
    return launch if is_current else partial(_on_device, cuda.Device(library.device), launch)


def _converter(signature: Signature, param: ScalarParam) -> Callable[[Any], Any]:
    convert = scalar_converter(signature.name, param)
    return (lambda value: as_parameter(convert(value))) if param.dtype == "bfloat16" else convert


def _on_device(device: Any, launch: Callable[[list[Any]], Any], slots: list[Any]) -> Any:
    with device:
        return launch(slots)


def _autograd_may_follow(tensors: Sequence[Any]) -> bool:
    """Whether only the full checks can tell that no tensor needs a gradient."""
    torch = sys.modules["torch"]
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
