"""Running a program's Python code once, to record its graph."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from workbench.errors import Error, ProgramError
from workbench.frontend.arrays import as_output
from workbench.frontend.error_messages import explained, failing_line, refuse_identity_tests
from workbench.frontend.folding import fold, live_tensors
from workbench.frontend.graph import PYTHON_NUMBER, Computed, Graph
from workbench.frontend.promotion.typed_expr import Typed, cast
from workbench.frontend.specs import Spec
from workbench.frontend.tensors import Contents, Tensor, compute, held_buffer
from workbench.frontend.trace_state import CURRENT_TRACE, TraceState, readable
from workbench.frontend.traced_values import Value
from workbench.frontend.variable_names import VariableNames
from workbench.ir import (
    Buffer,
    Cast,
    Element,
    Expr,
    Reduce,
    Role,
    Roundable,
    Var,
    is_exactly,
    postorder,
    transform,
)
from workbench.ir.dtypes import BOOL, FLOAT64, INT64, DType

_WEAK_SCALARS: dict[Any, DType] = {bool: BOOL, int: INT64, float: FLOAT64}


def trace(
    fn: Callable[..., Any], arguments: Mapping[str, Spec | type | DType], constants: Mapping[str, Any]
) -> Graph:
    """Call `fn` with stand-ins for its arguments, and return the graph of what it computed.

    An argument is a Spec, a Python number's type (a weak scalar), or a DType (a NumPy scalar).
    """
    params = [_parameter(name, kind) for name, kind in arguments.items()]
    sizes = _sizes([param for param in params if isinstance(param, Buffer)], set(arguments))
    variables = VariableNames(sys._getframe(), held_buffer)
    state = TraceState({*arguments, *(size.name for size in sizes)}, {*params, *sizes}, variables)
    stand_ins = [
        Tensor(Contents(param), is_argument=True)
        if isinstance(param, Buffer)
        else Value(Typed(cast(param, param.dtype.computed_as), param.dtype, weak=kind in _WEAK_SCALARS))
        for param, kind in zip(params, arguments.values())
    ]
    name = getattr(fn, "__name__", "kernel")
    if (flags := {flag for flag, kind in arguments.items() if kind is bool}) and hasattr(fn, "__code__"):
        refuse_identity_tests(fn.__code__, flags)
    token = CURRENT_TRACE.set(state)
    try:
        returned = fn(*stand_ins, **constants)
        outputs = _outputs(name, returned, state)
        variables.look()
    except Error as error:
        error.where = error.where or failing_line(error, fn)
        error.culprit, error.reason = readable(error.culprit), readable(error.reason)
        raise
    except Exception as error:
        if (ours := explained(error, name, arguments)) is None:
            raise
        ours.where = failing_line(error, fn)
        raise ours.with_traceback(error.__traceback__) from None
    finally:
        CURRENT_TRACE.reset(token)
        variables.close()

    tensors = live_tensors(state.tensors, outputs)
    owners = (None, *(tensor.buffer for tensor in tensors))
    checks = {check.code: check for owner in owners for check in state.preconditions.get(owner, ())}
    if state.origins:
        tensors, outputs = fold(tensors, outputs, state)
    numbers = [param for param, kind in zip(params, arguments.values()) if kind in (int, float)]
    scalars = _narrowed_scalars(tensors, numbers)
    return Graph(
        name,
        tuple(scalars.get(param, param) for param in params),
        sizes,
        _with_storage_types(tensors, outputs, scalars),
        outputs,
        isinstance(returned, tuple | list),
        preconditions=tuple(checks.values()),
    )


def _parameter(name: str, kind: Spec | type | DType) -> Buffer | Var:
    if isinstance(kind, Spec):
        return Buffer(name, kind.dtype, kind.extents())
    return Var(name, kind if isinstance(kind, DType) else _WEAK_SCALARS[kind], role=Role.SCALAR)


def _sizes(inputs: list[Buffer], names: set[str]) -> tuple[Var, ...]:
    """The inputs' symbolic sizes. Each must be a whole dimension, from which a call can read it."""
    extents = [extent for buffer in inputs for extent in buffer.shape]
    sizes = tuple(dict.fromkeys(extent for extent in extents if isinstance(extent, Var)))
    for size in sorted({var for extent in extents for var in extent.variables}, key=str):
        if size not in sizes or size.name in names:
            reason = "a parameter has that name" if size in sizes else "no dimension is just that symbol"
            fix = "give each symbol a name of its own, and one whole dimension to read its value from"
            raise ProgramError("use", f"the size {size.name!r}", reason, fix)
    return sizes


