"""Lessons 7 and 8: index algebra, index widths and symbolic sizes."""

from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from workbench import ir
from workbench.api import Schedule
from workbench.course import counts, hints, verifiers
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, WrongAnswer, condition
from workbench.course.verifiers import floats, schedules, wrong_kind
from workbench.frontend import Computed, Graph, spec

_LONGEST = 2**31 - 1  # the greatest length that a 32-bit index can hold
_SMALL = 5003  # a prime, so that every size of block leaves a tail


def _verify_warp_index(answer: object) -> ir.Expr:
    """Verify an expression for a thread's warp in the grid, by evaluating it for every block and thread."""
    if not isinstance(answer, ir.Expr) or any(v.name not in ("block", "thread") for v in answer.variables):
        raise wrong_kind(answer, "an expression of block and thread", "Build it from those two variables.")
    block, thread = np.indices((50, 96))
    got, wanted = np.broadcast_arrays(
        ir.evaluate(answer, {"block": block, "thread": thread}), (96 * block + thread) // 32
    )
    if (got != wanted).any():
        at = tuple(np.argwhere(got != wanted)[0])
        reason = f"`{answer}` differs: at block = {at[0]}, thread = {at[1]} it is {got[at]}, not {wanted[at]}"
        part = (
            "for block 0, so check the part with thread"
            if at[0] == 0
            else "only past block 0, so check its factor"
        )
        raise WrongAnswer(reason, f"It goes wrong {part}.")
    return answer


def _simplify(index: ir.Expr) -> str:
    for node in ir.postorder(index):
        match node:
            case ir.Apply("floordiv" | "mod", (_, ir.Const(96))):
                return f"thread is below 96. So what is `{node}`?"
    return "Gather the parts with block into one product, and those with thread into one division."


def _size_of_a_row(attempt: Attempt) -> str:
    size = attempt.block_size
    return (
        f"The column is ({size}*block + thread) % 96. For which size in place of {size} is that just thread?"
    )


def _verify_every_size(answer: object) -> Attempt:
    """Verify that one kernel adds 1 to arrays of several lengths. Its counts are for 2**24 elements."""
    kernel = verifiers.learners_kernel(answer)
    make_symbolic = "Make the length a symbol: wb.spec(n, 'float32'), with the lesson's n."
    for array in map(floats, (1000, 1, _SMALL)):
        verifiers.require_arguments(kernel, [array], "" if kernel.graph.sizes else make_symbolic)
        verifiers.require_result(kernel, lambda x: x + 1, [array])
    return Attempt(kernel, [floats(2**24)])


def _verify_longest(answer: object) -> Attempt:
    """Verify a schedule for an array too long to simulate, by running its steps on a short one."""
    kernel, array = verifiers.learners_kernel(answer), spec(_LONGEST, "int8")
    verifiers.require_arguments(kernel, [array])
    if kernel.index_bits:
        reason = f"index_bits={kernel.index_bits} overrules the compiler, which then proves nothing"
        raise WrongAnswer(reason, "Leave index_bits out, and change the schedule.")
    if kernel.graph.outputs[0].static_shape != (_LONGEST,):
        raise WrongAnswer("the result is not as long as the input", verifiers.KEEP_THE_PROGRAM)
    small = Schedule(_resized(kernel.graph, _LONGEST, _SMALL)).apply(kernel.schedule.to_json())
    kept_passes = small.build("sim", kernel.variants.passes)
    verifiers.require_result(kept_passes, lambda x: x + 1, [spec(_SMALL, "int8")])
    return Attempt(kernel, [array])


def _resized(graph: Graph, old: int, new: int) -> Graph:
    """The program with every constant `old` replaced by `new`."""

    @cache
    def change(part: Any) -> Any:
        return ir.const(new) if part is ir.const(old) else type(part)(*map(visit, part.fields()))

    def visit(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        return change(part) if isinstance(part, ir.Expr | ir.Buffer) else part

    tensors = tuple([Computed(*visit((tensor.buffer, tensor.axes, tensor.body))) for tensor in graph.tensors])
    return replace(graph, params=visit(graph.params), tensors=tensors, outputs=visit(graph.outputs))


def _fewer_blocks(attempt: Attempt) -> str:
    if attempt.took("grid_stride"):
        return "Ask grid_stride for fewer blocks, and give each more threads."
    return 'The grid grows with the array. Fix its size with s.grid_stride("i", blocks=..., threads=...).'


def _more_threads(attempt: Attempt) -> str:
    if not attempt.took("grid_stride"):
        return 'Spread the loop with s.grid_stride("i", blocks=..., threads=...).'
    threads = counts.blocks.of(attempt) * attempt.block_size
    return f"The grid has {threads:,} threads. At 64 elements each, it takes {2**24 // 64:,}."


def _no_idle_overflow(attempt: Attempt) -> str:
    size = attempt.block_size
    last = counts.blocks.of(attempt) * size - 1
    return (
        f"With blocks of {size:,}, the last idle thread's index is {last:,}. "
        "Choose a size that divides 2**31."
    )


EXERCISES = {
    "7.1": Exercise(
        _verify_warp_index,
        [Count[ir.Expr]("Divisions and remainders", attrgetter("divisions")).at_most(1, _simplify)],
    ),
    "7.2": Exercise(
        schedules(lambda x, bias: x + bias, floats(64, 96), floats(96)),
        [
            condition(
                "The two loops are fused",
                lambda attempt: attempt.took("fuse"),
                "Keep flat(s, ...), and change only its number of threads.",
            ),
            counts.results_per_thread.at_most(1, hints.one_element_each),
            counts.divisions.at_most(0, _size_of_a_row),
        ],
    ),
    "8.1": Exercise(
        _verify_every_size,
        [counts.blocks.at_most(1024, _fewer_blocks), counts.results_per_thread.at_most(64, _more_threads)],
    ),
    "8.2": Exercise(
        _verify_longest,
        [
            counts.results_per_thread.at_most(1, hints.one_element_each),
            counts.index_bits.at_most(32, _no_idle_overflow),
        ],
    ),
}
