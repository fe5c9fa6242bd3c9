"""Running the small launches that compute a later one's loop bounds, as invented ones would mislead."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import Error
from workbench.sim.launch import Launch
from workbench.sim.profiler.address_slice import address_slice
from workbench.sim.running import run

_MOST_STEPS = 2**27  # statements over all threads: about a second


def with_computed_bounds(launches: Sequence[Launch], values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The values, with the integer tensors that steer ragged loops, where their inputs are known."""
    ragged = [launch for launch in launches if any(site.has_bounds_from_data for site in launch.sites)]
    wanted = {b for launch in ragged for b in address_slice(launch).buffers if b.dtype.is_integer}
    needed = []
    for launch in reversed(launches):
        if not wanted.isdisjoint(b for b in launch.written if b.scope is ir.Scope.GLOBAL):
            needed.append(launch)
            wanted |= {param for param in launch.function.params if isinstance(param, ir.Buffer)}
    known = dict(values)
    for launch in reversed(needed):
        params = launch.function.params
        is_given = all(param.name in known or param in launch.written for param in params)
        if is_given and launch.steps * launch.blocks * launch.threads <= _MOST_STEPS:
            written = [param for param in params if isinstance(param, ir.Buffer) and param in launch.written]
            results = {b.name: known.get(b.name, np.zeros(launch.shape(b), b.dtype.numpy)) for b in written}
            with suppress(Error):  # a bad index is for a call to report
                run(launch.function, known | results)
                known |= results
    return known
