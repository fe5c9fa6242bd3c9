"""The stand-ins for tensors that a program indexes while it is traced, and `wb.compute`, which makes them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.arith import bounds, facts_of_running, prove, simplify
from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS, is_array
from workbench.frontend.graph import Computed
from workbench.frontend.promotion.typed_expr import Rounding, Typed, cast, fitted, requirements_of, resolved
from workbench.frontend.range_checks.reads import check_reads
from workbench.frontend.range_checks.requirements import inside_loops, renamed, settle
from workbench.frontend.source_lines import current_line
from workbench.frontend.specs import MAX_RANK
from workbench.frontend.trace_state import (
    CURRENT_TRACE,
    current_trace,
    default_loops,
    limit_tensors,
    readable,
)
from workbench.frontend.traced_values import Arithmetic, Value, typed
from workbench.ir import INDEX, INT64, Buffer, Checked, Const, Element, Expr, Role, Var, substitute, variable
from workbench.ir.names import claim_name


class Contents(NamedTuple):
    """What a tensor holds between two assignments to it."""

    buffer: Buffer
    rounding: Rounding = Rounding.EXACT
    is_derived: bool = False  # by a whole-array operation; the buffer's name is then provisional
    # A tensor that depends on a loop around it, as the row X[i] does, is in no graph. It is this element,
    # as a function of these axes, and its buffer only gives its shape and type.
    formula: tuple[tuple[Var, ...], Typed] | None = None


@dataclass
class Alias:
    """How a view shares the memory of the tensor that it was taken from."""

    parent: Tensor
    seen: Contents  # the parent's, when the view was last taken
    take: Callable[[Tensor], Tensor]  # the view of a parent
    put: Callable[[Tensor, Tensor], Tensor] | None  # the parent with new values for the view, or None


@dataclass
class Writes:
    """Counts the assignments to a tensor and its views, which share one of these."""

    count: int = 0


def _in_place(ufunc: np.ufunc, otherwise: str) -> Callable[..., Any]:
    """A method such as `__iadd__`. A lone element is not changed, just as a NumPy scalar is not."""
    return lambda self, other: (
        ufunc(self, other, out=(self,)) if self.ndim or self.alias else getattr(self, otherwise)(other)
    )


class Tensor(Arithmetic):
    """An input or a computed tensor, which behaves like a NumPy array. One of shape () is also an element."""

    __slots__ = ("_checked_at", "alias", "held", "is_argument", "is_in_doubt", "writes")

    def __init__(self, contents: Contents, is_argument: bool = False) -> None:
        buffer = contents.buffer
        if len(buffer.shape) > MAX_RANK or math.prod(buffer.static_shape or ()) >= 2**62:
            reason = f"the limits are {MAX_RANK} dimensions and 2**62 elements"
            raise ProgramError("make", f"the tensor {buffer.name!r}", reason, "use a smaller shape")
        self.held = contents  # out of date if it is a view, and what it views has been assigned to
        self.is_argument = is_argument
        self.alias: Alias | None = None
        self.is_in_doubt = False  # something was assigned to that may or may not be a view of it
        self.writes = Writes()
        self._checked_at = 0

    @property
    def contents(self) -> Contents:
        """What it holds now, after any assignment to memory that it shares."""
        if self._checked_at != self.writes.count:
            OPERATIONS["refresh"](self)
            self._checked_at = self.writes.count
        return self.held

    @property
    def buffer(self) -> Buffer:
        return self.contents.buffer

    @property
    def extents(self) -> tuple[Expr, ...]:
        """The shape as index expressions."""
        return self.held.buffer.shape

    @property
    def is_array(self) -> bool:
        return bool(self.extents) or self.held.is_derived

    @property
    def may_be_scalar(self) -> bool:
        return not (self.extents or self.alias or self.is_argument)

    def __hash__(self) -> int:
        """Hash by identity. A tensor of shape () is a traced element, which cannot be hashed."""
        return object.__hash__(self) if self.ndim else super().__hash__()

    @property
    def name(self) -> str:
        """What messages call it. A view that no variable holds goes by the name of what it views."""
        tensor, state = self, CURRENT_TRACE.get(None)
        if state and self.held.is_derived:
            state.variables.look()
            while tensor.alias and tensor.held.buffer not in state.variables.holders:
                tensor = tensor.alias.parent
            if holder := state.variables.holders.get(tensor.held.buffer):
                return holder.name
        return readable(tensor.held.buffer.name)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Plain ints, and traced values for symbolic sizes."""
        return tuple(n.value if isinstance(n, Const) else Value(typed(n)) for n in self.extents)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.held.buffer.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise ProgramError("take", f"the length of {self.name!r}", "it has no axes", "pass an array")
        return int(self.shape[0])  # for a symbolic size this raises, as `len` must give a Python number

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.held.buffer.dtype})"

    def as_operand(self) -> Value:
        if self.ndim:
            reason = f"one element is needed here, and its shape is {self.shape}"
            fix = "index it, reduce it as with .sum() or .any(), or choose with np.where"
            raise ProgramError("use", f"all of {self.name!r}", reason, fix)
        return self[()]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    __iadd__, __isub__ = _in_place(np.add, "__add__"), _in_place(np.subtract, "__sub__")
    __imul__, __itruediv__ = _in_place(np.multiply, "__mul__"), _in_place(np.divide, "__truediv__")
    __ifloordiv__ = _in_place(np.floor_divide, "__floordiv__")
    __imod__, __ipow__ = _in_place(np.remainder, "__mod__"), _in_place(np.power, "__pow__")
    __iand__, __ior__ = _in_place(np.bitwise_and, "__and__"), _in_place(np.bitwise_or, "__or__")
    __ixor__, __imatmul__ = _in_place(np.bitwise_xor, "__xor__"), _in_place(np.matmul, "__matmul__")
    __ilshift__ = _in_place(np.left_shift, "__lshift__")
    __irshift__ = _in_place(np.right_shift, "__rshift__")

    def __setitem__(self, key: Any, value: Any) -> None:
        OPERATIONS["setitem"](self, key, value)

    @property
    def at(self) -> Any:
        """`X.at[index].add(values)`, `.max`, `.min` and `.set` give a new tensor with those updates."""
        return OPERATIONS["at"](self)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, key: Any) -> Any:
        given = key if isinstance(key, tuple) else (key,)
        if len(given) != self.ndim or not all(map(is_one_index, given)):
            return OPERATIONS["getitem"](self, key)
        indices = [as_integer(index) for index in given]
        cell = tuple(map(self.position, indices, self.extents))
        element = Element(self.buffer, cell)
        if (state := CURRENT_TRACE.get(None)) and element not in state.read_lines:
            state.read_lines[element] = current_line()
        value = self.element_at(cell).typed
        required = requirements_of([value, *indices])
        return Value(replace(value, requirements=required) if required else value)

    def element_at(self, cell: Sequence[Expr]) -> Value:
        """The element at these index expressions, which the caller knows to be in range."""
        buffer, rounding, _, formula = self.contents
        if formula is None:
            value = cast(Element(buffer, tuple(cell)), buffer.dtype.computed_as)
            return Value(Typed(value, buffer.dtype, rounding=rounding))
        values, element = dict(zip(formula[0], cell)), formula[1]
        required = renamed(element.requirements, values)
        value = substitute(element.expr, values)
        return Value(Typed(value, buffer.dtype, requirements=required, rounding=element.rounding))

    def position(self, given: Typed, extent: Expr) -> Expr:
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
        index = simplify(extent + index) if is_from_end else index
        # No read of such a tensor is left for `check_reads` to see.
        if self.held.formula and not is_within(index, extent):
            return Checked(index, extent, self.name, False)
        return index


