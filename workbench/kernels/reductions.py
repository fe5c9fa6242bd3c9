"""Sums, and kernels that reduce each row and then use the result along that row."""

from typing import Any

import numpy as np

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


def across_threads(s: Any, tensor: str, loop: str) -> Any:
    """Spread a loop over 256 threads, in vectors of 4. A reduction's partial results combine at the end."""
    return (
        s.split(f"{tensor}.{loop}", 4, into=("step", "lane"))
        .split(f"{tensor}.step", 256, into=("step", "thread"))
        .bind(f"{tensor}.thread", "threadIdx.x")
        .vectorize(f"{tensor}.lane")
    )


def block_per_row(s: Any, output: str, reductions: str) -> Any:
    """Compute the `reductions`, named by a letter each, inside the output's loop over rows: one launch."""
    s = s.bind(f"{output}.i", "blockIdx.x")
    for tensor in reductions:
        s = across_threads(s.compute_at(tensor, f"{output}.i"), tensor, "k")
    return s


@wb.program
def row_sum(X: Any) -> Any:
    require_rank(2, X)
    S = X.sum(axis=1)
    return S


def row_sum_schedule(s: Any) -> Any:
    return across_threads(s.bind("i", "blockIdx.x"), "S", "k")


@wb.program
def column_sum(X: Any) -> Any:
    """`X.sum(axis=0)`, written by element so that the loop over columns is `j` and not `i`."""
    k = wb.axis(X.shape[0], "k")
    return wb.compute(X.shape[1:], lambda j: wb.sum(X[k, j], k), name="S")


def column_sum_schedule(s: Any) -> Any:
    """A warp reads along a row. 8 warps share a column's rows, and so do 16 blocks (split-K)."""
    return (
        s.split("j", 4, into=("j", "lane"))
        .split("j", 32, into=("block", "thread"))
        .split("k", 8, into=("k", "warp"))
        .split("k", 16, into=("step", "part"))
        .reorder("block", "part", "thread", "warp", "step", "lane")
        .bind("block", "blockIdx.x")
        .bind("part", "blockIdx.y")
        .bind("thread", "threadIdx.x")
        .bind("warp", "threadIdx.y")
        .vectorize("lane")
    )


@wb.program
def full_sum(X: Any) -> Any:
    require_rank(1, X)
    S = X.sum()
    return S


def full_sum_schedule(s: Any) -> Any:
    """A fixed grid strides over the array, and a second, small launch adds up the blocks' sums."""
    return s.split("k", 4, into=("k", "lane")).grid_stride("k", blocks=1024, threads=256).vectorize("lane")


@wb.program
def softmax(X: Any) -> Any:
    require_rank(2, X)
    M = X.max(axis=1)
    # The first exponential is written on X.T so that it differs from the second. Two equal expressions would
    # become one more tensor, and every schedule would have to inline that.
    S = np.exp(X.T - M).sum(axis=0)
    Y = np.exp(X - M[:, None]) * (1 / S[:, None])
    return Y


def softmax_schedule(s: Any) -> Any:
    """One block per row. All three passes split the row alike, so a thread keeps its part in registers."""
    return across_threads(block_per_row(s, "Y", "MS"), "Y", "j").stage("X", "local", at="Y.i")


@wb.program
def layer_norm(X: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
    """`(X - mean) / sqrt(variance + eps) * weight + bias` along each row, accurate also far from zero."""
    require_shape(weight, X.shape[-1])
    require_shape(bias, X.shape[-1])
    rows, columns = X.shape
    k = wb.axis(columns, "k")
    # In a row far from zero, the mean's rounding error would swamp the deviations. So the mean gets more
    # digits than X: from a wider type, or, for float64, from a second pass over what the first left.
    wide = "float64" if X.dtype == "float32" else X.dtype
    M = wb.compute((rows,), lambda i: wb.sum(X[i, k].astype(wide), k) / columns, name="M")
    if X.dtype == "float64":
        E = wb.compute((rows,), lambda i: wb.sum(X[i, k] - M[i], k) / columns, name="E")

    def deviation(i: Any, j: Any) -> Any:
        if X.dtype == "float32":
            rounded = M[i].astype("float32")
            return X[i, j] - rounded - (M[i] - rounded).astype("float32")
        return X[i, j] - M[i] - E[i] if X.dtype == "float64" else X[i, j] - M[i]

    R = wb.compute((rows,), lambda i: wb.rsqrt(wb.sum(deviation(i, k) ** 2, k) / columns + eps), name="R")
    return wb.compute(X.shape, lambda i, j: deviation(i, j) * R[i] * weight[j] + bias[j], name="Y")


def layer_norm_schedule(s: Any) -> Any:
    reductions = "MER" if any(loop.name == "E.k" for loop in s.loops) else "MR"
    return across_threads(block_per_row(s, "Y", reductions), "Y", "j").stage("X", "local", at="Y.i")


@wb.program
def plain_layer_norm(X: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
    """As one would write it in NumPy, with a mean in the type of the data."""
    require_shape(weight, X.shape[-1])
    require_shape(bias, X.shape[-1])
    require_rank(2, X)
    Y = (X - X.mean(axis=1, keepdims=True)) / np.sqrt(X.var(axis=1, keepdims=True) + eps) * weight + bias
    return Y


@wb.program
def rms_norm(X: Any, residual: Any, weight: Any, *, eps: float = 1e-6) -> Any:
    """Returns the normalised `X + residual`, and that sum itself for the next layer."""
    require_shape(residual, *X.shape)
    require_shape(weight, X.shape[-1])
    require_rank(2, X)
    H = X + residual
    R = wb.rsqrt((H**2).sum(axis=1) / X.shape[1] + eps)
    Y = H * R[:, None] * weight
    return Y, H


def rms_norm_schedule(s: Any) -> Any:
    s = across_threads(block_per_row(s.inline("H"), "Y", "R"), "Y", "j")
    return s.stage("X", "local", at="Y.i").stage("residual", "local", at="Y.i")


@wb.program
def cross_entropy(logits: Any, labels: Any, *, ignore_index: int = -100) -> Any:
    """Each row's loss. As in PyTorch, it is 0 for a row whose label is `ignore_index`."""
    require_shape(labels, logits.shape[0])
    require_rank(2, logits)
    M = logits.max(axis=1)
    S = np.exp(logits - M[:, None]).sum(axis=1)

    def loss(i: Any) -> Any:  # by element, as NumPy would look up an ignored label too
        # The two large numbers cancel first. Added to either of them, the logarithm would be rounded away.
        return wb.where(labels[i] == ignore_index, 0, wb.log(S[i]) + (M[i] - logits[i, labels[i]]))

    return wb.compute(labels.shape, loss, name="L")


def cross_entropy_schedule(s: Any) -> Any:
    """A block reduces each row twice. The row is not staged, as the second pass finds it in the cache."""
    return block_per_row(s, "L", "MS")
