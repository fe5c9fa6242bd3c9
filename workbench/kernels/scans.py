"""Scans: each result depends on all the elements before it."""

from typing import Any

import numpy as np

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


@wb.program
def row_cumsum(X: Any) -> Any:
    require_rank(2, X)
    S = np.cumsum(X, axis=1)
    return S


@wb.program
def column_cumsum(X: Any) -> Any:
    require_rank(2, X)
    S = np.cumsum(X, axis=0)
    return S


@wb.program
def full_cumsum(X: Any) -> Any:
    require_rank(1, X)
    S = np.cumsum(X)
    return S


@wb.program
def linear_recurrence(A: Any, B: Any) -> Any:
    """`H[t] = A[t] * H[t - 1] + B[t]` along each row, from zero, as in a state-space model."""
    require_rank(2, A)
    require_shape(B, *A.shape)

    def compose(first: Any, then: Any) -> Any:  # two steps h -> a * h + b make one such step
        return first[0] * then[0], first[1] * then[0] + then[1]

    H = wb.scan(compose, (A, B), axis=1)[1]
    return H
