"""saxpy, transpose, softmax and matmul, from their schedules to PTX and to results under the sanitizers."""

import re
from functools import cache, partial

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.host import run_all_on_host
from tests.support.host_kernels import widths_in
from tuning.benchmarks import four_kernels as kernels
from workbench.cuda import compile_source


def softmax_in_numpy(x):
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


PROGRAMS = {
    "saxpy": (kernels.saxpy, kernels.wide_threads, lambda a, x, y: a * x + y),
    "transpose": (kernels.transpose, kernels.shared_tile, np.transpose),
    "softmax": (kernels.softmax, kernels.block_per_row, softmax_in_numpy),
    "wide softmax": (kernels.softmax, partial(kernels.block_per_row, lanes=4), softmax_in_numpy),
    "matmul": (kernels.matmul, kernels.register_tile, np.matmul),
}
# A program, its arrays' shapes, and whether their rows are aligned for 128-bit loads that it asks for.
CASES = [
    ("saxpy", ((4096,), (4096,)), True),
    ("saxpy", ((2051,), (2051,)), True),
    ("transpose", ((64, 96),), False),
    ("transpose", ((45, 70),), False),
    ("softmax", ((3, 512),), False),
    ("softmax", ((5, 300),), False),
    ("wide softmax", ((3, 2048),), True),
    ("wide softmax", ((3, 1100),), True),
    ("matmul", ((128, 32), (32, 64)), True),
    ("matmul", ((70, 36), (36, 100)), True),
    ("matmul", ((67, 21), (21, 75)), False),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1][0]}")


@cache
def built(case):
    name, shapes, _ = case
    program, schedule, _ = PROGRAMS[name]
    rng = np.random.default_rng(0)
    args = [2.5] * (name == "saxpy") + [rng.random(shape, np.float32) for shape in shapes]
    return schedule(program.schedule(*args)).build("sim"), args


def assert_agrees_with_numpy(case, result):
    expected = PROGRAMS[case[0]][2](*map(np.float64, built(case)[1]))
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@cache
def host_results():
    return dict(zip(CASES, run_all_on_host([built(case) for case in CASES])))


@every_case
def test_the_text_agrees_with_numpy_under_the_sanitizers(case):
    assert_agrees_with_numpy(case, host_results()[case])


@every_case
def test_the_simulator_agrees_with_numpy(case):
    kernel, args = built(case)
    assert_agrees_with_numpy(case, kernel.simulate(*args))


@pytest.mark.gpu
@every_case
def test_the_gpu_agrees_with_numpy(case):
    kernel, args = built(case)
    assert_agrees_with_numpy(case, kernel.on("cuda")(*args))


@every_case
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_the_ptx_has_wide_loads_narrow_indices_and_no_local_memory(case, arch):
    kernel, _ = built(case)
    compiled = compile_source(kernel.source, arch)
    assert len(kernel.functions) == 1 and "#include" not in kernel.source
    assert compiled.spill_bytes == compiled.local_bytes == 0 and ".local" not in compiled.ptx
    # Pointers have 64 bits, so 64-bit additions remain. Nothing else needs that width.
    assert "long long" not in kernel.source
    assert not re.search(r"\b(mul\.lo|mad\.lo|div|rem|setp\.\w+)\.[su]64", compiled.ptx)
    if case[2]:
        assert 16 in widths_in(compiled.ptx, r"ld\.global")


def test_softmax_reduces_on_warp_shuffles():
    assert "shfl.sync.bfly" in built(CASES[4])[0].compile().ptx


def test_one_kernel_serves_every_length_and_alignment():
    vector = wb.spec((sympy.Symbol("n"),), "float32")
    kernel = kernels.wide_threads(kernels.saxpy.schedule(2.0, vector, vector)).build("sim")
    x = np.arange(1100, dtype=np.float32)
    views = [x[:0], x[:3], x[:1027], x[1:1029]]
    for view, result in zip(views, run_all_on_host([(kernel, (2.0, view, view)) for view in views])):
        np.testing.assert_array_equal(result, 3 * view)
