import numpy as np
import pytest

import workbench as wb
from tests.sim import by_hand
from tests.sim.by_hand import BX, TX, counter, kernel, local, number, shared, tensor, when
from workbench import ir, sim
from workbench.cuda import render
from workbench.ir import Allocate, Barrier, CommitCopies, Copy, Select, Shuffle, Store, WaitCopies, loop

A, OUT, TILE, HELD = tensor("a", 64), tensor("out", 64), shared("tile", 64), local("held", 4)
DATA = np.arange(64, dtype=np.float32)


def program(*body, **options):
    return kernel([A, OUT], Allocate(TILE), Allocate(HELD), *body, **{"block": [64], **options})


def fault_of(function, **values):
    with pytest.raises(sim.Fault) as caught:
        sim.simulate(function, **(values or {"a": DATA}))
    fault = caught.value
    assert (
        f"line {fault.line} of the CUDA: {render(function).text.splitlines()[fault.line - 1].strip()}"
        in str(fault)
    )
    assert all(str(thread) in str(fault) for thread in fault.threads)
    return fault


def ids(fault):
    return [(thread.block[0], thread.thread[0]) for thread in fault.threads]


def result_of(function):
    return sim.simulate(function, a=DATA)["out"]


def test_a_read_with_no_barrier_after_the_write_is_a_race():
    fill, use = Store(TILE[TX], A[TX]), Store(OUT[TX], TILE[63 - TX])
    function = program(fill, use)
    fault = fault_of(function)
    assert (fault.kind, fault.buffer, fault.element, ids(fault)) == ("race", "tile", (63,), [(0, 63), (0, 0)])
    assert fault.line == render(function).line_of(use)
    assert f"writes it on line {render(function).line_of(fill)}" in str(fault)
    np.testing.assert_array_equal(result_of(program(fill, Barrier(), use)), DATA[::-1])


@pytest.mark.parametrize("barriers", [(False, True), (True, False)])
def test_a_tiled_matmul_needs_both_its_barriers_even_in_a_plain_run(barriers):
    values = {"a": np.ones((32, 48), np.float32), "b": np.ones((48, 32), np.float32)}
    with pytest.raises(sim.Fault, match="race on shared a_tile"):
        sim.run(by_hand.matmul(32, 32, 48, barriers), values)


@pytest.mark.parametrize("writer", [0, 30, 63])
def test_a_write_races_with_the_other_readers_whichever_of_them_makes_it(writer):
    setup = Store(TILE[TX], A[TX]), Barrier(), Store(OUT[TX], TILE[7])
    fault = fault_of(program(*setup, when(TX.equals(writer), Store(TILE[7], number(1)))))
    assert (fault.kind, fault.element, ids(fault)[1]) == ("race", (7,), (0, writer))


def test_a_race_in_one_block_alone_names_that_block():
    body = Store(TILE[TX], A[TX]), when(BX.equals(2) & TX.equals(5), Store(HELD[0], TILE[6]))
    assert ids(fault_of(program(*body, grid=[4]))) == [(2, 6), (2, 5)]


