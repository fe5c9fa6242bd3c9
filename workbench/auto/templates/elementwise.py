"""The template for tensors whose elements are each one thread's work: maps, broadcasts and gathers."""

from workbench.auto.analysis import Computation, is_symbolic, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.ir import Element, Iterate, nodes_of_kind, postorder
from workbench.targets import WARP

MOST_UNROLLED_TERMS = 64  # of a reduction that each thread does by itself
_WORD = 4  # bytes
_LONG_FORMULA = 200  # operations
_BYTES_IN_FLIGHT = 32  # for each thread: with a full multiprocessor, enough to hide the memory's latency
_AMPLE_THREADS = 4096  # for each multiprocessor: two full waves, past which threads may take several items
_SYMBOLIC_GROWTH = 1024  # a tensor of symbolic size is scheduled as a large one


def is_long(comp: Computation) -> bool:
    """Whether the reduction has too many terms to unroll."""
    return volume(comp.reducing) > MOST_UNROLLED_TERMS


def unroll_if_short(build: ScheduleBuilder, comp: Computation) -> list[str]:
    """Unroll a short reduction, and return its loops."""
    loops = build.loops(comp.name, comp.reducing)
    for loop in () if is_long(comp) or is_symbolic(comp.reducing) else loops:
        build.take("unroll", loop)
    return loops


def schedule_elementwise(build: ScheduleBuilder, comp: Computation, most_lanes: int | None = None) -> None:
    """Flatten the tensor, and give consecutive vectors to consecutive threads so that accesses coalesce."""
    # Bytes are stored a word at a time even if the loads are misaligned, as L2 is slow to take less.
    in_a_word = min(vector_lanes([comp.store], comp.spatial), _WORD) if comp.buffer.dtype.itemsize == 1 else 1
    widest_lanes = most_lanes or max(vector_lanes(comp.main_accesses, comp.spatial), in_a_word)
    # Arithmetic limits a long formula, and a copy of it for each lane or item would only slow the compiler.
    is_heavy = len(postorder(comp.body, lambda node: not isinstance(node, Element))) > _LONG_FORMULA
    is_heavy |= bool(nodes_of_kind(comp.body, Iterate))
    lanes = build.choose("lanes", powers_of_two(1, widest_lanes), 1 if is_heavy else widest_lanes)
    vectors = volume(comp.spatial) * (_SYMBOLIC_GROWTH if is_symbolic(comp.spatial) else 1) / lanes
    loaded = sum(read.dtype.itemsize for read in comp.main_reads) or 4
    wanted = ceil_pow2(_BYTES_IN_FLIGHT / (lanes * loaded * volume(comp.reducing)))
    spare = ceil_pow2(vectors / (_AMPLE_THREADS * build.target.multiprocessors))
    usual = 1 if is_heavy else min(wanted, spare, 8)
    items = build.choose("items", powers_of_two(1, min(8, 4 * spare)), usual)
    most_threads = max(ceil_pow2(vectors / items), WARP)
    threads = build.choose("threads", powers_of_two(64, min(1024, most_threads)), min(256, most_threads))

    each = "update" if comp.is_irregular and not comp.reducing else "element"
    build.note(f"Each {each} of {comp.name} is one thread's work, and neighbouring threads take neighbours.")
    loop = build.fuse(build.loops(comp.name, comp.spatial), "element")
    lane = build.split_as(loop, lanes, "lane", "vectorize")
    thread = build.split_as(loop, threads, "thread", "threadIdx.x")
    item = build.split_as(loop, items, "item", "unroll")
    build.grid([loop], [*thread, *item, *unroll_if_short(build, comp), *lane])
