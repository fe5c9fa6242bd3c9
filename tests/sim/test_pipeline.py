"""The checker and the profiler on what the compiler builds."""

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.sim import by_hand
from workbench import kernels, sim
from workbench.kernels import GALLERY


@wb.program
def pair_sum(A):
    return wb.compute((A.shape[0] - 1,), lambda i: A[i] + A[i + 1], name="B")


def staged_with_a_tail():
    s = pair_sum.schedule(wb.spec((71,), "float32")).split("i", 64, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").stage("A", "shared", at="block")


def rows_of_unequal_loops():
    """The reductions take 128 threads, and the output's loop only 100."""
    s = kernels.softmax.schedule(wb.spec((3, 100), "float32")).bind("Y.i", "blockIdx.x")
    for tensor in "SM":
        s = s.compute_at(tensor, "Y.i").split(f"{tensor}.k", 128, into=("step", "thread"))
        s = s.bind(f"{tensor}.thread", "threadIdx.x")
    return s.bind("Y.j", "threadIdx.x")


def rows_with_a_tail():
    s = kernels.row_sum.schedule(wb.spec((5, 64), "float32")).split("i", 4, into=("block", "row"))
    return s.bind("block", "blockIdx.x").bind("row", "threadIdx.y").bind("k", "threadIdx.x")


def large_tiles():
    return kernels.matmul_schedule(kernels.matmul.schedule(*GALLERY["matmul"].make_arguments(128, 512, 128)))


def without(name, schedule):
    assert name in [each.__name__ for each in wb.PIPELINE]
    return schedule.build("sim", passes=[each for each in wb.PIPELINE if each.__name__ != name])


@pytest.mark.parametrize(
    ("dropped", "make", "message"),
    [
        ("insert_barriers", staged_with_a_tail, "race on shared A"),
        ("unguard_barriers", rows_with_a_tail, "divergent barrier"),
        ("remove_gpu_loops", rows_of_unequal_loops, "out of bounds|race"),
        ("lower_all_reduce", rows_with_a_tail, "keep the pass lower_all_reduce"),
        ("replace_calls", rows_with_a_tail, "keep the pass replace_calls"),
        ("localize_buffers", large_tiles, "bytes of shared memory are needed"),
    ],
)
def test_dropping_a_safety_pass_gives_the_fault_that_it_prevents(dropped, make, message):
    assert "No faults" in str(make().build("sim").check())
    with pytest.raises(wb.Error, match=message):
        without(dropped, make()).check()


def test_forcing_32_bit_indices_reports_the_overflow():
    @wb.program
    def spaced(A):
        return wb.compute((8,), lambda i: A[i * i * 2**27 // 3 % 7], name="B")

    schedule, a = (
        spaced.schedule(wb.spec((7,), "float32")).bind("i", "threadIdx.x"),
        np.arange(7, dtype="float32"),
    )
    np.testing.assert_array_equal(schedule.build("sim")(a), np.arange(8) ** 2 * 2**27 // 3 % 7)
    with pytest.raises(sim.Fault, match="32-bit overflow"):
        schedule.build("sim", index_bits=32).check(a)


def test_launch_limits_are_the_targets():
    with pytest.raises(wb.Error, match="2048 threads, and the H100 allows 1024"):
        sim.simulate(by_hand.kernel([], block=(64, 32)))


def test_flops_and_bytes_are_formulas_of_the_sizes():
    m, n, k = sympy.symbols("m n k")
    schedule = kernels.matmul.schedule(wb.spec((m, k), "float32"), wb.spec((k, n), "float32"))
    profile = (
        kernels.matmul_schedule(schedule)
        .build("sim")
        .predict(*GALLERY["matmul"].make_arguments(256, 64, 128))
    )
    assert profile.formulas["flops"] == 2 * m * n * k
    assert profile.formulas["bytes"].expand() == (4 * (m * k + k * n + m * n)).expand()
    assert profile.formulas["intensity"].subs({m: 256, k: 64, n: 128}) == pytest.approx(profile.intensity)
