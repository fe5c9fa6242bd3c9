"""Attention from its plain definition: one launch, NumPy's results, and no work for masked tiles."""

from unittest.mock import patch

import numpy as np
import pytest
import sympy
from ml_dtypes import bfloat16

import workbench as wb
from tests.support import attention_programs as programs
from tests.support.host import run_on_host
from workbench import ir
from workbench.errors import ScheduleError

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


def operands(batch, queries, keys, depth, width=None, dtype=np.float16):
    shapes = (queries, depth), (keys, depth), (keys, width or depth)
    return tuple(normal(*batch, *shape, dtype=dtype) for shape in shapes)


def in_numpy(function, *args):
    wide = [x.astype(np.float64) if x.dtype.kind in "fV" else x for x in args]
    with patch.object(wb, "arange", np.arange), np.errstate(all="ignore"):
        return function(*wide)


def built(function, *args, target="sim:h100"):
    return wb.program(function).kernel(*args, target=target)


def uses_tensor_cores(kernel):
    return any(isinstance(s, ir.MatrixMultiply) for s in ir.walk(kernel.functions[0].body))


SMALL = operands((2,), 40, 72, 32)
KEEP = (RANDOM.random((40, 72)) < 0.5) & (np.arange(40) != 3)[:, None]
LENGTHS = np.array([530, 0, 133], np.int32)
PAGES = RANDOM.integers(0, 9, (2, 6)).astype(np.int32)
CACHE = normal(9, 16, 2, 32), normal(9, 16, 2, 32), PAGES, np.array([90, 17], np.int32)
# Each case has its function, its arguments, its launches, and whether it runs on tensor cores.
CASES = {
    "plain": (programs.plain, operands((2,), 128, 192, 64), 1, True),
    "causal bfloat16": (programs.causal, operands((), 200, 200, 64, dtype=bfloat16), 1, True),
    "awkward sizes": (programs.causal, operands((2,), 77, 77, 40, 24), 1, True),
    "window, bias and cap": (programs.windowed, (*operands((), 260, 260, 32), normal(260, 260)), 1, True),
    "grouped": (programs.grouped, (normal(1, 4, 64, 32), *operands((1, 2), 1, 64, 32)[1:]), 1, True),
    "grouped, few queries": (
        programs.grouped,
        (normal(1, 4, 3, 32), *operands((1, 2), 1, 64, 32)[1:]),
        1,
        True,
    ),
    "decoding": (programs.decoding, (*operands((3, 1), 4, 530, 32), LENGTHS), 2, True),
    "decoding, no groups": (programs.decoding, (*operands((3, 1), 1, 530, 32), LENGTHS), 2, False),
    "paged": (programs.paged, (normal(2, 2, 4, 32), *CACHE), 1, True),
    "added mask": (programs.added_mask, SMALL, 1, True),
    "a row that is all masked": (programs.masked_by_data, (*SMALL, KEEP), 1, True),
    "divided last": (programs.divided_last, SMALL, 1, True),
    "sink": (programs.with_sink, (*SMALL, np.array([-1, 4], np.float16)), 1, True),
    "from log-softmax": (programs.from_log_softmax, SMALL, 1, True),
    "less log-sum-exp": (programs.less_log_sum_exp, SMALL, 1, True),
    "temperature": (programs.with_temperature, SMALL, 1, True),
    "temperature in float64": (programs.with_temperature, operands((), 9, 40, 8, dtype=np.float64), 1, False),
    "base 2, split": (programs.in_base_two, operands((), 4, 600, 32), 2, True),
    "no maximum": (programs.unshifted, SMALL, 1, True),
    "converted weights": (programs.converted, SMALL, 1, True),
    "float32 weights": (programs.wide_weights, SMALL, 1, False),
    "heads inside": (programs.heads_inside, operands((2, 35), 3, 3, 32), 1, True),
    "one tensor for all three": (programs.packed, (normal(1, 40, 3, 2, 32),), 1, True),
    "log-sum-exp too": (programs.with_log_sum_exp, SMALL, 1, True),
    "log-sum-exp, split": (programs.with_log_sum_exp, operands((), 4, 600, 32), 2, True),
    "float32": (programs.causal, operands((), 100, 100, 24, dtype=np.float32), 1, False),
    "float64": (programs.plain, operands((), 33, 50, 24, dtype=np.float64), 1, False),
}


