import tracemalloc

import numpy as np
import pytest

from tests.sim import by_hand
from tests.sim.by_hand import BX, BZ, TX, TY, TZ, counter, kernel, local, number, temporary, tensor, when
from workbench import ir, sim
from workbench.errors import Error
from workbench.ir import Allocate, Copy, Let, Select, Store, loop
from workbench.sim import running


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@pytest.mark.parametrize("n", [1, 255, 256, 70_001])
@pytest.mark.parametrize("symbolic", [False, True])
def test_add(n, symbolic):
    a, b = random(2, n)
    function = by_hand.add(ir.size_variable("n") if symbolic else n)
    np.testing.assert_array_equal(sim.simulate(function, a=a, b=b)["out"], a + b)


def test_transpose_through_a_tile():
    a = random(416, 416)  # more blocks than run at once
    np.testing.assert_array_equal(sim.simulate(by_hand.transpose(416), a=a)["out"], a.T)


def test_matmul_with_shared_tiles():
    a, b = random(32, 64), random(64, 48)
    np.testing.assert_allclose(sim.simulate(by_hand.matmul(32, 48, 64), a=a, b=b)["out"], a @ b, rtol=1e-5)


def test_every_axis_of_the_launch_has_its_own_id():
    out = tensor("out", 2, 3, 4, 5, 6, 7, dtype=ir.INT64)
    element = out[BZ, by_hand.BY, BX, TZ, TY, TX]
    function = kernel([out], Store(element, element.offset.astype(ir.INT64)), grid=(4, 3, 2), block=(7, 6, 5))
    np.testing.assert_array_equal(sim.simulate(function)["out"].ravel(), np.arange(5040))


def test_run_writes_in_place_and_simulate_does_not():
    a = tensor("a", 32)
    function, given = kernel([a], Store(a[TX], a[TX] + 1)), np.zeros(32, np.float32)
    assert sim.simulate(function, a=given)["a"].sum() == 32
    assert given.sum() == 0
    sim.run(function, {"a": given})
    assert given.sum() == 32


def test_a_workspace_carries_values_to_the_next_launch():
    a, work, out = (tensor(name, 64) for name in ("a", "work", "out"))
    i = BX * 32 + TX
    first = kernel([a, work], Store(work[i], a[i] * 2), grid=[2])
    second = kernel([work, out], Store(out[i], work[63 - i]), grid=[2])
    values = {"a": random(64), "out": np.empty(64, np.float32)}
    report = sim.check([first, second], values, ["out"])
    np.testing.assert_array_equal(values["out"], values["a"][::-1] * 2)
    assert "No faults in 128 threads in 4 blocks (2 launches, simulated H100)" in str(report)


def test_an_empty_launch_is_skipped():
    empty = np.zeros(0, np.float32)
    assert sim.simulate(by_hand.add(ir.size_variable("n")), a=empty, b=empty)["out"].shape == (0,)


def test_where_reads_only_the_branch_that_it_takes():
    a, out = tensor("a", 30), tensor("out", 32)
    padded = Select((TX >= 1) & (TX < 31), a[TX - 1], number(-1))
    result = sim.simulate(kernel([a, out], Store(out[TX], padded)), a=np.arange(30, dtype=np.float32))
    np.testing.assert_array_equal(result["out"], [-1, *range(30), -1])


def test_loop_bounds_may_differ_between_threads():
    out, total, k = tensor("out", 32), local("total"), counter("k", 64)
    add = Store(total[()], total[()] + k.astype(ir.FLOAT32))
    body = Allocate(total), Store(total[()], number(0)), ir.For(k, TX, TX * 2, (add,))
    result = sim.simulate(kernel([out], *body, Store(out[TX], total[()])))
    np.testing.assert_array_equal(result["out"], [sum(range(t, 2 * t)) for t in range(32)])


def test_a_named_value_keeps_what_the_register_held():
    out, cell, before = tensor("out", 32), local("cell"), temporary("before", ir.FLOAT32)
    body = Store(cell[()], TX.astype(ir.FLOAT32)), Let(before, cell[()]), Store(cell[()], cell[()] + 100)
    result = sim.simulate(kernel([out], Allocate(cell), *body, Store(out[TX], before)))
    np.testing.assert_array_equal(result["out"], np.arange(32))


def test_registers_may_be_indexed_by_thread():
    a, out, held = tensor("a", 32, 4), tensor("out", 32), local("held", 4)
    body = Allocate(held), Copy(held[0], a[TX, 0], 4), when(TX < 40, Store(out[TX], held[TX % 4]))
    given = random(32, 4)
    expected = given[np.arange(32), np.arange(32) % 4]
    np.testing.assert_array_equal(sim.simulate(kernel([a, out], *body), a=given)["out"], expected)


def test_a_serial_sum_rounds_in_the_order_of_its_loops():
    a, out, i, j = tensor("a", 300, 1000), tensor("out", 1), counter("i", 300), counter("j", 1000)
    body = Store(out[0], number(0)), loop(i, loop(j, Store(out[0], out[0] + a[i, j])))
    given = random(300, 1000)
    result = sim.simulate(kernel([a, out], *body, block=[1]), a=given)
    assert result["out"][0] == np.cumsum(given)[-1] != given.sum()


def test_long_chains_and_shared_branches_take_no_recursion():
    a, out = tensor("a", 32), tensor("out", 32)
    value = a[TX]
    for _ in range(9000):
        value = value + 1
    for level in range(60):  # as a tree, this has 2**60 nodes
        value = Select(level < TX, value + 1, value - 1)
    result = sim.simulate(kernel([a, out], Store(out[TX], value)), a=np.zeros(32, np.float32))
    np.testing.assert_array_equal(result["out"], 9000 - 60 + 2 * np.arange(32))


def test_memory_does_not_grow_with_the_number_of_threads():
    out, threads = tensor("out", 1), 2**24
    function = kernel(
        [out], when((BX * 256 + TX).equals(5), Store(out[0], number(1))), grid=[2**16], block=[256]
    )
    tracemalloc.start()
    result = sim.simulate(function)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["out"][0] == 1
    assert peak < threads / 8


def test_a_slow_run_shows_progress_and_a_quick_one_does_not(monkeypatch, capsys):
    sim.simulate(by_hand.transpose(32), a=random(32, 32))
    assert not capsys.readouterr().err
    monkeypatch.setattr(running, "PATIENCE", 0)
    sim.simulate(by_hand.transpose(32), a=random(32, 32))
    assert "simulating kernel" in capsys.readouterr().err


def test_a_run_past_the_limit_is_refused_before_anything_is_allocated():
    with pytest.raises(Error, match="smaller size"):
        sim.simulate(by_hand.matmul(2**19, 2**19, 2**19))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": np.zeros(31, np.float32)}, r"expected float32\[32\] and got float32\[31\]"),
        ({"a": np.zeros(32)}, "got float64"),
        ({"ot": np.zeros(32)}, "did you mean 'out'"),
    ],
)
def test_wrong_arguments_are_named(values, message):
    with pytest.raises(Error, match=message):
        sim.simulate(by_hand.add(32), **values)


def test_what_a_pass_should_have_removed_names_the_pass():
    total = local("total")
    with pytest.raises(Error, match="replace_calls"):
        sim.simulate(kernel([], ir.Invoke(ir.Call("C", ()))))
    with pytest.raises(Error, match="lower_all_reduce"):
        sim.simulate(
            kernel(
                [],
                ir.AllReduce(ir.builtin_reducer("sum", ir.FLOAT32, ir.ONE), (total[()],), ("threadIdx.x",)),
            )
        )
