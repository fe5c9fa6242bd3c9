"""Programs whose work depends on their data: ragged rows, an early exit, and a ranking."""

from typing import Any

import numpy as np

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


@wb.program
def spmv(starts: Any, columns: Any, values: Any, x: Any) -> Any:
    """A sparse matrix in CSR form times a vector. Row `i` has the entries `starts[i]` to `starts[i + 1]`."""
    for vector in starts, columns, x:
        require_rank(1, vector)
    require_shape(values, *columns.shape)

    def row(i: Any) -> Any:
        k = wb.axis(starts[i + 1], "k", start=starts[i])
        return wb.sum(values[k] * x[columns[k]], k)

    return wb.compute((starts.shape[0] - 1,), row, name="Y")


@wb.program
def masked_sum(X: Any, lengths: Any) -> Any:
    """The sum of each row's first elements. The mask becomes the loop's bound, so the rest is not read."""
    require_rank(2, X)
    require_shape(lengths, X.shape[0])
    S = np.where(wb.arange(X.shape[1]) < lengths[:, None], X, 0).sum(axis=1)
    return S


@wb.program
def top_logits(X: Any, *, k: int = 50) -> Any:
    """The `k` largest of each row and their positions, as for sampling a token."""
    require_rank(2, X)
    values, positions = wb.top_k(X, k)
    return values, positions


@wb.program
def mandelbrot(real: Any, imaginary: Any, *, limit: int = 1000) -> Any:
    """For each point c of a grid, the steps of `z = z * z + c` until |z| > 2, or else `limit`."""
    require_rank(1, real)
    require_rank(1, imaginary)

    def steps(i: Any, j: Any) -> Any:
        def step(state: Any) -> Any:
            x, y, count = state
            return x * x - y * y + real[j], 2 * x * y + imaginary[i], count + 1

        return wb.iterate(step, (0.0, 0.0, 0), limit, until=lambda z: z[0] * z[0] + z[1] * z[1] > 4)[2]

    return wb.compute((imaginary.shape[0], real.shape[0]), steps, name="N")
