"""Each access of a vectorised loop, classified by itself."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.nests import (
    N,
    blocks,
    counter,
    gives,
    global_accesses,
    local,
    lowered,
    ramp,
    reads,
    said,
    tensor,
    threads,
    through,
)
from workbench import ir
from workbench.ir import Allocate, Store, function_of, loop, when
from workbench.passes import vectorize

A, B, C = tensor("a", 136), tensor("b", 136), tensor("c", 128)
a, b = ramp(136), -2 * ramp(136)
t, v = counter("t", 32), counter("v", 4)
i = 4 * t + v
cell = np.arange(128)


def lanes(*body, lane=v):
    return loop(lane, *body, kind="vectorized")


def wide_accesses(function):
    """The global buffer and the bytes of each Copy."""
    copies = [each for each in ir.walk(function.body) if isinstance(each, ir.Copy)]
    sides = [(side.buffer, copy.lanes) for copy in copies for side in (copy.source, copy.target)]
    return [
        (each.name, lanes * each.dtype.itemsize) for each, lanes in sides if each.scope is ir.Scope.GLOBAL
    ]


def check(given, expected, **inputs):
    """Runs the nest as given, just before and after the pass, and at the end. Returns what the pass gave."""
    before, after = through(given, vectorize)
    inputs = {p.name: {"a": a, "b": b}[p.name] for p in given.params if p in (A, B)} | inputs
    gives([given, before, after, lowered(given)], expected, **inputs)
    return after


def elementwise(value, expected, **inputs):
    return check(function_of(threads(t, lanes(Store(C[i], value)))), {"c": expected}, **inputs)


def test_one_wide_load_one_scalar_load_and_one_wide_store():
    after = elementwise(A[i] + B[t], a[:128] + b[cell // 4])
    reads(
        after,
        """
        a_lanes = local(float32[4])
        copy(a_lanes[0], a[4*threadIdx.x], lanes=4)
        b_once = b[threadIdx.x]
        c_lanes = local(float32[4])
        for v in range(4):  # unrolled
            c_lanes[v] = a_lanes[v] + b_once
        copy(c[4*threadIdx.x], c_lanes[0], lanes=4)
        """,
    )
    assert "is one 16-byte access" in said(after) and "loaded once" in said(after)
    assert global_accesses(after) == [("ld", 4), ("ld", 16), ("st", 16)]


def test_a_pure_copy_moves_the_vector_whole():
    after = elementwise(A[i], a[:128])
    reads(after, "copy(c[4*threadIdx.x], a[4*threadIdx.x], lanes=4)")
    assert global_accesses(after) == [("ld", 16), ("st", 16)]


def test_a_round_trip_through_an_integer_is_not_a_copy():
    after = elementwise(A[i].astype("int32").astype("float32"), np.trunc(a[:128] / 4), a=a / 4)
    assert "float32(int32(a_lanes[v]))" in str(after)


@pytest.mark.parametrize("dtype", ir.DATA_TYPES.values(), ids=str)
@pytest.mark.parametrize("count", [2, 4, 16])
def test_every_type_moves_up_to_16_bytes_at_a_time(dtype, count):
    X, Y, lane = (
        tensor("x", 32 * count, dtype=dtype),
        tensor("y", 32 * count, dtype=dtype),
        counter("v", count),
    )
    at, x = count * t + lane, (np.arange(32 * count) % 7).astype(dtype.numpy)
    given = function_of(
        threads(t, lanes(Store(Y[at], ir.Select(t < 20, X[at], ir.const(1, dtype))), lane=lane))
    )
    after = check(given, {"y": np.where(np.arange(x.size) < 20 * count, x, x[1])}, x=x)
    size = min(count * dtype.itemsize, 16)
    assert sorted(wide_accesses(after)) == [
        (name, size) for name in "xy" for _ in range(count * dtype.itemsize // size)
    ]
    if count == 16 and dtype in (ir.BOOL, ir.BFLOAT16, ir.UINT64):
        assert {size for _, size in global_accesses(after)} == {16}


def test_several_statements_share_their_loads_and_see_each_others_stores():
    D = tensor("d", 128)
    given = function_of(threads(t, lanes(Store(C[i], A[i] + 1), Store(D[i], C[i] * A[i]))))
    after = check(given, {"c": a[:128] + 1, "d": (a[:128] + 1) * a[:128]}, c=0 * a[:128])
    assert {("a", 16), ("c", 16), ("d", 16)} == set(wide_accesses(after))
    assert wide_accesses(after).count(("a", 16)) == 1


def test_two_accesses_to_one_tensor_stay_apart():
    after = elementwise(A[i] + 10 * A[i + 4], a[:128] + 10 * a[4:132])
    assert wide_accesses(after) == [("a", 16), ("a", 16), ("c", 16)]
    after = elementwise(A[i] + B[t] - 3 * B[t + 1], a[:128] + b[cell // 4] - 3 * b[cell // 4 + 1])
    assert said(after).count("loaded once") == 2


def test_an_update_in_place_loads_before_it_stores():
    after = check(function_of(threads(t, lanes(Store(C[i], C[i] + 1)))), {"c": a[:128] + 1}, c=a[:128])
    assert str(after).index("copy(c_lanes[0], c[") < str(after).index("+= 1.0") < str(after).index("copy(c[")


@pytest.mark.parametrize(
    ("index", "expected", "size"),
    [
        (i + 1, cell + 1, None),
        (i + 2, cell + 2, 8),
        (i % 6, cell % 6, None),
        (i % 3, cell % 3, None),
        (127 - i, 127 - cell, None),
        (i // 2, cell // 2, 8),
        (i // 3, cell // 3, None),
        (i % 8, cell % 8, 16),
        (i // 8 * 4 + i % 4, cell // 8 * 4 + cell % 4, 16),
    ],
)
def test_contiguity_and_alignment_are_proved_for_every_thread(index, expected, size):
    after = elementwise(A[index] + 1, a[expected] + 1)
    assert set(wide_accesses(after)) == {("c", 16), ("a", size)} - {("a", None)}
    assert ("lane by lane" in said(after)) == (size is None)


def test_an_index_that_all_lanes_share_is_one_scalar_load():
    after = elementwise(B[i // 4] + 1, b[cell // 4] + 1)
    assert "b_once = b[threadIdx.x]" in str(after)


def test_rows_of_six_are_not_aligned_for_four():
    X, Y, row = tensor("x", 4, 6), tensor("y", 4, 4), counter("row", 4)
    given = function_of(threads(row, lanes(Store(Y[row, v], X[row, v] + 1))))
    after = check(given, {"y": ramp(4, 6)[:, :4] + 1}, x=ramp(4, 6))
    assert wide_accesses(after) == [("x", 8), ("x", 8), ("y", 16)]


def test_nor_is_a_pointer_that_starts_one_element_in():
    given = replace(function_of(threads(t, lanes(Store(C[i], A[i])))), misaligned=frozenset("a"))
    after = check(given, {"c": a[:128]})
    assert wide_accesses(after) == [("c", 16)] and "16-byte boundary" in said(after)


def test_one_strided_access_does_not_cancel_the_others():
    after = elementwise(A[i] + B[32 * v + t], a[:128] + b[cell % 4 * 32 + cell // 4])
    assert wide_accesses(after) == [("a", 16), ("c", 16)]


def test_a_gather_loads_its_indices_wide():
    At, at = tensor("at", 128, dtype="int32"), (cell * 5 % 136).astype(np.int32)
    after = elementwise(A[ir.Checked(At[i], A.shape[0], "a")], a[at], at=at)
    assert wide_accesses(after) == [("at", 16), ("c", 16)]


@pytest.mark.parametrize("extent", [1001, N], ids=str)
def test_full_vectors_stay_wide_and_the_tail_is_scalar(extent):
    X, Y, block = tensor("x", extent), tensor("y", extent), counter("block", (extent + 127) // 128)
    at = 128 * block + i
    given = function_of(blocks(block, threads(t, lanes(when(at < extent, Store(Y[at], 2 * X[at]))))))
    for size in (1001, 1, 3, 4, 128) if extent is N else (1001,):
        after = check(given, {"y": 2 * ramp(size)}, x=ramp(size))
    assert wide_accesses(after) == [("x", 16), ("y", 16)] and "one by one" in said(after)
    assert set(global_accesses(after)) == {("ld", 4), ("ld", 16), ("st", 4), ("st", 16)}


@pytest.mark.parametrize("cols", [8, 6, 5])
def test_rows_of_a_symbolic_length_are_wide_where_that_aligns_them(cols):
    X, Y, row, part = tensor("x", 3, N), tensor("y", 3, N), counter("row", 3), counter("part", (N + 3) // 4)
    j = 4 * part + v
    given = function_of(blocks(row, loop(part, lanes(when(j < N, Store(Y[row, j], X[row, j] + 1))))))
    assert ("x", 16) in wide_accesses(check(given, {"y": ramp(3, cols) + 1}, x=ramp(3, cols)))


@pytest.mark.parametrize(
    ("guarded", "mask"),
    [
        (lambda store: when(t % 3 < 1, lanes(store)), cell // 4 % 3 < 1),
        (lambda store: lanes(when(t % 3 < 1, store)), cell // 4 % 3 < 1),
        (lambda store: lanes(when(i % 3 < 1, store)), cell % 3 < 1),
        (lambda store: lanes(when(i >= 6, store)), cell >= 6),
        (lambda store: lanes(when(A[i] > 6, store)), cell >= 6),
        (lambda store: lanes(when(i < 6, otherwise=store)), cell >= 6),
    ],
)
def test_a_condition_around_or_inside_the_loop_survives(guarded, mask):
    given = function_of(threads(t, guarded(Store(C[i], A[i] + 1))))
    after = check(given, {"c": np.where(mask, a[:128] + 1, b[:128])}, c=b[:128])
    assert ("a", 16) in wide_accesses(after)


def test_a_load_under_where_is_never_moved_out_of_bounds():
    X = tensor("x", 64)
    after = elementwise(wb.where(t < 16, X[i], X[i - 64]), np.tile(a[:64], 2), x=a[:64])
    assert wide_accesses(after).count(("x", 16)) == 2
    X = tensor("x", 62)
    elementwise(wb.where(i < 62, X[i], -1), np.r_[a[:62], [-1] * 66], x=a[:62])
    elementwise(wb.where(A[i] < 63, X[i], -1), np.r_[a[:62], [-1] * 66], x=a[:62])
    elementwise(wb.where(i < 2, X[61 + t], A[i]), np.r_[62, 62, a[2:128]], x=a[:62])


def test_a_loop_of_one_lane_stays_scalar():
    one = counter("v", 1)
    after = check(
        function_of(threads(t, lanes(Store(A[t + one], B[t + one]), lane=one))), {"a": np.r_[b[:32], a[32:]]}
    )
    assert not wide_accesses(after)


def test_a_reduction_loads_wide_and_folds_the_lanes():
    total, Y = local("total"), tensor("y", 32)
    fold = lanes(Store(total[()], total[()] + A[i]))
    given = function_of(threads(t, Allocate(total), Store(total[()], 0), fold, Store(Y[t], total[()])))
    after = check(given, {"y": a[:128].reshape(32, 4).sum(1)})
    assert wide_accesses(after) == [("a", 16)] and "total += a_lanes[v]" in str(after)
    in_place = function_of(threads(t, lanes(Store(Y[t], Y[t] + A[i]))))
    assert wide_accesses(check(in_place, {"y": a[:128].reshape(32, 4).sum(1)}, y=0 * a[:32])) == [("a", 16)]


def test_a_lane_that_reads_an_earlier_lanes_result_is_refused():
    with pytest.raises(wb.ScheduleError, match=r"lane 1 reads a\[v\], which lane 0 wrote as a\[v \+ 1\]"):
        lowered(function_of(lanes(Store(A[v + 1], A[v] + 1))))
    check(function_of(lanes(Store(A[v], A[v + 1] + 1))), {"a": np.r_[a[1:5] + 1, a[4:]]})


def test_a_loop_of_unknown_length_is_refused():
    X, lane = tensor("x", N), counter("v", N)
    with pytest.raises(wb.ScheduleError, match="split it"):
        lowered(function_of(lanes(Store(X[lane], 0), lane=lane)))
