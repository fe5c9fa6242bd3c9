"""Triton's Hopper kernels, which are right on hardware. $TRITON_PYTHON may name a Python that has it."""

import subprocess

import pytest

from tuning import triton_check

NAMES = (
    "with_layouts swizzle=64 A M-major B K-major",
    "by_pointers sm_90 fp16 64x16x16 NN",
    "by_boxes sm_90 i8 64x64x32 NT",
    "with_producer sm_90 bf16",
    "move_box load fp32 2x4x8x16",
)
CASES = [case for case in triton_check.all_cases() if case.name.startswith(NAMES)]


@pytest.fixture(scope="module")
def compiled():
    python = triton_check.triton_python()
    if subprocess.run([python, "-c", "import triton.experimental.gluon"], capture_output=True).returncode:
        pytest.skip("Triton is not installed")
    return triton_check.compile_cases(CASES, python)


def test_each_name_picks_one_case():
    assert len(CASES) == len(NAMES)


def test_its_kernels_give_right_results_and_no_fault(compiled):
    assert all(triton_check.is_right(case, code) for case, code in zip(CASES, compiled, strict=True))


def test_each_fence_or_wait_that_is_dropped_gives_a_fault(compiled):
    found = {
        (name, bool(kind))
        for pair in zip(CASES, compiled)
        if "move_box" not in pair[0].name
        for name, kind in triton_check.mutants(*pair)
    }
    assert found == {(name, True) for name in triton_check.MUTATIONS}
