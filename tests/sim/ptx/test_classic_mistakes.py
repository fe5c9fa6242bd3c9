import numpy as np
import pytest

from tests.support.classic_mistakes import MISTAKES
from tests.support.ptx_runs import fault_of

pytest.importorskip("cuda.bindings.nvrtc")
each_mistake = pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)


def fault_in(mistake):
    shape = mistake.grid, mistake.block
    return fault_of(mistake.source(corrected=False), *shape, *mistake.arguments(), shared=mistake.shared[0])


@each_mistake
def test_a_mistake_is_found_on_its_line_and_its_correction_passes(mistake):
    assert fault_in(mistake).kind == mistake.kind
    report = mistake.build(True, "sim").check(*mistake.arguments(), against=mistake.reference)
    assert "match" in report.comparison


@pytest.mark.gpu
@each_mistake
def test_a_correction_gives_the_same_results_on_a_gpu(mistake):
    actual, expected = mistake.arguments(), mistake.arguments()
    mistake.build(True, "cuda")(*actual)
    mistake.reference(*expected)
    np.testing.assert_equal(actual, expected)


def test_a_fault_names_a_local_array():
    fault = fault_in(MISTAKES["local array too short"])
    assert fault.buffer == "counts" and 8 <= fault.element[0] < 16
