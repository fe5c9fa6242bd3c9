"""What each level of `wb.normalize` does, and does not do."""

import pytest

import workbench as wb
from workbench import arith, ir

x, y, z = (wb.var(name, None) for name in "xyz")
n, a, b, A, B, C = (wb.var(name, 1) for name in "nabABC")
below_32, below_n, below_1 = wb.var("x", 0, 32), wb.var("x", 0, n), wb.var("x", 0, 1)
T = ir.buffer("T", "int32", (99,))

# The first level that gives the result.
CASES = [
    (1, (8 * x + 4 * y) // 4, "2*x + y"),
    (1, (x // 4) // 8, "x // 32"),
    (1, (32 * x + y) % 8, "y % 8"),
    (1, x + y - x + 0 * z + 3 - 1, "y + 2"),
    (1, (x + 1) * (x - 1) - x * x, "-1"),
    (1, x // 1 + y % 1, "x"),
    (1, x % 32 % 8, "x % 8"),
    (1, x % 4 // 4, "0"),
    (1, (x % 2 - x + 3) // 2, "1 - x // 2"),
    (1, (x * n + y) // n, "x + y // n"),
    (1, (x * n + y) % n, "y % n"),
    (1, x // a // b, "x // (a*b)"),
    (1, (6 * x) // 4, "3*x // 2"),
    (1, (x + 9) // 4, "(x + 1) // 4 + 2"),
    (1, wb.minimum(x + 1, x) + wb.maximum(y, y), "x + y"),
    (1, wb.maximum((8 * x) // 4, y), "max(2*x, y)"),
    (1, T[(8 * x + 4) // 4], "T[2*x + 1]"),
    (1, ((8 * x) // 4).astype("int32"), "int32(2*x)"),
    (1, ir.as_index(T[x // 2 // 2]) * 4 // 2, "2*index(T[x // 4])"),
    (2, (x // n) * n + y + x % n, "x + y"),
    (2, x % n + y + n * (x // n), "x + y"),
    (2, (x // 32) * 32 + (x % 32 // 4) * 4 + x % 4, "x"),
    (2, x % 4 + (x // 32) * 32 + (x // 4 % 8) * 4, "x"),
    (2, (x // 4 % 8) * 4 + x % 4, "x % 32"),
    (2, (x // 4) * 12 + 3 * (x % 4), "3*x"),
    (2, (x // (a * b)) * a * b + (x // b % a) * b + x % b, "x"),
    (2, (x // (n + 1)) * (n + 1) + x % (n + 1), "x"),
    (2, (x // 8) * 2 + x % 8 // 4, "x // 4"),
    (2, x - (x // n) * n, "x % n"),
    (3, (32 * y + below_32) // 32, "y"),
    (3, (32 * y + below_32) % 32, "x"),
    (3, (32 * y + below_32) // 64, "y // 2"),
    (3, below_n % n, "x"),
    (3, (y * n + below_n) // n, "y"),
    (3, below_1, "0"),
    (3, wb.var("x", 5, 6) + y, "y + 5"),
    (3, wb.var("x", -4, 0) // 4, "-1"),
    (3, wb.minimum(below_n, n), "x"),
    (3, below_32 < 32, "True"),
    (4, x % wb.maximum(A, B) % B, "x % B"),
    (4, x % wb.maximum(B, A) % A, "x % A"),
    (4, x % wb.maximum(wb.maximum(A, B), C) % B, "x % B"),
]


@pytest.mark.parametrize(("level", "expr", "expected"), CASES, ids=str)
def test_each_level_adds_its_rules(level, expr, expected):
    for tried in (1, 2, 3, 4):
        result = wb.normalize(expr, tried, broadcast=[(A, B), (B, C), (A, C)])
        assert (str(result) == expected) == (tried >= level), (tried, result)


def test_sizes_broadcast_only_where_that_is_given():
    expr = x % wb.maximum(A, B) % B
    assert wb.normalize(expr) is expr is wb.normalize(expr, broadcast=[(A, C)])
    assert "max" in str(wb.normalize(x % wb.maximum(wb.maximum(A, B), C) % B, broadcast=[(A, B), (B, C)]))
    assert str(wb.normalize(x % wb.maximum(A, 4) % 4, broadcast=[(4, A)])) == "x % 4"


def test_or_where_it_follows_from_the_sizes_themselves():
    assert (
        str(wb.normalize(x % wb.maximum(A, 1) % A)) == str(wb.normalize(x % wb.maximum(A, A) % A)) == "x % A"
    )


@pytest.mark.parametrize("level", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "factors", [(4, 8), (3, 5), (a, b), (a, 4), (4, b), (a, a), (a + 1, b), (a, b + 1)], ids=str
)
@pytest.mark.parametrize("value", [x, 2 * x + y, below_n, wb.var("x", 0, 1000)], ids=str)
def test_both_ways_to_write_a_digit_reach_one_form(level, factors, value):
    p, q = factors
    assert wb.normalize(value % (p * q) // q, level) is wb.normalize(value // q % p, level)


@pytest.mark.parametrize("level", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("expr", "at", "expected"),
    [
        ((4 * x) // n % 4, {"x": 1, "n": 3}, 1),
        ((x % 4 + y % 4) % 4, {"x": 3, "y": 3}, 2),
        ((x % 5) // 4, {"x": 4}, 1),
        ((x - 1) // 4, {"x": 0}, -1),
        (x % -4 + x // -4, {"x": 5}, -5),
    ],
    ids=str,
)
def test_tempting_rules_that_would_change_the_value(level, expr, at, expected):
    assert eval(str(wb.normalize(expr, level)), at) == expected


def test_a_transposed_tile_comes_apart_again():
    fused = wb.var("f", 0, 896)
    offset = fused % 128 * 7 + fused // 128
    assert [str(wb.normalize(index)) for index in (offset // 7, offset % 7)] == ["f % 128", "f // 128"]


def test_a_long_sum_needs_no_recursion():
    terms = [wb.var(f"v{number}", 0, 4) for number in range(1_200)]
    total = sum(term // 2 * 2 + term % 2 for term in terms)
    assert arith.count_divisions(wb.normalize(total)) == 0 and arith.bounds(total) == (0, 3_600)


def test_numbers_go_in_and_come_out():
    assert (str(wb.normalize(7)), int(wb.normalize(x - x - 3))) == ("7", -3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: wb.normalize(x, level=5),
        lambda: wb.normalize("x + 1"),
        lambda: wb.normalize(x, broadcast=(A, B)),
        lambda: wb.normalize(x, broadcast=[(A, B, C)]),
        lambda: wb.var("x", 4, 4),
        lambda: wb.var("x", 0, 2.5),
        lambda: wb.var(4),
        lambda: x / 2,
        lambda: x * 0.5,
        lambda: max(x, y),
    ],
)
def test_mistakes_get_our_errors(mistake):
    with pytest.raises(wb.Error):
        mistake()


@pytest.mark.parametrize("dtype, is_dropped", [("uint8", True), ("int8", True), ("int16", False)])
def test_a_rounding_to_float16_is_dropped_only_where_it_is_exact(dtype, is_dropped):
    read = ir.buffer("W", dtype, (9,))[0]
    simple = arith.simplify(read.astype("float16").astype("float32"))
    assert (simple is read.astype("float32")) == is_dropped
