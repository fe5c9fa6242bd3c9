"""Test oracles: the inputs that a kernel is tested on, and the results that it should give on them."""

import math
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from workbench import ir, sim
from workbench.errors import ArgumentError, Error, KernelError
from workbench.frontend import Spec
from workbench.frontend.graph import Graph
from workbench.runtime.descriptions import signature_of
from workbench.runtime.launcher.arrays import device_of, to_numpy
from workbench.runtime.launcher.signature import Signature, Sizes
from workbench.runtime.steering import body_of, index_limits, steering_arrays
from workbench.runtime.verify.comparison import (
    Comparison,
    Expected,
    ExpectedOutput,
    compare,
    expect,
    expect_in_tiles,
)
from workbench.runtime.verify.inputs import InputGenerator
from workbench.runtime.verify.reference.domains import axis_range
from workbench.sim.launch import shape_of

# A user's function of a kernel's arguments. It returns the outputs, and updates arguments in place.
Against = Callable[..., Any]
TestCase = tuple[list[Any], Expected]
READ_PASSES = "read kernel.passes for the step that went wrong"
_SMALLEST_BOX, _MOST_BOXES = 2**16, 16  # limits on splitting a bounding box; each part has a fixed cost
_USUAL_STEPS = 256  # of a `wb.iterate`, whose limit is often far above them


def require_function(against: Any, step: str, name: str) -> None:
    if against is not None and not callable(against):
        reason, fix = "`against` is not a function", "pass one that takes the arguments as NumPy arrays"
        raise ArgumentError(step, name, reason, fix)


@dataclass(frozen=True)
class SimulatedRun:
    """One run of a kernel with every check on, in all its blocks or in a sample of them."""

    args: Sequence[Any]  # with the arrays in NumPy, as they were before the run
    results: Mapping[str, np.ndarray]
    longest_sum: int | None = None  # the most additions in a row that the kernel makes
    report: sim.Report | None = None  # if all blocks ran
    written: Mapping[str, np.ndarray] | None = None  # if a sample ran: a mask of what it wrote, by output
    stored: Mapping[str, np.ndarray] | None = None  # the same if all ran, for a kernel that may skip elements


@dataclass(eq=False)
class Oracle(ABC):
    """What `check` and the tuner test a kernel against, at given symbolic sizes."""

    signature: Signature
    sizes: Sizes
    against: Against | None = None
    body: ir.Body = ()  # the computation, where it is known, which says what test inputs suit it
    work: int = 0  # the reference's loop iterations. If 0, all blocks are always simulated.
    fingerprint: str = ""  # the traced graph's hash, or empty

    @cached_property
    def nodes(self) -> list[ir.Expr]:
        return ir.all_nodes(self.body)

    @cached_property
    def index_limits(self) -> dict[str, int]:
        return index_limits(self.body, self.sizes, unchecked=True)

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def source(self) -> str:
        """Where the expected results come from, as messages say it."""
        return getattr(self.against, "__name__", "your function") if self.against else "the reference"

    def test_inputs(self) -> InputGenerator:
        ordinary = self.against is not None
        return InputGenerator(self.signature, self.sizes, self.nodes, self.index_limits, ordinary)

    def blames_inputs(self, fault: sim.Fault, args: Sequence[Any]) -> bool:
        """Whether a right kernel would fail on these arguments too, as it may on test inputs."""
        return False

    @abstractmethod
    def expect(self, args: Sequence[Any], **part: Any) -> Expected:
        """The results that any right kernel gives. `part` selects elements: see `comparison.expect`."""

    @abstractmethod
    def test_case(self, kind: str, args: Sequence[Any], **part: Any) -> TestCase | None:
        """Test inputs of one kind, shaped like `args`, and their expected results. None if invalid."""

    @abstractmethod
    def compare(self, run: SimulatedRun, lenient: bool = False) -> Comparison:
        """Compare one kernel's results with the expected ones. `lenient` is for test inputs."""

    def _call_against(self, args: Sequence[Any], quietly: bool) -> dict[str, np.ndarray]:
        """The results of the user's function by name. It gets copies. Results that do not fit raise."""
        assert self.against
        signature, source = self.signature, self.source
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
        # Test inputs may make NumPy warn, as of the log of a negative number.
        with warnings.catch_warnings(action="ignore" if quietly else None):
            returned = self.against(*copies)
        names = [output.name for output in signature.outputs]
        several = isinstance(returned, tuple) or (isinstance(returned, list) and len(names) > 1)
        given = returned if several else () if returned is None else (returned,)
        if len(given) != len(names):
            reason = f"it gives {len(given)} results, and the program {len(names)}"
            fix = (
                "return one array for each result"
                if names
                else "write into its arguments, as the kernel does"
            )
            raise ArgumentError("compare with", source, reason, fix)
        by_name = dict(zip([param.name for param in signature.params], copies)) | dict(zip(names, given))
        theirs = {result.name: to_numpy(by_name[result.name]) for result in signature.results}
        for result, values in zip(signature.results, theirs.values()):
            if values.dtype.kind == "c" and values.imag.any():
                raise KernelError(
                    "compare with", source, f"its {result.name} is complex", "return real numbers"
                )
            if values.shape != (shape := result.shape_at(self.sizes)):
                reason = f"{result.name} has shape {shape} against {values.shape}"
                raise KernelError("compare with", source, reason, "make the two return the same shape")
        return theirs


