"""Comparing a function's kernel with the same function run by NumPy.

Shapes and dtypes must be equal. A value must be NumPy's to within a few roundings, or else within the error
bounds that `check` derives for that element. They are 0 for what no rounding touches, such as integer
arithmetic, and they cover both outcomes of a comparison or a `floor` that a rounding may tip.
"""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

import workbench as wb
from tests.support.array_drafts import NUMPY_REFUSALS, kind_of, quietly
from tests.support.random_schedules import statements_of_a_thread
from workbench import ir
from workbench.frontend.arrays.operands import MAX_CONSTANTS
from workbench.runtime.verify.reference import ReferenceRun, error_bounds
from workbench.runtime.verify.reference.domains import axis_range
from workbench.runtime.verify.reference.interpreter import ReferenceInterpreter

MOST_STATEMENTS = 30_000  # for arrays this small, more means that the default schedule repeats work


@dataclass
class Outcome:
    verdict: str  # "equal", "refused" as NumPy refuses it, or "over the limit of constants"
    notes: tuple = ()  # the default schedule's
    elements: int = 0
    bounded: int = 0  # those that differ by more than a few roundings, but lie within their bounds
    unjudged: int = 0  # those of them whose bound is over a tenth of the output's largest value


class _RoundsEveryStep(ReferenceInterpreter):
    """Bounds for NumPy, which rounds each operation on 16-bit floats where a kernel keeps float32."""

    halves = ()

    def _node(self, node, operands, domain):
        result = super()._node(node, operands, domain)
        if isinstance(node, ir.Apply) and node.op in ("div", "floordiv", "pow") and node.dtype.is_float:
            # The sign of a computed zero depends on the order of operations, and picks the sign of 1 / 0.
            is_pole = (operands[node.op != "pow"].value == 0) & np.isinf(result.value)
            result = (
                replace(result, error=np.where(is_pole, np.inf, result.radius)) if is_pole.any() else result
            )
        if node.dtype is not ir.FLOAT32 or isinstance(node, ir.Element | ir.Select | ir.Var):
            return result
        for half in self.halves:
            if isinstance(node, ir.Reduce) and node.reducer.name in ("sum", "prod"):
                result = replace(result, error=self._accumulated(node, domain, result, half))
            is_exact = (result.radius == 0) & (ir.convert(result.value, half) == result.value)
            error = np.where(is_exact, 0, error_bounds.rounded(result.value, result.error, half, 2))
            result = replace(result, error=error if error.any() else None)
        return result

    def _accumulated(self, node, domain, result, half):
        """The error of a total that is rounded after each term."""
        length = math.prod(len(axis_range(axis, self.scalars)) for axis in node.axes)
        term = abs(node.value) if node.reducer.name == "sum" else abs(node.value) + 1
        peak = self._reduce(node.with_operands((term,)), domain)
        if result.error is None and error_bounds.holds_whole_numbers(half, peak.value):
            return None
        return result.radius + error_bounds.rounded(peak.value + peak.radius, None, half, length)


def _bounds(graph, arguments, halves):
    run = ReferenceRun(graph, arguments, bounded=True)
    tensors = run.interpreter.tensors
    run.interpreter = _RoundsEveryStep(run.interpreter.scalars, bounded=True)
    run.interpreter.tensors, run.interpreter.halves = tensors, halves
    outputs = run.outputs()
    return [0.0 if outputs[output].errors is None else outputs[output].errors for output in graph.outputs]


def _differing(got, expected):
    if kind_of(expected.dtype) != "f":
        return got != expected
    size = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    return error_bounds.distance(got, expected) > 4 * error_bounds.roundoff(ir.as_dtype(got.dtype)) * size


def _compare_values(outcome, results, expected, bounds_of):
    bounds = None
    for place, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape, f"shape: output {place} has {got.shape}, and NumPy's {wanted.shape}"
        assert got.dtype == wanted.dtype, f"dtype: output {place} is {got.dtype}, and NumPy's {wanted.dtype}"
        outcome.elements += got.size
        if not (differs := _differing(got, wanted)).any():
            continue
        bounds = bounds or bounds_of()
        allowed = 2 * np.broadcast_to(bounds[place], got.shape)  # each of the two may be off by one bound
        wrong = differs & ((allowed == 0) | (error_bounds.distance(got, wanted) > allowed))
        at = tuple(np.argwhere(wrong)[0].tolist()) if wrong.any() else None
        assert at is None, (
            f"value: output {place} has {got[at]} at {at}, and NumPy's {wanted[at]}, with {allowed[at]:.3g} "
            f"allowed; {wrong.sum()} of {wrong.size} are wrong"
        )
        largest = np.nan_to_num(np.abs(wanted.astype(np.float64)), posinf=0).max()
        outcome.bounded += int(differs.sum())
        outcome.unjudged += int((differs & (allowed > largest / 10)).sum())