def held_buffer(value: Any) -> Buffer | None:
    """The buffer that a Python variable with this value would give its name to."""
    return value.held.buffer if type(value) is Tensor and value.held.is_derived else None


def is_one_index(index: Any) -> bool:
    """Whether a part of a subscript picks one position of one axis."""
    if isinstance(index, Tensor):
        return not index.ndim
    return not (isinstance(index, slice) or index is ... or index is None or is_array(index))


def is_within(index: Expr, extent: Expr, low: Expr | int = 0) -> bool:
    """Whether the index is provably at least `low`, and less than `extent`."""
    return prove(simplify((index >= low) & (index < extent)), facts_of_running(index.variables))


def as_integer(given: Any) -> Typed:
    """An index or a size as an operand. A constant must fit in int64 even if it is a NumPy uint64."""
    value = typed(given)
    if isinstance(value.expr, Const) and value.type.is_integer and value.expr.value > INT64.highest:
        value = typed(value.expr.value)
    return fitted(value, INT64)


def as_extent(given: Any) -> Expr:
    """A tensor's dimension or an axis's length as IR. It may depend on symbolic sizes and nothing else."""
    value = as_integer(given)
    extent = simplify(cast(value.expr, INDEX)) if value.expr.dtype.is_integer else value.expr
    if extent.dtype is not INDEX or extent.buffers or any(v.role is not Role.SIZE for v in extent.variables):
        reason = "a size must be an integer that the shapes decide"
        fix = "use whole numbers, tensors' sizes and keyword-only parameters"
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
    state = current_trace("wb.compute")
    if state.origins:
        state.variables.look()
    count = len(state.tensors) - len(state.origins)
    limit_tensors(count + 1)
    name = claim_name(str(name) if name else f"T{count}", state.names)
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    extents = tuple(map(as_extent, sizes))
    loops = _loop_names(fn, len(extents), name)
    axes = tuple(variable(loop, 0, extent, f"{name}[]") for loop, extent in zip(loops, extents))

    value = returned_element(fn(*(Value(typed(axis)) for axis in axes)), name)
    for used in sorted(value.expr.variables.difference(axes) | value.expr.buffers, key=lambda x: x.name):
        if isinstance(used, Var) and used.role is Role.LOOP:
            reason = f"{used.name!r} is used outside the reduction or tensor that it belongs to"
            fix = f"reduce over it, as in wb.sum(..., {used.name}), or make it a parameter of this function"
            raise ProgramError("define", repr(name), reason, fix)
        state.require_known(used)

    tensor = Tensor(stored(name, extents, value))
    preconditions = settle(inside_loops(value.requirements, axes))
    body = check_reads(cast(value.expr, value.type.computed_as), axes, state.read_lines)
    state.record(Computed(tensor.buffer, axes, body), preconditions)
    return tensor


