import pickle
from contextlib import suppress
from functools import partial

import pytest
import sympy

import workbench as wb
from tests.support.advice import Case, check_advice, random_case
from workbench import advice, cost_model, kernels, passes

VECTOR, MATRIX = wb.spec(2**26), wb.spec((4096, 4096))


def flat(lanes, threads=256, size=VECTOR):
    s = kernels.saxpy.schedule(2.0, size, size)
    s = (
        s.split("i", lanes, into=("i", "lane"))
        .vectorize("lane")
        .split("i", threads, into=("block", "thread"))
    )
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")


def tiles():
    s = kernels.transpose.schedule(MATRIX).split("i", 32, into=("bi", "i")).split("i", 8, into=("i", "ti"))
    s = s.split("j", 32, into=("bj", "tj")).reorder("bi", "bj", "i", "ti", "tj")
    return (
        s.bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
    )


def checked(schedule, *args, target="sim"):
    case = Case("", args, schedule, target)
    check_advice(case, profile := case.predict())
    return profile


@pytest.mark.parametrize("first", range(0, 32, 8))
def test_advice_can_be_followed_and_is_true(first):
    cases = []
    for seed in range(first, first + 8):
        with suppress(wb.ScheduleError):
            cases.append((case := random_case(seed), case.predict()))
    assert len(cases) > 4
    for case, profile in cases:
        check_advice(case, profile)


@pytest.mark.parametrize("name", ["saxpy", "transpose", "row_sum", "softmax"])
def test_following_advice_from_the_plain_loops_ends_at_a_fast_and_right_kernel(name):
    entry = kernels.GALLERY[name]
    args = entry.arguments("small")
    schedule = entry.program.schedule(*args)
    while (profile := schedule.build("sim").predict(*args)).suggestion:
        schedule = profile.suggestion
    assert profile.time_ms < 1.03 * entry.program.kernel(*args, target="sim").predict(*args).time_ms
    assert "No faults" in str(schedule.build("sim").check(*args))


def test_a_launch_of_several_waves_is_not_called_too_small():
    profile = checked(flat(1, size=wb.spec(1_000_003)))
    assert profile.waves > 3 and profile.bottleneck == "launch"
    assert "too little work" not in profile.verdict and "starting the kernel takes" in profile.verdict
    assert "Replace .split('i', 1, into=('i', 'lane')) with" in profile.advice


def test_a_block_for_each_element_is_given_threads():
    profile = checked(kernels.saxpy.schedule(2.0, VECTOR, VECTOR).bind("i", "blockIdx.x"))
    assert profile.advice.startswith("Give each block 256 iterations of 'i'")
    assert profile.suggestion.build("sim").predict().launches[0].block == (256, 1, 1)


def test_a_tiny_block_or_grid_is_sent_straight_to_a_full_one():
    assert checked(flat(4, threads=1)).advice.startswith("Split 'i' by 256, not 1")
    strided = kernels.saxpy.schedule(2.0, VECTOR, VECTOR).grid_stride("i", 1, 256)
    assert checked(strided).advice.startswith("Use 1056 blocks, not 1")


def test_a_producer_is_fused_through_an_inlined_tensor():
    @wb.program
    def three(X):
        P = wb.compute(X.shape, lambda i: X[i] + 1, name="P")
        Q = wb.compute(X.shape, lambda i: 2 * P[i], name="Q")
        return wb.compute(X.shape, lambda i: Q[i] - 3, name="R")

    s = three.schedule(VECTOR).inline("Q").grid_stride("P.i", 4096, 256).grid_stride("R.i", 4096, 256)
    profile = checked(s)
    assert "2 launches move 2 times the bytes" in profile.verdict and profile.advice.endswith(
        "Add .inline('P')"
    )


def test_wasted_bytes_that_cost_no_time_are_named_and_explained():
    profile = checked(flat(8))
    assert profile.global_efficiency == 0.5
    assert "uses 50% of the sectors" in profile.verdict and "thanks to the caches" in profile.verdict
    assert profile.advice.startswith("That costs little here")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_that_misses_the_tensor_cores_is_sent_there_if_the_gpu_has_them(dtype):
    half = wb.spec((4096, 4096), dtype)
    schedule = kernels.matmul_schedule(kernels.matmul.schedule(half, half))
    profile = checked(schedule, half, half)
    assert "do not run on the tensor cores" in profile.verdict and ".tensorize(" in profile.advice
    assert profile.time_ms > 9 * profile.limit_ms
    on_a_t4 = str(kernels.matmul.kernel(half, half, target="sim:t4").predict())
    assert ("tensor cores" in on_a_t4) == (dtype == "float16")


