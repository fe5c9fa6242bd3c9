"""`check` vouches only for what it saw, and raises no false alarm."""

import tracemalloc
from random import Random

import numpy as np
import pytest
import scipy.special

import workbench as wb
from tests.runtime.programs import add_one, floats, matmul, saxpy, softmax, total
from tests.support.faults import FAULTS, changes_a_result, is_caught, planted
from tests.support.tuning import row_reduction, with_pass
from workbench import ir
from workbench.kernels import GALLERY, HAND_SCHEDULED
from workbench.runtime import expect
from workbench.runtime.verify import checking, oracles


def check(program, *args, **options):
    return program.kernel(*args, target="sim").check(*args, **options)


def elementwise(function):
    return wb.program(lambda X: wb.compute(X.shape, lambda *i: function(X[i]), name="Y"))


@wb.program
def one_pass_norm(X):
    rows, cols = X.shape
    k = wb.axis(cols)
    Mean = wb.compute((rows,), lambda i: wb.sum(X[i, k], k) / cols, name="Mean")
    Square = wb.compute((rows,), lambda i: wb.sum(X[i, k] * X[i, k], k) / cols, name="Square")
    return wb.compute(
        X.shape, lambda i, j: (X[i, j] - Mean[i]) * wb.rsqrt(Square[i] - Mean[i] ** 2 + 1e-5), name="Y"
    )


