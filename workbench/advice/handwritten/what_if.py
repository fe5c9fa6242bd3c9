"""A remedy, and the ways to get its time: the cost model's, for the counts that a change would leave."""

from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.advice.handwritten.evidence import Evidence, grouped
from workbench.cost_model.ptx_profile import PtxLaunchProfile
from workbench.cost_model.workload import Workload
from workbench.memory_system import IDLE, LINE, SECTOR
from workbench.sim.lanes import BlockGroup, LaunchShape, Value
from workbench.sim.profiler.counters import count_access
from workbench.sim.ptx.profiler import PtxAccess
from workbench.sim.ptx.profiler.sliced_program import may_pair

Counts = Mapping[str, float]  # of one access, as `count_access` names them


class Remedy(NamedTuple):
    kind: str
    line: int | None  # None if it is about the launch or the whole kernel
    seen: str  # what the counters show
    change: str
    time_ms: float  # of the launch, predicted, after the change
    is_bound: bool = False  # whether that time leaves out what the change itself costs
    changes_launch: bool = False


def work_with(
    evidence: Evidence, counts: Mapping[PtxAccess, Counts], runs: Mapping[int, float] | None = None
) -> Workload:
    """The launch's workload if these accesses had other counts, and these basic blocks other runs."""
    sample, work = copy(evidence.sample), evidence.work
    sample.accesses = sample.accesses | {one: defaultdict(float, new) for one, new in counts.items()}
    sample.warps = {**sample.warps, **(runs or {})}
    return PtxLaunchProfile(evidence.figures.index, sample, work.registers, work.spill_bytes).work


def with_instructions(work: Workload, **added: float) -> Workload:
    """The workload with more instructions, by unit, or with fewer."""
    changed = {unit: max(work.instructions[unit] + count, 0) for unit, count in added.items()}
    return replace(work, instructions=defaultdict(float, work.instructions | changed))


def in_blocks(work: Workload, blocks: int) -> Workload:
    """The same work, shared evenly among another number of blocks."""
    return replace(work, blocks=blocks, idle_blocks=0, busiest_share=None)


def times(counts: Counts, factor: float) -> dict[str, float]:
    return {name: count * factor for name, count in counts.items()}


def coalesced(counts: Counts) -> dict[str, float]:
    """A global access's counts if each request's bytes lay side by side."""
    sectors, lines = (max(counts["bytes"] / unit, counts["requests"]) for unit in (SECTOR, LINE))
    return {**counts, "sectors": sectors, "lines": lines, "l1 wavefronts": lines}


def count_block(addresses: Mapping[PtxAccess, Value]) -> dict[PtxAccess, dict[str, float]]:
    """Count one block's accesses, given as in `Evidence.addresses`. The block has their shape."""

    def rules(access: PtxAccess) -> tuple[str, int, bool, bool]:
        return access.scope, access.width, may_pair(access.step.instruction), access.kind == "atomic"

    totals: dict[PtxAccess, dict[str, float]] = {}
    for alike in grouped(addresses, rules):  # an unrolled loop has hundreds, so they are counted at once
        scope, width, pairs, is_atomic = rules(alike[0])
        stacked = np.concatenate([addresses[access] for access in alike])
        group = BlockGroup(LaunchShape((1, 1, 1), stacked.shape[3:0:-1]), np.array([0]))
        counts = count_access(group, scope, stacked, width, stacked != IDLE, pairs, is_atomic)
        starts = np.cumsum([0, *(len(addresses[access]) for access in alike[:-1])])
        sums = {name: np.add.reduceat(count.sum((1, 2)), starts).tolist() for name, count in counts.items()}
        totals |= {access: {name: sums[name][n] for name in sums} for n, access in enumerate(alike)}
    return totals
