"""ldmatrix and mma.sync, against products that NumPy computes."""

import numpy as np
import pytest

from tests.support.host_kernels import kernel, local, on_host_and_gpu, shared, thread
from workbench import ir
from workbench.cuda import compile_source, render
from workbench.ir import FLOAT32, Allocate, Barrier, Copy, LoadMatrix, Store, buffer

lane, n = thread(32), ir.variable("n", 0, 4)


def warp_product(dtype):
    """One warp multiplies 16 x 16 by 16 x 8, both row-major."""
    A, B, C = buffer("A", dtype, [16, 16]), buffer("B", dtype, [16, 8]), buffer("C", FLOAT32, [16, 8])
    A_tile, B_tile = shared("A_tile", dtype, 16, 16), shared("B_tile", dtype, 16, 8)
    a, b, c = local("a", dtype, 8), local("b", dtype, 4), local("c", FLOAT32, 4)
    cell = C[lane // 4 + n // 2 * 8, lane % 4 * 2 + n % 2]
    return kernel(
        [A, B, C],
        *map(Allocate, (A_tile, B_tile, a, b, c)),
        Copy(A_tile[lane // 2, lane % 2 * 8], A[lane // 2, lane % 2 * 8], 8, asynchronous=True),
        Copy(B_tile[lane // 2, lane % 2 * 4], B[lane // 2, lane % 2 * 4], 4, asynchronous=True),
        ir.CommitCopies(),
        ir.WaitCopies(0),
        Barrier(),
        LoadMatrix(a[0], A_tile[lane % 16, lane // 16 * 8], 4),
        LoadMatrix(b[0], B_tile[lane % 16, 0], 2, transposed=True),
        ir.loop(n, Store(c[n], cell), kind="unrolled"),
        ir.MatrixMultiply(c[0], a[0], b[0]),
        ir.loop(n, Store(cell, c[n]), kind="unrolled"),
        threads=32,
    )


@on_host_and_gpu
@pytest.mark.parametrize("dtype", [ir.FLOAT16, ir.BFLOAT16], ids=str)
def test_a_warp_adds_a_product_to_its_accumulator(dtype, run):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((16, 16), (16, 8), (16, 8)))
    result = run(warp_product(dtype), A=a.astype(dtype.numpy), B=b.astype(dtype.numpy), C=c)
    np.testing.assert_array_equal(result["C"], a @ b + c)


@pytest.mark.parametrize(("dtype", "suffix"), [(ir.FLOAT16, "f16"), (ir.BFLOAT16, "bf16")], ids=str)
def test_fragments_go_from_ldmatrix_to_mma_in_registers(dtype, suffix):
    compiled = compile_source(render(warp_product(dtype)).text, "sm_80")
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{suffix}.{suffix}.f32" in compiled.ptx
    assert compiled.local_bytes == 0 and "prmt" not in compiled.ptx and ".reg .b16" not in compiled.ptx


def matrix_loads():
    A, tile = buffer("A", ir.FLOAT16, [32, 8]), shared("tile", ir.FLOAT16, 32, 8)
    outputs, body = [], [Allocate(tile), Copy(tile[lane, 0], A[lane, 0], 8), Barrier()]
    for count in (1, 2, 4):
        for transposed in (False, True):
            held = local("held", ir.FLOAT16, 2 * count)
            outputs.append(buffer(f"out_{count}_{transposed}", ir.FLOAT16, [32, 2 * count]))
            body += [Allocate(held), LoadMatrix(held[0], tile[lane, 0], count, transposed)]
            body.append(Copy(outputs[-1][lane, 0], held[0], 2 * count))
    return kernel([A, *outputs], *body, threads=32)


@on_host_and_gpu
def test_each_four_lanes_get_a_row_or_a_column_of_each_matrix(run):
    matrices = np.arange(256, dtype=np.float16).reshape(4, 8, 8)
    result = run(matrix_loads(), A=matrices.reshape(32, 8))
    for count in (1, 2, 4):
        loaded = {
            flag: result[f"out_{count}_{flag}"].reshape(32, count, 2).swapaxes(0, 1) for flag in (False, True)
        }
        np.testing.assert_array_equal(loaded[False].reshape(count, 8, 8), matrices[:count])
        np.testing.assert_array_equal(loaded[True].reshape(count, 8, 8), matrices[:count].swapaxes(1, 2))


def test_every_form_of_ldmatrix_compiles():
    ptx = compile_source(render(matrix_loads()).text, "sm_80").ptx
    assert all(f"m8n8.x{count}{trans}.shared.b16" in ptx for count in (1, 2, 4) for trans in ("", ".trans"))
