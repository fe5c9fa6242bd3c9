"""The description of an instruction that only computes registers from registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    """An instruction's meaning, as a function of NumPy arrays that broadcast together.

    `compute` gets one array for each source operand, of the dtype in `operands`, and never changes them. The
    items of a vector operand count one by one, and a predicate is a bool. It returns an array, or a tuple of
    them for several results. A result that is narrower than its register is extended by its own dtype's sign.
    """

    compute: Callable[..., Any]
    operands: tuple[np.dtype[Any], ...]
    reads_carry: bool = False  # the carry flag is then a last operand, which `operands` includes