def two_pass_norm(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("against", [None, two_pass_norm, lambda x: np.full_like(x, 12345)])
def test_judging_too_little_is_a_failure_with_advice(against):
    with pytest.raises(wb.KernelError, match=r"(?s)of 8,192 elements of Y could be judged.*Fix: .*float64"):
        check(one_pass_norm, 1000 + floats(8, 1024), against=against)


@pytest.mark.parametrize("offset", [0, 30, 100, 300, 1000, 1e5])
@pytest.mark.parametrize("wrong", [np.zeros_like, lambda x: 1.2 * two_pass_norm(x)])
def test_no_offset_lets_a_wrong_function_pass(offset, wrong):
    with pytest.raises(wb.KernelError):
        check(one_pass_norm, offset + floats(8, 1024), against=wrong)


def test_one_output_that_was_not_judged_is_not_hidden_by_a_larger_one():
    @wb.program
    def both(X):
        return one_pass_norm(X), wb.compute((100, *X.shape), lambda n, i, j: X[i, j])

    with pytest.raises(wb.KernelError, match="elements of Y could be judged"):
        check(both, 1000 + floats(2, 1024))


def test_a_comparison_that_judged_nothing_is_not_ok():
    x = 1000 + floats(8, 1024)
    assert not expect(*one_pass_norm.bind(x)).compare([np.full_like(x, 12345)]).ok


@pytest.mark.parametrize("x", [np.zeros(64, np.float32), np.full(64, np.nan, np.float32)])
def test_inputs_that_show_nothing_are_followed_by_test_inputs(x):
    relu = elementwise(lambda x: wb.maximum(x, 0))
    assert "passes on random inputs" in check(relu, x).comparison
    with pytest.raises(wb.KernelError, match="on random inputs"):
        check(relu, x, against=lambda x: x)


def test_a_result_that_is_only_rounding_noise_is_no_false_alarm():
    assert check(
        wb.kernels.layer_norm, np.full((4, 100), 0.1, np.float32), floats(100), np.zeros(100, np.float32)
    )
    x = floats(10_000)
    assert check(total, x - x.mean())


def test_a_program_with_no_finite_result_on_test_inputs_asks_for_arrays():
    program = elementwise(lambda x: wb.sqrt(1 - (x - 12345) ** 2))
    with pytest.raises(wb.KernelError, match="pass arrays"):
        check(program, wb.spec((64,)))
    assert check(program, np.float32([12345, 12345.5]))


@wb.program
def attention(Q, K, V):
    n, d = Q.shape
    c, k = wb.axis(d, "c"), wb.axis(n, "k")
    P = softmax(wb.compute((n, n), lambda i, j: wb.sum(Q[i, c] * K[j, c], c) * d**-0.5, name="Scores"))
    return wb.compute((n, d), lambda i, j: wb.sum(P[i, k] * V[k, j], k), name="O")


def numpy_attention(error):
    def function(q, k, v):
        scores = (q @ k.T).astype(q.dtype) * np.asarray(error * q.shape[1] ** -0.5, q.dtype)
        weights = np.exp(scores)  # in the inputs' type, and with no maximum taken off
        return weights / weights.sum(1, keepdims=True) @ v

    return function


def vector(size, dtype="float32"):
    return (wb.spec((size,), dtype),)


def row(size, dtype="float32"):
    return (wb.spec((1, size), dtype),)


@wb.program
def pick(X, labels):
    k = wb.axis(X.shape[1])
    return wb.compute(labels.shape, lambda i: wb.sum(wb.where(k == labels[i], X[i, k], 0), k))


# A program, its specs, a function that says the same, and one that does not.
PAIRS = {
    "relu": (elementwise(lambda x: wb.maximum(x, 0)), vector(99), lambda x: x * (x > 0), lambda x: x),
    "relu6": (
        elementwise(lambda x: wb.clip(x, 0, 6)),
        vector(99),
        lambda x: x.clip(0, 6),
        lambda x: x.clip(0),
    ),
    "log": (elementwise(wb.log), vector(99), np.log, np.log2),
    "sqrt": (elementwise(wb.sqrt), vector(99, "float16"), np.sqrt, np.cbrt),
    "log(x - 2)": (elementwise(lambda x: wb.log(x - 2)), vector(99), lambda x: np.log(x - 2), np.log),
    "log(1 - x)": (elementwise(lambda x: wb.log(1 - x)), vector(99), lambda x: np.log1p(-x), lambda x: -x),
    "softplus": (
        elementwise(lambda x: wb.log1p(wb.exp(x))),
        vector(99, "float64"),
        lambda x: np.log(1 + np.exp(x)),
        lambda x: np.log(1.001 + np.exp(x)),
    ),
    "step": (elementwise(lambda x: x >= 0.7), vector(99), lambda x: x >= 0.7, lambda x: x > 0.7),
    "rint": (elementwise(wb.rint), vector(99), np.rint, lambda x: np.floor(x + 0.5)),
    "floor division": (
        elementwise(lambda x: x // 4),
        vector(99, "int32"),
        lambda x: x >> 2,
        lambda x: np.fix(x / 4),
    ),
    "half saxpy": (
        saxpy,
        (0.3, *vector(999, "float16") * 2),
        lambda a, x, y: a * x + y,
        lambda a, x, y: a * x + abs(y),
    ),
    "sum": (row_reduction(), row(4096), lambda x: x.sum(1), lambda x: x[:, :-1].sum(1)),
    "bfloat16 sum": (row_reduction(), row(4096, "bfloat16"), lambda x: x.sum(1), lambda x: x[:, :-1].sum(1)),
    "product": (row_reduction(wb.prod), row(1024), lambda x: x.prod(1), lambda x: np.zeros(1)),
    "shorter product": (row_reduction(wb.prod), row(1024), lambda x: x.prod(1), lambda x: x[:, 1:].prod(1)),
    "max": (row_reduction(wb.max), row(999), lambda x: x.max(1), lambda x: x.max(1, initial=0)),
    "shorter min": (row_reduction(wb.min), row(999), lambda x: x.min(1), lambda x: x[:, :-1].min(1)),
    "argmax": (
        row_reduction(wb.argmax),
        row(999),
        lambda x: x.argmax(1),
        lambda x: 998 - x[:, ::-1].argmax(1),
    ),
    "softmax": (
        softmax,
        row(999),
        lambda x: scipy.special.softmax(x, 1),
        lambda x: np.exp(x) / np.exp(x[:, :-1]).sum(),
    ),
    "labels": (
        pick,
        (wb.spec((50, 7)), *vector(50, "int64")),
        lambda x, labels: x[np.arange(50), labels],
        lambda x, labels: x[np.arange(50), np.minimum(labels, 5)],
    ),
    "attention": (attention, [wb.spec((64, 32), "bfloat16")] * 3, numpy_attention(1), numpy_attention(1.05)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_specs_get_inputs_that_tell_a_right_function_from_a_wrong_one(name):
    program, specs, right, wrong = PAIRS[name]
    assert "matches the reference" in check(program, *specs).comparison
    assert "matches" in check(program, *specs, against=right).comparison
    with pytest.raises(wb.KernelError, match="elements differ"):
        check(program, *specs, against=wrong)


def test_a_function_that_always_fails_shows_its_own_error():
    with pytest.raises(ZeroDivisionError):
        check(add_one, *vector(8), against=lambda x: 1 / 0)


def test_a_function_that_gives_only_nan_does_not_pass():
    with pytest.raises(wb.KernelError, match="against nan"):
        check(add_one, *vector(8), against=lambda x: x * np.nan)


def test_a_check_with_no_arguments_notices_a_lost_factor():
    with pytest.raises(wb.KernelError, match="elements differ"):
        saxpy.kernel(2.0, *vector(8) * 2).check(against=lambda a, x, y: x + y)


def test_a_kernel_that_writes_to_its_input_fails_and_leaves_it_alone():
    def spoil(function):
        return function.with_body((ir.Store(function.params[0][0], 0), *function.body))

    x = np.ones(8, np.float32)
    with pytest.raises(wb.KernelError, match="writes to its input X"):
        add_one.schedule(x).build("sim", (*wb.PIPELINE, spoil)).check(x)
    assert x.all()


def test_planted_faults_are_caught():
    random, caught, missed = Random(1), 0, []
    for name in ("bias_gelu", "layer_norm", "full_sum", "cross_entropy"):
        args = GALLERY[name].arguments()
        kernel = GALLERY[name].program.kernel(*args, target="sim")
        for fault in FAULTS:
            if (faulty := planted(kernel, fault, random)) and is_caught(faulty, args):
                caught += 1
            elif faulty and changes_a_result(faulty, args, tries=10):
                missed.append((name, fault))
    assert caught >= 50 and len(missed) <= 1, missed


@pytest.mark.parametrize("name", HAND_SCHEDULED)
def test_sampled_blocks_raise_no_false_alarm(name, monkeypatch):
    monkeypatch.setattr(checking, "MAX_REPEATED_WORK", 0)
    monkeypatch.setattr("workbench.sim.block_samples.SAMPLE_BLOCKS", (3, 3))
    assert "sampled blocks pass" in check(GALLERY[name].program, *GALLERY[name].arguments()).comparison


def test_sampled_blocks_catch_a_fault_that_random_inputs_hide():
    def clamp(node):
        is_read = isinstance(node, ir.Apply) and node.op == "mul" and node.dtype.is_float
        return ir.apply("min", node, 500) if is_read else node

    a = wb.spec((160, 160))
    with pytest.raises(wb.KernelError, match="on large inputs"):
        with_pass(matmul.auto_schedule(a, a, target="sim"), clamp).check(a, a)


def test_a_check_holds_no_result_in_float64():
    x = np.full(2**22, 0.1, np.float32)
    kernel = add_one.kernel(x, target="sim")
    tracemalloc.start()
    kernel.check(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes


def masked(fill, keeps):
    return wb.program(
        lambda X: wb.compute(X.shape, lambda i, j: wb.where(keeps(i, j), X[i, j], fill), name="Y")
    )


@pytest.mark.parametrize(
    "program",
    [
        elementwise(lambda x: x + 0),
        masked(-np.inf, lambda i, j: j < i),
        masked(np.inf, lambda i, j: j <= i),
        masked(np.nan, lambda i, j: j <= i),
    ],
    ids=["none", "off by one", "wrong sign", "NaN"],
)
def test_a_wrong_mask_of_infinities_is_caught(program):
    with pytest.raises(wb.KernelError, match="inf"):
        check(program, wb.spec((32, 32)), against=lambda x: np.where(np.tri(32), x, -np.inf))


@pytest.mark.parametrize("fill", [-np.inf, np.nan])
@pytest.mark.parametrize("with_function", [False, True])
def test_a_mask_that_covers_most_of_an_output_is_judged(fill, with_function):
    against = (lambda x: np.where(np.eye(64), x, fill)) if with_function else None
    report = check(masked(fill, lambda i, j: i == j), wb.spec((64, 64)), against=against)
    assert "in all 4,096 elements" in report.comparison


def test_an_output_that_always_overflows_is_not_taken_for_a_mask():
    with pytest.raises(wb.KernelError, match="could not be judged"):
        check(elementwise(lambda x: wb.exp(x * x + 1000)), wb.spec((64,)))
    assert "in all 64 elements" in check(masked(-np.inf, lambda i, j: i < 0), wb.spec((8, 8))).comparison


def test_a_nan_where_the_function_has_a_number_is_caught():
    with pytest.raises(wb.KernelError, match=r"is nan against .* random inputs"):
        check(elementwise(wb.sqrt), wb.spec((100,)), against=lambda x: np.sqrt(abs(x)))
    x = np.float32([*np.linspace(0, 1, 99), 100])
    with pytest.raises(wb.KernelError, match=r"Y\[99\] is nan against 1 "):
        check(elementwise(lambda x: wb.exp(x) / (1 + wb.exp(x))), x, against=scipy.special.expit)


def test_formulas_may_differ_outside_their_domain():
    log_ratio = wb.program(lambda P, Q: wb.compute(P.shape, lambda i: wb.log(P[i]) - wb.log(Q[i])))
    p = wb.spec((100,))
    assert "on positive inputs;" in check(log_ratio, p, p, against=lambda p, q: np.log(p / q)).comparison


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        ("uint8", lambda x: (x + x) // 2),
        ("uint8", lambda x: wb.minimum(x, 200)),
        ("int16", lambda x: wb.clip(x, -128, 127)),
        ("uint32", lambda x: x & 0xFFFF),
    ],
)
def test_a_function_is_compared_on_large_integers_too(dtype, function):
    with pytest.raises(wb.KernelError, match="on large inputs"):
        check(elementwise(function), wb.spec((500,), dtype), against=lambda x: x)


@pytest.mark.parametrize(("stride", "width"), [(1, 2), (1, 8), (8, 8)])
def test_made_up_indices_leave_room_for_a_stride_and_an_offset(stride, width):
    @wb.program
    def windows(Table, starts):
        k = wb.axis(width)
        return wb.compute(starts.shape, lambda i: wb.sum(Table[stride * starts[i] + k], k))

    def in_numpy(table, starts):
        return table[stride * starts[:, None] + np.arange(width)].sum(1)

    report = check(windows, wb.spec((50,)), wb.spec((500,), "int32"), against=in_numpy)
    assert "in all 500 elements" in report.comparison


def test_a_complex_result_is_not_cut_to_its_real_part():
    with pytest.raises(wb.KernelError, match="is complex"):
        check(add_one, floats(8), against=lambda x: x + 1 + 1j)


@pytest.mark.parametrize("shape", [(2**20,), (1024, 1024), (3, 700, 600), (1, 2**19)])
def test_the_boxes_round_sampled_blocks_hold_each_written_element_once(shape):
    graph = wb.program(lambda X: wb.compute(X.shape, lambda *i: -X[i], name="Y")).graph(floats(*shape))
    written, held = np.random.default_rng(0).random(shape) < 0.3, np.zeros(shape, int)
    boxes = oracles._bounding_boxes(graph, {"Y": written})
    for box in boxes:
        held[np.ix_(*box["Y"])] += 1
    assert len(boxes) > 1 and (held[written] == 1).all()
