"""Kernels made from hand-written IR, which have no graph and no schedule."""

import pickle
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.support.handwritten import T, X, Y, axpy, double, doubling, elementwise, floats, numpy_axpy
from workbench import ir

x, y = floats(0), floats(1)


def test_it_is_a_kernel_with_no_schedule():
    kernel = double.build("sim", threads=128)
    assert isinstance(kernel, wb.Kernel) and not hasattr(kernel, "schedule")
    assert repr(kernel) == "<Kernel double: 1 launch for a simulated H100>"
    assert_array_equal(kernel(x), 2 * x)
    assert_array_equal(pickle.loads(pickle.dumps(kernel))(X=x), 2 * x)
    assert kernel.on("sim:t4").functions[0].target.name == "T4"
    assert "narrow_indices" in kernel.passes
    with pytest.raises(wb.ArgumentError, match=r"'X' should be float32\[256\], and is float64\[256\]"):
        kernel(x.astype(float))


def test_it_is_profiled_traced_and_shown():
    kernel = double.build("sim")
    profile = kernel.profile()
    assert (profile.requests, profile.global_efficiency, profile.suggestion) == (16, 1, None)
    assert profile.advice and kernel.trace(x)
    assert "grid 4" in kernel._repr_html_() and "global efficiency" in profile._repr_html_()
    for view in (wb.show.threads, wb.show.sectors, wb.show.cuda, wb.show.occupancy, wb.show.roofline):
        assert view(kernel).html


def test_a_workspace_joins_several_launches():
    first = elementwise(lambda i: ir.Store(T[i], X[i] + 1))
    second = elementwise(lambda i: ir.Store(Y[i], T[255 - i]), threads=32)
    assert_array_equal(wb.from_ir([first, second], "Y").build("sim")(x), x[::-1] + 1)
    both = wb.from_ir([first, second], ["T", "Y"]).build("sim")
    assert "in all 512 elements" in both.check(x, against=lambda x: (x + 1, x[::-1] + 1)).comparison


def test_sizes_may_be_symbolic(cupy):
    n = ir.size_variable("n")
    A, B = (ir.buffer(name, "int32", (n,)) for name in "AB")
    kernel = wb.from_ir(elementwise(lambda i: ir.Store(B[i], A[i] + 1), size=n), "B").build()
    for size in (5, 100):
        assert_array_equal(kernel(cupy.asarray(np.arange(size, dtype=np.int32))).get(), np.arange(size) + 1)
    assert kernel.check(wb.spec(70, "int32"), against=lambda a: a + 1)


