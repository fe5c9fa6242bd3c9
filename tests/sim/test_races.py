"""The race detector keeps three accesses for each cell. Comparing every pair must give the same answer."""

import random
from itertools import combinations, product

import pytest

from tests.sim.by_hand import BX, TX, kernel, local, number, when
from workbench import ir, sim
from workbench.sim import running

BLOCKS, THREADS = 3, 3


def random_steps(rng, scope):
    """Each is (what, index, condition)."""
    base = BX * 4 if scope == "global" else ir.ZERO
    indices = [base + TX] * 4 + [base + (TX + 1) % THREADS, base, base + (TX + BX) % THREADS, base + 3, TX]
    by_block = [ir.TRUE, ir.TRUE, BX < 1, BX > 1, BX > 0]
    by_thread = [*by_block, TX < 1, TX > 1, TX.equals(BX), TX.equals(1) & BX.equals(1)]
    for _ in range(rng.randint(2, 7)):
        what = rng.choice(["read", "read", "write", "barrier"])
        yield what, rng.choice(indices), rng.choice(by_block if what == "barrier" else by_thread)


def has_race(steps, scope):
    accesses = []
    for block, thread in product(range(BLOCKS), range(THREADS)):
        ids, phase = {"blockIdx.x": block, "threadIdx.x": thread}, 0
        for what, index, condition in steps:
            if ir.evaluate(condition, ids):
                phase += what == "barrier"
                cell = int(ir.evaluate(index, ids)), block * (scope == "shared")
                accesses += [(cell, what, block, thread, phase)] * (what != "barrier")
    return any(
        a[0] == b[0] and "write" in (a[1], b[1]) and (a[2] != b[2] or (a[3] != b[3] and a[4] == b[4]))
        for a, b in combinations(accesses, 2)
    )


@pytest.mark.parametrize("scope", ["global", "shared"])
@pytest.mark.parametrize("blocks_at_once", [2, BLOCKS])
def test_a_race_is_reported_exactly_when_there_is_one(scope, blocks_at_once, monkeypatch):
    monkeypatch.setattr(running, "GROUP_THREADS", blocks_at_once * THREADS)
    cells, held = ir.buffer("cells", ir.FLOAT32, [4 * BLOCKS], scope), local("held")
    params, tiles = ([cells], [held]) if scope == "global" else ([], [held, cells])
    rng, outcomes = random.Random(f"{scope}{blocks_at_once}"), []
    for _ in range(150):
        steps, body = list(random_steps(rng, scope)), []
        for what, index, condition in steps:
            accesses = {"read": ir.Store(held[()], cells[index]), "write": ir.Store(cells[index], number(1))}
            body.append(when(condition, accesses.get(what) or ir.Barrier()))
        try:
            sim.run(kernel(params, *map(ir.Allocate, tiles), *body, grid=[BLOCKS], block=[THREADS]), {})
            outcomes.append(False)
        except sim.Fault as fault:
            outcomes.append(fault.kind == "race")
        assert outcomes[-1] == has_race(steps, scope), steps
    assert 30 < sum(outcomes) < 120
