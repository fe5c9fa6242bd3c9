"""Scheduling scans, and the steps scatter, tournament, factor and balance."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.support.irregular_programs import csr, floats, indices, spmv, updated


@wb.program
def running(X):
    C = np.cumsum(X, 1)
    return C


@wb.program
def doubled_from_the_end(X):
    C = np.cumsum(X[:, ::-1], 1)
    return wb.compute(X.shape, lambda i, j: 2 * C[i, X.shape[1] - 1 - j], name="Y")


@wb.program
def last_of_running(X):
    C = np.cumsum(X, 1)
    return wb.compute(X.shape, lambda i, j: C[i, j] / C[i, -1], name="Y")


@wb.program
def added(X, J, V):
    Y = X.at[J].add(2 * V)
    return Y


@wb.program
def assigned(X, J, V):
    Y = X.at[J].set(V)
    return Y


@wb.program
def every_other(X, V):
    Y = X.at[2 * wb.arange(len(V))].add(V)
    return Y


@wb.program
def places(X):
    P = wb.top_k(X, 3)[1]
    return P


@wb.program
def extremes(X):
    k = wb.axis(X.shape[1], "k")
    M = wb.compute(X.shape[:1], lambda i: wb.max(X[i, k], k), name="M")
    S = wb.compute(X.shape[:1], lambda i: wb.sum(X[i, k], k), name="S")
    A = wb.compute(X.shape[:1], lambda i: wb.argmax(X[i, k], k), name="A")
    D = wb.compute(X.shape[:1], lambda i: wb.sum(X[i, k] - M[i], k), name="D")
    return S, A, D


@wb.program
def repeated(X):
    def element(i, j):
        return wb.iterate(lambda s: (wb.where(s[1] > 1, X[i, j], s[0] + 1), s[1] + 1), (0.0, 0), i)[0]

    return wb.compute(X.shape, element, name="Y")


ROWS, UPDATES = floats(7, 150), (floats(9, 4), indices(70, 9), floats(70, 4))
CALLS = {
    "scan": (running, [ROWS]),
    "backwards": (doubled_from_the_end, [ROWS]),
    "scaled": (last_of_running, [np.abs(ROWS) + 1]),
    "add": (added, UPDATES),
    "set": (assigned, UPDATES),
    "distinct": (every_other, [floats(20), floats(10)]),
    "top": (places, [ROWS.round(1)]),
    "reductions": (extremes, [ROWS]),
    "CSR": (wb.program(spmv), csr([3, 0, 70, 1, 0, 19], 30)),
    "iterate": (repeated, [ROWS]),
}


def plain(name):
    program, args = CALLS[name]
    return program.schedule(*args), args


def along(s, loop="j"):
    """A scan's axis as steps of 32 threads with two elements each."""
    s = s.split(loop, 2, into=("pair", "item")).split("pair", 32, into=("step", "thread"))
    return s.bind("thread", "threadIdx.x")


def by_rows(s):
    return s.split("Y.k", 8, into=("block", "row")).bind("row", "threadIdx.y").bind("Y.k2", "threadIdx.x")


# The call, the steps, and what the schedule or its CUDA must then hold.
LEGAL = {
    "threads share a line": ("scan", along, "C_before"),
    "blocks share a line": ("scan", lambda s: along(s).bind("step", "blockIdx.x"), "C_status"),
    "a thread keeps several lines": ("scan", lambda s: along(s).reorder("step", "thread", "i"), "C_carry[7]"),
    "a scan joins its reader": ("backwards", lambda s: along(s.inline("C")), "Y_carry"),
    "a scan at its reader's rows": ("scaled", lambda s: along(s, "C.j").compute_at("C", "Y.i"), "C_shared"),
    "global atomics": ("add", lambda s: by_rows(s).scatter("Y", "atomic"), "atomicAdd(&Y["),
    "private copies": (
        "add",
        lambda s: by_rows(s).bind("block", "blockIdx.x").scatter("Y", "shared", at="block", copies=2),
        "atomicAdd(&Y_shared[",
    ),
    "blocks inside a private copy's loop": (
        "add",
        lambda s: s.bind("Y.k2", "blockIdx.x").scatter("Y", "shared", at="Y.k"),
        "atomicAdd(&Y_shared[",
    ),
    "the last of a repeated index wins": ("set", lambda s: by_rows(s).reorder("row", "block"), "Y_last"),
    "plain stores": ("distinct", lambda s: s.bind("Y.k", "threadIdx.x").scatter("Y", "store"), "] += V["),
    "an update's value ahead": ("add", lambda s: s.precompute("twice", "Y.k", "Y.k2"), "twice["),
    "updates that are aligned": ("add", lambda s: s.align("Y.k2", "V"), "atomicAdd(&Y["),
    "a part of a loop's step": (
        "iterate",
        lambda s: s.split("j", 4).precompute("part", "i", "j_outer", "j_inner"),
        "part[",
    ),
    "a tournament": ("top", lambda s: s.tournament("P", 4), "P_chosen1"),
    "two reductions in runs": ("reductions", lambda s: s.factor("M", "S", size=16, into="runs"), "runs["),
    "long rows in runs": ("CSR", lambda s: s.balance("Y", 8), "Y_owner"),
}


