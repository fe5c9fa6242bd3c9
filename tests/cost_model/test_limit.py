import numpy as np
import pytest

import workbench as wb
from workbench import kernels

N = 4096
MATRIX = wb.spec((N, N))


def profile_of(function, *args, target="sim"):
    return wb.program(function).kernel(*args, target=target).predict(*args)


def of_a_corner(X):
    T = wb.compute(X.shape, lambda i, j: wb.exp(X[i, j]))
    return wb.compute((N // 4, N), lambda i, j: T[i, j] + 1)


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (lambda X: wb.compute(X.shape, lambda i, j: X[i, j] + X[j, i]), 1),
        (lambda X: wb.compute((N // 2, N), lambda i, j: X[2 * i, j]), 1 / 2),
        (lambda X: wb.compute((N // 2, N), lambda i, j: X[2 * i, j] + X[2 * i + 1, j]), 1),
        (lambda X: wb.compute((N, N // 2), lambda i, j: X[i, 2 * j]), 1),  # sectors move whole
        (lambda X: wb.compute((N, N // 2), lambda i, j: X[i, j] * X[i, j + N // 2]), 1),
        (lambda X: wb.compute((N // 2, N - 1), lambda i, j: X[i, j] - X[i, j + 1]), 1 / 2),
        (lambda X: wb.compute(N, lambda i: X[i, i]), 8 / N),
        (lambda X: wb.compute(X.shape, lambda i, j: wb.where(j <= i, X[i, j], 0)), 1 / 2),
        (of_a_corner, 1 / 4),
    ],
)
def test_only_the_bytes_that_a_program_reads_count(function, share):
    assert profile_of(function, MATRIX).least_work.reads == pytest.approx(share * 4 * N * N, rel=0.05)


def test_a_gather_needs_only_the_rows_that_it_takes():
    work = profile_of(kernels.embedding, wb.spec((2**16, 256)), wb.spec(1024, "int32")).least_work
    assert (work.reads, work.writes) == (1024 * 256 * 4 + 1024 * 4, 1024 * 256 * 4)


@pytest.mark.parametrize("kept", [0, 16, 64])
def test_a_mask_in_the_data_decides_how_much_is_read(kept):
    def masked(X, keep):
        return wb.compute(X.shape, lambda i, j: wb.where(keep[i] > 0, X[i, j], 0))

    keep = (np.arange(64) < kept).astype(np.int32)
    assert profile_of(masked, wb.spec((64, 1024)), keep).least_work.reads == pytest.approx(
        4 * (kept * 1024 + 64), rel=0.1
    )


def test_a_scattered_mask_spares_no_sector():
    def dropout(X, keep):
        return wb.compute(X.shape, lambda i, j: wb.where(keep[i, j], X[i, j], 0))

    assert profile_of(dropout, MATRIX, wb.spec((N, N), "bool")).least_work.reads > 0.98 * 5 * N * N


def test_a_product_is_held_to_the_best_unit_that_it_may_use():
    def limit(dtype, target):
        return profile_of(kernels.matmul, *[wb.spec((N, N), dtype)] * 2, target=target).limit_ms

    assert limit("float64", "sim") > 1.5 * limit("float32", "sim") > 10 * limit("float16", "sim")
    assert limit("bfloat16", "sim:t4") == pytest.approx(limit("float32", "sim:t4"))
    assert limit("float16", "sim:t4") < limit("float32", "sim:t4") / 4


@pytest.mark.parametrize("name", kernels.HAND_SCHEDULED)
def test_the_limit_is_the_programs_whatever_the_schedule(name):
    entry = kernels.GALLERY[name]
    args = entry.arguments("medium")
    plain = entry.program.schedule(*args)
    schedules = entry.schedule(plain), entry.program.auto_schedule(*args, target="sim")
    written, default = (schedule.build("sim").predict(*args) for schedule in schedules)
    assert written.limit_ms == pytest.approx(default.limit_ms)
    assert default.limit_ms <= min(written.time_ms, default.time_ms)


@pytest.mark.parametrize("scope", ["local", "shared"])
def test_a_gather_whose_indices_are_staged_still_reads_its_rows(scope):
    args = wb.kernels.GALLERY["embedding"].arguments("large")
    s = wb.kernels.embedding.schedule(*args).split("j", 256, into=("j", "t"))
    s = s.bind("t", "threadIdx.x").bind("i", "blockIdx.x").stage("ids", scope, at="i")
    profile = s.build("sim:rtx4090").predict(*args)
    assert profile.time_ms >= profile.limit_ms


def test_a_loop_that_mostly_fails_its_guard_is_counted_in_full():
    a = wb.spec((4096, 4096))
    s = wb.kernels.row_sum.schedule(a).split("i", 8, into=("i", "w")).bind("w", "threadIdx.y")
    s = s.split("k", 16, into=("k", "lane")).vectorize("lane").split("k", 64, into=("k", "t"))
    s = s.split("k", 16, into=("k", "turn")).unroll("turn")  # only 4 of the 16 have work
    profile = s.bind("t", "threadIdx.x").bind("i", "blockIdx.x").build("sim").predict()
    assert profile.frame.query("buffer == 'X'").bytes.sum() == 4 * 4096**2
    assert profile.time_ms >= profile.limit_ms


def test_rows_that_a_division_skips_are_not_counted():
    flat = wb.program(lambda X: wb.compute((2048**2,), lambda i: X[i // 2048 * 2, i % 2048 * 2]))
    square = wb.program(lambda X: wb.compute((2048, 2048), lambda i, j: X[i * 2, j * 2]))
    first, second = (
        program.kernel(wb.spec((4096, 4096)), target="sim").predict() for program in (flat, square)
    )
    assert first.limit_ms == pytest.approx(second.limit_ms, rel=0.01) and first.limit_ms <= first.time_ms
