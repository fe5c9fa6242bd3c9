"""Values and masks over many threads at once, as every interpreter holds them.

A value is a NumPy array over the axes (..., z, y, x, block), of length 1 along those that it does not depend
on: `threadIdx.x * 4` has 32 elements however many blocks run. Loops whose iterations run at once, and the
elements of a wide access, add axes on the left. Blocks come last, so that NumPy's inner loops are long and
an address that is the same in every block moves whole rows.
"""

from collections.abc import Iterator
from copy import copy
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.targets import BLOCK_AXES, THREAD_AXES, WARP, WARPGROUP

Value = Any  # a NumPy array or scalar
Mask = Any  # which threads are active: True for all, False for none, or a Value of bools
LAUNCH_AXES = 4
THREADS = (-4, -3, -2)  # the axes along which a block's threads lie


def settled(condition: Value) -> Mask:
    """A condition as a mask: plain True or False if all threads agree, which makes the common case fast."""
    active = np.count_nonzero(condition)
    return condition if 0 < active < condition.size else bool(active)


def both(mask: Mask, condition: Value) -> Mask:
    """The threads of the mask for which the condition holds."""
    if mask is False or condition is True:
        return mask
    if condition is False or (condition := settled(condition)) is False:
        return False
    return condition if mask is True else mask if condition is True else settled(mask & condition)


def either(first: Mask, second: Mask) -> Mask:
    """The threads that are in either mask."""
    if first is False or second is True or first is second:
        return second
    return first if second is False or first is True else settled(first | second)


def along(values: Value, axis: int) -> Value:
    """A 1-D array laid along the axis that has `axis` others to its right."""
    return values.reshape((-1,) + (1,) * axis)


def in_batches(trips: int, width: int) -> Iterator[Value]:
    """A loop's iterations, `width` at a time: an array for several, and a scalar for one."""
    for first in range(0, trips, width := max(width, 1)):
        yield np.arange(first, last) if (last := min(first + width, trips)) > first + 1 else np.int64(first)


def of_active(mask: Mask, *values: Value) -> list[Value]:
    """Flat arrays with one entry for each active lane."""
    shape = np.broadcast(mask, *values).shape
    whole = [value if value.shape == shape else np.broadcast_to(value, shape) for value in values]
    if mask is True:
        return [value.ravel() for value in whole]
    chosen = np.broadcast_to(mask, shape)
    return [value[chosen] for value in whole]


def by_value(values: Value, mask: Mask) -> list[tuple[int, Mask]]:
    """Each value that an active thread has, with the threads that have it."""
    if values.size == 1:
        return [(values.item(), mask)]
    active = of_active(mask, values)[0]
    if len(active) and (active == active[0]).all():
        return [(active[0].item(), mask)]
    return [(value, both(mask, values == value)) for value in np.unique(active).tolist()]


class Tracked(NamedTuple):
    """A value with its poison, which is nonzero where it derives from an uninitialized read, and names it.

    Idle threads may compute on such values, so poison is a fault only once it is stored in global memory, or
    decides an address or a branch.
    """

    value: Value
    poison: Value | None = None


def merged_poison(*poisons: Value | None) -> Value | None:
    """The poison of a result, from the poison of its operands."""
    present = [poison for poison in poisons if poison is not None]
    return reduce(np.maximum, present) if present else None


class Thread(NamedTuple):
    """One thread of a launch, as (x, y, z) triples."""

    block: tuple[int, ...]
    thread: tuple[int, ...]

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block}"


