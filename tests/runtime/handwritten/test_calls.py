"""Calls of hand-written kernels, which must do the same on the simulator and on a GPU."""

import pickle
import runpy

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build

SAXPY = """__global__ void saxpy(float a, float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] += a * x[i];
}"""
POINT = np.dtype([("mass", "f4"), ("id", "i2"), ("charge", "f8")], align=True)


def numbers(count=8):
    return np.arange(count, dtype=np.float32)


def test_arrays_of_any_shape_are_written_in_place(backend):
    kernel = build(SAXPY, 2, 4, backend.target)
    for shape in [(8,), (8,), (2, 4)]:  # on a GPU, the second call is a cached one
        x, out = backend.array(numbers().reshape(shape)), backend.array(np.ones(shape, np.float32))
        assert kernel(2, x, out=out, n=np.int64(7)) is None
        assert backend.numpy(out).ravel().tolist() == [1, 3, 5, 7, 9, 11, 13, 1]


def test_strided_and_read_only_arrays_serve_where_they_can(backend):
    kernel, whole = build(SAXPY, 1, 8, backend.target), np.zeros(16, np.float32)
    constant = np.broadcast_to(np.float32(3), 8)
    kernel(1, constant, whole[::-2], 4)
    assert whole.tolist() == [0] * 8 + [0, 3] * 4
    with pytest.raises(wb.ArgumentError, match="writes to 'out', and that array is read-only"):
        kernel(1, numbers(), constant, 8)


def test_arguments_that_overlap_are_one_piece_of_memory(backend):
    chain = build(
        "__global__ void k(const int* a, int* b) { b[0] = a[0] + 1; b[1] = a[1] * 2; }", target=backend.target
    )
    x = backend.array(np.int32([5, 0, 0]))
    for _ in range(2):
        chain(x[:2], x[1:])
        assert backend.numpy(x).tolist() == [5, 6, 12]
    both = build("__global__ void k(int* a, int* b) { *a = 4; *b *= 2; }", target=backend.target)
    view = np.int32([1, 1, 1])[::2]
    both(view, view)
    assert view.tolist() == [8, 1]
    with pytest.raises(wb.ArgumentError, match="share memory, and one of them is not contiguous"):
        both(view.base, view)


def test_host_arrays_that_partly_overlap_are_refused_on_a_gpu(cupy):
    x = numbers()
    with pytest.raises(wb.ArgumentError, match="their copies on the GPU would not"):
        build(SAXPY, 1, 1, "cuda")(1, x[1:], x, 1)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x": np.zeros(8)}, r"'x' is for a float \*, and is float64\[8\]"),
        ({"x": [1.0]}, "and is a list"),
        ({"x": 3}, "and is the int 3"),
        ({"x": wb.spec(8)}, "holds no data"),
        ({"n": 2.5}, "scalar of int, and is the float 2.5"),
        ({"n": float("nan")}, "scalar of int"),
        ({"n": 2**31}, "does not fit int"),
        ({"a": 1e39}, "does not fit float"),
        ({"a": numbers()}, r"scalar of float, and is float32\[8\]"),
        ({"m": 1}, "no run-time parameter 'm'"),
    ],
)
def test_a_wrong_argument_is_named(change, complaint):
    with pytest.raises(wb.ArgumentError, match=complaint):
        build(SAXPY, 1, 8)(**{"a": 1, "x": numbers(), "out": numbers(), "n": 8.0} | change)


def test_a_failed_simulation_changes_nothing():
    out = numbers()
    with pytest.raises(wb.sim.Fault) as caught:
        build(SAXPY, 3, 4)(1, numbers(), out, 12)
    assert (caught.value.kind, caught.value.line) == ("out of bounds", 3) and (out == numbers()).all()


def test_a_write_through_a_const_pointer_is_refused():
    with pytest.raises(wb.ArgumentError, match="writes to 'x', which it declares const"):
        build("__global__ void k(const float* x) { *(float*)x = 1; }")(numbers())


