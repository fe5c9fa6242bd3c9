"""Defining the tensor that a whole-array operation gives."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from workbench.errors import ProgramError
from workbench.frontend.arrays.shapes import Extents, as_extents
from workbench.frontend.graph import Computed
from workbench.frontend.promotion.typed_expr import cast
from workbench.frontend.range_checks.reads import check_reads
from workbench.frontend.range_checks.requirements import inside_loops, settle
from workbench.frontend.tensors import Tensor, returned_element, stored
from workbench.frontend.trace_state import Origin, TraceState, current_trace, default_loops, provisional_name
from workbench.frontend.traced_values import Value, typed
from workbench.frontend.variable_names import Holder
from workbench.ir import Buffer, Expr, Role, Var, variable

MAX_OPERATIONS = 50_000
Cell = Sequence[Expr]  # an index for each axis


def derive(
    extents: Extents,
    element: Callable[[Cell], Any],
    hint: str,
    *,
    view: bool = False,
    loops: Sequence[str] | None = None,
    in_range: bool = True,
    is_new: bool = False,
) -> Tensor:
    """The tensor that has `element(cell)` at each cell. See `Origin` for `hint`, `view` and `loops`.

    With `in_range`, the caller vouches for its reads. Unless `is_new`, an equal definition gives the same
    buffer again.
    """
    state = current_trace("a function of traced tensors")
    if len(state.origins) >= MAX_OPERATIONS:
        reason = f"a program may have {MAX_OPERATIONS} operations on whole arrays"
        raise ProgramError("trace", "one more operation", reason, "replace a Python loop with an axis")
    state.variables.look()
    extents, owner = tuple(extents), f"array {state.depth}"
    axes = tuple([variable(name, 0, n, owner) for name, n in zip(default_loops(len(extents)), extents)])
    state.depth += 1
    try:
        value = returned_element(element(axes), hint)
    finally:
        state.depth -= 1
    contents = stored(provisional_name(hint), extents, value)._replace(is_derived=True)
    if depends_on_loops(value.expr, axes):
        return Tensor(contents._replace(formula=(axes, value)))

    for used in value.expr.variables.difference(axes) | value.expr.buffers:
        state.require_known(used)
    body = cast(value.expr, value.type.computed_as)
    key = (value.type, axes, body, tuple(value.requirements))
    if is_new or key not in state.by_definition:
        preconditions = settle(inside_loops(value.requirements, axes)) if value.requirements else []
        body = body if in_range else check_reads(body, axes, state.read_lines)
        state.record(Computed(contents.buffer, axes, body), preconditions)
        state.origins[contents.buffer] = Origin(hint, view, None if loops is None else tuple(loops))
        state.by_definition[key] = contents.buffer
    return Tensor(contents._replace(buffer=state.by_definition[key]))


def define(
    shape: Any, fn: Callable[..., Any], hint: str, *, view: bool = False, loops: Sequence[str] | None = None
) -> Tensor:
    """Like `wb.compute`, but the tensor is folded and named as that of a whole-array operation is."""

    def element(cell: Cell) -> Any:
        return fn(*(Value(typed(axis)) for axis in cell))

    return derive(as_extents(shape), element, hint, view=view, loops=loops, in_range=False)


def named(tensor: Tensor, name: str) -> Tensor:
    """Name the result of a whole-array operation, as if a variable held it."""
    state = current_trace("named")
    if tensor.buffer in state.origins:
        state.variables.offer(tensor.buffer, Holder(name, -1))
    return tensor


def depends_on_loops(expr: Expr, own: Container[Var] = ()) -> bool:
    """Whether the expression uses the index of an enclosing `wb.compute` or a `wb.axis`."""
    return any(var.role is Role.LOOP and var not in own for var in expr.variables)


def as_output(result: Tensor | Value, earlier: Container[Buffer], state: TraceState) -> Tensor | Value:
    """A result of whole-array operations as a tensor that no earlier output is. Any other is left alone."""
    if isinstance(result, Value):
        is_ours = not state.origins.keys().isdisjoint(result.typed.expr.buffers)
        result = define((), lambda value=result: value, "result") if is_ours else result
    if isinstance(result, Tensor) and result.buffer in state.origins and result.buffer in earlier:
        result = derive(result.extents, result.element_at, "copy", view=True, is_new=True)
    return result
