"""What a program can say: reads, reductions, sizes, names and results."""

import numpy as np
import pytest
import sympy

import workbench as wb
from workbench import ir

N, M = sympy.symbols("n m")
X8 = np.arange(8, dtype=np.float32)
TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


def run(function, *args, built_for=None, **constants):
    program = wb.program(function)
    return program.kernel(*built_for or args, target="sim", **constants)(*args)


def is_checked_in_the_kernel(function, *args):
    tensors = wb.program(function).graph(*args).tensors
    return any(isinstance(node, ir.Checked) for tensor in tensors for node in ir.postorder(tensor.body))


READS = {
    "shifted": (lambda X, i, n: wb.where(i + 1 < n, X[i + 1], 0), [1, 2, 3, 4, 5, 6, 7, 0]),
    "else branch": (lambda X, i, n: wb.where(i == 0, -1, X[i - 1]), [-1, 0, 1, 2, 3, 4, 5, 6]),
    "last": (lambda X, i, n: wb.where(i != n - 1, X[i + 1], 9), [1, 2, 3, 4, 5, 6, 7, 9]),
    "either edge": (
        lambda X, i, n: wb.where((i < 1) | (i >= n - 1), 0, X[i - 1] + X[i + 1]),
        [0, 2, 4, 6, 8, 10, 12, 0],
    ),
    "nested": (
        lambda X, i, n: wb.where(i > 0, wb.where(X[i - 1] > 2, X[i - 1], -1), -2),
        [-2, -1, -1, -1, 3, 4, 5, 6],
    ),
    "clamped": (lambda X, i, n: X[wb.clip(i - 2, 0, n - 1)], [0, 0, 0, 1, 2, 3, 4, 5]),
    "wrapped": (lambda X, i, n: X[(i - 1) % n], [7, 0, 1, 2, 3, 4, 5, 6]),
    "reversed": (lambda X, i, n: X[n - 1 - i], X8[::-1]),
    "from the end": (lambda X, i, n: X[-1 - i], X8[::-1]),
    "halved": (lambda X, i, n: X[i // 2], [0, 0, 1, 1, 2, 2, 3, 3]),
    "chosen index": (lambda X, i, n: X[wb.where(i > 0, i - 1, 0)], [0, 0, 1, 2, 3, 4, 5, 6]),
    "mirrored": (lambda X, i, n: X[abs(i - 1) % n], [1, 0, 1, 2, 3, 4, 5, 6]),
    "first and last": (lambda X, i, n: X[i] + X[0] + X[-1], X8 + 7),
}


@pytest.mark.parametrize("size", [8, N], ids=str)
@pytest.mark.parametrize("name", READS)
def test_reads_that_stay_inside_are_proved_so(name, size):
    element, expected = READS[name]

    def program(X):
        return wb.compute(X.shape, lambda i: element(X, i, X.shape[0]))

    assert not is_checked_in_the_kernel(program, wb.spec((size,)))
    np.testing.assert_array_equal(run(program, X8, built_for=[wb.spec((size,))]), expected)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda X, i: X[i ^ 5], X8[np.arange(8) ^ 5]),
        (lambda X, i: wb.where(i * i < 8, X[i * i], -1), [0, 1, 4, -1, -1, -1, -1, -1]),
        (lambda X, i: wb.where(i % 2 == 0, X[i + 1], X[i - 1]), [1, 0, 3, 2, 5, 4, 7, 6]),
        (lambda X, i: wb.where(i / 8 < 0.5, X[2 * i], 0), [0, 2, 4, 6, 0, 0, 0, 0]),
        (lambda X, i: wb.where(X[i] < 7, X[i + 1], 0), [1, 2, 3, 4, 5, 6, 7, 0]),
        (lambda X, i: X[(i / 2).astype("int32")], [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_reads_that_need_more_than_algebra_are_not_refused(element, expected):
    for size in (8, N):
        result = run(lambda X: wb.compute(X.shape, lambda i: element(X, i)), X8, built_for=[wb.spec((size,))])
        np.testing.assert_array_equal(result, expected)


def test_a_read_that_some_sizes_allow_is_checked_at_the_call():
    def with_positions(X, P):
        return wb.compute(X.shape, lambda i: X[i] + P[i])

    kernel = wb.program(with_positions).kernel(wb.spec((N,)), X8, target="sim")
    np.testing.assert_array_equal(kernel(X8[:5], X8), 2 * X8[:5])
    with pytest.raises(wb.Error, match="'P'"):
        kernel(np.zeros(9, np.float32), X8)


def test_a_padded_convolution_with_symbolic_sizes_needs_no_check():
    def blur(X):
        rows, cols = X.shape
        u, v = wb.axis(3, "u"), wb.axis(3, "v")

        def tap(y, x):
            return wb.where((y >= 0) & (y < rows) & (x >= 0) & (x < cols), X[y, x], 0)

        return wb.compute(((rows + 1) // 2, cols), lambda i, j: wb.sum(tap(2 * i + u - 1, j + v - 1), u, v))

    assert not is_checked_in_the_kernel(blur, wb.spec((N, M)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(TABLE, 1), (3, 3))
    np.testing.assert_array_equal(run(blur, TABLE, built_for=[wb.spec((N, M))]), windows.sum((2, 3))[::2])


def test_reshaping_and_pooling_symbolic_sizes_need_no_check():
    def program(X):
        rows, cols = X.shape
        k = wb.axis(2)
        flat = wb.compute(X.size, lambda i: X[i // cols, i % cols])
        back = wb.compute(X.shape, lambda i, j: flat[i * cols + j])
        return flat, back, wb.compute((rows, cols // 2), lambda i, j: wb.max(X[i, 2 * j + k], k))

    assert not is_checked_in_the_kernel(program, wb.spec((N, M)))
    results = run(program, TABLE, built_for=[wb.spec((N, M))])
    for result, expected in zip(results, (TABLE.ravel(), TABLE, TABLE[:, 1::2]), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_dividing_by_a_size_that_is_zero_reads_nothing():
    def tiled(X, Y):
        return wb.compute(X.shape, lambda i: X[i] + Y[i % Y.shape[0]])

    kernel = wb.program(tiled).kernel(wb.spec((N,)), wb.spec((M,)), target="sim")
    np.testing.assert_array_equal(kernel(X8, X8[:3]), X8 + np.arange(8) % 3)
    assert kernel(X8[:0], X8[:0]).shape == (0,)
    with pytest.raises(wb.Error, match="'Y'"):
        kernel(X8, X8[:0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_a_gather_counts_from_the_end_and_raises_out_of_range(dtype):
    def gather(T, rows):
        return wb.compute((rows.shape[0], 4), lambda i, j: T[rows[i], j])

    rows = np.array([2, 0, -1, -3] if dtype[0] == "i" else [2, 0], dtype)
    np.testing.assert_array_equal(run(gather, TABLE, rows), TABLE[rows])
    for bad in (3, np.iinfo(dtype).max, np.iinfo(dtype).min or 3):
        with pytest.raises(wb.Error, match="'T'"):
            run(gather, TABLE, np.array([0, bad], dtype))


def test_a_gather_under_where_is_checked_only_where_it_is_taken():
    def lookup(T, at):
        return wb.compute(at.shape, lambda i: wb.where(at[i] < 8, T[at[i]], -1))

    assert run(lookup, X8, np.array([3, 99])).tolist() == [3, -1]


def test_reductions_nest_share_axes_and_stand_in_expressions():
    def program(X):
        k, r = wb.axis(4, "k"), wb.axis(3, "r")
        spread = wb.compute(
            3, lambda i: wb.sum((X[i, k] - wb.sum(X[i, k], k) / 4) ** 2, k) + wb.max(X[i, k], k)
        )
        picked = wb.compute(3, lambda i: X[i, wb.argmin(-X[i, k], axis=k)])
        return spread, picked, wb.argmax(X[r, k] % 7, (r, k)), wb.sum(1, k) + wb.prod(X[0, k] + 1, k)

    expected = (4 * TABLE.var(1) + TABLE.max(1), TABLE[:, 3], 6, 28)
    for result, wanted in zip(run(program, TABLE), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_an_empty_sum_is_zero_and_an_empty_maximum_is_refused():
    def reduced(X, *, by):
        k = wb.axis(X.shape[1])
        return wb.compute(X.shape[0], lambda i: by(X[i, k], k))

    empty = np.zeros((2, 0), np.float32)
    assert (run(reduced, empty, by=wb.sum).tolist(), run(reduced, empty, by=wb.prod).tolist()) == (
        [0, 0],
        [1, 1],
    )
    with pytest.raises(wb.Error, match="max of nothing"):
        run(reduced, empty, by=wb.max)


def test_axes_of_one_name_stay_apart_also_in_the_programs_text():
    def paired(X, Y, *, swapped):
        a, b = wb.axis(3), wb.axis(3)
        return wb.sum(X[a, b] * (Y[b, a] if swapped else Y[a, b]), a, b)

    x = TABLE[:, :3]
    assert [run(paired, x, x, swapped=flag) for flag in (False, True)] == [(x * x).sum(), (x * x.T).sum()]
    assert len({repr(wb.program(paired).graph(x, x, swapped=flag)) for flag in (False, True)}) == 2


def test_a_loop_may_have_the_name_of_a_size_a_scalar_or_a_tensor():
    def program(X, a):
        rows, factor, data = X.shape[0], a, X
        k = wb.axis(4, "X")
        return wb.compute((rows, 2), lambda n, a: wb.sum(data[rows - 1 - n, k], k) * factor + a, name="n")

    result = run(program, TABLE, 2.0, built_for=[wb.spec((N, 4)), 2.0])
    np.testing.assert_array_equal(result, 2 * TABLE.sum(1)[::-1, None] + [0, 1])


def test_loops_and_tensors_get_stable_names():
    def program(X):
        first = wb.compute(X.shape, lambda row, *rest: X[(row, *rest)])
        second = wb.compute(X.shape, lambda *idx: first[idx] + 1, name="Y")
        return wb.compute(X.shape, lambda j, *idx: second[j, *idx], name="Y")

    graph = wb.program(program).graph(wb.spec((2, 3, 4)))
    assert [str(tensor) for tensor in graph.tensors] == [
        "T0[row, i, j] = X[row, i, j]",
        "Y[i, j, l] = T0[i, j, l] + 1.0",
        "Y_2[j, i, l] = Y[j, i, l]",
    ]


def test_keyword_only_parameters_are_constants_that_python_can_use():
    def taps(X, *, weights=(1,), relu=False):
        def element(i):
            total = sum(weight * X[i + offset] for offset, weight in enumerate(weights))
            return wb.maximum(total, 0) if relu else total

        return wb.compute(len(X) - len(weights) + 1, element)

    assert run(taps, X8, weights=(1, -2)).tolist() == [-2, -3, -4, -5, -6, -7, -8]
    assert run(taps, X8, weights=(1, -2), relu=True).tolist() == [0] * 7


def test_each_result_is_an_array_of_its_own():
    def program(X, S):
        Y = wb.compute(X.shape, lambda i: X[i] * S)
        wb.compute(X.shape, lambda i: -X[i], name="Unused")
        return Y, Y, X, X[2] + S

    assert "Unused" not in repr(wb.program(program).graph(X8, np.array(2, np.float32)))
    first, again, same, one = run(program, X8, np.array(2, np.float32))
    assert (first.tolist(), again.tolist(), same.tolist(), one) == ([*2 * X8], [*2 * X8], [*X8], 4)
    assert not np.shares_memory(first, again) and not np.shares_memory(same, X8)
    assert isinstance(run(lambda X: (X,), X8), tuple)


def test_python_may_decide_what_the_shapes_do():
    def joined(X, Y):
        assert X.shape[1] == Y.shape[1] and X.ndim == 2
        return wb.compute((2 * N + 1, X.shape[1]), lambda i, j: wb.where(i < N, X[i, j], Y[i - N, j]))

    result = run(joined, TABLE[:1], TABLE[1:], built_for=[wb.spec((N, M)), wb.spec((N + 1, M))])
    np.testing.assert_array_equal(result, TABLE)


def chain(step, count, start=lambda X, i: X[i]):
    def program(X):
        def element(i):
            x = start(X, i)
            for number in range(count):
                x = step(x, i, number)
            return x

        return wb.compute(X.shape, element)

    return program


def test_a_chain_far_deeper_than_pythons_stack_runs():
    np.testing.assert_array_equal(run(chain(lambda x, i, _: x + 1, 1_500), X8), X8 + 1_500)


def test_a_value_that_is_used_twice_at_each_step_is_traced_once():
    def padded(X, i):
        return wb.where(i > 0, X[i - 1], 0)

    program = chain(lambda x, i, number: wb.where(i % 7 > number % 5, x + 1, x - 1), 90, padded)
    expected = np.r_[0, X8[:-1]] + sum(np.where(np.arange(8) % 7 > n % 5, 1, -1) for n in range(90))
    assert not is_checked_in_the_kernel(program, X8)
    np.testing.assert_array_equal(run(program, X8), expected)
    np.testing.assert_array_equal(run(chain(lambda x, i, _: x * x, 70, lambda X, i: i % 2), X8), X8 % 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i, number: wb.where(i > number % 8, x, number),
        lambda x, i, number: wb.sum(x, wb.axis(1)),
    ],
)
def test_nesting_works_up_to_its_limit_and_is_refused_beyond(step):
    assert wb.program(chain(step, 99)).graph(X8).tensors[0].body.nesting == 99
    with pytest.raises(wb.Error, match="100 nested"):
        wb.program(chain(step, 102)).graph(X8)


def test_index_arithmetic_works_up_to_the_limit_of_nesting():
    def program(X):
        return wb.compute(X.shape, lambda i: X[shuffled(i)])

    def shuffled(i):
        for _ in range(48):
            i = np.minimum((i * 3 + 1) % 8, 6)
        return i

    np.testing.assert_array_equal(run(program, X8), X8[shuffled(np.arange(8))])


def test_the_other_limits_are_refused_by_name():
    def stages(X):
        while True:
            X = wb.compute(X.shape, lambda i, X=X: X[i])

    for program, argument, limit in [
        (chain(lambda x, i, _: x + 1, 10**9), X8, "10000 operations"),
        (stages, X8, "2000 tensors"),
        (lambda X: X, wb.spec((1,) * 33), "32 dimensions"),
        (lambda X: X, wb.spec((2**31, 2**31)), r"2\*\*62 elements"),
    ]:
        with pytest.raises(wb.Error, match=limit):
            wb.program(program).graph(argument)
