"""What the instructions of a group of blocks act on: memory, through the sanitizer, and special registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from workbench.errors import KernelError
from workbench.shared_layouts import DESCRIPTOR_REACH
from workbench.sim.lanes import LAUNCH_AXES, BlockGroup, Mask, Tracked, Value, along, both, of_active
from workbench.sim.ptx.address_space import AddressSpace, MemoryRegion, slot_of
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.paths import CLEAN
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import (
    ADDRESS,
    UNSIGNED,
    reinterpreted,
    selected,
    stacked,
)
from workbench.sim.sanitizer.async_copies import CopyQueue
from workbench.sim.sanitizer.async_proxy import check_nothing_in_flight
from workbench.sim.sanitizer.bulk_copies import BulkCopies
from workbench.sim.sanitizer.mbarriers import BarrierObjects
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.sanitizer.ordering import StrongAccess
from workbench.sim.sanitizer.register_pool import RegisterPool
from workbench.sim.sanitizer.warpgroups import WarpgroupProducts
from workbench.sim.storage import regrouped, regrouped_poison
from workbench.wording import shortened

_RELAXED_READ, _RELAXED_WRITE = (
    StrongAccess(reads=False, writes=False),
    StrongAccess(reads=False, writes=True),
)


@dataclass
class LaunchProgress:
    """What a launch's groups share. Loops that wait can tell from it that something has happened."""

    changes: int = 0  # goes up whenever memory may have changed
    signals: int = 0  # goes up when an atomic or volatile write changes it
    is_watched: bool = False  # whether it is worth finding out if a plain write changes anything
    clock: int = 0
    budget: float = inf  # the basic blocks that may still run
    printed: list[str] = field(default_factory=list)
    # By a barrier's site, a block in which threads ended without it, and are taken to have returned.
    excused: dict[int, int] = field(default_factory=dict)

    def signal(self) -> None:
        """Note a change that threads may be waiting for."""
        self.changes, self.signals = self.changes + 1, self.signals + 1


class AccessShape(NamedTuple):
    """What an instruction says of its access to memory."""

    offset: int  # added to the base register
    size: int  # of an element, in bytes
    elements: int = 1
    scopes: tuple[str, ...] = ()  # where its state space allows the address to be; empty for a generic one


class CellAccess(NamedTuple):
    """The part of an access that falls in one region."""

    region: MemoryRegion
    cells: Value  # over (cell of the access, z, y, x, block)
    mask: Mask


