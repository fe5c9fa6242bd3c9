"""tensorize: contractions on ldmatrix and mma.sync."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_all_on_host
from tests.support.programs import checked, matmul, whole_numbers


@wb.program
def product(A, B, *, flips_a, flips_b):
    (rows, depth), columns = A.shape[:: -1 if flips_a else 1], B.shape[not flips_b]
    k = wb.axis(depth, "k")

    def element(i, j):
        return wb.sum((A[k, i] if flips_a else A[i, k]) * (B[j, k] if flips_b else B[k, j]), k)

    return wb.compute((rows, columns), element, name="C")


def warp_tiles(s, columns=16):
    s = s.split("i", 16, into=("warp", "i")).split("warp", 2, into=("bi", "warp"))
    s = s.split("j", columns, into=("bj", "j")).split("k", 16, into=("step", "k"))
    s = s.reorder("bi", "bj", "warp", "step", "i", "j", "k")
    return s.bind("bi", "blockIdx.y").bind("bj", "blockIdx.x").bind("warp", "threadIdx.y")


def on_cores(s, columns=16, **options):
    s = warp_tiles(s, columns).stage("A", "shared", at="step", **options)
    return s.stage("B", "shared", at="step", **options).tensorize("i", "j", "k")


def case(flips_a, flips_b, dtype, columns, options):
    a, b = whole_numbers(40, 24, dtype=dtype), whole_numbers(24, 19, dtype=dtype)
    arrays = (a.T.copy() if flips_a else a), (b.T.copy() if flips_b else b)
    schedule = on_cores(product.schedule(*arrays, flips_a=flips_a, flips_b=flips_b), columns, **options)
    return schedule, arrays, a.astype(np.float32) @ b.astype(np.float32)


CASES = [
    (False, False, "float16", 16, {"swizzle": True}),
    (False, True, "bfloat16", 8, {"pad": 8}),
    (True, False, "bfloat16", 16, {"buffers": 3}),
    (True, True, "float16", 8, {}),
]


@pytest.mark.parametrize("choices", CASES)
def test_every_orientation_at_sizes_that_do_not_divide(backend, choices):
    schedule, arrays, expected = case(*choices)
    kernel = checked(schedule, *arrays, target=backend.target)
    assert "mma.sync" in kernel.source and "ldmatrix" in kernel.source
    np.testing.assert_array_equal(backend.numpy(kernel(*map(backend.array, arrays))), expected)


def test_the_cuda_text_agrees_under_the_sanitizers():
    cases = [case(*choices) for choices in CASES]
    results = run_all_on_host([(schedule.build("sim"), arrays) for schedule, arrays, _ in cases])
    for result, (_, _, expected) in zip(results, cases):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("steps", "dtype", "target", "message"),
    [
        (on_cores, "bfloat16", "sim:t4", "lacks mma.sync"),
        (on_cores, "float32", "sim", "two that wb.tf32 has rounded"),
        (lambda s: on_cores(s, columns=4), "float16", "sim", "16, 8 or 16, and 16 long"),
        (lambda s: on_cores(s, pad=1), "float16", "sim", "16-byte boundary"),
        (lambda s: warp_tiles(s).tensorize("i", "j", "k"), "float16", "sim", "loaded from shared memory"),
        (lambda s: on_cores(s).bind("step", "threadIdx.x"), "float16", "sim", "threadIdx.x is the lane"),
        (lambda s: s.tensorize("k", "i", "j"), "float16", "sim", "in that order"),
    ],
)
def test_what_tensor_cores_cannot_do_is_refused(steps, dtype, target, message):
    a = wb.spec((32, 32), dtype)
    with pytest.raises(wb.ScheduleError, match=message):
        steps(matmul.schedule(a, a)).build(target)
