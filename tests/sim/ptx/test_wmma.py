import ml_dtypes
import numpy as np
import pytest

from tests.support.ptx_runs import fault_of, launch

HEADER = "#include <mma.h>\nusing namespace nvcuda::wmma;\n"
DTYPES = {
    "half": np.float16,
    "__nv_bfloat16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "int": np.int32,
}


@pytest.mark.parametrize(
    ("shape", "inputs", "sums", "orders"),
    [
        ((16, 16, 16), "half", "float", "row col row"),
        ((32, 8, 16), "half", "half", "col row col"),
        ((8, 32, 16), "half", "half", "row col row"),
        ((8, 32, 16), "__nv_bfloat16", "float", "col row row"),
        ((16, 16, 8), "float", "float", "col row col"),
        ((32, 8, 16), "signed char", "int", "row row row"),
        ((8, 32, 16), "unsigned char", "int", "col col col"),
        ((8, 8, 4), "double", "double", "row row col"),
    ],
)
def test_each_warp_multiplies_its_own_tiles(shape, inputs, sums, orders):
    (m, n, k), (of_a, of_b, of_c) = shape, orders.split()
    element = "precision::tf32" if inputs == "float" else inputs
    source = f"""{HEADER} __global__ void k({inputs}* a, {inputs}* b, {sums}* c) {{
        fragment<matrix_a, {m}, {n}, {k}, {element}, {of_a}_major> left;
        fragment<matrix_b, {m}, {n}, {k}, {element}, {of_b}_major> right;
        fragment<accumulator, {m}, {n}, {k}, {sums}> total;
        int start = (blockIdx.x * 2 + threadIdx.y / 2) * 32 * 48;
        load_matrix_sync(left, a + start, 48);
        load_matrix_sync(right, b + start, 48);
        load_matrix_sync(total, c + start, 48, mem_{of_c}_major);
        mma_sync(total, left, right, total);
        for (int i = 0; i < total.num_elements; i++) total.x[i] += total.x[i];
        store_matrix_sync(c + start, total, 48, mem_{of_c}_major);
    }}"""
    numbers = np.random.default_rng(0).integers(0, 7, (3, 4, 32, 48)) - 3 * ("unsigned" not in inputs)
    arrays = [x.astype(DTYPES[name]) for x, name in zip(numbers, (inputs, inputs, sums))]
    launch(source, 2, (16, 4), *arrays)
    a, b, c = (x if order == "row" else x.transpose(0, 2, 1) for x, order in zip(numbers, orders.split()))
    c[:, :m, :n] = 2 * (c[:, :m, :n] + a[:, :m, :k] @ b[:, :k, :n])
    np.testing.assert_array_equal(arrays[2], numbers[2])


THROUGH_SHARED = f"""{HEADER}
__global__ void k(float* x, float* held, int start, int stride, int spread, int waits) {{
    __shared__ alignas(32) float tile[16 * 20];
    fragment<accumulator, 16, 16, 16, float> f;
    load_matrix_sync(f, x + start + spread * threadIdx.x, stride, mem_row_major); //load
    for (int i = 0; i < 8; i++) held[threadIdx.x * 8 + i] = f.x[i];
    store_matrix_sync(tile, f, 20, mem_col_major);
    load_matrix_sync(f, tile, 20, mem_row_major);
    store_matrix_sync(tile, f, 16, mem_row_major);
    if (waits) __syncwarp();
    for (int i = threadIdx.x; i < 256; i += 32) x[i] = tile[i]; //read
}}"""


@pytest.mark.parametrize("stride", [16, 0])
def test_a_warp_needs_no_barrier_between_its_tile_accesses(stride):
    x, held = np.arange(256, dtype=np.float32).reshape(16, 16), np.zeros((32, 8), np.float32)
    tile = x[np.arange(16) * stride // 16]
    launch(THROUGH_SHARED, 1, 32, x, held, 0, stride, 0, 1)
    np.testing.assert_array_equal(x, tile.T)
    np.testing.assert_array_equal(held[13], tile[[3, 3, 11, 11] * 2, [2, 3, 2, 3, 10, 11, 10, 11]])


@pytest.mark.parametrize(
    ("line", "arguments", "words"),
    [
        ("//read", (0, 16, 0, 0), "race on shared tile"),
        ("//load", (2, 16, 0, 1), "x[2], which is not on a 16-byte boundary"),
        ("//load", (0, 18, 0, 1), "stride of 18 elements"),
        ("//load", (0, 16, 8, 1), "thread (1, 0, 0) of block (0, 0, 0) gives wmma an address other"),
        ("//load", (8, 16, 0, 1), "out of bounds"),
    ],
)
def test_misused_tiles_are_faults(line, arguments, words):
    x, held = np.zeros((2, 256), np.float32)
    assert words in str(fault_of(THROUGH_SHARED.replace(line, "// here"), 1, 32, x, held, *arguments))
