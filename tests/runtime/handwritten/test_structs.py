"""Structs as arguments: by value with arrays in them, and the dtypes that stand for them."""

import pickle
import re
import runpy
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build, fault_of
from workbench.runtime.binding import bind

DOUBLE = """typedef struct { int width; int height; int stride; float* elements; } Matrix;
__global__ void twice(const Matrix A, Matrix B) {
    int row = blockIdx.x, col = threadIdx.x;
    if (col < B.width) B.elements[row * B.stride + col] = 2 * A.elements[row * A.stride + col]; // here
}"""
PARAMS = """#include <cuda_fp16.h>
#define STRIDE(name) long long name##_stride
enum Mode : unsigned char { plain, last = 200 };
struct Inputs { const half* __restrict__ q; STRIDE(q); };
template <class T, int N> class Params : public Inputs {
    char tag;
  public:
    static constexpr int rank = N;
    struct Range { short low; double high; } ranges[2];
    float3 scale; dim3 shape; int table[2][3]; Mode mode; bool causal; half bias;
    T* outs[N]; const void* mask; Params* next;
    __device__ int get() const { return tag; }
};
__global__ void k(const __grid_constant__ Params<double, 2> p) {
    double values[] = {p.q[p.q_stride], p.get(), p.ranges[1].low, p.ranges[1].high, p.scale.z, p.shape.y,
                       p.table[1][0], p.mode, p.causal, p.bias, !p.mask};
    for (int i = 0; i < 11; ++i) p.outs[threadIdx.x][i] = values[i] + threadIdx.x;
}"""
POINTS = """struct Point { char kind; int id; float x, y; };
union Bits { int i; float f; }; struct Flags { int low : 4, high : 4; };
__global__ void k(Point p, Point* all, Bits bits, Flags flags) { all->x = p.y + bits.f + flags.high; }"""
POINT = np.dtype([("kind", "i1"), ("id", "i4"), ("x", "f4"), ("y", "f4")], align=True)
BITS, FLAGS = np.array((1.5,), [("f", "f4")]), np.array((0x20,), [("all", "i4")])
Named = namedtuple("Named", "elements width height stride")


@dataclass(frozen=True, slots=True)
class Matrix:
    width: int
    height: int
    stride: int
    elements: object


def matrix(elements, kind=Matrix):
    return kind(width=4, height=3, stride=4, elements=elements)


def arrays():
    return np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((3, 4), np.float32)


def twice(A, B):
    B.elements[:] = 2 * A.elements


def test_a_struct_holds_arrays_that_are_written_in_place(backend):
    kernel, (a, b) = pickle.loads(pickle.dumps(build(DOUBLE, 3, 4, backend.target))), arrays()
    for kind in (Matrix, Named, dict, SimpleNamespace):
        out = backend.array(b)
        kernel((4, np.int64(3), 4.0, backend.array(a)), B=matrix(out, kind))
        assert (backend.numpy(out) == 2 * a).all()
    kernel(matrix(a), matrix(a))
    assert a[2, 3] == 22


def test_the_layout_is_the_compilers(backend):
    outs = [np.zeros(11), np.zeros(11)]
    params = {"q": np.float16([0, 1]), "q_stride": 1, "tag": 2, "ranges": [(0, 0), {"low": 3, "high": 4.5}]}
    params |= {"scale": (0, 0, 5), "shape": (1, 6, 1), "table": np.arange(4, 10).reshape(2, 3), "mode": 200}
    params |= {"causal": True, "bias": 0.5, "outs": outs, "mask": None, "next": None}
    kernel, values = build(PARAMS, 1, 2, backend.target), np.array([1, 2, 3, 4.5, 5, 6, 7, 200, 1, 0.5, 1])
    kernel(params)
    assert (outs[0] == values).all() and (outs[1] == values + 1).all()

    def expected(p):
        assert (p["table"] == params["table"]).all() and p["ranges"] == params["ranges"]
        p["outs"][0][:] = p["outs"][1][:] = values

    with pytest.raises(wb.KernelError, match=r"p\.outs\[1\]\[\d+\] is"):
        kernel.check(params, against=expected)
    with pytest.raises(wb.ArgumentError, match=r"'p.table\[0\]' should be a int\[3\], and is a list of 2"):
        kernel(params | {"table": [[1, 2], [3, 4]]})


