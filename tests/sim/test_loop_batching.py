"""Running a loop's iterations at once must give what running them in turn gives."""

import random

import numpy as np
import pytest

from tests.sim import by_hand
from tests.sim.by_hand import TX, counter, kernel, local, tensor, when
from workbench import ir, sim
from workbench.ir import INT32, Allocate, Store, loop
from workbench.sim.interpreter.loop_batching import batching_of
from workbench.sim.launch import prepare
from workbench.sim.ranges import range_of, terms_of

CELLS = 96
A, HELD = tensor("a", 512, CELLS, dtype=INT32), local("held", CELLS, dtype=INT32)


def random_nest(rng, counters=()):
    def element():
        index = sum(
            (each * rng.choice([0, 1, 1, 3, 4, -1, 12]) for each in counters),
            ir.const(rng.choice([9, 9, 10])),
        )
        index += rng.choice([0, 0, 0, 0, TX % 2])
        return rng.choice([HELD[index], A[TX, index]])

    if len(counters) < 3 and rng.random() < 1 - len(counters) / 3:
        var = counter(f"k{len(counters)}", 3)
        stop = rng.choice([ir.const(2), ir.const(3), ir.const(3), TX % 4, *counters[-1:]])
        return ir.For(
            var,
            ir.ZERO,
            stop,
            tuple(random_nest(rng, (*counters, var)) for _ in range(rng.choice([1, 1, 2]))),
        )
    target, term = element(), rng.choice([element(), *[sum(counters, TX).astype(INT32)] * 2])
    store = Store(target, rng.choice([term, target + term, target * 3 + term, ir.apply("max", term, target)]))
    return when((rng.choice(counters) + TX) % 3 < 2, store) if rng.random() < 0.3 else store


def in_turn(body, thread, cells, names):
    """One thread, one statement at a time."""

    def value(expr):
        def read(node):
            is_load = isinstance(node, ir.Element)
            return ir.const(cells[node.buffer][value(node.indices[-1])], INT32) if is_load else node

        return ir.evaluate(ir.transform(expr, read), {**names, "threadIdx.x": thread})

    for statement in body:
        match statement:
            case ir.For(var, _, stop, inner):
                for step in range(value(stop)):
                    in_turn(inner, thread, cells, {**names, var.name: step})
            case ir.If(condition, then) if value(condition):
                in_turn(then, thread, cells, names)
            case ir.Store(target, result):
                cells[target.buffer][value(target.indices[-1])] = value(result)


@pytest.mark.parametrize("threads", [4, 512])
def test_random_loop_nests_agree_with_running_them_in_turn(threads):
    out, cell = tensor("out", 512, CELLS, dtype=INT32), counter("cell", CELLS)
    start = np.random.default_rng(0).integers(0, 99, (512, CELLS), np.int32)
    spread = serial = 0
    for seed in range(threads, threads + 120):
        nest = random_nest(random.Random(seed))
        body = (
            Allocate(HELD),
            loop(cell, Store(HELD[cell], A[TX, cell])),
            nest,
            loop(cell, Store(out[TX, cell], HELD[cell])),
        )
        function = kernel([A, out], *body, block=[threads])
        result = sim.simulate(function, a=start)
        for thread in (2, 3):
            cells = {A: start[thread].copy(), HELD: start[thread].copy()}
            in_turn([nest], thread, cells, {})
            assert (result["a"][thread] == cells[A]).all(), nest
            assert (result["out"][thread] == cells[HELD]).all(), nest
        spreads = batching_of(prepare(function, {})[0].body[2]) is not None
        spread, serial = spread + spreads, serial + (not spreads)
    assert min(spread, serial) >= 10


def test_a_plain_matmul_nest_spreads_whole_and_a_loop_with_barriers_does_not():
    a, out = tensor("a", 30, 30), tensor("out", 30, 30)
    i, j, k = (counter(name, 30) for name in "ijk")
    nest = loop(
        i,
        loop(
            j, Store(out[i, j], by_hand.number(0)), loop(k, Store(out[i, j], out[i, j] + a[i, k] * a[k, j]))
        ),
    )
    for function, expected in [
        (kernel([a, out], nest, block=[1]), [True] * 3),
        (by_hand.matmul(16, 16, 32), [False, True]),
    ]:
        loops = [site for site in prepare(function, {})[0].sites if site.loop_variable is not None]
        assert [batching_of(site) is not None for site in loops] == expected


def test_ranges_and_sums_hold_for_every_value_of_random_indices():
    rng = random.Random(0)
    x, y = ir.variable("x"), ir.variable("y")
    values = {"x": np.arange(-5, 9)[:, None], "y": np.arange(2, 7)}

    def index(depth):
        if not depth:
            return rng.choice([x, y, ir.const(rng.randint(-9, 9))])
        op = rng.choice(["add", "sub", "mul", "floordiv", "mod", "min", "max", "xor", "and", "neg"])
        return ir.apply(op, *(index(rng.randrange(depth)) for _ in range(ir.OPERATORS[op].arity)))

    for _ in range(500):
        expr = index(4)
        actual, (low, high) = ir.evaluate(expr, values), range_of(expr, {x: (-5, 8), y: (2, 6)})
        assert low <= actual.min() <= actual.max() <= high, expr
        assert (sum(n * ir.evaluate(atom, values) for atom, n in terms_of(expr).items()) == actual).all(), (
            expr
        )
