"""Kernels with bulk copies get the right tensor maps through each way of launching them."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import sympy
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime.test_streams import cuda_torch, torch  # noqa: F401
from workbench.kernels import matmul
from workbench.runtime.launcher.tensor_maps import TensorMapParam


def operands(rows=72, seed=0):
    """Small whole numbers, whose products are exact."""
    random = np.random.default_rng(seed)
    return [random.integers(-2, 3, shape).astype(np.float16) for shape in ((rows, 80), (80, 72))]


def built(rows=72):
    target = wb.runtime.resolve_target("cuda")
    if target.capability != 90:
        pytest.skip("needs sm_90")
    s = matmul.schedule(wb.spec((rows, 80), "float16"), wb.spec((80, 72), "float16"))
    s = s.split("i", 64, into=("i", "m")).split("j", 64, into=("j", "n"))
    s = s.split("k", 16, into=("k", "k16")).split("k", 4, into=("step", "group"))
    s = s.reorder("i", "j", "step", "group", "m", "n", "k16").bind("i", "blockIdx.y").bind("j", "blockIdx.x")
    s = s.unroll("group").tensorize("m", "n", "k16", instruction="wgmma")
    for operand in "AB":
        s = s.stage(operand, "shared", at="step", swizzle=True, buffers=3, bulk=True)
    kernel = s.stage("C", "shared", at="j", swizzle=True, bulk=True).build(target)
    assert len(kernel.rendered.tensor_maps[0]) == 3
    return kernel


@pytest.fixture(params=["kernel", "exported"])
def run(request, cupy, tmp_path):
    kernel = built()
    return kernel if request.param == "kernel" else runpy.run_path(str(kernel.export(tmp_path)[1]))["matmul"]


def test_each_call_gets_the_maps_of_its_own_arrays(cupy, run):
    pairs = [operands(seed=seed) for seed in range(2)]
    on_gpu = [list(map(cupy.asarray, pair)) for pair in pairs]
    for (a, b), arrays in 2 * list(zip(pairs, on_gpu)):
        assert_array_equal(run(*arrays).get(), a @ b)
    assert_array_equal(run(a, b), a @ b)


def test_arrays_that_start_off_a_boundary_are_right_too(cupy, run):
    a, b = operands()
    shifted, out = (cupy.zeros(72 * n + 1, np.float16)[1:].reshape(72, n) for n in (80, 72))
    shifted[...] = cupy.asarray(a)
    assert_array_equal(run(shifted, cupy.asarray(b), out=out).get(), a @ b)


def test_a_thread_that_has_not_used_the_gpu_may_repeat_a_call(cupy, run):
    """The driver makes a map only in a thread that has a context, and PyTorch's backward pass has its own."""
    (a, b), outs = operands(), [cupy.zeros((72, 72), np.float16) for _ in range(2)]
    call = partial(run, cupy.asarray(a), cupy.asarray(b))
    call(out=outs[0])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call, out=outs[1]).result()
    assert_array_equal(outs[1].get(), a @ b)


def test_a_prepared_call_is_timed_and_captured(cupy):
    a, b = operands()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        launch = built().prepare(cupy.asarray(a), cupy.asarray(b))
        stream.begin_capture()
        launch()
        stream.end_capture().launch(stream)
        assert_array_equal(launch.results[0].get(), a @ b)
        assert wb.runtime.time_call(launch, max_runs=1).time_ms > 0


def test_a_symbolic_size_reaches_the_map(cupy):
    kernel = built(sympy.Symbol("m"))
    for rows in (8, 130):
        a, b = operands(rows)
        assert_array_equal(kernel(a, b), a @ b)


@pytest.mark.parametrize("library", ["torch", pytest.param("cuda_torch", marks=pytest.mark.gpu)])
def test_pytorchs_tensors_get_maps(request, library):
    module, (a, b) = request.getfixturevalue(library), operands()
    tensors = [module.tensor(x, device="cpu" if library == "torch" else "cuda") for x in (a, b)]
    kernel = built()
    for _ in range(2):
        assert kernel(*tensors).tolist() == (a @ b).tolist()


def test_what_the_driver_refuses_is_an_error(fake_gpu):
    with pytest.raises(wb.KernelError, match="cuTensorMapEncodeTiled gave error 1"):
        TensorMapParam("A", 2, (64, 60), (64, 64), 128).encoder({})(4096)  # rows of 120 bytes
