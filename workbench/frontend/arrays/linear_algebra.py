"""Linear algebra that is made of other operations on whole arrays."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from workbench.frontend.arrays import shapes
from workbench.frontend.arrays.creation import eye
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.operands import as_tensor
from workbench.frontend.arrays.views import broadcast_to, moveaxis, reshaped, with_rank
from workbench.ir import ONE, const

implements(np.linalg.diagonal)(lambda x, /, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype))


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = moveaxis(as_tensor(a), axisa, -1), moveaxis(as_tensor(b), axisb, -1)
    for operand in (a, b):
        shapes.same_extent(operand.extents[-1], const(3), "take np.cross of", a.extents, b.extents)
    return np.stack(
        [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc
    )


implements(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: _cross(x1, x2, axis=axis))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks = reshaped(a, [n for extent in a.extents for n in (extent, ONE)])
    within = reshaped(b, [n for extent in b.extents for n in (ONE, extent)])
    return reshaped(blocks * within, [shapes.product(pair) for pair in zip(a.extents, b.extents)]).copy()


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    a, n = as_tensor(a), operator.index(n)
    if n < 0 or a.ndim < 2:
        raise unsupported("this np.linalg.matrix_power", "it takes matrices, and an exponent of at least 0")
    size = shapes.same_extent(a.extents[-2], a.extents[-1], "take a power of", a.extents)
    if n == 0:
        return broadcast_to(eye(size, dtype=a.dtype), a.extents).copy()
    squares = [a]
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    return reduce(operator.matmul, [square for bit, square in enumerate(squares) if n >> bit & 1])
