"""The default kernels of scans, scatters, ragged loops, iterations and rankings give what NumPy gives."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_all_on_host
from tests.support.irregular_programs import CASES


def assert_same(got, wanted):
    for mine, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=2e-3, atol=2e-3)


def kernel_of(name):
    function, args, in_numpy = CASES[name]
    return wb.program(function).kernel(*args, target="sim:h100"), args, (in_numpy or function)(*args)


@pytest.mark.parametrize("name", CASES)
def test_the_simulator_and_the_reference_agree_with_numpy(name):
    kernel, args, wanted = kernel_of(name)
    assert_same(kernel.simulate(*args), wanted)
    assert kernel.check(*args).comparison
    assert kernel.predict(*args).time_ms > 0
    assert not any("could not" in note for note in kernel.schedule.notes)


# Between them, these use each new statement and helper of the CUDA text.
AS_TEXT = [
    *("cumsum of a vector", "running maximum", "histogram", "scatter min of float16"),
    *("scatter set", "CSR", "variance", "Collatz", "top 5"),
]


@pytest.mark.parametrize("name", AS_TEXT)
def test_the_cuda_text_is_right_as_ptx(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel, args, _ = kernel_of(name)
    assert kernel.with_source(kernel.source).check(*args).comparison


def test_the_cuda_text_is_right_under_the_sanitizers():
    cases = [kernel_of(name) for name in AS_TEXT]
    for got, (_, _, wanted) in zip(run_all_on_host([case[:2] for case in cases]), cases, strict=True):
        assert_same(got, wanted)


def test_a_total_that_only_finishes_another_costs_no_fusion():
    def program(X, Y):
        return X.sum() + Y.max(), wb.full((5,), X.min(), X.dtype) * Y.sum()

    notes = wb.program(program).auto_schedule(wb.spec((40,)), wb.spec((7,)), target="sim").notes
    assert not any("could not" in note for note in notes)
