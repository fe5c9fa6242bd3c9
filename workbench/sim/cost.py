"""The cost model: how long each part of the GPU needs for a launch, and how those times combine.

Sizes and rates come from the target. The few constants that no data sheet gives are in constants.json, and
tuning/calibrate.py fits them to measurements.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from math import ceil

from workbench.sim.occupancy import SCHEDULERS
from workbench.sim.workload import MMA_FLOPS, Workload
from workbench.targets import WARP

SPECIAL_LANES = 16  # of a multiprocessor, for exp, reciprocals and roots
INTEGER_LANES = 64


@dataclass(frozen=True)
class Constants:
    """The defaults are first guesses, from which a fit starts."""

    launch_us: float = 4.0  # what an empty kernel takes
    block_clocks: float = 150.0  # a multiprocessor starts one block in this time
    dram_efficiency: float = 0.9  # the share of the published bandwidth that kernels get
    l2_bytes_per_clock: float = 24.0  # for each multiprocessor
    l2_write_clocks: float = 3.0  # for each line that a store touches
    line_clocks: float = 1.0  # for the L1 cache to look up one line
    wavefront_clocks: float = 1.0
    issue_efficiency: float = 0.9  # the share of the schedulers' slots that kernels can fill
    tensor_efficiency: float = 0.62  # the share of the tensor cores' peak that `mma.sync` reaches
    memory_latency: float = 700.0  # clocks
    instruction_latency: float = 3.0  # clocks between one warp's instructions, when it runs alone
    barrier_latency: float = 25.0
    overlap: float = 4.0  # 1 adds the terms up, and infinity takes the largest


@cache
def _packaged() -> tuple[Constants, str]:
    stored = json.loads(files("workbench.sim").joinpath("constants.json").read_text("utf-8"))
    return Constants(**stored["constants"]), stored["fitted_on"]


def fitted_on() -> str:
    """The GPU whose measurements the constants were fitted to, or "" if they are uncalibrated."""
    return _packaged()[1]


def terms_ms(work: Workload, constants: Constants | None = None) -> dict[str, float]:
    """The time that each part would take if nothing else held it up."""
    c, target, count = constants or _packaged()[0], work.target, work.instructions
    # The busiest multiprocessor decides, so a partial last wave costs as much as a whole one.
    blocks = ceil(work.blocks / target.multiprocessors)
    share = blocks / work.blocks
    schedulers = min(SCHEDULERS, work.warps * min(blocks, max(work.occupancy.blocks, 1)))
    issued = sum(count.values())
    units = (
        count["float32"] * WARP / target.rates.float32,
        count["float64"] * WARP / target.rates.float64,
        count["integer"] * WARP / INTEGER_LANES,
        count["special"] * WARP / SPECIAL_LANES,
    )
    tensor = count["tensor"] * MMA_FLOPS / target.rates.tensor / c.tensor_efficiency
    # One warp's chain of waits. The blocks of a wave wait side by side, and the waves follow each other.
    waits = work.round_trips * c.memory_latency
    busy = issued * c.instruction_latency + (count["barrier"] + count["shuffle"]) * c.barrier_latency
    chain = (max(waits, busy) if work.prefetches else waits + busy) / (work.blocks * work.warps)
    # Shared memory and the L1 cache have one data path, and its term goes by the name of the busier.
    l1, shared = work.l1_lines * c.line_clocks, work.wavefronts * c.wavefront_clocks
    clocks = {
        "l2": share
        * max(
            (work.l2_reads + work.l2_writes) / c.l2_bytes_per_clock,
            work.l2_write_requests * c.l2_write_clocks,
        ),
        "l1": share * (l1 + shared) * (l1 > shared),
        "shared": share * (l1 + shared) * (l1 <= shared),
        "issue": share * max(issued / schedulers, *units) / c.issue_efficiency,
        "tensor": share * tensor * SCHEDULERS / schedulers,
        "latency": ceil(work.waves) * chain,
        "blocks": blocks * c.block_clocks,
    }
    return {
        "memory": 1e3 * (work.dram_reads + work.dram_writes) / (target.bandwidth * c.dram_efficiency),
        **{name: 1e3 * amount / target.clock_hz for name, amount in clocks.items()},
        "launch": c.launch_us / 1e3,
    }


def time_ms(work: Workload, constants: Constants | None = None) -> float:
    """The parts work at the same time, but not perfectly, so the time is a little over the largest term."""
    terms, power = terms_ms(work, constants), (constants or _packaged()[0]).overlap
    launch = terms.pop("launch")
    return float(launch + sum(term**power for term in terms.values()) ** (1 / power))
