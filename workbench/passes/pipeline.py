"""The passes in order, and running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.errors import ArgumentError
from workbench.ir import Function, verify
from workbench.passes.all_reduce import lower_all_reduce
from workbench.passes.asynchronous import start_copies_early
from workbench.passes.barriers import insert_barriers
from workbench.passes.binding import bind_axes, launch_of
from workbench.passes.calls import replace_calls
from workbench.passes.flatten import flatten_buffers
from workbench.passes.gpu_loops import remove_gpu_loops
from workbench.passes.limits import check_limits, check_memory
from workbench.passes.localize import localize_buffers
from workbench.passes.narrow import narrow_indices
from workbench.passes.normalize import normalize_indices
from workbench.passes.tails import separate_tails
from workbench.passes.temporaries import name_temporaries
from workbench.passes.unguard import unguard_barriers
from workbench.passes.vectors import vectorize

Pass = Callable[[Function], Function]

PIPELINE: tuple[Pass, ...] = (
    replace_calls,
    bind_axes,
    localize_buffers,
    flatten_buffers,
    normalize_indices,
    insert_barriers,
    remove_gpu_loops,
    unguard_barriers,
    lower_all_reduce,
    vectorize,
    separate_tails,
    start_copies_early,
    name_temporaries,
    narrow_indices,  # last, so that it sees the arithmetic exactly as it is printed
)


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A function as one pass left it, with what that pass said."""

    name: str
    function: Function
    notes: tuple[str, ...]


def lower(function: Function, passes: Sequence[Pass] = PIPELINE) -> tuple[Step, ...]:
    """Run the passes, and check that the target can launch what they give."""
    check_limits(launch_of(function))  # first while the loops still have the user's names
    steps = [Step("schedule", function, ())]
    for each in passes:
        name = getattr(each, "__name__", repr(each))
        result = each(function) if callable(each) else None
        if not isinstance(result, Function):
            reason = "a pass is a function that takes an ir.Function and returns one"
            raise ArgumentError("run", f"the pass {name}", reason, "return function.with_body(new_body)")
        if each not in PIPELINE:
            verify(result)
        steps.append(Step(name, result, result.notes[len(function.notes) :]))
        function = result
    check_limits(function)
    check_memory(function)
    return tuple(steps)
