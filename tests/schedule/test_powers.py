import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_on_host


@pytest.mark.parametrize("exponent", [-1.5, -0.5, 1.5])
def test_a_power_of_halves_needs_no_pow_and_keeps_its_special_values(exponent):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -2, 1e-30, 0.3, 1e30], np.float32)
    kernel = wb.program(lambda X: X**exponent).kernel(x, target="sim")
    assert "pow" not in kernel.source
    with np.errstate(all="ignore"):
        expected = np.power(x, np.full_like(x, exponent))
    for result in kernel(x), run_on_host(kernel, x):
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-44)
        assert not np.signbit(result[:4]).any()
    kernel.check()