class GroupState:
    """The memory and the threads of a group of blocks, as instructions see them."""

    moves_data = True  # a profile finds most addresses without that

    def __init__(
        self,
        launch: PtxLaunch,
        group: BlockGroup,
        space: AddressSpace,
        memory: CheckedMemory,
        progress: LaunchProgress,
    ) -> None:
        self.launch, self.group, self.space, self.memory, self.progress = (
            launch,
            group,
            space,
            memory,
            progress,
        )
        self.source, self.copies = memory.source, CopyQueue(memory)
        self.alive: Mask = True  # the threads that have not ended
        self.returned: Mask | None = None  # the threads that ran a `return`, if the PTX shows that
        memory.begin(group)
        self.barriers, self.products = BarrierObjects(memory), WarpgroupProducts(memory)
        self.registers: RegisterPool | None = None  # if the kernel says how many it is launched with
        self.bulk = BulkCopies(memory, self.barriers)

    def finish(self) -> None:
        """Check what is left once every thread has ended."""
        if self.registers:
            self.registers.finish()
        check_nothing_in_flight(self.memory)

    def unsupported(self, step: PtxStep, what: str, fix: str = "") -> KernelError:
        """The error for something that is valid on a GPU, but which the simulator cannot do."""
        line, code = self.source.locate(step.site)
        where = f"line {line} of the {self.source.language}: {shortened(code)}"
        fix = fix or "run it on a GPU, or write that line another way"
        error = KernelError("simulate", repr(self.source.kernel), f"the simulator lacks {what}", fix, where)
        vars(error)["line"] = line
        return error

    def decided(self, step: PtxStep, operand: Tracked, mask: Mask, use: str) -> Value:
        """The value of an operand that must be defined. `use` says what it is for."""
        self.memory.check_poison(step.site, operand.poison, mask, use)
        return operand.value

    def load(
        self,
        step: PtxStep,
        base: Tracked,
        shape: AccessShape,
        mask: Mask,
        strong: StrongAccess | None = None,
        is_volatile: bool = False,
    ) -> Tracked:
        """Read unsigned elements, which lie along a new first axis."""
        result = None
        for region, cells, part in self.resolve(step, base, shape, mask, writes=False):
            if strong or region.is_reserved:
                self.memory.check_strong(step.site, region.buffer, cells, part, strong or _RELAXED_READ)
            else:
                self.memory.check_read(step.site, region.buffer, cells, part, is_volatile)
            result = merged(part, self.fetch(step, region, cells, shape), result)
        assert result is not None
        return result

    def store(
        self,
        step: PtxStep,
        base: Tracked,
        shape: AccessShape,
        mask: Mask,
        elements: Tracked,
        strong: StrongAccess | None = None,
    ) -> None:
        """Write unsigned elements that lie along a first axis."""
        for access in self.resolve(step, base, shape, mask, writes=True):
            region, cells, part = access
            tracked = self.before_write(access, elements, strong is not None)
            if strong or region.is_reserved:
                self.memory.check_strong(step.site, region.buffer, cells, part, strong or _RELAXED_WRITE)
                self.memory.put(step.site, region.buffer, cells, tracked, part)
                if strong and "volatile" in step.instruction.modifiers:
                    self.memory.note_lost_writes(step.site, region.buffer, cells, tracked.value, part)
            else:
                self.memory.write(step.site, region.buffer, cells, tracked, part, step.harmless_reads)

    def fetch(self, step: PtxStep, region: MemoryRegion, cells: Value, shape: AccessShape) -> Tracked:
        """The elements in these cells, with no check."""
        value, poison = self.memory.fetch(step.site, region.buffer, cells)
        return Tracked(regrouped(value, shape.size), regrouped_poison(poison, shape.elements))

    def before_write(self, access: CellAccess, elements: Tracked, is_strong: bool) -> Tracked:
        """The elements as the access's cells. It also notes whether writing them will change memory."""
        (region, cells, mask), progress = access, self.progress
        value = regrouped(elements.value, region.buffer.dtype.itemsize)
        is_compared = is_strong or progress.is_watched
        if (
            not is_compared
            or both(mask, self.memory.storage[region.buffer].load(cells) != value) is not False
        ):
            progress.changes += 1
            progress.signals += is_strong
        return Tracked(value, regrouped_poison(elements.poison, len(value)))

    def resolve(
        self, step: PtxStep, base: Tracked, shape: AccessShape, mask: Mask, writes: bool
    ) -> Iterator[CellAccess]:
        """Find the regions and the cells that an access touches, and check that it is aligned."""
        address, width = self._address(step, base, mask), shape.size * shape.elements
        verb = "writes" if writes else "reads"
        for region, offsets, bits, part in self._by_region(step, address, shape, mask, verb):
            buffer, cell = region.buffer, region.buffer.dtype.itemsize
            if writes and buffer.scope in ("constant", "param"):
                why = "cannot be changed by a kernel"
                self.memory.forbid("read-only", step.site, buffer, offsets // cell, part, verb, why)
            if width < cell or (writes and not region.is_written):
                raise self.space.replan(region, min(shape.size, cell), writes)
            if (bits | region.start) & width - 1:
                guilty = both(part, (offsets + region.start) % width != 0)
                if guilty is not False and bits % cell:  # narrower cells let the fault name the element
                    raise self.space.replan(region, bits & -bits, writes)
                does, why = f"makes a {width}-byte access at", f"is not on a {width}-byte boundary"
                self.memory.forbid("misaligned", step.site, buffer, offsets // cell, guilty, does, why)
            self.on_access(step, region, offsets, width, part, writes)
            first = (offsets >> cell.bit_length() - 1)[None]
            yield CellAccess(
                region, first if width == cell else first + along(np.arange(width // cell), LAUNCH_AXES), part
            )

    def locate(
        self, step: PtxStep, base: Tracked, offset: int, scope: str, mask: Mask, writes: bool
    ) -> Iterator[tuple[MemoryRegion, Value, Mask]]:
        """The regions that an address is in, with its byte offsets there. An empty `scope` allows any."""
        shape = AccessShape(offset, 1, scopes=(scope,) if scope else ())
        verb = "writes" if writes else "reads"
        for region, offsets, _, part in self._by_region(
            step, self._address(step, base, mask), shape, mask, verb
        ):
            self.on_access(step, region, offsets, 0, part, writes)
            yield region, offsets, part

    def shared_at(self, step: PtxStep, address: int, mask: Mask) -> tuple[MemoryRegion, int]:
        """The shared variable at a descriptor's short address, and that address for the sanitizer."""
        for region in self.space.regions.values():
            offset = (address - region.start) % DESCRIPTOR_REACH
            if region.buffer.scope == "shared" and offset < region.buffer.nbytes:
                self.on_access(step, region, np.int64(offset), 0, mask, False)
                return region, region.buffer.address + offset
        (thread,) = self.group.first(mask)
        reason = f"out of bounds: {thread} has a descriptor for {address:#x}, which is in no shared array"
        raise self.source.fault("out of bounds", reason, step.site, "descriptor", threads=(thread,))

    def _address(self, step: PtxStep, base: Tracked, mask: Mask) -> Value:
        address = self.decided(step, base, mask, "an address")
        return reinterpreted(address.view(np.int32) if address.itemsize == 4 else address, ADDRESS)

    def on_access(
        self, step: PtxStep, region: MemoryRegion, offsets: Value, width: int, mask: Mask, writes: bool
    ) -> None:
        """Called before each access, with its offsets in bytes. It allocates memory at its first use."""
        if region.buffer not in self.memory.storage:
            self.memory.allocate(region.buffer, LAUNCH_AXES)
            if region.is_reserved and region.buffer in self.memory.poison:
                self.memory.poison[region.buffer].data[...] = 0
        if region.is_dynamic and (past := both(mask, offsets + width > self.launch.shared)) is not False:
            thread, offset = self.group.first(past, offsets)
            cell, details = region.buffer.describe(offset // region.buffer.dtype.itemsize)
            why = f"which is outside the launch's {self.launch.shared:,} bytes of dynamic shared memory"
            reason = f"out of bounds: {thread} {'writes' if writes else 'reads'} {cell}, {why}"
            raise self.source.fault(
                "out of bounds", reason, step.site, "dynamic", threads=(thread,), **details
            )

    def _by_region(
        self, step: PtxStep, address: Value, shape: AccessShape, mask: Mask, verb: str
    ) -> Iterator[tuple[MemoryRegion, Value, int, Mask]]:
        """Each region that the addresses are in, with its offsets, their bitwise OR, and its threads."""
        regions, scopes = self.space.regions, shape.scopes
        region = regions.get(slot_of(address.item(0) + shape.offset))
        if region and (not scopes or region.buffer.scope in scopes):
            offsets = address + (shape.offset - region.start)
            if 0 <= (bits := int(np.bitwise_or.reduce(offsets, None))) < region.reach:  # all are in this one
                yield region, offsets, bits, mask
                return
        slots = slot_of(address + shape.offset)
        active = of_active(mask, slots)[0]
        for slot in [active[0]] if (active == active[0]).all() else np.unique(active):
            part, region = both(mask, slots == slot), regions.get(slot)
            if region is None or (scopes and region.buffer.scope not in scopes):
                thread, wild = self.group.first(part, address + shape.offset)
                what = "through a null pointer" if abs(wild) < 2**20 else f"address {wild % 2**64:#x}"
                why = f"which is far outside every {' or '.join(scopes[:1])} array".replace("  ", " ")
                reason = f"out of bounds: {thread} {verb} {what}, {why}"
                raise self.source.fault("out of bounds", reason, step.site, "address", threads=(thread,))
            offsets = address + (shape.offset - region.start)
            yield region, offsets, int(np.bitwise_or.reduce(offsets, None)), part


def merged(mask: Mask, chosen: Tracked, other: Tracked | None) -> Tracked:
    """`chosen` for the threads in the mask, and `other`, if there is one, for the rest."""
    if other is None:
        return chosen
    if chosen.poison is None and other.poison is None:
        return Tracked(selected(mask, chosen.value, other.value))
    poison = np.where(mask, *(CLEAN if part.poison is None else part.poison for part in (chosen, other)))
    return Tracked(selected(mask, chosen.value, other.value), poison)


def gathered(operands: Sequence[Tracked]) -> Tracked:
    """Several operands as unsigned elements along a new first axis."""
    value = stacked([operand.value.view(UNSIGNED[operand.value.itemsize]) for operand in operands])
    if all(operand.poison is None for operand in operands):
        return Tracked(value)
    return Tracked(
        value, stacked([CLEAN if operand.poison is None else operand.poison for operand in operands])
    )


def separated(elements: Tracked) -> list[Tracked]:
    """The inverse of `gathered`."""
    value, poison = elements
    return [Tracked(value[n], None if poison is None else poison[n]) for n in range(len(value))]
