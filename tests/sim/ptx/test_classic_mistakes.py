import pytest

from tests.support.classic_mistakes import MISTAKES
from tests.support.ptx_runs import build, fault_of


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_found_on_its_line_and_its_correction_passes(mistake):
    shape, (wrong_shared, right_shared) = (mistake.grid, mistake.block), mistake.shared
    fault = fault_of(mistake.source(corrected=False), *shape, *mistake.arguments(), shared=wrong_shared)
    assert fault.kind == mistake.kind

    corrected = build(mistake.source(corrected=True), *shape, shared=right_shared)
    assert "match" in corrected.check(*mistake.arguments(), against=mistake.reference).comparison


def test_a_fault_names_a_local_array():
    mistake = MISTAKES["local array too short"]
    fault = fault_of(mistake.source(corrected=False), 1, 1, *mistake.arguments())
    assert fault.buffer == "counts" and 8 <= fault.element[0] < 16
