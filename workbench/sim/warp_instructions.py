"""What the lanes of a warp do together: shuffles, `ldmatrix` and `mma.sync`.

The layouts follow the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type" and
"Warp-level matrix load instruction: ldmatrix". A fragment is an array over (element, ..., z, y, x, block).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from workbench.sim.lanes import Group, Value
from workbench.targets import WARP

LANE = np.arange(WARP)
_GROUP, _PAIR = LANE // 4, LANE % 4 * 2
_I = np.arange(8)[:, None]

# The row and the column of element i of each lane, as arrays over (i, lane).
A_LAYOUT = _GROUP + 8 * (_I // 2 % 2), _PAIR + _I % 2 + 8 * (_I // 4)
B_LAYOUT = _PAIR + _I[:4] % 2 + 8 * (_I[:4] // 2), _GROUP + 0 * _I[:4]
C_LAYOUT = _GROUP + 8 * (_I[:4] // 2), _PAIR + _I[:4] % 2


def shuffle(group: Group, value: Value, distance: Value, missing: Value = 0) -> Value:
    """Each lane's partner's value, or `missing` where the block has no such thread."""
    warps = group.to_warps(value, missing)
    if not distance.ndim:
        return group.from_warps(warps.take((LANE ^ distance) % WARP, axis=-2))
    warps, partners = np.broadcast_arrays(warps, (LANE[:, None] ^ group.to_warps(distance)) % WARP)
    return group.from_warps(np.take_along_axis(warps, partners, axis=-2))


def _by_lane(group: Group, fragment: Value) -> Value:
    """A fragment over (..., warp, block, element, lane)."""
    return np.moveaxis(group.to_warps(fragment), (0, -2), (-2, -1))


def _by_thread(group: Group, by_lane: Value) -> Value:
    return group.from_warps(np.moveaxis(by_lane, (-2, -1), (0, -2)))


def load_matrices(group: Group, rows: Value, count: int, transposed: bool) -> Value:
    """Lanes 8m to 8m + 7 have read the rows of matrix m. Each lane gets two neighbours from each matrix."""
    matrix, second = _I[: 2 * count] // 2, _I[: 2 * count] % 2
    row, column = (_PAIR + second, _GROUP) if transposed else (_GROUP, _PAIR + second)
    return _by_thread(group, _by_lane(group, rows)[..., column, 8 * matrix + row])


def _matrix(group: Group, fragment: Value, layout: tuple[Value, Value]) -> Value:
    rows, columns = layout
    by_lane = _by_lane(group, fragment)
    matrix = np.empty((*by_lane.shape[:-2], rows.max() + 1, columns.max() + 1), fragment.dtype)
    matrix[..., rows, columns] = by_lane
    return matrix


def multiply(group: Group, a: Value, b: Value, product: Callable[[Value, Value], Value] = np.matmul) -> Value:
    """The fragment of the 16 x 8 product."""
    result = product(_matrix(group, a, A_LAYOUT), _matrix(group, b, B_LAYOUT))
    return _by_thread(group, result[..., C_LAYOUT[0], C_LAYOUT[1]])
