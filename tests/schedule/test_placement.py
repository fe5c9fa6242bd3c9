"""stage, compute_at and inline."""

import itertools

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.programs import (
    add_one,
    blur_of_squares,
    checked,
    in_tiles,
    matmul,
    on_threads,
    row_sums,
    softmax,
    transpose,
    vectors_on_threads,
    whole_numbers,
)
from workbench import ir


def kept(kernel, scope):
    """The shapes of the buffers in shared memory or registers, by name."""
    buffers = (buffer for f in kernel.functions for buffer in ir.allocations(f.body, ir.Scope(scope)))
    return {buffer.name: buffer.static_shape for buffer in buffers}


@pytest.mark.parametrize(
    ("options", "shape", "has_conflicts"),
    [
        ({}, (32, 32), True),
        ({"pad": 1}, (32, 33), False),
        ({"swizzle": 1}, (32, 32), False),
        ({"layout": (1, 0), "pad": 1}, (32, 33), False),
    ],
)
def test_padding_and_swizzling_remove_bank_conflicts(options, shape, has_conflicts):
    a = whole_numbers(50, 70)
    schedule = in_tiles(transpose.schedule(a), 32).stage("A", "shared", at="bj", width=1, **options)
    kernel = checked(schedule, a)
    assert kept(kernel, "shared") == {"A_shared": shape}
    assert (kernel.predict(a).bank_conflicts > 0) == has_conflicts


def tiled_matmul(a, b):
    return in_tiles(matmul.schedule(a, b), 8).split("k", 4, into=("step", "k"))


@pytest.mark.parametrize("buffers", [2, 3, 4])
@pytest.mark.parametrize("depth", [4, 22])
def test_tiles_are_pipelined_through_asynchronous_copies(backend, buffers, depth):
    a, b = whole_numbers(10, depth), whole_numbers(depth, 12)
    schedule = tiled_matmul(a, b)
    for name in "AB":
        schedule = schedule.stage(name, "shared", at="step", buffers=buffers)
    kernel = checked(schedule, a, b, target=backend.target)
    assert kept(kernel, "shared") == {"A_shared": (buffers, 8, 4), "B_shared": (buffers, 4, 8)}
    assert "cp.async" in kernel.source
    np.testing.assert_array_equal(backend.numpy(kernel(backend.array(a), backend.array(b))), a @ b)


def test_an_input_goes_shared_then_local_and_a_result_local_then_shared():
    a, b = whole_numbers(10, 9), whole_numbers(9, 12)
    schedule = tiled_matmul(a, b).stage("A", "shared", at="step").stage("A", "local", at="step")
    kernel = checked(schedule.stage("C", "local", at="tj").stage("C", "shared", at="bj"), a, b)
    assert kept(kernel, "shared") == {"A_shared": (8, 4), "C_shared": (8, 8)}
    assert kept(kernel, "local")["A_local"] == (4,)


@pytest.mark.parametrize(
    "steps",
    [
        lambda s: on_threads(s.fuse("i", "j", into="i"), 16),
        lambda s: on_threads(s, 4).split("j", 5).split("j_inner", 3).reorder("j_outer", "thread"),
    ],
)
def test_a_result_whose_part_is_no_whole_box_can_be_staged(steps):
    a = whole_numbers(9, 7)
    schedule = steps(add_one.schedule(a))
    at = [loop.name for loop in schedule.loops][schedule.loops[1].label == "j_outer"]
    assert "B_shared" in kept(checked(schedule.stage("B", "shared", at=at), a), "shared")


def test_zeros_beyond_a_tiles_edge_do_not_meet_infinities():
    @wb.program
    def scaled_sum(A, W):
        k = wb.axis(A.shape[0], "k")
        return wb.compute((), lambda: wb.sum(A[k] * W[0], k))

    a, w = np.ones(5, np.float32), np.array([np.inf], np.float32)
    schedule = scaled_sum.schedule(a, w).split("k", 4)
    schedule = schedule.stage("A", "shared", at="k_outer").stage("W", "shared", at="k_outer")
    assert checked(schedule, a, w)(a, w) == np.inf


def test_a_stencils_registers_fill_by_aligned_loads_and_need_no_padding():
    @wb.program
    def stencil(X):
        [n] = X.shape
        return wb.compute((n,), lambda i: wb.where(i > 0, X[i - 1], 0) + wb.where(i < n - 1, X[i + 1], 0))

    x = whole_numbers(300)
    kernel = checked(vectors_on_threads(stencil.schedule(x)).stage("X", "local", at="thread", width=4), x)
    assert kept(kernel, "local")["X_local"] == (12,)
    assert "?" not in kernel.source and "= X[" not in kernel.source


