"""The cache model: how much of a launch's global-memory traffic gets past L1 to L2, and past L2 to DRAM.

Both caches start cold. What they catch is estimated from the footprints of the accesses.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from math import prod

from workbench.cost_model.footprints import Stream
from workbench.memory_system import LINE, SECTOR
from workbench.targets import Target

_DRAM_ACCESS = 64  # bytes
_L1_BESIDE_SHARED = 28 * 1024  # L1's capacity is these bytes plus the unused shared memory

_Bytes = dict[Stream, float]


def cache_traffic(
    target: Target,
    grid_blocks: int,
    counts: Mapping[Stream, Mapping[str, float]],
    resident: int,
    shared_bytes: int,
) -> dict[str, float]:
    """A `Workload`'s L2 and DRAM fields, from each stream's "sectors" and "lines".

    `resident` blocks share a multiprocessor and its L1 cache. Stores pass straight through to L2.
    """
    asked = {stream: SECTOR * counted["sectors"] for stream, counted in counts.items()}
    writes = {stream: moved for stream, moved in asked.items() if stream.writes}
    l2_reads = l1_misses(target, grid_blocks, counts, resident, shared_bytes)

    def lines(moved: _Bytes) -> float:
        return sum(moved[s] / asked[s] * counts[s]["lines"] for s in moved)

    return {
        "dram_reads": _dram_bytes(target, grid_blocks, l2_reads, resident),
        "dram_writes": _dram_bytes(target, grid_blocks, writes, resident),
        "l2_reads": sum(l2_reads.values()),
        "l2_writes": sum(writes.values()),
        "l2_read_lines": lines(l2_reads),
        "l2_write_lines": lines(writes),
    }


def l1_misses(
    target: Target,
    grid_blocks: int,
    counts: Mapping[Stream, Mapping[str, float]],
    resident: int,
    shared_bytes: int,
) -> _Bytes:
    """The bytes that each stream of loads fetches from L2. The arguments are those of `cache_traffic`."""
    l1_bytes = max(target.shared_per_multiprocessor - resident * shared_bytes, 0) + _L1_BESIDE_SHARED
    reads = {stream: SECTOR * counted["sectors"] for stream, counted in counts.items() if not stream.writes}
    return _misses(grid_blocks, reads, 1, l1_bytes / resident, LINE)


def _misses(grid_blocks: int, asked: _Bytes, blocks: int, capacity: float, line: int) -> _Bytes:
    """The bytes of each stream that miss a cache with lines of `line` bytes, which `blocks` blocks share."""
    rounds = grid_blocks / min(blocks, grid_blocks)
    # A load that only the threads at an edge make may range widely, but it fills no more than it asks for.
    passes = {stream: min(stream.footprint(blocks, SECTOR), asked[stream] / rounds) for stream in asked}
    most = {stream: asked[stream] / rounds * line / SECTOR for stream in asked}
    steps = [min(stream.footprint(blocks, line, held=len(stream.trips)), most[stream]) for stream in asked]
    largest: dict[Hashable, float] = defaultdict(float)
    for stream, size in passes.items():
        largest[stream.buffer] = max(largest[stream.buffer], size)
    # A loop hits its last iteration's data if one iteration fits. A second pass hits if the whole first fits.
    loop_hits = min(capacity / max([*steps, 1]), 1)
    pass_hits = _pass_hits(capacity, sum(largest.values()))
    missed, seen = {}, set()
    for stream, moved in sorted(asked.items(), key=lambda item: -item[1]):
        once = min((passes[stream] + _refetched(stream, blocks, capacity, line)) * rounds, moved)
        missed[stream] = (once + (moved - once) * (1 - loop_hits)) * (1 - pass_hits * (stream.buffer in seen))
        seen.add(stream.buffer)
    return missed


def _refetched(stream: Stream, blocks: int, capacity: float, line: int) -> float:
    """The bytes that outer loops fetch again, as their inner loops have pushed them out of the cache."""
    total = 0.0
    for held in range(1, len(stream.trips)):
        if (hits := _pass_hits(capacity, stream.footprint(blocks, line, held))) < 1:
            inner, outer = (stream.footprint(blocks, SECTOR, n) for n in (held, held - 1))
            repeated = max(inner * stream.trips[held - 1] - outer, 0) * prod(stream.trips[: held - 1])
            total += repeated * (1 - hits)
    return total


def _pass_hits(capacity: float, size: float) -> float:
    """The share of a second pass over `size` bytes that hits."""
    return min(capacity / max(size, 1), 1) ** 2


def _dram_bytes(target: Target, grid_blocks: int, asked: _Bytes, resident: int) -> float:
    """The bytes that miss L2: each buffer's footprint, and later waves' repeats if that does not fit."""
    capacity = target.l2_bytes / 2  # the rest holds other buffers, and copies for the cache's far half
    wave = resident * target.multiprocessors
    missed: dict[Hashable, float] = defaultdict(float)
    distinct: dict[Hashable, float] = defaultdict(float)
    for stream, moved in _misses(grid_blocks, asked, wave, capacity, _DRAM_ACCESS).items():
        missed[stream.buffer] += moved
        distinct[stream.buffer] += min(stream.footprint(grid_blocks, SECTOR), asked[stream])
    sizes = {stream.buffer: stream.size for stream in asked}
    total = 0.0
    for buffer, moved in missed.items():
        once = min(distinct[buffer], sizes[buffer])
        total += once + max(moved - once, 0) * (1 - min(capacity / max(once, 1), 1))
    return total
