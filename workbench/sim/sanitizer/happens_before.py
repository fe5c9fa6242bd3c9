"""What a thread knows to have happened, through fences, atomics and barriers that only some threads pass.

A vector clock would need an entry for every thread of the grid. Instead, each release adds a node to a graph,
and the graph is searched only when two accesses would otherwise race.
"""

from __future__ import annotations

from collections import defaultdict
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from workbench.sim.lanes import Value
from workbench.targets import WARP

_serials = count()


class Release(NamedTuple):
    """The accesses that some threads of a block have made so far, and those that barriers put before."""

    block: int
    threads: Value
    time: int
    barrier_time: int  # of the block's latest barrier
    lane_clocks: Value  # over (warp, lane, other lane): when each last met the other in a warp barrier

    def covers(self, threads: Value, times: Value) -> Value:
        """Whether the block's accesses by these threads, at these times, happen before the release."""
        clocks = np.full(self.lane_clocks.shape[:2], self.barrier_time)
        warps, lanes = np.divmod(self.threads, WARP)
        np.maximum.at(clocks, warps, self.lane_clocks[warps, lanes])
        clocks[warps, lanes] = self.time
        return times < clocks.take(threads)


class Knowledge:
    """A set of releases: this node's own, if it has one, and those of all the nodes that it comes from."""

    __slots__ = ("parents", "release", "serial")

    def __init__(self, parents: tuple[Knowledge, ...], release: Release | None = None) -> None:
        self.parents, self.release, self.serial = parents, release, next(_serials)


def joined(*nodes: Knowledge | None) -> Knowledge | None:
    """The union of some knowledge. None stands for the empty set."""
    distinct = sorted({node for node in nodes if node is not None}, key=lambda node: -node.serial)
    if not distinct:
        return None
    is_covered = all(node in distinct[0].parents for node in distinct[1:])
    return distinct[0] if is_covered else Knowledge(tuple(distinct))


class ReleaseSearch:
    """A search of one node's releases, newest first, which goes only as far as its questions need."""

    def __init__(self, start: Knowledge) -> None:
        self.frontier, self.seen = [(-start.serial, start)], {start}
        self.found: dict[int, list[Release]] = defaultdict(list)

    def covers(self, block: int, threads: Value, times: Value) -> Value:
        """Whether a block's accesses by these threads, at these times, happen before one of the releases."""
        covered, releases, used = np.zeros(len(threads), bool), self.found[block], 0
        while not covered.all():
            while used == len(releases) and self.frontier:
                self._visit(heappop(self.frontier)[1])
            if used == len(releases):
                break
            covered |= releases[used].covers(threads, times)
            used += 1
        return covered

    def _visit(self, node: Knowledge) -> None:
        if node.release:
            self.found[node.release.block].append(node.release)
        for parent in node.parents:
            if parent not in self.seen:
                self.seen.add(parent)
                heappush(self.frontier, (-parent.serial, parent))
