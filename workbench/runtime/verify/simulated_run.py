"""One simulation of a kernel, and the comparison of its results with the reference or a user's function."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench import ir, sim
from workbench.errors import ArgumentError, KernelError
from workbench.frontend.graph import Graph
from workbench.runtime import arrays, simulation
from workbench.runtime.extents import nodes_of
from workbench.runtime.signature import Call
from workbench.runtime.variants import Variants
from workbench.runtime.verify.comparison import Comparison, ExpectedOutput, compare, expect_in_tiles
from workbench.runtime.verify.summation_depth import longest_sum

Against = Callable[..., Any]  # a user's function, whose results take the place of the reference's
READ_PASSES = "read kernel.passes for the step that went wrong"
_SMALLEST_BOX, _MOST_BOXES = 2**16, 16  # limits on cutting up a box, since each part has a fixed cost


class SimulatedRun:
    """One run of a kernel with every check on, in all its blocks or in a sample of them."""

    def __init__(self, variants: Variants, call: Call, samples: dict[Any, sim.BlockSample] | None = None):
        """With `samples`, only some blocks run. The dict caches their choice for the kernel's next run."""
        graph = self.graph = call.graph
        functions, values = simulation.prepare(variants, call)
        _refuse_writes_to_inputs(graph, functions)
        outputs = [output.name for output in graph.outputs]
        self.results = {name: values[name] for name in outputs}
        self.args = [values[p.name] if p in graph.inputs else arg for p, arg in zip(graph.params, call.given)]
        self.longest_sum = longest_sum(functions, call.sizes)
        self.report = self.written = None
        if samples is None:
            self.report = sim.check(functions, values, outputs)
        else:
            if functions not in samples:
                samples[functions] = sim.BlockSample(functions, values, outputs)
            self.written = samples[functions].check(values)

    def compare(self, against: Against | None = None, lenient: bool = False) -> Comparison:
        """Compare the results with the reference, or with `against`. `lenient` is for test inputs."""
        if against is None:
            return compare(self._expected(), self.results, written=self.written)
        comparison = self._compare_with(against, self.args, lenient)
        if comparison.mismatch or comparison.dispute:
            # NumPy rounds each step to a narrow type, unlike a kernel, so try the same values in a wide one.
            with suppress(Exception):
                again = self._compare_with(against, list(map(_widened, self.args)), lenient)
                if not again.mismatch and (comparison.mismatch or not again.dispute):
                    return again
        return comparison

    def _expected(self) -> Iterator[ExpectedOutput]:
        for at in [None] if self.written is None else _bounding_boxes(self.graph, self.written):
            yield from expect_in_tiles(self.graph, self.args, self.longest_sum, at)

    def _compare_with(self, function: Against, args: Sequence[Any], lenient: bool) -> Comparison:
        source = getattr(function, "__name__", "your function")
        # Test inputs may make NumPy warn, as of the log of a negative number.
        with warnings.catch_warnings(action="ignore" if lenient else None):
            returned = function(*[arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args])
        theirs = _by_output(returned, self.results, source)
        parts = (part.replaced_by(theirs[part.name], lenient) for part in self._expected())
        return compare(parts, self.results, source, self.written)


def _refuse_writes_to_inputs(graph: Graph, functions: Sequence[ir.Function]) -> None:
    written = {buffer.name for function in functions for buffer in ir.written_buffers(function.body)}
    for buffer in graph.inputs:
        if buffer.name in written:
            raise KernelError("verify", graph.name, f"it writes to its input {buffer.name}", READ_PASSES)


def _bounding_boxes(graph: Graph, written: Mapping[str, np.ndarray]) -> list[dict[str, list[np.ndarray]]]:
    """Boxes that hold each written element once: by output, the indices along each dimension.

    A box around scattered tiles is mostly empty, so it is cut up, unless each part might repeat a reduction.
    """
    places = {
        name: np.unravel_index(np.flatnonzero(mask), mask.shape) if mask.ndim else ()
        for name, mask in written.items()
    }
    whole = {name: list(map(np.unique, coordinates)) for name, coordinates in places.items()}
    if len(whole) > 1 or any(isinstance(node, ir.Reduce) for node in nodes_of(graph)):
        return [whole]
    [(name, box)] = whole.items()
    count = min(math.prod(map(len, box)) // _SMALLEST_BOX, _MOST_BOXES)
    if count < 2:
        return [whole]
    axis = next((axis for axis, indices in enumerate(box) if len(indices) >= count), 0)
    slabs = (np.isin(places[name][axis], part) for part in np.array_split(box[axis], count) if len(part))
    return [{name: [np.unique(indices[slab]) for indices in places[name]]} for slab in slabs]


def _widened(value: Any) -> Any:
    """A NumPy value converted to float64 or int64, if that holds it."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype in (bool, np.uint64):
        return value
    return value.astype(np.float64 if ir.as_dtype(value.dtype).is_float else np.int64)


def _by_output(returned: Any, results: Mapping[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
    """What the user's function returned, by the name of the output. Raises if it does not fit them."""
    several = isinstance(returned, tuple) or (isinstance(returned, list) and len(results) > 1)
    given = returned if several else () if returned is None else (returned,)
    if len(given) != len(results):
        reason = f"it gives {len(given)} results, and the program {len(results)}"
        raise ArgumentError("compare with", source, reason, "return one array for each result")
    theirs = dict(zip(results, map(arrays.to_numpy, given)))
    for name, values in theirs.items():
        if values.dtype.kind == "c" and values.imag.any():
            raise KernelError("compare with", source, f"its {name} is complex", "return real numbers")
        if values.shape != results[name].shape:
            reason = f"{name} has shape {results[name].shape} against {values.shape}"
            raise KernelError("compare with", source, reason, "make the two return the same shape")
    return theirs


def is_caused_by_inputs(fault: sim.Fault, graph: Graph, args: Sequence[Any]) -> bool:
    """Whether the fault is an index out of range that the reference finds too, as test inputs can cause."""
    try:
        for _ in expect_in_tiles(graph, args) if fault.kind == "index" else ():
            pass
    except KernelError:
        return True
    return False
