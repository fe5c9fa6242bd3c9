"""The counters of one access by a group of blocks. They know nothing of the IR."""

import numpy as np

from workbench.memory_system import (
    BANK_BYTES,
    BANKS,
    IDLE,
    LINE,
    SECTOR,
    atomic_turns,
    constant_counts,
    global_counts,
    local_addresses,
    shared_counts,
)
from workbench.sim.lanes import BlockGroup, Mask, Value
from workbench.targets import WARP


def count_access(
    group: BlockGroup,
    scope: str,
    addresses: Value,
    width: int,
    mask: Mask,
    may_pair: bool,
    is_atomic: bool = False,
) -> dict[str, Value]:
    """Count the requests, sectors, wavefronts and so on, each over the axes (..., warp, block).

    Each thread in `mask` moves `width` bytes at its address. `may_pair` is as for `shared_counts`.
    "serialized" counts the extra turns that a request takes, for an atomic or for constant memory.
    """
    if scope == "local":
        words = max(width // BANK_BYTES, 1)
        interleaved = local_addresses(addresses, group.thread_numbers % WARP)
        counts = count_access(group, "global", interleaved, width // words, mask, may_pair)
        return {name: count * (1 if name == "requests" else words) for name, count in counts.items()}
    by_lane = np.abs(addresses) if mask is True else np.where(mask, np.abs(addresses), IDLE)
    if by_lane.max() < 2**31:  # the counts below sort the addresses, which is quicker in 32 bits
        by_lane = by_lane.astype(np.int32)
    by_lane = np.ascontiguousarray(group.to_warps(by_lane, IDLE).swapaxes(-1, -2))
    if scope == "constant":
        return constant_counts(by_lane)
    turns = {"serialized": atomic_turns(by_lane)} if is_atomic else {}
    if scope == "shared":
        return shared_counts(by_lane, width, may_pair) | turns
    # The L1 cache has the same banks as shared memory.
    return (
        global_counts(by_lane, width) | {"l1 wavefronts": shared_counts(by_lane, width)["wavefronts"]} | turns
    )


def count_block_transfer(
    group: BlockGroup, scope: str, rows: Value, width: Value, mask: Mask
) -> dict[str, Value]:
    """Like `count_access`, where each thread has so many aligned `rows` of `width` bytes moved for it.

    Bulk copies and `wgmma` work so. They pass by the L1 cache, and their layouts have no bank conflicts.
    """

    def by_warp(each: Value) -> Value:
        return group.to_warps(np.where(mask, each, 0.0)).sum(-2)

    counts = {"requests": by_warp(1) > 0, "bytes": by_warp(rows * width)}
    if scope == "shared":
        return {"requests": counts["requests"], "wavefronts": counts["bytes"] / (BANKS * BANK_BYTES)}
    sectors, lines = (by_warp(rows * np.ceil(width / unit)) for unit in (SECTOR, LINE))
    return counts | {"sectors": sectors, "lines": lines}
