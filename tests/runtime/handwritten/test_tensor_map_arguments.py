"""A hand-written kernel's `CUtensorMap` takes (array, box, swizzle), through each way of running it."""

import runpy

import numpy as np
import pytest

import workbench as wb
from tests.runtime.test_tensor_maps import built, operands
from tests.sim.ptx.test_hopper import MATMUL, matmul_arguments, reference
from tests.support.ptx_runs import build
from workbench.targets import H100


def product_of(arguments):
    return arguments[0][0].astype(np.float32) @ arguments[1][0].T.astype(np.float32)


@pytest.mark.parametrize("is_exported", [False, True])
def test_on_a_gpu_the_driver_encodes_it(cupy, tmp_path, is_exported):
    if (target := wb.runtime.resolve_target("cuda")).capability != 90:
        pytest.skip("needs sm_90")
    kernel, arguments = build(MATMUL, 2, 160, target), matmul_arguments()
    run = runpy.run_path(str(kernel.export(tmp_path)[1]))["matmul"] if is_exported else kernel
    run(*arguments)
    np.testing.assert_array_equal(arguments[2][0], product_of(arguments))


def test_an_edit_of_a_generated_kernel_keeps_its_maps(cupy):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel, (a, b) = built(), operands()
    np.testing.assert_array_equal(kernel.with_source(kernel.source + "// edited")(a, b), a @ b)


def test_ptx_takes_it_too():
    arguments = matmul_arguments()
    wb.from_ptx(build(MATMUL, 2, 160, H100).entry.ptx).build(2, 160, target=H100)(*arguments)
    np.testing.assert_array_equal(arguments[2][0], product_of(arguments))


def test_a_spec_may_stand_for_the_array():
    arguments = matmul_arguments()
    specs = [(wb.spec(array.shape, array.dtype), *rest) for array, *rest in arguments[:3]]
    kernel = build(MATMUL, 2, 160, H100)
    assert kernel.predict(*specs, *arguments[3:]).time_ms == kernel.predict(*arguments).time_ms


def test_the_tuner_rejects_a_grid_that_leaves_boxes_out():
    pytest.importorskip("cuda.bindings.nvrtc")

    def space(code, knob):
        return code.build(knob("blocks", [2, 1]), 160)

    options = {"space": space, "against": reference, "target": "sim:h100", "progress": False}
    frame = wb.tune(wb.from_cuda(MATMUL), *matmul_arguments(), **options).frame
    statuses = dict(zip(frame.blocks, frame.status))
    assert statuses[2] == "ok" and "C[64, 0]" in statuses[1]
