"""Checks that the threads which must reach a barrier or a warp instruction together do so."""

import numpy as np

from workbench.sim.lanes import BlockGroup, Mask, both, settled
from workbench.sim.sanitizer.faults import SourceMap
from workbench.targets import WARP, WARPGROUP


def blocks_reaching_barrier(
    group: BlockGroup, source: SourceMap, site: int, mask: Mask, threads: int = 0
) -> Mask:
    """The blocks that reach a barrier. All their threads must, or else exactly the first `threads`."""
    if mask is True and threads in (0, group.launch.threads):
        return True
    everyone = np.broadcast_to(mask, group.shape)
    reached = everyone.any(axis=(0, 1, 2))
    expected = reached & (group.thread_numbers < (threads or group.launch.threads))
    if threads and (extra := both(everyone, ~expected)) is not False:
        (thread,) = group.first(extra)
        reason = f"divergent barrier: {thread} reaches it, and it is for the first {threads} threads"
        raise source.fault("divergent barrier", reason, site, threads=(thread,))
    if (missing := expected & ~everyone).any():
        (absent,), (present,) = group.first(missing), group.first(everyone & missing.any(axis=(0, 1, 2)))
        reason = f"divergent barrier: {present} reaches it and {absent} does not"
        raise source.fault("divergent barrier", reason, site, threads=(present, absent))
    return settled(reached)


def check_whole_warps(
    group: BlockGroup, source: SourceMap, site: int, mask: Mask, what: str, may_be_short: bool = False
) -> None:
    """Check that all of a warp reaches a site, or none. `may_be_short` allows a partial last warp."""
    if mask is True and (may_be_short or group.launch.threads % WARP == 0):
        return
    active = group.to_warps(mask, False)
    partial = active.any(-2, keepdims=True) & ~group.to_warps(mask, may_be_short).all(-2, keepdims=True)
    if partial.any():
        sides = (group.from_warps(partial & side) for side in (active, ~active))
        threads = tuple(group.first(side)[0] for side in sides if side.any())
        other = f"{threads[1]}, in the same warp, does not" if threads[1:] else "its warp is not whole"
        reason = f"divergent warp: {threads[0]} reaches {what} and {other}"
        raise source.fault("divergent warp", reason, site, threads=threads)


def check_whole_warpgroups(group: BlockGroup, source: SourceMap, site: int, mask: Mask, what: str) -> None:
    """Check that all four warps of a warpgroup reach a site, or none."""
    if mask is True and group.launch.threads % WARPGROUP == 0:
        return
    active = group.to_warpgroups(mask, False)
    if (partial := active.any(1, keepdims=True) & ~active).any():
        block, first, lane = np.argwhere(partial.transpose(2, 0, 1))[0]
        numbers = [first * WARPGROUP + active[first, :, block].argmax(), first * WARPGROUP + lane]
        block = group.blocks[block]
        threads = tuple(group.thread(block, number) for number in numbers if number < group.launch.threads)
        other = (
            f"{threads[1]}, in the same warpgroup, does not" if threads[1:] else "its warpgroup is not whole"
        )
        reason = f"divergent warpgroup: {threads[0]} reaches {what} and {other}"
        raise source.fault("divergent warp", reason, site, "group", threads=threads)
