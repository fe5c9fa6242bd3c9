"""Cached launches, keyed by the arguments' types and shapes.

Checking a call in full takes many times as long as a launch. So a call that has passed becomes a small
generated function, which launches any later call like it. For `kernel(2.0, x, out=y)` it reads, in outline:

    def repeat(args, out):
        a0, a1 = args
        a2 = out
        if type(a0) is not float: return MISS
        if type(a1) is not cupy.ndarray or a1.shape != (1000,) or ...: return MISS
        if a1's address % 16 != 0: return MISS
        ... the same for a2 ...
        if a2 overlaps a1: return MISS
        launch([to_scalar(a0), a1, a2])
        return out

It is generated, as a dataclass's methods are, for speed. A closure that looped over the same tests was
measured to add 0.3 to 0.7 microseconds, which is up to 7% of a whole call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import failure_finder, outs_of
from workbench.runtime.launcher.arrays import address, mark_changed
from workbench.runtime.launcher.launches import PlacedCall, as_parameter
from workbench.runtime.launcher.libraries import TorchLibrary
from workbench.runtime.launcher.scalars import scalar_converter
from workbench.runtime.launcher.signature import ScalarParam

Key = TypeVar("Key")
Value = TypeVar("Value")
CAPACITY = 256  # of each cache that `remember` fills
MISS = object()  # returned in place of a result, when a call needs the full checks
Repeat = Callable[[Sequence[Any], Any], Any]  # takes a call's arguments and its `out`
_PLAIN_SCALARS = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_PER_SHAPE = 16  # calls of one shape that differ in dtype, strides, alignment, library, device or `out`


def remember(cache: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store a value, dropping the oldest one if the cache is full. A look-up stays that of a plain dict."""
    if len(cache) >= CAPACITY:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


