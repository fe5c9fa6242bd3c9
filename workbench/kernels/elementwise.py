"""Kernels in which each result depends on one or a few elements. Memory bandwidth is their limit."""

from typing import Any

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


def one_vector_per_thread(s: Any, loop: str) -> Any:
    """Each thread moves 16 bytes, and neighbouring threads move neighbouring bytes."""
    return (
        s.split(loop, 4, into=("vector", "lane"))
        .split("vector", 256, into=("block", "thread"))
        .bind("block", "blockIdx.x")
        .bind("thread", "threadIdx.x")
        .vectorize("lane")
    )


@wb.program
def saxpy(a: Any, X: Any, Y: Any) -> Any:
    require_rank(0, a)
    require_shape(Y, *X.shape)
    require_rank(1, X)
    Z = a * X + Y
    return Z


def saxpy_schedule(s: Any) -> Any:
    return one_vector_per_thread(s, "i")


@wb.program
def bias_gelu(X: Any, bias: Any) -> Any:
    require_rank(2, X)
    require_shape(bias, X.shape[-1])
    H = X + bias
    Y = 0.5 * H * (1 + wb.erf(H * 0.5**0.5))
    return Y


def bias_gelu_schedule(s: Any) -> Any:
    return one_vector_per_thread(s.inline("H").fuse("i", "j", into="element"), "element")


@wb.program
def swiglu(gate: Any, up: Any) -> Any:
    require_shape(up, *gate.shape)
    require_rank(2, gate)
    Y = gate * wb.sigmoid(gate) * up
    return Y


@wb.program
def embedding(table: Any, ids: Any) -> Any:
    require_rank(2, table)
    require_rank(1, ids)
    Y = table[ids]
    return Y


def flat_schedule(s: Any) -> Any:
    """Fuse the two loops before splitting, so that no threads idle at the end of each row."""
    return one_vector_per_thread(s.fuse("i", "j", into="element"), "element")


@wb.program
def transpose(A: Any) -> Any:
    require_rank(2, A)
    T = A.T
    return T


def transpose_schedule(s: Any) -> Any:
    """Read a tile along A's rows and write it along T's. The padding spreads its columns over the banks."""
    return (
        s.split("i", 32, into=("bi", "i"))
        .split("i", 16, into=("i", "ti"))
        .split("j", 32, into=("bj", "j"))
        .split("j", 4, into=("tj", "lane"))
        .reorder("bi", "bj", "i", "ti", "tj", "lane")
        .fuse("bi", "bj", into="block")
        .bind("block", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
        .unroll("i")
        .vectorize("lane")
        .stage("A", "shared", at="block", pad=1)
    )


@wb.program
def stencil(U: Any) -> Any:
    """The five-point Laplacian, with zeros beyond the edges."""
    rows, columns = U.shape

    def at(i: Any, j: Any) -> Any:
        return wb.where((i >= 0) & (i < rows) & (j >= 0) & (j < columns), U[i, j], 0)

    def laplacian(i: Any, j: Any) -> Any:
        # Differences of near numbers are exact. A sum of the neighbours would round at their full size.
        u = U[i, j]
        return (at(i - 1, j) - u) + (at(i + 1, j) - u) + (at(i, j - 1) - u) + (at(i, j + 1) - u)

    return wb.compute(U.shape, laplacian, name="V")


def stencil_schedule(s: Any) -> Any:
    """A thread takes 4 x 4 results, so most of their neighbours are already in its registers."""
    return (
        s.split("i", 4, into=("bi", "i"))
        .split("j", 4, into=("j", "lane"))
        .split("j", 128, into=("bj", "thread"))
        .reorder("bi", "bj", "thread", "i", "lane")
        .fuse("bi", "bj", into="block")
        .bind("block", "blockIdx.x")
        .bind("thread", "threadIdx.x")
        .vectorize("lane")
        .stage("U", "local", at="thread", width=4)
    )
