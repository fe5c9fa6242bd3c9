"""Profiles of hand-written kernels, against counts that are worked out by hand."""

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build
from workbench import sim
from workbench.cost_model.time_model import terms_ms
from workbench.kernels import GALLERY
from workbench.sim.launch import prepare
from workbench.sim.ptx.profiler.slice_runner import SliceRunner

TRANSPOSE = """
__global__ void transpose(const float* A, float* T, int n) {
    __shared__ float tile[32][WIDTH];
    int i = blockIdx.y * 32, j = blockIdx.x * 32, x = threadIdx.x, y = threadIdx.y;
    if (i + y < n && j + x < n) tile[y][x] = A[(i + y) * n + j + x];
    __syncthreads();
    if (j + y < n && i + x < n) T[(j + y) * n + i + x] = tile[x][y];
}"""


def transpose(width, n):
    return (
        TRANSPOSE.replace("WIDTH", str(width)),
        (-(-n // 32),) * 2,
        (32, 32),
        array((n, n)),
        array((n, n)),
        n,
    )


def array(shape, dtype="float32"):
    return wb.spec(np.atleast_1d(shape).tolist(), dtype)


def profile(source, grid, block, *args):
    return build(source, grid, block).profile(*args)


def only(profile, buffer, kind="load"):
    (row,) = (row for row in profile.accesses if (row.buffer, row.kind) == (buffer, kind))
    return row


def kernel(parameters, body):
    return f"__global__ void k({parameters}) {{\nint i = blockIdx.x * blockDim.x + threadIdx.x;\n{body}\n}}"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(SliceRunner, "patience", 2**11)


def test_bank_conflicts_stand_on_the_users_line_and_padding_removes_them():
    plain, padded = (profile(*transpose(width, 4096)) for width in (32, 33))
    requests = 4096**2 // 32
    assert (only(plain, "tile").line, only(plain, "tile").ways) == (7, 32)
    assert (plain.bank_conflicts, padded.bank_conflicts) == (31 * requests, 0)
    assert (plain.sectors, plain.bytes, padded.shared_bytes) == (8 * requests, 8 * 4096**2, 32 * 33 * 4)
    assert plain.is_sampled and plain.predicted_ms > padded.predicted_ms
    assert "load of tile on line 7 has 32-way bank conflicts" in plain.verdict
    assert "schedule" not in repr(plain) and plain.suggestion is None
    assert list(plain.lines.line) == [5, 7] and plain.formulas["bytes"] == plain.bytes


def test_ptx_is_profiled_on_its_own_lines_with_registers_estimated():
    source, grid, block, *args = transpose(32, 64)
    compiled = build(source, grid, block)
    text = compiled.compile().ptx
    found = wb.from_ptx(text).build(grid, block, target=compiled.target).profile(*args)
    assert found.bank_conflicts == compiled.profile(*args).bank_conflicts == 31 * 128
    assert "ld.shared" in text.split("\n")[max(found.accesses, key=lambda row: row.conflicts).line - 1]
    assert found.registers_estimated and found.with_registers(64, 0).occupancy == 0.5
    assert compiled.predict(*args).registers == compiled.compile().registers


def test_a_small_launch_is_counted_in_full_with_its_divergence():
    found = profile(*transpose(33, 40))
    assert not found.is_sampled
    assert (only(found, "A").requests, only(found, "A").bytes) == (80, 4 * 40 * 40)
    assert [(row.line, row.branches, row.divergent) for row in found.branch_counts] == [
        (5, 128, 40),
        (7, 128, 40),
    ]


def test_a_trace_has_each_threads_elements_in_order():
    source, grid, block, *args = transpose(33, 40)
    built = build(source, grid, block)
    found = built.trace(*args, block=(1, 0), warp=2)
    assert [(e.line, e.kind, e.buffer, e.phase) for e in found.events] == [
        (5, "load", "A", 0),
        (5, "store", "tile", 0),
        (7, "load", "tile", 1),
        (7, "store", "T", 1),
    ]
    assert list(found.events[0].offsets) == list(range(2 * 40 + 32, 3 * 40))
    assert found.events[2].shape == (32, 33) and len(set(found.events[2].banks)) == 32
    assert built.trace(*args, limit=1).truncated
    row, addresses, _ = next(profile(*transpose(33, 40)).launches[0].first_requests(1, 2))
    assert row.buffer == "A" and list(addresses[7:9]) == [4 * 119, -1]


@pytest.mark.parametrize(
    ("loop", "elements"),
    [
        ("for (size_t j = i; j < n; j += gridDim.x * blockDim.x)", lambda n: n),
        ("for (int j = n - 1 - i; j >= 0; j -= 1024)", lambda n: n),
        ("for (int j = 0; j <= i; ++j)", lambda n: 1024 * 1025 // 2),
        (
            "for (int a = 0; a < n / 4096; ++a) for (int j = a; j < a + 999; j += 3)",
            lambda n: n // 4096 * 333 * 1024,
        ),
        ("for (int j = 0; j < n; ++j) if (j + 5 < n)", lambda n: (n - 5) * 1024),
    ],
)
def test_long_loops_are_skipped_through_and_still_counted_exactly(loop, elements):
    n = 2**28 + 77
    found = profile(
        kernel("float* X, float* Y, int n", f"float s = 0; {loop} s += X[j]; Y[i] = s;"),
        4,
        256,
        array(n),
        array(1024),
        n,
    )
    assert found.flops == elements(n) and len(found.notes) == 2


def test_addresses_follow_the_data_or_else_random_values():
    source = kernel(
        "const int* at, const float* X, float* Y",
        "__shared__ int s[64]; s[threadIdx.x] = at[i]; __syncthreads(); Y[i] = X[s[63 - threadIdx.x]];",
    )
    ordered, unknown = (
        profile(source, 8, 64, at, array(2**20), array(512))
        for at in (np.arange(512, dtype="int32"), array(512, "int32"))
    )
    assert only(ordered, "X").sectors == 64 and only(unknown, "X").sectors > 500
    assert "random values stand in for at" in unknown.notes[-1] and len(ordered.notes) == 1


def test_rows_of_different_lengths_keep_a_warp_busy_until_the_longest_ends():
    source = kernel(
        "const int* starts, const float* X, float* Y",
        "float s = 0;\n#pragma unroll 1\n"
        "for (int j = starts[i]; j < starts[i + 1]; ++j) s += X[j]; Y[i] = s;",
    )
    lengths = np.random.default_rng(0).choice([0, 3, 700, 5000], 128)
    found = profile(
        source, 2, 64, np.append(0, lengths.cumsum()).astype("int32"), array(lengths.sum()), array(128)
    )
    assert (found.flops, only(found, "X").requests) == (lengths.sum(), lengths.reshape(4, 32).max(1).sum())


def test_atomics_at_one_address_take_turns():
    source = kernel("float* sums, int bins", "atomicAdd(&sums[i % bins], 1.0f);")
    one, many = (profile(source, 4096, 256, array(bins), bins) for bins in (1, 2**20))
    assert (only(one, "sums", "atomic").serialized, only(many, "sums", "atomic").serialized) == (
        31 * 2**15,
        0,
    )
    assert one.bottleneck == "atomics" and one.predicted_ms > 20 * many.predicted_ms
    assert "the atomic on sums on line 3" in one.verdict


def test_constant_memory_serves_one_address_at_a_time_and_local_memory_is_interleaved():
    body = "float own[64]; for (int j = 0; j < 64; ++j) own[j] = i * j;\n"
    body += "Y[i] = own[n] * table[i % 8] + table[3];"
    found = profile("__constant__ float table[8];\n" + kernel("float* Y, int n", body), 2, 64, array(128), 5)
    assert (only(found, "table").requests, only(found, "table").serialized) == (8, 4 * 7)
    local = [row for row in found.accesses if row.scope == "local"]
    assert {row.kind: row.sectors for row in local} == {"store": 4 * 64 * 4, "load": 4 * 4}
    assert found.sectors == 16 and "serialized" in repr(found)


@pytest.mark.parametrize(("stride", "joined", "conflicts"), [(4, 4, 0), (5, 1, 0)])
def test_neighbouring_shared_loads_are_joined_where_they_are_aligned(stride, joined, conflicts):
    body = f"""__shared__ float s[256]; s[i] = Y[i]; __syncthreads(); float* p = s + {stride} * threadIdx.x;
    Y[i] = p[0] + p[1] + p[2] + p[3];"""
    row = only(profile(kernel("float* Y", body), 1, 32, array(32)), "s")
    assert (row.joined, row.joined_conflicts, row.conflicts) == (joined, conflicts, 12 * (stride == 4))


def test_wmma_tiles_count_as_the_rows_that_they_move():
    body = """using namespace nvcuda::wmma; __shared__ half s[16 * 64]; s[i] = A[i];
    fragment<matrix_a, 16, 16, 16, half, row_major> a; load_matrix_sync(a, s, 64);
    fragment<matrix_b, 16, 16, 16, half, col_major> b; load_matrix_sync(b, A, 16);
    fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 0); mma_sync(c, a, b, c);
    store_matrix_sync(C, c, 16, mem_row_major);"""
    found = profile(
        "#include <mma.h>\n" + kernel("const half* A, float* C", body),
        1,
        32,
        array(256, "float16"),
        array(256),
    )
    assert (only(found, "s").ways, only(found, "C", "store").sectors, found.flops) == (8, 32, 2 * 16**3)


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("while (atomicCAS(X, 0, 1) != 0); X[1] += 1; atomicExch(X, 0);", "line 3 waits for another thread"),
        ("while (((volatile int*)X)[blockIdx.x] == 0); X[i] = 1;", "line 3 waits for another thread"),
        ("int j = 0; while (X[j] != 7) j = X[j]; X[i] = j;", "line 3 was cut short"),
        ("int j = 0; while (j < 1 << 30 && X[j % 64] == 0) ++j; X[i] = j;", "run to its bound"),
        ("X[i + 1] = 1;", "Line 3 goes outside X"),
    ],
)
def test_a_kernel_that_waits_or_strays_ends_with_a_note(body, note, impatient):
    found = profile(kernel("int* X", body), 4, 64, np.zeros(256, "int32"))
    assert note in " ".join(found.notes) and found.predicted_ms > 0


@pytest.mark.parametrize(
    ("body", "kind"),
    [("for (;;) atomicAdd(X, 1);", "never finishes"), ("*((int**)X)[i] = 1;", "out of bounds")],
)
def test_a_kernel_that_cannot_be_counted_gives_its_fault(body, kind, impatient):
    with pytest.raises(sim.Fault) as caught:
        profile(kernel("int* X", body), 1, 32, np.zeros(256, "int32"))
    assert (caught.value.kind, caught.value.line) == (kind, 3)


def test_a_long_loop_that_depends_on_data_is_run_to_its_end_in_fewer_blocks():
    source = kernel("const int* next, int* Y", "int j = 0; while (next[j]) j = next[j]; Y[i] = j;")
    args = np.arange(1, 301, dtype="int32") % 300, array(2**20, "int32")
    assert sum(row.requests for row in profile(source, 4096, 256, *args).accesses) == 301 * 2**15
    assert build(source, 4096, 256).trace(*args, limit=9).truncated


def test_rows_that_unrolled_code_gathers_are_each_fetched():
    body = """#pragma unroll
    for (int j = 0; j < 4; ++j) Y[4 * i + j] = X[rows[4 * blockIdx.x + j] * 256 + threadIdx.x];"""
    rows = np.random.default_rng(0).permutation(2**16)[:4096].astype("int32")
    found = profile(
        kernel("const int* rows, const float* X, float* Y", body), 1024, 256, rows, array(2**24), array(2**20)
    )
    assert found.launches[0].work.dram_reads == pytest.approx(4 * 2**20, rel=0.05)


def test_loads_that_hit_the_l1_cache_add_no_round_trips():
    body = "float s = 0;\n#pragma unroll 1\n"
    body += "for (int j = 0; j < 4096; ++j) {s += X[j % 8]; __syncthreads();} Y[i] = s;"
    work = (
        profile(kernel("const float* X, float* Y", body), 1024, 256, array(8), array(2**18)).launches[0].work
    )
    assert work.round_trips < 0.2 * 4096 * 1024 * 8


def test_work_that_an_atomic_counter_hands_out_is_counted_once():
    source = kernel("int* next, float* X", "for (int j; (j = atomicAdd(next, 1)) < 5000;) X[j] = 1;")
    assert only(profile(source, 8, 128, array(1, "int32"), array(5000)), "X", "store").bytes == 4 * 5000


@pytest.mark.parametrize("name", ["saxpy", "transpose", "softmax", "matmul", "matmul_bias_relu"])
def test_a_generated_kernel_has_the_same_profile_when_it_is_read_back(name):
    args = GALLERY[name].arguments("large")
    generated = GALLERY[name].program.kernel(*args, target="sim")
    (launch,), text = prepare(generated.functions, {}), generated.rendered
    params = launch.function.params
    given = [array(launch.shape(p), p.dtype) if isinstance(p, wb.ir.Buffer) else 1 for p in params]
    read_back = build(
        text.text, launch.grid, launch.block, generated.target, shared=text.dynamic_shared_bytes[0]
    )
    ours, theirs = generated.profile(*args), read_back.profile(*given)
    assert (theirs.bank_conflicts, theirs.bytes) == (ours.bank_conflicts, ours.bytes)
    # The compiler may split a wide load, or drop one that is repeated.
    assert (theirs.sectors, theirs.wavefronts) == pytest.approx((ours.sectors, ours.wavefronts), rel=0.03)
    assert theirs.predicted_ms == pytest.approx(ours.predicted_ms, rel=0.03)


@pytest.mark.parametrize(
    "flip", ["at = 64 - at;", "int held = at; at = other; other = held;"], ids=["subtracted", "swapped"]
)
def test_an_index_that_alternates_stays_in_bounds_when_iterations_are_skipped(flip):
    source = f"""__global__ void k(const float* x, float* y, int n, int at, int other) {{
        float sum = 0;
        #pragma unroll 1
        for (int i = 0; i < n; i++) {{ sum += x[at + threadIdx.x] * i; {flip} }}
        y[threadIdx.x] = sum;
    }}"""
    found = profile(source, 1, 32, array(96), array(32), 10**6, 0, 64)
    assert only(found, "x").requests == 10**6
    assert not any("goes outside" in note for note in found.notes)


def test_a_prefetch_loop_does_not_make_up_for_skipped_iterations():
    source = """__global__ void k(const float* x, float* y, int n, int ahead) {
        float sum = 0;
        #pragma unroll 1
        for (int i = 0, next = 0; i < n; i++) {
            #pragma unroll 1
            for (; next < i + ahead; next++) sum += x[32 * next + threadIdx.x];
            sum *= 0.5f;
        }
        y[threadIdx.x] = sum;
    }"""
    found = profile(source, 1, 32, array(32 * 100_003), array(32), 100_000, 4)
    assert only(found, "x").requests == pytest.approx(100_003, rel=0.01)


PLANE = """__global__ void k(float* Y, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < width && y < height) Y[y * width + x] = 1;
}"""


@pytest.mark.parametrize("grid", [(70, 130), (9001, 130), (70, 4001), (2**22, 4001)])
def test_blocks_beyond_the_data_are_counted_as_idle_however_many_they_are(grid):
    width, height = 70 * 32 - 5, 130 * 8 - 3
    found = profile(PLANE, grid, (32, 8), array(width * height), width, height)
    assert only(found, "Y", "store").bytes == 4 * width * height
    assert found.launches[0].work.busy_blocks == 70 * 130


def test_idle_blocks_take_no_share_of_the_work():
    source = kernel("float* Y, int n", "if (i < n) for (int j = 0; j < n; ++j) Y[i] = sinf(Y[i]);")
    fitting, large = (profile(source, grid, 256, array(2**10), 2**10) for grid in (4, 2**10))
    assert large.predicted_ms == pytest.approx(fitting.predicted_ms, rel=0.05)


def test_rows_that_neighbouring_blocks_share_come_from_memory_once():
    source = """__global__ void k(const float* __restrict__ X, float* Y) {
        int x = blockIdx.x * 256 + threadIdx.x, y = blockIdx.y;
        for (int j = 0; j < 9; ++j) Y[y * 4096 + x] += X[(y + j) * 5000 + x];
    }"""
    work = profile(source, (16, 8192), 256, array((8200, 5000)), array((8192, 4096))).launches[0].work
    assert work.dram_reads == pytest.approx(2 * 4 * 8192 * 4096, rel=0.1)


def test_an_unrolled_loop_hits_the_lines_that_it_has_just_read():
    body = """float s = 0;
    #pragma unroll
    for (int j = 0; j < 128; ++j) s += X[i + j / 4 * (1 << 20) + j % 4] * (j + 1);
    Y[i] = s;"""
    found = profile(kernel("const float* X, float* Y", body), 4000, 256, array(2**25), array(2**20))
    assert found.launches[0].work.l2_reads == pytest.approx(32 * 4 * 4000 * 256, rel=0.1)


def uneven(lengths):
    """The workload of blocks of four warps, each of which loops as often as `lengths` says."""
    body = (
        "float s = 1;\n#pragma unroll 1\nfor (int j = 0; j < lengths[i / 32]; ++j) s = s * s + 1; Y[i] = s;"
    )
    args = lengths.astype("int32"), array(32 * lengths.size)
    return profile(kernel("const int* lengths, float* Y", body), len(lengths), 128, *args).launches[0].work


def test_short_blocks_fill_the_gaps_but_cannot_help_with_a_long_one():
    lengths = np.full((109, 4), 10_000)  # one more block than there are multiprocessors
    alike = uneven(lengths)
    lengths[-1] = 100
    one_short = uneven(lengths)
    lengths[:-1], lengths[-1] = 100, 10_000
    one_long = uneven(lengths)
    assert alike.busiest_share == pytest.approx(2 / 109)
    assert terms_ms(one_short)["issue"] == pytest.approx(terms_ms(alike)["issue"] / 2, rel=0.02)
    assert one_long.busiest_share == pytest.approx(10_000 / (10_000 + 108 * 100), rel=0.05)


def test_a_block_lasts_as_long_as_its_longest_warp():
    whole, one_warp = (uneven(np.tile(row, (108, 1))) for row in ([10_000] * 4, [10_000, 0, 0, 0]))
    assert terms_ms(one_warp)["latency"] == pytest.approx(terms_ms(whole)["latency"], rel=0.02)


@pytest.mark.parametrize(("rows", "fetches"), [(4, 1), (4096, 8)])
def test_an_outer_loop_fetches_again_what_its_inner_loop_has_pushed_out(rows, fetches):
    body = """float s = 0;
    #pragma unroll 1
    for (int pass = 0; pass < 8; ++pass) {
        #pragma unroll 1
        for (int j = 0; j < rows; ++j) s = s * pass + X[j * 1024 + i];
    }
    Y[i] = s;"""
    found = profile(
        kernel("const float* X, float* Y, int rows", body), 4, 256, array(2**22), array(1024), rows
    )
    assert found.launches[0].work.l2_reads == pytest.approx(fetches * rows * 4096, rel=0.02)


def test_a_loop_that_waits_for_two_flags_is_counted_as_passing():
    source = """__global__ void k(volatile int* done) {
        int i = threadIdx.x;
        if (i) while (!done[i / 2] || !done[i - 1]) {}
        done[i] = 1;
    }"""
    profile = build(source, 1, 32).predict(np.zeros(32, np.int32))
    assert any("passing at once" in note for note in profile.notes)


def test_a_kernel_with_an_empty_body_takes_the_time_of_its_launch():
    empty = profile("__global__ void k(float* x) {}", 4, 64, array(256))
    assert empty.bottleneck == "launch" and empty.predicted_ms < 0.01
    assert empty.advise().predicted_ms is None


@pytest.mark.parametrize(
    ("test", "trips"), [("k * k > t", lambda t: int(t**0.5) + 1), ("1 << k > t", int.bit_length)]
)
def test_a_loop_that_a_square_or_a_power_ends_is_not_taken_for_a_counted_one(test, trips):
    source = f"""__global__ void k(float* x, int n) {{
        int t = threadIdx.x;
        float s = x[t];
        for (int k = 0; k < n; k++) {{ if ({test}) break; s = s * s + 1; }}
        x[blockIdx.x * 1024 + t] = s;
    }}"""
    profile = build(source, 2000, 1024).predict(wb.spec(2000 * 1024), 5000)
    assert profile.flops == 2 * 2000 * sum(map(trips, range(1024)))


def test_a_sample_of_blocks_whose_loops_follow_the_data_says_so():
    source = """__global__ void k(const int* lengths, float* x) {
        int i = blockIdx.x * 256 + threadIdx.x;
        for (int k = 0; k < lengths[i]; k++) x[i] = x[i] * x[i] + 1;
    }"""
    for blocks in (2, 4096):
        notes = (
            build(source, blocks, 256).predict(np.ones(256 * blocks, np.int32), wb.spec(256 * blocks)).notes
        )
        assert any("as long as the data says" in note for note in notes) == (blocks > 2)
