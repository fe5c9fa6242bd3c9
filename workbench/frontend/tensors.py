"""The stand-ins for tensors that a program indexes while it is traced, and `wb.compute`, which makes them."""

import inspect
import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from workbench.arith import bounds, simplify
from workbench.errors import ProgramError
from workbench.frontend.graph import Computed, Precondition
from workbench.frontend.promotion.typed_expr import Rounding, Typed, cast, fitted, requirements_of, resolved
from workbench.frontend.range_checks.reads import check_reads
from workbench.frontend.range_checks.requirements import inside_loops, settle
from workbench.frontend.source_lines import SourceLine, current_line
from workbench.frontend.specs import MAX_RANK
from workbench.frontend.traced_values import Arithmetic, Value, typed
from workbench.ir import INDEX, INT64, Buffer, Checked, Const, Element, Expr, Role, Var, variable
from workbench.ir.names import claim_name

MAX_TENSORS = 2_000
_DEFAULT_LOOPS = "ijlmnopq"  # k is left for reductions


@dataclass
class TraceState:
    """What the running trace has recorded so far."""

    names: set[str]  # those that are taken
    known: set[Buffer | Var]  # the parameters, sizes and tensors that belong to this trace
    tensors: list[Computed] = field(default_factory=list)
    read_lines: dict[Element, SourceLine] = field(default_factory=dict)
    preconditions: dict[Buffer | None, list[Precondition]] = field(default_factory=dict)  # None for sizes

    def require_known(self, used: Buffer | Var) -> None:
        if used not in self.known:
            reason = "it belongs to another trace, or to no argument of this program"
            raise ProgramError("use", repr(used.name), reason, "pass it as an argument")


CURRENT_TRACE: ContextVar[TraceState] = ContextVar("current_trace")


class Tensor(Arithmetic):
    """An input or a computed tensor. Index it to get an element; one of shape () is an element itself."""

    __slots__ = ("_rounding", "buffer")

    def __init__(self, buffer: Buffer, rounding: Rounding = Rounding.EXACT) -> None:
        if len(buffer.shape) > MAX_RANK or math.prod(buffer.static_shape or ()) >= 2**62:
            reason = f"the limits are {MAX_RANK} dimensions and 2**62 elements"
            raise ProgramError("make", f"the tensor {buffer.name!r}", reason, "use a smaller shape")
        self.buffer, self._rounding = buffer, rounding

    def __hash__(self) -> int:
        """Hash by identity. A tensor of shape () is a traced element, which cannot be hashed."""
        return object.__hash__(self) if self.ndim else super().__hash__()

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        """Plain ints, and traced values for symbolic sizes."""
        return tuple(n.value if isinstance(n, Const) else Value(typed(n)) for n in self.buffer.shape)

    @property
    def ndim(self) -> int:
        return len(self.buffer.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype.numpy

    def __len__(self) -> int:
        return int(self.shape[0])  # for a symbolic size this raises, as `len` must give a Python number

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.buffer.dtype})"

    def as_operand(self) -> Value:
        if self.ndim:
            fix = f"work on one element, as in wb.compute({self.name}.shape, lambda *i: 2 * {self.name}[i])"
            raise ProgramError("compute with", f"all of {self.name!r}", "operators take single elements", fix)
        return self[()]

    def __iter__(self) -> NoReturn:
        fix = "reduce over a wb.axis"
        raise ProgramError("iterate over", repr(self.name), "it has no data while tracing", fix)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        fix = "define a new tensor with wb.compute and return it"
        raise ProgramError("assign to", repr(self.name), "a tensor is defined once, element by element", fix)

    def __getitem__(self, key: Any) -> Value:
        given = key if isinstance(key, tuple) else (key,)
        if any(isinstance(index, slice | list) or index is ... or index is None for index in given):
            fix = f"shift the index instead, as in {self.name}[i + 1], or reduce over a wb.axis"
            raise ProgramError("slice", repr(self.name), "a program reads one element at a time", fix)
        if len(given) != self.ndim:
            example = f"{self.name}[{', '.join(_spare_names(self.ndim)[: self.ndim]) or '()'}]"
            reason = f"its shape is {self.shape}, so it takes {self.ndim} at once"
            culprit = f"{self.name!r} with {len(given)} {'index' if len(given) == 1 else 'indices'}"
            raise ProgramError("index", culprit, reason, f"write {example}, or check the argument's shape")
        indices = [_as_integer(index) for index in given]
        element = Element(self.buffer, tuple(map(self._index, indices, self.buffer.shape)))
        if (state := CURRENT_TRACE.get(None)) and element not in state.read_lines:
            state.read_lines[element] = current_line()
        value, required = cast(element, element.dtype.computed_as), requirements_of(indices)
        return Value(Typed(value, element.dtype, requirements=required, rounding=self._rounding))

    def _index(self, given: Typed, extent: Expr) -> Expr:
        """An index as IR. A data-dependent one is checked at run time; a negative one counts from the end."""
        index = given.expr
        if not index.dtype.is_integer:
            fix = "divide with //, or convert with astype('int64')"
            raise ProgramError("index", f"{self.name!r} with `{index}`", f"that is a {index.dtype}", fix)
        if index.dtype is not INDEX and not isinstance(index, Const):
            return Checked(index, extent, self.name)
        index = cast(index, INDEX) if index.variables else simplify(cast(index, INDEX))
        low, high = bounds(index)
        is_from_end = high < 0 and (low == -math.inf or -low <= bounds(extent)[1])  # X[-1], or X[-1 - i]
        return simplify(extent + index) if is_from_end else index