class GraphOracle(Oracle):
    """The oracle of a traced program: the reference, with a bound on each element's rounding error.

    With `against`, that function's results take the place of the reference's, and the bounds still apply.
    """

    def __init__(self, graph: Graph, sizes: Sizes, against: Against | None = None) -> None:
        super().__init__(
            signature_of(graph), sizes, against, body_of(graph), _work_of(graph, sizes), graph.fingerprint
        )
        self.graph = graph

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphOracle, (self.graph, self.sizes, self.against)

    @cached_property
    def index_limits(self) -> dict[str, int]:
        return index_limits(self.body, self.sizes)

    def blames_inputs(self, fault: sim.Fault, args: Sequence[Any]) -> bool:
        """Whether the fault is an index out of range that the reference finds too."""
        try:
            for _ in expect_in_tiles(self.graph, args) if fault.kind == "index" else ():
                pass
        except KernelError:
            return True
        return False

    def expect(self, args: Sequence[Any], **part: Any) -> Expected:
        return expect(self.graph, args, **part)

    def test_case(self, kind: str, args: Sequence[Any], **part: Any) -> TestCase | None:
        def template(param: ir.Buffer | ir.Var, given: Any, keeps_integers: bool) -> Any:
            if keeps_integers and param.dtype.is_integer:
                return given
            if isinstance(param, ir.Buffer):
                return Spec(given.shape, param.dtype)
            # 0 would hide a factor.
            return given if param.dtype is ir.BOOL or 0 < abs(given) < math.inf else 2

        # Integers may obey rules of their own, such as offsets into rows, that generated ones break.
        for keeps_integers in (False, True):
            templates = [template(param, arg, keeps_integers) for param, arg in zip(self.graph.params, args)]
            with suppress(Error):
                generated = self.test_inputs().arguments(kind, templates)
                return generated, self.expect(generated, **part)
        return None

    def compare(self, run: SimulatedRun, lenient: bool = False) -> Comparison:
        if self.against is None:
            return compare(self._tiles(run), run.results, written=run.written)
        comparison = self._compare_with_function(run, run.args, lenient)
        if comparison.mismatch or comparison.dispute:
            # NumPy rounds each step to a narrow type, unlike a kernel, so try the same values in a wide one.
            with suppress(Exception):
                again = self._compare_with_function(run, list(map(_widened, run.args)), lenient)
                if not again.mismatch and (comparison.mismatch or not again.dispute):
                    return again
        return comparison

    def _tiles(self, run: SimulatedRun) -> Iterator[ExpectedOutput]:
        for at in [None] if run.written is None else _bounding_boxes(self.graph, run.written):
            yield from expect_in_tiles(self.graph, run.args, run.longest_sum, at)

    def _compare_with_function(self, run: SimulatedRun, args: Sequence[Any], lenient: bool) -> Comparison:
        theirs = self._call_against(args, quietly=lenient)
        parts = (part.replaced_by(theirs[part.name], lenient) for part in self._tiles(run))
        return compare(parts, run.results, self.source, run.written)


