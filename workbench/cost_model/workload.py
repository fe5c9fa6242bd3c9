"""Everything that the cost model needs to know about one launch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from workbench import ir, passes
from workbench.cost_model.footprints import Stream, streams_of
from workbench.cost_model.instructions import (
    count_instructions,
    nodes_of,
    repeats,
    round_trips,
)
from workbench.cost_model.occupancy import Occupancy, occupancy
from workbench.cost_model.registers import estimate_registers, indexed_at_run_time
from workbench.ir import Buffer, Scope
from workbench.memory_system import LINE, SECTOR
from workbench.sim.launch import Site
from workbench.sim.profiler.sampling import SamplingProfiler
from workbench.sim.profiler.unrolling import is_unrolled, merged_loads
from workbench.targets import WARP, Target

MMA_FLOPS = 2 * 16 * 8 * 16
_DRAM_ACCESS = 64  # bytes
_L1_BESIDE_SHARED = 28 * 1024  # the L1 cache is this, and whatever shared memory leaves


@dataclass(frozen=True)
class Workload:
    """Totals over a launch. Instructions and waits are counted by the warp."""

    target: Target
    follows: bool  # whether it is queued behind another launch of the same kernel
    blocks: int
    warps: int  # in a block
    registers: int
    spill_bytes: int
    shared_bytes: int
    occupancy: Occupancy
    dram_reads: float  # bytes
    dram_writes: float
    l2_reads: float
    l2_writes: float
    l2_read_lines: float  # one request moves the sectors of one line
    l2_write_lines: float
    l1_lines: float  # looked up for global and spilled data
    l1_wavefronts: float
    wavefronts: float  # of shared memory
    instructions: dict[str, float]  # by the unit that runs them
    round_trips: float  # to global memory
    prefetches: bool  # whether loads run ahead of the work that needs them

    @property
    def waves(self) -> float:
        return self.blocks / (max(self.occupancy.blocks, 1) * self.target.multiprocessors)


def workload_of(
    sampler: SamplingProfiler, follows: bool, registers: int | None, spill_bytes: int | None
) -> Workload:
    launch, target = sampler.launch, sampler.launch.function.target
    if registers is None:
        registers, spill_bytes = estimate_registers(launch)
    shared_bytes = sum(passes.shared_bytes(launch.function).values())
    fit = occupancy(target, launch.threads, registers, shared_bytes)

    instructions = count_instructions(launch, sampler.warps)
    totals: dict[str, float] = defaultdict(float)
    sectors, lines = {}, {}
    for (site, touch), counts in sampler.accesses.items():
        share = 1 / (1 if touch.writes else repeats(site, touch.element))
        instructions["memory"] += share * counts["requests"] / merged_loads(site, touch)
        totals["wavefronts"] += share * counts.get("merged wavefronts", counts["wavefronts"])
        totals["lines"] += share * counts["lines"]
        totals["l1 wavefronts"] += share * counts["l1 wavefronts"]
        if touch.element.buffer.scope is Scope.GLOBAL:
            sectors[site, touch] = share * counts["sectors"]
            lines[site, touch] = share * counts["lines"]
    # Spilled values go to the L1 cache and back about once in each turn of the main loop.
    turns = [sampler.warps.get(s.bodies[0][0], 0) for s in launch.sites if _is_rolled(s)]
    spills = (spill_bytes or 0) / 4 * max([launch.blocks * launch.warps, *turns])
    in_memory = indexed_at_run_time(launch)
    for site, runs in sampler.warps.items():
        spills += runs * sum(touch.lanes for touch in site.accesses if touch.element.buffer in in_memory)
    instructions["memory"] += spills

    resident = min(max(fit.blocks, 1), -(-launch.blocks // target.multiprocessors))
    l1_bytes = max(target.shared_per_multiprocessor - resident * shared_bytes, 0) + _L1_BESIDE_SHARED
    streams = {s: SECTOR * sum(sectors[access] for access in s.accesses) for s in streams_of(launch, sectors)}
    reads = {stream: moved for stream, moved in streams.items() if not stream.writes}
    writes = {stream: moved for stream, moved in streams.items() if stream.writes}
    l2_reads = _misses(reads, 1, l1_bytes / resident, SECTOR, LINE)

    def lines_of(moved: dict[Stream, float]) -> float:
        return sum(moved[s] / streams[s] * lines[access] for s in moved for access in s.accesses)

    wave = resident * target.multiprocessors
    return Workload(
        target,
        follows,
        launch.blocks,
        launch.warps,
        registers,
        spill_bytes or 0,
        shared_bytes,
        fit,
        dram_reads=_dram_bytes(l2_reads, wave, target),
        dram_writes=_dram_bytes(writes, wave, target),
        l2_reads=sum(l2_reads.values()),
        l2_writes=sum(writes.values()),
        l2_read_lines=lines_of(l2_reads),
        l2_write_lines=lines_of(writes),
        l1_wavefronts=totals["l1 wavefronts"] + spills,
        l1_lines=totals["lines"] + spills,
        wavefronts=totals["wavefronts"] + instructions["shuffle"],
        instructions=instructions,
        round_trips=round_trips(launch, sampler.warps, registers),
        prefetches=any(isinstance(site.statement, ir.WaitCopies) for site in launch.sites),
    )


def _is_rolled(site: Site) -> bool:
    return site.loop_variable is not None and bool(site.bodies[0]) and not is_unrolled(site)


def _misses(
    asked: dict[Stream, float], blocks: int, capacity: float, unit: int, line: int
) -> dict[Stream, float]:
    """The bytes of each stream that get past a cache which `blocks` blocks share."""
    if not asked:
        return {}
    rounds = next(iter(asked)).launch.blocks / min(blocks, next(iter(asked)).launch.blocks)
    passes = {stream: stream.footprint(blocks, unit) for stream in asked}
    steps = {s: s.footprint(blocks, line, filter(_is_rolled, s.site.loops)) for s in asked}
    largest: dict[Buffer, float] = defaultdict(float)
    for stream, size in passes.items():
        largest[stream.buffer] = max(largest[stream.buffer], size)
    # A loop finds its last turn's data if one turn fits. A second pass finds the first's if all of it fits.
    turn_hits = min(capacity / max(max(steps.values()), 1), 1)
    pass_hits = min(capacity / max(sum(largest.values()), 1), 1) ** 2
    missed, seen = {}, set()
    for stream, moved in sorted(asked.items(), key=lambda item: -item[1]):
        once = min(passes[stream] * rounds, moved)
        again = stream.buffer in seen
        missed[stream] = (once + (moved - once) * (1 - turn_hits)) * (1 - pass_hits * again)
        seen.add(stream.buffer)
    return missed


def _dram_bytes(asked: dict[Stream, float], wave: int, target: Target) -> float:
    capacity = target.l2_bytes / 2  # the rest holds other buffers, and copies for the cache's far half
    missed: dict[Buffer, float] = defaultdict(float)
    distinct: dict[Buffer, float] = defaultdict(float)
    for stream, moved in _misses(asked, wave, capacity, SECTOR, _DRAM_ACCESS).items():
        missed[stream.buffer] += moved
        distinct[stream.buffer] += min(stream.footprint(stream.launch.blocks, SECTOR), asked[stream])
    total = 0.0
    for buffer, moved in missed.items():
        once = min(distinct[buffer], next(iter(asked)).launch.size(buffer) * buffer.dtype.itemsize)
        total += once + max(moved - once, 0) * (1 - min(capacity / max(once, 1), 1))
    return total


def flops_of(sampler: SamplingProfiler) -> dict[str, float]:
    """The floating-point operations that the source asks for, by type. A library function counts as one."""
    flops: dict[str, float] = defaultdict(float)
    for site, threads in sampler.threads.items():
        if isinstance(site.statement, ir.MatrixMultiply):
            flops["tensor"] += threads / WARP * MMA_FLOPS
        for node in nodes_of(site):
            if isinstance(node, ir.Apply) and node.dtype.is_float:
                flops[node.dtype.name] += threads * ir.OPERATORS[node.op].flops
    return flops