class CallCache:
    """The calls that one kernel or program has run. Try `latest`, and after a MISS, `search`."""

    def __init__(self) -> None:
        self.latest: Repeat = lambda args, out: MISS
        self._by_shapes: dict[Hashable, list[Repeat]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CallCache, ()

    def search(self, args: Sequence[Any], out: Any) -> Any:
        """Try the cached calls with these shapes, other than `latest`. Return the result, or MISS."""
        for repeat in self._by_shapes.get(_shapes(args), ()) if self._by_shapes else ():
            if repeat is not self.latest and (result := repeat(args, out)) is not MISS:
                self.latest = repeat
                return result
        return MISS

    def add(self, placed: PlacedCall) -> None:
        """Remember a call that has run, if it needed no copy and its scalars are on the host."""
        call = placed.call
        if call.signature.packings:
            return  # the guards do not look inside structs
        # The guards test only a scalar's type, which does not tell a null pointer's 0 from another integer.
        if placed.is_direct and all(
            arg is None if param.dtype == "null" else isinstance(arg, int | float | np.generic)
            for param, arg in zip(call.signature.params, call.given)
            if isinstance(param, ScalarParam)
        ):
            self.latest, key = _RepeatWriter(placed).function(), _shapes(call.given)
            remember(self._by_shapes, key, [self.latest, *self._by_shapes.get(key, ())][:_PER_SHAPE])


def _shapes(args: Sequence[Any]) -> Hashable:
    return tuple([shape if isinstance(shape := getattr(x, "shape", ()), tuple) else () for x in args])


class _RepeatWriter:
    """Generates the `repeat` function for one checked call: guards on the arguments, and then the launch.

    The operands a0, a1, ... are the arguments and then the arrays of `out`. The function holds no reference
    to them. Other values reach it through its globals, so no text of the user's becomes code.
    """

    def __init__(self, placed: PlacedCall) -> None:
        self.placed, self.library, self.call = placed, placed.library, placed.call
        self.signature, self.cuda = self.call.signature, load_cupy().cuda
        self.torch = sys.modules["torch"] if isinstance(self.library, TorchLibrary) else None
        self.params = [*self.signature.params, *self.signature.outputs]
        self.operands = [*self.call.given, *outs_of(self.call.out, self.signature.returns_tuple)]
        self.arrays = {n: x for n, x in enumerate(self.operands) if self.library.holds(x)}
        self.written = [n for n in self.arrays if self.params[n].name in self.call.destinations]
        self.globals: dict[str, Any] = {"MISS": MISS}

    def function(self) -> Repeat:
        lines = [*self._unpack(), *(f"if {test}: return MISS" for test in self._differences())]
        if self.library.device == self.cuda.runtime.getDevice():
            lines += self._launch()
        else:
            lines += [f"with {self._name(self.cuda.Device(self.library.device))}:"]
            lines += [f"    {line}" for line in self._launch()]
        exec("\n    ".join(["def repeat(args, out):", *lines]), self.globals)
        return self.globals.pop("repeat")

    def _name(self, value: Any) -> str:
        """The name of a new global that holds the value."""
        name = f"known{len(self.globals)}"
        self.globals[name] = value
        return name

    def _unpack(self) -> Iterator[str]:
        count, out = len(self.call.given), self.call.out
        names = [f"a{n}" for n in range(len(self.operands))]
        yield f"if len(args) != {count}: return MISS"
        yield f"[{', '.join(names[:count])}] = args"
        if out is None:
            yield "if out is not None: return MISS"
        elif type(out) is tuple:
            yield f"if type(out) is not tuple or len(out) != {len(out)}: return MISS"
            yield f"[{', '.join(names[count:])}] = out"
        else:
            yield f"a{count} = out"

    def _differences(self) -> Iterator[str]:
        """Yield the guard conditions that mean a MISS. They also store the arrays' addresses in variables."""
        current_device, alignment = self.cuda.runtime.getDevice, self.placed.variants.alignment
        yield f"{self._name(current_device)}() != {current_device()}"
        yield from (f"type(a{n}) is not {self._name(type(x))}" for n, x in enumerate(self.operands))
        for n, array in self.arrays.items():
            yield from (f"a{n}.{fact} != {self._name(value)}" for fact, value in self._layout(array).items())
            pointer = "data_ptr()" if self.torch else "data.ptr"
            yield f"(address{n} := a{n}.{pointer}) % {alignment} != {address(array) % alignment}"
        yield from self._overlaps()
        yield from self._failed_preconditions()
        if self.torch:  # only the full checks can tell whether a tensor has a forward-mode gradient
            needs_gradient = " or ".join(f"a{n}.requires_grad" for n in self.arrays)
            yield f"({needs_gradient}) and {self._name(self.torch.is_grad_enabled)}()"
            yield f"{self._name(self.torch.autograd.forward_ad)}._current_level >= 0"

    def _layout(self, array: Any) -> dict[str, Any]:
        """All that a launch depends on in an array, except its address, by the attribute that gives it."""
        common = {"shape": array.shape, "dtype": array.dtype}
        if not self.torch:
            return common | {"strides": array.strides, "data.device_id": self.library.device}
        strides = {"is_contiguous()": True} if array.is_contiguous() else {"stride()": array.stride()}
        return (
            {"layout": self.torch.strided, **strides, "is_neg()": False} | common | {"device": array.device}
        )

    def _overlaps(self) -> Iterator[str]:
        """Yield the aliasing guards: in-place pairs must alias again, and other written arrays must not."""
        for (n, first), (m, second) in combinations(self.arrays.items(), 2):
            if (self.params[m].name, self.params[n].name) in self.placed.in_place:
                yield f"address{n} != address{m}"
            elif n in self.written or m in self.written:
                yield f"{-first.nbytes} < address{n} - address{m} < {second.nbytes}"

    def _failed_preconditions(self) -> Iterator[str]:
        """Yield a guard for each precondition that reads a scalar. The shape guards cover the others."""
        numbers = {name: str(size) for name, size in self.call.sizes.items()}
        numbers |= {param.name: f"int(a{n})" for n, param in enumerate(self.signature.params)}
        for code, names, _ in self.signature.preconditions:
            if not self.call.sizes.keys() >= set(names):
                given = ", ".join(f"{self._name(name)}: {numbers[name]}" for name in names)
                yield f"{self._name(failure_finder(code))}({{{given}}}) is not None"

    def _launch(self) -> Iterator[str]:
        """Yield the lines that allocate missing outputs and launch. PyTorch tensors are passed by address."""
        slots, results = [], []
        for n, param in enumerate(self.params):
            if isinstance(param, ScalarParam):
                scalar = f"{self._name(scalar_converter(self.signature.name, param))}(a{n})"
                is_plain = param.dtype in _PLAIN_SCALARS and param.lanes == 1
                slots.append(scalar if is_plain else f"{self._name(as_parameter)}({scalar})")
            elif n in self.arrays:
                slots.append(f"address{n}" if self.torch else f"a{n}")
            else:
                allocate = self.library.allocator(param.shape_at(self.call.sizes), param.dtype)
                yield f"a{n} = {self._name(allocate)}()"
                results.append(f"a{n}")
                slots.append(f"a{n}.data_ptr()" if self.torch else f"a{n}")
        yield f"{self._name(self.placed.launcher.run)}([{', '.join(slots)}])"
        if self.torch:
            yield from (f"{self._name(mark_changed)}(a{n})" for n in self.written)
        yield f"return {', '.join(results)}{',' * self.signature.returns_tuple}" if results else "return out"
