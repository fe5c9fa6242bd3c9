"""Sampling a launch once for all the schedules that have it.

Most edits of a schedule, by the tuner, the adviser or a hand, change one launch and leave the others.
"""

import hashlib
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from workbench import ir
from workbench.sim.launch import Launch
from workbench.sim.profiler.address_slice import address_slice
from workbench.sim.profiler.sampling import SamplingProfiler

_MOST_HASHED = 2**23  # bytes; to hash more would take about as long as to sample again
_remembered = ir.memo(kept=32)


def sample_of(launch: Launch, values: Mapping[str, Any]) -> SamplingProfiler:
    """The launch's counts. They are reused if its scalars, and the data that steers it, are the same."""
    steering = sorted(b.name for b in address_slice(launch).buffers if b.scope is ir.Scope.GLOBAL)
    arrays = {name: np.asarray(values[name]) for name in steering if name in values}
    if sum(array.nbytes for array in arrays.values()) > _MOST_HASHED:
        return SamplingProfiler(launch, values)
    known = launch.scalars(values) | arrays  # compared by contents, as an array may change in place
    contents = [(name, hashlib.sha256(value.tobytes()).digest()) for name, value in known.items()]
    sample = _remembered((launch, *contents), lambda: _with_values(SamplingProfiler(launch, values), {}))
    return _with_values(sample, values)


def _with_values(sample: SamplingProfiler, values: Mapping[str, Any]) -> SamplingProfiler:
    """A copy for other values. What is remembered has none, so that it keeps no array alive."""
    sample = copy(sample)
    sample.values = values
    return sample
