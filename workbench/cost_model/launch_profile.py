"""Turns the simulator's counts for one launch of IR into a `Workload` and the other figures of a profile."""

from collections import defaultdict
from functools import cached_property
from math import prod
from typing import Any

from workbench import ir, passes
from workbench.cost_model.balance import busiest_share, longest_block, longest_warp
from workbench.cost_model.caches import cache_traffic
from workbench.cost_model.figures import AccessCounts, BranchCounts, LaunchFigures
from workbench.cost_model.footprints import Stream, streams_of, swept_streams
from workbench.cost_model.instructions import PRODUCTS, count_instructions, nodes_of, repeats, round_trips
from workbench.cost_model.occupancy import occupancy, resident_blocks
from workbench.cost_model.registers import indexed_at_run_time
from workbench.cost_model.workload import Workload
from workbench.memory_system import SECTOR
from workbench.sim.launch import Site
from workbench.sim.listing import Listing
from workbench.sim.profiler.address_interpreter import kind_of
from workbench.sim.profiler.sampling import SamplingProfiler
from workbench.sim.profiler.unrolling import is_unrolled, merged_loads
from workbench.targets import WARP


class LaunchProfile(LaunchFigures):
    """The figures of a launch that the sampling profiler has counted. Costly ones are computed on demand."""

    def __init__(self, index: int, sample: SamplingProfiler, work: Workload, listing: Listing) -> None:
        super().__init__(index, work, sample.accesses.values())
        self.sample, self._listing, launch = sample, listing, sample.launch
        self.name, self.grid, self.block = launch.function.name, launch.grid, launch.block
        self.exact, self.invented, self.misaligned = sample.exact, sample.invented, launch.function.misaligned
        branches = sum(runs for site, runs in sample.warps.items() if isinstance(site.statement, ir.If))
        self.branches, self.bytes = (branches, sum(sample.split_warps.values())), _distinct_bytes(sample)

    @cached_property
    def flops_by_type(self) -> dict[str, float]:
        """The floating-point operations that the source asks for. A library function counts as one."""
        flops: dict[str, float] = defaultdict(float)
        for site, threads in self.sample.threads.items():
            if isinstance(site.statement, PRODUCTS):
                flops["tensor"] += threads / WARP * site.statement.instruction.flops
            for node in nodes_of(site):
                if isinstance(node, ir.Apply) and node.dtype.is_float:
                    flops[node.dtype.name] += threads * ir.OPERATORS[node.op].flops
        return flops

    @cached_property
    def accesses(self) -> list[AccessCounts]:
        rows = []
        for (site, access), counts in self.sample.accesses.items():
            buffer, line = access.element.buffer, self._listing.line(site.statement)
            what = buffer.name, str(buffer.scope), kind_of(site, access)
            width, joined = access.lanes * buffer.dtype.itemsize, merged_loads(site, access)
            rows.append(
                AccessCounts.of(self.index, line, self._listing.code(line), *what, width, counts, joined)
            )
        return rows

    @cached_property
    def unordered(self) -> dict[str, str]:
        found = {}
        for site in self.sample.launch.sites:
            match site.statement:
                case ir.Atomic("add", target) if target.dtype.is_float:
                    found[target.buffer.name] = "atomics"
                case ir.LookBack(reducer, status=status) if _rounds(reducer):
                    found[status.buffer.name] = "look-back"
        return found

    @cached_property
    def branch_counts(self) -> list[BranchCounts]:
        rows = []
        for site, runs in self.sample.warps.items():
            if isinstance(site.statement, ir.If):
                line, split = self._listing.line(site.statement), self.sample.split_warps.get(site, 0)
                rows.append(
                    BranchCounts(self.index, line, self._listing.code(line), round(runs), round(split))
                )
        return rows


def _rounds(reducer: ir.Reducer) -> bool:
    """Whether combining two states rounds, so that their grouping matters."""
    nodes = (node for part in reducer.combined for node in ir.postorder(part))
    return any(isinstance(x, ir.Apply) and x.dtype.is_float and x.op not in ("max", "min") for x in nodes)


def _distinct_bytes(sample: SamplingProfiler) -> float:
    """Estimate the distinct bytes of global memory that are read, plus those that are written."""
    launch = sample.launch
    asked: dict[tuple[ir.Buffer, bool], float] = defaultdict(float)
    for (_, access), counts in sample.accesses.items():
        asked[access.element.buffer, access.writes] += counts["bytes"]
    # A sample can miss the few iterations in which a guarded access happens.
    for stream in () if sample.exact else swept_streams(launch):
        key = stream.buffer, stream.writes
        asked[key] = max(asked[key], stream.footprint(launch.blocks, stream.buffer.dtype.itemsize))
    return sum(min(n, launch.size(buffer) * buffer.dtype.itemsize) for (buffer, _), n in asked.items())


