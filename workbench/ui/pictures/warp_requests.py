"""Finds the addresses that one warp asks for, the first time it reaches each load and store."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import cost_model, ir, memory_system
from workbench.sim.lanes import Mask, Value, both, of_active
from workbench.sim.launch import Site
from workbench.sim.profiler.address_interpreter import AddressInterpreter, may_pair
from workbench.targets import WARP
from workbench.ui.profiled_kernel import ProfiledKernel


@dataclass(frozen=True, eq=False)
class WarpRequest:
    """One warp's execution of one load or store."""

    access: cost_model.AccessCounts  # the same load or store, counted over the whole launch
    addresses: Value  # in bytes, for each of the 32 lanes; memory_system.IDLE for those that take no part
    may_pair: bool  # see `memory_system.shared_counts`

    @property
    def width(self) -> int:
        return self.access.bytes_per_thread

    @property
    def name(self) -> str:
        return f"Line {self.access.line}, {self.access.kind} {self.access.buffer}"

    def lanes_by_address(self) -> dict[int, list[int]]:
        lanes: dict[int, list[int]] = {}
        for lane in range(WARP):
            if self.addresses[lane] != memory_system.IDLE:
                lanes.setdefault(int(self.addresses[lane]), []).append(lane)
        return lanes


class _FirstIterations(AddressInterpreter):
    """Records one warp's addresses. It runs only the first iteration of each loop, so it is quick."""

    def __init__(self, launch: cost_model.LaunchProfile, block: int, warp: int) -> None:
        super().__init__(launch.sample.launch, np.array([block]), launch.sample.values)
        self.watched = self.group.thread_numbers // WARP == warp
        self.requests: dict[tuple[Site, ir.Access], Any] = {}

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        yield np.int64(0)

    def on_access(self, site: Site, made: ir.Access, offset: Value, mask: Mask) -> None:
        if isinstance(site.statement, ir.TensorCopy | ir.WarpgroupMultiply):
            return  # a unit of its own moves whole tiles, and the lanes ask for nothing
        if (mask := both(mask, self.watched)) is not False:
            threads, offsets = of_active(mask, self.group.thread_numbers, offset)
            addresses = self.requests[site, made] = np.full(WARP, memory_system.IDLE)
            addresses[threads % WARP] = np.abs(self.addresses(made.element.buffer, offsets))


def most_blocks_and_warps(profiled: ProfiledKernel) -> tuple[int, int]:
    """The most blocks that a launch of the kernel has, and the most warps in a block."""
    sizes = [launch.sample.launch for launch in profiled.profile.launches]
    return max((size.blocks for size in sizes), default=1), max((size.warps for size in sizes), default=1)


def first_requests(profiled: ProfiledKernel, scope: str, block: int = 0, warp: int = 0) -> list[WarpRequest]:
    """One warp's first request at each access in `scope`. `block` and `warp` are clamped to each launch."""
    profile, requests = profiled.profile, []
    if profile.is_handwritten:
        firsts = (request for launch in profile.launches for request in launch.first_requests(block, warp))
        return [WarpRequest(*request) for request in firsts if request[0].scope == scope]
    counted = iter(profile.accesses)
    for launch in profile.launches:
        accesses = dict(zip(launch.sample.accesses, counted))
        sizes = launch.sample.launch
        walker = _FirstIterations(launch, min(block, sizes.blocks - 1), min(warp, sizes.warps - 1))
        walker.run()
        for (site, made), addresses in walker.requests.items():
            if (access := accesses.get((site, made))) and access.scope == scope:
                requests.append(WarpRequest(access, addresses, may_pair(site, made)))
    return requests
