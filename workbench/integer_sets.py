"""Sets of integers, such as indices or addresses, as sorted arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def distinct(integers: ArrayLike) -> NDArray[Any]:
    """`np.unique`, perhaps as a view. Since 2.3 NumPy hashes integers, which is slow if many differ."""
    flat = np.ravel(integers)
    if (flat[1:] > flat[:-1]).all():
        return flat
    ordered = np.sort(flat)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]
