"""The memory accesses of one block, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import ir
from workbench.errors import ArgumentError
from workbench.memory_system import BANK_BYTES, BANKS, SECTOR
from workbench.sim.lanes import LaunchShape, Mask, Value, both, of_active
from workbench.sim.launch import Functions, Launch, Site, prepare
from workbench.sim.listing import Listing
from workbench.sim.profiler.address_interpreter import AddressInterpreter, kind_of
from workbench.sim.profiler.address_slice import is_memory
from workbench.targets import WARP
from workbench.wording import counted

if TYPE_CHECKING:
    import pandas as pd

_MOST_ITERATIONS = 10**5  # of loops, so that a trace of a block that touches nothing still ends


@dataclass(frozen=True, eq=False)
class Event:
    """One access, by all the threads that make it together. The arrays have an entry for each of them."""

    step: int
    phase: int  # barriers passed
    line: int
    buffer: str
    scope: str
    kind: str
    shape: tuple[int, ...]
    itemsize: int
    lanes: int  # elements that each thread moves
    threads: Value  # numbers within the block
    offsets: Value  # of each thread's first element
    addresses: Value  # in bytes, from the buffer's start

    @property
    def sectors(self) -> Value:
        return self.addresses // SECTOR

    @property
    def banks(self) -> Value:
        return self.addresses // BANK_BYTES % BANKS


@dataclass(frozen=True, repr=False)
class Trace:
    """The events of one block. It is `truncated` if it stopped at its limit."""

    block: tuple[int, ...]
    block_dim: tuple[int, ...]
    events: tuple[Event, ...]
    truncated: bool

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each event and thread."""
        import pandas as pd

        lengths = [len(event.threads) for event in self.events]
        columns = {
            name: np.repeat([getattr(event, name) for event in self.events], lengths)
            for name in ("step", "phase", "line", "buffer", "scope", "kind", "lanes")
        }
        for name in ("thread", "offset", "address", "sector", "bank"):
            plural = "addresses" if name == "address" else f"{name}s"
            arrays = [getattr(event, plural) for event in self.events]
            columns[name] = np.concatenate([np.zeros(0, int), *arrays])
        return pd.DataFrame(columns | {"warp": columns["thread"] // WARP})

    def __repr__(self) -> str:
        accesses = counted(len(self.events), "access", "accesses")
        return f"Trace of block {self.block}: {'the first ' * self.truncated}{accesses}"


class _Full(Exception):
    """Ends a trace at its limit."""


class _Tracer(AddressInterpreter):
    """Runs one block's loops an iteration at a time, and records its accesses as events."""

    def __init__(
        self,
        launch: Launch,
        block: int,
        warp: int | None,
        values: Mapping[str, Any],
        listing: Listing,
        limit: int,
    ) -> None:
        super().__init__(launch, np.array([block]), values)
        self.listing, self.limit = listing, limit
        self.watched = True if warp is None else self.group.thread_numbers // WARP == warp
        self.events: list[Event] = []
        self.phase = self.iterations = 0

    def _matters(self, site: Site) -> bool:
        """Whether a loop that holds this site has to be run."""
        in_memory = any(is_memory(access.element.buffer) for access in site.accesses)
        steers = site in self.slice.sites and not isinstance(site.statement, ir.Let)
        return in_memory or steers or isinstance(site.statement, ir.Barrier)

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        for step in range(trips if any(map(self._matters, loop.inside())) else 0):
            self.iterations += 1
            if self.iterations > max(_MOST_ITERATIONS, 10 * self.limit):
                raise _Full
            yield np.int64(step)

    def perform(self, site: Site, mask: Mask) -> None:
        self.phase += isinstance(site.statement, ir.Barrier)
        super().perform(site, mask)

    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        if (mask := both(mask, self.watched)) is False:
            return
        if len(self.events) >= self.limit:
            raise _Full
        buffer = access.element.buffer
        threads, offsets = of_active(mask, self.group.thread_numbers, offset)
        when = len(self.events), self.phase, self.listing.line(site.statement)
        what = buffer.name, str(buffer.scope), kind_of(site, access)
        layout = self.launch.shape(buffer), buffer.dtype.itemsize, access.lanes
        self.events.append(Event(*when, *what, *layout, threads, offsets, self.addresses(buffer, offsets)))


def _require_within(what: str, given: Sequence[int], extents: Sequence[int]) -> None:
    if len(given) != len(extents) or not all(n in range(extent) for n, extent in zip(given, extents)):
        shown, last = (", ".join(map(str, numbers)) for numbers in (given, [n - 1 for n in extents]))
        fix = f"choose from 0 up to {last}" if all(extents) else "trace it on arrays that are not empty"
        raise ArgumentError("trace", f"{what} {shown}", "the kernel has no such " + what, fix)


def traced_block(
    launches: Sequence[LaunchShape], launch: int, block: int | Sequence[int], warp: int | None, limit: int
) -> tuple[tuple[int, ...], int]:
    """Check a trace's options, and give the (x, y, z) and the number of its block."""
    if not isinstance(limit, Integral) or limit < 0:
        raise ArgumentError("trace with", f"limit={limit!r}", "it is not a count", "pass a number of events")
    _require_within("launch", [launch], [len(launches)])
    chosen = launches[launch]
    place = tuple(block) if isinstance(block, Sequence) else (block,)
    place += (0,) * (3 - len(place))
    _require_within("block", place, chosen.grid)
    _require_within("warp", [warp or 0], [chosen.warps])
    return place, int(np.ravel_multi_index(place, chosen.grid, order="F"))


def trace(
    functions: Functions,
    values: Mapping[str, Any] | None = None,
    *,
    block: int | Sequence[int] = (0, 0, 0),
    warp: int | None = None,
    launch: int = 0,
    limit: int = 2000,
) -> Trace:
    """The first `limit` global and shared accesses of the block at (x, y, z), or of one of its warps."""
    values = values or {}
    launches = prepare(functions, values)
    place, number = traced_block(launches, launch, block, warp, limit)
    chosen = launches[launch]
    tracer = _Tracer(chosen, number, warp, values, Listing([one.function for one in launches]), limit)
    try:
        tracer.run()
    except _Full:
        return Trace(place, chosen.block, tuple(tracer.events), truncated=True)
    return Trace(place, chosen.block, tuple(tracer.events), truncated=False)
