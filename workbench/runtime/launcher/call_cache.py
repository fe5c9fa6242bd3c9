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
from workbench.runtime.launcher.arguments import failure_finder, outs_of, scalar_converter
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
    out_type, types = type(call.out), list(map(type, first))
    arrays = [(n, layout_of(x), address(x) % alignment) for n, x in enumerate(first) if library.holds(x)]
    written = [n for n, _, _ in arrays if params[n].name in call.destinations]
    # Two operands overlap if their addresses differ by more than the third number and less than the fourth.
    pairs = [(n, m, -first[n].nbytes, first[m].nbytes) for n in written for m, _, _ in arrays if m != n]
    aliased = [(n, m) for n, m, _, _ in pairs if (params[n].name, params[m].name) in placed.in_place]
    disjoint = [pair for pair in pairs if pair[:2] not in aliased]
    converters = [(n, _converter(signature, p)) for n, p in enumerate(params) if isinstance(p, ScalarParam)]
    scalars, sizes = {params[n].name: n for n, _ in converters}, call.sizes
    # The shapes are those of a call that passed, so only a precondition that reads a scalar can fail now.
    preconditions = [(code, names) for code, names, _ in signature.preconditions if scalars.keys() & names]
    returned = signature.outputs if call.out is None else ()
    allocators = [library.allocator(output.shape_at(sizes), output.dtype) for output in returned]
    is_torch, current_device = isinstance(library, TorchLibrary), load_cupy().cuda.runtime.getDevice
    device, run = current_device(), placed.launcher.run

    def launch_and_return(slots: list[Any]) -> Any:
        results = [allocate() for allocate in allocators]
        slots += map(address, results) if is_torch else results
        run(slots)
        return tuple(results) if signature.returns_tuple else results[0]

    launch = launch_and_return if allocators else run
    if device != library.device:
        launch = partial(_on_device, load_cupy().cuda.Device(library.device), launch)

    def repeat(args: Sequence[Any], out: Any) -> Any:
        operands = [*args] if out is None else [*args, *out] if type(out) is tuple else [*args, out]
        if type(out) is not out_type or [*map(type, operands)] != types or current_device() != device:
            return MISS
        starts = operands.copy()  # with an address in place of each array
        for n, layout, offset in arrays:
            if layout_of(operands[n]) != layout:
                return MISS
            starts[n] = start = address(operands[n])
            if start % alignment != offset:
                return MISS
        for n, m, low, high in disjoint:
            if low < starts[n] - starts[m] < high:
                return MISS
        for n, m in aliased:
            if starts[n] != starts[m]:
                return MISS
        for code, names in preconditions:
            numbers = {name: int(args[scalars[name]]) if name in scalars else sizes[name] for name in names}
            if failure_finder(code)(numbers) is not None:
                return MISS
        if is_torch and _autograd_may_follow([operands[n] for n, _, _ in arrays]):
            return MISS
        slots = starts if is_torch else operands  # CuPy takes its own arrays as they are
        for n, convert in converters:
            slots[n] = convert(operands[n])
        result = launch(slots)
        for n in written if is_torch else ():
            mark_changed(operands[n])
        return result if out is None else out

    return repeat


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
