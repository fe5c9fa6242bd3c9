"""`kernel.check`: simulating a kernel, comparing its results, and deciding whether that showed enough."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import ir, sim
from workbench.errors import ArgumentError, Error, KernelError
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.runtime import arrays, simulation
from workbench.runtime.extents import nodes_of, work_of
from workbench.runtime.signature import Call, bind
from workbench.runtime.variants import Variants
from workbench.runtime.verify.comparison import Comparison, ExpectedOutput, compare, expect_in_tiles
from workbench.runtime.verify.inputs import RANDOM_INPUTS, InputGenerator
from workbench.runtime.verify.summation_depth import longest_sum
from workbench.wording import listed

OWN_INPUTS = "your inputs"
ENOUGH = 0.9  # of each output's elements must be judged, for one set of inputs to settle a check
MAX_REPEATED_WORK = 2**19  # above it, only the first kind of test input is run in every block
_SMALLEST_BOX, _MOST_BOXES = 2**16, 16
Against = Callable[..., Any]
_READ_PASSES = "read kernel.passes for the step that went wrong"


class Simulation:
    """One run of a kernel with every check on, in all its blocks or in a sample of them."""

    def __init__(self, variants: Variants, call: Call, samples: dict[Any, sim.BlockSample] | None = None):
        """`samples` asks for a sample of the blocks, and keeps it for the same kernel's next run."""
        graph = self.graph = call.graph
        functions, values = simulation.prepare(variants, call)
        _refuse_writes_to_inputs(graph, functions)
        outputs = [output.name for output in graph.outputs]
        self.results = {name: values[name] for name in outputs}
        self.args = [
            values[p.name] if p in graph.inputs else each for p, each in zip(graph.params, call.given)
        ]
        self.longest_sum = longest_sum(functions, call.sizes)
        self.report = self.written = None
        if samples is None:
            self.report = sim.check(functions, values, outputs)
        else:
            if functions not in samples:
                samples[functions] = sim.BlockSample(functions, values, outputs)
            self.written = samples[functions].check(values)

    def compare(self, against: Against | None = None, lenient: bool = False) -> Comparison:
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
        for at in [None] if self.written is None else _boxes_round(self.graph, self.written):
            yield from expect_in_tiles(self.graph, self.args, self.longest_sum, at)

    def _compare_with(self, function: Against, args: Sequence[Any], lenient: bool) -> Comparison:
        source = getattr(function, "__name__", "your function")
        # Test inputs may make NumPy warn, as of the log of a negative number.
        with warnings.catch_warnings(action="ignore" if lenient else None):
            returned = function(*[each.copy() if isinstance(each, np.ndarray) else each for each in args])
        theirs = _by_output(returned, self.results, source)
        parts = (part.replaced_by(theirs[part.name], lenient) for part in self._expected())
        return compare(parts, self.results, source, self.written)


def _refuse_writes_to_inputs(graph: Graph, functions: Sequence[ir.Function]) -> None:
    written = {buffer.name for function in functions for buffer in ir.written_buffers(function.body)}
    for buffer in graph.inputs:
        if buffer.name in written:
            raise KernelError("verify", graph.name, f"it writes to its input {buffer.name}", _READ_PASSES)


