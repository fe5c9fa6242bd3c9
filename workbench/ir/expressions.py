"""Expressions, and the buffers that they read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NoReturn

import numpy as np

from workbench.errors import ArgumentError, Error, ProgramError, suggest
from workbench.ir.dag import postorder
from workbench.ir.dtypes import BOOL, INDEX, DType, as_dtype, common_type
from workbench.ir.interning import Interned, cached, interned
from workbench.ir.operators import OPERATORS, operator_formula
from workbench.ir.pickling import reduced
from workbench.ir.printing import PRECEDENCE, Piece, call_text, expression_text, operator_text

# Whole-expression walks use no recursion, so chains of arithmetic may be long. The few analyses that do
# recurse go one level down at each `where`, gather, reduction, or division, min or max of indices.
MAX_DEPTH = 10_000
MAX_NESTING = 100
_LONGEST_FORMULA = 500  # nodes; a notebook shows a longer expression as plain text

_UNDEFINED_FOR = {"number": "b", "float": "biu", "bits": "f", "test": ""}  # kinds of dtype, by type rule
_INDEX_RESULTS = {
    name: BOOL if operator.rule == "test" else INDEX
    for name, operator in OPERATORS.items()
    if operator.arity == 2 and operator.rule != "float"
}
_NOTHING: frozenset[Any] = frozenset()


Method = Callable[["Expr", "Operand"], "Expr"]


def _binary(op: str) -> tuple[Method, Method]:
    """The two methods of a binary operator, such as `__add__` and `__radd__`."""
    return lambda self, other: apply(op, self, other), lambda self, other: apply(op, other, self)


class Expr(Interned):
    """The base of expressions. Python's operators build new ones; `==` asks whether two are the same."""

    __slots__ = ("buffers", "depth", "divisions", "nesting", "operands", "size", "variables")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    dtype: DType
    operands: tuple[Expr, ...]
    variables: frozenset[Var]
    buffers: frozenset[Buffer]  # those that it reads
    depth: int  # operations in its longest chain
    nesting: int  # selections, reductions, checks and index divisions in its deepest nest
    size: int  # nodes, counting a shared one each time that it occurs
    divisions: int  # // and %, counted likewise

    def _derive(self, operands: tuple[Expr, ...], nests: bool = False, divisions: int = 0) -> None:
        """Set the fields above from the operands, so that no analysis has to walk the tree for them."""
        variables = buffers = _NOTHING
        depth = nesting = size = 0
        for operand in operands:
            if not variables:
                variables = operand.variables
            elif not operand.variables <= variables:
                variables |= operand.variables
            if operand.buffers:
                buffers = buffers | operand.buffers if buffers else operand.buffers
            if operand.depth > depth:
                depth = operand.depth
            if operand.nesting > nesting:
                nesting = operand.nesting
            size += operand.size
            divisions += operand.divisions
        nesting += nests
        if depth >= MAX_DEPTH or nesting > MAX_NESTING:
            raise ProgramError(
                "build",
                "an expression this deep",
                f"the limits are {MAX_DEPTH} operations in a chain, and {MAX_NESTING} nested selections, "
                "gathers or index divisions",
                "use a reduction for a long sum, or keep a part in a tensor of its own",
            )
        self.operands, self.variables, self.buffers = operands, variables, buffers
        self.depth, self.nesting = depth + 1, nesting
        self.size, self.divisions = size + 1, divisions

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """This node with other operands. A class whose fields are not just its operands overrides this."""
        return type(self)(*operands) if operands else self

    def spell(self, operands: Sequence[Piece]) -> Piece:
        """This node as text, given the text of its operands."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return expression_text(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self)

    def to_sympy(self) -> Any:
        """The same value as a SymPy expression, over plain symbols of the variables' names."""
        formulas: dict[Expr, Any] = {}
        for node in postorder(self):
            formulas[node] = _formula(node, [formulas[operand] for operand in node.operands])
        return formulas[self]

    _sympy_ = to_sympy

    def _repr_latex_(self) -> str | None:
        from sympy import latex

        try:
            return None if self.size > _LONGEST_FORMULA else f"$\\displaystyle {latex(self.to_sympy())}$"
        except Error:
            return None  # the notebook then shows the plain text

    def __bool__(self) -> bool:
        raise ProgramError(
            "take the truth of",
            f"`{self}`",
            "its value is not known until a kernel runs",
            "use wb.where, wb.minimum or wb.maximum, and combine conditions with &, | and ~",
        )

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lt__, __le__ = _binary("lt")[0], _binary("le")[0]
    __gt__, __ge__ = _binary("gt")[0], _binary("ge")[0]

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def equals(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def astype(self, dtype: DType | str) -> Expr:
        wanted = dtype if dtype is self.dtype else as_dtype(dtype)
        return self if wanted is self.dtype else Cast(self, wanted)


Operand = Expr | int | float


@interned
class Const(Expr):
    """A Python number with a type. `const` makes one from any number."""

    value: Any
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(())

    def __repr__(self) -> str:
        return str(self.dtype.numpy.type(self.value) if self.dtype.is_float else self.value)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return Piece(text := repr(self), PRECEDENCE["unary" if text.startswith("-") else "atom"])

    def __int__(self) -> int:
        return int(self.value)

    def interning_key(self) -> tuple[Any, ...]:
        # As text, -0.0 differs from 0.0 and NaN equals itself.
        return repr(self.value) if self.dtype.is_float else self.value, self.dtype


class Role(StrEnum):
    """Where a variable gets its value."""

    LOOP = "loop"
    GPU = "gpu"  # named after its axis, such as threadIdx.x
    SIZE = "size"  # a symbolic dimension
    SCALAR = "scalar"  # a run-time argument
    TEMPORARY = "temporary"


@interned
class Var(Expr):
    """A variable. An index variable carries its range [start, stop), where None is unbounded."""

    name: str
    dtype: DType = INDEX
    start: Expr | None = None
    stop: Expr | None = None
    role: Role = Role.LOOP
    owner: str = ""  # where it came from, which tells apart variables of one name, such as two tensors' `i`

    def __post_init__(self) -> None:
        self._derive(())
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return Piece(self.name)


@interned
class Apply(Expr):
    """An operator of the table in operators.py, applied to operands of one type."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        if self.op in ("add", "sub", "mul", "neg"):
            self._derive(self.args)
        else:
            self._derive(self.args, self.dtype is INDEX, int(self.op in ("floordiv", "mod")))

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Apply(self.op, operands, self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        if symbol := OPERATORS[self.op].symbol:
            return operator_text(symbol, operands, self.dtype is INDEX)
        return call_text(self.op, operands)


@interned
class Cast(Expr):
    """A conversion. Floats round to nearest; a float becomes an integer by truncating and saturating."""

    value: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self._derive((self.value,), nests=self.dtype is INDEX)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return operands[0].astype(self.dtype)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text(self.dtype, operands)


class _TypedByOperands(Expr):
    """The base of nodes whose `dtype` is worked out, and is not one of their fields."""

    __slots__ = ("dtype",)


@interned
class Roundable(_TypedByOperands):
    """A float32 `value` that a schedule may round to the 16-bit type `to`, as NumPy would have.

    It marks a contraction's computed operand. Schedules remove the mark, so no pass sees one.
    """

    value: Expr
    to: DType

    def __post_init__(self) -> None:
        self._derive((self.value,))
        self.dtype = self.value.dtype

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Roundable(operands[0], self.to)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text(f"maybe_{self.to}", operands)


@interned
class Select(_TypedByOperands):
    """`then if condition else otherwise`. Only the branch that is taken reads memory."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._derive((self.condition, self.then, self.otherwise), nests=True)
        self.dtype = self.then.dtype

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("where", operands)


@interned
class Element(_TypedByOperands):
    """One element of a buffer. It is a load inside an expression, and can be the target of a store."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.indices)
        self.dtype = self.buffer.dtype
        self.buffers |= {self.buffer}

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Element(self.buffer, operands)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        indices = ", ".join([index.text for index in operands])
        return Piece(f"{self.buffer.name}[{indices}]" if indices else self.buffer.name)

    @property
    def offset(self) -> Expr:
        """Its row-major position in the buffer, not simplified."""
        if len(self.indices) < 2:
            return self.indices[0] if self.indices else ZERO
        position = self.indices[0]
        for index, extent in zip(self.indices[1:], self.buffer.shape[1:]):
            position = position * extent + index
        return position


@interned
class Checked(_TypedByOperands):
    """An index that is bounds-checked against [0, extent) at run time. `value` has any integer type.

    One that is out of range gives 0 and makes the call raise. With `wraps`, a negative one counts from the
    end. `tensor` names what is indexed, for the message. With `is_bound`, it is an axis's start or stop,
    which may be one past the last element.
    """

    value: Expr
    extent: Expr
    tensor: str
    wraps: bool = True
    is_bound: bool = False

    def __post_init__(self) -> None:
        self._derive((self.value, self.extent), nests=True)
        self.dtype = INDEX

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Checked(operands[0], operands[1], self.tensor, self.wraps, self.is_bound)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("checked", operands)


@interned
class Call(Expr):
    """A call of a Definition, which `replace_calls` inlines. `keywords` names the last arguments."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType = INDEX
    keywords: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.name:
            raise ProgramError("call", "a definition", "its name is empty", "give the call a name")
        self._derive(self.args)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Call(self.name, operands, self.dtype, self.keywords)

    def spell(self, operands: Sequence[Piece]) -> Piece:
        prefixes = [""] * (len(operands) - len(self.keywords)) + [f"{name}=" for name in self.keywords]
        return call_text(self.name, (), *(prefix + arg.text for prefix, arg in zip(prefixes, operands)))


@interned
class Shuffle(_TypedByOperands):
    """A warp shuffle: lane i gets the `value` of lane `i ^ distance`. The whole warp must take part."""

    value: Expr
    distance: Expr

    def __post_init__(self) -> None:
        self._derive((self.value, self.distance))
        self.dtype = self.value.dtype

    def spell(self, operands: Sequence[Piece]) -> Piece:
        return call_text("shuffle_xor", operands)


class Scope(StrEnum):
    """The memory that a buffer is in. Each block has its own shared memory, and each thread its local."""

    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"


@interned
class Buffer(Interned):
    """A row-major array. Shared and local ones are aligned to 16 bytes, and start uninitialized."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: Scope = Scope.GLOBAL

    def __setitem__(self, indices: Any, value: Any) -> NoReturn:
        reason = "a buffer holds no data, and a store is a statement"
        fix = f"write ir.Store({self.name}[i], value), and put that in a body"
        raise ProgramError("assign to", repr(self.name), reason, fix)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Element:
        given = indices if isinstance(indices, tuple) else (indices,)
        if len(given) != len(self.shape):
            reason = f"it has {len(self.shape)} dimensions and got {len(given)} indices"
            raise ProgramError("index", repr(self.name), reason, "give one index for each dimension")
        return Element(self, tuple(map(as_index, given)))

    @property
    def type_text(self) -> str:
        """Its element type and shape, such as `float32[n, 64]`."""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape in numbers, or None if a size is symbolic."""
        known = tuple([extent.value for extent in self.shape if isinstance(extent, Const)])
        return known if len(known) == len(self.shape) else None


@cached
def index_constant(value: int) -> Const:
    """`const` for an index. The cache keeps the usual numbers alive, so that they are not made anew."""
    return Const(value, INDEX)


def const(value: Any, dtype: DType = INDEX) -> Const:
    """`value` as a constant of `dtype`, rounded to it."""
    if dtype is INDEX and type(value) is int:
        return index_constant(value)
    is_symbolic = isinstance(value, Expr) or getattr(value, "free_symbols", None)
    if is_symbolic or isinstance(value, str) or not hasattr(value, "__float__"):
        fix = "use numbers, and variables from wb.var"
        raise ProgramError("compute with", repr(value), f"a {type(value).__name__} is not a number", fix)
    if dtype.is_float:
        if float(value) in (0, 1):  # the usual ones need no rounding
            return Const(float(value), dtype)
        with np.errstate(over="ignore"):
            return Const(float(dtype.numpy.type(float(value))), dtype)
    if dtype is BOOL:
        return Const(bool(value), BOOL)
    if value % 1 or not (dtype is INDEX or dtype.lowest <= value <= dtype.highest):
        fix = "use // and whole numbers, or convert the other operand with astype"
        raise ProgramError("use", f"{value} as {dtype}", "that type has no such value", fix)
    return Const(int(value), dtype)


def as_index(value: Operand) -> Expr:
    """Convert a number or an integer expression to the index type."""
    if not isinstance(value, Expr):
        return const(value)
    if value.dtype is INDEX:
        return value
    if value.dtype.is_float:
        fix = "convert it with astype('int64')"
        raise ProgramError("use", f"`{value}` as an index", f"it is a {value.dtype}", fix)
    return value.astype(INDEX)


def apply(op: str, *args: Operand) -> Expr:
    """Apply an operator. Operands are promoted to a common type, which plain numbers take too."""
    if op in _INDEX_RESULTS and len(args) == 2:  # the common case, which needs no promotion
        a, b = args
        if type(b) is int:
            b = index_constant(b)
        elif type(a) is int:
            a = index_constant(a)
        if isinstance(a, Expr) and isinstance(b, Expr) and a.dtype is INDEX and b.dtype is INDEX:
            return Apply(op, (a, b), _INDEX_RESULTS[op])
    if op not in OPERATORS or OPERATORS[op].arity != len(args):
        fix = suggest(op, (name for name, known in OPERATORS.items() if known.arity == len(args)))
        raise ProgramError("apply", repr(op), f"there is no such operator of {len(args)} operands", fix)
    dtype = common_type(frozenset([arg.dtype for arg in args if isinstance(arg, Expr)]))
    rule = OPERATORS[op].rule
    if dtype.kind in _UNDEFINED_FOR[rule]:
        meant = {"div": "use // to divide integers", "xor": "write a power with **, as ^ works on bits"}
        fix = meant.get(op, "convert the operands with astype")
        raise ProgramError("apply", f"{op} to {dtype} values", "it is not defined for that type", fix)
    operands = tuple([arg.astype(dtype) if isinstance(arg, Expr) else const(arg, dtype) for arg in args])
    return Apply(op, operands, BOOL if rule == "test" else dtype)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `&` joins."""
    parts, pending = [], [condition]
    while pending:
        part = pending.pop()
        if isinstance(part, Apply) and part.op == "and":
            pending += reversed(part.args)
        elif part is not TRUE:
            parts.append(part)
    return parts


def gpu_variable(axis: str, extent: Operand) -> Var:
    """The id along a GPU axis, such as "threadIdx.x", in a launch that has this extent there."""
    return Var(axis, INDEX, ZERO, as_index(extent), Role.GPU, "")  # all fields given: a faster look-up


def _formula(node: Expr, operands: list[Any]) -> Any:
    """One node as a SymPy formula, given the formulas of its operands."""
    import sympy

    match node:
        case Const(value):
            return sympy.sympify(value)
        case Var(name):
            return sympy.Symbol(name)
        case Apply(op):
            return operator_formula(op, operands, node.dtype is BOOL)
        case Select():
            return sympy.Piecewise((operands[1], operands[0]), (operands[2], True))
        case Element(buffer):
            return sympy.IndexedBase(buffer.name)[tuple(operands) or 0]
        case Checked() | Cast() if node.operands[0].dtype.is_integer:
            return operands[0]
    raise ArgumentError("convert", f"`{node}` to SymPy", "it is not an index expression")


ZERO, ONE = const(0), const(1)
TRUE, FALSE = const(True, BOOL), const(False, BOOL)
