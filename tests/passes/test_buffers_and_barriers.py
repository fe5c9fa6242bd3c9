"""localize_buffers and insert_barriers."""

import numpy as np
import pytest

import workbench as wb
from tests.support.nests import (
    blocks,
    counter,
    gives,
    local,
    lowered,
    ramp,
    reads,
    said,
    shared,
    tensor,
    threads,
    through,
)
from workbench import passes, sim
from workbench.ir import Allocate, Store, function_of, loop
from workbench.passes import insert_barriers, localize_buffers

A, B = tensor("A", 128), tensor("B", 128)
a = ramp(128)
b, t, k = counter("b", 4), counter("t", 32), counter("k", 8)


def test_shared_indices_lose_the_block_id_and_the_buffer_shrinks():
    tile, u = shared("tile", 128), counter("u", 32)
    fill, use = Store(tile[32 * b + t], A[32 * b + t]), Store(B[32 * b + u], tile[32 * b + 31 - u])
    given = function_of(blocks(b, Allocate(tile), threads(t, fill), threads(u, use)))
    _, after = through(given, localize_buffers)
    reads(
        after,
        """
        for blockIdx.x in range(4):
            tile = shared(float32[32])
            for threadIdx.x in range(32):
                tile[threadIdx.x] = A[32*blockIdx.x + threadIdx.x]
            for threadIdx.x in range(32):
                B[32*blockIdx.x + threadIdx.x] = tile[31 - threadIdx.x]
        """,
    )
    assert "each block keeps [32] of [128]" in said(after)
    gives([given, lowered(given)], {"B": a.reshape(4, 32)[:, ::-1].ravel()}, A=a)


def test_local_indices_lose_block_and_thread_ids():
    held, i = local("held", 128), 32 * b + t
    given = function_of(blocks(b, threads(t, Allocate(held), Store(held[i], A[i]), Store(B[i], 2 * held[i]))))
    _, after = through(given, localize_buffers)
    assert "held = local(float32[])" in str(after) and "= 2.0 * held" in str(after)
    gives([given, after, lowered(given)], {"B": 2 * a}, A=a)


def staged(written, read, size=64):
    """Fill some cells of a local array from A[k], and read others back."""
    held, Y = local("held", size), tensor("Y", 8)
    fill = loop(k, *(Store(held[index], A[k] + 100 * place) for place, index in enumerate(written)))
    given = function_of(Allocate(held), fill, loop(k, Store(Y[k], held[read])))
    return given, through(given, localize_buffers)[1]


@pytest.mark.parametrize("index", [4 * k, 4 * k + 3, k + 20])
def test_a_common_factor_and_offset_are_divided_out(index):
    given, after = staged([index], index)
    assert "held = local(float32[8])" in str(after) and "Y[k] = held[k]" in str(after)
    gives([given, after], {"Y": a[:8]}, A=a)


def test_cells_two_apart_stay_distinct():
    given, after = staged([k, k + 2], k + 2)
    assert (
        "held = local(float32[10])" in str(after)
        and "held[k] =" in str(after)
        and "held[k + 2] =" in str(after)
    )
    gives([given, after], {"Y": [*a[2:8], 107, 108]}, A=a)


def test_a_reversed_index_needs_every_cell():
    given, after = staged([7 - k], k)
    assert "held = local(float32[8])" in str(after) and "held[7 - k] =" in str(after)
    gives([given, after], {"Y": a[:8][::-1]}, A=a)


def test_interleaved_cells_stay_distinct():
    given, after = staged([4 * k, 4 * k + 2], 4 * k + 2)
    assert "held = local(float32[8, 2])" in str(after)
    gives([given, after], {"Y": a[:8] + 100}, A=a)


@pytest.mark.parametrize("neighbour", [(t + 1) % 32, 31 - t, 0])
def test_a_thread_id_is_not_dropped_if_another_thread_reads_the_cell(neighbour):
    held = local("held", 32)
    given = function_of(
        Allocate(held), threads(t, Store(held[t], A[t])), threads(t, Store(B[t], held[neighbour]))
    )
    with pytest.raises(wb.ScheduleError, match=r"(?s)'held'.*another thread wrote.*shared memory"):
        lowered(given)


def test_a_block_id_is_not_dropped_if_another_block_reads_the_cell():
    tile = shared("tile", 4)
    given = function_of(Allocate(tile), blocks(b, Store(tile[b], A[b])), blocks(b, Store(B[b], tile[3 - b])))
    with pytest.raises(wb.ScheduleError, match=r"(?s)'tile'.*another block wrote.*launch of its own"):
        lowered(given)


def exchange(read, steps=1):
    tile, Y, step = shared("tile", 32), tensor("Y", steps, 32), counter("step", steps)
    body = threads(t, Store(tile[t], A[32 * step + t])), threads(t, Store(Y[step, t], tile[read]))
    return function_of(Allocate(tile), loop(step, body))


def test_a_barrier_stands_between_a_write_and_another_threads_read():
    _, after = through(exchange(31 - t), insert_barriers)
    reads(
        after,
        """
        tile = shared(float32[32])
        for threadIdx.x in range(32):
            tile[threadIdx.x] = A[threadIdx.x]
        barrier()
        for threadIdx.x in range(32):
            Y[threadIdx.x] = tile[31 - threadIdx.x]
        """,
    )
    gives([exchange(31 - t), after], {"Y": [a[:32][::-1]]}, A=a)


def test_a_loop_needs_another_before_the_tile_is_overwritten():
    given = exchange(31 - t, steps=4)
    assert str(lowered(given)).count("barrier()") == 2
    gives([given, lowered(given)], {"Y": a.reshape(4, 32)[:, ::-1]}, A=a)
    without = passes.lower(given, [each for each in passes.PIPELINE if each is not insert_barriers])
    with pytest.raises(sim.Fault, match=r"race.*tile"):
        sim.simulate(without[-1].function, A=a)


def test_threads_that_read_their_own_cells_need_none():
    given = exchange(t, steps=4)
    assert "barrier" not in str(lowered(given))
    gives([given, lowered(given)], {"Y": a.reshape(4, 32)}, A=a)


def test_nor_do_they_in_a_padded_tile():
    tile = shared("tile", 4, 9)
    own = tile[t // 8, t % 8]
    given = function_of(Allocate(tile), threads(t, Store(own, A[t])), threads(t, Store(B[t], own)))
    assert "barrier" not in str(lowered(given))
    gives([given, lowered(given)], {"B": np.r_[a[:32], -a[32:]]}, A=a, B=-a)


def test_one_barrier_serves_two_tiles():
    left, right = shared("left", 32), shared("right", 32)
    given = function_of(
        Allocate(left),
        Allocate(right),
        threads(t, Store(left[t], A[t]), Store(right[t], A[t + 32])),
        threads(t, Store(B[t], left[31 - t]), Store(B[t + 32], right[31 - t])),
    )
    assert str(lowered(given)).count("barrier()") == 1
    gives([given, lowered(given)], {"B": np.r_[a[31::-1], a[63:31:-1], a[64:]]}, A=a, B=a)


def test_a_shorter_bound_loop_reads_only_within_its_own_range():
    tile, u, v = shared("tile", 4, 32), counter("u", 8), counter("v", 4)
    use = threads(u, loop(v, Store(B[32 * b + 4 * u + v], tile[b, 4 * u + v])))
    given = function_of(blocks(b, Allocate(tile), threads(t, Store(tile[b, t], A[32 * b + t])), use))
    gives([given, lowered(given)], {"B": a}, A=a)
