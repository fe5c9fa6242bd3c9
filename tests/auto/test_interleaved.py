"""Default schedules of interleaved, permuted and misaligned accesses: right, and predicted near a copy."""

import numpy as np
import pytest

import workbench as wb
from tests.support.quality import times_a_copy


def complex_product(A, B):
    return np.stack([A[:, 0] * B[:, 0] - A[:, 1] * B[:, 1], A[:, 0] * B[:, 1] + A[:, 1] * B[:, 0]], -1)


def patches(X):
    n, c, h, w = X.shape
    return X.reshape(n, c, h // 16, 16, w // 16, 16).transpose(0, 2, 4, 3, 5, 1).reshape(n, -1, 256 * c)


def pixel_shuffle(X):
    n, _, h, w = X.shape
    return X.reshape(n, -1, 3, 3, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, 3 * h, 3 * w)


def grey(X):
    return (X.astype(np.int32) * np.int32(85)).sum(-1).astype(np.uint8)


def life(X):
    n = sum(np.roll(X, (a, b), (0, 1)) for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b)
    return ((n == 3) | ((n == 2) & (X == 1))).astype(np.uint8)


IMAGE, SMALL_IMAGE = [(4320, 7680, 3)], [(37, 44, 3)]
# A function, its type, large and small shapes, the most time in copies, and the least global efficiency.
CASES = {
    "magnitudes": (
        lambda X: np.sqrt(X[:, 0] ** 2 + X[:, 1] ** 2),
        "float32",
        [(1 << 26, 2)],
        [(1001, 2)],
        1.05,
        0.99,
    ),
    "complex product": (complex_product, "float32", [(1 << 25, 2)] * 2, [(1002, 2)] * 2, 1.05, 0.99),
    "gated pairs": (lambda X: X[:, ::2] * X[:, 1::2], "float16", [(16384, 8192)], [(5, 1040)], 1.05, 0.99),
    "grey": (grey, "uint8", IMAGE, SMALL_IMAGE, 1.05, 0.5),
    "reversed channels": (lambda X: X[..., ::-1], "uint8", IMAGE, SMALL_IMAGE, 1.15, 0.3),
    "planes to pixels": (
        lambda X: X.transpose(1, 2, 0),
        "uint8",
        [(3, 4320, 7680)],
        [(3, 5, 2052)],
        1.05,
        0.99,
    ),
    "turned image": (lambda X: X.transpose(1, 0, 2), "uint8", IMAGE, [(68, 45, 3)], 1.5, 0.99),
    "five columns": (lambda X: X.T, "float32", [(1 << 24, 5)], [(1001, 5)], 1.05, 0.99),
    "pixel shuffle": (pixel_shuffle, "float32", [(16, 36, 256, 256)], [(2, 18, 5, 36)], 1.05, 0.99),
    "patches": (patches, "float16", [(256, 3, 224, 224)], [(2, 3, 32, 48)], 1.05, 0.99),
    "ragged bias": (lambda X, B: X + B, "float32", [(16381, 4097), (4097,)], [(13, 67), (67,)], 1.05, 0.45),
    "misaligned bytes": (lambda X: X[:, 1:], "uint8", [(16384, 4096)], [(13, 68)], 1.05, 0.3),
    "periodic edges": (life, "uint8", [(16384, 16384)], [(21, 48)], 1.05, 0.9),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_right_and_predicted_near_a_copy(name):
    function, dtype, large, small, most, least_efficiency = CASES[name]
    program, rng = wb.program(function), np.random.default_rng(0)
    kernel = program.kernel(*(wb.spec(shape, dtype) for shape in large), target="sim:h100")
    assert 0.9 < times_a_copy(kernel) < most
    assert kernel.predict().global_efficiency > least_efficiency

    arrays = [rng.integers(0, 2 if function is life else 20, shape).astype(dtype) for shape in small]
    np.testing.assert_array_equal(program.kernel(*arrays, target="sim")(*arrays), function(*arrays))