class FunctionOracle(Oracle):
    """The oracle of a kernel with no graph: `against` alone, with a tolerance that suits the dtypes."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by value what may come from a notebook: `against`, and the classes that hold structs."""
        import cloudpickle

        try:
            given = {field.name: getattr(self, field.name) for field in fields(self)}
            own = {name: given.pop(name) for name in ("against", "signature")}
            return _function_oracle, (type(self), given, cloudpickle.dumps(own))
        except (pickle.PicklingError, TypeError) as error:
            fix = "let it use only its arguments, arrays and modules"
            raise ArgumentError("send", f"{self.source} to a worker", str(error), fix) from None

    @property
    def has_reference(self) -> bool:
        return self.against is not None

    def test_inputs(self) -> InputGenerator:
        """Keep only the first kind of input: with no error bounds, a right kernel could fail the others."""
        generator = super().test_inputs()
        generator.kinds = dict([next(iter(generator.kinds.items()))])
        return generator

    def expect(self, args: Sequence[Any], **part: Any) -> Expected:
        args = [arg if device_of(arg) is None else to_numpy(arg) for arg in args]
        narrow = wide = self._call_against(args, quietly=True)
        with suppress(Exception):  # the function may take only the kernel's own types
            wide = self._call_against([_widened(arg, integers=False) for arg in args], quietly=True)
        dtypes = [ir.as_dtype(array.dtype) for array in (*self.signature.inputs, *self.signature.outputs)]
        parts = [
            ExpectedOutput.around(r.name, ir.as_dtype(r.dtype), narrow[r.name], wide[r.name], dtypes)
            for r in self.signature.results
        ]
        return Expected(tuple(parts), self.source)

    def test_case(self, kind: str, args: Sequence[Any], **part: Any) -> TestCase | None:
        """Replace float arrays by test inputs. Other arrays may have invariants, so stay unless all zero."""
        steering = steering_arrays(self.body)

        def template(name: str, given: Any) -> Any:
            if not isinstance(given, np.ndarray):  # a factor of 0 or 1 would hide a fault
                return 1.5 if isinstance(given, float | np.floating) and given in (0, 1) else given
            dtype = ir.as_dtype(given.dtype)
            is_free = (
                name not in self.index_limits if dtype.is_float else not (name in steering or given.any())
            )
            return Spec(given.shape, dtype) if is_free else given

        templates = [template(param.name, arg) for param, arg in zip(self.signature.params, args)]
        generated = self.test_inputs().arguments(kind, templates)
        try:
            return generated, self.expect(generated)
        except Exception:
            if not any(isinstance(arg, np.ndarray) for arg in args):  # there are no other inputs to check on
                raise
            return None

    def compare(self, run: SimulatedRun, lenient: bool = False) -> Comparison:
        return self.expect(run.args).compare(list(run.results.values()))


def _function_oracle(kind: type[FunctionOracle], given: dict[str, Any], own: bytes) -> FunctionOracle:
    return kind(**given, **pickle.loads(own))


def _work_of(graph: Graph, sizes: Sizes) -> int:
    """The iterations of all the program's innermost loops. Those that follow data are guessed."""

    def volume(axes: Sequence[ir.Var]) -> int:
        return math.prod(len(axis_range(axis, sizes)) for axis in axes)

    def iterations(root: ir.Expr) -> int:
        """For one element."""
        total = 0
        for node in ir.postorder(root, lambda node: not isinstance(node, ir.Reduce | ir.Iterate)):
            if isinstance(node, ir.Iterate):
                steps = node.limit.value if isinstance(node.limit, ir.Const) else _USUAL_STEPS
                total += min(int(steps), _USUAL_STEPS) * max(map(iterations, node.step))
            elif isinstance(node, ir.Reduce) and not isinstance(node, ir.RaggedReduce):
                total += volume(node.axes) * max(map(iterations, node.term))
        return max(total, 1)

    def shared(root: ir.Expr) -> Iterator[int]:
        """For the whole tensor: a scatter's updates, and the largest array, which ragged rows may fill."""
        for node in ir.postorder(root):
            if isinstance(node, ir.Scatter):
                yield volume(node.axes) * iterations(node.update)
            elif isinstance(node, ir.RaggedReduce):
                yield max([math.prod(shape_of(buffer, sizes)) for buffer in node.buffers], default=0)

    return sum(
        math.prod(shape_of(t.buffer, sizes)) * iterations(t.body) + sum(shared(t.body)) for t in graph.tensors
    )


def _bounding_boxes(graph: Graph, written: Mapping[str, np.ndarray]) -> list[dict[str, list[np.ndarray]]]:
    """Disjoint boxes that cover the written elements. Each maps an output to its indices on each dimension.

    A box around scattered tiles is mostly empty, so it is cut up, unless each part might repeat a reduction.
    """
    whole = {name: _box_around(mask) for name, mask in written.items()}
    if len(whole) > 1 or any(
        isinstance(node, ir.Reduce | ir.Scan | ir.Ranked) for node in ir.all_nodes(body_of(graph))
    ):
        return [whole]
    [(name, box)] = whole.items()
    count = min(math.prod(map(len, box)) // _SMALLEST_BOX, _MOST_BOXES)
    if count < 2:
        return [whole]
    axis = next((axis for axis, indices in enumerate(box) if len(indices) >= count), 0)
    boxes = []
    for part in filter(len, np.array_split(box[axis], count)):
        slab = _box_around(written[name].take(part, axis))
        boxes.append({name: [*slab[:axis], part, *slab[axis + 1 :]]})
    return boxes


def _box_around(mask: np.ndarray) -> list[np.ndarray]:
    """For each dimension, the indices at which the mask has a flag set."""
    axes = set(range(mask.ndim))
    return [np.flatnonzero(mask.any(tuple(axes - {axis}))) for axis in range(mask.ndim)]


def _widened(value: Any, integers: bool = True) -> Any:
    """A NumPy value converted to float64 or int64, if that holds it."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype in (bool, np.uint64):
        return value
    if ir.as_dtype(value.dtype).is_float:
        return value.astype(np.float64)
    return value.astype(np.int64) if integers else value