@pytest.mark.parametrize("args", [(x,), (wb.spec(256),), (0 * x,), ()])
def test_check_compares_with_the_function(args):
    assert "matches <lambda>" in double.build("sim").check(*args, against=lambda x: 2 * x).comparison
    with pytest.raises(wb.KernelError, match="elements differ"):
        double.build("sim", factor=2.01).check(*args, against=lambda x: 2 * x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_tolerance_allows_a_long_sum_and_not_a_lost_tail(dtype):
    A, S = ir.buffer("A", dtype, (2000,)), ir.buffer("S", dtype, (1,))
    total = ir.buffer("total", A.dtype.computed_as, (1,), "local")

    def summing(terms):
        k = ir.variable("k", 0, terms)
        add = ir.loop(k, ir.Store(total[0], total[0] + A[k].astype(total.dtype)))
        return ir.function_of(ir.Allocate(total), ir.Store(total[0], 0), add, ir.Store(S[0], total[0]))

    code, data = wb.from_ir(summing, "S"), floats(size=2000).astype(dtype)
    assert code.build("sim", terms=2000).check(data, against=lambda a: a.sum(keepdims=True))
    with pytest.raises(wb.KernelError, match=r"S\[0\] is"):
        code.build("sim", terms=1980).check(data, against=lambda a: a.sum(keepdims=True))


@pytest.mark.parametrize("given", [x, wb.spec(256)])
def test_a_mask_does_not_widen_the_tolerance_of_the_other_elements(given):
    def masking(factor):
        return elementwise(lambda i: ir.Store(Y[i], wb.where(i < 200, X[i] - 1e9, factor * X[i])))

    def masked(x):
        return np.where(np.arange(256) < 200, x - 1e9, 2 * x)

    assert wb.from_ir(masking, "Y").build("sim", factor=2.0).check(given, against=masked)
    with pytest.raises(wb.KernelError, match=r"Y\[200\] is"):
        wb.from_ir(masking, "Y").build("sim", factor=2.01).check(given, against=masked)


def test_buffers_stand_for_their_names():
    assert_array_equal(wb.from_ir(doubling, Y, [X]).build("sim")(x), 2 * x)


def test_an_iterator_of_passes_serves_every_build():
    code = wb.from_ir(doubling, "Y", passes=iter(wb.PIPELINE))
    assert code.build("sim").source == code.build("sim").source == double.build("sim").source


def test_check_without_a_function_finds_faults_and_says_that_it_compared_nothing():
    assert "were not compared" in double.build("sim").check().comparison
    with pytest.raises(wb.sim.Fault, match="never written"):
        wb.from_ir(elementwise(lambda i: ir.Store(Y[i], X[i]), size=255), "Y").build("sim").check(x)


def test_generated_indices_stay_in_range():
    index, table = ir.buffer("I", "int32", (256,)), ir.buffer("T", "float32", (7,))
    gather = wb.from_ir(elementwise(lambda i: ir.Store(Y[i], table[index[i].astype(ir.INDEX)])), "Y").build(
        "sim"
    )
    assert gather.check(against=lambda index, table: table[index])


def test_an_argument_is_updated_in_place_on_the_simulator():
    kernel, updated = axpy.build("sim"), y.copy()
    assert kernel.check(2.0, x, updated, against=numpy_axpy)
    assert_array_equal(updated, y)
    assert kernel(2.0, x, updated) is None
    assert_allclose(updated, y + 2 * x, 1e-6)
    with pytest.raises(wb.KernelError, match=r"Y\[0\] is"):
        axpy.build("sim", sign=-1.0).check(2.0, x, y, against=numpy_axpy)
    with pytest.raises(wb.ArgumentError, match="updated argument 'Y' is read-only"):
        kernel(2.0, x, np.broadcast_to(y, y.shape))
    with pytest.raises(wb.ArgumentError, match="updated argument 'Y' should be"):
        kernel(2.0, x, y.tolist())


def test_an_argument_is_updated_in_place_on_a_gpu(cupy, tmp_path):
    kernel = axpy.build()
    for call in (kernel, runpy.run_path(kernel.export(tmp_path)[1])["axpy"]):
        on_host, on_gpu, wide = y.copy(), cupy.asarray(y), cupy.asarray(np.repeat(y, 2))
        for updated in (on_host, on_gpu, wide[::2]):
            for _ in range(2):
                assert call(1.0, cupy.asarray(x), updated) is None
        for updated in (on_host, on_gpu.get(), wide.get()[::2]):
            assert_allclose(updated, y + 2 * x, 1e-6)
        call(1.0, on_gpu, on_gpu)  # the input that it overlaps is read from a copy
        assert_allclose(on_gpu.get(), 2 * (y + 2 * x), 1e-6)
    assert kernel.time().runs


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (wb.from_ir("text", "Y"), "it is not IR"),
        (wb.from_ir([], "Y"), "it is not IR"),
        (wb.from_ir(doubling), "it has no result"),
        (wb.from_ir(doubling, "X"), "writes no global buffer 'X'"),
        (wb.from_ir(doubling, "Y", inputs=["Z"]), "no buffer or scalar 'Z'"),
        (wb.from_ir(doubling, "Y", inputs=[]), "reads 'X', which is not among its inputs"),
        (wb.from_ir(doubling, "Y", inputs=["X", "Y"]), "'Y' is named twice"),
        (wb.from_ir(lambda tile: doubling(), "Y"), "missing a required argument: 'tile'"),
        (
            wb.from_ir([doubling(), elementwise(lambda i: ir.Store(ir.buffer("X", "int8", 256)[i], 0))], "Y"),
            "two different parameters",
        ),
        (
            wb.from_ir(elementwise(lambda i: ir.Store(Y[i], 0), size=ir.size_variable("n")), "Y"),
            "no input gives the size n",
        ),
    ],
)
def test_mistakes_are_errors(code, cause):
    with pytest.raises(wb.ArgumentError, match=cause):
        code.build("sim")


def test_a_program_uses_only_its_own_kernels():
    with pytest.raises(wb.ArgumentError, match="no kernel of a schedule"):
        wb.kernels.saxpy.use(double.build("sim"))
