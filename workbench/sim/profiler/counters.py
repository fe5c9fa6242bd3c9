"""The counters of one access by a group of blocks. They know nothing of the IR."""

import numpy as np

from workbench.memory_system import IDLE, global_counts, shared_counts
from workbench.sim.lanes import BlockGroup, Mask, Value


def count_access(
    group: BlockGroup, scope: str, addresses: Value, width: int, mask: Mask, may_pair: bool
) -> dict[str, Value]:
    """Count the requests, sectors, wavefronts and so on, each over the axes (..., warp, block).

    Each thread in `mask` moves `width` bytes at its address. `may_pair` is as for `shared_counts`.
    """
    by_lane = np.abs(addresses) if mask is True else np.where(mask, np.abs(addresses), IDLE)
    if by_lane.max() < 2**31:  # the counts below sort the addresses, which is quicker in 32 bits
        by_lane = by_lane.astype(np.int32)
    by_lane = np.ascontiguousarray(group.to_warps(by_lane, IDLE).swapaxes(-1, -2))
    if scope == "shared":
        return shared_counts(by_lane, width, may_pair)
    # The L1 cache has the same banks as shared memory.
    return global_counts(by_lane, width) | {"l1 wavefronts": shared_counts(by_lane, width)["wavefronts"]}
