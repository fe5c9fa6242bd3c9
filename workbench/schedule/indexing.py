"""Row-major index arithmetic on expressions, like NumPy's `ravel_multi_index` and `unravel_index`."""

from collections.abc import Sequence

from workbench.arith import simplify
from workbench.ir import ONE, ZERO, Expr


def ravel(indices: Sequence[Expr], extents: Sequence[Expr | int]) -> Expr:
    """The position of a cell in a box of these extents."""
    position = indices[0] if indices else ZERO
    for index, extent in zip(indices[1:], extents[1:]):
        position = position * extent + index
    return position


def unravel(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The indices of the cell at a position. Past the end of the box, the first one passes its extent."""
    indices = []
    for extent in reversed(extents[1:]):
        divisor = ONE if extent is ZERO else extent
        indices.append(simplify(position % divisor))
        position = simplify(position // divisor)
    return [position, *reversed(indices)]
