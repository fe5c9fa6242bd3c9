"""The problem that a search tunes: a traced program, its arguments and the target, all picklable."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import Program
from workbench.errors import ArgumentError, Error
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.runtime.binding import bind, misaligned_in
from workbench.runtime.descriptions import signature_of
from workbench.runtime.examples import index_limits
from workbench.runtime.extents import bytes_of, elements_of, shape_of, spec_of, work_of
from workbench.runtime.launcher.arrays import plain_numpy
from workbench.runtime.verify.oracles import GraphOracle
from workbench.targets import Target

MAX_COPIED_BYTES = 2**25  # inputs up to this size are copied, so that the caller may change them meanwhile
MAX_DATA_BYTES = 2**31  # larger inputs stay with the caller, and test inputs take their place
SMALLEST_SIZE = 8  # of a dimension that is shrunk


def as_program(given: Any, step: str) -> Program:
    if not isinstance(given, Program):
        fix = "pass a function that is decorated with @wb.program, and then its arguments"
        raise ArgumentError(step, f"a {type(given).__name__}", "it is not a program", fix)
    return given


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a worker needs to make test inputs and check a kernel on them."""

    graph: Graph
    args: tuple[Any, ...]  # scalars, the caller's arrays in NumPy, and specs
    target: Target
    misaligned: frozenset[str] = frozenset()  # the inputs that start off a 16-byte boundary on a GPU
    most_kinds: int | None = None  # of input to check on, where a smaller problem has had them all
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # lets a worker see that it has this one

    @classmethod
    def of(cls, graph: Graph, args: Sequence[Any], target: Target) -> Problem:
        """The problem of one call, with the caller's arrays in NumPy unless they are too large."""
        call = bind(signature_of(graph), args, needs_data=False)
        values = call.values
        if not elements_of(graph.outputs):
            reason = "its result is empty, so no kernel would run"
            raise ArgumentError("tune", graph.name, reason, "tune it on inputs of the size that matters")
        total = bytes_of([buffer for buffer in graph.inputs if buffer.name in values])
        indices = index_limits(graph, {})

        def stored(param: ir.Buffer | ir.Var, given: Any) -> Any:
            if isinstance(param, ir.Var):
                return given if type(given) in (bool, int, float) else values[param.name]
            # Which elements a gather reads decides its time, so indices are kept whatever their size.
            if param.name not in values or (total > MAX_DATA_BYTES and param.name not in indices):
                return spec_of(param)
            array = plain_numpy(values[param.name])
            return array.copy() if total <= MAX_COPIED_BYTES else array

        return cls(graph, tuple(map(stored, graph.params, args)), target, misaligned_in(call))

    @cached_property
    def oracle(self) -> GraphOracle:
        return GraphOracle(self.graph, {})

    @property
    def has_data(self) -> bool:
        return any(isinstance(arg, np.ndarray) for arg in self.args)

    @property
    def shapes(self) -> str:
        return ", ".join(f"{buffer.name}{list(shape_of(buffer, {}))}" for buffer in self.graph.inputs)

    def with_first_kinds(self, kinds: int) -> Problem:
        return replace(self, most_kinds=kinds, token=uuid.uuid4().hex)

    def shrunk(self, trace: Callable[..., Graph], work: int, elements: int) -> Problem | None:
        """The program traced at the largest size within `work` iterations and `elements`, if any is."""
        extents = [extent for buffer in self.graph.inputs for extent in shape_of(buffer, {})]
        size = 2 ** max([*extents, 1]).bit_length()
        while (size := size // 2) >= SMALLEST_SIZE:
            args = [_shrunk(arg, size) if isinstance(arg, Spec | np.ndarray) else arg for arg in self.args]
            try:
                graph = trace(*args)
            except (Error, AssertionError, ValueError):  # the program may insist on its sizes
                continue
            if work_of(graph) <= work and elements_of([*graph.inputs, *graph.outputs]) <= elements:
                return replace(self, graph=graph, args=tuple(args), token=uuid.uuid4().hex)
        return None


def _shrunk(array: Any, size: int) -> Spec:
    """Cut each dimension to `size` plus its remainder, so that tiles that left a tail still leave one."""
    shape = tuple([min(extent, size + extent % size) for extent in array.shape])
    return Spec(shape, ir.as_dtype(array.dtype))