def test_pointers_take_arrays_of_their_elements(backend):
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __global__ void k(const float4* v, const half* h, __nv_bfloat16* b, void* raw, char* text, int* unused) {
        b[0] = __float2bfloat16(v[1].y + __half2float(h[1]));
        *(int*)raw = unused == nullptr;
        text[1] = 'b';
    }"""
    b, raw, text = np.zeros(1, ml_dtypes.bfloat16), np.zeros(1, np.int32), np.zeros(2, np.uint8)
    build(source, target=backend.target)(numbers(), np.float16([0, 2]), b, raw, text, None)
    assert (b[0], raw[0], text.tobytes()) == (7, 1, b"\0b")


def test_structs_and_vectors_go_by_value_and_by_pointer(backend):
    source = """struct Point { float mass; short id; double charge; };
    __global__ void k(Point p, int2 steps, bool twice, Point* all) {
        Point& own = all[threadIdx.x];
        own.mass += p.mass * (twice ? 2 : 1); own.id = steps.x + steps.y * threadIdx.x; own.charge = p.charge;
    }"""
    kernel, points = build(source, 1, 2, backend.target), np.zeros(2, POINT)
    point = np.array([(1.5, 0, -2)], POINT)[0]
    kernel(point, (10, 3), 1, points)
    assert points.tolist() == [(3, 10, -2), (3, 13, -2)]

    def expected(p, steps, twice, all):
        all["mass"] += 2 * p["mass"]
        all["id"], all["charge"] = [10, 14], p["charge"]

    assert "matches expected" in kernel.check(point, (10, 4), True, points, against=expected).comparison
    with pytest.raises(wb.KernelError, match=r"all.id\[1\] is 15 against 14"):
        kernel.check(point, (10, 5), True, points, against=expected)
    with pytest.raises(wb.ArgumentError, match=r"(?s)14-byte structs.*align=True"):
        kernel(point, (1, 1), True, np.zeros(2, "f4,i2,f8"))
    with pytest.raises(wb.ArgumentError, match="pass 2 numbers"):
        kernel(point, (1, 2, 3), True, points)


def test_symbols_are_set_and_keep_their_values(backend):
    source = """__constant__ float weights[2][2]; __device__ int calls;
    __global__ void k(float* out) { *out = weights[1][0] * ++calls; }"""
    weights, out = numbers(4), numbers(1)
    kernel = build(source, target=backend.target, symbols={"weights": weights, "calls": 10})
    weights[:] = 0
    kernel(out), kernel(out)
    assert (
        out[0] == 24
        and kernel.symbol("calls") == 12
        and kernel.symbol("weights").tolist() == [[0, 1], [2, 3]]
    )
    kernel.check(out, against=lambda out: out.fill(22))


def test_a_kernel_may_have_no_parameters_and_opt_in_to_shared_memory(backend):
    source = "__global__ void k() { extern __shared__ int s[]; s[20000] = 1; }"
    assert build(source, target=backend.target, shared=80_004)() is None


def test_printf_goes_to_stdout(capsys):
    build('__global__ void k(int n) { printf("%d of %d\\n", threadIdx.x, n); }', 1, 2)(2)
    assert capsys.readouterr().out == "0 of 2\n1 of 2\n"


def test_tensors_are_written_in_place():
    torch = pytest.importorskip("torch")
    kernel, out = build(SAXPY, 1, 4), torch.zeros(2, 2)
    kernel(torch.tensor(2.0), torch.arange(4.0), out.T, 4)
    assert out.tolist() == [[0, 4], [2, 6]]
    with pytest.raises(wb.ArgumentError, match="requires a gradient"):
        kernel(1, torch.ones(4, requires_grad=True), out, 4)


def test_timing_takes_specs_and_leaves_arrays_alone(cupy):
    kernel, out = build(SAXPY, 1, 8, "cuda"), cupy.asarray(numbers())
    assert kernel.time(1, wb.spec(8), out, 8, max_runs=2).time_ms > 0
    assert (out.get() == numbers()).all()


def test_a_launch_uses_the_current_stream(fake_gpu):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        build(SAXPY, 1, 8, "cuda")(1, cupy.asarray(numbers()), cupy.asarray(numbers()), 8)
    assert fake_gpu.launches[-1].stream == stream.ptr


def test_an_export_needs_only_cupy_and_spares_the_source(cupy, tmp_path):
    source = "__constant__ float c; __global__ void k(float* x, float* y) { *x = c; *y += 1; }"
    (tmp_path / "k.cu").write_text(source)
    code, launcher = build(tmp_path / "k.cu", target="cuda", symbols={"c": 4}).export(tmp_path)
    assert code.name == "k.ptx" and (tmp_path / "k.cu").read_text() == source
    x = cupy.zeros(1, np.float32)
    runpy.run_path(launcher)["k"](x, x)
    assert x.item() == 5 and "workbench" not in launcher.read_text()


def test_kernels_pickle_move_and_take_other_text():
    kernel = build(SAXPY.replace("a * x", "SIGN * x"), 1, 8, defines={"SIGN": -1})
    other = pickle.loads(pickle.dumps(kernel.for_worker())).on("sim:t4")
    other = other.with_source(other.source.replace("+=", "="))
    other(0, numbers(), out := numbers(), 8)
    assert (out == -numbers()).all() and other.launch_shapes == [((1, 1, 1), (8, 1, 1))]
    built = "build(grid=(1, 1, 1), block=(8, 1, 1), defines={'SIGN': -1})"
    assert repr(other) == f"<Kernel saxpy: 1 launch for a simulated T4, from {built}>"
    assert other.compile().arch == "sm_75"


ROTATE = """#include <cooperative_groups.h>
__global__ void rotate(float* x) {
    auto grid = cooperative_groups::this_grid();
    for (int step = 0; step < 3; step++) {
        float next = x[(grid.thread_rank() + 40) % grid.size()];
        grid.sync();
        x[grid.thread_rank()] = next;
        grid.sync();
    }
}"""


def test_a_barrier_of_the_grid_gets_a_cooperative_launch(backend):
    kernel, x = build(ROTATE, 5, 32, backend.target), backend.array(numbers(160))
    kernel(x)
    kernel(x)
    assert (backend.numpy(x) == np.roll(numbers(160), -240)).all()


def test_a_barrier_of_the_grid_orders_blocks_that_must_all_fit():
    kernel = build(ROTATE, 5, 32)
    kernel.check(numbers(160))
    assert kernel.predict(numbers(160)).predicted_ms > 0
    with pytest.raises(wb.sim.Fault, match="race"):
        kernel.with_source(ROTATE.replace("grid.sync()", "__syncthreads()", 1)).check(numbers(160))
    with pytest.raises(wb.ScheduleError, match="at most 216 blocks"):
        build(ROTATE, 217, 1024)
    assert wb.from_cuda(ROTATE.replace("grid.sync();", ""), options=["-G"]).build(9999, 256).grid[0] == 9999


def test_a_float_constant_may_be_computed_from_another():
    source = """typedef float real;
    const real gain = 4;
    static double const loss = -1 / gain;
    __global__ void k(float* x) { x[0] = loss; }"""
    build(source)(x := numbers(1))
    assert x[0] == -0.25


def test_one_array_for_restricted_pointers_gets_a_note_if_it_is_written():
    kernel = build("""#define ONLY __restrict__
    __global__ void k(float* ONLY a, float* ONLY b, float* ONLY sum) { *sum = *a + *b; }""")
    x = numbers()
    assert "b and sum share memory, but b is __restrict__" in kernel.check(numbers(), x, x).notes[0]
    assert not kernel.check(x[:4], x[:4], x[4:]).notes


def test_only_zero_is_a_null_pointer_in_a_repeated_call(cupy):
    kernel, x = (
        build("__global__ void k(float* x, float* y) { *x = !y; }", target="cuda"),
        cupy.zeros(1, "f4"),
    )
    kernel(x, 0)
    with pytest.raises(wb.ArgumentError, match="the int 5"):
        kernel(x, 5)


def test_a_symbol_is_read_on_the_gpu_that_ran_the_kernel(fake_gpu):
    import cupy

    kernel = build("__device__ int calls; __global__ void k(float* x) { ++calls; }", target="cuda")
    with cupy.cuda.Device(1):
        x = cupy.zeros(1, "f4")
    kernel(x)
    assert kernel.symbol("calls") == 1


def test_an_array_that_is_read_twice_and_written_is_one_piece_of_memory(backend):
    source = "__global__ void k(const int* a, const int* b, int* c) { c[0] = a[0] + 1; c[1] = b[0]; }"
    build(source, target=backend.target)(x := np.int32([4, 0]), x, x)
    assert x.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("symbols", "complaint"),
    [
        ({"fixed": 2}, "remove the `const`"),
        ({"taps": np.ones((2, 2), np.float32)}, "pad its rows"),
        ({"taps": [[1, 2], [3, 4]]}, "pad its rows"),
        ({"taps": [[1, 2, 3], [4]]}, "equally long"),
        ({"table": np.ones(2, np.float32)}, "as a parameter"),
    ],
)
def test_a_symbol_that_would_not_get_its_value_is_refused(symbols, complaint):
    source = """__constant__ const int fixed[2] = {1, 2}; __constant__ float taps[3][3];
    __device__ float* table;
    __global__ void k(int i) { table[i] = taps[i][i] + fixed[i]; }"""
    with pytest.raises(wb.ArgumentError, match=complaint):
        build(source, symbols=symbols)


def test_an_export_has_nothing_that_was_added_for_the_simulator(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel = wb.from_cuda("__global__ void k(int* x) { *x = 1; }", options=["-G"]).build(1, 1, target="sim")
    assert "__answer" not in kernel.export(tmp_path)[0].read_text()
