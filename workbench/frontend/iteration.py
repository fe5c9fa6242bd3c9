"""`wb.iterate`: a loop inside one element, which carries a state and may end early."""

from collections.abc import Callable
from typing import Any

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ProgramError
from workbench.frontend.promotion.operators import converted
from workbench.frontend.promotion.typed_expr import Typed, cast
from workbench.frontend.range_checks.reads import needs_data
from workbench.frontend.states import StateForm, as_values, held_as, settled_types, stand_ins
from workbench.frontend.tensors import as_integer
from workbench.frontend.trace_state import CURRENT_TRACE
from workbench.frontend.traced_values import Value


def iterate(
    step: Callable[[Any], Any], state: Any, limit: Any, until: Callable[[Any], Any] | None = None
) -> Any:
    """Repeat `state = step(state)` while `until(state)` is false, at most `limit` times. Give the last state.

    A state is an element or a tuple of them. Outside a program, this is a plain Python loop.
    """
    if not callable(step) or not (until is None or callable(until)):
        fix = "write wb.iterate(lambda s: ..., start, limit, until=lambda s: ...)"
        raise ProgramError("call", "wb.iterate", "`step` and `until` must be functions of the state", fix)
    if (trace := CURRENT_TRACE.get(None)) is None:
        for _ in range(limit):
            if until is not None and until(state):
                break
            state = step(state)
        return state

    form, most = StateForm.of("wb.iterate", state), as_integer(limit)
    if not most.type.is_integer:
        raise ProgramError("iterate", f"`{limit}` times", f"that is a {most.type}", "give a whole number")
    given = form.elements(state, "its first state")

    def stepped(values: list[Value]) -> list[Typed]:
        return form.elements(step(form.packed(values)), "`step`")

    types = settled_types([[value] for value in given], stepped)
    trace.loops += 1
    parts = stand_ins(types, "state", f"loop {trace.loops}")
    (start, required), (following, in_step) = (
        held_as(given, types),
        held_as(stepped(as_values(parts, types)), types),
    )
    ends = Typed(ir.FALSE, ir.BOOL)
    if until is not None:
        [test] = StateForm("wb.iterate", False, 1).elements(
            until(form.packed(as_values(parts, types))), "`until`"
        )
        ends = converted(test, ir.BOOL)
    # The upper half of uint64 would wrap to a negative index.
    count = ir.apply("min", most.expr, 2**62) if most.expr.dtype is ir.UINT64 else most.expr
    count = cast(count, ir.INDEX)
    count = count if needs_data(count) else simplify(count)
    results = [ir.Iterate(parts, count, start, ends.expr, following, n, x.dtype) for n, x in enumerate(parts)]
    return form.packed(as_values(results, types, required | in_step | ends.requirements | most.requirements))
