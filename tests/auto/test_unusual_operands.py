"""Default schedules for operands that random NumPy functions turned up."""

import numpy as np
import pytest
import sympy

import workbench as wb


@pytest.mark.parametrize("scale", [(3, 1, 1), (16, 1)], ids=["batch", "depth"])
def test_a_factor_that_both_sides_could_have_stays_in_its_operand(scale):
    def function(A, B, S):
        return A @ ((B % 3) * S)

    specs = wb.spec((3, 17, 16), "float16"), wb.spec((3, 16, 24), "int8"), wb.spec(scale, "float16")
    kernel = wb.program(function).kernel(*specs, target="sim")
    assert len(kernel.functions) == 1 and any("tensor cores" in note for note in kernel.schedule.notes)
    kernel.check(*specs)


@pytest.mark.parametrize("rows", [0, sympy.Symbol("n")])
def test_a_reduction_that_is_moved_out_of_an_empty_loop_reads_nothing(rows):
    @wb.program
    def over_first_row(X):
        k = wb.axis(X.shape[1])
        return wb.compute(X.shape, lambda i, j: X[i, j] / wb.sum(X[0, k], k))

    kernel = over_first_row.kernel(wb.spec((rows, 5)), target="sim")
    assert kernel(np.ones((0, 5), np.float32)).shape == (0, 5)
    if rows:
        assert (kernel(np.ones((2, 5), np.float32)) == np.float32(0.2)).all()


def test_a_where_with_equal_branches_is_an_operand_whatever_its_condition_uses():
    def function(Y, rows, W):
        X = Y.sum(-1, keepdims=True)[rows]
        padded = np.pad(np.concatenate([X, X], -1), ((0, 0), (0, 0), (1, 1), (1, 1)), mode="edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(-2, -1))
        return np.tensordot(windows, W, ((1, 4, 5), (1, 2, 3)))

    random = np.random.default_rng(0)
    arrays = random.random((1, 8, 14, 7)), np.zeros(33, np.int32), random.random((16, 8, 3, 3))
    np.testing.assert_allclose(wb.program(function).kernel(*arrays, target="sim")(*arrays), function(*arrays))


def test_a_reduction_hosts_a_product_only_if_it_still_can_with_precomputed_weights():
    def function(X, Q, S):
        return np.einsum("...ik,...kj->...ji", X, (Q % 3) * S).mean((-2, -1))

    specs = wb.spec((2, 8, 15)), wb.spec((15, 48), "uint8"), wb.spec((48,))
    wb.program(function).kernel(*specs, target="sim").check(*specs)
