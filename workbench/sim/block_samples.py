"""Running some of a large kernel's blocks, with the blocks of earlier launches that they depend on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Scope
from workbench.sim.lanes import Group, Mask, Value, of_active
from workbench.sim.launch import Functions, Launch, Site, Touch, prepare
from workbench.sim.profiler.address_slice import Walker, steering_of
from workbench.sim.running import GROUP_LANES, GROUP_THREADS, check_blocks, groups, require_written

SAMPLE_STEPS = 2**22  # statements over all threads, for the blocks that are picked in one launch
SAMPLE_BLOCKS = (3, 64)  # the fewest and the most
_NOBODY = -1


class BlockSample:
    """The first, the last and some random blocks of each launch that writes an output.

    Picking them follows the stores of all blocks, so it raises if a part of an output is never written.
    """

    def __init__(self, functions: Functions, values: Mapping[str, Any], outputs: Collection[str]) -> None:
        self.launches = [launch for launch in prepare(functions, values) if not launch.is_empty]
        self.outputs = outputs
        writers = [_writers(launch, values) for launch in self.launches]
        for name in outputs:
            written = np.zeros(values[name].shape, bool)
            for owners in (each[name] for each in writers if name in each):
                written |= owners.reshape(written.shape) != _NOBODY
            require_written(self.launches, name, written)

        self.blocks: list[Value] = []
        read: dict[str, Value] = {}  # which cells of each buffer the blocks of later launches read
        for launch, owners in zip(self.launches[::-1], writers[::-1]):
            needed = [owners[name][read[name]] for name in owners.keys() & read.keys()]
            picked = _picked(launch) if owners.keys() & set(outputs) else np.arange(0)
            blocks = np.setdiff1d(np.concatenate([picked, *needed]), [_NOBODY])
            self.blocks.insert(0, blocks)
            _mark_reads(launch, blocks, values, {name for each in writers for name in each}, read)

    def check(self, values: Mapping[str, Any]) -> dict[str, Value]:
        """Run the blocks with every check on. It gives, by output, which elements they wrote."""
        return check_blocks(self.launches, self.blocks, values, self.outputs)


def _picked(launch: Launch) -> Value:
    count = int(np.clip(SAMPLE_STEPS // max(launch.threads * launch.steps, 1), *SAMPLE_BLOCKS))
    others = np.random.default_rng(0).choice(launch.blocks, min(count, launch.blocks), replace=False)
    return np.union1d([0, launch.blocks - 1], others[: count - 2] if count < launch.blocks else others)


def _writers(launch: Launch, values: Mapping[str, Any]) -> dict[str, Value]:
    """For each global buffer that the launch writes, the block that writes each cell."""
    owners = {
        buffer.name: np.full(launch.size(buffer), _NOBODY, np.min_scalar_type(-launch.blocks))
        for buffer in launch.written
        if buffer.scope is Scope.GLOBAL
    }

    def note(name: str, cells: Value, blocks: Value) -> None:
        owners[name].put(cells, blocks, mode="clip")

    _follow(
        launch, range(launch.blocks), values, lambda t: t.writes and t.element.buffer.name in owners, note
    )
    return owners


def _mark_reads(
    launch: Launch, blocks: Value, values: Mapping[str, Any], names: set[str], read: dict[str, Value]
) -> None:
    buffers = [param for param in launch.function.params if isinstance(param, Buffer) and param.name in names]
    follows_data = any(isinstance(name, Buffer) for name in steering_of(launch).names)
    for buffer in buffers:
        cells = read.setdefault(buffer.name, np.zeros(launch.size(buffer), bool))
        cells |= follows_data  # which cells it reads is not known before it runs

    def note(name: str, cells: Value, _: Value) -> None:
        read[name].put(cells, True, mode="clip")

    if not follows_data:
        _follow(launch, blocks, values, lambda t: not t.writes and t.element.buffer in buffers, note)


def _follow(
    launch: Launch,
    blocks: Value,
    values: Mapping[str, Any],
    is_wanted: Callable[[Touch], bool],
    note: Callable[[str, Value, Value], None],
) -> None:
    """Call `note(buffer's name, cells, blocks)` for each wanted access of these blocks, computing no data."""
    sites = [site for site in launch.sites if any(map(is_wanted, site.touches))]
    needed = {each for site in (*sites, *steering_of(launch).sites) for each in (site, *site.around)}
    for group in groups(launch, blocks, max(GROUP_THREADS // launch.threads, 1)) if sites else ():
        _AddressWalker(group, values, needed, is_wanted, note).run()


class _AddressWalker(Walker):
    def __init__(
        self,
        group: Group,
        values: Mapping[str, Any],
        sites: set[Site],
        is_wanted: Callable[[Touch], bool],
        note: Callable[[str, Value, Value], None],
    ) -> None:
        super().__init__(group, values)
        self.sites, self.is_wanted, self.note = sites, is_wanted, note

    def execute(self, site: Site, mask: Mask) -> None:
        if site in self.sites or isinstance(site.statement, ir.Allocate):
            super().execute(site, mask)

    def batches(self, loop: Site, trips: int) -> Iterator[Value]:
        lanes = self.group.size * prod(len(steps) for _, steps in self.spread)
        width = max(8 * GROUP_LANES // lanes, 1)
        for first in range(0, trips, width):
            yield (
                np.arange(first, min(first + width, trips))
                if min(width, trips - first) > 1
                else np.int64(first)
            )

    def access(self, site: Site, touch: Touch, offset: Value, mask: Mask) -> None:
        if mask is not False and self.is_wanted(touch) and self.launch.size(touch.element.buffer):
            cells, blocks = of_active(mask, self.widened(offset, touch.lanes), self.group.blocks)
            self.note(touch.element.buffer.name, cells, blocks)
