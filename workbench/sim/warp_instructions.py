"""What the lanes of a warp compute together: shuffles, `ldmatrix` and `mma.sync`.

A fragment is an array over (element, ..., z, y, x, block). Its layout comes from ir/matrix_instructions.py.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from workbench.ir.matrix_instructions import Fragment, MatrixInstruction, loaded_from
from workbench.sim.lanes import BlockGroup, Tracked, Value
from workbench.targets import WARP

LANE = np.arange(WARP)


def from_lanes(group: BlockGroup, value: Value, sources: Value, missing: Value = 0) -> Value:
    """For each thread, the value in the lane that `sources` names, or `missing` if its warp lacks that."""
    warps, lanes = group.to_warps(value, missing), group.to_warps(sources)
    if lanes.ndim == 3 and lanes.shape[-1] == 1 and (lanes == lanes[0]).all():
        return group.from_warps(warps.take(lanes[0, :, 0], axis=-2))
    warps, lanes = np.broadcast_arrays(warps, lanes)
    return group.from_warps(np.take_along_axis(warps, lanes, axis=-2))


def shuffle(group: BlockGroup, value: Value, distance: Value, missing: Value = 0) -> Value:
    """For each lane, the value of lane `own ^ distance`, or `missing` if the block has no such thread."""
    return from_lanes(group, value, (group.thread_numbers ^ distance) % WARP, missing)


def _by_lane(group: BlockGroup, fragment: Value) -> Value:
    """The fragment over (..., warp, block, element, lane)."""
    return np.moveaxis(group.to_warps(fragment), (0, -2), (-2, -1))


def _by_thread(group: BlockGroup, by_lane: Value) -> Value:
    return group.from_warps(np.moveaxis(by_lane, (-2, -1), (0, -2)))


def load_matrices(group: BlockGroup, rows: Tracked, count: int, transposed: bool) -> Tracked:
    """The fragments that `ldmatrix` gives, from the `rows` that the lanes have read."""
    lanes, columns = loaded_from(LANE, np.arange(2 * count)[:, None], transposed)
    parts = (part for part in rows if part is not None)  # the values, and their poison if they have any
    return Tracked(*(_by_thread(group, _by_lane(group, part)[..., columns, lanes]) for part in parts))


@cache
def positions(layout: Fragment) -> tuple[Value, Value]:
    """The row and the column of each element of each lane's fragment, as arrays over (element, lane)."""
    return layout.position(LANE, np.arange(layout.size)[:, None])


def _matrix(group: BlockGroup, fragment: Value, layout: Fragment) -> Value:
    """Each warp's whole matrix, put together from its lanes' fragments."""
    by_lane = _by_lane(group, fragment)
    matrix = np.empty((*by_lane.shape[:-2], *layout.shape), fragment.dtype)
    matrix[(..., *positions(layout))] = by_lane
    return matrix


def multiply(
    group: BlockGroup, mma: MatrixInstruction, a: Value, b: Value, product: Callable[..., Value] = np.matmul
) -> Value:
    """The fragments of each warp's product of two matrices."""
    result = product(_matrix(group, a, mma.a), _matrix(group, b, mma.b))
    return _by_thread(group, result[(..., *positions(mma.c))])