def _boxes_round(graph: Graph, written: Mapping[str, np.ndarray]) -> list[dict[str, list[np.ndarray]]]:
    """Boxes that hold each written element once: by output, the indices along each dimension.

    One box round scattered tiles is mostly empty, so it is cut up, unless each part might repeat a reduction.
    """
    places = {name: _places_of(flags) for name, flags in written.items()}
    whole = {name: list(map(np.unique, each)) for name, each in places.items()}
    if len(whole) > 1 or any(isinstance(node, ir.Reduce) for node in nodes_of(graph)):
        return [whole]
    [(name, box)] = whole.items()
    count = min(math.prod(map(len, box)) // _SMALLEST_BOX, _MOST_BOXES)
    if count < 2:
        return [whole]
    axis = next((axis for axis, indices in enumerate(box) if len(indices) >= count), 0)
    slabs = (np.isin(places[name][axis], each) for each in np.array_split(box[axis], count) if len(each))
    return [{name: [np.unique(each[slab]) for each in places[name]]} for slab in slabs]


def _places_of(flags: np.ndarray) -> tuple[np.ndarray, ...]:
    return np.unravel_index(np.flatnonzero(flags), flags.shape) if flags.ndim else ()


def _widened(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype in (bool, np.uint64):
        return value
    return value.astype(np.float64 if ir.as_dtype(value.dtype).is_float else np.int64)


def _by_output(returned: Any, results: Mapping[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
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


def _require_bounded(graph: Graph, own: Comparison) -> None:
    if max(own.shares("unbounded").values(), default=0) > 1 - ENOUGH:
        reason = (
            f"{own.least_judged}, since on your inputs rounding or overflow could give the others any value"
        )
        fix = (
            "look for a difference of nearly equal numbers, as in mean(x * x) - mean(x) ** 2, or for a value "
            "that overflows, and rewrite it; or compute in float64, or pass inputs of a milder scale"
        )
        raise KernelError("verify", graph.name, reason, fix)


def _require_numbers_alike(graph: Graph, comparisons: Mapping[str, Comparison]) -> None:
    """Raise if the kernel and the user's function differ in their NaNs or infinities, and not just by chance.

    Two right formulas may differ on made-up inputs that overflow, or that lie outside the domain of both.
    """
    tests = [each for kind, each in comparisons.items() if kind != OWN_INPUTS]
    for kind, each in comparisons.items():
        if kind == OWN_INPUTS:
            differs = each.count("lost") > 0
        else:
            leaves_domain = kind == RANDOM_INPUTS and each.count("lost") > 0 and not each.count("undefined")
            differs = leaves_domain or all(test.dispute for test in tests)
        if differs:
            fix = "look for a mask, an overflow, or a log or root of a negative number in only one of them"
            if kind != OWN_INPUTS:
                fix += "; or pass arrays, if they are meant for some range only"
            raise KernelError("verify", graph.name, f"{each.dispute} (on {kind})", fix)


def require_enough_judged(graph: Graph, comparisons: Mapping[str, Comparison]) -> None:
    """Raise unless these comparisons, by kind of input, show that the kernel computes the right values."""
    if not comparisons:
        reason = "the program refuses every kind of test input, as it does an index that is out of range"
        raise KernelError("verify", graph.name, reason, "pass arrays in place of specs")
    own = comparisons.get(OWN_INPUTS)
    if own is not None:
        _require_bounded(graph, own)
        if own.judged_share >= ENOUGH:
            return
    seen: dict[str, float] = defaultdict(float)
    for comparison in comparisons.values():
        for name, share in comparison.shares("finite").items():
            seen[name] += share
    # An infinity or a NaN that every kind of input gives is meant, as in a mask, if the program writes one.
    # So are infinities beside finite values. An output of nothing else has overflowed.
    constants = [float(node.value) for node in nodes_of(graph) if isinstance(node, ir.Const)]
    for name in seen:
        meant = {"infinite": seen[name] or np.isinf(constants).any(), "nan": np.isnan(constants).any()}
        for filler in filter(meant.get, meant):
            seen[name] += min(each.shares(filler).get(name, 0) for each in comparisons.values())
    if unseen := [name for name, share in seen.items() if share < 0.5]:
        reason = (
            f"most of {unseen[0]} could not be judged: it is NaN, or lost in rounding, on every kind of input"
        )
        raise KernelError("verify", graph.name, reason, "pass arrays on which the program has finite results")


def check(variants: Variants, call: Call, against: Against | None) -> sim.Report:
    """Check a call on its arrays. Test inputs stand in for specs, and for arrays that show too little."""
    checker = _Checker(variants, call, against)
    given = list(call.given)
    if not any(isinstance(each, Spec) for each in given):
        own = checker.add_own_inputs(call)
        _require_bounded(call.graph, own)
        if own.judged_share < ENOUGH or not all(own.shares("nonzero").values()):
            given = [
                Spec(tuple(call.values[p.name].shape), p.dtype)
                if p in call.graph.inputs and p.dtype.is_float
                else x
                for p, x in zip(call.graph.params, given)
            ]
    if any(isinstance(each, Spec) for each in given):
        checker.add_test_inputs(given)
    if against is not None:
        _require_numbers_alike(call.graph, checker.comparisons)
    require_enough_judged(call.graph, checker.comparisons)
    _ = variants.aligned.source  # it raises for a kernel that can be simulated, but has no CUDA form
    return checker.report()


class _Checker:
    """Gathers the comparisons of one `check`, and raises at the first that fails."""

    def __init__(self, variants: Variants, call: Call, against: Against | None) -> None:
        self.variants, self.graph, self.sizes, self.against = variants, call.graph, call.sizes, against
        self.comparisons: dict[str, Comparison] = {}
        self.first: sim.Report | None = None
        self.is_sampled = False

    def add(self, kind: str, run: Simulation, comparison: Comparison) -> None:
        if comparison.mismatch:
            fix = "compare the program with your function" if self.against else _READ_PASSES
            inputs = "" if kind == OWN_INPUTS else f" (on {kind})"
            raise KernelError("verify", self.graph.name, comparison.mismatch + inputs, fix)
        self.comparisons[kind], self.first = comparison, self.first or run.report
        self.is_sampled |= run.report is None

    def add_own_inputs(self, call: Call) -> Comparison:
        run = Simulation(self.variants, call)
        self.add(OWN_INPUTS, run, comparison := run.compare(self.against))
        return comparison

    def add_test_inputs(self, given: Sequence[Any]) -> None:
        """A kind of input that the program or the user's function refuses is passed over, unless all are."""
        generator = InputGenerator(self.graph, self.sizes, ordinary=self.against is not None)
        is_large, samples = work_of(self.graph, self.sizes) > MAX_REPEATED_WORK, dict[Any, sim.BlockSample]()
        refusals: list[Exception] = []
        for kind in generator.kinds:
            call = bind(self.graph, generator.arguments(kind, given))
            try:
                run = Simulation(self.variants, call, samples if is_large and self.first else None)
            except sim.Fault as fault:
                if not breaks_index_rules(fault, self.graph, call.given):
                    raise
                refusals.append(fault)
                continue
            try:
                comparison = run.compare(self.against, lenient=True)
            except Exception as error:
                if isinstance(error, Error | MemoryError):
                    raise
                refusals.append(error)
            else:
                self.add(kind, run, comparison)
        if not self.comparisons:
            raise refusals[0]

    def report(self) -> sim.Report:
        assert self.first
        own = self.comparisons.get(OWN_INPUTS)
        kinds = [kind for kind in self.comparisons if kind != OWN_INPUTS]
        if own is not None:
            text = own.message + ("" if own.judged_share >= 0.5 else " on your inputs")
        else:
            best = max(kinds, key=lambda kind: _how_telling(self.comparisons[kind]))
            text, kinds = f"{self.comparisons[best].message}, on {best}", [k for k in kinds if k != best]
        if kinds:
            text += f"; {'sampled blocks pass' if self.is_sampled else 'it passes'} on {listed(kinds)}"
        return replace(self.first, comparison=text)


def _how_telling(comparison: Comparison) -> tuple[bool, bool]:
    return comparison.judged_share >= ENOUGH, comparison.count("finite") > comparison.count("nan")


def breaks_index_rules(fault: sim.Fault, graph: Graph, args: Sequence[Any]) -> bool:
    """Whether the fault is an index that the program itself finds out of range, as a made-up one may be."""
    try:
        for _ in expect_in_tiles(graph, args) if fault.kind == "index" else ():
            pass
    except KernelError:
        return True
    return False
