"""The special registers, such as `%tid.x` and `%laneid`."""

import re
from typing import Any

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import names_in
from workbench.sim.lanes import Mask, Tracked, Value
from workbench.sim.ptx.address_space import GRID_WORKSPACE
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.steps import PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, U64, lanes
from workbench.targets import BLOCK_AXES, THREAD_AXES, WARP

# The special registers that have no value here, and parts of other registers, as in `%r1.b0` or `pair.x`.
UNSUPPORTED = re.compile(
    r"%(pm\d|reserved_smem_offset_(?!1$)|(aggr|total)_smem_size|current_graph|(clock|globaltimer)_hi)"
    r"|(?!%(cluster_)?n?(tid|ctaid|clusterid)\.[xyz]$).*\."
)
_CLOCKS = frozenset({"%clock", "%clock64", "%globaltimer", "%globaltimer_lo"})
_TICKS = 1000  # between two readings of a clock. There is no real time here, but timed waits must end.


def special_registers(state: GroupState) -> dict[str, Value]:
    """Each special register's value, for a launch with no clusters."""
    group, launch = state.group, state.launch
    lane = group.thread_numbers % WARP
    own = 1 << lane
    values: dict[str, Any] = {
        "%laneid": lane,
        "%warpid": group.thread_numbers // WARP,
        "%nwarpid": launch.target.threads_per_multiprocessor // WARP,
        "%smid": group.blocks % launch.target.multiprocessors,
        "%nsmid": launch.target.multiprocessors,
        "%gridid": 1,
        "%lanemask_eq": own,
        "%lanemask_lt": own - 1,
        "%lanemask_le": 2 * own - 1,
        "%lanemask_ge": -own,
        "%lanemask_gt": -2 * own,
        "%dynamic_smem_size": launch.shared,
        "%cluster_ctarank": 0,
        "%cluster_nctarank": 1,
        **{f"%envreg{number}": 0 for number in range(32)},
        **dict(zip(GRID_WORKSPACE, divmod(state.space.grid_workspace, 2**32))),
    }
    for axis, thread_axis, block_axis, threads, blocks in zip(
        "xyz", THREAD_AXES, BLOCK_AXES, launch.block, launch.grid
    ):
        values |= {f"%tid.{axis}": group.ids[thread_axis], f"%ntid.{axis}": threads}
        values |= {f"%{name}.{axis}": group.ids[block_axis] for name in ("ctaid", "clusterid")}
        values |= {f"%n{name}.{axis}": blocks for name in ("ctaid", "clusterid")}
        values |= {f"%cluster_ctaid.{axis}": 0, f"%cluster_nctaid.{axis}": 1}
    return {name: lanes(value, U32) for name, value in values.items()} | {
        "%is_explicit_cluster": lanes(np.False_, BOOL)
    }


def reads_clock(instruction: Instruction) -> bool:
    return instruction.name == "mov" and not _CLOCKS.isdisjoint(names_in(instruction.operands[1:]))


def _read_clock(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.progress.clock += _TICKS
    state.progress.changes += 1
    return [Tracked(lanes(state.progress.clock, U64))]


CLOCK = Semantics((), _read_clock)
