"""Schedules that `python -m tuning.fuzz` found to be wrong or to crash, cut down to the steps that matter."""

import numpy as np

import workbench as wb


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
