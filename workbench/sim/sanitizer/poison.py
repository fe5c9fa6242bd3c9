"""Values that carry a mark if they came from uninitialized memory."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from workbench.sim.lanes import Value


class Tracked(NamedTuple):
    """A value and its poison. Where the poison is not 0, it says which unwritten cell the value came from.

    Idle threads may compute on such values, so poison is a fault only once it is stored in global memory, or
    decides an address or a branch.
    """

    value: Value
    poison: Value | None = None


def merged_poison(*poisons: Value | None) -> Value | None:
    """The poison of a result whose operands have these."""
    present = [poison for poison in poisons if poison is not None]
    return reduce(np.maximum, present) if present else None
