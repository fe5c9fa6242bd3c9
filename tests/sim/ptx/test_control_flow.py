"""Branches, loops, calls and the state spaces, in PTX from NVRTC."""

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build, fault_of, launch

RNG = np.random.default_rng(0)


def test_a_tiled_transpose_with_ragged_edges():
    source = """
    __global__ void transpose(const float* A, float* T, int rows, int cols) {
        __shared__ float tile[16][17];
        int i = blockIdx.y * 16, j = blockIdx.x * 16, x = threadIdx.x, y = threadIdx.y;
        if (i + y < rows && j + x < cols) tile[y][x] = A[(i + y) * cols + j + x];
        __syncthreads();
        if (j + y < cols && i + x < rows) T[(j + y) * rows + i + x] = tile[x][y];
    }"""
    a, t = RNG.random((300, 500), np.float32), np.empty((500, 300), np.float32)
    assert launch(source, (32, 19), (16, 16), a, t, 300, 500) == ()
    np.testing.assert_array_equal(t, a.T)


def test_threads_leave_nested_loops_at_their_own_times():
    source = """
    __global__ void k(int* out, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x, total = 0;
        if (i >= n) return;
        for (int start = i + 1; start < i + 4; start++) {
            long long x = start;
            while (x != 1) {
                if (++total == 150) goto done;
                if (x % 2 == 0) { x /= 2; continue; }
                x = 3 * x + 1;
            }
        }
        done: out[i] = total;
    }"""

    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    out = np.zeros(100, np.int32)
    launch(source, 3, 48, out, 100)
    assert out.tolist() == [min(sum(map(steps, range(i + 1, i + 4))), 150) for i in range(100)]


def test_recursion_function_pointers_and_structs():
    source = """
    struct Pair { short low; double high; };
    __device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    __device__ __noinline__ Pair swapped(Pair p, int* n) { ++*n; return {(short)p.high, (double)p.low}; }
    __device__ int twice(int x) { return 2 * x; }
    __device__ int (*table[2])(int) = {fib, twice};
    __global__ void k(int* out) {
        int t = threadIdx.x, calls = 5;
        Pair p = swapped({(short)-t, 100.0}, &calls);
        out[t] = table[t & 1](t % 9) + p.low + (int)p.high + calls;
    }"""
    out, fib = np.zeros(40, np.int32), [0, 1, 1, 2, 3, 5, 8, 13, 21]
    launch(source, 1, 40, out)
    assert out.tolist() == [(2 * (t % 9) if t % 2 else fib[t % 9]) + 106 - t for t in range(40)]


def test_a_generic_pointer_reaches_every_state_space():
    source = """
    __constant__ int fixed[4] = {10, 20, 30, 40};
    __device__ __noinline__ int third(const int* p) { return p[2]; }
    __global__ void k(const int* in, int* out) {
        extern __shared__ int staged[];
        int t = threadIdx.x, own[4];
        for (int n = 0; n < 4; n++) own[n] = t + n;
        staged[t] = -t;
        __syncthreads();
        const int* choices[4] = {in, staged, own, fixed};
        out[t] = third(choices[t % 4]) + 1000 * __isShared(choices[t % 4]);
    }"""
    out = np.zeros(8, np.int32)
    launch(source, 1, 8, np.array([5, 6, 7], np.int32), out, shared=32)
    assert out.tolist() == [7, 998, 4, 30, 7, 998, 8, 30]


def test_accesses_of_several_widths_see_the_same_bytes():
    source = """
    __global__ void k(const uint4* in, unsigned* out) {
        __shared__ uint4 words[8];
        int t = threadIdx.x;
        if (t < 8) words[t] = in[t];
        __syncthreads();
        out[t] = ((signed char*)words)[4 * t + 1] + ((const unsigned short*)in)[2 * t];
        __syncthreads();
        ((unsigned char*)out)[4 * (31 - t) + 3] = t;
    }"""
    data, out = RNG.integers(0, 2**32, 32, np.uint32), np.zeros(32, np.uint32)
    launch(source, 1, 32, data, out)
    expected = data.view(np.int8)[1::4].astype(np.int32) + data.view(np.uint16)[::2]
    expected.view(np.uint8)[3::4] = np.arange(32)[::-1]
    np.testing.assert_array_equal(out.view(np.int32), expected)


