"""How unevenly a launch's work falls on the multiprocessors, and on the warps of a block.

`work` has the instructions of a sample of blocks, over the axes (warp, block). Each of those blocks stands
for `weights` of the launch's.
"""

import numpy as np

from workbench.sim.lanes import Value


def busiest_share(work: Value, weights: Value, multiprocessors: int) -> float:
    """The share of all the work that the busiest multiprocessor does.

    Blocks go wherever there is room, so short ones fill the gaps. But for any length, one multiprocessor
    gets its part, rounded up, of the blocks that are at least so long.
    """
    lengths = work.sum(0)
    order = np.argsort(-lengths)
    parts = np.ceil(weights[order].cumsum() / multiprocessors) * lengths[order]
    return max(float(parts.max() / (lengths @ weights)), 1 / multiprocessors)


def longest_warp(work: Value, weights: Value) -> float:
    """The work of a block's longest warp over that of its mean one. The block keeps its place that long."""
    return float(work.max(0) @ weights / (work.mean(0) @ weights))


def longest_block(work: Value, weights: Value) -> float:
    """How long the longest block takes, over the mean one. A launch lasts at least that long."""
    lengths = work.max(0)
    return float(lengths.max() * weights.sum() / (lengths @ weights))
