"""One warp's first request at each of a kernel's loads and stores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import cost_model, ir, memory_system
from workbench.sim.lanes import Group, Mask, Value, both, of_active
from workbench.sim.launch import Site, Touch
from workbench.sim.profiler.address_slice import Walker
from workbench.targets import WARP
from workbench.ui.profiled_kernel import Snapshot


@dataclass(frozen=True, eq=False)
class Request:
    access: cost_model.Access  # the same load or store, counted over the whole launch
    addresses: Value  # in bytes, for each of the 32 lanes; memory_system.IDLE for those that take no part
    may_pair: bool

    @property
    def width(self) -> int:
        return self.access.bytes_per_thread

    @property
    def name(self) -> str:
        return f"Line {self.access.line}, {self.access.kind} {self.access.buffer}"

    def lanes_by_address(self, lanes: range = range(WARP)) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for lane in lanes:
            if self.addresses[lane] != memory_system.IDLE:
                found.setdefault(int(self.addresses[lane]), []).append(lane)
        return found


class _FirstTurns(Walker):
    """Runs only the first turn of each loop, so it reaches the last store of a long kernel at once."""

    def __init__(self, launch: cost_model.LaunchProfile, block: int, warp: int) -> None:
        super().__init__(Group(launch.sample.launch, np.array([block])), launch.sample.values)
        self.watched = self.group.thread_numbers // WARP == warp
        self.found: dict[tuple[Site, Touch], Any] = {}

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        yield np.int64(0)

    def access(self, site: Site, touch: Touch, offset: Value, mask: Mask) -> None:
        if (mask := both(mask, self.watched)) is not False:
            threads, offsets = of_active(mask, self.group.thread_numbers, offset)
            addresses = self.found[site, touch] = np.full(WARP, memory_system.IDLE)
            addresses[threads % WARP] = np.abs(self.addresses(touch.element.buffer, offsets))


def first_requests(snapshot: Snapshot, scope: str, block: int = 0, warp: int = 0) -> list[Request]:
    """Those to "global" or "shared" memory, in order. A launch with fewer blocks or warps gives its last."""
    profile, requests = snapshot.profile, []
    counted = iter(profile.accesses)
    for launch in profile.launches:
        accesses = dict(zip(launch.sample.accesses, counted))
        sizes = launch.sample.launch
        walker = _FirstTurns(launch, min(block, sizes.blocks - 1), min(warp, sizes.warps - 1))
        walker.run()
        for (site, touch), addresses in walker.found.items():
            if (access := accesses.get((site, touch))) and access.scope == scope:
                may_pair = not touch.writes and not isinstance(site.statement, ir.LoadMatrix)
                requests.append(Request(access, addresses, may_pair))
    return requests
