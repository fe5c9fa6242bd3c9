"""Hints that several exercises share. Each inspects an attempt, and tells the learner what to try next."""

from collections.abc import Iterable

from workbench.course import counts
from workbench.course.attempts import Attempt
from workbench.schedule import LoopInfo
from workbench.sim import Event
from workbench.targets import BLOCK_AXES, THREAD_AXES, WARP, WIDEST_ACCESS


def bind_loop(attempt: Attempt, loop: LoopInfo) -> str:
    """The hint for a serial loop that should be bound to blocks or threads."""
    start = f'The loop "{loop.label}" is still serial.'
    has_threads = any(attempt.bound_to(axis, loop.tensor) for axis in THREAD_AXES)
    free = next((axis for axis in BLOCK_AXES if not attempt.bound_to(axis, loop.tensor)), None)
    if has_threads or loop != attempt.serial_loops(loop.tensor)[-1]:
        return f'{start} Bind it to "{free}".' if free else f"{start} Fuse it with a loop that you bind."
    if isinstance(loop.extent, int) and loop.extent <= attempt.kernel.target.max_threads:
        return f'{start} Bind it to "threadIdx.x".'
    return f'{start} Split it, and bind the outer part to "{free}" and the inner part to "threadIdx.x".'


def one_element_each(attempt: Attempt) -> str:
    """The hint for a thread that computes several elements, and should compute one."""
    if loops := attempt.serial_loops():
        return bind_loop(attempt, loops[0])
    return "A vector gives a thread several elements. Leave out vectorize, and the split for its lanes."


def fill_warps(attempt: Attempt, threads: int) -> str:
    """The hint for a launch with more warps than `threads` threads need."""
    size = attempt.block_size
    if size % WARP:
        places = -(-size // WARP) * WARP
        return f"A block of {size} takes warps with {places} places. Make its size a multiple of {WARP}."
    return (
        f"Blocks of {size} fill their warps, but the last block has idle threads. "
        f"Choose a multiple of {WARP} that divides {threads:,}."
    )


def widen(attempt: Attempt, if_refused: str) -> str:
    """The hint for accesses of under 16 bytes. It is `if_refused` if the lane count is right or symbolic."""
    vector, itemsize = attempt.vector, attempt.kernel.graph.outputs[0].dtype.itemsize
    lanes = WIDEST_ACCESS // itemsize
    if vector is None:
        if ready := [loop for loop in attempt.serial_loops() if loop.extent == lanes]:
            return f'A thread moves its elements one by one. Add vectorize("{ready[-1].label}").'
        return "No loop is vectorized. First split off an inner loop for the lanes, and vectorize it."
    if isinstance(vector.extent, int) and vector.extent != lanes:
        return (
            f"Your vector has {vector.extent} × {itemsize} bytes, and the widest access has {WIDEST_ACCESS}. "
            "How many lanes is that?"
        )
    return if_refused


def coalesce(attempt: Attempt) -> str:
    """The hint for too many sectors, from the first warp's addresses in the most wasteful access."""
    vector, itemsize = attempt.vector, attempt.kernel.graph.outputs[0].dtype.itemsize
    if vector and isinstance(vector.extent, int) and vector.extent * itemsize > WIDEST_ACCESS:
        return (
            f"Your vector has {vector.extent} × {itemsize} bytes, so it takes several accesses, and each "
            f"leaves gaps. Use fewer lanes, for {WIDEST_ACCESS} bytes."
        )
    threads = next(filter(None, map(attempt.bound_to, THREAD_AXES)), None)
    if threads is None:
        return (
            "No loop is bound to threads. "
            'Give "threadIdx.x" to the loop that runs along memory, or to the inner part of its split.'
        )
    worst = attempt.most_wasteful
    events = attempt.kernel.trace(*attempt.args, warp=0, limit=64).events
    if (gap := stride_between_threads(events, worst.buffer)) > worst.bytes_per_thread:
        return (
            f'With threads on "{threads.label}", neighbouring threads touch {worst.buffer} {gap:,} bytes '
            'apart. Give "threadIdx.x" to the loop that steps by one element: the last index, or the inner '
            "part of its last split."
        )
    if isinstance(threads.extent, int) and threads.extent % WARP:
        return (
            f'Threads run along memory, but "{threads.label}" has {threads.extent}. '
            f"Make it a multiple of {WARP}."
        )
    if counts.launches.of(attempt) > 1:
        return "A second launch moves sectors of its own. Bind a reduction's loop to threads, not to blocks."
    return f"{worst.buffer} wastes the most. wb.show.sectors(s) draws what a warp touches."


def stride_between_threads(events: Iterable[Event], buffer: str) -> int:
    """The bytes between two neighbouring threads' first accesses to a buffer, or 0 if no two touch it."""
    addresses = next((e.addresses for e in events if e.buffer == buffer and len(e.addresses) > 1), (0, 0))
    return abs(int(addresses[1] - addresses[0]))
