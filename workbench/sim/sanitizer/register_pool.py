"""`setmaxnreg`, by which a block's warps trade registers. One that asks for too many waits for ever."""

from collections.abc import Iterable

import numpy as np

from workbench.sim.lanes import Mask, Value, both
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.targets import REGISTER_STEP, WARP, Target

_FEWEST, _MOST = 24, 256  # registers of a thread


def registers_at_launch(target: Target, threads: int, blocks: int, counts: Iterable[int]) -> int:
    """What ptxas gives a thread: the largest count of a `setmaxnreg`, if the launch bounds allow it."""
    return min(target.registers_for(threads * max(blocks, 1)), max(counts, default=_MOST))


class RegisterPool:
    """The registers of each block. A request that must wait goes ahead, and is owed until it fits."""

    def __init__(self, memory: CheckedMemory, at_launch: int) -> None:
        self.source, self.group, self.at_launch = memory.source, memory.group, at_launch
        self.counts: Value = np.int64(at_launch)  # of each thread
        self.owed: list[tuple[int, Mask]] = []  # the sites and the threads

    def set(self, site: int, count: int, grows: bool, mask: Mask) -> None:
        wrong = both(mask, self.counts > count if grows else self.counts < count)
        if (wrong := mask if count not in range(_FEWEST, _MOST + 1, REGISTER_STEP) else wrong) is not False:
            thread, held = self.group.first(wrong, self.counts)
            reason = f"{thread} has {held} registers, and cannot go {'up' if grows else 'down'} to {count}"
            raise self.source.fault("registers", reason, site, threads=(thread,))
        self.counts = np.where(mask, count, self.counts)
        is_short = self._total() > self.at_launch * self.group.launch.warps * WARP
        owed = [*self.owed, (site, mask)] if grows else self.owed
        self.owed = [(at, left) for at, threads in owed if (left := both(threads, is_short)) is not False]

    def finish(self) -> None:
        for site, threads in self.owed:
            thread, count, total = self.group.first(threads, self.counts, self._total())
            has = self.at_launch * self.group.launch.warps * WARP
            why = f"the block would need {total:,} and was launched with {has:,}"
            reason = f"it never finishes: {thread} waits to have {count} registers, but {why}"
            raise self.source.fault("never finishes", reason, site, "registers", threads=(thread,))

    def _total(self) -> Value:
        return WARP * self.group.to_warps(self.counts).max(1).sum(0)