@pytest.mark.parametrize("kind", [Matrix, Named, SimpleNamespace])
def test_against_gets_the_same_kind_with_copies(kind):
    def expected(A, B):
        assert type(A) is tuple and type(B) is kind and (B.width, B.height) == (4, 3)
        B.elements[:] = 2 * A[3]

    a, b = arrays()
    assert "matches" in build(DOUBLE, 3, 4).check((4, 3, 4, a), matrix(b, kind), against=expected).comparison
    assert not b.any()


def test_faults_counters_and_traces_name_the_fields():
    a, b = arrays()
    assert "A.elements" in fault_of(DOUBLE, 3, 4, matrix(a[:2]), matrix(b)).reason
    with pytest.raises(wb.sim.Fault, match=r"B.elements\[2, 0\] is never written") as caught:
        build(DOUBLE, 2, 4).check(matrix(a), matrix(b), against=twice)
    assert caught.value.line == 4
    kernel, args = build(DOUBLE, 3, 4), (matrix(wb.spec((3, 4))), matrix(b))
    counted = {(row.buffer, row.kind) for row in kernel.profile(*args).accesses}
    assert counted == {("A.elements", "load"), ("B.elements", "store")}
    assert {event.buffer for event in kernel.trace(*args).events} == {"A.elements", "B.elements"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a: (4, 3, a),
            r"has 4 fields, not 3.*\(width: int, height: int, stride: int, elements: float \*",
        ),
        (lambda a: {"width": 4, "height": 3, "elements": a}, "lacks the field 'stride'"),
        (lambda a: matrix(a, dict) | {"pitch": 1}, "has no field 'pitch'"),
        (lambda a: (4.5, 3, 4, a), "'A.width' should be a scalar of int"),
        (lambda a: (4, 3, 4, a.astype(float)), r"'A.elements' is for a float \*, and is float64"),
        (lambda a: 7, "is for a Matrix, and is the int 7"),
        (lambda a: a, r"should be a Matrix of 24 bytes.*a tuple"),
    ],
)
def test_wrong_fields_are_refused(change, message):
    a, b = arrays()
    with pytest.raises(wb.ArgumentError, match=f"(?s){message}"):
        build(DOUBLE, 3, 4)(change(a), matrix(b))


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("i1,i4,f4,f4,V3", "'id' is int32 at byte 4, and the dtype has no field that starts at byte 4"),
        (np.dtype("i1,f4,i4,f4", align=True), "'id' is int32 at byte 4, where the dtype has float32"),
        (np.dtype(list(zip(["kind", "id", "y", "x"], ["i1", "i4", "f4", "f4"])), align=True), "at byte 12"),
        (("f4", 4), "'kind' is int8 at byte 0, where the dtype has float32"),
    ],
)
def test_a_dtype_of_the_right_size_must_have_the_right_fields(dtype, message):
    kernel, wrong, right = build(POINTS), np.zeros(1, dtype), np.zeros(1, POINT)
    for args in ((wrong[0], right), (right[0], wrong)):
        with pytest.raises(wb.ArgumentError, match=message) as caught:
            kernel(*args, BITS, FLAGS)
        assert eval(re.search(r"np\.dtype.*", caught.value.fix)[0]) == POINT


def test_what_has_no_plain_layout_takes_a_numpy_struct():
    kernel, points = build(POINTS), np.zeros(1, POINT)
    kernel((0, 0, 0, 4), points, BITS, FLAGS)
    assert points["x"] == 7.5
    for args in (((1.5,), FLAGS), (BITS, (0, 2))):
        with pytest.raises(wb.ArgumentError, match=r"(?s)are not known.*structured dtype"):
            kernel(points[0], points, *args)
    for rows in (list(arrays()), arrays()[0]):
        with pytest.raises(wb.ArgumentError, match="a pointer to pointers takes only GPU addresses"):
            build("__global__ void k(float** rows) {}")(rows)


