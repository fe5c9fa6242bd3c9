"""Random index expressions, and their values at every point, by Python's own integers."""

import itertools
import operator

import pytest
from hypothesis import settings

from workbench import ir

_OPERATORS = ("add", "sub", "mul", "neg", "abs", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne")
_MEANING = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{"min": min, "max": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "not": operator.not_,
}
_NUMBERS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 32, -1, -2, -3, -4, 0)

# Each property test draws this many batches of cases, so `--hypothesis-profile=long` runs far more.
batches = pytest.mark.parametrize("seed", range(max(settings().max_examples // 25, 1)))


def random_variables(rng):
    """Two small symbolic sizes, and variables with ranges that may be negative or depend on the sizes."""
    sizes = [ir.Var(name, ir.INDEX, ir.const(rng.randint(0, 2)), ir.const(5), ir.Role.SIZE) for name in "nm"]
    n, m = sizes
    variables = []
    for name in "xyz":
        start = rng.choice([0, 0, 0, 1, -1, -7])
        stop = rng.choice([start + rng.choice([1, 2, 3, 4, 8, 13])] * 2 + [n, m, n * m, 2 * n + 1])
        variables.append(ir.variable(name, start, stop))
    return sizes, variables


def random_index(rng, sizes, variables, depth=3):
    def part():
        return random_index(rng, sizes, variables, depth - 1)

    def factor():
        n, m = rng.sample(sizes, 2)
        symbolic = [n, n, n * m, 2 * n, n + 1, n - 2, rng.choice(variables)]
        return rng.choice(symbolic) if rng.random() < 0.25 else ir.const(rng.choice(_NUMBERS))

    if depth == 0:
        return rng.choice([*variables, *variables, *sizes, ir.const(rng.randint(-9, 9))])
    x, d, e = part(), factor(), factor()
    shapes = [
        lambda: x,
        lambda: x + part(),
        lambda: x - part(),
        lambda: x * d + part(),
        lambda: x * d + part() % d,
        lambda: x // d,
        lambda: x % d,
        lambda: x // d,
        lambda: x % d,
        lambda: x % (d * e) // d,
        lambda: x // d * rng.choice([d, e]) + x % d,
        lambda: x // d % e * d + x % d,
        lambda: x - x // d * d,
        lambda: ir.apply(rng.choice(["min", "max"]), x, part()),
        lambda: rng.choice([-x, ir.apply("abs", x), x ^ part(), x & part(), ir.Select(x < d, x, part())]),
    ]
    return rng.choice(shapes)()


def random_condition(rng, sizes, variables, depth=1):
    a, b = (random_index(rng, sizes, variables, rng.randint(0, depth)) for _ in range(2))
    test = ir.apply(rng.choice(["lt", "le", "gt", "ge", "lt", "ge", "eq", "ne"]), a, b)
    if rng.random() < 0.75:
        return test
    other = random_condition(rng, sizes, variables, depth)
    return rng.choice([test & other, test | other, ~(test & other), ~test])


def points(*exprs):
    """Every assignment to the variables of the expressions, and of those variables' ranges."""
    variables = {var for expr in exprs for var in expr.variables}
    sizes = {size for var in variables for size in (var, *var.stop.variables) if size.role is ir.Role.SIZE}
    found = [{}]
    for var in itertools.chain(sorted(sizes, key=str), sorted(variables - sizes, key=str)):
        found = [{**at, var: v} for at in found for v in range(value(var.start, at), value(var.stop, at))]
    return found


def some_points(rng, *exprs, most=60):
    found = points(*exprs)
    return found if len(found) <= most else [found[0], found[-1], *rng.sample(found, most)]


def value(expr, at):
    """Raises ZeroDivisionError where the expression is not defined."""
    match expr:
        case ir.Const(number):
            return number
        case ir.Var():
            return at[expr]
        case ir.Select(condition, then, otherwise):
            return (value(otherwise, at), value(then, at))[value(condition, at)]
    return _MEANING[expr.op](*[value(arg, at) for arg in expr.args])


def defined(exprs, where):
    """Each point at which no expression divides by zero, with their values there."""
    for at in where:
        try:
            yield at, [value(expr, at) for expr in exprs]
        except ZeroDivisionError:
            continue
