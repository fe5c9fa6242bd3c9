"""The steps that change which tensors there are, or how a formula is written."""

import numpy as np
import pytest
import sympy

import workbench as wb

A, B = (np.random.default_rng(0).random(shape, np.float32) for shape in ((10, 12), (12, 6)))


def contraction(term):
    def program(A, B):
        k = wb.axis(A.shape[1], "k")
        return wb.compute((len(A), B.shape[1]), lambda i, j: wb.sum(term(A, B, i, j, k), k), name="C")

    return wb.program(program)


shifted = contraction(lambda A, B, i, j, k: wb.exp(A[i, k]) * (B[k, j] - B[0, j]))


def formula(schedule):
    return str(schedule.state.nests["C"].tensor.body)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (lambda A, B, i, j, k: A[i, k] * B[k, j] * B[0, j] / 3, "sum(A[i, k] * B[k, j], k) * B[0, j] / 3.0"),
        (
            lambda A, B, i, j, k: A[i, k] * B[k, j] * (A[0, k] > 0.5),
            "sum(A[i, k] * float32(A[0, k] > 0.5) * B[k, j], k)",
        ),
        (
            lambda A, B, i, j, k: wb.where(i < j, A[i, k] * B[k, j], 0),
            "where(i < j, sum(A[i, k] * B[k, j], k), 0.0)",
        ),
    ],
)
def test_simplify_leaves_a_product_of_two_operands(term, expected):
    schedule = contraction(term).schedule(A, B).simplify()
    assert formula(schedule) == expected
    schedule.build("sim").check(A, B)


@pytest.mark.parametrize(
    "term",
    [
        lambda A, B, i, j, k: wb.where(i > 0, A[i - 1, k] * B[k, j], 0),  # the mask keeps the read inside
        lambda A, B, i, j, k: (A[i, k] * 1e-20) * B[k, j],
        lambda A, B, i, j, k: A[i, k] * B[k, j] * A[0, k],  # A[i, k] * A[0, k] could overflow
        lambda A, B, i, j, k: A[i, k] * B[0, j] * B[k, j],  # and so could A[i, k] * B[k, j]
    ],
)
def test_simplify_moves_nothing_that_the_terms_need(term):
    plain = contraction(term).schedule(A, B)
    assert formula(plain.simplify()) == formula(plain)


def test_a_scale_that_left_its_sum_may_give_infinity_for_nan():
    program = contraction(lambda A, B, i, j, k: (A[i, k] - 0.5) * B[k, j] / (B[0, j] - B[0, 2]))
    wide = np.random.default_rng(1).random((12, 40), np.float32)
    program.schedule(A, wide).simplify().build("sim").check(A, wide)


def test_a_part_keeps_its_own_conditions_inside_another_part():
    def term(A, B, i, j, k):
        return wb.where(k > 5, A[i, k - 1] * B[k, j], 0) + wb.where(k > 0, A[i, k - 1], 0) * B[k, j]

    program, square = contraction(term), wb.spec((32, 32))
    program.schedule(A, B).precompute("P", "i", "k").build("sim").check(A, B)
    program.kernel(square, square, target="sim").check()


def test_precompute_makes_a_tensor_with_the_dimensions_in_the_order_given():
    schedule = shifted.schedule(A, B).precompute("D", "j", "k")
    assert formula(schedule) == "sum(exp(A[i, k]) * D[j, k], k)"
    assert [loop.extent for loop in schedule.loops if loop.tensor == "D"] == [6, 12]
    kernel = schedule.build("sim")
    assert len(kernel.functions) == 2
    kernel.check(A, B)


def test_a_part_over_a_split_with_a_remainder_reads_nothing_outside():
    schedule = shifted.schedule(A, B).split("k", 5, into=("step", "k")).precompute("D", "step", "j", "k")
    schedule.build("sim").check(A, B)


@pytest.mark.parametrize("buffers", [1, 2])
def test_an_inlined_tensor_is_computed_as_its_tile_is_filled(buffers):
    schedule = shifted.schedule(A, B).precompute("E", "i", "k").inline("E").split("k", 5, into=("step", "k"))
    schedule = schedule.bind("i", "blockIdx.x").bind("j", "threadIdx.x")
    kernel = schedule.stage("E", "shared", at="step", buffers=buffers).build("sim")
    assert len(kernel.functions) == 1 and "E_shared" in kernel.source
    kernel.check(A, B)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda s: s.precompute("A", "i", "k"), "needs a new name"),
        (lambda s: s.precompute("D", "k"), "are none"),
        (lambda s: s.precompute("D", "i", "k", part=1), r"are `exp\(A\[i, k\]\)`"),
        (lambda s: s.precompute("D", "i", "k", rounded=True), "whose NumPy type is a 16-bit float"),
        (lambda s: s.layout("C", (1, 0)), "not an input"),
        (lambda s: s.layout("A", (0, 0)), "list each of the dimensions"),
        (lambda s: s.duplicate("C", "D"), "does not read it"),
    ],
)
def test_a_step_that_does_not_apply_says_why(step, reason):
    with pytest.raises(wb.ScheduleError, match=reason):
        step(shifted.schedule(A, B))


def test_a_read_that_only_a_mask_of_other_loops_keeps_inside_is_not_precomputed():
    program = contraction(lambda A, B, i, j, k: wb.where(k < j, A[i, k + 7] * B[k, j], 0))
    with pytest.raises(wb.ScheduleError, match="only under a condition on other loops"):
        program.schedule(A, B).precompute("D", "i", "k")


@wb.program
def normalized(A):
    k = wb.axis(A.shape[1], "k")
    E = wb.compute(A.shape, lambda i, j: wb.exp(A[i, j]), name="E")
    S = wb.compute(len(A), lambda i: wb.sum(E[i, k], k), name="S")
    return wb.compute(A.shape, lambda i, j: E[i, j] / S[i], name="Y")


def test_a_kept_tensor_is_stored_by_the_launch_that_computes_it():
    kernel = normalized.schedule(A).compute_at("E", "S.i", keep=True).build("sim")
    assert len(kernel.functions) == 2 and kernel.source.count("expf(") == 1
    kernel.check(A)


def test_each_reader_can_compute_its_own_duplicate():
    schedule = (
        normalized.schedule(A).duplicate("E", "F", reader="S").compute_at("F", "S.i").compute_at("E", "Y.i")
    )
    kernel = schedule.build("sim")
    assert [array.name for array in kernel.variants.workspaces] == ["S"]
    kernel.check(A)


def test_a_mask_that_leaves_one_phase_removes_the_loop_over_phases():
    @wb.program
    def upsampled(X, W):
        r = wb.axis(3, "r")
        return wb.compute(16, lambda y: wb.sum(wb.where((y + r) % 2 == 0, X[(y + r) // 2] * W[r], 0), r), "Y")

    schedule = upsampled.schedule(A[0], B[0]).split("y", 2, into=("y", "phase")).reorder("y", "r", "phase")
    kernel = schedule.build("sim")
    assert "Y_acc[r % 2] +=" in kernel.source
    kernel.check(A[0], B[0])


def test_a_sum_that_leaves_an_empty_loop_reads_nothing():
    @wb.program
    def first_rows_sum(X):
        k = wb.axis(X.shape[1], "k")
        return wb.compute(X.shape[:1], lambda i: wb.sum(X[0, k], k))

    kernel = first_rows_sum.schedule(wb.spec((sympy.Symbol("n"), 12))).build("sim")
    kernel.check(A[:0])
    kernel.check(A)
