"""The schedule for tensors whose elements are each one thread's work: maps, broadcasts and gathers."""

from __future__ import annotations

from workbench.auto.analysis import (
    Shape,
    is_symbolic,
    power_above,
    powers,
    volume,
    widest,
)
from workbench.auto.editor import Editor
from workbench.ir import Element, postorder
from workbench.targets import WARP, Target

MOST_UNROLLED_TERMS = 64  # of a reduction that each thread does by itself
_LONG_FORMULA = 200  # operations
_BYTES_IN_FLIGHT = 32  # for each thread: with a full multiprocessor, enough to hide the memory's latency


def serial_terms(edit: Editor, shape: Shape) -> list[str]:
    loops = edit.loops(shape.name, shape.reducing)
    for loop in (
        loops if volume(shape.reducing) <= MOST_UNROLLED_TERMS and not is_symbolic(shape.reducing) else ()
    ):
        edit.take("unroll", loop)
    return loops


def schedule_flat(edit: Editor, shape: Shape, target: Target) -> None:
    """Neighbouring threads take neighbouring vectors of the flattened tensor."""
    widest_lanes = widest(shape.streams, shape.spatial)
    # Arithmetic limits a long formula, and a copy of it for each lane or item would only slow the compiler.
    is_long = len(postorder(shape.body, lambda node: not isinstance(node, Element))) > _LONG_FORMULA
    lanes = edit.choose("lanes", powers(1, widest_lanes), 1 if is_long else widest_lanes)
    vectors = volume(shape.spatial) * (1024 if is_symbolic(shape.spatial) else 1) / lanes
    loaded = sum(each.dtype.itemsize for each in shape.streams if each is not shape.store) or 4
    wanted = power_above(_BYTES_IN_FLIGHT / (lanes * loaded * volume(shape.reducing)))
    spare = power_above(vectors / (4096 * target.multiprocessors))
    items = edit.choose("items", powers(1, min(8, 4 * spare)), 1 if is_long else min(wanted, spare, 8))
    most_threads = max(power_above(vectors / items), WARP)
    threads = edit.choose("threads", powers(64, min(1024, most_threads)), min(256, most_threads))

    loop = edit.fuse(edit.loops(shape.name, shape.spatial), "element")
    lane = edit.maybe_peel(loop, lanes, "lane", "vectorize")
    thread = edit.maybe_peel(loop, threads, "thread", "threadIdx.x")
    item = edit.maybe_peel(loop, items, "item", "unroll")
    edit.grid([loop], [*thread, *item, *serial_terms(edit, shape), *lane])
