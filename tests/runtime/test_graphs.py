"""Calls that are captured in a CUDA graph, and replayed on new data."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime.programs import gather, saxpy
from tests.runtime.test_streams import cuda_torch  # noqa: F401

LENGTH = 30_003


def whole_numbers(seed):
    return np.random.default_rng(seed).integers(-9, 10, LENGTH).astype(np.float32)


@pytest.fixture
def stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


def assert_replays(cupy, stream, prepare, expected):
    """`prepare(x, out)` gives the call to capture."""
    x, out = cupy.zeros(LENGTH, np.float32), cupy.zeros(LENGTH, np.float32)
    call = prepare(x, out)
    call()  # it compiles and loads
    x[...] = cupy.asarray(whole_numbers(0))
    stream.begin_capture()
    call()
    graph = stream.end_capture()
    assert not out.get().any()  # capturing has run nothing
    for seed in (1, 2):
        x[...] = cupy.asarray(whole_numbers(seed))
        graph.launch(stream)
        assert_array_equal(out.get(), expected(whole_numbers(seed)))


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_call_is_replayed(cupy, stream, tmp_path, is_exported):
    run = saxpy.kernel(2.0, wb.spec(LENGTH), wb.spec(LENGTH))
    if is_exported:
        run = runpy.run_path(str(run.export(tmp_path)[1]))["saxpy"]
    assert_replays(cupy, stream, lambda x, out: lambda: run(2.0, x, x, out=out), lambda x: 3 * x)


def test_a_look_back_clears_its_records_in_each_replay(cupy, stream):
    kernel = wb.kernels.full_cumsum.kernel(wb.spec(LENGTH))
    assert len(kernel.functions) == 2
    assert_replays(cupy, stream, lambda x, out: kernel.prepare(x, out=out), np.cumsum)


def test_a_prepared_gather_is_replayed_as_it_waits_for_no_check(cupy, stream):
    backwards = cupy.asarray(np.arange(LENGTH)[::-1].copy())
    kernel = gather.kernel(wb.spec(LENGTH), backwards)
    assert_replays(cupy, stream, lambda x, out: kernel.prepare(x, backwards, out=out), lambda x: x[::-1])


def test_a_hand_written_kernel_is_replayed(cupy, stream):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel = wb.from_cuda(
        """__global__ void negate(const float* X, float* Y, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) Y[i] = -X[i];
        }"""
    ).build(-(-LENGTH // 256), 256)
    assert_replays(cupy, stream, lambda x, out: lambda: kernel(x, out, LENGTH), np.negative)


@pytest.mark.gpu
def test_pytorch_captures_a_call_with_its_workspace(cuda_torch):  # noqa: F811
    x, graph = cuda_torch.zeros(LENGTH, device="cuda"), cuda_torch.cuda.CUDAGraph()
    wb.kernels.full_cumsum(x)
    with cuda_torch.cuda.graph(graph):
        result = wb.kernels.full_cumsum(x)
    for seed in (1, 2):
        x.copy_(cuda_torch.from_numpy(whole_numbers(seed)))
        graph.replay()
        assert_array_equal(result.cpu().numpy(), np.cumsum(whole_numbers(seed)))
