"""The passes in order, and running them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from workbench import ir
from workbench.errors import ArgumentError
from workbench.passes.bind_axes import bind_axes
from workbench.passes.flatten_buffers import flatten_buffers
from workbench.passes.insert_async_fences import insert_async_fences
from workbench.passes.insert_barriers import insert_barriers
from workbench.passes.launch_shape import with_launch_shape
from workbench.passes.limits import check_limits, check_memory, check_tensor_cores
from workbench.passes.localize_buffers import localize_buffers
from workbench.passes.lower_all_reduce import lower_all_reduce
from workbench.passes.name_temporaries import name_temporaries
from workbench.passes.narrow_indices import narrow_indices
from workbench.passes.normalize_indices import normalize_indices
from workbench.passes.remove_gpu_loops import remove_gpu_loops
from workbench.passes.replace_calls import replace_calls
from workbench.passes.separate_tails import separate_tails
from workbench.passes.specialize_warps import specialize_warps
from workbench.passes.start_copies_early import start_copies_early
from workbench.passes.unguard_barriers import unguard_barriers
from workbench.passes.vectorize import vectorize
from workbench.passes.warpgroup_registers import check_registers

Pass = Callable[[ir.Function], ir.Function]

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
    insert_async_fences,
    vectorize,
    separate_tails,
    start_copies_early,
    specialize_warps,
    name_temporaries,
    narrow_indices,  # last, so that it sees the arithmetic exactly as it is printed
)


@dataclass(frozen=True, slots=True, eq=False)
class PassResult:
    """The function after one pass, with the notes that the pass added."""

    name: str
    function: ir.Function
    notes: tuple[str, ...]


def lower(function: ir.Function, passes: Sequence[Pass] = PIPELINE) -> tuple[PassResult, ...]:
    """Run the passes. The first result is the input, named "schedule". It checks the target's limits too."""
    return _lower_by_default(function) if tuple(passes) == PIPELINE else _lower(function, passes)


@partial(ir.cached, kept=64)  # a default schedule is lowered to try it, and at once again to build it
def _lower_by_default(function: ir.Function) -> tuple[PassResult, ...]:
    return _lower(function, PIPELINE)


def _lower(function: ir.Function, passes: Sequence[Pass]) -> tuple[PassResult, ...]:
    check_limits(with_launch_shape(function))  # first while the loops still have the user's names
    steps = [PassResult("schedule", function, function.notes)]
    for compiler_pass in passes:
        name = getattr(compiler_pass, "__name__", repr(compiler_pass))
        result = compiler_pass(function) if callable(compiler_pass) else None
        if not isinstance(result, ir.Function):
            reason = "a pass is a function that takes an ir.Function and returns one"
            raise ArgumentError("run", f"the pass {name}", reason, "return function.with_body(new_body)")
        if compiler_pass not in PIPELINE:
            ir.verify(result)
        steps.append(PassResult(name, result, result.notes[len(function.notes) :]))
        function = result
    check_limits(function)
    check_memory(function)
    check_tensor_cores(function)
    check_registers(function)
    return tuple(steps)