def _without_half_overflows(function, arguments, results, expected):
    """NumPy's results, but from float32 inputs where float16 overflows, as a kernel computes in float32."""
    lost = [
        ~np.isfinite(y) & np.isfinite(x) if np.shape(x) == np.shape(y) else False
        for x, y in zip(results, expected)
    ]
    is_half = [getattr(x, "dtype", None) == np.float16 for x in arguments]
    if not (any(is_half) and any(map(np.any, lost))):
        return expected
    wide = function(*[x.astype(np.float32) if half else x for x, half in zip(arguments, is_half)])
    wide = wide if len(expected) > 1 else [wide]
    return [np.where(at, w, y).astype(y.dtype) if np.any(at) else y for at, w, y in zip(lost, wide, expected)]


def _check(kernel, arguments):
    try:
        kernel.check(*arguments)
    except wb.KernelError as error:
        # The function overflows on its data, or cancels to 0. Its values have been compared with NumPy's.
        if not re.search("could (not )?be judged", error.reason):
            raise


def _require_free_views(case, kernel):
    kinds = [step.kind for step in case.steps]
    if set(kinds) <= {"view", "elementwise"}:
        views = [step for step in case.steps if step.kind == "view" and step.name in case.outputs]
        launches, most = len(kernel.functions), kinds.count("elementwise") + len(views)
        assert launches <= most, f"launches: there are {launches}, where {most} would do"


def compare_with_numpy(case):
    """Raise unless the case's kernel does what NumPy does, at each of its sizes."""
    function, outcome, kernel = case.function(), Outcome("equal"), None
    for run in range(case.runs):
        arguments = case.arguments(run)
        try:
            with quietly():
                expected = function(*case.arguments(run))
        except NUMPY_REFUSALS as refusal:
            try:
                (kernel or wb.program(function).kernel(*case.specs(), target="sim"))(*arguments)
            except wb.Error:
                return Outcome("refused")
            raise AssertionError(f"accepted: NumPy raises {refusal!r}") from None
        try:
            kernel = kernel or wb.program(function).kernel(*case.specs(), target="sim")
        except wb.Error as error:
            if f"it may have {MAX_CONSTANTS} values" in str(error):
                return Outcome("over the limit of constants")
            if run == 0 and case.runs > 1 and _numpy_refuses(function, case.arguments(1)):
                return Outcome("refused")
            raise
        statements = statements_of_a_thread(kernel, arguments)
        most = MOST_STATEMENTS * (2 if case.runs > 1 else 1)  # symbolic sizes get the tiles of large ones
        assert statements <= most, f"slow: one thread runs {statements:,} statements"
        results = kernel(*arguments)
        if len(case.outputs) == 1:
            results, expected = [results], [expected]
        with quietly():
            expected = _without_half_overflows(function, arguments, results, expected)
            halves = [ir.as_dtype(name) for name in case.halves]
            _compare_values(outcome, results, expected, lambda: _bounds(kernel.graph, arguments, halves))  # noqa: B023
        _check(kernel, arguments)
    _require_free_views(case, kernel)
    return replace(outcome, notes=tuple(kernel.schedule.notes))


def _numpy_refuses(function, arguments):
    try:
        with quietly():
            function(*arguments)
    except NUMPY_REFUSALS:
        return True
    return False


# Words by which a schedule's notes tell each template, or a fallback.
TEMPLATES = {
    "matmul tiles": "keeps a tile of results",
    "tensor cores": "runs on tensor cores",
    "direct convolution": r"results, of \d+ filters",
    "reader fused into a contraction": "takes them from registers",
    "split-K": "split-K|blocks share it",
    "reduction": "is a reduction along",
    "row fusion": "in its launch",
    "online": "does not wait for",
    "stacked reductions": "in the same loops",
    "inlined reduction": "computed where it is read",
    "all pairs": "over all pairs",
    "stencil": "reads neighbouring cells",
    "wide windows": "by wide windows",
    "transpose": "turns a tile",
    "fallback: could not": "could not",
    "fallback: no tiles": "no tiles",
}


def templates_in(notes):
    return {name for name, words in TEMPLATES.items() if any(re.search(words, note) for note in notes)}