def test_two_writes_of_one_statement_race():
    fault = fault_of(program(Store(OUT[TX // 2], A[TX])))
    assert (fault.kind, fault.buffer, sorted(ids(fault))) == ("race", "out", [(0, 0), (0, 1)])


def test_a_barrier_orders_global_memory_within_a_block_but_not_between_blocks():
    i = BX * 32 + TX
    start = Store(OUT[i], A[i]), Barrier()
    within = program(*start, Store(A[i], OUT[BX * 32 + 31 - TX]), grid=[2], block=[32])
    assert sim.simulate(within, a=DATA)["a"][0] == 31
    fault = fault_of(program(*start, Store(A[i], OUT[63 - i]), grid=[2], block=[32]))
    assert (fault.kind, ids(fault)) == ("race", [(1, 31), (0, 0)])


@pytest.mark.parametrize(("reader", "writer"), [(0, 999), (999, 0)])
def test_blocks_that_are_simulated_apart_still_race(reader, writer):
    body = when(BX.equals(reader), Store(HELD[0], A[TX])), when(BX.equals(writer), Store(A[TX], number(0)))
    assert sorted(ids(fault_of(program(*body, grid=[1000])))) == [(0, 0), (999, 0)]


def test_a_thread_does_not_race_with_itself():
    body = Store(TILE[TX], A[TX]), Store(TILE[TX], TILE[TX] + 1), Store(OUT[TX], TILE[TX])
    np.testing.assert_array_equal(result_of(program(*body, Store(OUT[TX], OUT[TX] * 2))), 2 * DATA + 2)


@pytest.mark.parametrize(
    ("statement", "buffer", "element", "thread"),
    [
        (Store(OUT[TX], A[TX + 1]), "a", 64, 63),
        (Store(OUT[TX - 1], A[TX]), "out", -1, 0),
        (Store(TILE[TX * 2], A[TX]), "tile", 64, 32),
        (Store(HELD[TX], A[TX]), "held", 4, 4),
        (Store(OUT[TX], Select(TX > 9, A[TX + 5], number(0))), "a", 64, 59),
        (Copy(HELD[0], A[TX * 4], 4), "a", 64, 16),
    ],
)
def test_out_of_bounds(statement, buffer, element, thread):
    fault = fault_of(program(statement))
    assert (fault.kind, fault.buffer, fault.element) == ("out of bounds", buffer, (element,))
    assert ids(fault) == [(0, thread)]


def test_a_wide_access_must_be_aligned():
    fault = fault_of(program(when(TX < 8, Copy(HELD[0], A[TX * 6], 4))))
    assert (fault.kind, fault.buffer, fault.element, ids(fault)) == ("misaligned", "a", (6,), [(0, 1)])
    assert fault_of(program(Copy(HELD[0], A[0], 4), misaligned=frozenset("a"))).kind == "misaligned"


def test_a_value_that_nothing_wrote_is_traced_to_its_read():
    read = Store(HELD[1], TILE[TX] * 2)
    function = program(when(TX < 60, Store(TILE[TX], A[TX])), Barrier(), read, Store(OUT[TX], HELD[1] + 1))
    fault = fault_of(function)
    assert (fault.kind, fault.buffer, fault.element, ids(fault)) == (
        "uninitialized",
        "tile",
        (60,),
        [(0, 60)],
    )
    assert fault.line == render(function).line_of(read)


@pytest.mark.parametrize(
    ("body", "buffer"),
    [
        ([Store(OUT[TX], OUT[TX] + A[TX])], "out"),
        ([loop(counter("k", 5), Store(HELD[0], HELD[0] + A[TX])), Store(OUT[TX], HELD[0])], "held"),
        ([when(HELD[0] > 0, Store(OUT[TX], A[TX]))], "held"),
        ([Store(OUT[TX], A[HELD[0].astype(ir.INT32)])], "held"),
        ([when(TX > 0, Store(HELD[0], A[TX])), when(TX > 0, Store(OUT[TX], HELD[1]))], "held"),
        (
            [
                when(TX > 0, Store(HELD[0], A[TX])),
                Store(HELD[1], Shuffle(HELD[0], ir.ONE)),
                when(TX > 0, Store(OUT[TX], HELD[1])),
            ],
            "held",
        ),
    ],
)
def test_uninitialized_reads(body, buffer):
    fault = fault_of(program(*body))
    assert (fault.kind, fault.buffer) == ("uninitialized", buffer)


def test_a_buffer_declared_in_a_loop_holds_nothing_each_time():
    k, cell = counter("k", 2), local("cell")
    body = Allocate(cell), when(k < 1, Store(cell[()], A[TX])), Store(OUT[TX], cell[()])
    assert fault_of(program(loop(k, *body))).buffer == "cell"


def test_idle_threads_may_compute_on_rubbish():
    body = when(TX < 60, Store(HELD[0], A[TX])), Store(HELD[1], HELD[0] * 2)
    result = result_of(program(*body, Store(OUT[TX], Select(TX < 60, HELD[1], number(-1)))))
    np.testing.assert_array_equal(result, np.where(DATA < 60, DATA * 2, -1))


def test_an_output_must_be_wholly_written():
    with pytest.raises(sim.Fault, match=r"out\[61\] is never written: no thread writes 3 elements") as caught:
        sim.check(program(when(TX < 61, Store(OUT[TX], A[TX]))), {"a": DATA, "out": DATA.copy()}, ["out"])
    assert (caught.value.kind, caught.value.element) == ("never written", (61,))


def test_every_thread_of_a_block_must_reach_a_barrier():
    fault = fault_of(program(when(BX * 64 + TX < 70, Barrier()), grid=[2]))
    assert (fault.kind, ids(fault)) == ("divergent barrier", [(1, 0), (1, 6)])
    assert fault_of(program(ir.For(counter("k", 2), ir.ZERO, TX // 32 + 1, (Barrier(),)))).kind == fault.kind


def test_a_barrier_that_only_some_blocks_reach_orders_only_those():
    start = Store(TILE[TX], A[TX]), when(BX < 1, Barrier())
    assert result_of(program(*start, when(BX < 1, Store(OUT[TX], TILE[63 - TX])), grid=[2]))[0] == 63
    assert ids(fault_of(program(*start, Store(HELD[0], TILE[63 - TX]), grid=[2]))) == [(1, 63), (1, 0)]


def test_a_shuffle_needs_its_whole_warp_and_no_more():
    swap = Store(OUT[TX], Shuffle(A[TX], ir.const(4)))
    np.testing.assert_array_equal(result_of(program(when(TX < 32, swap)))[:32], np.arange(32) ^ 4)
    fault = fault_of(program(when(TX < 40, swap)))
    assert (fault.kind, ids(fault)) == ("divergent warp", [(0, 32), (0, 40)])
    assert "a thread that takes no part in it" in str(fault_of(program(swap, block=[37])))


def test_an_intermediate_index_must_fit_a_32_bit_kernel():
    store = Store(OUT[TX], A[TX * 2**30 // 2**30])
    np.testing.assert_array_equal(result_of(program(store, index_bits=64)), DATA)
    assert result_of(program(when(TX < 2, store), index_bits=32))[1] == 1
    fault = fault_of(program(store, index_bits=32))
    assert (fault.kind, fault.buffer, fault.element, ids(fault)) == ("overflow", "a", (2**31,), [(0, 2)])


@pytest.mark.parametrize("bad", [64, -65, 2**32 + 1])
def test_an_index_from_data_is_checked(bad):
    chosen = tensor("chosen", 64, dtype=ir.INT64)
    gather = Store(OUT[TX], A[ir.Checked(chosen[TX], ir.const(64), "a")])
    function, indices = kernel([A, chosen, OUT], gather, block=[64], index_bits=32), -1 - np.arange(64)
    np.testing.assert_array_equal(sim.simulate(function, a=DATA, chosen=indices)["out"], DATA[::-1])
    indices[9] = bad
    fault = fault_of(function, a=DATA, chosen=indices)
    assert f"index {bad} is out of range for a dimension of 'a' with 64 elements" in str(fault)


SEND = Copy(TILE[TX], A[TX], 1, asynchronous=True)
OWN, OTHERS = Store(OUT[TX], TILE[TX]), Store(OUT[TX], TILE[63 - TX])


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ([SEND, CommitCopies(), WaitCopies(0), OWN], None),
        ([SEND, CommitCopies(), CommitCopies(), WaitCopies(1), OWN], None),
        ([SEND, CommitCopies(), WaitCopies(0), Barrier(), OTHERS], None),
        ([SEND, CommitCopies(), Barrier(), OWN], "copy in flight"),
        ([SEND, WaitCopies(0), OWN], "copy in flight"),
        ([SEND, CommitCopies(), WaitCopies(1), OWN], "copy in flight"),
        ([SEND, when(TX < 5, CommitCopies()), WaitCopies(0), OWN], "copy in flight"),
        ([SEND, CommitCopies(), Barrier(), WaitCopies(0), OTHERS], "race"),
        ([Store(TILE[TX], A[TX]), Barrier(), OTHERS, SEND], "race"),
    ],
)
def test_an_asynchronous_copy_lands_at_the_wait_that_covers_it(body, kind):
    if kind is None:
        np.testing.assert_array_equal(np.sort(result_of(program(*body))), DATA)
    else:
        assert fault_of(program(*body)).kind == kind


@pytest.mark.parametrize("use", ["__call__", "check", "simulate", "predict", "trace"])
def test_a_statement_that_the_simulator_does_not_know_is_refused(use):
    class Fence(ir.Stmt):
        pass

    def add_fence(function):
        return function.with_body((*function.body, Fence()))

    x = np.ones(64, np.float32)
    kernel = wb.kernels.saxpy.auto_schedule(2.0, x, x).build("sim", (*wb.PIPELINE, add_fence))
    with pytest.raises(wb.KernelError, match="cannot simulate a Fence"):
        getattr(kernel, use)(2.0, x, x)
