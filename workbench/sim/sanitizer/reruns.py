"""Checking one kernel on several inputs, without repeating the checks that their values cannot change.

If no address and no branch depends on an array's values, each run makes the same accesses in the same order.
Once one has passed, the others can show no race, and no access that is out of bounds or misaligned.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Element, Expr, Scope, Var
from workbench.sim.interpreter.base import Datum
from workbench.sim.lanes import Mask, Value
from workbench.sim.launch import Launch, Site
from workbench.sim.ranges import range_of
from workbench.sim.sanitizer.faults import Listing
from workbench.sim.sanitizer.memory import Memory
from workbench.sim.storage import Cells

# The runs that have passed, each with whether it read a cell that nothing had written.
Passed = dict[Hashable, bool]
_passed = ContextVar[Passed]("passed")


@contextmanager
def sharing_checks() -> Iterator[None]:
    """Within it, a checked run relies on an earlier one that made the same accesses."""
    token = _passed.set({})
    try:
        yield
    finally:
        _passed.reset(token)


def passed_runs() -> Passed:
    """Outside `sharing_checks` it is new each time, so no run relies on another."""
    return _passed.get({})


def accesses_key(launches: Sequence[Launch], values: Mapping[str, Any], outputs: Collection[str]) -> Hashable:
    """All that decides the accesses of launches that ignore their data."""
    params = [param for launch in launches for param in launch.function.params if param.name in values]
    given = [param if isinstance(param, Buffer) else repr(values[param.name]) for param in params]
    return tuple(launches), tuple(given), tuple(outputs)


@lru_cache(maxsize=32)
def follows_data(launch: Launch) -> bool:
    """Whether an array's values may decide an address, a branch, or whether an access is made."""
    loaded: set[Var] = set()

    def is_data(root: Expr) -> bool:
        return bool(root.buffers) or not loaded.isdisjoint(root.variables)

    for site in launch.sites:
        roots = ir.expressions(site.statement)
        deciders = [each for root in roots for node in ir.postorder(root) for each in _deciders(node, site)]
        if any(map(is_data, roots if site.bodies else deciders)):
            return True
        if isinstance(site.statement, ir.Let) and is_data(site.statement.value):
            loaded.add(site.statement.var)
    return False


def _deciders(node: Expr, site: Site) -> Sequence[Expr]:
    """The operands that decide which accesses this node makes."""
    match node:
        case Element():
            return node.indices
        case ir.Shuffle():
            return [node.distance]
        case ir.Select():
            # A load in a branch is harmless if the condition makes it anyway, or if it cannot go astray.
            guarded = {each for branch in node.operands[1:] for each in ir.loads(branch)}
            guarded.difference_update(ir.loads(node.condition) if _reads_all(node.condition) else ())
            return [] if all(_is_safe_register(each, site) for each in guarded) else [node.condition]
    return []


def _reads_all(root: Expr) -> bool:
    return not any(isinstance(node, ir.Select) for node in ir.postorder(root))


def _is_safe_register(element: Element, site: Site) -> bool:
    (low, high), extent = range_of(element.offset, site.ranges), element.buffer.shape
    is_local = element.buffer.scope is Scope.LOCAL and len(extent) == 1
    return is_local and low >= 0 and high < range_of(extent[0], site.ranges)[0]


class VouchedMemory(Memory):
    """Memory that skips the checks of accesses, since the same ones have passed before.

    With `written`, it still tracks uninitialized values, as the data may decide whether one is used.
    In `marked`, by buffer, it sets the flag of each cell that it writes.
    """

    def __init__(
        self,
        launch: Launch,
        listing: Listing,
        arrays: dict[str, Value],
        written: dict[str, Value] | None,
        marked: Mapping[str, Value],
    ) -> None:
        super().__init__(launch, listing, arrays, written)
        self.histories, self.marked = {}, marked

    def write(self, site: Site, buffer: Buffer, offset: Value, datum: Datum, mask: Mask) -> None:
        super().write(site, buffer, offset, datum, mask)
        if buffer.scope is Scope.GLOBAL and buffer.name in self.marked:
            Cells(self.marked[buffer.name]).store(offset, np.True_, mask)

    def land(self, site: Site, buffer: Buffer, offset: Value, datum: Datum, mask: Mask) -> None:
        self.write(site, buffer, offset, datum, mask)

    def _skip(self, *access: Any, **details: Any) -> None:
        pass

    send = check_read = check_aligned = _check = _skip
