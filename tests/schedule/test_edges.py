"""A thread's tile goes on past its tensor's edges, so that padded and clamped reads pick registers."""

import numpy as np
import pytest

import workbench as wb
from workbench.cost_model.registers import indexed_at_run_time

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


def padded(X, width, mode):
    return np.pad(X, width, mode, **({"constant_values": 7} if mode == "constant" else {}))


def in_registers(program, x, kept):
    """Each thread takes 3 x 4 results, and holds its part of `kept` in registers."""
    s = program.schedule(x)
    for name in [tensor.buffer.name for tensor in s.graph.tensors[:-1]]:
        s = s if name == kept else s.inline(name)
    s = s.split("i", 3, into=("i", "row")).split("j", 4, into=("j", "lane")).reorder("i", "j", "row", "lane")
    s = s.bind("i", "blockIdx.x").bind("j", "threadIdx.x").unroll("row").vectorize("lane")
    return (s.stage("X", "local", at="j", width=4) if kept == "X" else s.compute_at(kept, "j")).build("sim")


def has_only_constant_indices(kernel):
    return not indexed_at_run_time(kernel.predict().launches[0].sample.launch)


@pytest.mark.parametrize("kept", ["X", "P"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(20, 24), (17, 19)])
def test_a_tile_holds_what_numpy_pads_with(kept, mode, shape):
    def corners(X):
        Q = padded(X, 2, mode)
        return Q[:-4, :-4] + 2 * Q[4:, :-4] + 3 * Q[:-4, 4:] + 5 * Q[4:, 4:] + Q[2:-2, 2:-2]

    @wb.program
    def program(X):
        return corners(wb.compute(X.shape, lambda i, j: X[i, j] + 0, name="P") if kept == "P" else X)

    x = np.random.default_rng(0).integers(0, 1000, shape, np.int32)
    kernel = in_registers(program, x, kept)
    np.testing.assert_array_equal(kernel(x), corners(x))
    kernel.check(x)
    # A thread has not computed the cells at a producer's other end.
    assert has_only_constant_indices(kernel) == ((kept, mode) != ("P", "wrap"))


@pytest.mark.parametrize("kept", ["X", "P"])
def test_reads_that_treat_an_edge_differently_each_get_their_own_value(kept):
    def mixed(X):
        edge, mirror, seven = (padded(X, 6, mode) for mode in ("edge", "reflect", "constant"))
        return edge[:-12, 6:-6] + 2 * mirror[1:-11, 6:-6] + 3 * seven[5:-7, :-12] + np.pad(X, 1)[2:, 2:]

    @wb.program
    def program(X):
        return mixed(wb.compute(X.shape, lambda i, j: X[i, j] + 0, name="P") if kept == "P" else X)

    x = np.random.default_rng(0).integers(0, 1000, (13, 16), np.int32)
    np.testing.assert_array_equal(in_registers(program, x, kept)(x), mixed(x))


def test_a_sum_that_overshoots_its_end_still_adds_zeros():
    @wb.program
    def program(X):
        k = wb.axis(7, "k")
        return wb.compute(4, lambda i: wb.sum(X[k], k) + X[wb.minimum(i + 5, 6)], name="Y")

    x = np.arange(1, 8, dtype=np.float32)
    s = program.schedule(x).split("k", 4).bind("i", "threadIdx.x").stage("X", "local", at="i")
    np.testing.assert_array_equal(s.build("sim")(x), 28 + x[[5, 6, 6, 6]])


def test_a_vector_of_fused_loops_stays_wide_under_a_guard():
    program = wb.program(lambda X: wb.compute(X.shape, lambda i, c: X[i, c] + X[i, c], name="Y"))
    x = np.arange(3 * 22, dtype=np.float32).reshape(22, 3)
    s = program.schedule(x).split("i", 4, into=("i", "pixel")).fuse("pixel", "c", into="lane")
    kernel = s.bind("i", "threadIdx.x").vectorize("lane").build("sim")
    assert "copy_as<float4>(&Y" in kernel.source
    np.testing.assert_array_equal(kernel(x), 2 * x)
