"""The product of a `wgmma`: from the fragments of a warpgroup's four warps to matrices, and back.

A warpgroup's fragment is an array over (element, thread, block), and a matrix one over (block, row, column).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from workbench.ir.matrix_instructions import Fragment, MatrixInstruction
from workbench.sim.lanes import Mask, Tracked, Value, settled
from workbench.sim.sanitizer.warpgroups import SharedOperand, WarpgroupProducts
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


def _as_matrix(fragment: Sequence[Value], layout: Fragment) -> Tracked:
    """The matrix that a warpgroup holds in its registers, from their values and any poison."""
    return Tracked(*(part.reshape(-1, part.shape[-1]).T.take(_holders(layout), axis=1) for part in fragment))


def _product(a: Tracked, b: Tracked, layout: Fragment, blocks: Mask) -> Tracked:
    """A product's fragment, with zeros outside `blocks`. `a` is over (block, m, k), `b` (block, n, k)."""
    parts = [a.value @ b.value.mT]
    if a.poison is not None or b.poison is not None:
        of_a, of_b = (np.zeros(x.value.shape, np.int64) if x.poison is None else x.poison for x in (a, b))
        parts.append(poison_of_product(of_a, of_b.mT))
    fragments = (part.reshape(len(part), -1).T[_cells(layout)] for part in parts)
    return Tracked(*(part if blocks is True else np.where(blocks, part, 0) for part in fragments))


def products(
    in_flight: WarpgroupProducts,
    site: int,
    mma: MatrixInstruction,
    a: Tracked | SharedOperand,
    b: Tracked | SharedOperand,
    mask: Mask,
    as_numbers: Callable[[Value, Fragment], Value],
) -> Iterator[tuple[slice, Tracked]]:
    """For each warpgroup in the mask, its threads' numbers and their fragments of `a @ b`.

    An operand in registers has its elements as floats. `as_numbers` makes those of the bits in shared memory.
    """
    group = in_flight.group
    active = group.to_warpgroups(mask, False)[:, 0]
    fragments = (
        [group.to_warpgroups(part) for part in a if part is not None] if isinstance(a, Tracked) else []
    )

    def matrix(operand: Tracked | SharedOperand, is_a: bool, warpgroup: int, blocks: Mask) -> Tracked:
        if isinstance(operand, Tracked):
            return _as_matrix([part[:, warpgroup] for part in fragments], mma.a)
        layout, extent = (mma.a, _WARPS * mma.shape[0]) if is_a else (mma.b, mma.shape[1])
        bits, poison = in_flight.read_operand(
            site, operand, extent, layout.bits // 8, is_a, warpgroup, blocks
        )
        return Tracked(as_numbers(bits, layout), poison)

    for warpgroup in np.flatnonzero(active.any(-1)).tolist():
        blocks, threads = (
            settled(active[warpgroup]),
            slice(warpgroup * WARPGROUP, (warpgroup + 1) * WARPGROUP),
        )
        yield (
            threads,
            _product(matrix(a, True, warpgroup, blocks), matrix(b, False, warpgroup, blocks), mma.d, blocks),
        )