def test_overlapping_arguments_are_one_memory():
    source = "__global__ void k(const int* in, int* out) { out[threadIdx.x] = in[threadIdx.x] + 1; } // here"
    data = np.arange(33, dtype=np.int32)
    launch(source, 1, 32, data, data)
    assert data[:32].tolist() == list(range(1, 33))
    assert fault_of(source, 1, 32, data[:32], data[1:]).kind == "race"


def test_the_maths_library():
    source = """
    __global__ void k(const float* x, float* single, double* twice) {
        int t = threadIdx.x;
        single[t] = sinf(x[t] * 1e6f) + expf(x[t]) + powf(x[t], 1.5f) + erff(x[t]) + atan2f(x[t], 2);
        twice[t] = cos(x[t] * 1e12) + log(x[t] + 0.0) + tgamma(x[t] + 0.0);
    }"""
    from scipy.special import erf, gamma

    x, single, twice = RNG.random(64, np.float32) + 0.1, np.zeros(64, np.float32), np.zeros(64)
    launch(source, 1, 64, x, single, twice)
    wide = x.astype(float)
    expected = np.sin((x * np.float32(1e6)).astype(float)) + np.exp(x) + x**1.5 + erf(x) + np.arctan2(x, 2)
    np.testing.assert_allclose(single, expected, rtol=2e-6, atol=1e-6)
    np.testing.assert_allclose(twice, np.cos(wide * 1e12) + np.log(wide) + gamma(wide), atol=1e-13)


def test_printf_and_assert(capsys):
    source = r"""
    __global__ void k(const float* x) {
        int t = threadIdx.x;
        printf("%s %d.%u %5.2f %lld%% %c\n", t ? "odd" : "even", blockIdx.x, t, x[t], -5LL << 32, 'a' + t);
        assert(x[t] < 2);  // here
    }"""
    fault = fault_of(source, 2, 2, np.array([1, 2.5], np.float32))
    assert "`x[t] < 2` fails in thread (1, 0, 0) of block (0, 0, 0)" in str(fault)
    lines = [f"{w} {b}.{t} {x} -21474836480% {c}" for b in (0, 1) for w, t, x, c in PRINTED]
    assert capsys.readouterr().out.splitlines() == lines


PRINTED = ("even", 0, " 1.00", "a"), ("odd", 1, " 2.50", "b")


def test_an_unknown_instruction_is_named_with_its_line():
    source = """__global__ void k(float* out, unsigned long long texture) {
        out[0] = tex1Dfetch<float>(texture, 0);
    }"""
    with pytest.raises(wb.Error, match=r"(?s)lacks the PTX instruction `tex\.1d.*line 2 of the CUDA"):
        launch(source, 1, 1, np.zeros(1, np.float32), 0)


@pytest.mark.parametrize(
    "loop",
    [
        "for (int i = threadIdx.x; i < n; i *= 2) out[threadIdx.x] += i;",
        "for (int i = 0; next[i] >= 0; i = next[i]) out[threadIdx.x] += i;",
        "for (unsigned i = n; i >= 0; i--) out[threadIdx.x] += next[i % 3];",
        "for (float x = 0; x < 1e9f * n; x++) out[threadIdx.x] += next[(int)x % 3];",
    ],
)
def test_an_endless_loop_is_reported(loop, monkeypatch):
    monkeypatch.setattr("workbench.sim.ptx.loops.PATIENCE_SECONDS", 0)
    source = f"__global__ void k(int* out, const int* next, int n) {{\n{loop} // here\n}}"
    fault = fault_of(source, 1, 4, np.zeros(4, np.int32), np.array([1, 2, 0], np.int32), 7)
    assert fault.kind == "never finishes"


def test_a_long_loop_that_nears_its_end_is_left_to_run(monkeypatch):
    monkeypatch.setattr("workbench.sim.ptx.loops.PATIENCE_SECONDS", 0)
    source = """__global__ void k(unsigned* out, unsigned n) {
        unsigned total = 0;
        #pragma unroll 1
        for (unsigned i = n - 1; i < n; i--) total = total * 3 + i;
        *out = total;
    }"""
    out = np.zeros(1, np.uint32)
    launch(source, 1, 1, out, 3000)
    assert out[0] == sum(i * 3**i for i in range(3000)) % 2**32


