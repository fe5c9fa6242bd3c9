"""The Triton kernels of triton_check.py. It runs in an interpreter that has Triton, and needs no GPU.

It reads a JSON list of requests from its standard input, and prints each one's PTX and launch as JSON.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def by_pointers(
    A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TA: tl.constexpr, TB: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """Triton computes every shared address here, so this tests `wgmma` apart from tensor copies."""
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    j = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), C.dtype.element_ty)
    for start in range(0, K, BK):
        across, down = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        a = tl.load(A + (across * M + i if TA else i * K + across), (i < M) & (across < K), 0.0)
        b = tl.load(B + (j * K + down if TB else down * N + j), (j < N) & (down < K), 0.0)
        if RELU:  # which puts A in registers
            a = tl.where(a > 0, a, tl.zeros_like(a))
        total = tl.dot(a, b, total, out_dtype=C.dtype.element_ty)
    tl.store(C + i * N + j, total, (i < M) & (j < N))


@triton.jit
def _tile(A, B, C, i, j, K, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr, RELU: tl.constexpr):
    total = tl.zeros(C.block_shape, tl.int32 if C.dtype == tl.int32 else tl.float32)
    for k in range(0, K, BK):
        a = A.load([k, i]).T if TA else A.load([i, k])
        b = B.load([j, k]).T if TB else B.load([k, j])
        if RELU:
            a = tl.where(a > 0, a, tl.zeros_like(a))
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    C.store([i, j], total.to(C.dtype))


@triton.jit
def by_boxes(
    A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TA: tl.constexpr, TB: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    _tile(A, B, C, tl.program_id(0) * BM, tl.program_id(1) * BN, K, BK, TA, TB, RELU)


@triton.jit
def persistent(
    A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TA: tl.constexpr, TB: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, BN)
    tiles = tl.cdiv(M, BM) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _tile(A, B, C, tile // across * BM, tile % across * BN, K, BK, TA, TB, RELU)


@triton.jit
def attention(Q, K, V, Out, keys, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    q = Q.load([tl.program_id(0) * BM, 0])
    most, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    out = tl.zeros((BM, D), tl.float32)
    for start in range(0, keys, BN):
        scores = tl.dot(q, K.load([start, 0]).T) * 0.125
        new = tl.maximum(most, tl.max(scores, 1))
        weights, scale = tl.exp(scores - new[:, None]), tl.exp(most - new)
        most, total = new, total * scale + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), V.load([start, 0]), out * scale[:, None])
    Out.store([tl.program_id(0) * BM, 0], (out / total[:, None]).to(q.dtype))


@triton.jit
def move_box(Tensor, Dense, c0, c1, c2, c3, c4, SIZE: tl.constexpr, RANK: tl.constexpr, LOADS: tl.constexpr):
    """Triton computes the addresses on the dense side, so this tests tensor copies apart from `wgmma`."""
    corner = (c0, c1, c2, c3, c4)[:RANK]
    if LOADS:
        tl.store(Dense + tl.arange(0, SIZE), Tensor.load(corner).reshape(SIZE))
    else:
        Tensor.store(corner, tl.load(Dense + tl.arange(0, SIZE)).reshape(Tensor.block_shape))


@gluon.jit
def _staged(X, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr, TRANSPOSED: gl.constexpr):
    threads: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    i = gl.arange(0, ROWS, gl.SliceLayout(1, threads))[:, None]
    j = gl.arange(0, COLUMNS, gl.SliceLayout(0, threads))[None, :]
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, transposed=TRANSPOSED)
    return gl.allocate_shared_memory(gl.float16, [ROWS, COLUMNS], layout, gl.load(X + i * COLUMNS + j))


@gluon.jit
def with_layouts(
    A, B, C, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr,
    SWIZZLE: gl.constexpr, TA: gl.constexpr, TB: gl.constexpr,
):  # fmt: skip
    """In Gluon, Triton's lower level, a kernel chooses its swizzle."""
    a, b = _staged(A, M, K, SWIZZLE, TA), _staged(B, K, N, SWIZZLE, TB)
    hopper.fence_async_shared()
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    total = hopper.warpgroup_mma(a, b, gl.zeros((M, N), gl.float32, fragments), use_acc=False)
    i = gl.arange(0, M, gl.SliceLayout(1, fragments))[:, None]
    gl.store(C + i * N + gl.arange(0, N, gl.SliceLayout(0, fragments))[None, :], total)


@gluon.jit
def _produce(A, B, a, b, full, empty, K, STAGES: gl.constexpr):
    BK: gl.constexpr = A.block_shape[1]
    for step in range(gl.cdiv(K, BK)):
        stage = step % STAGES
        mbarrier.wait(empty.index(stage), step // STAGES % 2 ^ 1)
        mbarrier.expect(full.index(stage), A.block_type.nbytes + B.block_type.nbytes)
        tma.async_load(A, [gl.program_id(0) * A.block_shape[0], step * BK], full.index(stage), a.index(stage))
        tma.async_load(B, [step * BK, gl.program_id(1) * B.block_shape[1]], full.index(stage), b.index(stage))


@gluon.jit
def _consume(C, a, b, full, empty, K, STAGES: gl.constexpr):
    BM: gl.constexpr = C.block_shape[0]
    BN: gl.constexpr = C.block_shape[1]
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BN, 16])
    total = hopper.warpgroup_mma_init(gl.zeros((BM, BN), gl.float32, fragments))
    for step in range(gl.cdiv(K, a.shape[2])):
        mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
        total = hopper.warpgroup_mma(a.index(step % STAGES), b.index(step % STAGES), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > 0)
    result = hopper.warpgroup_mma_wait(0, deps=(total,))
    c = gl.allocate_shared_memory(C.dtype, C.block_shape, C.layout, result.to(C.dtype))
    hopper.fence_async_shared()
    tma.async_store(C, [gl.program_id(0) * BM, gl.program_id(1) * BN], c)
    tma.store_wait(0)


@gluon.jit
def with_producer(A, B, C, M, N, K, STAGES: gl.constexpr):
    """One warp fills the stages, and the others multiply."""
    a = gl.allocate_shared_memory(A.dtype, [STAGES, A.block_shape[0], A.block_shape[1]], A.layout)
    b = gl.allocate_shared_memory(B.dtype, [STAGES, B.block_shape[0], B.block_shape[1]], B.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (C, a, b, full, empty, K, STAGES)), (_produce, (A, B, a, b, full, empty, K, STAGES))],
        [1],
        [24],
    )


def compiled(kernel, types, constants, aligned, capability, options):
    """`aligned` has the positions of the arguments that are multiples of 16."""
    function = globals()[kernel]
    signature = dict(zip(function.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    hints = {(position,): [["tt.divisibility", 16]] for position in aligned}
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)
    try:
        result = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    except (RuntimeError, triton.CompilationError) as error:
        return {"error": str(error).splitlines()[-1]}
    launch = result.metadata
    return {
        "ptx": result.asm["ptx"],
        "shared": launch.shared,
        "warps": launch.num_warps,
        "maps": getattr(launch, "tensordesc_meta", None) or [],
    }


if __name__ == "__main__":
    print(json.dumps([compiled(**request) for request in json.load(sys.stdin)]))
