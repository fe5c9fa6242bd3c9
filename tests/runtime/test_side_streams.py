"""Calls on several streams at once share no workspace, and each follows its own stream's earlier work."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb

LENGTH = 30_003


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(("name", "in_numpy"), [("full_cumsum", np.cumsum), ("full_sum", np.sum)])
def test_kernels_with_workspaces_run_on_three_streams_at_once(cupy, tmp_path, name, in_numpy, is_exported):
    kernel = getattr(wb.kernels, name).kernel(wb.spec(8 * LENGTH if name == "full_sum" else LENGTH))
    assert len(kernel.functions) > 1
    shape = kernel.graph.inputs[0].static_shape
    if is_exported:
        kernel = runpy.run_path(str(kernel.export(tmp_path)[1]))[name]
    streams, runs = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for seed, stream in enumerate(2 * streams):
        values = np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)
        with stream:
            runs.append((stream, values, kernel(cupy.asarray(values))))
    for stream, values, result in runs:
        with stream:
            assert_array_equal(result.get(), in_numpy(values))


def test_a_hand_written_kernel_follows_the_work_of_its_stream(cupy):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel = wb.from_cuda("__global__ void twice(float* X) { X[threadIdx.x] *= 2; }").build(1, 64)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(np.arange(64, dtype=np.float32))
        for _ in range(3):
            kernel(x)
        assert_array_equal(x.get(), 8 * np.arange(64))
