import numpy as np
import pytest

from workbench.integer_sets import distinct


@pytest.mark.parametrize("shape", [(), (0,), (1,), (500,), (7, 0), (20, 30)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.int64])
def test_distinct_equals_numpys_unique(shape, dtype):
    integers = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    for given in (integers, np.sort(integers, axis=None), np.unique(integers)):
        np.testing.assert_array_equal(distinct(given), np.unique(integers), strict=True)