def _as_integer(given: Any) -> Typed:
    """An index or a size as an operand. A constant must fit in int64 even if it is a NumPy uint64."""
    value = typed(given)
    if isinstance(value.expr, Const) and value.type.is_integer and value.expr.value > INT64.highest:
        value = typed(value.expr.value)
    return fitted(value, INT64)


def as_extent(given: Any) -> Expr:
    """A tensor's dimension or an axis's length as IR. It may depend on symbolic sizes and nothing else."""
    value = _as_integer(given)
    extent = simplify(cast(value.expr, INDEX)) if value.expr.dtype.is_integer else value.expr
    if extent.dtype is not INDEX or extent.buffers or any(v.role is not Role.SIZE for v in extent.variables):
        reason = "a size must be an integer that the shapes decide"
        fix = "use whole numbers, tensors' sizes and keyword-only parameters; to cut a loop short, mask it"
        raise ProgramError("use", f"`{given}` as a size", reason, fix)
    if bounds(extent)[1] < 0:
        raise ProgramError("use", f"{given} as a size", "it is negative", "check the shapes of the arguments")
    if state := CURRENT_TRACE.get(None):
        for size in extent.variables:
            state.require_known(size)
        state.preconditions.setdefault(None, []).extend(settle(value.requirements))
    return extent


def compute(shape: Any, fn: Callable[..., Any], name: str | None = None) -> Tensor:
    """A tensor whose element at (i, j, ...) is `fn(i, j, ...)`. Its loops are named as fn's parameters."""
    if (state := CURRENT_TRACE.get(None)) is None:
        fix = "call it inside a @wb.program"
        raise ProgramError("call", "wb.compute here", "no program is being traced", fix)
    if len(state.tensors) >= MAX_TENSORS:
        reason = f"a program may have {MAX_TENSORS} tensors"
        raise ProgramError("define", "one more tensor", reason, "split it into several programs")
    name = claim_name(str(name) if name else f"T{len(state.tensors)}", state.names)
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    extents = tuple(map(as_extent, sizes))
    loops = _loop_names(fn, len(extents), name)
    axes = tuple(variable(loop, 0, extent, f"{name}[]") for loop, extent in zip(loops, extents))

    result = fn(*(Value(typed(axis)) for axis in axes))
    if result is None or isinstance(result, tuple | list):
        reason = f"its function returned {'None' if result is None else 'several values'}"
        fix = "return one element, and give each result a wb.compute"
        raise ProgramError("define", repr(name), reason, fix)
    value = resolved(typed(result))
    value = fitted(value, value.type)
    for used in sorted(value.expr.variables.difference(axes) | value.expr.buffers, key=lambda x: x.name):
        if isinstance(used, Var) and used.role is Role.LOOP:
            reason = f"{used.name!r} is used outside the reduction or tensor that it belongs to"
            fix = f"reduce over it, as in wb.sum(..., {used.name}), or make it a parameter of this function"
            raise ProgramError("define", repr(name), reason, fix)
        state.require_known(used)

    rounding = Rounding.STORED if value.rounding is Rounding.COMPUTED else value.rounding
    tensor = Tensor(Buffer(name, value.type, extents), rounding)
    state.preconditions[tensor.buffer] = settle(inside_loops(value.requirements, axes))
    body = check_reads(cast(value.expr, value.type.computed_as), axes, state.read_lines)
    state.tensors.append(Computed(tensor.buffer, axes, body))
    state.known.add(tensor.buffer)
    return tensor


def _loop_names(fn: Callable[..., Any], rank: int, tensor: str) -> list[str]:
    """The names of fn's parameters, with default names for the indices that `*args` takes."""
    try:
        bound = inspect.signature(fn).bind(*range(rank))
    except (TypeError, ValueError):
        reason = f"its shape has {rank} dimensions, so it needs a function of {rank} indices"
        raise ProgramError("define", repr(tensor), reason, "write one parameter for each, or *idx") from None
    names = [name for name, index in bound.arguments.items() if isinstance(index, int)]
    return (names + [name for name in _spare_names(rank + len(names)) if name not in names])[:rank]


def _spare_names(count: int) -> list[str]:
    return [*_DEFAULT_LOOPS, *(f"i{n}" for n in range(len(_DEFAULT_LOOPS), count))]
