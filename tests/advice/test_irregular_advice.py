"""Profiles, verdicts and advice for scans, scatters, ragged loops and iterations."""

import numpy as np
import pytest

import workbench as wb
from tests.course.lessons import needs_nvrtc
from tests.support.advice import Case, check_advice, followed
from tests.support.irregular_programs import CASES, histogram, mandelbrot, spmv

ZEROS = np.zeros(2**22, np.uint8)


def spread(s, loop):
    s = s.split(loop, 256, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")


def global_atomics(x):
    return spread(wb.program(histogram).schedule(x).bind("result_base.i", "threadIdx.x"), "k")


def default_profile(function, *args):
    return wb.program(function).kernel(*args, target="sim").predict(*args)


def uneven_matrix(rows=2**16):
    lengths = np.full(rows, 16)
    lengths[[5, 7000]] = 4_000_000
    starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return starts, wb.spec(int(starts[-1]), "int32"), wb.spec(int(starts[-1])), wb.spec(rows)


def test_contended_atomics_are_counted_and_get_private_copies():
    case = Case("", (ZEROS,), global_atomics(ZEROS), "sim")
    profile = case.predict()
    assert profile.atomics["global"].requests == 2**17 and profile.atomics["global"].contention == 32
    assert "131,072 requests to global memory, with 32 threads of a warp on one address" in repr(profile)
    assert "4,194,304 updates of one sector" in profile.verdict and "Also" not in profile.verdict
    assert check_advice(case, profile) == "edit" and ".scatter('result', 'shared'" in profile.advice
    assert set(case.predict(profile.suggestion).atomics) == {"global", "shared"}


def test_threads_that_meet_in_a_private_copy_get_more_copies():
    s = wb.program(histogram).schedule(ZEROS).bind("result_base.i", "threadIdx.x")
    s = s.grid_stride("k", 264, 512, into=("step", "block", "thread")).reorder("block", "thread", "step")
    case = Case("", (ZEROS,), s.scatter("result", "shared", at="block"), "sim")
    profile = case.predict()
    assert "32 lanes of a warp take turns" in profile.verdict
    check_advice(case, profile)
    assert case.predict(profile.suggestion).atomics["shared"].contention <= 4


def test_uneven_rows_are_named_and_balanced():
    args = uneven_matrix()
    case = Case("", args, spread(wb.program(spmv).schedule(*args), "i"), "sim")
    profile = case.predict()
    assert "its loops differ in length" in profile.verdict
    # An edit that puts the rows in a serial loop would seem faster still, as its sample misses the long ones.
    assert "with `balance`" in profile.advice and followed(case, profile.advice).steps[0].name == "balance"


def test_offsets_that_are_guessed_are_noted():
    starts, *others = uneven_matrix()
    assert "Rows of one length stand in for starts" in repr(
        default_profile(spmv, wb.spec(starts.shape, "int32"), *others).notes
    )
    assert "one length" not in repr(default_profile(spmv, starts, *others).notes)


def test_only_inputs_are_named_as_invented():
    notes = default_profile(histogram, wb.spec(2**22, "uint8")).notes
    assert any("stand in for X and some values that the kernel computes" in note for note in notes)


def test_the_limit_counts_the_iterations_of_a_loop_with_an_exit():
    side = np.linspace(-1, 1, 256, dtype=np.float32)
    inside, outside = (default_profile(mandelbrot, side / 10, side / 10 + shift) for shift in (0, 3))
    assert inside.least_work.arithmetic > 100 * outside.least_work.arithmetic > 0
    assert inside.limit_ms < inside.predicted_ms and "that the program needs" not in inside.verdict


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("scatter add", "atomics"),
        ("bincount", "atomics"),
        ("cumsum of a vector", "look-back"),
        ("recurrence", "look-back"),
        *((name, None) for name in ("cumsum of rows", "cumsum of bytes", "histogram", "scatter max", "CSR")),
    ],
)
def test_the_profile_says_where_rounding_can_differ(name, cause):
    function, args, _ = CASES[name]
    assert default_profile(function, *args).unordered == ({"result": cause} if cause else {})


def test_a_running_maximum_does_not_round():
    profile = default_profile(lambda X: np.maximum.accumulate(X), wb.spec(2**20))
    assert "look_back" in profile.source.text and not profile.unordered


@needs_nvrtc
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int", np.int32)])
def test_hand_written_float_atomics_are_unordered(kind, dtype):
    code = wb.from_cuda(
        f"__global__ void add(const {kind}* X, {kind}* S) {{ atomicAdd(S, X[threadIdx.x]); }}"
    )
    profile = code.build(1, 32, target="sim").predict(np.ones(32, dtype), np.zeros(1, dtype))
    assert ("the rounding of S can differ from run to run" in repr(profile)) == (kind == "float")
