"""A call with everything but the launch done in advance, and random data to time it on."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import Array, address, cupy_dtype
from workbench.runtime.launcher.launches import Allocate, Launchable, PlacedCall
from workbench.runtime.launcher.layouts import from_stored, stored_shape
from workbench.runtime.launcher.libraries import Library, working_on
from workbench.runtime.steering import Offsets

_SMALL_INTEGERS = 10  # random integers that are not indices stay below this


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


def with_random_arrays(call: Arguments, limits: Mapping[str, int], on_gpu: bool) -> Arguments:
    """The call with a seeded random array for each spec.

    Floats lie in [0, 1), where log and sqrt are defined. Integers stay below their array's entry in `limits`.
    """
    values, given = dict(call.values), list(call.given)
    random = (load_cupy() if on_gpu else np).random.default_rng(0)
    for position, (param, spec) in enumerate(zip(call.signature.params, call.given)):
        if param.name in values:
            continue
        count, dtype = spec.offset + math.prod(spec.shape), spec.dtype
        if dtype.is_float:
            drawn = random.random(count, dtype.computed_as.numpy)
        else:
            drawn = random.integers(
                0, max(min(limits.get(param.name, _SMALL_INTEGERS), dtype.highest + 1), 1), count
            )
            if isinstance(limits.get(param.name), Offsets):
                drawn.sort()
        array = drawn.astype(cupy_dtype(param.dtype) if on_gpu else dtype.numpy, copy=False)
        stored = array[spec.offset :].reshape(stored_shape(spec.shape, spec.order))
        given[position] = values[param.name] = from_stored(stored, spec.order)
    return replace(call, given=given, values=values)