class LaunchShape:
    """A launch's concrete grid and block dimensions. `threads` and `warps` are counts for one block."""

    def __init__(self, grid: tuple[int, ...], block: tuple[int, ...]) -> None:
        self.grid, self.block = grid, block
        self.blocks, self.threads = (prod(max(n, 0) for n in dims) for dims in (grid, block))
        self.warps = -(-self.threads // WARP)

    @property
    def is_empty(self) -> bool:
        return not self.blocks * self.threads


class BlockGroup:
    """The blocks that are simulated together, by their numbers in the grid. `ids` has each GPU axis's id."""

    def __init__(self, launch: LaunchShape, blocks: Value) -> None:
        self.launch, self.blocks = launch, blocks
        self.shape = (*launch.block[::-1], len(blocks))
        self.size = prod(self.shape)
        self.thread_numbers = np.arange(launch.threads).reshape(*self.shape[:3], 1)
        self.ids: dict[str, Value] = {}
        for axis, (name, extent) in enumerate(zip(THREAD_AXES, launch.block)):
            self.ids[name] = along(np.arange(extent), axis + 1) if extent > 1 else np.int64(0)
        places: Value = np.unravel_index(blocks, launch.grid, order="F")
        for name, ids in zip(BLOCK_AXES, places):
            self.ids[name] = ids if (ids != ids[0]).any() else ids[0]

    def thread(self, block: int, thread: int) -> Thread:
        pairs = (block, self.launch.grid), (thread, self.launch.block)
        return Thread(*(tuple(map(int, np.unravel_index(n, dims, order="F"))) for n, dims in pairs))

    def first(self, mask: Mask, *values: Value) -> tuple[Any, ...]:
        """The first active thread, and what each value is there."""
        blocks, threads, *rest = of_active(mask, self.blocks, self.thread_numbers, *map(np.asarray, values))
        lane = np.argmin(blocks * self.launch.threads + threads)
        return self.thread(blocks[lane], threads[lane]), *(value[lane].item() for value in rest)

    def blocks_with(self, mask: Mask) -> Value:
        """For each block, whether any of its threads is active."""
        return np.broadcast_to(mask, self.shape).any(THREADS)

    def threads_with(self, mask: Mask) -> Value:
        """The numbers of the threads that are active in any block."""
        return np.flatnonzero(np.broadcast_to(mask, self.shape).any(-1))

    def of_threads(self, threads: Value) -> "BlockGroup":
        """The same blocks with only these threads, which lie along x. It suits what few threads do."""
        group = copy(self)
        group.shape, group.thread_numbers = (
            (1, 1, len(threads), len(self.blocks)),
            threads.reshape(1, 1, -1, 1),
        )
        return group

    def narrowed(self, value: Value) -> Value:
        """A value over all threads, for only those that `of_threads` has kept."""
        value = np.asarray(value)
        value = np.broadcast_to(value, (*self.launch.block[::-1], *(value.shape[-1:] or (1,))))
        return value.reshape(self.launch.threads, -1)[self.thread_numbers[..., 0]]

    def to_warps(self, value: Value, fill: Any = 0) -> Value:
        """The value over the axes (..., warp, lane, block). Lanes that a last warp lacks hold `fill`."""
        value = np.asarray(value)
        outer, blocks = value.shape[:-LAUNCH_AXES], value.shape[-1:] or (1,)
        shape = (*outer, self.launch.warps * WARP, *blocks)
        rows = np.empty(shape, value.dtype)
        rows[..., : self.launch.threads, :].reshape(*outer, *self.shape[:3], *blocks)[...] = value
        rows[..., self.launch.threads :, :] = fill
        return rows.reshape(*outer, self.launch.warps, WARP, *blocks)

    def to_warpgroups(self, value: Value, fill: Any = 0) -> Value:
        """The value over the axes (..., warpgroup, thread, block), with `fill` for threads that one lacks."""
        warps = self.to_warps(value, fill)
        if missing := -self.launch.warps % (WARPGROUP // WARP):
            warps = np.pad(
                warps, [*[(0, 0)] * (warps.ndim - 3), (0, missing), (0, 0), (0, 0)], constant_values=fill
            )
        return warps.reshape(*warps.shape[:-3], -1, WARPGROUP, warps.shape[-1])

    def from_warps(self, value: Value) -> Value:
        """The inverse of `to_warps`, and of `to_warpgroups`."""
        outer, blocks = value.shape[:-3], value.shape[-1]
        rows = value.reshape(*outer, -1, blocks)[..., : self.launch.threads, :]
        return rows.reshape(*outer, *self.shape[:3], blocks)
