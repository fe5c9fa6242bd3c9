"""Which tensors whole-array operations leave in the graph, and what they and their loops are called."""

import numpy as np
import pytest

import workbench as wb
from tests.support import array_cases as cases
from workbench.ir.expressions import MAX_NESTING

X = wb.spec((4, 6))


def names(function, *args):
    return [tensor.buffer.name for tensor in wb.program(function).graph(*args or [X]).tensors]


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("C = np.maximum(X @ W + 1, 0); C", ["C[i, j] = max(sum(X[i, k] * W[k, j], k) + 1.0, 0.0)"]),
        ("C = X @ W; C += 1; C.T", ["C[i, j] = sum(X[i, k] * W[k, j], k) + 1.0", "result[i, j] = C[j, i]"]),
        ("(X @ W).T", ["result[i, j] = sum(X[j, k] * W[k, i], k)"]),
        ("P = X[::-1].T; P[1:] + P[:-1]", ["result[i, j] = X[3 - j, i + 1] + X[3 - j, i]"]),
        ("X.reshape(-1).reshape(2, 2, 6)[1]", ["result[i, j] = X[i + 2, j]"]),
        ("T.sum((0, 2))", ["result[i] = sum(T[k, i, k2], k, k2)"]),
        ("np.einsum('ab,bc->ca', X, W) * 2", ["result[c, a] = sum(X[a, b] * W[b, c], b) * 2.0"]),
        ("M = X.max(-1, keepdims=True); X - M", ["M[i] = max(X[i, k], k)", "result[i, j] = X[i, j] - M[i]"]),
        ("X - X.max()", ["X_max = max(X[k, k2], k, k2)", "result[i, j] = X[i, j] - X_max"]),
        ("(X * X).sum(1).max()", ["X_sum[i] = sum(X[i, k] * X[i, k], k)", "result = max(X_sum[k], k)"]),
        ("(X * 2) @ v", ["result[i] = sum(X[i, k] * 2.0 * v[k], k)"]),
        ("(X * 2) @ W", ["X_mul[i, j] = X[i, j] * 2.0", "result[i, j] = sum(X_mul[i, k] * W[k, j], k)"]),
        ("K.astype('float32') @ W", ["result[i, j] = sum(float32(K[i, k]) * W[k, j], k)"]),
        (
            "i = wb.arange(6); low = i[:4, None] >= i; np.where(low, X, 0)",
            ["result[i, j] = where(i >= j, X[i, j], 0.0)"],
        ),
        ("v[2 * wb.arange(3) + 1]", ["result[i] = v[2*i + 1]"]),
        ("v[[1, 3, 5]]", ["result[i] = v[2*i + 1]"]),
        ("v[wb.arange(6) + 1]", ["result[i] = v[checked(int64(i + 1), 6)]"]),
    ],
)
def test_the_graph_reads_as_if_written_by_hand(code, lines):
    assert list(map(str, cases.graph_of(code).tensors)) == lines


@pytest.mark.parametrize(
    "code", ["np.maximum(X @ W, 0)", "H = X + v; M = H.max(1); H - M[:, None], H", "(X.T * u).sum(1)"]
)
@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_of_one_or_none_has_the_same_tensors_and_loops(code, rows):
    function, used = cases.function_of(code)
    graph = wb.program(function).graph(*(cases.array_for(name, n=rows) for name in used))
    assert list(map(str, graph.tensors)) == list(map(str, cases.graph_of(code).tensors))


def test_equal_operations_give_one_tensor():
    graph = cases.graph_of("X.mean(1), X.var(1)")
    assert [str(tensor).count("sum(") for tensor in graph.tensors] == [1, 1]
    cases.check_with_fixed_sizes("X + 1, X + 1, X + 1, X, X[:]")


def test_three_operands_are_contracted_in_a_cheap_order():
    graph = wb.program(lambda A, B, v: np.einsum("ij,jk,k->i", A, B, v)).graph(
        *[wb.spec((64, 64))] * 2, wb.spec(64)
    )
    assert [len(tensor.axes) for tensor in graph.tensors] == [1, 1]


def test_tensors_take_the_names_of_variables():
    def softmax(S):
        E = np.exp(S - S.max(axis=-1, keepdims=True))
        Normalised = E / E.sum(axis=-1, keepdims=True)
        return Normalised

    def function(X):
        H = X + 1
        H = softmax(H * 2)
        H = H + X
        return H * H

    assert names(function) == ["H_1", "H_1_mul", "H_1_max", "E", "E_sum", "H_2", "H", "result"]


def test_a_name_that_is_taken_gets_a_number():
    def function(X):
        X = X * 2
        Y = wb.compute(X.shape, lambda i, j: X[i, j], name="Z")
        Z = Y + 1
        return Z

    assert names(function) == ["X_1", "Z", "Z_1"]


def test_what_compute_makes_is_neither_folded_nor_renamed():
    def function(X):
        First = wb.compute(X.shape[::-1], lambda a, b: (X + 1).T[a, b])
        return wb.compute(6, lambda a: First.sum(1)[a]) * 2

    graph = wb.program(function).graph(X)
    assert [tensor.buffer.name for tensor in graph.tensors] == ["T0", "T0_sum", "T1", "result"]
    assert str(graph.tensors[0]) == "T0[a, b] = X[b, a] + 1.0"


def test_loops_can_be_scheduled_by_name():
    function, _ = cases.function_of("C = np.maximum(X @ W, 0); C")
    x, w = cases.array_for("X"), cases.array_for("W")
    schedule = (
        wb.program(function).schedule(x, w).bind("i", "blockIdx.x").bind("j", "threadIdx.x").unroll("k")
    )
    cases.assert_same(schedule.build("sim")(x, w), function(x, w))


@pytest.mark.parametrize(
    "step",
    [
        lambda X: X * 0.5 + 1,
        lambda X: np.where(X > 1, X - 1, 3),
        lambda X: X.T.reshape(4, 6),
        lambda X: (X.T + 1).reshape(4, 6),
        lambda X: np.roll(X, 1, 0),
    ],
)
def test_long_chains_stay_within_the_limits_of_the_ir(step):
    def repeated(X):  # a helper's parameter names nothing, so everything may be folded
        for _ in range(150):
            X = step(X)
        return X

    program, x = wb.program(lambda X: repeated(X)), cases.array_for("X")
    assert max(tensor.body.nesting for tensor in program.graph(x).tensors) < MAX_NESTING // 2
    np.testing.assert_allclose(program.reference(x), repeated(x), rtol=1e-5)
