"""Lesson 10: matmul."""

from typing import Any

import numpy as np

from workbench import ir
from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, condition
from workbench.course.verifiers import floats, schedules
from workbench.frontend import spec
from workbench.runtime.binding import bind

_HALVES = spec((128, 128), "float16")


def _product(a: Any, b: Any) -> Any:
    return a.astype(np.float64) @ b.astype(np.float64)


def _larger_tiles(attempt: Attempt) -> str:
    blocks, results = counts.blocks.of(attempt), counts.results_per_thread.of(attempt)
    if blocks > 4:
        return (
            f"Each of the {blocks} blocks loads whole rows and columns. Raise `tile`, and `each` with it, "
            "since a block has (tile / each) ** 2 threads."
        )
    return (
        f"The tiles are large enough, but with {results} results each, a block has too few threads. "
        "Lower `each`."
    )


def _fewer_each(attempt: Attempt) -> str:
    return (
        f"{counts.results_per_thread.of(attempt):,} results and the values that feed them do not fit a "
        "thread's 255 registers. Lower `each`."
    )


def _more_each(attempt: Attempt) -> str:
    if len(attempt.staged("local")) < 3:
        return "Keep in_registers, so that a thread loads each value from shared memory once."
    return (
        f"A thread has {counts.results_per_thread.of(attempt)} results. With n × n of them, it loads "
        "2n values for n * n products: raise `each`."
    )


def _pad(attempt: Attempt) -> str:
    def conflicts(name: str) -> int:
        accesses = attempt.profile.accesses
        return sum(access.conflicts for access in accesses if access.buffer == f"{name}_shared")

    name = max(layouts := attempt.staged("shared"), key=conflicts)
    pad = layouts[name].pad
    start = f"With pad={pad}, which is {2 * pad} bytes, " if pad else "With no pad, "
    return (
        f"{start}the tile of {name} has {conflicts(name):,} conflicts. "
        "A fragment is loaded in rows of 16 bytes, "
        "so shift each row by just that much. `pad` counts elements, and a float16 has 2 bytes."
    )


def _both_shared(attempt: Attempt) -> bool:
    return all(buffer.name in attempt.staged("shared") for buffer in attempt.kernel.graph.inputs)


def _wgmma_shapes(attempt: Attempt) -> set[str]:
    """The shape of each `wgmma` in the kernel."""
    bodies = (function.body for function in attempt.kernel.functions)
    return {mma.instruction.shape_name for body in bodies for mma in ir.find_all(body, ir.WarpgroupMultiply)}


def _ring_slots(attempt: Attempt) -> int:
    """The slots of the shortest ring, or 0 if an input is not copied in bulk."""
    slots = {stage.tensor: stage.buffers for stage in attempt.state.stagings if stage.is_bulk}
    return min(slots.get(buffer.name, 0) for buffer in attempt.kernel.graph.inputs)


def _longer_ring(attempt: Attempt) -> str:
    if not _ring_slots(attempt):
        return "The threads still copy tiles. Stage both A and B with bulk=True, as in_bulk does."
    return "Raise `buffers`. If the ring then does not fit, make each slot smaller."


def _same_reuse(attempt: Attempt) -> str:
    return (
        f"Each of the {counts.blocks.of(attempt)} blocks loads its own rows and columns. Put `groups` and "
        "`columns` back. Which other size of a slot has no bearing on reuse?"
    )


def _first_lines(attempt: Attempt) -> tuple[int, int]:
    """How many rows and columns of the result the blocks' first tiles lie in."""
    nest = attempt.state.nests[attempt.kernel.graph.outputs[0].name]
    domain = nest.domain()
    sizes = bind(attempt.kernel.signature, attempt.args, needs_data=False).sizes
    values, ranges = dict[str, Any](sizes), []
    for loop, info in zip(nest.loops, attempt.loops()):
        # The loops of blocks, of warpgroups and of the tensor cores run at once. Others are at their start.
        is_parallel = (info.axis or loop.key in nest.tensorized) and not info.is_reduction
        ranges.append(np.arange(ir.evaluate_size(ir.const(info.extent), sizes) if is_parallel else 1))
    values.update(zip([variable.name for variable in domain.variables], np.ix_(*ranges)))
    rows, columns = (np.unique(ir.evaluate(domain.values[axis], values)).size for axis in nest.tensor.axes)
    return rows, columns


def _squarer(attempt: Attempt) -> str:
    rows, columns = _first_lines(attempt)
    change = "Raise" if rows < columns else "Lower"
    return f"They need {rows} rows of A and {columns} columns of B. {change} `band`, to make them a square."


def _has_small_tiles(attempt: Attempt) -> bool:
    groups = attempt.bound_to("threadIdx.y")
    return _wgmma_shapes(attempt) == {"m64n64k16"} and (not groups or groups.extent == 1)


EXERCISES = {
    "10.1": Exercise(
        schedules(_product, floats(128, 128), floats(128, 128)),
        [
            condition("A and B go through shared memory", _both_shared, "Keep in_shared(...)."),
            counts.results_per_thread.at_most(128, _fewer_each),
            counts.sectors.at_most(10_240, _larger_tiles),
            counts.shared_requests.at_most(34_000, _more_each),
        ],
    ),
    "10.2": Exercise(
        schedules(_product, _HALVES, _HALVES),
        [
            condition(
                "It runs on tensor cores",
                lambda attempt: attempt.took("tensorize"),
                "Keep on_tensor_cores(...), and change only the pads.",
            ),
            condition(
                "It uses no swizzle",
                lambda attempt: not any(layout.swizzle for layout in attempt.staged("shared").values()),
                "A swizzle works, but this exercise is about the other cure. Replace it with a pad.",
            ),
            counts.conflicts.at_most(256, _pad),
        ],
    ),
    "10.3": Exercise(
        schedules(_product, spec((128, 256), "float16"), spec((256, 256), "float16")),
        [
            condition("It uses wgmma", lambda attempt: bool(_wgmma_shapes(attempt)), "Keep on_warpgroups."),
            Count("Slots in the ring of bulk copies", _ring_slots).at_least(6, _longer_ring),
            condition(
                "A producer warp starts the copies",
                lambda attempt: attempt.took("specialize"),
                "The first consumer still starts them. Add specialize().",
            ),
            counts.sectors.at_most(10_240, _same_reuse),
        ],
    ),
    "10.4": Exercise(
        schedules(_product, spec((384, 16), "float16"), spec((16, 384), "float16")),
        [
            condition(
                "A block is one warpgroup with 64 × 64 results",
                _has_small_tiles,
                "Keep on_warpgroups with groups=1 and columns=64, and change only the order of the tiles.",
            ),
            counts.blocks.exactly(9, "Keep persistent(...) with blocks=9."),
            Count[Attempt](
                "Rows and columns that the first tiles need", lambda attempt: sum(_first_lines(attempt))
            ).at_most(384, _squarer),
        ],
    ),
}
