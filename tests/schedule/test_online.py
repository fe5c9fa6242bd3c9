"""`online` and `stack` save passes over a row, and keep the results of the passes that they replace."""

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.host import run_on_host


def two_passes(first, second, returns="MS"):
    """A program of M[i] = first(x, n) and S[i] = second(x, M[i]), where x is a term of row i."""

    @wb.program
    def program(X):
        k = wb.axis(X.shape[1], "k")
        M = wb.compute(X.shape[:1], lambda i: first(X[i, k], k, X.shape[1]), name="M")
        S = wb.compute(X.shape[:1], lambda i: wb.sum(second(X[i, k], M[i]), k), name="S")
        return (M, S) if returns == "MS" else S

    return program


def peak(x, k, n):
    return wb.max(x, k)


def finite_peak(x, k, n):
    return wb.where(wb.isinf(wb.max(x, k)), 0, wb.max(x, k))


def mean(x, k, n):
    return wb.sum(x, k) / n


def exponential(x, m):
    return wb.exp(x - m)


def square(x, m):
    return (x - m) ** 2


PATTERNS = {
    "softmax": (peak, exponential),
    "logsumexp": (finite_peak, exponential),
    "weighted": (peak, lambda x, m: 0.5 * wb.exp(x - m)),
    "scaled": (lambda x, k, n: wb.max(0.3 * x, k), lambda x, m: wb.exp(0.3 * x - m)),
    "variance": (mean, square),
    "reversed": (lambda x, k, n: wb.sum(x, k) * (1 / n), lambda x, m: (m - x) * (m - x)),
    "wide mean": (
        lambda x, k, n: wb.sum(x.astype("float64"), k) / n,
        lambda x, m: square(x, m.astype(x.dtype)),
    ),
}


def spread(s, tensor, way):
    s = s.bind(f"{tensor}.i", "blockIdx.x")
    if way != "serial":
        s = s.split(f"{tensor}.k", 64, into=("k", "thread")).bind(f"{tensor}.thread", "threadIdx.x")
    if way == "split-K":
        s = s.split(f"{tensor}.k", 3, into=("k", "part")).bind(f"{tensor}.part", "blockIdx.y")
    return s


def one_pass(pattern, x, way):
    return spread(two_passes(*PATTERNS[pattern]).schedule(x).online("S").stack("M", "S"), "M_S", way).build(
        "sim"
    )


def hard_rows():
    x = np.random.default_rng(0).normal(size=(9, 300)).astype(np.float32)
    x[0], x[1, :200], x[2, -1], x[3, 0], x[4, 7] = -np.inf, -np.inf, np.inf, np.inf, np.nan
    x[5, :2], x[6], x[7] = (np.inf, -np.inf), np.arange(300), 3e4
    return x


@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_pass_is_right_and_reads_each_element_once(pattern):
    x = wb.spec((3, 256))
    kernel = one_pass(pattern, x, "threads")
    kernel.check(x)
    loads = [access for access in kernel.predict().accesses if access.buffer == "X"]
    assert {access.launch for access in loads} == {0}
    assert kernel.source.count("for (int k") == 1


@pytest.mark.parametrize("way", ["serial", "threads", "split-K"])
@pytest.mark.parametrize("pattern", ["softmax", "logsumexp", "variance"])
def test_infinities_and_nans_give_what_numpy_gives(pattern, way):
    x = hard_rows()
    with np.errstate(all="ignore"):
        m = x.mean(1, np.float64) if pattern == "variance" else x.max(1)
        m = np.where(np.isinf(m), 0, m) if pattern == "logsumexp" else m
        gaps = x.astype(np.float64) - m[:, None]
        expected = (gaps**2 if pattern == "variance" else np.exp(gaps)).sum(1)
    np.testing.assert_allclose(one_pass(pattern, x, way)(x)[1], expected, rtol=2e-5)


@pytest.mark.parametrize("pattern", ["softmax", "variance"])
def test_the_cuda_text_agrees(pattern):
    x = hard_rows()
    kernel = one_pass(pattern, x, "split-K")
    np.testing.assert_allclose(run_on_host(kernel, x)[1], kernel(x)[1], rtol=1e-5)


def test_a_row_far_from_zero_keeps_its_variance():
    x = (1e6 + np.random.default_rng(0).normal(size=(2, 5000))).astype(np.float32)
    _, squares = one_pass("variance", x, "threads")(x)
    np.testing.assert_allclose(squares, 5000 * x.var(1, np.float64), rtol=1e-5)


