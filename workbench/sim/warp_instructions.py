"""What the lanes of a warp compute together: shuffles, and the moves and products of matrices.

A fragment is an array over (element, ..., z, y, x, block). Its layout comes from ir/matrix_instructions.py.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from workbench.ir.matrix_instructions import MATRIX_ROW, Fragment, MatrixInstruction, loaded_from
from workbench.sim.lanes import BlockGroup, Tracked, Value, merged_poison
from workbench.targets import WARP

LANE = np.arange(WARP)
_TF32_BITS = np.uint32(0xFFFFE000)  # tensor cores ignore the rest of a float32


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
    """The fragment over (..., warp, block, element * 32 + lane)."""
    warps = group.to_warps(fragment)
    by_lane = warps.transpose(*range(1, warps.ndim - 2), -1, 0, -2)
    return by_lane.reshape(*by_lane.shape[:-2], -1)


def _by_thread(group: BlockGroup, cells: Value, places: Value) -> Value:
    """A fragment, from each warp's cells along a last axis. `places` picks one for each (element, lane)."""
    by_lane = cells.take(places, axis=-1)
    return group.from_warps(by_lane.transpose(-2, *range(by_lane.ndim - 3), -1, -3).copy())


def _moved(group: BlockGroup, fragment: Tracked, places: Value) -> Tracked:
    """The fragment that has at each (element, lane) what this one has at that place of `_by_lane`."""
    parts = (part for part in fragment if part is not None)  # the values, and their poison if they have any
    return Tracked(*(_by_thread(group, _by_lane(group, part), places) for part in parts))


@cache
def _places_in_rows(count: int, transposed: bool, run: int = 2) -> Value:
    lanes, columns = loaded_from(LANE, np.arange(run * count)[:, None], transposed, run)
    return columns * WARP + lanes


def load_matrices(group: BlockGroup, rows: Tracked, count: int, transposed: bool) -> Tracked:
    """The fragments that `ldmatrix` gives, from the `rows` that the lanes have read."""
    return _moved(group, rows, _places_in_rows(count, transposed, len(rows.value) // 4))


def store_matrices(group: BlockGroup, fragments: Tracked, count: int, transposed: bool) -> Tracked:
    """The inverse of `load_matrices`: the rows that the first 8 * `count` lanes write in `stmatrix`."""
    places = np.zeros((MATRIX_ROW, WARP), np.intp)
    places.put(_places_in_rows(count, transposed), np.arange(2 * count * WARP))
    return _moved(group, fragments, places)


@cache
def positions(layout: Fragment) -> tuple[Value, Value]:
    """The row and the column of each element of each lane's fragment, as arrays over (element, lane)."""
    return layout.position(LANE, np.arange(layout.size)[:, None])


@cache
def _cells(layout: Fragment) -> Value:
    """Like `positions`, but it numbers the matrix's cells row by row."""
    rows, columns = positions(layout)
    return rows * layout.shape[1] + columns


@cache
def _holders(layout: Fragment) -> Value:
    """The inverse of `_cells`: for each cell of each matrix, its place in `_by_lane`."""
    return np.argsort(_cells(layout), axis=None).reshape(layout.matrices, *layout.shape)


def rearranged(group: BlockGroup, fragment: Tracked, old: Fragment, new: Fragment) -> Tracked:
    """The same matrix in another layout."""
    if old is new or np.array_equal(_cells(old), _cells(new)):
        return fragment
    return _moved(group, fragment, _holders(old).take(_cells(new)))


def _multiply(
    group: BlockGroup, mma: MatrixInstruction, a: Value, b: Value, product: Callable[..., Value]
) -> Value:
    result = product(*(_by_lane(group, x).take(_holders(of), axis=-1) for x, of in ((a, mma.a), (b, mma.b))))
    return _by_thread(group, result.reshape(*result.shape[:-3], -1), _cells(mma.d))


def as_multiplied(value: Value, operand: Fragment) -> Value:
    """An input's elements as the tensor cores take them, in floats that hold their products exactly."""
    if operand.type == "tf32":
        return (value.view(np.uint32) & _TF32_BITS).view(np.float32)
    return value.astype(np.float32)


def poison_of_product(a: Value, b: Value) -> Value:
    return np.maximum(a.max(-1, keepdims=True), b.max(-2, keepdims=True))


def multiply_add(
    group: BlockGroup,
    mma: MatrixInstruction,
    a: Tracked,
    b: Tracked,
    c: Tracked,
    product: Callable[..., Value] = np.matmul,
) -> Tracked:
    """The fragments of each warp's `a @ b + c`. A poisoned row of a, or column of b, poisons only its own."""
    c, poison = rearranged(group, c, mma.c, mma.d), None
    if a.poison is not None or b.poison is not None:
        of_a, of_b = (np.zeros(x.value.shape, np.int64) if x.poison is None else x.poison for x in (a, b))
        poison = _multiply(group, mma, of_a, of_b, poison_of_product)
    return Tracked(
        c.value + _multiply(group, mma, a.value, b.value, product), merged_poison(c.poison, poison)
    )
