from dataclasses import replace

import pytest

from tests.sim import by_hand
from tests.sim.by_hand import BX, TX, counter, kernel, local, number, tensor
from workbench import cost_model, ir
from workbench.ir import Allocate, Copy, Store, loop
from workbench.targets import A100, H100, RTX4090, T4

N = 2**26


def copy(blocks=N // 1024, threads=256):
    a, out, held = tensor("a", N), tensor("out", N), local("held", 4)
    step = counter("step", N // (4 * blocks * threads))
    i = ((step * blocks + BX) * threads + TX) * 4
    body = loop(step, Allocate(held), Copy(held[0], a[i], 4), Copy(out[i], held[0], 4))
    return kernel([a, out], body, grid=[blocks], block=[threads], index_bits=32)


def thread_per_row(rows=2**16, columns=1024):
    a, out, total, k = tensor("a", rows, columns), tensor("out", rows), local("total"), counter("k", columns)
    row = BX * 128 + TX
    body = (
        Store(total[()], number(0)),
        loop(k, Store(total[()], total[()] + a[row, k])),
        Store(out[row], total[()]),
    )
    return kernel([a, out], Allocate(total), *body, grid=[rows // 128], block=[128], index_bits=32)


def arithmetic(blocks):
    out, x = tensor("out", blocks * 1024), local("x")
    body = Store(x[()], TX.astype(ir.FLOAT32)), loop(counter("k", 2**14), Store(x[()], x[()] * x[()] + 1))
    return kernel([out], Allocate(x), *body, Store(out[BX * 1024 + TX], x[()]), grid=[blocks], block=[1024])


@pytest.mark.parametrize("target", [T4, A100, RTX4090, H100])
def test_a_good_copy_runs_a_little_under_the_cards_bandwidth(target):
    profile = cost_model.profile(replace(copy(), target=target))
    assert profile.bottleneck == "memory"
    assert 0.75 < profile.bytes / profile.time_ms * 1e3 / target.bandwidth < 1


def test_one_block_more_than_a_wave_costs_a_whole_wave():
    whole, one_more, two = (cost_model.predict(arithmetic(blocks)) for blocks in (264, 265, 396))
    assert one_more > 1.4 * whole
    assert one_more == pytest.approx(two, rel=0.03)


def test_data_that_a_block_uses_again_is_not_fetched_again():
    (launch,) = cost_model.profile(thread_per_row()).launches
    assert launch.work.dram_reads == launch.work.l2_reads == 4 * N


@pytest.mark.parametrize(
    ("function", "cause", "is_near_limit"),
    [
        (copy(), "each byte about once", True),
        (copy(blocks=8), "8 blocks cannot fill 132 multiprocessors", False),
        (copy(blocks=2**22, threads=4), "4 threads leaves most of a warp idle", False),
        (thread_per_row(), "uses 12% of the sectors", False),
        (by_hand.matmul(2048, 2048, 2048), "used too few times", False),
        (by_hand.add(1000), "starting the kernel takes", True),
    ],
)
def test_bare_ir_gets_a_cause_and_its_distance_from_the_limit(function, cause, is_near_limit):
    profile = cost_model.profile(function)
    assert cause in profile.verdict
    assert (
        ("Little is left" in profile.advice) == is_near_limit == (profile.time_ms < 1.15 * profile.limit_ms)
    )
    assert profile.suggestion is None