def test_conflicts_are_cured_by_the_tensors_own_name():
    profile = checked(tiles().stage("A", "shared", at="bj"), MATRIX)
    assert "load for A on line" in profile.verdict and "32-way bank conflicts" in profile.verdict
    assert profile.advice.startswith("Pad the rows of the shared tile of 'A' by 1")


def test_misalignment_is_named_and_a_bound_loop_is_not_bound_again():
    profile = flat(4).build("sim").predict(2.0, VECTOR, wb.spec(2**26, offset=3))
    assert "Y starts off a 16-byte boundary" in profile.verdict
    assert "bind" not in profile.advice.lower()


def test_arrays_are_to_be_aligned_where_that_is_the_cause():
    half, shifted = (wb.spec((4096, 4096), "float16", offset=offset) for offset in (0, 1))
    schedule = kernels.matmul.auto_schedule(half, half, target="sim")
    profile = checked(schedule, shifted, shifted)
    assert profile.diagnosis.cause.kind == "misaligned" and profile.advice.startswith(
        "Align A and B to 16 bytes"
    )
    assert schedule.build("sim").variant_for(shifted, shifted).predict().advice == profile.advice


def test_symbolic_sizes_get_advice_for_the_sizes_at_hand():
    schedule = flat(1, 32, size=wb.spec(sympy.Symbol("n")))
    large, small = (checked(schedule, 2.0, wb.spec(n), wb.spec(n)) for n in (2**26, 1000))
    assert large.suggestion and not small.suggestion and large.limit_ms > 50 * small.limit_ms


def test_edits_are_predicted_with_the_kernels_own_passes_and_index_width():
    widths = []

    def spy(function):
        widths.append(function.index_bits)
        return function

    options = {
        "passes": [*(step for step in wb.PIPELINE if step is not passes.vectorize), spy],
        "index_bits": 64,
    }
    profile = flat(1, 32).build("sim", **options).predict()
    assert profile.advise().predicted_ms == profile.suggestion.build("sim", **options).predict().time_ms
    assert len(widths) > 3 and set(widths) == {64}


def test_a_kernel_with_no_barriers_is_not_sent_to_shared_memory():
    unsafe = [step for step in wb.PIPELINE if step is not passes.insert_barriers]
    assert "'shared'" in tiles().build("sim").predict().advice
    assert "'shared'" not in tiles().build("sim", passes=unsafe).predict().advice


def test_advice_from_the_compilers_registers_holds_with_them():
    profile = flat(1, 32).build("sim").profile()
    assert (
        profile.suggestion.build("sim").profile().time_ms == profile.advise().predicted_ms < profile.time_ms
    )


def test_only_advice_builds_other_schedules_and_only_once(monkeypatch):
    searches, improve = [], advice.Adviser.improve
    monkeypatch.setattr(advice.Adviser, "improve", lambda *args: searches.append(1) or improve(*args))
    profile = flat(1, 32).build("sim").predict()
    assert profile.time_ms > profile.limit_ms and profile.verdict and not searches
    assert profile.advice and profile.suggestion and str(profile) and len(searches) == 1


def test_a_cancelled_search_is_not_kept():
    profile = flat(1, 32).build("sim").predict()
    assert profile.advise(cancelled=lambda: True).schedule is None
    assert profile.suggestion is not None


def test_a_pickled_profile_still_gives_advice():
    profile = flat(1, 32).build("sim").predict()
    assert pickle.loads(pickle.dumps(profile)).advice == profile.advice


def test_a_slow_measurement_is_not_called_near_the_limit():
    kernel = flat(4).build("sim")
    assert "Little is left" in kernel.predict().advice
    slow = cost_model.profile(kernel.functions, graph=kernel.graph, measured_ms=2 * kernel.predict().limit_ms)
    assert "the measured time is 2 times the program's limit" in slow.advice


@pytest.mark.parametrize(
    "shape, result, element",
    [
        ((2**24,), (2**23,), lambda X, i: X[2 * i]),
        ((2**22, 3), (2**22,), lambda X, i: X[i, 0]),
        ((4096, 4096), (2048, 2048), lambda X, i, j: X[2 * i, 2 * j]),
    ],
)
def test_a_program_that_needs_only_part_of_each_sector_gets_advice(shape, result, element):
    strided = wb.program(lambda X: wb.compute(result, partial(element, X), name="Y"))
    x = wb.spec(shape)
    profile = checked(strided.schedule(x), x)
    assert profile.suggestion is not None and profile.advise().predicted_ms < 2 * profile.limit_ms
