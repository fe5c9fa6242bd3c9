"""The simulator's limit counts the steps that run, and its profile counts the atomics that meet."""

from itertools import pairwise

import numpy as np
import pytest

import workbench as wb
from tests.sim.by_hand import TX, kernel, number, tensor
from tests.support.irregular_programs import histogram
from workbench import ir
from workbench.kernels import GALLERY
from workbench.sim import Fault, running

STARTS, VALUES, Y = tensor("starts", 33, dtype=ir.INT32), tensor("values", 1076), tensor("Y", 32)


def row_sums():
    """A CSR sum. By its type alone, a row could have 2**32 terms."""
    k = ir.Var("k", ir.INDEX, role=ir.Role.LOOP)
    start, stop = (STARTS[TX + n].astype(ir.INDEX) for n in (0, 1))
    loop = ir.For(k, start, stop, (ir.Store(Y[TX], Y[TX] + VALUES[k]),))
    return kernel([STARTS, VALUES, Y], ir.Store(Y[TX], number(0)), loop)


def test_a_csr_sum_that_is_built_by_hand_simulates():
    starts = np.sort(np.random.default_rng(0).integers(0, 1077, 33)).astype(np.int32)
    starts[:2], starts[-1] = 0, 1076
    values = np.arange(1076, dtype=np.float32)
    sums = wb.simulate(row_sums(), starts=starts, values=values)["Y"]
    assert sums.tolist() == [values[a:b].sum() for a, b in pairwise(starts)]


def test_an_offset_past_the_array_is_a_fault():
    with pytest.raises(Fault, match="values"):
        wb.simulate(row_sums(), starts=np.arange(33, dtype=np.int32) * 40, values=np.ones(1076, np.float32))


def test_a_loop_over_data_is_stopped_at_the_limit(monkeypatch):
    def count_down(N):
        return wb.compute(N.shape, lambda i: wb.iterate(lambda s: s - 1, N[i], 10**15, lambda s: s == 0))

    monkeypatch.setattr(running, "MAX_STEPS", 20_000)
    built = wb.program(count_down).kernel(np.ones(32, np.int64), target="sim")
    assert not built(np.full(32, 50)).any()
    with pytest.raises(wb.KernelError, match=r"it has run .* statements"):
        built(np.full(32, -1))


@pytest.mark.parametrize("distinct", [1, 4, 32])
def test_lanes_that_update_one_cell_take_turns(distinct):
    X = (np.arange(256) % distinct).astype(np.uint8)
    schedule = wb.program(histogram).schedule(X).split("k", 32, into=("block", "thread"))
    schedule = schedule.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")
    counts = schedule.build("sim").profile(X).atomics["global"]
    assert (counts.requests, counts.contention) == (8, 32 / distinct)

    private = schedule.scatter(schedule.graph.outputs[0].name, "shared", at="block", copies=32)
    assert private.build("sim").profile(X).atomics["shared"].contention == 1


def test_a_very_long_loop_is_profiled_from_a_sample():
    def walk(X, limit):
        return wb.compute((64,), lambda i: wb.iterate(lambda s: s + X[s % 5], i, limit[()]))

    X = np.ones(5, np.int64)
    built = wb.program(walk).kernel(X, np.array(1), target="sim")
    short, long = (built.predict(X, np.array(limit)).time_ms for limit in (10**7, 10**10))
    assert long == pytest.approx(1000 * short, rel=0.05)


def test_a_launch_whose_loops_are_empty_moves_none_of_their_bytes():
    entry = GALLERY["spmv"]
    args = entry.arguments("medium")
    *idle, main = entry.program.kernel(*args, target="sim:h100").predict(*args).launches
    assert 0 < sum(launch.bytes for launch in idle) < main.bytes / 10
