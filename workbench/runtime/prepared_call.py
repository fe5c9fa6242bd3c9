"""A call with everything but the launch done in advance, for timing."""

from __future__ import annotations

from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import Array, address
from workbench.runtime.launcher.launches import Allocate, Launchable, PlacedCall
from workbench.runtime.launcher.libraries import Library, working_on


class PreparedCall:
    """A call that only launches: it checks nothing, allocates nothing and never waits.

    It launches on the arrays' GPU, and on the stream that is current in their library at that time.
    """

    def __init__(
        self, variants: Launchable, call: Arguments, library: Library, allocate: Allocate | None = None
    ) -> None:
        self.library, self._gpu = library, load_cupy().cuda.Device(library.device)
        with working_on(call, library):
            self._placed = placed = PlacedCall(variants, call, library)
            self._scratch = placed.launcher.scratch(allocate)
        self._slots = [*placed.slots(), *placed.launcher.sizes, *map(address, self._scratch)]

    @property
    def results(self) -> tuple[Array, ...]:
        """The device arrays that it writes. They are those of `out` if these are contiguous device arrays."""
        return tuple(self._placed.results.values())

    def __call__(self) -> None:
        with self._gpu:
            self._placed.launcher.enqueue(self._slots)