@pytest.mark.parametrize("first", [0, 1])
def test_branches_that_meet_keep_the_signs_of_their_narrow_values(first):
    source = f"""__global__ void k(long long* y, const int* a, const unsigned* b, const signed char* c) {{
        int t = threadIdx.x;
        long long value;
        if (t == {first}) value = a[t]; else if (t < 2) value = b[t]; else value = c[t];
        y[t] = value;
    }}"""
    y, ones = np.zeros(3, np.int64), np.full(3, -1)
    launch(source, 1, 3, y, ones.astype(np.int32), ones.astype(np.uint32), ones.astype(np.int8))
    assert (y[first], y[1 - first], y[2]) == (-1, 2**32 - 1, -1)


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ("call (%r1), twice, (%r0);", "parameters in registers"),
        (".reg .v2 .u32 pair; mov.u32 pair.x, 5;", "the register pair.x"),
        ("vadd2.u32.u32.u32 %r1.h0, %r0, %r0, %r0;", "the register %r1.h0"),
        ("div %r1, %r0, %r0;", "instruction `div`"),
    ],
)
def test_what_is_not_simulated_is_refused(body, lacking):
    ptx = f""".version 8.0\n.target sm_80\n.address_size 64
        .func (.reg .u32 y) twice(.reg .u32 x) {{ add.u32 y, x, x; ret; }}
        .visible .entry k() {{ .reg .u32 %r<2>; mov.u32 %r0, 1; {body} ret; }}"""
    with pytest.raises(wb.KernelError, match=lacking):
        wb.from_ptx(ptx).build(1, 1, target="sim")()


def test_a_loop_that_leaves_a_local_array_is_found_though_the_compiler_drops_the_access():
    source = """__global__ void k(const int* x, int* y) {
        int kept[4], sum = 0;
        for (int i = 0; i < 4; i++) kept[i] = x[i];
        for (int i = 0; i <= 4; i++) sum += kept[i];  // here
        *y = sum;
    }"""
    fault = fault_of(source, 1, 1, np.ones(4, np.int32), np.zeros(1, np.int32))
    assert (fault.kind, fault.buffer, fault.element) == ("out of bounds", "kept", (4,))


def test_a_division_by_zero_is_a_fault_only_if_its_result_is_used():
    source = "__global__ void k(int* x) { int d = x[threadIdx.x]; x[threadIdx.x] = GUARD 12 % d; }  // here"
    assert fault_of(source.replace("GUARD", ""), 1, 2, np.int32([5, 0])).kind == "division by zero"
    launch(source.replace("GUARD", "!d ? -1 :"), 1, 2, x := np.int32([5, 0]))
    assert x.tolist() == [2, -1]


def test_a_struct_may_be_stored_with_its_padding_unset_but_not_with_a_field_unset():
    source = """struct __align__(16) Point { float x, y, z; };
    __global__ void k(Point* points) {
        __shared__ Point tile[2];
        Point& own = tile[threadIdx.x];
        own.x = own.y = own.z = threadIdx.x;
        __syncthreads();
        points[threadIdx.x] = tile[1 - threadIdx.x];  // here
    }"""
    launch(source, 1, 2, points := np.zeros((2, 4), np.float32))
    assert points[:, 2].tolist() == [1, 0]
    assert fault_of(source.replace("own.y = ", ""), 1, 2, points).kind == "uninitialized"


def test_printf_limits_the_width_of_a_field(capsys):
    launch(r'__global__ void k(int n) { printf("%*d|%*d|%.*f|%#o", n, 1, -3, 2, -1, .5, 8); }', 1, 1, 10**8)
    assert capsys.readouterr().out == " " * 1023 + "1|2  |0.500000|010"


def test_inline_assembly_that_cannot_be_read_is_named_by_its_line_of_cuda():
    with pytest.raises(wb.KernelError, match="line 2 of"):
        launch('__global__ void k(int* x) {\nasm volatile("mov.b32 ?;");\n*x = 1; }', 1, 1, np.int32([0]))


def test_bit_fields_may_be_set_in_a_word_that_nothing_wrote():
    source = """struct Pair { unsigned low : 4, high : 28; };
    __global__ void k(int* y) {
        __shared__ Pair pairs[32];
        int t = threadIdx.x;
        pairs[t].low = t & 15;
        pairs[t].high = t;
        __syncthreads();
        y[t] = pairs[31 - t].low + pairs[31 - t].high;  // here
    }"""
    build(source)  # skips without NVRTC
    code, y = wb.from_cuda(source, options=["-G"]), np.zeros(32, np.int32)  # which sets each field by itself
    code.build(1, 32, target="sim").simulate(y)
    assert y[0] == 15 + 31
    with pytest.raises(wb.sim.Fault, match="uninitialized"):
        code.build(1, 16, target="sim").simulate(y)
