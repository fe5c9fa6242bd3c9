"""Ranges, proofs and other questions about one expression."""

from math import inf

import pytest

import workbench as wb
from workbench import arith, ir

n = ir.size_variable("n")
i, j, k, free = wb.var("i", 0, n), wb.var("j", 0, 8), wb.var("k", -3, 4), wb.var("free", None)
T, F = ir.buffer("T", "int32", (n,)), ir.buffer("F", "float32", (n,))


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (4 * j + k, (-3, 31)),
        (7 - j, (0, 7)),
        (j - j, (0, 0)),
        (j * k, (-21, 21)),
        (k // 2, (-2, 1)),
        (free % 5, (0, 4)),
        (wb.minimum(i, 20), (0, 20)),
        (i + 1, (1, inf)),
        (T[0], (-(2**31), 2**31 - 1)),
    ],
    ids=str,
)
def test_bounds(expr, expected):
    assert arith.bounds(expr) == expected


@pytest.mark.parametrize(
    ("claim", "follows"),
    [
        (i < n, True),
        (i < n - 1, False),
        (n - 1 - i >= 0, True),
        (8 * i + j < 8 * n, True),
        (i // 4 < (n + 3) // 4, True),
        (i // 4 < n // 4, False),
        (free % n < n, True),
        (wb.minimum(n, 20) >= n, False),
        (wb.minimum(n, 20) <= n, True),
        ((j < 4) | (j > 3), True),
        (wb.where(j > 0, j - 1, 0) >= 0, True),
        ((2 * j).equals(j + j), True),
        (F[0] <= F[0], False),
    ],
    ids=str,
)
def test_proofs(claim, follows):
    assert arith.prove(claim) is follows


def test_proofs_use_facts():
    assert arith.prove(i + 1 < n, arith.facts_of(~i.equals(n - 1)))
    assert arith.prove(n > 0, arith.facts_of_running([i])) and not arith.prove(n > 0)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (8 * i + 12 * j, 4),
        (8 * i * (2 * j), 16),
        (16 * i // 4, 4),
        (8 * i % 12, 4),
        (8 * i // j, 1),
        (i - i, 0),
    ],
    ids=str,
)
def test_the_largest_known_factor(expr, expected):
    assert arith.known_factor(expr) == expected


def test_length_counts_a_load_as_one():
    assert [arith.length(expr) for expr in (i, 2 * i + j, T[2 * i + j], T[i].astype("int64"))] == [1, 5, 1, 2]


def test_index_expressions_are_integer_arithmetic_with_loads_and_casts():
    assert all(map(arith.is_index, (i // 2, T[i] + 1, T[i].astype("int64"), wb.maximum(i, 3), ir.const(1))))
    assert not any(map(arith.is_index, (F[i], i < 3, F[i].astype("int32") + 1, i.astype("float32"))))


def test_what_is_dynamic_goes_by_the_variable_and_not_by_its_name():
    assert all(map(arith.is_dynamic, (n + 1, T[0], ir.Var("shift", role=ir.Role.SCALAR))))
    assert not any(map(arith.is_dynamic, (wb.var("S0", 0, 4) + 1, j, ir.const(3))))


def test_regions():
    block = wb.var("block", 0, 99)
    origin, extent = arith.span([8 * block + j, 8 * block + j + 2], [j])
    assert (str(origin), extent) == ("8*block", 10) and arith.span([i], [i]) is None
    assert arith.digits([arith.linear(64 * j + k)]).counts == (8, 7)
    assert arith.tells_apart([arith.linear(5 * (j // 4) + j % 4)], [j])
    assert not arith.tells_apart([arith.linear(3 * (j // 4) + j % 4)], [j])
    assert not arith.tells_apart([arith.linear(j // 2)], [j])
