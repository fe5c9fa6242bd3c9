"""Index algebra against enumeration."""

import itertools
import random

import pytest

from tests.support.indices import (
    batches,
    defined,
    points,
    random_condition,
    random_index,
    random_variables,
    some_points,
    value,
)
from tuning.benchmarks.simplify import random_chain
from workbench import arith, ir


def draws(seed, count):
    for case in range(count):
        rng = random.Random(f"{seed} {case}")
        yield rng, *random_variables(rng)


@batches
def test_normalizing_keeps_the_value_adds_no_division_and_is_done_after_one_go(seed):
    for rng, sizes, variables in draws(seed, 250):
        expr = random_index(rng, sizes, variables, rng.randint(1, 3))
        results = [arith.normalize(expr, level) for level in (1, 2, 3, 4)]
        for level, result in enumerate(results, 1):
            assert arith.count_divisions(result) <= arith.count_divisions(expr), (expr, level)
            assert arith.normalize(result, level) is result, (expr, level)
        for at, (expected,) in defined([expr], some_points(rng, expr)):
            for result in {*results, arith.simplify(expr)}:
                assert value(result, at) == expected, (expr, result, at)


@batches
@pytest.mark.parametrize("level", [1, 2])
def test_the_first_levels_hold_outside_the_variables_ranges_too(seed, level):
    for rng, sizes, variables in draws(seed, 100):
        expr = random_index(rng, sizes, variables, 2)
        result = arith.normalize(expr, level)
        divisors = {v for node in ir.postorder(expr) if node.divisions for v in node.operands[-1].variables}
        free = [var for var in variables if var not in divisors]
        outside = [{**at, **{var: rng.randint(-99, 99) for var in free}} for at in some_points(rng, expr)]
        for at, (expected,) in defined([expr], outside):
            assert value(result, at) == expected, (expr, result, at)


@batches
def test_the_text_is_python_with_the_same_value(seed):
    functions = {"where": lambda condition, a, b: a if condition else b}
    for rng, sizes, variables in draws(seed, 150):
        given = random_index(rng, sizes, variables)
        for expr in (given, arith.normalize(given)):
            code = compile(str(expr), "index", "eval")
            for at, (expected,) in defined([expr], some_points(rng, expr, most=4)):
                assert eval(code, functions, {var.name: v for var, v in at.items()}) == expected, (expr, at)


@batches
def test_bounds_signs_and_factors_hold_at_every_point(seed):
    for rng, sizes, variables in draws(seed, 300):
        expr = random_index(rng, sizes, variables, rng.randint(1, 3))
        (low, high), factor = arith.bounds(expr), arith.known_factor(expr)
        low = max(low, 0) if arith.is_nonnegative(expr) else low
        for at, (found,) in defined([expr], some_points(rng, expr)):
            assert low <= found <= high, (expr, at)
            assert (found % factor if factor else found) == 0, (expr, at)


@batches
def test_what_is_proved_holds_wherever_the_facts_do(seed):
    proved = 0
    for rng, sizes, variables in draws(seed, 400):
        variables = variables[: rng.randint(1, 3)]
        known = ir.all_of(random_condition(rng, sizes, variables) for _ in range(rng.randint(0, 2)))
        claim = random_condition(rng, sizes, variables, 2)
        for goal in (claim, arith.negated(claim)):
            if arith.prove(goal, arith.facts_of(known)):
                proved += 1
                for at, (applies, holds) in defined([known, goal], some_points(rng, known, goal, most=150)):
                    assert holds or not applies, (known, goal, at)
        simple = arith.simplify(claim)
        for at, (expected,) in defined([claim], some_points(rng, claim, most=10)):
            assert value(simple, at) == expected != value(arith.negated(claim), at), (claim, simple, at)
    assert proved > 60


@batches
@pytest.mark.parametrize("dividing", [True, False])
def test_indices_of_split_fuse_and_reorder_keep_their_value(seed, dividing):
    rng = random.Random(seed)
    for _ in range(60):
        shape, indices = random_chain(rng, rng.randint(2, 10), dividing)
        for expr in (*indices, ir.buffer("A", ir.FLOAT32, shape)[tuple(indices)].offset):
            grid = {
                v.name: [0, v.stop.value - 1, *rng.choices(range(v.stop.value), k=200)]
                for v in expr.variables
            }
            result = arith.normalize(expr)
            assert (ir.evaluate(result, grid) == ir.evaluate(expr, grid)).all(), (expr, result)
            assert arith.normalize(result) is result


def random_offsets(rng, variables):
    """Offsets as tiles have them, which share most of their terms."""

    def term(var):
        in_two = var // 2 * rng.choice(strides) + var % rng.choice([2, 2, 3])
        atom = rng.choice([var, var, var, var // 2, var % 3, var // 2 % 2, in_two, ir.apply("min", var, 2)])
        return atom * rng.choice(strides)

    strides = (0, 1, 1, 2, 3, 4, 8, 16, 64, -1, -4)
    shared = [term(var) for var in variables]
    return [
        sum((same if rng.random() < 0.8 else term(var) for var, same in zip(variables, shared)), ir.ZERO)
        + rng.choice([0, 0, 1, 2, 4, 7, -3])
        for _ in range(rng.randint(1, 3))
    ]


def small_variables(rng):
    return [
        ir.variable(name, start := rng.choice([0, 0, 0, 0, 1, -2]), start + rng.randint(2, 5))
        for name in "abc"
    ]


@batches
def test_a_span_holds_every_index(seed):
    for rng, _, _ in draws(seed, 100):
        variables = small_variables(rng)
        varying = variables[: rng.randint(0, 3)]
        indices = [
            rng.choice([x, x // 3, x // 4, ir.apply("max", x, 0), x % 5])
            for x in random_offsets(rng, variables)
        ]
        origin, extent = arith.span(indices, varying)
        assert origin.variables.isdisjoint(varying)
        for at, (start, *found) in defined([origin, *indices], points(*variables)):
            assert all(start <= index < start + extent for index in found), (indices, varying, at)


@batches
def test_digits_add_up_to_the_index_and_keep_cells_apart(seed):
    for rng, _, _ in draws(seed, 100):
        variables = small_variables(rng)
        offsets = random_offsets(rng, variables)
        found = arith.digits([arith.simple_form(offset) for offset in offsets])
        cells = {}
        for at, (offset, digits) in itertools.product(points(*variables), zip(offsets, found.digits)):
            cell = tuple(value(digit.expr(), at) for digit in digits)
            assert all(0 <= digit < count for digit, count in zip(cell, found.counts)), (offsets, at)
            assert found.offset + sum(map(int.__mul__, cell, found.strides)) == value(offset, at), (
                offsets,
                at,
            )
            assert cells.setdefault(value(offset, at), cell) == cell, (offsets, at)


@batches
def test_indices_that_tell_ids_apart_give_each_cell_one_owner(seed):
    told = 0
    for rng, _, _ in draws(seed, 600):
        variables = small_variables(rng)
        ids, offsets = variables[: rng.randint(1, 2)], random_offsets(rng, variables)
        if arith.tells_apart([arith.simple_form(offset) for offset in offsets], ids):
            told += 1
            owners = {}
            for at, offset in itertools.product(points(*variables), offsets):
                owner = [at[var] for var in ids]
                assert owners.setdefault(value(offset, at), owner) == owner, (offsets, ids, at)
    assert told > 20