def _outputs(program: str, returned: Any, state: TraceState) -> tuple[Buffer, ...]:
    """The output buffers. A lone element, an input or a repeated result is copied to a tensor of its own."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(result, Tensor | Value) for result in results):
        fix = "return a tensor that is computed from the arguments, or a tuple of them"
        raise ProgramError("trace", repr(program), f"it returned {returned!r}", fix)
    unclaimed = {tensor.buffer for tensor in state.tensors}
    outputs: list[Buffer] = []
    for result in results:
        result = as_output(result, outputs, state)
        if isinstance(result, Value):
            result = compute((), lambda value=result: value, "result")
        elif result.buffer not in unclaimed:
            result = compute(result.shape, lambda *i, source=result: source[i], f"{result.name}_copy")
        unclaimed.discard(result.buffer)
        outputs.append(result.buffer)
    return tuple(outputs)


def _narrowed_scalars(tensors: list[Computed], weak: list[Any]) -> dict[Any, Var]:
    """New parameters for the Python numbers that are used as only one type, and can be passed as that."""
    uses: dict[Expr, set[DType]] = {var: set() for var in weak}
    for tensor in tensors if weak else ():
        uses.get(tensor.body, set()).add(tensor.body.dtype)
        for node in postorder(tensor.body):
            for operand in uses.keys() & node.operands:
                exact = isinstance(node, Cast) and node.dtype.kind in ("f", operand.dtype.kind)
                uses[operand].add(node.dtype if exact else operand.dtype)
    only = {var: uses[var].pop() for var in weak if len(uses[var]) == 1}
    return {
        var: replace(var, dtype=dtype, owner="" if dtype.computed_as is dtype else PYTHON_NUMBER)
        for var, dtype in only.items()
    }


def _with_storage_types(
    tensors: list[Computed], outputs: tuple[Buffer, ...], scalars: dict[Any, Var]
) -> tuple[Computed, ...]:
    """Give each tensor the type that it is stored in. Inexact 16-bit intermediates become float32.

    A `Roundable` stays only where it is inexact and can feed a contraction.
    """
    widened: dict[Buffer, Buffer] = {}
    reducing = [
        t for t in tensors if any(isinstance(n, Reduce) for n in postorder(t.body, lambda n: n.nesting))
    ]
    summed = {buffer for tensor in reducing for buffer in (tensor.buffer, *tensor.body.buffers)}

    def retype(node: Expr) -> Expr:
        if isinstance(node, Element) and node.buffer in widened:
            return Element(widened[node.buffer], node.indices)
        if isinstance(node, Roundable) and (tensor.buffer not in summed or is_exactly(node.value, node.to)):
            return node.value
        return cast(node.value, node.dtype) if isinstance(node, Cast) else scalars.get(node, node)

    stored = []
    for tensor in tensors:
        body, buffer = transform(tensor.body, retype), tensor.buffer
        if buffer not in outputs and not is_exactly(body, buffer.dtype):
            widened[buffer] = replace(buffer, dtype=body.dtype)
            buffer = widened[buffer]
        stored.append(Computed(buffer, tensor.axes, cast(body, buffer.dtype)))
    return tuple(stored)
