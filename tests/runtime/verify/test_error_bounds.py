"""The bounds for scans, scatters and softmaxes: wide enough for any right kernel, and for no wrong one."""

import numpy as np
import pytest

import workbench as wb
from tests.runtime.programs import floats
from tests.support.attention_programs import plain, softmax
from workbench.runtime.verify.comparison import expect
from workbench.runtime.verify.summation_depth import longest_sum


def passes(program, args, result, longest=None):
    return not expect(program.graph(*args), args, longest_sum=longest).compare([result]).mismatch


@pytest.mark.parametrize("is_scan", [True, False])
def test_terms_that_cancel_in_the_reference_may_be_grouped_otherwise(is_scan):
    @wb.program
    def add_up(X):
        if is_scan:
            return np.cumsum(X)
        k = wb.axis(X.shape[0], "k")
        return wb.compute((), lambda: wb.reduce(X[k], k, init=0.0, combine=lambda a, b: a + b))

    x = np.repeat(floats(48), 2) * np.float32([1, -1] * 48)
    schedule = add_up.schedule(x).split("i" if is_scan else "k", 3, into=("thread", "item"))
    kernel = schedule.bind("thread", "threadIdx.x").build("sim")
    assert kernel(x).any() and not add_up.reference(x).flat[-1]
    kernel.check(x)


def decayed(X):
    return wb.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1 / (1 + X / 8), X))[1]


@pytest.mark.parametrize("function", [lambda X: np.cumsum(X), decayed], ids=["sum", "recurrence"])
def test_a_scan_that_blocks_share_may_not_be_a_percent_off(function):
    program, x = wb.program(function), np.abs(floats(2**16))
    kernel = program.kernel(x, target="sim:h100")
    assert "look_back" in kernel.source
    result, longest = kernel(x), longest_sum(kernel.functions, {})
    assert passes(program, [x], result, longest)
    result[-1] *= 1.01
    assert not passes(program, [x], result, longest)


def test_float16_attention_may_not_lose_keys_because_their_weights_are_small():
    shapes = (4, 16), (4096, 16), (4096, 16)
    Q, K, V = args = [floats(*shape, seed=n).astype(np.float16) for n, shape in enumerate(shapes)]
    program = wb.program(plain)
    assert passes(program, args, program.reference(*args).astype(np.float16))
    assert not passes(program, args, program.reference(Q, K[:3072], V[:3072]).astype(np.float16))


def test_a_float16_scatter_may_not_lose_small_updates():
    program = wb.program(lambda X, J, V: X.at[J].add(V))
    args = np.zeros(2, np.float16), np.zeros(8, np.int32), np.full(8, 1e-4, np.float16)
    assert passes(program, args, program(*args))
    assert not passes(program, args, args[0])


def test_a_nan_that_is_subtracted_from_a_masked_score_may_be_skipped():
    @wb.program
    def biased(Q, K, V, bias):
        is_seen = wb.arange(128) <= wb.arange(16)[:, None]
        return softmax(np.where(is_seen, Q @ K.T, -np.inf) - bias) @ V

    args = [floats(*shape, seed=n) for n, shape in enumerate([(16, 8), (128, 8), (128, 8), (16, 128)])]
    args[3][0, -1] = np.nan
    kernel = biased.kernel(*args, target="sim:h100")
    assert np.isfinite(kernel(*args)).all()
    kernel.check(*args)
