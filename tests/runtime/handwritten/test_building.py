"""`wb.from_cuda`, `wb.from_ptx`, `%%cuda` and `build`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build
from workbench.cuda import compiler

EMPTY = "__global__ void k() {}"
PTX = """.version 8.0
.target sm_80
.address_size 64
.visible .entry fill(.param .u64 p0, .param .b32 p1, .param .b32 p2) .reqntid 4
{
    .reg .b32 %r<5>; .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [p0]; ld.param.b32 %r1, [p1]; ld.param.b32 %r2, [p2];
    mov.u32 %r3, %tid.x; mul.wide.u32 %rd2, %r3, 4; add.s64 %rd3, %rd1, %rd2;
    cvt.rn.f32.u32 %r4, %r2; add.f32 %r4, %r4, %r1;
    st.global.b32 [%rd3], %r4;
    ret;
}"""


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"grid": 0}, "at least 1"),
        ({"block": (4, -1)}, "at least 1"),
        ({"grid": 4.0}, "must be integers"),
        ({"grid": None}, "must be integers"),
        ({"grid": (1, 1, 1, 1)}, "4 extents"),
        ({"shared": -4}, "no number of bytes"),
        ({"block": (64, 32)}, "2,048 threads"),
        ({"block": (1, 1, 128)}, "blockDim.z would be 128"),
        ({"grid": (1, 70_000)}, "gridDim.y would be 70,000"),
        ({"shared": 200_000}, "the A100 allows 166,912"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse_is_refused(options, complaint):
    with pytest.raises(wb.Error, match=complaint):
        build(EMPTY, **options)


def test_extents_may_be_numpys():
    assert build(EMPTY, np.array([2, 3]), [np.int32(4)]).launch_shapes == [((2, 3, 1), (4, 1, 1))]


def test_the_kernels_own_needs_count():
    with pytest.raises(wb.ScheduleError, match="__launch_bounds__ allows 64"):
        build("__global__ void __launch_bounds__(64) k() {}", 1, 128)
    shared = "__global__ void k(int* x) { __shared__ int s[N]; s[x[0]] = 1; x[1] = s[x[2]]; }"
    with pytest.raises(wb.ScheduleError, match="declares 52,000 bytes"):
        build(shared, defines={"N": 13_000})
    with pytest.raises(wb.ScheduleError, match="needs 70,000 bytes"):
        build(shared, defines={"N": 10_000}, shared=30_000, target="sim:t4")
    greedy = """__global__ void k(volatile float* x) {
        float r[80];
        _Pragma("unroll") for (int i = 0; i < 80; i++) r[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 80; i++) x[i] = r[79 - i];
    }"""
    with pytest.raises(wb.ScheduleError, match="1,024 threads can have 64 each"):
        build(greedy, 1, 1024)


@pytest.mark.parametrize(
    ("symbols", "complaint"),
    [
        ({"weight": 1}, "did you mean 'weights'"),
        ({"weights": np.zeros(5, np.float32)}, "has 16 bytes, and the value has 20"),
        ({"weights": np.zeros(2)}, "convert it to float32"),
        ({"weights": "abc"}, "numbers that fit float32"),
        ([1], "not a dict"),
    ],
)
def test_a_wrong_symbol_is_named(symbols, complaint):
    with pytest.raises(wb.ArgumentError, match=complaint):
        build(
            "__constant__ float weights[4]; __global__ void k(float* x) { *x = weights[1]; }", symbols=symbols
        )


def test_a_build_may_choose_a_templates_instance():
    source = "template <class T, int N> __global__ void fill(T* x) { *x = N; }"
    build(source, name="fill<double, 7>")(x := np.zeros(1))
    assert x[0] == 7


def test_warnings_and_unused_defines_are_notes():
    kernel = build("__global__ void k(int* x) {\n int spare = 1;\n *x = 1; }", defines={"TYLE": 1})
    warning, define = kernel.check(np.zeros(1, np.int32)).notes
    assert "line 2" in warning and '"spare"' in warning and "never uses the define TYLE" in define


def test_ptx_runs_without_nvrtc(monkeypatch, backend):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(compiler, "_nvrtc", compiler._nvrtc.__wrapped__)
    code, x = pickle.loads(pickle.dumps(wb.from_ptx(PTX))), backend.array(np.zeros(4, np.float32))
    kernel = code.build(1, 4, target=backend.target)
    kernel(x, 256, 2**31)  # the instructions show that one is a float, and the other an integer
    assert backend.numpy(x).tolist() == [2**31 + 256] * 4
    with pytest.raises(wb.ArgumentError, match=r"'arg2' should be a scalar of \.b32"):
        kernel(x, 1, 0.5)
    with pytest.raises(wb.SetupError, match=r"(?s)NVRTC is not installed.*install"):
        wb.from_cuda("__global__ void never_compiled() {}").build(1, 1, target="sim")


def test_ptx_has_its_own_limits():
    code = wb.from_ptx(PTX)
    for options, complaint in [
        ({"block": 8}, "requires blocks of 4"),
        ({"target": "sim:t4"}, "PTX is for sm_80, and the T4 is sm_75"),
        ({"defines": {"N": 1}}, "no macros"),
        ({"name": "full"}, "did you mean 'fill'"),
    ]:
        with pytest.raises(wb.Error, match=complaint):
            code.build(**{"grid": 1, "block": 4, "target": "sim"} | options)
    with pytest.raises(wb.ArgumentError, match="no grid and block yet"):
        code()
    with pytest.raises(AttributeError, match=r"write \.build\(grid, block\)\.check"):
        code.check()


def test_a_cell_of_cuda_keeps_the_notebooks_line_numbers():
    pytest.importorskip("cuda.bindings.nvrtc")
    script = r'''
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import workbench")
shell.run_cell("""%%cuda code k<int, 3> -DONE={1}
template <class T, int N> __global__ void k(T* x) {
    x[N] = int ONE;
}""")
shell.run_cell("import numpy; code.build(1, 1, target='sim')(numpy.zeros(3, 'int32'))")
shell.run_cell("%%cuda\nint x;")
'''
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "line 3 of the CUDA: x[N] = int ONE;" in printed and "out of bounds" in printed
    assert "needs a name for a Python variable" in printed and printed.count("At line") == 1


def test_a_grid_must_have_whole_clusters():
    source = "__global__ void __cluster_dims__(2, 1, 1) k() {}"
    assert build(source, 4, target="sim:h100").grid == (4, 1, 1)
    with pytest.raises(wb.ScheduleError, match="whole clusters"):
        build(source, 3, target="sim:h100")