@pytest.mark.parametrize("name", CASES)
def test_attention_is_fused_and_equals_numpy(name):
    function, args, launches, on_cores = CASES[name]
    kernel = built(function, *args)
    assert (len(kernel.functions), uses_tensor_cores(kernel)) == (launches, on_cores)
    results, wanted = kernel.simulate(*args), in_numpy(function, *args)
    tolerance = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-12}[args[0].dtype.name]
    for got, want in zip(*(x if isinstance(x, tuple) else (x,) for x in (results, wanted))):
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=tolerance, atol=tolerance)
    assert kernel.check(*args)


def test_attention_written_by_elements_is_fused_too():
    args = operands((), 50, 70, 64)
    kernel = built(programs.by_elements, *args)
    assert len(kernel.functions) == 1
    np.testing.assert_allclose(kernel.simulate(*args), in_numpy(programs.plain, *args), atol=4e-3)


@pytest.mark.parametrize("name", ["awkward sizes", "decoding"])
def test_the_ptx_and_the_host_compiler_agree_with_the_simulator(name):
    function, args, *_ = CASES[name]
    kernel = built(function, *args)
    for got in (kernel.with_source(kernel.source).simulate(*args), run_on_host(kernel, *args)):
        np.testing.assert_allclose(got, kernel.simulate(*args), atol=4e-3)


def test_lengths_may_be_symbolic():
    batch, queries, keys = sympy.symbols("B N M")
    specs = [wb.spec((batch, length, 32), "float16") for length in (queries, keys, keys)]
    kernel = built(programs.causal, *specs)
    assert uses_tensor_cores(kernel)
    for args in (SMALL, operands((1,), 130, 5, 32)):
        np.testing.assert_allclose(kernel.simulate(*args), in_numpy(programs.causal, *args), atol=4e-3)


def test_a_gpu_without_asynchronous_copies_gets_one_launch():
    kernel = built(programs.causal, *SMALL, target="sim:t4")
    assert len(kernel.functions) == 1
    np.testing.assert_allclose(kernel.simulate(*SMALL), in_numpy(programs.causal, *SMALL), atol=4e-3)


def tensor_flops(function, *args):
    return built(function, *args).predict(*args).launches[0].work.tensor_flops


@pytest.mark.parametrize(("function", "most"), [(programs.causal, 0.55), (programs.added_mask, 0.55)])
def test_masked_tiles_are_skipped(function, most):
    specs = [wb.spec((4, 8, 2048, 64), "float16")] * 3
    assert 0.5 <= tensor_flops(function, *specs) / tensor_flops(programs.plain, *specs) <= most


def under(mask):
    def attention(Q, K, V, lengths):
        i, j = wb.arange(Q.shape[-2])[:, None], wb.arange(K.shape[-2])
        return programs.softmax(np.where(mask(i, j, lengths[:, None, None]), Q @ K.mT / 8, -np.inf)) @ V

    return attention