def test_a_symbolic_row_may_be_empty():
    spec = wb.spec((2, sympy.Symbol("n")))
    kernel = spread(two_passes(mean, square, "S").schedule(spec).online("S"), "S", "threads").build("sim")
    assert len(kernel.functions) == 1  # nothing needs the mean any more
    assert kernel(np.zeros((2, 0), np.float32)).tolist() == [0, 0]
    kernel.check(np.random.default_rng(0).random((2, 77), np.float32))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (peak, square),
        (mean, exponential),
        (peak, lambda x, m: wb.exp(2 * x - m)),
        (peak, lambda x, m: m + wb.exp(x - m)),
        (mean, lambda x, m: (x + m) ** 2),
        (mean, lambda x, m: (x - m + 1) ** 2),
        (mean, lambda x, m: wb.abs(x - m)),
        (mean, lambda x, m: square(x, m.astype("float16"))),
        (lambda x, k, n: wb.sum(x, k) / (n - 1), square),
    ],
)
def test_a_sum_of_another_form_is_refused(first, second):
    with pytest.raises(wb.ScheduleError, match="no sum of the form"):
        two_passes(first, second).schedule(wb.spec((2, 100_000))).online("S")


@wb.program
def summaries(X):
    k, r = wb.axis(X.shape[1], "k"), wb.axis(2, "r")
    terms = {"low": (wb.min, k), "high": (wb.max, k), "where": (wb.argmax, k), "start": (wb.sum, r)}
    results = [wb.compute(len(X), lambda i: f(X[i, a], a), name=name) for name, (f, a) in terms.items()]  # noqa: B023
    return *results, wb.compute(len(X), lambda i: wb.sum(X[i, k] - results[0][i], k), name="above")


def test_a_stack_has_one_accumulator_for_each_reduction():
    x = wb.spec((3, 100), "int16")
    kernel = spread(summaries.schedule(x).stack("high", "low", into="ends"), "ends", "split-K").build("sim")
    kernel.check(x)
    assert "_acc[" not in kernel.source.split("__global__")[1]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s: s.stack("low"), "two or more"),
        (lambda s: s.stack("low", "low"), "two or more"),
        (lambda s: s.stack("low", "start"), "lengths"),
        (lambda s: s.stack("low", "where"), "no one type"),
        (lambda s: s.stack("low", "above"), "finished value"),
        (lambda s: s.stack("low", "high", into="X"), "new name"),
        (lambda s: s.split("low.k", 2).stack("low", "high"), "scheduled already"),
        (lambda s: s.stack("low", "high").stack("low", "high"), "a reduction"),
    ],
)
def test_what_cannot_share_loops_is_refused(step, words):
    with pytest.raises(wb.ScheduleError, match=words):
        step(summaries.schedule(wb.spec((3, 100))))


def test_a_maximum_that_changes_from_term_to_term_is_not_the_rows():
    @wb.program
    def trace_of_softmax(A):
        j, k = wb.axis(6, "j"), wb.axis(6, "k")
        M = wb.compute((6,), lambda r: wb.max(A[r, j], j), name="M")
        return wb.compute((), lambda: wb.sum(wb.exp(A[k, k] - M[k]), k), name="S")

    with pytest.raises(wb.ScheduleError, match="it has no sum of the form"):
        trace_of_softmax.schedule(wb.spec((6, 6))).inline("M").online("S")


def test_masked_logits_have_no_weight_in_their_own_mean():
    def mean_logit(X):
        E = np.exp(X - X.max(1, keepdims=True))
        return (E * X).sum(1) / E.sum(1)

    x = np.random.default_rng(0).random((2, 100_000), np.float32)
    x[:, 50_000:] = np.finfo(np.float32).min
    np.testing.assert_allclose(wb.program(mean_logit).kernel(x, target="sim")(x), mean_logit(x), rtol=1e-4)


def test_a_stack_leaves_an_inlined_short_reduction_its_own_axes():
    def density(X, C):
        D = -((X[:, None] - C) ** 2).sum(2)
        peak = D.max(1, keepdims=True)
        return peak[:, 0], np.exp(D - peak).sum(1)

    kernel = wb.program(density).kernel(wb.spec((300, 3)), wb.spec((500, 3)), target="sim")
    assert ".stack(" in kernel.schedule.to_python()
    kernel.check()


def test_weights_from_another_tensor_are_taken_along():
    program = wb.program(lambda X, V: (np.exp(X - X.max(1, keepdims=True)) * V).sum(1))
    kernel = program.kernel(wb.spec((2, 100_000)), wb.spec(100_000), target="sim")
    assert ".online(" in kernel.schedule.to_python()
    kernel.check()