@pytest.mark.parametrize("name", LEGAL)
def test_a_schedule_is_right_and_can_be_saved(name):
    call, steps, words = LEGAL[name]
    start, args = plain(call)
    schedule = steps(start)
    kernel = schedule.build("sim")
    assert words in kernel.source and kernel.check(*args).comparison
    for again in (start.apply(schedule.to_json()), eval(schedule.to_python(), {"s": start})):
        assert again.build("sim").source == kernel.source


def test_a_ragged_bound_may_depend_on_an_inlined_reduction():
    def program(X, L):
        def row(i):
            k = wb.axis(L[i])
            return wb.where(T[i] > 0, wb.sum(k, k), 0)

        T = X.sum(1)
        return wb.compute(L.shape, row)

    args = ROWS, np.arange(7)
    assert wb.program(program).schedule(*args).inline("T").build("sim").check(*args).comparison


def test_a_private_copy_gives_numpys_sums():
    start, (X, J, V) = plain("add")
    kernel = LEGAL["private copies"][1](start).build("sim")
    np.testing.assert_allclose(kernel(X, J, V), updated(np.add, X, J, 2 * V), atol=1e-5)


@pytest.mark.parametrize("starts", [[0, 0, 0, 0], [40, 3, 64, 9], [5, 60, 2, 64], [64, 64, 0, 64]])
def test_balanced_rows_may_be_empty_or_overlap(starts):
    args = np.array(starts, np.int32), *csr([64], 30)[1:]
    assert wb.program(spmv).schedule(*args).balance("Y", 4).build("sim").check(*args).comparison


def test_balance_reads_nothing_outside_rows_that_index_at_an_offset():
    @wb.program
    def shifted(starts, columns, x):
        def row(i):
            k = wb.axis(starts[i + 1], "k", start=starts[i])
            return wb.sum(x[columns[k - 3]], k)

        return wb.compute((2,), row, name="Y")

    args = np.int32([4, 12, 20]), np.int32([0] * 17 + [99] * 23), np.ones(4, np.float32)
    assert shifted.schedule(*args).balance("Y", 4).build("sim")(*args).tolist() == [8, 8]


def test_iterate_does_not_test_the_state_at_its_limit():
    @wb.program
    def first_heavy_row(X):
        k = wb.axis(X.shape[1], "k")
        is_heavy = lambda row: wb.sum(X[row, k], k) > 0  # noqa: E731
        return wb.compute((), lambda: wb.iterate(lambda row: row + 1, 0, X.shape[0], until=is_heavy))

    for heavy in (0, 3, 4):
        X = np.repeat(np.arange(4) == heavy, 40).reshape(4, 40).astype(np.float32)
        assert first_heavy_row.kernel(X, target="sim")(X) == heavy


