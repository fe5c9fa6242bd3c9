"""Matrix products and convolution. They reuse each element often, so once tiled they are compute-bound."""

from typing import Any

import numpy as np

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


def _product(A: Any, B: Any) -> Any:
    """`A @ B`, except that integers are added up in 64 bits, where `@` would wrap in their own type."""
    require_shape(B, A.shape[-1], B.shape[-1])
    require_rank(2, A)
    has_integers = A.dtype.kind in "biu" or B.dtype.kind in "biu"
    return (A[:, :, None] * B).sum(axis=1) if has_integers else A @ B


@wb.program
def matmul(A: Any, B: Any) -> Any:
    C = _product(A, B)
    return C


def matmul_schedule(s: Any) -> Any:
    """A block takes 128 x 128 results and a thread 8 x 8, so 16 loads from shared memory feed 64 products."""
    return (
        s.split("i", 128, into=("bi", "i"))
        .split("i", 16, into=("i", "ti"))
        .split("j", 128, into=("bj", "j"))
        .split("j", 4, into=("j", "lane"))
        .split("j", 16, into=("j", "tj"))  # a thread's two vectors lie 64 apart: a warp's are then contiguous
        .split("k", 8, into=("step", "k"))
        .split("k", 4, into=("group", "k"))
        .reorder("bi", "bj", "ti", "tj", "step", "group", "k", "i", "j", "lane")
        .bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
        .unroll("group")
        .stage("C", "local", at="tj")
        .stage("A", "shared", at="step", swizzle=True)
        .stage("B", "shared", at="step")
        .stage("A", "local", at="group")
        .stage("B", "local", at="k")
        .min_blocks(2)  # one block computes while the other waits for its tiles
    )


@wb.program
def matmul_bias_relu(A: Any, B: Any, bias: Any) -> Any:
    """A dense layer. With float16 or bfloat16 inputs it runs on tensor cores."""
    C = _product(A, B)
    require_shape(bias, B.shape[-1])
    Y = np.maximum(C + bias, 0)
    return Y


def matmul_bias_relu_schedule(s: Any) -> Any:
    """Four warps each take 64 x 64 results, with a three-stage software pipeline. Needs sm_80."""
    s = s.inline("C").split("k", 32, into=("step", "k")).split("k", 16, into=("group", "k"))
    for loop in "ij":
        s = (
            s.split(loop, 128, into=(f"b{loop}", loop))
            .split(loop, 64, into=(f"warp_{loop}", loop))
            .split(loop, 16, into=(f"fragment_{loop}", loop))
        )
    return (
        s.reorder("bi", "bj", "warp_i", "warp_j", "step", "group", "fragment_i", "fragment_j", "i", "j", "k")
        .bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("warp_i", "threadIdx.z")
        .bind("warp_j", "threadIdx.y")
        .unroll("group")
        .tensorize("i", "j", "k")
        .stage("A", "shared", at="step", swizzle=True, buffers=3)
        .stage("B", "shared", at="step", swizzle=True, buffers=3)
        .stage("Y", "shared", at="bj", pad=8)
    )


@wb.program
def conv2d(X: Any, W: Any) -> Any:
    """Images [n, c, y, x] with filters [f, c, r, s], padded with zeros to keep their size."""
    require_shape(W, W.shape[0], X.shape[1], *W.shape[2:])
    images, channels, height, width = X.shape
    filters, _, rows, columns = W.shape
    c, r, s = wb.axis(channels, "c"), wb.axis(rows, "r"), wb.axis(columns, "s")

    def term(n: Any, f: Any, y: Any, x: Any) -> Any:
        pixel = wb.where((y >= 0) & (y < height) & (x >= 0) & (x < width), X[n, c, y, x], 0)
        return pixel * W[f, c, r, s]

    return wb.compute(
        (images, filters, height, width),
        lambda n, f, y, x: wb.sum(term(n, f, y + r - rows // 2, x + s - columns // 2), c, r, s),
        name="Y",
    )


def conv2d_schedule(s: Any) -> Any:
    """A block takes 32 filters on 4 x 32 pixels, and a thread a column of 4 pixels for 8 of the filters."""
    return (
        s.split("f", 32, into=("bf", "f"))
        .split("f", 8, into=("tf", "f"))
        .split("y", 4, into=("by", "y"))
        .split("x", 32, into=("bx", "tx"))
        .split("c", 4, into=("step", "c"))
        .reorder("n", "bf", "by", "bx", "tf", "tx", "step", "c", "r", "s", "f", "y")
        .fuse("n", "bf", "by", "bx", into="block")
        .bind("block", "blockIdx.x")
        .bind("tf", "threadIdx.y")
        .bind("tx", "threadIdx.x")
        .unroll("r")
        .unroll("s")
        .stage("X", "shared", at="step")
        .stage("W", "shared", at="step")
    )
