"""Lessons 3 to 5: coalescing and vectors in global memory, and barriers and banks in shared memory."""

from itertools import pairwise

import numpy as np

from workbench import cost_model, ir, sim
from workbench.course import counts, hints
from workbench.course.attempts import Attempt
from workbench.course.marking import Count, Exercise, WrongAnswer
from workbench.course.verifiers import floats, schedules, wrong_kind
from workbench.frontend import spec

_ROWS = np.arange(256, dtype=np.float32).reshape(4, 64)
_KEEP_THE_STORES = "Keep the two stores as they were, through the tile, and change only the barriers."


def _eight_each(attempt: Attempt) -> str:
    threads, results = attempt.block_size, counts.results_per_thread.of(attempt)
    if (loops := attempt.serial_loops()) and 1 in (counts.blocks.of(attempt), threads):
        return hints.bind_loop(attempt, loops[-1 if threads == 1 else 0])
    return (
        f"A block has {threads} threads, and each computes {results}. A split's number is the length of its "
        f"inner loop. How many threads share {threads * results:,} elements, at eight each?"
    )


def _widen_halves(attempt: Attempt) -> str:
    return hints.widen(attempt, "The lanes are not neighbours. Vectorize the inner loop of the first split.")


def _widen_rows(attempt: Attempt) -> str:
    if attempt.took("fuse"):
        tip = 'The lanes are not neighbours. Fuse "i" and "j" in that order, and split the lanes off first.'
        return hints.widen(attempt, tip)
    return (
        "Every other row starts off a 16-byte boundary. But rows lie end to end: "
        'fuse "i" and "j" before you split off the lanes.'
    )


def _verify_mirror(answer: object) -> ir.Function:
    """Verify a function that mirrors each row through a tile in shared memory, with no race."""
    if not isinstance(answer, ir.Function):
        raise wrong_kind(answer, "an ir.Function", "Hand in what for_each_row gives.")
    try:
        results = sim.simulate(ir.verify(answer), X=_ROWS)
    except sim.Fault as fault:
        hint = _place_a_barrier(answer) if fault.kind == "race" else f"{_KEEP_THE_STORES} Or {fault.fix}."
        raise WrongAnswer(fault.reason, hint, fault.where) from None
    if not np.array_equal(results.get("Y", ()), _ROWS[:, ::-1]):
        raise WrongAnswer("the rows of Y are not those of X, mirrored", _KEEP_THE_STORES)
    if _exchanged(answer) < _ROWS.size:
        raise WrongAnswer("the rows do not pass from thread to thread through the tile", _KEEP_THE_STORES)
    return answer


def _tile_accesses(function: ir.Function) -> list[sim.Event]:
    return [event for event in sim.trace(function).events if event.scope == "shared"]


def _place_a_barrier(function: ir.Function) -> str:
    """The hint for a race, from which accesses to the tile have no barrier between them."""
    same_phase = {(a.kind, b.kind) for a, b in pairwise(_tile_accesses(function)) if a.phase == b.phase}
    if ("store", "load") in same_phase:
        return (
            "A thread reads a cell that another may not have filled yet. "
            "Put a barrier between the two stores."
        )
    if ("load", "store") in same_phase:
        return (
            "A fast thread starts on the next row, and refills a cell that a slower one has yet to read. "
            "Where would a barrier stop that?"
        )
    return _KEEP_THE_STORES


def _exchanged(function: ir.Function) -> int:
    """How many elements pass between two threads through shared memory. 0 if Y is stored straight from X."""
    stores = [store for store in ir.walk(function.body) if isinstance(store, ir.Store)]
    if any(
        {store.target.buffer.name, *(b.name for b in store.value.buffers)} >= {"X", "Y"} for store in stores
    ):
        return 0
    writers, count = dict[tuple[str, int], int](), 0
    for event in _tile_accesses(function):
        for offset, thread in zip(event.offsets, event.threads):
            if event.kind == "store":
                writers[event.buffer, offset] = thread
            else:
                count += int(writers.get((event.buffer, offset), thread) != thread)
    return count


def _barriers(function: ir.Function) -> int:
    body = cost_model.profile(function).launches[0].sample.launch.body
    return counts.longest_path(body, lambda site: isinstance(site.statement, ir.Barrier))


def _tile_size(attempt: Attempt) -> str:
    layouts = attempt.staged("shared").values()
    if not layouts:
        return 'Keep the tile in shared memory: stage("A", "shared", at="bj", width=1).'
    if any(layout.pad for layout in layouts):
        other_cure = "" if any(layout.swizzle for layout in layouts) else " The lesson has another cure."
        return f"Any pad takes room, so leave it out.{other_cure}"
    return 'Stage one whole tile of 32 × 32 elements, at="bj".'


def _swizzle(attempt: Attempt) -> str:
    layout = next(iter(attempt.staged("shared").values()))
    if not layout.swizzle:
        return "A line of the tile still lies all in one bank. A swizzle cures that and takes no room."
    if layout.swizzle > 1:
        return (
            f"Groups of {layout.swizzle} elements change places, so {layout.swizzle} threads still meet in "
            "each bank. Use smaller groups."
        )
    return "Keep the threads as tiled() has them, and fill the tile with width=1."


EXERCISES = {
    "3.1": Exercise(
        schedules(lambda x, bias: x + bias[:, None], floats(64, 256), floats(64)),
        [counts.sectors.at_most(4608, hints.coalesce)],
    ),
    "3.2": Exercise(
        schedules(lambda x: x + 1, floats(16384)),
        [
            counts.results_per_thread.exactly(8, _eight_each),
            counts.sectors.at_most(4096, hints.coalesce),
            counts.warps.at_most(64, lambda attempt: hints.fill_warps(attempt, 2048)),
        ],
    ),
    "4.1": Exercise(
        schedules(lambda x: 2 * x, spec(16384, "float16")),
        [
            counts.access_bytes.exactly(16, _widen_halves),
            counts.sectors.at_most(2048, hints.coalesce),
            counts.requests.at_most(128, lambda attempt: hints.fill_warps(attempt, 2048)),
        ],
    ),
    "4.2": Exercise(
        schedules(lambda x: 2 * x, floats(256, 30)),
        [counts.access_bytes.exactly(16, _widen_rows), counts.sectors.at_most(1920, hints.coalesce)],
    ),
    "5.1": Exercise(
        _verify_mirror,
        [Count("Barriers that a thread passes", _barriers).at_most(8, "Two for each row are enough.")],
    ),
    "5.2": Exercise(
        schedules(np.transpose, floats(128, 128)),
        [
            counts.shared_bytes.exactly(4096, _tile_size),
            counts.sectors.at_most(4096, hints.coalesce),
            counts.conflicts.at_most(0, _swizzle),
        ],
    ),
}