# Each mask, and the share of the tiles that it may run.
MASKS = {
    "band": (lambda i, j, n: abs(i - j) <= 20, 0.15),
    "chunks": (lambda i, j, n: j // 48 == i // 48, 0.15),
    "prefix": (lambda i, j, n: (j <= i) | (j < n), 0.6),
    "after a cache": (lambda i, j, n: ~((j > i + n - 40) | (j <= i + n - 90)), 0.15),
    "triangle of ones": (lambda i, j, n: np.where(j <= i, 1.0, 0.0) != 0, 0.55),
}


@pytest.mark.parametrize("name", MASKS)
def test_other_masks_bound_the_loop_too(name):
    mask, most = MASKS[name]
    args = *operands((3,), 70, 200, 16), np.array([100, -(2**63), 2**63 - 30])  # the sums wrap around
    got = built(under(mask), *args).simulate(*args)
    np.testing.assert_allclose(got, in_numpy(under(mask), *args), atol=4e-3)
    specs = [wb.spec((32, 2048, 64), "float16")] * 3
    assert tensor_flops(under(mask), *specs, np.full(32, 100)) <= most * tensor_flops(programs.plain, *specs)


def merged_heads(Q, K, V):
    return programs.causal(Q, K, V).transpose(1, 0, 2).reshape(Q.shape[1], -1)


def differential(Q, K, V):
    return programs.plain(Q[..., :16], K[..., :16], V) - programs.plain(Q[..., 16:], K[..., 16:], V) / 2


def dropped_out(Q, K, V):
    return programs.softmax(Q @ K.mT) * (Q[..., :1] > K[..., None, :, 0]) @ V


@pytest.mark.parametrize(("function", "launches"), [(merged_heads, 1), (differential, 2), (dropped_out, 3)])
def test_what_surrounds_attention_leaves_it_on_tensor_cores(function, launches):
    kernel = built(function, *[wb.spec((16, 2048, 32), "float16")] * 3)
    assert len(kernel.functions) == launches and kernel.predict().launches[-1].work.tensor_flops
    assert built(function, *SMALL).check(*SMALL)


def test_a_bias_is_loaded_in_pairs():
    args = *operands((), 64, 128, 32), normal(64, 128)
    kernel = built(lambda Q, K, V, bias: programs.softmax(Q @ K.mT + bias) @ V, *args)
    assert "bias_lanes" in kernel.source and kernel.check(*args)


def test_a_note_says_what_made_the_scores_float64():
    kernel = built(lambda Q, K, V: programs.softmax(Q @ K.mT / np.sqrt(32)) @ V, *SMALL)
    assert any("np.sqrt" in note for note in kernel.schedule.notes)


def test_decoding_reads_only_the_live_tokens():
    specs = wb.spec((8, 8, 4, 128), "bfloat16"), *[wb.spec((8, 8, 8192, 128), "bfloat16")] * 2
    lengths = np.full(8, 2048, np.int32)
    profile = built(programs.decoding, *specs, lengths).predict(*specs, lengths)
    live = 2 * lengths.sum() * 8 * 128 * 2
    assert live <= profile.launches[0].work.dram_reads <= 1.05 * live
    assert profile.limit_ms <= profile.time_ms


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_huge_scores_and_masks_keep_their_softmax(dtype):
    def lowest_for_masked(Q, K, V, keep):
        S = (Q @ K.mT).astype(np.float32) * 0.3
        return programs.softmax(np.where(keep, S, np.finfo(np.float32).min)).astype(V.dtype) @ V

    Q, K, V = (x.astype(dtype) for x in SMALL)
    args = np.rint(Q * 100), np.rint(K * 100), V, KEEP
    got = built(lowest_for_masked, *args).simulate(*args)
    np.testing.assert_allclose(got, in_numpy(lowest_for_masked, *args), atol=2e-2)


def test_check_allows_for_a_skipped_nan_but_not_for_a_wrong_mask():
    Q, K, V = operands((), 130, 130, 32)
    V[129, :3] = np.nan
    kernel = built(programs.causal, Q, K, V)
    assert kernel.check(Q, K, V)
    with pytest.raises(wb.Error, match="differ"):
        kernel.with_source(kernel.source.replace(" <= ", " < ")).check(Q, K, V)


def test_scores_that_are_needed_elsewhere_are_stored():
    def with_weights(Q, K, V):
        weights = programs.softmax(Q @ K.mT)
        return weights @ V, weights

    kernel = built(with_weights, *SMALL)
    assert len(kernel.functions) == 3 and kernel.check(*SMALL)


def test_float32_weights_are_not_rounded_for_tensor_cores():
    s = wb.program(programs.wide_weights).schedule(*SMALL)
    for name in [name for name, nest in s.state.nests.items() if not nest.reduction_axes]:
        s = s.inline(name)
    s, fragment = in_fragments(s.online("result"), "result", "j", "l", "k")
    schedule = s.reorder("result.j", "result.l", "result.k", *fragment).tensorize(*fragment)
    with pytest.raises(ScheduleError, match="exponentials"):
        schedule.build("sim:h100")


def in_fragments(schedule, tensor, *loops):
    for loop, inner in zip(loops, ("m", "n", "k16")):
        schedule = schedule.split(f"{tensor}.{loop}", 16, into=(loop, f"{inner}_"))
    return schedule, [f"{tensor}.{inner}_" for inner in ("m", "n", "k16")]


def test_any_product_can_feed_the_next_from_registers():
    args = normal(40, 32), normal(32, 70), normal(70, 24)
    s = wb.program(programs.chained).schedule(*args)
    first = s.graph.tensors[0].buffer.name
    s = s.precompute("H", "result.i", "result.k", rounded=True).inline(first)
    s, fragment = in_fragments(s, "result", "i", "j", "k")
    s = (
        s.reorder("result.i", "result.k", "result.j", *fragment)
        .bind("result.i", "blockIdx.x")
        .tensorize(*fragment)
    )
    s, fragment = in_fragments(s.compute_at("H", "result.k"), "H", "i", "k", "k_2")
    s = s.reorder("H.k_2", "H.i", "H.k", *fragment).tensorize(*fragment)
    s = (
        s.stage("X", "shared", at="result.i")
        .stage("W", "shared", at="result.k")
        .stage("U", "shared", at="result.k")
    )
    kernel = s.build("sim:h100")
    assert "H_local" in kernel.source and kernel.check(*args)
    np.testing.assert_allclose(kernel.simulate(*args), in_numpy(programs.chained, *args), atol=0.2)


@pytest.mark.parametrize("axis", ["threadIdx.z", "blockIdx.y"])
def test_warps_or_blocks_can_share_the_keys(axis):
    args = operands((), 30, 100, 32)
    s = wb.program(programs.causal).schedule(*args)
    s = s.inline("S_where").inline("E").inline("E_div").online("result").inline("S")
    s, fragment = in_fragments(s.precompute("P", "result.i", "result.k"), "result", "i", "j", "k")
    s = s.split("result.k", 2, into=("k", "part")).bind("result.part", axis).bind("result.i", "blockIdx.x")
    s = s.reorder("result.i", "result.part", "result.k", "result.j", *fragment).tensorize(*fragment)
    s, fragment = in_fragments(s.compute_at("P", "result.k"), "P", "i", "k", "k_2")
    s = s.reorder("P.k_2", "P.i", "P.k", *fragment).tensorize(*fragment).stage("Q", "shared", at="result.i")
    kernel = s.stage("K", "shared", at="result.k").stage("V", "shared", at="result.k").build("sim:h100")
    np.testing.assert_allclose(kernel.simulate(*args), in_numpy(programs.causal, *args), atol=4e-3)


def test_the_profile_follows_a_long_causal_loop():
    specs = [wb.spec((16384, 64), "float16")] * 3
    assert tensor_flops(programs.causal, *specs) == pytest.approx(2 * 16384**2 * 64, rel=0.03)


def projected(X, W):
    return programs.causal(*np.split(X @ W, 3, axis=-1))


def test_one_product_stores_queries_keys_and_values_in_16_bits():
    args = normal(48, 32), normal(32, 96) / 6
    kernel = built(projected, *args)
    assert len(kernel.functions) == 2 and uses_tensor_cores(kernel)
    assert {param.dtype.name for param in kernel.functions[1].params} == {"float16"}
    np.testing.assert_allclose(kernel.simulate(*args), in_numpy(projected, *args), atol=8e-3)
    assert kernel.check(*args)


def test_a_tensor_with_a_read_that_needs_its_digits_is_not_narrowed():
    def with_residual(X, W):
        H = X @ W
        return H @ W + H @ W.T + H

    schedule = wb.program(with_residual).schedule(normal(32, 32), normal(32, 32))
    with pytest.raises(ScheduleError, match="not every read"):
        schedule.narrow("H")


def test_the_scores_may_have_a_masked_loop_of_their_own():
    @wb.program
    def padded(Q, K, V):
        d, j = wb.axis(40, "d"), wb.axis(8, "j")
        S = wb.compute((2, 8), lambda i, j: wb.sum(wb.where(d < 37, Q[i, d] * K[j, d], 0), d), name="S")
        M = wb.compute((2,), lambda i: wb.max(S[i, j], j), name="M")
        return wb.compute((2, 4), lambda i, e: wb.sum(wb.exp(S[i, j] - M[i]) * V[j, e], j), name="O")

    args = operands((), 2, 8, 40, 4, np.float32)
    schedule = padded.schedule(*args).online("O").inline("S").reorder("O.i", "O.j", "O.e").unroll("O.e")
    schedule.build("sim").check(*args)


def test_a_note_says_why_the_scores_of_two_products_are_stored():
    def two_values(Q, K, V, W):
        weights = programs.softmax(Q @ K.mT)
        return weights @ V, weights @ W

    notes = built(two_values, *[wb.spec((512, 64), "float16")] * 4).schedule.notes
    assert sum("is stored. To stay on the chip" in note for note in notes) == 1


def test_the_limit_holds_for_merged_and_shared_heads():
    def merged(Q, K, V):
        return programs.grouped(Q, K, V).transpose(0, 2, 1, 3).reshape(4, 2048, -1)

    def shared_keys(Q, K, V, lengths):
        return programs.decoding(Q, np.repeat(K, 4, 1), np.repeat(V, 4, 1), lengths)

    cache = [wb.spec((4, 4, 2048, 64), "float16")] * 2
    calls = {
        merged: (wb.spec((4, 16, 2048, 64), "float16"), *cache),
        shared_keys: (wb.spec((4, 16, 1, 64), "float16"), *cache, np.full(4, 256, np.int32)),
    }
    for function, args in calls.items():
        profile = built(function, *args).predict(*args)
        assert profile.limit_ms <= profile.time_ms
        assert profile.least_work.reads <= 1.05 * profile.bytes


def test_precompute_keeps_a_masked_read_of_an_inlined_reduction_from_failing():
    def next_row(X, at):
        k, r = wb.axis(8, "k"), wb.axis(4, "r")
        T = wb.compute((1, 4), lambda i, j: wb.sum(X[at[i], j, k], k), name="T")
        return wb.compute((1,), lambda i: wb.max(wb.where(i + 1 < 1, T[i + 1, r], 0), r), name="Y")

    schedule = wb.program(next_row).schedule(wb.spec((2, 4, 8)), wb.spec(1, "int32")).inline("T")
    with pytest.raises(ScheduleError, match="only under a condition"):
        schedule.precompute("P", "Y.i", "Y.r")


def test_a_log_softmax_keeps_its_digits_in_a_row_of_huge_masks():
    def from_logarithms(Q, K, V, keep):
        S = np.where(keep, Q @ K.mT, -1e30)
        top = S.max(-1, keepdims=True)
        return np.exp(S - top - np.log(np.exp(S - top).sum(-1, keepdims=True))) @ V

    args = *(x.astype(np.float32) for x in SMALL), KEEP
    kernel = built(from_logarithms, *args)
    assert len(kernel.functions) == 1
    np.testing.assert_allclose(kernel.simulate(*args), in_numpy(from_logarithms, *args), atol=1e-5)
