"""Sampling a launch whose loops differ in length, where a few blocks may do most of the work."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench import ir
from workbench.sim.lanes import Mask, Value
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler.address_interpreter import AddressInterpreter
from workbench.sim.running import GROUP_LANES, in_groups
from workbench.targets import BLOCK_AXES

_MOST_SURVEYED = 2**26  # threads
_PROBED, _EVEN = 64, 0.8  # blocks, and the least mean length of an even loop, as a share of its longest


def sample_trips(trips: Value, count: int) -> tuple[Value, Value]:
    """An iteration from each stretch in which the same lanes are running, and the stretches' lengths."""
    ends = np.unique(trips[trips > 0])
    if len(ends) > count:  # keep the steps of the distribution of lanes, and those of its long tail
        usual = np.quantile(trips[trips > 0], np.linspace(0, 1, max(count // 2, 2)), method="lower")
        ends = np.union1d(usual, np.geomspace(ends[0], ends[-1], max(count // 2, 2)).round()).astype(np.int64)
    starts = np.append(0, ends[:-1])
    return (starts + ends) // 2, (ends - starts).astype(float)


def blocks_by_work(launch: Launch, values: Mapping[str, Any], count: int) -> tuple[Value, Value] | None:
    """A sample of blocks that has long ones in proportion to their work, and the blocks that each stands for.

    None if the launch has no such loops, or is too large to survey.
    """
    loops = _outermost_uneven(launch)
    if not loops or count >= launch.blocks or launch.blocks * launch.threads > _MOST_SURVEYED:
        return None
    groups = in_groups(range(launch.blocks), GROUP_LANES // launch.threads)
    work = np.concatenate([_TripCounter(launch, group, values, loops).work for group in groups]) + 1
    order = np.argsort(work, kind="stable")
    # Half of the cuts divide the blocks evenly, and half their work.
    marks = np.linspace(0, 1, count // 2 + 1)[1:]
    cuts = np.union1d(
        np.ceil(marks * len(work)), np.searchsorted(work[order].cumsum(), marks * work.sum() - 0.5) + 1
    )
    ends = np.union1d(cuts, [len(work) - 1]).astype(np.int64)
    starts = np.append(0, ends[:-1])
    means = np.add.reduceat(work[order], starts) / (ends - starts)
    typical = np.clip(np.searchsorted(work[order], means), starts, ends - 1)
    typical = np.where(work[order[starts]] == work[order[ends - 1]], (starts + ends) // 2, typical)
    return order[typical], means * (ends - starts) / work[order[typical]]


def may_miss_long_loops(launch: Launch) -> bool:
    """Whether `blocks_by_work` leaves some lengths unseen: it looks at one iteration of the loops around."""
    loops = _outermost_uneven(launch)
    is_large = launch.blocks * launch.threads > _MOST_SURVEYED
    return any(is_large or any(outer.trips > 1 for outer in loop.loops) for loop in loops)


def uneven_loops(launch: Launch) -> list[Site]:
    """The loops whose lengths come from data, or differ much between blocks, as under a causal mask."""
    return [site for site in launch.sites if site.has_bounds_from_data or _differs_by_block(launch, site)]


def _differs_by_block(launch: Launch, site: Site) -> bool:
    if not isinstance(loop := site.statement, ir.For):
        return False
    length = site.expanded(loop.stop - loop.start)
    if not any(var.name in BLOCK_AXES for var in length.variables):
        return False
    ids = np.random.default_rng(0).integers(launch.grid, size=(_PROBED, len(BLOCK_AXES))).T
    known = {var.name: 0 for var in length.variables} | dict(launch.sizes) | dict(zip(BLOCK_AXES, ids))
    trips = np.maximum(ir.evaluate(length, known), 0)
    # A persistent grid's few tiles for each block make even one more or less count.
    return bool(trips.mean() < (1 if launch.is_asynchronous else _EVEN) * trips.max())


def _outermost_uneven(launch: Launch) -> list[Site]:
    uneven = uneven_loops(launch)
    return [site for site in uneven if not any(outer in uneven for outer in site.loops)]


class _TripCounter(AddressInterpreter):
    """Counts each block's warp iterations of some loops, and runs none of them."""

    def __init__(self, launch: Launch, blocks: Value, values: Mapping[str, Any], loops: list[Site]) -> None:
        super().__init__(launch, blocks, values, only=loops)
        self.needed = {site for site in self.needed or () if not any(outer in loops for outer in site.loops)}
        self.loops, self.work = loops, np.zeros(len(blocks))
        self.run()

    def batches_for(self, loop: Site, trips: Value, mask: Mask) -> Any:
        if loop in self.loops:
            self.work += self.group.to_warps(np.where(mask, np.maximum(trips, 0), 0)).max(-2).sum(0)
        return self.batches(loop, 0 if loop in self.loops else 1)

    def batches(self, loop: Site, trips: int) -> Any:
        return map(np.int64, range(trips))

    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        pass