def test_a_row_of_fused_axes_is_held_in_few_registers():
    x = whole_numbers(3, 10, 50)
    schedule = add_one.schedule(x).fuse("j", "l", into="p").split("p", 128, into=("p", "thread"))
    schedule = schedule.bind("i", "blockIdx.x").bind("thread", "threadIdx.x").stage("A", "local", at="i")
    assert kept(checked(schedule, x), "local") == {"A_local": (4,)}


def test_a_producer_that_each_thread_reads_alone_lives_in_registers():
    x = whole_numbers(100)
    kernel = checked(on_threads(blur_of_squares.schedule(x)).compute_at("P", "thread"), x)
    assert len(kernel.functions) == 1
    assert (kept(kernel, "local"), kept(kernel, "shared")) == ({"P_local": (3,)}, {})


def test_a_producer_that_neighbours_read_lives_in_shared_memory():
    x = whole_numbers(100)
    schedule = on_threads(blur_of_squares.schedule(x)).compute_at("P", "block").bind("p", "threadIdx.x")
    kernel = checked(schedule, x)
    assert kept(kernel, "shared") == {"P_shared": (34,)} and kernel.source.count("__syncthreads") == 1


def test_a_producer_on_one_thread_is_not_kept_in_its_registers():
    x = whole_numbers(20)
    schedule = blur_of_squares.schedule(x).split("i", 32).bind("i_inner", "threadIdx.x")
    schedule = schedule.compute_at("P", "i_outer").split("p", 32).bind("p_outer", "threadIdx.x")
    checked(schedule.stage("P", "shared", at="i_outer"), x)


def test_staging_a_fused_producer_lays_out_its_own_buffer():
    x = whole_numbers(100)
    schedule = on_threads(blur_of_squares.schedule(x)).compute_at("P", "thread")
    kernel = checked(schedule.stage("P", "shared", at="p", pad=2), x)
    assert kept(kernel, "shared") == {"P_shared": (32, 5)}


def test_placements_may_come_in_any_order():
    x = whole_numbers(3, 40)
    steps = [
        lambda s: s.compute_at("M", "i"),
        lambda s: s.compute_at("S", "i"),
        lambda s: s.bind("i", "blockIdx.x").bind("k", "threadIdx.x").bind("r", "threadIdx.x"),
    ]
    sources = set()
    for first, second, third in itertools.permutations(steps):
        sources.add(checked(third(second(first(softmax.schedule(x)))), x).source)
    assert len(sources) == 1


@pytest.mark.parametrize("fuse", [lambda s: s.inline("P"), lambda s: s.compute_at("P", "block")])
def test_a_fused_output_is_still_written_whole(fuse):
    x = whole_numbers(100)
    kernel = checked(fuse(on_threads(blur_of_squares.schedule(x, returns_both=True))), x)
    np.testing.assert_array_equal(kernel(x)[0], x * x)


def test_an_inlined_output_is_written_by_its_consumers_launch():
    @wb.program
    def residual(X, R):
        H = wb.compute(X.shape, lambda i: X[i] + R[i], name="H")
        return H, wb.compute(X.shape, lambda i: 2 * H[i], name="Y")

    x = whole_numbers(100)
    assert len(checked(on_threads(residual.schedule(x, x).inline("H")), x, x).functions) == 1


def test_an_inlined_contraction_gives_its_loops_to_the_epilogue():
    @wb.program
    def rectified(A, B):
        C = matmul.function(A, B)
        return wb.compute(C.shape, lambda i, j: wb.maximum(C[i, j], 0), name="Y")

    a, b = whole_numbers(5, 6), whole_numbers(6, 7)
    schedule = rectified.schedule(a, b).inline("C")
    assert [loop.name for loop in schedule.loops] == ["Y.i", "Y.j", "Y.k"]
    checked(schedule.bind("k", "threadIdx.x"), a, b)


@pytest.mark.parametrize("names", ["M", "S", "MS", "SM"])
def test_a_reduction_inlined_into_another_runs_serially(names):
    x = whole_numbers(3, 9)
    schedule = softmax.schedule(x)
    for name in names:
        schedule = schedule.inline(name)
    assert len(checked(schedule.bind("i", "threadIdx.x"), x).functions) == 3 - len(names)


