"""Which asynchronous operations each thread knows to be complete, as vector clocks.

An *agent* completes operations in order: an `mbarrier` its phases, a warpgroup its groups of `wgmma`, and a
thread its groups of bulk stores. A thread learns an agent's count by waiting for it, and passes on what it
knows at barriers. So a missing wait shows even though the simulator does each operation's work at once.
"""

from collections.abc import Hashable

import numpy as np

from workbench.sim.lanes import THREADS, BlockGroup, Mask, Value, by_value
from workbench.targets import WARP


class CompletionClocks:
    """For a group of blocks, the count of each agent that each thread knows of."""

    def __init__(self, group: BlockGroup) -> None:
        self.group = group
        self.agents: dict[Hashable, int] = {}
        self.known = np.zeros((0, *group.shape), np.int32)  # over (agent, z, y, x, block)
        # What has been released to each barrier, and to its complete phases, over (agent, block).
        self.open: dict[tuple[Hashable, int], Value] = {}
        self.complete: dict[tuple[Hashable, int], Value] = {}

    def agent(self, name: Hashable) -> int:
        """An agent's number."""
        if name not in self.agents:
            self.agents[name] = len(self.agents)
            self.known = np.concatenate([self.known, np.zeros((1, *self.group.shape), np.int32)])
        return self.agents[name]

    def counts(self, agents: Value, threads: Value) -> Value:
        """What these threads know of these agents. Both are arrays whose last axis is the block's."""
        known = self.known.reshape(len(self.known), -1, len(self.group.blocks))
        return known[agents, threads, np.arange(known.shape[-1])]

    def learn(self, agent: int, count: Value, mask: Mask) -> None:
        np.maximum(self.known[agent], count * mask, out=self.known[agent], casting="unsafe")

    def pass_barrier(self, blocks: Mask) -> None:
        if self.agents:
            np.maximum(self.known, self.known.max(THREADS, keepdims=True) * blocks, out=self.known)

    def pass_warp_barrier(self, mask: Mask) -> None:
        """Pool what each warp's threads in the mask know."""
        if self.agents:
            pooled = self.group.to_warps(self.known * mask).max(-2, keepdims=True).repeat(WARP, -2)
            np.maximum(self.known, self.group.from_warps(pooled) * mask, out=self.known)

    def arrive(self, barrier: Hashable, cells: Value, mask: Mask) -> None:
        for cell, threads in by_value(cells, mask):
            news, held = (self.known * threads).max(THREADS), self._held(self.open, (barrier, cell))
            self.open[barrier, cell] = np.maximum(held, news)

    def end_phase(self, barrier: Hashable, cells: Value, mask: Mask) -> None:
        for cell, threads in by_value(cells, mask):
            released, before = (self._held(held, (barrier, cell)) for held in (self.open, self.complete))
            self.complete[barrier, cell] = np.where(self.group.blocks_with(threads), released, before)

    def depart(self, barrier: Hashable, cells: Value, mask: Mask) -> None:
        for cell, threads in by_value(cells, mask):
            news = self._held(self.complete, (barrier, cell))[:, None, None, None]
            np.maximum(self.known, news * threads, out=self.known)

    def _held(self, held: dict[tuple[Hashable, int], Value], key: tuple[Hashable, int]) -> Value:
        """A barrier's counts, with zeros for the agents that have come since."""
        counts = np.zeros((len(self.known), len(self.group.blocks)), np.int32)
        if key in held:
            counts[: len(held[key])] = held[key]
        return counts
