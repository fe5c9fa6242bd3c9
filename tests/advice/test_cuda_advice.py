"""Advice on hand-written kernels, tested by following it: each flawed kernel has a twin that does."""

from typing import NamedTuple

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build
from workbench.targets import A100, RTX4090

LARGE, SMALL = 4096, 64  # the side `n` of the arrays, to profile and to simulate. They have N = n * n cells.
INDEX = "int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"
PLACE = "int x = threadIdx.x, y = threadIdx.y, r = blockIdx.y * blockDim.y + y, c = i;"


class Launch(NamedTuple):
    body: str
    block: object = 256
    grid: object = None  # a function of n. The default has a thread for each cell.
    head: str = ""
    types: tuple = ("float", "float")  # of the inputs A and W, and of the output B
    dtypes: tuple = ("float32", "float32")
    repeats: int = 1  # of each of A's values
    target: object = A100
    shared: int = 0

    def source(self, n=LARGE):
        given, made = self.types
        kernel = f"__global__ void k(const {given}* A, const {given}* W, {made}* B)"
        return f"const int n = {n}, N = n * n; {self.head}\n{kernel} {{\n{INDEX} {PLACE}\n{self.body}\n}}"

    def kernel(self, n=LARGE):
        if self.grid:
            grid = self.grid(n)
        elif isinstance(self.block, int):
            grid = -(-n * n // self.block)
        else:
            grid = tuple(-(-n // size) for size in self.block)
        return build(self.source(n), grid, self.block, self.target, shared=self.shared)

    @property
    def specs(self):
        given = wb.spec((LARGE**2, self.repeats), self.dtypes[0])
        return given, given, wb.spec(LARGE**2, self.dtypes[1])

    def profile(self):
        return self.kernel().profile(*self.specs)

    def result(self):
        values = np.random.default_rng(0).random((2, SMALL**2, 1)).repeat(self.repeats, -1)
        a, w = (values * (1 if "float" in self.dtypes[0] else 256)).astype(self.dtypes[0])
        b = np.zeros(SMALL**2, self.dtypes[1])
        self.kernel(SMALL).simulate(a, w, b)
        return b

    def edited(self, old, new, **changes):
        assert old in self.body
        return self._replace(body=self.body.replace(old, new), **changes)


COPY = Launch("if (i < N) B[i] = 2 * A[i]; // here")
COLUMNS = Launch("B[c * n + r] = 2 * A[c * n + r]; // here", (32, 32))
ROWS = Launch("B[r * n + c] = 2 * A[r * n + c];", (32, 32))
SWAPPED = COLUMNS.edited(
    "B[",
    "c = blockIdx.x * 8 + y, r = blockIdx.y * 32 + x; B[",
    block=(32, 8),
    grid=lambda n: (n // 8, n // 32),
)
TRANSPOSE = Launch("B[c * n + r] = A[r * n + c]; // here", (32, 32))
TILED = Launch(
    """__shared__ float tile[32][32];
    tile[y][x] = A[r * n + c];
    __syncthreads();
    B[(c - x + y) * n + r - y + x] = tile[x][y]; // here""",
    (32, 32),
)
PADDED = TILED.edited("[32][32]", "[32][33]")
FLAT_TILE = TILED.edited("[32][32]", "[32 * 33]").edited("[y][x]", "[at(y * 32 + x)]")
FLAT_TILE = FLAT_TILE.edited("[x][y]", "[at(x * 32 + y)]", head="\n#define at(i) (i)")
STRUCTS = Launch(
    "B[i] = 2 * A[i].x; // here",
    head="struct Body { float x, y, z, mass, u, v, w, charge; };",
    types=("Body", "float"),
    repeats=8,
)
ROW_SUMS = Launch(
    "float sum = 0;\nfor (int j = 0; j < 64; j++) sum += A[i * 64 + j]; // here\nB[i] = sum;",
    64,
    lambda n: n * n // 64**2,
)
WARP_SUM = "for (int s = 16; s; s /= 2) sum += __shfl_down_sync(~0u, sum, s);"
ROW_A_WARP = Launch(
    f"""float sum = 0;
    for (int j = t % 32; j < 64; j += 32) sum += A[i / 32 * 64 + j];
    {WARP_SUM} if (t % 32 == 0) B[i / 32] = sum;""",
    grid=lambda n: n * n // 512,
)
TREE = Launch(
    """__shared__ float part[256];
    part[t] = A[i]; // here
    for (unsigned s = blockDim.x / 2; s; s /= 2) {
        __syncthreads();
        if (t < s) part[t] += part[t + s];
    }
    if (t == 0) B[blockIdx.x] = part[0];"""
)
FOUR_EACH = TREE.edited(
    "part[t] = A[i];",
    "int j = 4 * i - 3 * t; part[t] = A[j] + A[j + 256] + A[j + 512] + A[j + 768];",
    grid=lambda n: n * n // 1024,
)
EVEN_AND_ODD = Launch(
    """float v = A[i];
    if (t % 2) // here
        for (int j = 0; j < 200; j++) v = v * v + 0.1f;
    else
        for (int j = 0; j < 200; j++) v = v * 0.9f - v * v;
    B[i] = v;"""
)
SIDE_BY_SIDE = EVEN_AND_ODD.edited("t % 2", "t < 128").edited(
    "float v", "i += t % 128 * 2 + (t < 128) - t; float v"
)
ATOMIC_SUM = Launch("atomicAdd(B, A[i]); // here")
BLOCK_SUM = Launch(
    f"""__shared__ float part[8]; float sum = A[i]; {WARP_SUM}
    if (t % 32 == 0) part[t / 32] = sum;
    __syncthreads();
    if (t < 32) {{ sum = t < 8 ? part[t] : 0; {WARP_SUM} if (t == 0) atomicAdd(B, sum); }}"""
)
SHARED_SUM = Launch(
    """__shared__ float total; if (t == 0) total = 0;
    __syncthreads();
    float sum = A[i];
    atomicAdd(&total, sum); // here
    __syncthreads();
    if (t == 0) B[blockIdx.x] = total;"""
)
WARPS_FIRST = SHARED_SUM.edited("atomicAdd", f"{WARP_SUM} if (t % 32 == 0) atomicAdd")
HISTOGRAM = Launch(
    "atomicAdd(&bins[(A[i] + 7 * i) % 256], 1); // here",
    head="__device__ int bins[256];",
    types=("unsigned char", "int"),
    dtypes=("uint8", "int32"),
)
PRIVATE = HISTOGRAM._replace(
    body="""__shared__ int own[256]; own[t] = 0; __syncthreads();
    for (; i < N; i += gridDim.x * blockDim.x) atomicAdd(&own[(A[i] + 7 * i) % 256], 1);
    __syncthreads(); atomicAdd(&bins[t], own[t]);""",
    grid=lambda n: min(432, n),
)
LOCAL = Launch(
    """float v[16], a = A[i];
    for (int j = 0; j < 16; j++) v[j] = a / (j + 1 > 8 ? 4 : 2) + 0.01f * j;
    #pragma unroll 1
    for (int j = 1; j < 16; j++) v[j] = v[j] * v[j - 1] + v[15 - j]; // here
    B[i] = v[15];"""
)
CONSTANT = Launch("B[i] = A[i] * table[t % 32]; // here", head="__constant__ float table[32] = {1, 2};")
IN_GLOBAL = CONSTANT._replace(head="__device__ float table[32] = {1, 2};")
DOUBLE = Launch(
    "float v = A[i];\nfor (int j = 0; j < 8; j++) v = 0.3 * v + 0.1; // here\nB[i] = v;", target=RTX4090
)
DIVISION = Launch(
    "unsigned v = A[i];\nfor (int j = 0; j < 16; j++) v = v * 5 + j + v / m; // here\nB[i] = v;",
    head="__constant__ unsigned m = 64;",
    types=("unsigned", "unsigned"),
    dtypes=("uint32", "uint32"),
)
GRID_STRIDE = Launch("for (; i < N; i += gridDim.x * blockDim.x) B[i] = 2 * A[i];", grid=lambda n: 8)
ALL_BLOCKS = GRID_STRIDE._replace(grid=lambda n: min(864, n))
ONE_BLOCK = Launch("for (int j = i; j < N; j += 256) B[j] = 2 * A[j];", grid=lambda n: 1)
PRODUCT = Launch(
    """float sum = 0;
    for (int j = 0; j < n; j++) sum += (float)A[r * n + j] * (float)W[j * n + c]; // here
    B[r * n + c] = sum;""",
    (32, 32),
)
TILED_PRODUCT = Launch(
    """__shared__ float a[32][32], w[32][32]; float sum = 0;
    for (int k = 0; k < n; k += 32) {
        a[y][x] = A[r * n + k + x]; w[y][x] = W[(k + y) * n + c];
        __syncthreads();
        for (int j = 0; j < 32; j++) sum += a[y][j] * w[j][x]; // here
        __syncthreads();
    }
    B[r * n + c] = sum;""",
    (32, 32),
)
FOUR_RESULTS = Launch(
    """__shared__ float a[64][32], w[32][64]; float sum[4] = {};
    r = blockIdx.y * 64 + y, c = blockIdx.x * 64 + x;
    for (int k = 0; k < n; k += 32) {
        for (int h = 0; h < 64; h += 32)
            a[y + h][x] = A[(r + h) * n + k + x], w[y][x + h] = W[(k + y) * n + c + h];
        __syncthreads();
        for (int j = 0; j < 32; j++)
            for (int e = 0; e < 4; e++) sum[e] += a[y + e / 2 * 32][j] * w[j][x + e % 2 * 32];
        __syncthreads();
    }
    for (int e = 0; e < 4; e++) B[(r + e / 2 * 32) * n + c + e % 2 * 32] = sum[e];""",
    (32, 32),
    lambda n: (n // 64, n // 64),
)
HALF_PRODUCT = PRODUCT._replace(
    head="\n#include <cuda_fp16.h>", types=("half", "float"), dtypes=("float16", "float32")
)
WMMA = HALF_PRODUCT._replace(
    body="""r = (blockIdx.y * 4 + t / 32) * 16, c = blockIdx.x * 16;
    fragment<matrix_a, 16, 16, 16, half, row_major> a; fragment<matrix_b, 16, 16, 16, half, row_major> w;
    fragment<accumulator, 16, 16, 16, float> sum; fill_fragment(sum, 0);
    for (int k = 0; k < n; k += 16) {
        load_matrix_sync(a, A + r * n + k, n); load_matrix_sync(w, W + k * n + c, n);
        mma_sync(sum, a, w, sum);
    }
    store_matrix_sync(B + r * n + c, sum, n, mem_row_major);""",
    head="\n#include <mma.h>\nusing namespace nvcuda::wmma;",
    block=128,
    grid=lambda n: (n // 16, n // 64),
)
WIDE = Launch(
    "float4 v = ((const float4*)A)[i]; ((float4*)B)[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);",
    grid=lambda n: n * n // 1024,
)
ROOMY = Launch(
    "extern __shared__ float own[]; own[t] = A[i]; __syncthreads(); B[i] = own[255 - t];", shared=70_000
)
CROWDED = Launch(
    """float v[40];
    for (int j = 0; j < 40; j++) v[j] = A[i + j * (N / 64)];
    #pragma unroll 1
    for (int k = 0; k < 100; k++) for (int j = 0; j < 40; j++) v[j] = v[j] * v[(j + 7) % 40] - 0.25f;
    for (int j = 0; j < 40; j++) B[i + j * (N / 64)] = v[j];""",
    64,
    lambda n: n * n // 64**2,
    head="__launch_bounds__(64, 32)",
)

# The kind of advice, some of its words, the flawed kernel, and the twin that follows the advice.
CASES = [
    ("swap", "16,384 bytes apart", COLUMNS, ROWS),
    ("swap", "in blocks of 32 × 8", COLUMNS._replace(block=(8, 32)), SWAPPED),
    ("transpose", "store to B", TRANSPOSE, PADDED),
    ("structs", "Turn A from an array of structs", STRUCTS, COPY),
    ("own run", "256 bytes apart", ROW_SUMS, ROW_A_WARP),
    ("stride", "32 bytes apart", COPY.edited("A[i]", "A[8 * i]", repeats=8), COPY),
    ("pad", "32-way bank conflicts. Pad its rows by 1 element, as tile[32][33]", TILED, PADDED),
    ("pad", "at i + i / 32", FLAT_TILE, FLAT_TILE._replace(head="\n#define at(i) ((i) + (i) / 32)")),
    ("divergence", "splits 100%", EVEN_AND_ODD, SIDE_BY_SIDE),
    ("reduce first", "256 updates of one address", ATOMIC_SUM, BLOCK_SUM),
    ("reduce first", "atomic on total", SHARED_SUM, WARPS_FIRST),
    ("private copy", "about 432 blocks", HISTOGRAM, PRIVATE),
    ("local array", "array v on line", LOCAL, LOCAL.edited("unroll 1", "unroll")),
    ("spills", "__launch_bounds__", CROWDED, CROWDED._replace(head="")),
    ("constant", "reads 32 addresses", CONSTANT, IN_GLOBAL),
    ("double", "write 0.3f", DOUBLE, DOUBLE.edited("0.3 * v + 0.1", "0.3f * v + 0.1f")),
    ("division", "by a variable", DIVISION, DIVISION.edited("v / m", "v / 64")),
    ("block size", "38% of its warps' lanes idle", COPY._replace(block=40), COPY),
    ("block size", "grid of 65,536 with blocks of 256", COPY._replace(block=32), COPY),
    ("block size", "blockDim.x = 2", ROWS._replace(block=(2, 64)), ROWS._replace(block=(32, 8))),
    ("more blocks", "grid of 864", GRID_STRIDE, ALL_BLOCKS),
    ("more blocks", "1 block cannot fill", ONE_BLOCK, ALL_BLOCKS),
    ("occupancy", "at most 40 KB", ROOMY, ROOMY._replace(shared=40 * 1024)),
    ("tile", "tiles of A and W", PRODUCT, TILED_PRODUCT),
    ("more results", "a and w", TILED_PRODUCT, FOUR_RESULTS),
    ("more elements", "only 1 element", TREE, FOUR_EACH),
    ("wide accesses", "float4", COPY, WIDE),
    ("tensor cores", "wmma", HALF_PRODUCT, WMMA),
]


@pytest.mark.parametrize(("kind", "words", "flawed", "twin"), CASES, ids=[case[0] for case in CASES])
def test_following_the_advice_keeps_the_result_and_gains_as_promised(kind, words, flawed, twin):
    before, after = flawed.profile(), twin.profile()
    advice = before.advise()
    assert advice.kind == kind and words in advice.words and "The predicted time falls" in advice.words
    if advice.line is not None:
        assert f"ine {advice.line}" in advice.words
        assert "// here" in flawed.source().splitlines()[advice.line - 1]
    assert advice.is_bound == advice.words.endswith("at best.")
    assert 0.8 * advice.predicted_ms < after.predicted_ms < before.predicted_ms / 1.05
    assert advice.is_bound or after.predicted_ms < 1.2 * advice.predicted_ms

    if kind == "private copy":  # its result is a variable
        flawed, twin = (one.edited("bins[", "B[") for one in (flawed, twin))
    expected, result = flawed.result(), twin.result()
    if kind == "more elements":  # fewer blocks leave fewer partial sums
        expected, result = expected.sum(), result.sum()
    assert np.any(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize("launch", [WIDE, COPY._replace(target=RTX4090)])
def test_a_kernel_near_its_limit_gets_no_change(launch):
    profile = launch.profile()
    assert profile.advise().predicted_ms is None and profile.advice.startswith("Little is left to gain")


def test_a_printed_profile_ends_with_the_advice_which_has_no_schedule_steps():
    profile = TILED.profile()
    assert str(profile).endswith(profile.advice) and "tile[32][33]" in profile.advice
    assert not profile.advise().steps and profile.suggestion is None


def test_a_cancelled_search_is_not_remembered():
    profile = TILED.profile()
    assert profile.advise(lambda: True).predicted_ms is None and profile.advise().kind == "pad"


def test_advice_on_ptx_names_its_line():
    ptx = TILED.kernel().compile().ptx
    advice = wb.from_ptx(ptx).build((128, 128), (32, 32), target=A100).profile(*TILED.specs).advise()
    assert advice.kind == "pad" and "ld.shared" in ptx.splitlines()[advice.line - 1]


def test_an_edit_of_a_generated_kernel_is_not_told_to_change_its_launch():
    @wb.program
    def twice(X):
        return wb.compute(X.shape, lambda i: 2 * X[i], name="Y")

    s = twice.schedule(wb.spec(LARGE**2)).split("i", 32, into=("block", "thread"))
    generated = s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").build("sim:a100")
    assert COPY._replace(block=32).profile().advise().kind == "block size"
    assert generated.with_source(generated.source).predict().advice.startswith("No change was found")


def test_a_swap_names_the_arrays_that_it_coalesces():
    naive = PRODUCT.edited("float sum", "int row = c; c = r, r = row; float sum")
    assert "neighbouring elements of B and W." in naive.profile().advice


def test_a_division_that_only_counts_iterations_is_not_blamed():
    launch = Launch(
        "float sum = 0;\nfor (int j = t; j < m; j += step) sum += A[blockIdx.x * m + j];\nB[i] = sum;",
        grid=lambda n: n * n // 512,
        head="__constant__ int m = 256, step = 256;",
    )
    assert "div." in launch.kernel().compile().ptx and launch.profile().advise().kind != "division"


def test_strides_are_found_though_the_first_block_is_idle():
    launch = COLUMNS.edited("B[", "if (r > c + 32) B[")
    assert launch.profile().advise().kind == "swap"


def test_idle_blocks_are_not_carried_into_a_smaller_grid():
    oversized = HISTOGRAM.edited("atomicAdd", "if (i < N) atomicAdd", grid=lambda n: n * n // 128)
    advice = oversized.profile().advise()
    assert advice.kind == "private copy"
    assert advice.predicted_ms == pytest.approx(PRIVATE.profile().predicted_ms, rel=0.25)


def test_a_large_grid_is_told_if_few_of_its_blocks_work():
    loop = "if (blockIdx.x == 0) for (int j = t; j < N; j += 256) B[j] = A[j];"
    advice = Launch(loop).profile().advise()
    assert advice.kind == "more blocks" and "only 1 of its" in advice.words


def test_a_gather_is_not_told_to_coalesce():
    launch = Launch("B[i] = W[A[i] * 2654435761u % N];", types=DIVISION.types, dtypes=DIVISION.dtypes)
    assert launch.edited("A[i]", "(A[i] + i * i)").profile().advise().predicted_ms is None


def test_a_flat_pad_is_not_advised_if_its_indices_cost_more_than_it_saves():
    launch = Launch(
        """__shared__ float part[1024]; float sum = 0;
        for (int j = 0; j < 4; j++) part[at(t + 256 * j)] = A[i];
        __syncthreads();
        #pragma unroll 1
        for (int k = 0; k < 64; k++)
            for (int j = 0; j < 16; j++) sum += part[at(t / 16 % 2 * 512 + k * 4 + j)];
        B[i] = sum;""",
        head="\n#define at(i) (i)",
    )
    plain, padded = launch.profile(), launch._replace(head="\n#define at(i) ((i) + (i) / 32)").profile()
    assert plain.bank_conflicts and padded.predicted_ms > plain.predicted_ms and plain.advise().kind != "pad"
