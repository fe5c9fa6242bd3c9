"""Memory for a profile: no access is checked, and an array without data holds seeded random values."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from workbench.sim.lanes import Mask, Tracked, Value, both
from workbench.sim.profiler.address_interpreter import synthetic_values
from workbench.sim.ptx.address_space import AddressSpace
from workbench.sim.ptx.launch import GlobalArray, PtxLaunch
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.faults import SourceMap
from workbench.sim.sanitizer.memory import CheckedMemory
from workbench.sim.storage import Storage

_MOST_INVENTED = 2**18 - 8  # elements. A longer array repeats them, at no power of two.


class _NoOrdering:
    """Ignores what it is told of barriers and fences."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: None


class UncheckedMemory(CheckedMemory):
    """A read out of bounds gives some other cell, and a write there is lost."""

    def __init__(
        self, launch: PtxLaunch, source: SourceMap, space: AddressSpace, indexed: Mapping[str, set[str]]
    ) -> None:
        """`indexed` has, for each key of the memory plan, those of the regions that its values index."""
        super().__init__(launch, source, written=None)
        self.space, self.indexed = space, indexed
        self.invented: set[str] = set()  # the arrays whose contents were needed, and not known
        self.repeating: set[Allocation] = set()
        self.missing = {r.buffer: array for array, (r, _) in space.arrays.items() if r.data is None}
        for region in space.regions.values():
            if region.data is not None:
                self.attach(region.buffer, region.data.view(region.buffer.dtype), is_written=False)

    def begin(self, group: Any) -> None:
        self.group, self.ordering = group, _NoOrdering()  # type: ignore[assignment]

    def _storage(self, buffer: Allocation) -> Storage:
        if buffer not in self.storage:
            if buffer in self.missing:
                self._invent(buffer, self.missing[buffer])
            else:
                owners = 1 if buffer.scope == "shared" else len(self.group.shape)
                self.storage[buffer] = Storage(np.zeros(buffer.cells, buffer.dtype), owners)
        return self.storage[buffer]

    def _invent(self, buffer: Allocation, array: GlobalArray, as_zeros: bool = False) -> None:
        """Give an array contents. Its integers are valid first indices of the arrays that they index."""
        keys = {key for own in self.space.arrays[array][0].keys for key in self.indexed.get(own, ())}
        regions = (region for region in self.space.regions.values() if keys.intersection(region.keys))
        extent = min((max(prod(region.buffer.shape[:1]), 1) for region in regions), default=2**31)
        count = min(prod(array.shape), _MOST_INVENTED)
        if as_zeros or array.dtype.type is np.void or array.dtype.kind == "c":
            values = np.zeros(count, array.dtype)
        else:
            values = synthetic_values(np.arange(count), array.dtype, extent)
        self.invented.update([] if as_zeros else [array.name])
        self.repeating.update([buffer] if count < prod(array.shape) else [])
        self.storage[buffer] = Storage(values.view(np.uint8).view(buffer.dtype))

    def fetch(self, site: int, buffer: Allocation, offset: Value) -> Tracked:
        storage = self._storage(buffer)
        return Tracked(storage.load(offset % storage.size if buffer in self.repeating else offset))

    def put(
        self, site: int, buffer: Allocation, offset: Value, tracked: Tracked, mask: Mask, *_: Any
    ) -> None:
        if buffer in self.missing and buffer not in self.storage:  # nothing has read it yet
            return
        storage = self._storage(buffer)
        mask = both(mask, (offset >= 0) & (offset < storage.size))
        if mask is not False and buffer not in self.repeating:
            storage.store(offset, tracked.value, mask)

    write = start_copy = put  # type: ignore[assignment]

    def check_strong(self, site: int, buffer: Allocation, offset: Value, mask: Mask, access: Any) -> None:
        if access.writes and buffer in self.missing and buffer not in self.storage:
            self._invent(buffer, self.missing[buffer], as_zeros=True)  # as counters and locks start

    def check_read(self, *arguments: Any, **options: Any) -> None:
        """Nothing is checked."""

    end_copy = check_read
