"""The problem that a search tunes: the test oracle, the arguments and the target, all picklable."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ArgumentError
from workbench.frontend import Spec
from workbench.runtime.binding import bind, misaligned_in, within_memory
from workbench.runtime.in_place_calls import Pair
from workbench.runtime.launcher.arrays import address, device_of, is_plain, plain_numpy
from workbench.runtime.launcher.layouts import Order, as_stored, from_stored
from workbench.runtime.launcher.signature import ArrayParam, ScalarParam, Signature
from workbench.runtime.prepared_call import with_random_arrays
from workbench.runtime.verify.aliasing import host_arrays, overlapping_groups
from workbench.runtime.verify.oracles import Oracle
from workbench.search.tunables.tunable import Tunable
from workbench.targets import WIDEST_ACCESS, Target

MAX_COPIED_BYTES = 2**25  # inputs up to this size are copied, so that the caller may change them meanwhile
MAX_DATA_BYTES = 2**31  # larger inputs stay with the caller, and test inputs take their place
SMALLEST_SIZE = 8  # of a dimension that is shrunk


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a worker needs to make test inputs and check a kernel on them."""

    oracle: Oracle
    args: tuple[Any, ...]  # scalars, the caller's arrays in NumPy, and specs
    target: Target
    misaligned: frozenset[str] = frozenset()  # the inputs that start off a 16-byte boundary on a GPU
    most_kinds: int | None = None  # how many kinds of test input to use, or None for all
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # the key under which workers cache it
    # For a kernel that takes pointers: each piece of memory, as the offsets in bytes of the arrays in it.
    layout: tuple[dict[str, int], ...] = ()
    sanitizes: bool = False  # see Tunable
    orders: Mapping[str, Order] = field(default_factory=dict)  # of the inputs that are not stored row-major
    in_place: frozenset[Pair] = frozenset()  # see Tunable

    @classmethod
    def of(cls, tunable: Tunable, target: Target) -> Problem:
        """The problem of one call, with the caller's arrays in NumPy unless they are too large."""
        problem = (cls._of_pointers if tunable.signature.follows_c else cls._of_tensors)(tunable, target)
        if not problem.result_elements:
            reason = "its result is empty, so no kernel would run"
            fix = "tune it on inputs of the size that matters"
            if not problem.signature.results:
                reason, fix = "it can write to no argument, so nothing can be verified", "pass it an output"
            raise ArgumentError("tune", tunable.name, reason, fix)
        return problem

    @classmethod
    def _of_pointers(cls, tunable: Tunable, target: Target) -> Problem:
        """The problem of a kernel in C. Even large arrays are copied, as no test input can replace them."""
        call = bind(tunable.signature, tunable.args, needs_data=False)
        with within_memory(tunable.name):
            call = with_random_arrays(call, {}, on_gpu=False)
            copies, misaligned = host_arrays(call.inputs, keeps_overlaps=True, copy=True), misaligned_in(call)
        starts = {
            name: address(array) % WIDEST_ACCESS if device_of(array) is not None and is_plain(array) else 0
            for name, array in call.inputs.items()
        }
        layout = [
            {name: starts[next(iter(group))] + offset for name, offset in group.items()}
            for group in overlapping_groups(call.inputs)
        ]
        args = tuple([copies.get(param.name, arg) for param, arg in zip(call.signature.params, call.given)])
        oracle = tunable.oracle(target)
        return cls(oracle, args, target, misaligned, layout=tuple(layout), sanitizes=tunable.sanitizes)

    @classmethod
    def _of_tensors(cls, tunable: Tunable, target: Target) -> Problem:
        call = bind(tunable.signature, tunable.args, needs_data=False)
        oracle, values, inputs = tunable.oracle(target), call.values, call.inputs
        total = sum(array.nbytes for array in inputs.values())

        def stored(param: ArrayParam | ScalarParam, given: Any) -> Any:
            if isinstance(param, ScalarParam):
                return given if type(given) in (bool, int, float) else values[param.name]
            # Which elements a gather reads decides its time, so indices are kept whatever their size.
            if param.name not in inputs or (total > MAX_DATA_BYTES and param.name not in oracle.index_limits):
                return Spec(
                    tuple(inputs.get(param.name, given).shape), ir.as_dtype(param.dtype), order=param.order
                )
            array = plain_numpy(as_stored(inputs[param.name], param.order))
            return from_stored(array.copy() if total <= MAX_COPIED_BYTES else array, param.order)

        args = tuple(map(stored, tunable.signature.params, tunable.args))
        orders, in_place = tunable.signature.orders, tunable.in_place
        problem = cls(oracle, args, target, misaligned_in(call), orders=orders, in_place=in_place)
        bind(tunable.signature, args, out=problem.out_for(args), needs_data=False)  # it checks `out`'s shapes
        return problem

    def out_for(self, args: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        """The `out` of a timed call: the arguments that it writes in place, and else `others` or specs."""
        if not self.in_place:
            return others
        outputs, given = self.signature.outputs, dict(zip(self.signature.declared_names, args))
        same = {output: given[name] for output, name in self.in_place}
        others = others or [self.arrays[output.name] for output in outputs]
        return tuple([same.get(output.name, other) for output, other in zip(outputs, others)])

    @property
    def signature(self) -> Signature:
        return self.oracle.signature

    @cached_property
    def arrays(self) -> dict[str, Spec]:
        """The shapes and dtypes of the array arguments and the outputs, by name."""
        signature = self.signature
        shapes = {p: arg.shape for p, arg in zip(signature.params, self.args) if p in signature.inputs}
        shapes |= {output: output.shape_at(self.oracle.sizes) for output in signature.outputs}
        return {param.name: Spec(shape, ir.as_dtype(param.dtype)) for param, shape in shapes.items()}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.arrays.values())

    @property
    def result_elements(self) -> int:
        return sum(math.prod(result.shape_at(self.oracle.sizes)) for result in self.signature.results)

    @property
    def has_data(self) -> bool:
        return any(isinstance(arg, np.ndarray) for arg in self.args)

    @property
    def shapes(self) -> str:
        return ", ".join(
            f"{param.name}{list(self.arrays[param.name].shape)}" for param in self.signature.inputs
        )

    def with_first_kinds(self, kinds: int) -> Problem:
        return replace(self, most_kinds=kinds, token=uuid.uuid4().hex)

    def shrunk(self, tunable: Tunable, work: int, elements: int) -> Problem | None:
        """The largest smaller problem within `work` loop iterations and `elements` elements, or None."""
        extents = [extent for param in self.signature.inputs for extent in self.arrays[param.name].shape]
        size = 2 ** max([*extents, 1]).bit_length()
        while (size := size // 2) >= SMALLEST_SIZE:
            args = tuple(
                [_shrunk(arg, size) if isinstance(arg, Spec | np.ndarray) else arg for arg in self.args]
            )
            if (oracle := tunable.oracle_for(args)) and oracle.work <= work:
                smaller = replace(self, oracle=oracle, args=args, token=uuid.uuid4().hex)
                if sum(math.prod(spec.shape) for spec in smaller.arrays.values()) <= elements:
                    return smaller
        return None


def _shrunk(array: Any, size: int) -> Spec:
    """Cut each dimension to `size` plus its remainder, so that partial tiles stay partial."""
    shape = tuple([min(extent, size + extent % size) for extent in array.shape])
    return Spec(shape, ir.as_dtype(array.dtype))
