"""Which outputs the default schedule stores from another's launch."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb
from tests.support.random_schedules import statements_of_a_thread


def test_an_output_that_needs_a_launch_leaves_the_others_fused():
    def function(X):
        Y = np.exp(X)
        return Y + 1, Y, np.tile(Y[0], 3), np.tile(Y[0], 3)[::2] * 2

    x = np.random.default_rng(0).random((6, 10), np.float32)
    kernel = wb.program(function).kernel(x, target="sim")
    kernel.check(x, against=function)
    assert len(kernel.functions) == 3
    assert not any("could not" in note for note in kernel.schedule.notes)


def test_an_output_does_not_make_each_thread_compute_all_of_a_fused_reduction():
    def function(x):
        windows = sliding_window_view(x, 5)
        top = windows.max(-1)
        return top[::-1] + top, top * 2, windows.var(-1) + top

    x = np.random.default_rng(0).random(1000, np.float32)
    kernel = wb.program(function).kernel(x, target="sim")
    assert statements_of_a_thread(kernel, [x]) < 500
    kernel.check(x, against=function)


def test_an_output_that_reads_a_staged_input_the_other_way_does_not_widen_its_tile():
    @wb.program
    def both_ways(X):
        Y = np.maximum(X, 0)
        return Y, Y[::-1]

    kernel = both_ways.kernel(wb.spec((5001, 3)), target="sim")
    assert max(launch.registers for launch in kernel.predict().launches) < 64
    kernel.check()
