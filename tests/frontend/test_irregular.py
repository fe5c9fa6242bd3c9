"""Tracing scans, scatters, ragged axes, wb.reduce, wb.iterate and wb.top_k: types, edge cases and errors."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.support.irregular_programs import updated

X = np.arange(12, dtype=np.float32).reshape(3, 4)
J = np.array([0, 2, 2], np.int32)


def run(function, *args):
    kernel = wb.program(function).kernel(*args, target="sim")
    assert kernel.check(*args).comparison
    return kernel(*args)


def each_row(element):
    """A program with the result `element(X, J, i)` for each row."""
    return lambda X, J: wb.compute((3,), lambda i: element(X, J, i))


def over(term, stop, start=0, reducer=wb.sum, **options):
    k = wb.axis(stop, start=start)
    return reducer(term(k), k, **options)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "float16", "float64"])
def test_scans_scatters_and_rankings_have_numpys_types(dtype):
    def program(X, J):
        Y = X.copy()
        np.maximum.at(Y, J, X)
        running = np.cumsum(X, 1), np.cumprod(X, 0), np.minimum.accumulate(X), np.logical_or.accumulate(X)
        return *running, Y, *wb.top_k(X, 2)

    x = (X % 5).astype(dtype)
    for got, wanted in zip(run(program, x, J), program(x, J), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


AS_IN_NUMPY = {
    "a first element keeps its sign": lambda X: np.signbit(np.cumsum(-X * 0, 1)),
    "a vector needs no axis": lambda X: np.add.accumulate(X[0], None),
    "a narrow total wraps": lambda X: np.cumsum(X * 20, 0, dtype="uint8"),
    "no elements": lambda X: np.cumsum(X[:, :0], 1),
    "an initial element": lambda X: np.cumsum(np.pad(X, 1), 1),
    "a state that is broadcast": lambda X: wb.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (0.5, X))[
        1
    ],
    "a combine that uses an element": lambda X: wb.scan(lambda p, q: p + q + X[1, 1], X),
    "a state that widens": lambda X: wb.scan(lambda p, q: p + q * 1.0, X.astype("int32")),
    "the first of equal ones": lambda X: wb.top_k((X - 5) * 0, 3)[1],
    "nothing but -inf": lambda X: wb.top_k(X * 0 - np.inf, 3)[1],
    "NaN is largest": lambda X: wb.top_k(np.where(X % 3 == 1, np.nan, X), 3)[1],
    "the top 0": lambda X: wb.top_k(X, 0)[0],
    "the top 1 of 1": lambda X: wb.top_k(X[:, :1], 1)[1],
}


@pytest.mark.parametrize("name", AS_IN_NUMPY)
def test_an_edge_case_gives_what_numpy_gives(name):
    function = AS_IN_NUMPY[name]
    np.testing.assert_array_equal(run(function, X), function(X), strict=True)
    assert not any("could not" in note for note in wb.program(function).auto_schedule(X, target="sim").notes)


@pytest.mark.parametrize(
    "index",
    [
        lambda xp: xp.arange(6) - 3,
        lambda xp: xp.arange(6) % 3,
        lambda xp: xp.arange(2)[:, None] + xp.arange(2),
        lambda xp: [0, 0, 1],
        lambda xp: xp.arange(0),
    ],
)
def test_indices_without_data_may_repeat_too(index):
    got = run(lambda X: X.at[index(wb)].add(X[1]), X)
    np.testing.assert_array_equal(got, updated(np.add, X, index(np), X[1]))


def test_an_index_array_with_no_axes_gives_a_copy():
    def program(X, at):
        Y = X.copy()
        row = Y[at, :]
        Y[at] += 1
        return row, Y

    for got, wanted in zip(run(program, X, np.array(1)), program(X, np.array(1)), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_scatter_into_nothing_has_a_reference():
    assert run(lambda X, J: X[:, :0].at[J].add(X[:, :0] + 1), X, J).shape == (3, 0)


ELEMENTS = {
    "an empty sum": (lambda X, J, i: over(lambda k: X[i, k], 1, 3), [0, 0, 0]),
    "an empty max": (lambda X, J, i: over(lambda k: X[i, k], i, reducer=wb.max), [-np.inf, 4, 9]),
    "an empty argmax": (lambda X, J, i: over(lambda k: X[i, k], J[i] + 1, 1, wb.argmax), [1, 2, 2]),
    "a negative start": (lambda X, J, i: over(lambda k: k * k, J[i], -4), [30, 31, 31]),
    "a factorial": (lambda X, J, i: over(lambda k: k, J[i] + 3, 1, wb.prod), [2, 24, 24]),
    "a bound from a ragged axis": (
        lambda X, J, i: over(lambda k: over(lambda m: X[k, m], k + 1), J[i]),
        [0, 9, 9],
    ),
    "a bound from a sum": (lambda X, J, i: over(lambda k: X[i, k], (X[i] > 4).sum()), [0, 15, 38]),
    "bad bounds on a branch not taken": (
        lambda X, J, i: wb.where(J[i] < 2, over(lambda k: X[i, k], 9 * J[i] + 2), -1),
        [1, -1, -1],
    ),
    "bounds under a condition with a loop": (
        lambda X, J, i: wb.where(wb.iterate(lambda s: s + J[i], 0, 2) > 0, over(lambda k: k, J[i] + 2), -1),
        [-1, 6, 6],
    ),
    "init counts once": (
        lambda X, J, i: over(lambda k: X[i, k], J[i], reducer=wb.reduce, init=100, combine=np.add),
        [100, 109, 117],
    ),
    "parts change together": (
        lambda X, J, i: wb.iterate(lambda s: (s[1], s[0] + s[1]), (0, 1), i + 5)[0],
        [5, 8, 13],
    ),
    "a negative limit": (lambda X, J, i: wb.iterate(lambda s: s + 1, i, -3), [0, 1, 2]),
    "a huge limit": (
        lambda X, J, i: wb.iterate(lambda s: s + 1, 0, 2**63 - 1, lambda s: s > J[i]),
        [1, 3, 3],
    ),
    "no test after the last step": (
        lambda X, J, i: wb.iterate(lambda s: s + 1, 0, 4, lambda s: X[i, s] > 9),
        [4, 4, 2],
    ),
    "nested loops": (
        lambda X, J, i: wb.iterate(lambda s: wb.iterate(lambda u: u + s, 1, J[i]), 1, 3),
        [1, 15, 15],
    ),
}


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_loop_gives_what_python_gives(name):
    element, wanted = ELEMENTS[name]
    assert run(each_row(element), X, J).tolist() == wanted


def test_a_state_takes_the_type_of_what_it_meets():
    def element(X, J, i):
        return wb.iterate(lambda s: s + X[i, 0], 0, 2)

    for dtype in ("int8", "float32", "float64"):
        assert run(each_row(element), X.astype(dtype), J).dtype == dtype


def test_the_parts_of_a_repeated_reduce_share_a_launch():
    def shifted(X, shift):
        def total(i):
            return over(
                lambda k: X[i, k], 4096, reducer=wb.reduce, init=1, combine=lambda p, q: p + q + shift
            )

        return wb.compute(X.shape, lambda i, j: X[i, j] - total(i))

    kernel = wb.program(shifted).kernel(wb.spec((512, 4096), "int32"), 2, target="sim")
    assert len(kernel.functions) == 1


REFUSED = {
    "its tuple is empty": lambda X, J: wb.scan(np.add, ()),
    "`combine` is None": lambda X, J: wb.scan(None, X),
    "make that one value": lambda X, J: wb.scan(lambda p, q: (p, q), X),
    "gives a whole array": lambda X, J: wb.scan(lambda p, q: p + q + X, X),
    "use wb.where": lambda X, J: wb.scan(lambda p, q: p if p > q else q, X),
    "indexes an array by the state": lambda X, J: wb.scan(lambda p, q: J[p + q], J),
    "from -2 to 1": lambda X, J: wb.scan(np.add, X, 2),
    "needs an associative operation": lambda X, J: np.subtract.accumulate(X),
    "bitwise_or.accumulate of float32": lambda X, J: np.bitwise_or.accumulate(X),
    "a scan inside wb.compute": each_row(lambda X, J, i: np.cumsum(X[i])[-1]),
    "a scatter inside wb.compute": each_row(lambda X, J, i: X[i].at[J].add(1).sum()),
    "it needs integers": lambda X, J: X.at[X].add(1),
    "float64 to int32 in a scatter's add": lambda X, J: J.at[J].add(0.5),
    "combine 300 with int8": lambda X, J: J.astype("int8").at[J].set(300),
    "the shapes (4, 3) and (3, 4)": lambda X, J: X.at[J].add(X.T),
    "outside an axis of length 3": lambda X, J: X.at[7].add(1),
    "without minlength": lambda X, J: np.bincount(J),
    "the shapes (3,) and (1,)": lambda X, J: np.bincount(J, X[0, :1], 4),
    "the top -1": lambda X, J: wb.top_k(X, -1),
    "the top None": lambda X, J: wb.top_k(X, None),
    "the last axis has 4 elements": lambda X, J: wb.top_k(X, 5),
    "iterate `2.5` times": each_row(lambda X, J, i: wb.iterate(lambda s: s + 1, 0, 2.5)),
    "`until` gives None": each_row(lambda X, J, i: wb.iterate(lambda s: s + 1, 0, 5, lambda s: None)),
    "use it inside wb.compute": lambda X, J: wb.iterate(lambda s: s + 1, X, 5),
    "as a bound of 'k': it is a float32": each_row(lambda X, J, i: over(lambda k: X[i, k], X[i, 0])),
    "element [2, 4], outside the shape": each_row(lambda X, J, i: over(lambda k: X[i, k], i + 3)),
    "`init` gives (0, 0)": lambda X, J: over(
        lambda k: J[k], 3, reducer=wb.reduce, init=(0, 0), combine=np.add
    ),
    "one or more distinct wb.axis values": lambda X, J: wb.reduce(X, 0, init=0, combine=np.add),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_mistake_is_refused_with_a_fix(words):
    with pytest.raises(wb.ProgramError, match=re.escape(words)) as raised:
        wb.program(REFUSED[words]).graph(X, J)
    assert raised.value.fix


BAD_DATA = {
    "index 3 is out of range for a dimension of 'X' with 3": lambda X, J: X.at[J + 1].add(1),
    "index -4 is out of range": lambda X, J: X.at[-J - 2].set(X),
    "index -1 is out of range for a dimension of 'the bins'": lambda X, J: np.bincount(J - 1, minlength=4),
    "bound 5 is out of range for a dimension of 'X' with 4": each_row(
        lambda X, J, i: over(lambda k: X[i, k], J[i] + 3)
    ),
    "bound -1 is out of range": each_row(lambda X, J, i: over(lambda k: X[i, k], J[i], J[i] - 1)),
    "index 4 is out of range": each_row(
        lambda X, J, i: wb.iterate(lambda s: (s[0] + X[i, s[1]], s[1] + 1), (0, 0), 5)[0]
    ),
}


@pytest.mark.parametrize("words", BAD_DATA)
def test_a_bad_index_or_bound_raises_in_the_call(words):
    with pytest.raises(wb.KernelError, match=re.escape(words)):
        wb.program(BAD_DATA[words]).kernel(X, J, target="sim").simulate(X, J)


def test_a_limit_from_data_may_be_any_uint64():
    def count_to_five(N):
        return wb.compute(N.shape, lambda i: wb.iterate(lambda n: n + 1, 0, N[i], until=lambda n: n == 5))

    limits = np.array([0, 3, 2**63, 2**64 - 1], np.uint64)
    assert wb.program(count_to_five).kernel(limits, target="sim")(limits).tolist() == [0, 3, 5, 5]


WEIGHTED_SUMS = [
    lambda X, decay: wb.scan(lambda a, b: 0.9 * a + b, X),
    lambda X, decay: wb.scan(lambda a, b: decay * a + (1 - decay) * b, X),
    lambda X, decay: wb.scan(lambda p, q: (p[0] * q[0], (p[1] + q[1]) / 2), (X, X))[1],
    lambda X, decay: wb.reduce(X[k := wb.axis(9, "k")], k, init=0, combine=lambda a, b: a - b),
]


@pytest.mark.parametrize("function", WEIGHTED_SUMS)
def test_a_weighted_sum_is_refused_as_a_combine(function):
    with pytest.raises(wb.Error, match="not associative"):
        wb.program(function).graph(wb.spec(9), 0.5)


def test_a_sum_with_a_constant_is_associative():
    x = np.arange(9.0)
    got = wb.program(lambda X, c: wb.scan(lambda a, b: (2 * a + 2 * b) / 2 + c, X))(x, 0.5)
    np.testing.assert_array_equal(got, x.cumsum() + 0.5 * x)


def test_a_wild_start_of_an_axis_that_indexes_nothing_runs_no_loop():
    def sums(starts):
        def row(i):
            k = wb.axis(5, "k", start=starts[i])
            return wb.sum(k % 3, k)

        return wb.compute(starts.shape, row)

    starts = np.array([2, -(2**31)], np.int32)
    with pytest.raises(wb.KernelError, match="the axis k"):
        wb.runtime.reference(wb.program(sums).graph(starts), [starts])


def test_the_reference_refuses_a_bad_index_of_empty_rows():
    args = np.zeros((4, 0), np.float32), np.array([9])
    graph = wb.program(lambda X, at: X.at[at].set(1)).graph(*args)
    with pytest.raises(wb.KernelError, match="out of range"):
        wb.runtime.reference(graph, args)


def test_a_total_that_no_term_of_a_ragged_row_changes_is_stored_once():
    def shares(starts, values):
        def row(i):
            k, r = wb.axis(starts[i + 1], "k", start=starts[i]), wb.axis(len(values), "r")
            return wb.sum(values[k] / wb.sum(values[r], r), k)

        return wb.compute((len(starts) - 1,), row)

    args = np.array([0, 1, 1, 4], np.int32), np.array([1, 2, 2, 3], np.float32)
    schedule = wb.program(shares).schedule(*args)
    assert [nest.tensor.buffer.static_shape for nest in schedule.state.nests.values()] == [(), (3,)]
    assert schedule.build("sim")(*args).tolist() == [0.125, 0, 0.875]
