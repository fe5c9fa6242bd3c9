"""Estimates a thread's registers and spills, for when the compiler is absent or would take too long."""

from collections import defaultdict
from itertools import takewhile
from math import prod

from workbench import ir
from workbench.cost_model.occupancy import register_limit
from workbench.ir import Buffer, Scope
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler.unrolling import is_unrolled
from workbench.targets import WARP

_BASE = 14  # registers for addresses and loop counters
_IN_FLIGHT = 16  # the most registers that outstanding loads occupy
_READ_AHEAD = 32  # registers for the shared-memory loads that the compiler issues early in a loop over tiles
# For each word that does not fit, NVRTC reports about this many bytes of stores and loads.
_SPILL_BYTES = 12
_LARGE_ARRAY = 32  # elements
_SLACK = 4  # with fewer registers than this to spare, accumulators are spilled too
_FULL_OCCUPANCY = 32  # the most registers that allow full occupancy; the compiler tries to stay within it


def indexed_at_run_time(launch: Launch) -> set[Buffer]:
    """The local arrays that lie in memory, because registers cannot be indexed by a run-time value."""
    in_memory = set()
    for site in launch.sites:
        unrolled = {loop.loop_variable for loop in site.loops if is_unrolled(loop)}
        for access in site.accesses:
            local = access.element.buffer.scope is Scope.LOCAL
            if local and not all(atom.variables <= unrolled for atom in site.terms(access.element)):
                in_memory.add(access.element.buffer)
    return in_memory


def _words_held(launch: Launch) -> tuple[int, int]:
    """The 4-byte words of local arrays that live across loops or barriers, and those of short-lived ones."""
    places: dict[Buffer, set[tuple[tuple[Site, ...], int]]] = defaultdict(set)
    waits = 0
    for site in launch.sites:
        parts = (node for root in ir.expressions(site.statement) for node in root.operands)
        waits += isinstance(site.statement, ir.Barrier) or any(isinstance(n, ir.Shuffle) for n in parts)
        rolled = tuple(loop for loop in site.loops if not is_unrolled(loop))
        for access in site.accesses:
            if access.element.buffer.scope is Scope.LOCAL:
                places[access.element.buffer].add((rolled, waits))
    words, sources = [0, 0], _handed_over(launch)

    def size(buffer: Buffer) -> int:
        return -(-launch.size(buffer) * buffer.dtype.itemsize // 4)

    for buffer in places.keys() - indexed_at_run_time(launch):
        reused = size(sources[buffer]) if buffer in sources else 0
        words[len(places[buffer]) == 1] += max(size(buffer) - reused, 0)
    return words[0], words[1]


def _handed_over(launch: Launch) -> dict[Buffer, Buffer]:
    """For each local array that is filled as a large one is read for the last time, that large one.

    In unrolled code, each new value takes the register of one that has just died.
    """
    first: dict[Buffer, Site] = {}
    last: dict[Buffer, Site] = {}
    for site in launch.sites:
        for access in site.accesses:
            if access.element.buffer.scope is Scope.LOCAL:
                first.setdefault(access.element.buffer, site)
                last[access.element.buffer] = site

    def rolled(site: Site) -> list[Site]:
        return [loop for loop in site.loops if not is_unrolled(loop)]

    def nest(site: Site) -> Site:
        """The outermost loop of the unrolled code around a site."""
        return [*site.loops, site][len(rolled(site))]

    # An array from outside a rolled loop is read again in that loop's next iteration.
    large = [
        old for old in last if launch.size(old) >= _LARGE_ARRAY and rolled(last[old]) == rolled(first[old])
    ]
    used = {(a.element.buffer, a.writes, nest(site)) for site in launch.sites for a in site.accesses}

    def follows(new: Buffer, old: Buffer) -> bool:
        is_later = nest(first[new]) is not nest(first[old]) and launch.size(new) >= _LARGE_ARRAY
        return is_later and {(old, False, nest(first[new])), (new, True, nest(last[old]))} <= used

    return {new: old for old in large for new in first if follows(new, old)}


def estimate_registers(launch: Launch) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""
    in_flight = 0
    for site in launch.sites:
        copies = prod(loop.trips if is_unrolled(loop) else 4 for loop in site.loops)
        loads = [a for a in site.accesses if not a.writes and a.element.buffer.scope is not Scope.LOCAL]
        in_flight = max(in_flight, copies * sum(access.lanes for access in loads))
    held, passing = _words_held(launch)
    if any(site.loops and isinstance(site.statement, ir.Barrier) for site in launch.sites):
        wanted = _BASE + held + _READ_AHEAD + held // 2
    else:
        wanted = _BASE + held + max(min(in_flight, _IN_FLIGHT), passing // 2)
        if _BASE + held <= _FULL_OCCUPANCY and wanted < 2 * _FULL_OCCUPANCY:
            wanted = min(wanted, _FULL_OCCUPANCY)
    limit = register_limit(launch.function.target, _resident_threads(launch))
    if moved := [
        site.statement.count for site in launch.sites if isinstance(site.statement, ir.SetRegisters)
    ]:
        # Such a kernel is launched with all the registers that it may have.
        return limit, _SPILL_BYTES * max(_BASE + held - max(moved), 0)
    # Accumulators that do not fit are spilled anew in each unrolled copy of their update.
    copies = _unrolled_updates(launch, held // 4) if _BASE + held + _SLACK > limit else 1
    return min(wanted, limit), _SPILL_BYTES * copies * max(_BASE + held + passing - limit, 0)


def _unrolled_updates(launch: Launch, least_size: int) -> int:
    """How many times the unrolled code updates one accumulator, in tiles of `least_size` or more."""
    most = 1
    for site in launch.sites:
        read = {access.element for access in site.accesses if not access.writes}
        for access in site.accesses:
            buffer = access.element.buffer
            is_tile = buffer.scope is Scope.LOCAL and launch.size(buffer) >= least_size
            if is_tile and access.writes and access.element in read:
                moving = {var for atom in site.terms(access.element) for var in atom.variables}
                loops = takewhile(is_unrolled, reversed(site.loops))
                most = max(most, prod(loop.trips for loop in loops if loop.loop_variable not in moving))
    return most


def _resident_threads(launch: Launch) -> int:
    """How many threads the compiler leaves registers for, going by `__launch_bounds__`."""
    target, blocks = launch.function.target, max(launch.function.min_blocks, 1)
    is_symbolic = any(extent.variables for extent in launch.function.block)
    threads = target.max_threads if is_symbolic else launch.warps * WARP
    # ptxas ignores a number of blocks that a multiprocessor could not hold.
    most = min(target.blocks_per_multiprocessor, target.threads_per_multiprocessor // threads)
    return threads * blocks if blocks <= most else threads
