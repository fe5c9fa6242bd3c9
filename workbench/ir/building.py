"""Short ways to build IR, by hand or in a pass.

A, B = (buffer(name, "float32", (8,)) for name in "AB")
i = variable("i", 0, 8)
function_of(loop(i, Store(B[i], 2 * A[i]), axis="threadIdx.x"))
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import partial, reduce
from typing import Any, TypeVar

from workbench.errors import ArgumentError, ProgramError, suggest
from workbench.ir.dtypes import INDEX, DType, as_dtype
from workbench.ir.expressions import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Call,
    Element,
    Expr,
    Operand,
    Role,
    Scope,
    Var,
    apply,
    as_index,
    const,
)
from workbench.ir.function import Definition, Function
from workbench.ir.statements import Body, For, If, Let, LoopKind, Stmt, Store, as_body
from workbench.ir.traversal import all_expressions
from workbench.ir.verification import verify
from workbench.targets import GPU_AXES

Choice = TypeVar("Choice", bound=StrEnum)


def _enum_member(given: str, among: type[Choice]) -> Choice:
    try:
        return among(given)
    except ValueError:
        fix = suggest(given, map(str, among))
        raise ProgramError("use", repr(given), f"there is no such {among.__name__}", fix) from None


def variable(name: str, start: Operand | None = 0, stop: Operand | None = None, owner: str = "") -> Var:
    """An index variable in [start, stop). None leaves a side unbounded."""
    if not isinstance(name, str) or not name:
        raise ProgramError("name", f"a variable {name!r}", "a name must be text", "give the name first")
    low, high = (None if bound is None else as_index(bound) for bound in (start, stop))
    return Var(name, INDEX, low, high, Role.LOOP, owner)


def size_variable(name: str) -> Var:
    """A symbolic size. A call reads its value off the shapes of the arrays."""
    return Var(name, INDEX, ZERO, None, Role.SIZE)


def temporary(name: str, dtype: DType | str = INDEX) -> Var:
    """A variable for a Let."""
    return Var(name, as_dtype(dtype), role=Role.TEMPORARY)


def buffer(
    name: str, dtype: DType | str, shape: Iterable[Operand] | Operand, scope: Scope | str = Scope.GLOBAL
) -> Buffer:
    extents = shape if isinstance(shape, Iterable) else (shape,)
    return Buffer(name, as_dtype(dtype), tuple(map(as_index, extents)), _enum_member(scope, Scope))


def call(name: str, /, *args: Operand, dtype: DType | str = INDEX, **named: Operand) -> Call:
    """A call of a Definition. Give `dtype` if its body is an expression; else wrap the call in Invoke."""
    values = [arg if isinstance(arg, Expr) else as_index(arg) for arg in (*args, *named.values())]
    return Call(name, tuple(values), as_dtype(dtype), tuple(named))


def loop(
    var: Var, *body: Stmt | Body, kind: LoopKind | str = LoopKind.SERIAL, axis: str | None = None
) -> For:
    """A loop over the variable's whole range."""
    if not isinstance(var, Var) or var.start is None or var.stop is None:
        reason = "it is not a variable with a start and a stop"
        raise ProgramError("loop over", f"`{var}`", reason, "make one, as in ir.variable('i', 0, 8)")
    if axis is not None and axis not in GPU_AXES:
        raise ProgramError("bind", f"to {axis!r}", "there is no such GPU axis", suggest(axis, GPU_AXES))
    return For(var, var.start, var.stop, as_body(body), _enum_member(kind, LoopKind), axis)


def loops(variables: Sequence[Var], body: Body, kind: LoopKind = LoopKind.SERIAL) -> Body:
    """The body inside a loop for each variable, outermost first. An empty body gets no loops."""
    for var in reversed(variables if body else ()):
        body = (loop(var, *body, kind=kind),)
    return body


def assign(cells: Sequence[Element], values: Sequence[Expr], owner: str = "") -> Body:
    """Assign in parallel. The values go through Lets if one reads the buffer of an earlier target."""
    if not any(cell.buffer in later.buffers for n, cell in enumerate(cells) for later in values[n + 1 :]):
        return tuple(map(Store, cells, values))
    names = [Var(f"next_{cell.buffer.name}", cell.dtype, role=Role.TEMPORARY, owner=owner) for cell in cells]
    return *map(Let, names, values), *map(Store, cells, names)


def when(condition: Expr, *body: Stmt | Body, otherwise: Stmt | Body = ()) -> If:
    return If(condition, as_body(body), as_body(otherwise))


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction, with repeats and constant truths left out."""
    needed = [condition for condition in dict.fromkeys(conditions) if condition is not TRUE]
    return FALSE if FALSE in needed else reduce(Expr.__and__, needed) if needed else TRUE


def guarded(condition: Expr, body: Body) -> Body:
    """The body under an If, or the body alone if the condition is TRUE or the body is empty."""
    return body if condition is TRUE or not body else (If(condition, body),)


def function_of(
    *body: Stmt | Body, name: str = "by_hand", definitions: Sequence[Definition] = (), **options: Any
) -> Function:
    """A verified Function. Its parameters are its global buffers, then its scalars and sizes, each sorted.

    `options` are further fields of Function, such as `target` or `index_bits`.
    """
    statements = as_body(body)
    roots = all_expressions(statements)
    for definition in definitions:
        roots += [definition.body] if isinstance(definition.body, Expr) else all_expressions(definition.body)
    buffers = {used for root in roots for used in root.buffers if used.scope is Scope.GLOBAL}
    roots += [extent for used in buffers for extent in used.shape]
    scalars = {var for root in roots for var in root.variables if var.role in (Role.SIZE, Role.SCALAR)}
    params: tuple[Any, ...] = (*sorted(buffers, key=lambda used: used.name), *sorted(scalars, key=str))
    return verify(Function(name, params, statements, definitions=tuple(definitions), **options))


def from_sympy(formula: Any) -> Expr:
    """Convert a dimension that is written with SymPy symbols, such as `n` or `2*n + 1`."""
    import sympy

    if formula.is_Integer:
        return const(int(formula))
    if formula.is_Symbol:
        return size_variable(formula.name)
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return reduce(Expr.__mul__, [from_sympy(formula.base)] * int(formula.exp))
    if formula.func is sympy.floor:
        numerator, denominator = sympy.fraction(sympy.together(formula.args[0]))
        return from_sympy(numerator) // from_sympy(denominator)
    ops = {sympy.Add: "add", sympy.Mul: "mul", sympy.Min: "min", sympy.Max: "max", sympy.Mod: "mod"}
    if formula.func not in ops:
        fix = "use symbols and whole numbers with +, -, *, // and %"
        raise ArgumentError("use", f"{formula} as a size", "it may not be a whole number", fix)
    return reduce(partial(apply, ops[formula.func]), map(from_sympy, formula.args))
