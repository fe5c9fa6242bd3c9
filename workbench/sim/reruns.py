"""Checking one kernel on several inputs, without repeating the checks that their values cannot change.

If no address and no branch depends on an array's values, each run makes the same accesses in the same order.
Once one has passed, the others can show no race, and no access that is out of bounds or misaligned.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer
from workbench.sim.lanes import Mask, Tracked, Value
from workbench.sim.launch import Launch, Site
from workbench.sim.ranges import range_of
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.faults import SourceMap
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.storage import Storage

# The runs that have passed, each with whether it read a cell that nothing had written.
Passed = dict[Hashable, bool]
_passed = ContextVar[Passed]("passed")


@contextmanager
def sharing_checks() -> Iterator[None]:
    """A context in which a run skips the access checks that an earlier run with the same accesses passed."""
    token = _passed.set({})
    try:
        yield
    finally:
        _passed.reset(token)


def passed_runs() -> Passed:
    """The record that `sharing_checks` keeps. Outside it, this is new and empty each time."""
    return _passed.get({})


def accesses_key(launches: Sequence[Launch], values: Mapping[str, Any], outputs: Collection[str]) -> Hashable:
    """A key that is equal for runs with the same accesses, provided that none depends on array contents."""
    params = [param for launch in launches for param in launch.function.params if param.name in values]
    given = [param if isinstance(param, Buffer) else repr(values[param.name]) for param in params]
    return tuple(launches), tuple(given), tuple(outputs)


@lru_cache(maxsize=32)
def follows_data(launch: Launch) -> bool:
    """Whether an array's values may decide an address, a branch, or whether an access is made."""
    flow = ir.DataFlow(launch.function.body)

    def can_fail(element: ir.Element, site: Site) -> bool:
        """Whether a load could fault. Only one of a local array that is provably in bounds cannot."""
        shape = element.buffer.shape
        if element.buffer.scope is not ir.Scope.LOCAL or len(shape) != 1 or flow.buffers(element.indices):
            return True
        low, high = range_of(element.offset, site.ranges)
        return low < 0 or high >= range_of(shape[0], site.ranges)[0]

    deciders = []
    for site in launch.sites:
        for root in ir.expressions(site.statement):
            deciders += [root] if site.bodies else ir.deciders(root, partial(can_fail, site=site))
    return bool(flow.buffers(deciders))


class RerunMemory(CheckedMemory):
    """Memory that skips the checks of accesses, since the same ones have passed before.

    With `written`, it still tracks uninitialized values, as the data may decide whether one is used.
    In `marked`, by buffer, it sets the flag of each cell that it writes.
    """

    def __init__(
        self, launch: Launch, source: SourceMap, written: dict[str, Value] | None, marked: Mapping[str, Value]
    ) -> None:
        super().__init__(launch, source, written, launch.is_asynchronous, has_tiles=launch.is_asynchronous)
        self.marked = marked

    def attach(self, buffer: Allocation, array: Value, is_written: bool) -> None:
        super().attach(buffer, array, is_written=False)  # which keeps no history

    def allocate(self, buffer: Allocation, axes: int) -> None:
        super().allocate(buffer, axes)
        self.histories.pop(buffer, None)

    def write(
        self,
        site: int,
        buffer: Allocation,
        offset: Value,
        tracked: Tracked,
        mask: Mask,
        harmless: object = None,
    ) -> None:
        super().write(site, buffer, offset, tracked, mask)
        if buffer.scope == "global" and buffer.name in self.marked:
            Storage(self.marked[buffer.name]).store(offset, np.True_, mask)

    def _skip(self, *access: Any, **details: Any) -> None:
        pass

    start_copy = check_read = check_strong = check_aligned = check_bounds = _skip