# The call, the steps, and words of the reason and of the fix.
ILLEGAL = [
    ("scan", lambda s: s.split("j", 4).reorder("j_inner", "j_outer"), "out of order", "'j_outer', 'j_inner'"),
    ("scan", lambda s: s.fuse("i", "j"), "each line in order", "do not fuse"),
    ("scan", lambda s: s.split("j", 4).bind("j_inner", "blockIdx.x"), "one run", "only the first"),
    ("scan", lambda s: along(s).bind("item", "threadIdx.y"), "order of their numbers", "on the last"),
    ("scan", lambda s: s.split("j", 149).unroll("j_inner").reorder("j_outer", "i"), "over 1024", "split"),
    ("scan", lambda s: s.stage("C", "shared", at="i"), "in registers", "stage only what it reads"),
    ("scaled", lambda s: s.inline("C"), "reads each element once", "leave this step out"),
    ("backwards", lambda s: s.compute_at("C", "Y.j"), "a part of a line", "over whole lines"),
    ("add", lambda s: s.scatter("Y", "store"), "would race", "'atomic' or 'shared'"),
    ("add", lambda s: s.scatter("Y", "atomics"), "not a way", "did you mean 'atomic'"),
    ("add", lambda s: s.scatter("Y", "shared"), "needs the loop `at`", "at='block'"),
    ("add", lambda s: s.scatter("Y", "atomic", copies=2), "only 'shared' has", "at='block'"),
    ("add", lambda s: s.scatter("Y", "shared", at="k", copies=64), "up to 32 copies", "take 'atomic'"),
    ("set", lambda s: s.scatter("Y", "shared", at="k"), "for add, max or min", "take 'atomic'"),
    ("add", lambda s: s.scatter("Y_base", "atomic"), "no updates", ".at[...]"),
    ("add", lambda s: s.stage("Y", "shared", at="Y.k"), "do not own", "take scatter('Y', 'shared'"),
    ("add", lambda s: s.inline("Y_base"), "launches of its own", "leave this step out"),
    ("add", lambda s: s.compute_at("Y_base", "Y.k"), "launches of its own", "leave this step out"),
    ("set", lambda s: s.stage("Y_last", "shared", at="Y.k"), "only the cells", "leave this step out"),
    ("scan", lambda s: s.tournament("C", 4), "not the positions", "take this step first"),
    ("top", lambda s: s.split("i", 2).tournament("P", 4), "scheduled already", "take this step first"),
    ("top", lambda s: s.tournament("P", 1), "the fan is 1", "2"),
    ("reductions", lambda s: s.factor("A", size=8), "give positions", "bind a reduction loop"),
    ("reductions", lambda s: s.factor("M", "D", size=8), "finished value of another", "`online`"),
    ("reductions", lambda s: s.factor("M", "M", size=8), "distinct reductions", "take this step first"),
    ("reductions", lambda s: s.factor("M", size=8, into="S"), "a new name", "choose another"),
    ("reductions", lambda s: s.factor("M", size=0), "size is 0", "1"),
    ("CSR", lambda s: s.factor("Y", size=8), "ragged", "bind a reduction loop"),
    ("CSR", lambda s: s.split("k", 2).balance("Y", 8), "unscheduled", "take this step first"),
    ("reductions", lambda s: s.balance("S", 8), "a row's offsets", "a CSR product"),
]


@pytest.mark.parametrize(("call", "steps", "reason", "fix"), ILLEGAL, ids=[x[2] for x in ILLEGAL])
def test_an_illegal_step_is_refused_with_its_fix(call, steps, reason, fix):
    with pytest.raises(wb.ScheduleError, match=re.escape(reason)) as raised:
        steps(plain(call)[0]).build("sim")
    assert fix in raised.value.fix


def test_the_top_of_many_short_rows_takes_a_thread_for_each_rank():
    x = np.random.default_rng(0).integers(0, 5, (4100, 6)).astype(np.float32)
    kernel = wb.program(lambda X: wb.top_k(X, 2)).kernel(x, target="sim")
    assert "tournament" not in kernel.schedule.to_python()
    np.testing.assert_array_equal(kernel(x)[1], np.argsort(-x, axis=1, kind="stable")[:, :2])


def test_a_large_k_of_few_rows_is_ranked_by_the_whole_gpu():
    kernel = wb.program(lambda X: wb.top_k(X, 1000)).kernel(wb.spec((8, 128_000)), target="sim:h100")
    assert kernel.predict().time_ms < 1  # with a block for each row, it is 2.7


def test_factor_refuses_reductions_that_wait_for_each_other_through_a_third_tensor():
    def chained(X):
        first = X.max(1)
        between = np.roll(first, 1) + first
        return first, (X * between[:, None]).sum(1)

    schedule = wb.program(chained).schedule(wb.spec((4, 64)))
    reductions = [name for name, nest in schedule.state.nests.items() if nest.reduction_axes]
    with pytest.raises(wb.ScheduleError, match="need the finished value of another"):
        schedule.factor(*reductions, size=8)