def test_the_explorer_takes_structs():
    pytest.importorskip("cuda.bindings.nvrtc")
    args = map(matrix, arrays())
    with closing(wb.explore(wb.from_cuda(DOUBLE), *args, space=lambda code, knob: code.build(3, 4))) as view:
        assert {row.buffer for row in view.profile.accesses} == {"A.elements", "B.elements"}


def test_each_array_of_a_struct_has_its_own_uses():
    kernel, (a, b) = build(DOUBLE, 3, 4), arrays()
    uses = kernel.pointer_uses(bind(kernel.signature, (matrix(a), matrix(b))))
    assert (uses.read, uses.written) == ({3}, {7})


def test_a_pointer_that_is_chosen_at_run_time_may_reach_any_array():
    source = """namespace { struct Rows { float* rows[2]; }; }
    __global__ void k(Rows s, int row, size_t at) { s.rows[row][at] = -1; }"""
    kernel, (a, b) = build(source), arrays()
    assert kernel.pointer_uses(bind(kernel.signature, (([a, b],), 1, 5))).written == {0, 1}

    def expected(s, row, at):
        s[0][row].flat[at] = -1

    kernel.check(([a, b],), 1, 5, against=expected)
    assert not b.any()
    accesses = kernel.profile(([a, b],), 1, 5).accesses
    assert [row.buffer for row in accesses if row.scope == "global"] == ["s.rows[1]"]


def test_a_vector_takes_no_bytes_of_another_type():
    kernel, out = build("__global__ void k(float4 v, float* out) { *out = v.w; }"), np.zeros(1, np.float32)
    for right in (
        np.float32([[1, 2], [3, 4]]),
        np.array((1, 2, 3, 4), "f4,f4,f4,f4"),
        np.int32([1, 2, 3, 4]),
    ):
        out[:] = 0
        kernel(right, out)
        assert out == 4
    for wrong in (np.ones((2, 2), np.int32), np.ones((4, 4), np.uint8), np.zeros((), "f4,f4,f4,i4")):
        with pytest.raises(wb.ArgumentError, match=r"'v' .* float4"):
            kernel(wrong, out)


def test_structs_are_timed_and_exported(cupy, tmp_path):
    kernel, (a, b) = build(DOUBLE, 3, 4, "cuda"), map(cupy.asarray, arrays())
    kernel.time(matrix(wb.spec((3, 4))), matrix(b))
    assert not b.get().any()
    runpy.run_path(kernel.export(tmp_path)[1])["twice"](matrix(a, dict), matrix(b))
    assert (b.get() == 2 * a.get()).all()


def tune_for(target):
    a, b = arrays()
    b.flags.writeable = False  # the tuner works on copies

    def space(code, knob):
        return code.build(knob("rows", [3, 2]), 4)

    local = make_dataclass("Local", Named._fields)  # a worker cannot import it, as with a notebook's
    args, options = (matrix(a, local), matrix(b, SimpleNamespace)), {"target": target, "progress": False}
    frame = wb.tune(wb.from_cuda(DOUBLE), *args, space=space, **options).frame
    statuses = dict(zip(frame.rows, frame.status))
    assert statuses[3] == "ok" and statuses[2].startswith("wrong result: B.elements[2, 0]")


def test_structs_are_tuned_on_the_simulator():
    pytest.importorskip("cuda.bindings.nvrtc")
    tune_for("sim")


def test_structs_are_tuned_on_a_gpu(gpu):
    pytest.importorskip("cuda.bindings.nvrtc")
    tune_for("cuda")


def test_a_struct_in_symbols_takes_no_plain_numbers():
    source = "struct P { float x, y; }; __constant__ P at[2]; __global__ void k(float* y) { *y = at[0].y; }"
    with pytest.raises(wb.ArgumentError, match="structured dtype"):
        build(source, symbols={"at": np.array([1.0, 2.0])})
    build(source, symbols={"at": np.array([(1, 2)], "f4,f4")})(y := np.zeros(1, np.float32))
    assert y == 2
