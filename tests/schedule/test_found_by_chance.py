"""Schedules that `python -m tuning.fuzz` found to be wrong or to crash, cut down to the steps that matter."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_on_host
from tests.support.programs import matmul


def counting(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(dtype)


def test_a_reduction_is_inlined_into_a_tile_that_is_computed_as_it_is_filled():
    @wb.program
    def doubled_sums(X):
        k = wb.axis(X.shape[1], "k")
        T = wb.compute(X.shape[:1], lambda i: wb.sum(X[i, k], k), name="T")
        P = wb.compute(T.shape, lambda i: 2 * T[i], name="P")
        return wb.compute((3, *T.shape), lambda i, j: P[j] + i, name="U")

    x = counting(5, 6)
    schedule = doubled_sums.schedule(x).stage("P", "shared", at="U.i").inline("P").inline("T")
    np.testing.assert_array_equal(schedule.build("sim")(x), 2 * x.sum(1) + np.arange(3)[:, None])


def test_a_precomputed_index_has_one_width_in_all_launches():
    @wb.program
    def shifted(X):
        return wb.compute((4, 3), lambda i, j: (wb.where(X[i] > 0, i, 0) + j) * 1.5, name="Y")

    x = np.array([1, 1, -1, 1], np.float32)
    kernel = shifted.schedule(x).precompute("P", "i").build("sim")
    np.testing.assert_array_equal(run_on_host(kernel, x), 1.5 * np.add.outer([0, 1, 0, 3], range(3)))


def test_idle_blocks_store_nothing_when_their_first_loop_is_a_reduction_that_runs_once():
    @wb.program
    def totals(X):
        k = wb.axis(X.shape[2], "k")
        return wb.compute(X.shape[:2], lambda i, j: wb.sum(X[i, j, k], k), name="Y")

    x = counting(2, 3, 8)
    s = (
        totals.schedule(x)
        .fuse("i", "j", into="f")
        .split("f", 4, into=("a", "b"))
        .fuse("a", "b", into="block")
    )
    s = s.split("k", 8, into=("once", "k")).bind("block", "blockIdx.x").stage("X", "shared", at="once")
    np.testing.assert_array_equal(s.build("sim")(x), x.sum(2))


def on_warpgroups(columns, warpgroups, fragments, has_producer_warp, min_blocks):
    half = wb.spec((1024, 1024), "float16")
    s = matmul.schedule(half, half).split("i", 64, into=("i", "m")).split("i", fragments, into=("i", "own"))
    s = s.split("i", warpgroups, into=("i", "group")).split("j", columns, into=("j", "n"))
    s = s.split("k", 16, into=("step", "k")).reorder("i", "j", "group", "step", "own", "m", "n", "k")
    s = s.bind("i", "blockIdx.y").bind("j", "blockIdx.x").bind("group", "threadIdx.y").unroll("own")
    s = s.tensorize("m", "n", "k", instruction="wgmma").min_blocks(min_blocks)
    for name in "AB":
        s = s.stage(name, "shared", at="step", swizzle=True, buffers=2, bulk=True)
    return (s.specialize() if has_producer_warp else s).build("sim")


@pytest.mark.parametrize(
    "shape, message",
    [
        ((208, 4, 1, False, 1), "needs 130 registers, and with 512 threads it can have 128"),
        ((256, 3, 1, True, 1), "needs 154 registers, and with 512 threads it can have 128"),
        ((128, 2, 1, True, 2), "needs 90 registers, and with 384 threads in each of 2 blocks it can have 80"),
        ((64, 6, 2, False, 1), "needs 90 registers, and with 768 threads it can have 80"),
        ((128, 3, 2, True, 1), "needs 154 registers, and with 512 threads it can have 152"),
        ((256, 1, 2, False, 1), "needs 282 registers, and with 128 threads it can have 255"),
    ],
)
def test_accumulators_of_wgmma_that_ptxas_cannot_keep_in_registers_are_refused(shape, message):
    with pytest.raises(wb.ScheduleError, match=message):
        on_warpgroups(*shape)


@pytest.mark.parametrize("shape", [(192, 4, 1, False, 1), (128, 2, 2, True, 1)])
def test_accumulators_of_wgmma_that_just_fit_are_not_spilt(shape):
    pytest.importorskip("cuda.bindings.nvrtc")
    compiled = on_warpgroups(*shape).compile()
    assert compiled.spill_bytes == 0 and "serializ" not in compiled.log
