"""The cost model: how long each part of the GPU needs for a launch, and how those times combine.

Sizes and rates come from the target. The few constants that no data sheet gives are in constants.json, and
tuning/calibrate.py fits them to measurements.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from math import ceil

from workbench.cost_model.occupancy import SCHEDULERS, occupancy, resident_blocks
from workbench.cost_model.workload import UsefulWork, Workload
from workbench.memory_system import LINE, SECTOR
from workbench.targets import WARP, Target

SPECIAL_LANES = 16  # of a multiprocessor, for exp, reciprocals and roots
INTEGER_LANES = 64
# The share of the tensor cores' peak that `wgmma` reaches. It is cuBLAS's in data/, as ours is not measured.
WGMMA_EFFICIENCY = 0.75
# The plain words for each of the cost model's terms.
BOTTLENECKS = {
    "memory": "memory bandwidth",
    "l2": "the L2 cache's bandwidth",
    "l1": "the L1 cache",
    "shared": "shared memory",
    "issue": "instruction issue",
    "tensor": "the tensor cores",
    "atomics": "atomics that wait for each other",
    "constant": "constant memory",
    "latency": "latency",
    "blocks": "the rate at which blocks start",
    "launch": "launch overhead",
}


@dataclass(frozen=True)
class Constants:
    """The hardware figures that calibration fits. The defaults are the guesses from which a fit starts."""

    launch_us: float = 5.0  # the time of an almost empty kernel
    next_launch_us: float = 2.0  # the same, for a launch that is queued behind another
    block_clocks: float = 150.0  # a multiprocessor starts one block in this time
    dram_efficiency: float = 0.92  # the share of the published bandwidth that kernels get
    unwritten_share: float = 0.2  # the share of L2 that holds stores not yet written back at the kernel's end
    l2_bytes_per_clock: float = 32.0  # L2's total bandwidth, divided by the number of multiprocessors
    l2_read_clocks: float = 1.0  # the cost of one request, at one multiprocessor's share of L2
    l2_write_clocks: float = 3.0
    port_bytes_per_clock: float = 64.0  # between L2 and one multiprocessor
    line_clocks: float = 0.3  # for the L1 cache to look up one line
    wavefront_clocks: float = 1.0
    issue_efficiency: float = 0.9  # the share of the schedulers' slots that kernels can fill
    tensor_efficiency: float = 0.62  # the share of the tensor cores' peak that `mma.sync` reaches
    dram_latency: float = 400.0  # clocks, in addition to l2_latency
    l2_latency: float = 250.0
    block_latency: float = 300.0  # clocks from a block's end until the next block runs in its slot
    warp_latency: float = 20.0  # added to that for each warp, as a block's warps do not end together
    instruction_latency: float = 2.0  # clocks between one warp's instructions, when it runs alone
    barrier_latency: float = 25.0
    barrier_clocks: float = 50.0  # the schedulers' idle time at a barrier, with only one resident block
    drain: float = 0.05  # the share of a wave that is lost while the GPU fills and empties
    # How well terms overlap: 1 adds them up, and infinity takes the largest.
    core_overlap: float = 3.0  # among the units of a multiprocessor
    latency_overlap: float = 3.0  # between throughput and latency


@cache
def calibration() -> tuple[Constants, str]:
    """The fitted constants, and the GPU whose measurements they were fitted to."""
    stored = json.loads(files("workbench.cost_model").joinpath("constants.json").read_text("utf-8"))
    return Constants(**stored["constants"]), stored["fitted_on"]


def _l2_clocks(work: Workload, c: Constants, share: float) -> float:
    """The longer of the whole L2 cache's time and that of the busiest multiprocessor's port to it."""
    moved = work.l2_reads + work.l2_writes
    requests = work.l2_read_lines * c.l2_read_clocks + work.l2_write_lines * c.l2_write_clocks
    whole = (moved / c.l2_bytes_per_clock + requests) / work.target.multiprocessors
    return max(whole, share * moved / c.port_bytes_per_clock)


def _chain_clocks(work: Workload, c: Constants) -> float:
    """The latency of one block in clocks, when it runs alone on a multiprocessor."""
    trips = work.round_trips
    # A round trip pays the latency of L2, or of DRAM too, if any of its sectors comes from there.
    waits = min(trips, work.l2_reads / SECTOR) * c.l2_latency
    waits += min(trips, work.dram_reads / SECTOR) * c.dram_latency
    count = work.instructions
    busy = sum(count.values()) * c.instruction_latency
    busy += (count["barrier"] + count["shuffle"]) * c.barrier_latency
    chain = max(waits, busy) if work.prefetches else waits + busy
    chain *= work.longest_warp
    return chain / (work.busy_blocks * work.warps) + c.block_latency + work.warps * c.warp_latency


def terms_ms(work: Workload, constants: Constants | None = None) -> dict[str, float]:
    """The time that each resource in BOTTLENECKS would take if it were the only constraint."""
    c, target, count = constants or calibration()[0], work.target, work.instructions
    # The busiest multiprocessor decides, so a partial last wave costs as much as a whole one.
    share = work.busiest_share or ceil(work.busy_blocks / target.multiprocessors) / work.busy_blocks
    resident = resident_blocks(target, work.busy_blocks, work.occupancy)
    schedulers = min(SCHEDULERS, work.warps * resident)
    idle = count["barrier"] / work.warps * c.barrier_clocks / resident
    busiest_unit = max(
        sum(count.values()) / SCHEDULERS,
        count["float32"] * WARP / target.rates.float32,
        count["float64"] * WARP / target.rates.float64,
        count["integer"] * WARP / INTEGER_LANES,
        count["special"] * WARP / SPECIAL_LANES,
    )
    slowness = work.wgmma_share / WGMMA_EFFICIENCY + (1 - work.wgmma_share) / c.tensor_efficiency
    tensor = work.tensor_flops / target.rates.tensor * slowness
    # Shared memory and the L1 cache have one data path, and its term goes by the name of the busier.
    l1 = max(work.l1_lines * c.line_clocks, work.l1_wavefronts * c.wavefront_clocks)
    shared = work.wavefronts * c.wavefront_clocks
    clocks = {
        "l2": _l2_clocks(work, c, share),
        "l1": share * (l1 + shared) * (l1 > shared),
        "shared": share * (l1 + shared) * (l1 <= shared),
        "issue": share * (busiest_unit / c.issue_efficiency * SCHEDULERS / schedulers + idle),
        "tensor": share * tensor * SCHEDULERS / schedulers,
        "latency": max(ceil(work.waves), work.longest_block) * _chain_clocks(work, c),
        "blocks": ceil(work.blocks / target.multiprocessors) * c.block_clocks,
    }
    # L2 updates a sector once a clock, and the constant cache serves one address a clock.
    turns = {"atomics": work.atomic_clocks, "constant": share * work.constant_replays}
    clocks |= {name: count for name, count in turns.items() if count}
    dram = work.dram_reads + max(work.dram_writes - c.unwritten_share * target.l2_bytes, 0)
    return {
        "memory": 1e3 * dram / (target.bandwidth * c.dram_efficiency),
        **{name: 1e3 * amount / target.clock_hz for name, amount in clocks.items()},
        "launch": (c.next_launch_us if work.follows else c.launch_us) / 1e3,
    }


def _overlapped(terms: Iterable[float], power: float) -> float:
    """The p-norm of the terms: their sum for a power of 1, and nearer the largest for higher powers."""
    return float(sum(term**power for term in terms) ** (1 / power))


def time_ms(work: Workload, constants: Constants | None = None) -> float:
    """The predicted time: a little over the largest term, since the parts overlap imperfectly."""
    c = constants or calibration()[0]
    terms = terms_ms(work, c)
    launch, latency, starts = (terms.pop(name) for name in ("launch", "latency", "blocks"))
    memory = max(terms.pop("memory"), terms.pop("l2"), terms.pop("atomics", 0))
    throughput = max(memory, _overlapped(terms.values(), c.core_overlap))
    throughput *= 1 + c.drain / (max(work.waves, 1) * work.tiles_each)
    return launch + max(_overlapped([throughput, latency], c.latency_overlap), starts)


def limit_ms(work: UsefulWork, target: Target) -> float:
    """The time of a perfect launch: it fills the GPU, moves each byte once and waits for memory once."""
    fit = occupancy(target, WARP, registers=1, shared_bytes=0)
    blocks = fit.blocks * target.multiprocessors
    perfect = Workload(
        target,
        blocks,
        warps=1,
        occupancy=fit,
        instructions=work.instructions,
        tensor_flops=work.tensor_flops,
        wgmma_share=work.wgmma_share,
        dram_reads=work.reads,
        dram_writes=work.writes,
        l2_reads=work.reads,
        l2_writes=work.writes,
        l2_read_lines=work.reads / LINE,
        l2_write_lines=work.writes / LINE,
        round_trips=blocks,
        prefetches=True,
    )
    terms = terms_ms(perfect)
    del terms["blocks"]  # fewer, larger blocks would do as well
    return terms.pop("launch") + max(terms.values())