def test_an_inlined_reduction_reads_only_in_the_branch_that_is_taken():
    @wb.program
    def shifted(A):
        S, k = row_sums.function(A), wb.axis(2, "k")
        return wb.compute(S.shape, lambda i: wb.argmax(wb.where(i >= k, S[i - k], 0), k))

    a = whole_numbers(6, 5)
    checked(shifted.schedule(a).inline("S"), a)


def test_a_check_in_a_branch_that_is_never_taken_does_not_fire():
    @wb.program
    def gathered(X, Where):
        T = wb.compute(X.shape, lambda i, j: X[i, j] + 1, name="T")
        return wb.compute((1,), lambda i: wb.where(X[0, 0] > 100, T[Where[i], i - 1], 0))

    x, where = whole_numbers(3, 4), np.zeros(1, np.int32)
    checked(gathered.schedule(x, where).compute_at("T", "i"), x, where)


def test_a_gather_does_not_force_a_whole_row_into_registers():
    @wb.program
    def margins(X, Labels):
        return wb.compute(X.shape, lambda i, j: X[i, j] - X[i, Labels[i]])

    x, labels = whole_numbers(3, 64), np.array([0, 63, -1], np.int32)
    schedule = margins.schedule(x, labels).split("j", 32).bind("j_inner", "threadIdx.x")
    assert kept(checked(schedule.stage("X", "local", at="i"), x, labels), "local") == {"X_local": (2,)}


def test_a_staged_index_may_stand_in_a_staged_tensors_index():
    @wb.program
    def picked(X, Where):
        return wb.compute(Where.shape, lambda i: X[Where[i + 0]])

    x, where = whole_numbers(9), np.array([8, 0, -2, 3, 3], np.int32)
    schedule = on_threads(picked.schedule(x, where), 2)
    checked(schedule.stage("X", "shared", at="block").stage("Where", "shared", at="block"), x, where)


def test_no_wide_load_moves_above_the_wait_for_its_tile():
    a = whole_numbers(1, 4)
    checked(
        row_sums.schedule(a).split("k", 2).vectorize("k_inner").stage("A", "shared", "k_inner", buffers=4), a
    )


def test_a_fused_output_that_needs_its_own_launch_gets_its_fused_producers():
    @wb.program
    def differences(X):
        D = wb.compute(X.shape, lambda d: 2 * X[d], name="D")
        P = wb.compute(X.shape, lambda p: D[p] + 1, name="P")
        return P, wb.compute((X.shape[0] - 1,), lambda i: P[i + 1] - P[i], name="Y")

    x = whole_numbers(50)
    checked(on_threads(differences.schedule(x)).compute_at("P", "block").compute_at("D", "block"), x)


def test_a_condition_around_a_reduction_reads_only_under_the_outer_condition():
    @wb.program
    def program(gate, X):
        k = wb.axis(X.shape[1], "k")
        return wb.compute(
            gate.shape, lambda i: wb.where(i > 1, wb.where(gate[i - 2] > 0, wb.sum(X[i, k], k), -1), 0)
        )

    gate, x = np.float32([1, 0, 1, 1]), np.ones((4, 3), np.float32)
    np.testing.assert_array_equal(program.schedule(gate, x).build("sim").simulate(gate, x), [0, 0, 3, -1])


def test_one_thread_stores_when_the_only_threaded_producer_is_never_needed():
    @wb.program
    def program(X):
        P = wb.compute(X.shape, lambda p, q: 2 * X[p, q], name="P")
        k = wb.axis(4, "k")
        return wb.compute((2,), lambda i: X[i, 0] + wb.sum(wb.where(i > 1, P[i + 2, k], 1), k), name="Y")

    x = np.ones((2, 4), np.float32)
    kernel = program.schedule(x).compute_at("P", "i").bind("q", "threadIdx.x").build("sim")
    np.testing.assert_array_equal(kernel.simulate(x), [5, 5])


def test_a_producer_stops_at_a_symbolic_size_that_is_smaller_than_its_region():
    @wb.program
    def program(X):
        P = wb.compute(X.shape, lambda p, q: 2 * X[p, q], name="P")
        k = wb.axis(8, "k")
        return wb.compute((2,), lambda i: wb.sum(wb.where(k < X.shape[1], P[i, k], 0), k), name="Y")

    kernel = program.schedule(wb.spec((2, sympy.Symbol("n")))).compute_at("P", "i").build("sim")
    np.testing.assert_array_equal(kernel.simulate(np.ones((2, 3), np.float32)), [6, 6])