def returned_element(result: Any, tensor: str) -> Typed:
    """What the function that defines a tensor has returned, with its type settled."""
    if result is None or isinstance(result, tuple | list):
        reason = f"its function returned {'None' if result is None else 'several values'}"
        fix = "return one element, and give each result a wb.compute"
        raise ProgramError("define", repr(tensor), reason, fix)
    if getattr(result, "shape", ()) != ():
        reason = f"its function returned a whole array, of shape {result.shape}"
        fix = "return one element: index the array or reduce it, or use it without wb.compute"
        raise ProgramError("define", repr(tensor), reason, fix)
    value = resolved(typed(result))
    return fitted(value, value.type)


def stored(name: str, extents: tuple[Expr, ...], element: Typed) -> Contents:
    """The contents of a tensor whose elements are like this one."""
    rounding = Rounding.STORED if element.rounding is Rounding.COMPUTED else element.rounding
    return Contents(Buffer(name, element.type, extents), rounding)


def _loop_names(fn: Callable[..., Any], rank: int, tensor: str) -> list[str]:
    """The names of fn's parameters, with default names for the indices that `*args` takes."""
    try:
        bound = inspect.signature(fn).bind(*range(rank))
    except (TypeError, ValueError):
        reason = f"its shape has {rank} dimensions, so it needs a function of {rank} indices"
        raise ProgramError("define", repr(tensor), reason, "write one parameter for each, or *idx") from None
    names = [name for name, index in bound.arguments.items() if isinstance(index, int)]
    return (names + [name for name in default_loops(rank + len(names)) if name not in names])[:rank]
