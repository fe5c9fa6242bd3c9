"""The gallery on large offsets, extreme scales and masked rows, under both schedules."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from workbench.kernels import GALLERY

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
INF, NAN = np.inf, np.nan


def assert_gives(name, args, expected, floor=1.0):
    """To a few units in the last place of the expected value, or of `floor` if that is larger."""
    entry, tolerance = GALLERY[name], 4 * float(ml_dtypes.finfo(args[0].dtype).eps)
    by_hand = entry.schedule(entry.program.schedule(*args))
    for schedule in (entry.program.auto_schedule(*args, target="sim"), by_hand):
        result = schedule.build("sim")(*args)
        result = result[0] if isinstance(result, tuple) else result
        assert result.dtype == args[0].dtype
        np.testing.assert_allclose(result.astype(float), expected, rtol=tolerance, atol=tolerance * floor)


def limits(dtype):
    """The largest number, and one beside which whole numbers are only just exact."""
    info = ml_dtypes.finfo(dtype)
    return float(info.max), 1 / float(info.eps)


def hard_logits(dtype):
    most, offset = limits(dtype)
    rows = [
        ([most, most, -INF], [0.5, 0.5, 0]),
        ([-most, -most, -most], [1 / 3] * 3),
        ([offset, offset + 1, -INF], [1 / (1 + np.e), np.e / (1 + np.e), 0]),
        ([most, -most, 0], [1, 0, 0]),
        ([1 / most, -1 / most, 0], [1 / 3] * 3),
        ([-INF, 0, 0], [0, 0.5, 0.5]),
        ([-INF, -INF, -INF], [NAN] * 3),
        ([0, NAN, 0], [NAN] * 3),
        ([0, INF, 0], [NAN] * 3),
    ]
    return np.array([logits for logits, _ in rows], dtype), np.array([chances for _, chances in rows])


@every_dtype
def test_softmax(dtype):
    logits, chances = hard_logits(dtype)
    assert_gives("softmax", [logits], chances, floor=0)


@every_dtype
def test_cross_entropy(dtype):
    logits, chances = hard_logits(dtype)
    assert_gives("cross_entropy", [logits, np.zeros(len(logits), np.int64)], -np.log(chances[:, 0]))


def test_cross_entropy_skips_the_rows_that_are_marked_so():
    logits = np.float32([[1e8, 1e8], [1, 2], [-INF, -INF]])
    assert_gives("cross_entropy", [logits, np.array([1, -100, -100])], [np.log(2), 0, 0])


@every_dtype
def test_layer_norm(dtype):
    most, offset = limits(dtype)
    steps, ones = np.random.default_rng(0).integers(0, 8, 999), np.ones(999)
    constants = [1000.1, min(123456789.1, most / 3), min(1.1e30, most / 7), 1 / most]
    x = np.array([offset + steps, -offset - steps, *(constant * ones for constant in constants)], dtype)
    deviations = steps - float(Fraction(int(steps.sum()), 999))
    normal = deviations / np.sqrt(np.mean(deviations**2) + 1e-5)
    weight, bias = (2 * ones).astype(dtype), ones.astype(dtype)
    assert_gives("layer_norm", [x, weight, bias], [2 * normal + 1, 1 - 2 * normal, *[ones] * 4], floor=2)
    x[:3, 5] = NAN, INF, -INF
    assert_gives("layer_norm", [x[:4], weight, bias], [*[NAN * ones] * 3, ones])


@every_dtype
def test_rms_norm_holds_squares_beyond_float16(dtype):
    x = np.array([[30000, -30000], [0, 0], [NAN, 1]], dtype)
    assert_gives("rms_norm", [x, x, np.ones(2, dtype)], [[1, -1], [0, 0], [NAN, NAN]])


@every_dtype
def test_an_offset_cancels_in_the_stencil(dtype):
    steps, offset = np.random.default_rng(0).integers(0, 8, (9, 12)), limits(dtype)[1]
    u = np.pad(int(offset) + steps, 1)
    expected = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    assert_gives("stencil", [(offset + steps).astype(dtype)], expected, floor=0)


@every_dtype
def test_activations_saturate(dtype):
    most = limits(dtype)[0]
    x, expected = np.array([[most, -most, 0, INF, NAN]], dtype), [[most, 0, 0, INF, NAN]]
    assert_gives("bias_gelu", [x, np.zeros(5, dtype)], expected)
    assert_gives("swiglu", [x, np.ones_like(x)], expected)


@every_dtype
def test_sums_go_on_where_their_own_type_would_stall(dtype):
    x = np.ones((3, 4096), dtype)
    x[1, 7], x[2, 7] = -INF, NAN
    assert_gives("row_sum", [x], [4096, -INF, NAN])
    assert_gives("column_sum", [x.T.copy()], [4096, -INF, NAN])
    assert_gives("full_sum", [x[0]], 4096)
    assert_gives("matmul", [x, np.ones((4096, 1), dtype)], [[4096], [-INF], [NAN]])