def _local_accesses(sample: SamplingProfiler, spill_bytes: int) -> float:
    """The warp requests for local memory: for spilled registers, and for arrays indexed at run time."""
    launch = sample.launch
    # Spilled values go to the L1 cache and back about once in each iteration of the main loop.
    loops = [site for site in launch.sites if site.loop_variable is not None and not is_unrolled(site)]
    iterations = [sample.warps.get(loop.bodies[0][0], 0) for loop in loops if loop.bodies[0]]
    requests = spill_bytes / 4 * max([launch.blocks * launch.warps, *iterations])
    in_memory = indexed_at_run_time(launch)
    for site, runs in sample.warps.items():
        requests += runs * sum(access.lanes for access in site.accesses if access.element.buffer in in_memory)
    return requests


def _atomic_clocks(sample: SamplingProfiler, stream: Any) -> float:
    """The atomics that follow one another in a sector: an even share of them all, or the hottest cell's."""
    counts = [sample.accesses[key] for key in stream.accesses if kind_of(*key) == "atomic"]
    names = ("requests", "sectors", "serialized", "hottest")
    requests, sectors, serialized, hottest = (sum(x[name] for x in counts) for name in names)
    if not requests:
        return 0
    touched = max(stream.footprint(sample.launch.blocks, SECTOR) / SECTOR, 1)
    return max((sectors + serialized) / touched, hottest)


def _work_of(runs: list[tuple[Any, float]], kinds: Any) -> float:
    """The tensor cores' work for the statements of these kinds, given how often warps run each."""
    return float(
        sum(count * statement.instruction.work for statement, count in runs if isinstance(statement, kinds))
    )


def _prefetches(statement: ir.Stmt) -> bool:
    """Whether it waits for a tile whose copy began in an earlier iteration."""
    has_ring = isinstance(statement, ir.WaitBarrier) and statement.barrier.buffer.static_shape != (1,)
    return has_ring or isinstance(statement, ir.WaitCopies)


def _passes_through_ring(site: Site) -> int:
    """How often a block passes through the loop of a ring of tiles, if this statement hands those back."""
    return (
        max(prod(loop.trips for loop in site.loops[:-1]), 1)
        if isinstance(site.statement, ir.WarpArrive)
        else 1
    )


def workload_of(sample: SamplingProfiler, follows: bool, registers: int, spill_bytes: int) -> Workload:
    """Build a Workload: correct the counts for hoisted, merged and spilled accesses, and model the caches."""
    launch, target = sample.launch, sample.launch.function.target
    shared_bytes = sum(passes.shared_bytes(launch.function).values())
    fit = occupancy(target, launch.threads, registers, shared_bytes)
    instructions = count_instructions(launch, sample.warps)
    wavefronts = l1_lines = l1_wavefronts = 0.0
    in_global = {}
    for (site, access), counts in sample.accesses.items():
        share = 1 / (1 if access.writes else repeats(site, access.element))
        instructions["memory"] += share * counts["requests"] / merged_loads(site, access)
        wavefronts += share * counts.get("merged wavefronts", counts["wavefronts"]) + counts["serialized"] * (
            access.element.buffer.scope is ir.Scope.SHARED
        )
        l1_lines += share * counts["lines"] * (not isinstance(site.statement, ir.TensorCopy))
        l1_wavefronts += share * counts["l1 wavefronts"]
        if access.element.buffer.scope is ir.Scope.GLOBAL:
            in_global[site, access] = {name: share * counts[name] for name in ("sectors", "lines")}
    instructions["memory"] += (local := _local_accesses(sample, spill_bytes))
    runs = [(site.statement, count) for site, count in sample.warps.items()]
    resident = resident_blocks(target, launch.blocks, fit)
    streams: dict[Stream, dict[str, float]] = {
        stream: {name: sum(in_global[key][name] for key in stream.accesses) for name in ("sectors", "lines")}
        for stream in streams_of(launch, in_global)
    }
    uneven: dict[str, Any] = {}
    if sample.work is not None:
        work, weights = sample.work, sample.block_weights
        uneven["busiest_share"] = busiest_share(work, weights, target.multiprocessors)
        uneven["longest_warp"], uneven["longest_block"] = (
            longest_warp(work, weights),
            longest_block(work, weights),
        )
    return Workload(
        target,
        launch.blocks,
        launch.warps,
        fit,
        instructions,
        tensor_flops=_work_of(runs, PRODUCTS),
        wgmma_share=_work_of(runs, ir.WarpgroupMultiply) / max(_work_of(runs, PRODUCTS), 1),
        **cache_traffic(target, launch.blocks, streams, resident, shared_bytes),
        round_trips=round_trips(launch, sample.warps, registers),
        prefetches=any(_prefetches(site.statement) for site in launch.sites),
        tiles_each=max((_passes_through_ring(site) for site in launch.sites), default=1),
        l1_lines=l1_lines + local,
        l1_wavefronts=l1_wavefronts + local,
        wavefronts=wavefronts + instructions["shuffle"],
        registers=registers,
        spill_bytes=spill_bytes,
        shared_bytes=shared_bytes,
        follows=follows,
        atomic_clocks=max((_atomic_clocks(sample, stream) for stream in streams), default=0),
        **uneven,
    )
