"""The product of a `wgmma`: from the fragments of a warpgroup's four warps to matrices, and back.

A warpgroup's fragment is an array over (element, thread, block), and a matrix one over (block, row, column).
"""

from functools import cache

import numpy as np

from workbench.ir.matrix_instructions import Fragment
from workbench.sim.lanes import Tracked, Value
from workbench.sim.warp_instructions import poison_of_product, positions
from workbench.targets import WARP, WARPGROUP

_WARPS = WARPGROUP // WARP


@cache
def _cells(layout: Fragment) -> Value:
    """For each (element, thread), its cell of the matrix, row by row. Each warp has the next rows."""
    (rows, columns), (height, width) = positions(layout), layout.shape
    first_rows = height * np.arange(_WARPS)[:, None]
    return ((first_rows + rows[:, None]) * width + columns[:, None]).reshape(layout.size, WARPGROUP)


@cache
def _holders(layout: Fragment) -> Value:
    return np.argsort(_cells(layout), axis=None).reshape(-1, layout.shape[1])


def as_matrix(fragment: Tracked, layout: Fragment) -> Tracked:
    """The matrix that a warpgroup holds in its registers."""
    parts = (part.reshape(-1, part.shape[-1]).T for part in fragment if part is not None)
    return Tracked(*(part.take(_holders(layout), axis=1) for part in parts))


def product(a: Tracked, b: Tracked, layout: Fragment) -> Tracked:
    """The fragment of a product. `a` lies over (block, m, k), and `b` over (block, n, k)."""
    parts = [a.value @ b.value.mT]
    if a.poison is not None or b.poison is not None:
        of_a, of_b = (np.zeros(x.value.shape, np.int64) if x.poison is None else x.poison for x in (a, b))
        parts.append(poison_of_product(of_a, of_b.mT))
    return Tracked(*(part.reshape(len(part), -1).T[_cells(layout)] for part in parts))
