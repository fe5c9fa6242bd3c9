import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.sim import by_hand
from tests.sim.by_hand import BX, TX, counter, kernel, local, number, shared, tensor, when
from workbench import cost_model, ir, sim
from workbench.errors import Error
from workbench.ir import Allocate, Copy, Select, Store, loop
from workbench.sim.profiler import sampling


def one_load(scope, index, dtype=ir.FLOAT32, lanes=1, threads=32):
    source, held = ir.buffer("source", dtype, [4096], scope), local("held", 16, dtype=dtype)
    load = when(threads > TX, Copy(held[0], source[index], lanes))
    params, tiles = ([source], []) if scope == "global" else ([], [Allocate(source)])
    (access,) = cost_model.profile(kernel(params, *tiles, Allocate(held), load)).accesses
    assert access.requests == 1
    return access


# CUDA C++ Best Practices Guide, "Coalesced Access to Global Memory".
@pytest.mark.parametrize(
    ("index", "options", "sectors", "efficiency"),
    [
        (TX, {}, 4, 1),
        (31 - TX, {}, 4, 1),
        (TX + 1, {}, 5, 0.8),
        (TX * 2, {}, 8, 0.5),
        (TX * 32, {}, 32, 0.125),
        (ir.ZERO, {}, 1, 0.125),
        (TX, {"threads": 9}, 2, 36 / 64),
        (TX * 4, {"lanes": 4}, 16, 1),
        (TX, {"dtype": ir.FLOAT64}, 8, 1),
        (TX, {"dtype": ir.INT8}, 1, 1),
    ],
)
def test_sectors(index, options, sectors, efficiency):
    access = one_load("global", index, **options)
    assert (access.sectors, access.efficiency) == (sectors, efficiency)


# CUDA C++ Programming Guide, "Shared Memory": 32 banks of 4 bytes, and one word is broadcast.
@pytest.mark.parametrize(
    ("index", "options", "wavefronts", "conflicts"),
    [
        (TX, {}, 1, 0),
        (TX + 1, {}, 1, 0),
        (TX * 2, {}, 2, 1),
        (TX * 3, {}, 1, 0),
        (TX * 32, {}, 32, 31),
        (TX * 32, {"threads": 5}, 5, 4),
        (TX * 33, {}, 1, 0),
        (ir.ZERO, {}, 1, 0),
        (TX % 2 * 32, {}, 2, 1),
        (TX, {"dtype": ir.FLOAT16}, 1, 0),
        (TX, {"dtype": ir.FLOAT64}, 2, 0),
        (TX * 2, {"dtype": ir.FLOAT64}, 4, 2),
        (TX // 2, {"dtype": ir.FLOAT64}, 1, 0),
        (TX * 4, {"lanes": 4}, 4, 0),
        (TX * 8, {"lanes": 4}, 8, 4),
        (TX * 32, {"lanes": 4}, 32, 28),
        (TX * 36, {"lanes": 4}, 4, 0),
        (TX * 4, {"lanes": 4, "threads": 8}, 1, 0),
        (ir.ZERO, {"lanes": 4}, 2, 0),
    ],
)
def test_wavefronts(index, options, wavefronts, conflicts):
    access = one_load("shared", index, **options)
    assert (access.wavefronts, access.conflicts) == (wavefronts, conflicts)


@pytest.mark.parametrize(("row", "conflicts"), [(64, 28), (72, 0)])
def test_ldmatrix_reads_eight_rows_at_a_time(row, conflicts):
    tile, held = shared("tile", 32 * row, dtype=ir.FLOAT16), local("held", 8, dtype=ir.FLOAT16)
    profile = cost_model.profile(
        kernel([], Allocate(tile), Allocate(held), ir.LoadMatrix(held[0], tile[TX * row], 4))
    )
    assert (profile.wavefronts, profile.bank_conflicts) == (4 + conflicts, conflicts)


@pytest.mark.parametrize("n", [32, 8192])
def test_padding_a_32_by_32_tile_removes_its_conflicts(n):
    plain, padded = (cost_model.profile(by_hand.transpose(n, pad)) for pad in (0, 1))
    assert (plain.bank_conflicts, padded.bank_conflicts) == (31 * n * n // 32, 0)
    assert plain.global_efficiency == padded.global_efficiency == 1
    assert plain.time_ms > padded.time_ms
    assert "32-way bank conflicts" in plain.verdict


def test_the_frames_have_a_row_for_each_access_and_each_line():
    profile = cost_model.profile(by_hand.add(1000))
    assert profile.frame[["buffer", "kind", "requests", "sectors"]].to_numpy().tolist() == [
        ["a", "load", 32, 125],
        ["b", "load", 32, 125],
        ["out", "store", 32, 125],
    ]
    (line,) = profile.lines.itertuples()
    assert (line.requests, line.sectors, line.efficiency) == (96, 375, 1)
    assert line.code.startswith("out[")
    assert (profile.flops, profile.bytes, profile.divergence) == (1000, 12000, 1 / 32)


def test_a_load_under_where_counts_only_the_threads_that_take_it():
    a, out = tensor("a", 32), tensor("out", 32)
    profile = cost_model.profile(kernel([a, out], Store(out[TX], Select(TX < 8, a[TX], number(0)))))
    assert [access.sectors for access in profile.accesses] == [1, 4]


def test_a_huge_matmul_is_profiled_from_samples_without_its_arrays():
    n = 4096
    function = by_hand.matmul(n, n, n)
    tracemalloc.start()
    profile = cost_model.profile(function)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * n / 4
    assert (profile.flops, profile.bytes) == (2 * n**3, 3 * 4 * n**2)
    assert profile.sectors == (2 * n**3 // 16 + n**2) // 8
    assert (profile.roofline.bound, profile.bottleneck) == ("compute", "shared")
    assert any("sample" in note for note in profile.notes)


def test_samples_agree_with_a_full_count_on_awkward_rows(monkeypatch):
    a, out, step = tensor("a", 300, 1001), tensor("out", 300, 1001), counter("step", 8)
    column = step * 128 + TX
    copy = loop(step, when(column < 1001, Store(out[BX, column], a[BX, column])))
    function = kernel([a, out], copy, grid=[300], block=[128])
    sampled = cost_model.profile(function)
    monkeypatch.setattr(sampling, "LANES_FOR_ONE", 2**20)
    ir.clear_caches()  # or the sample would be reused
    full = cost_model.profile(function)
    assert not any("sample" in note for note in full.notes)
    assert sampled.requests == full.requests
    assert sampled.sectors == pytest.approx(full.sectors, rel=0.005)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6, 10, 34])
def test_a_sample_stands_for_the_whole_range(count):
    for extent in range(1, 80):
        positions, weights = sampling.sample_positions(extent, count)
        assert weights.sum() == extent
        assert len(set(positions)) == len(weights) == min(count, extent)
        assert set(positions) <= set(range(extent))


def test_a_nest_deeper_than_numpy_has_axes_is_counted():
    out = tensor("out", 32)
    nest = Store(out[TX], number(0))
    for depth in range(70):
        nest = loop(counter(f"k{depth}", 1 + depth % 2), nest)
    assert cost_model.profile(kernel([out], nest)).requests == 2**35


def gather(through_a_register):
    table, chosen, out = tensor("table", 10**6), tensor("chosen", 256, dtype=ir.INT32), tensor("out", 256)
    held = local("held", dtype=ir.INT32)
    index = ir.Checked(held[()] if through_a_register else chosen[TX], ir.const(10**6), "table")
    steps = [Allocate(held), Store(held[()], chosen[TX])] * through_a_register
    return kernel([table, chosen, out], *steps, Store(out[TX], table[index]), block=[256])


@pytest.mark.parametrize("through_a_register", [False, True])
def test_a_gather_uses_the_indices_given_or_says_that_it_made_them_up(through_a_register):
    given = cost_model.profile(gather(through_a_register), {"chosen": np.arange(256, dtype=np.int32)})
    assert given.global_efficiency == 1
    assert "random" not in str(given)
    guessed = cost_model.profile(gather(through_a_register))
    assert guessed.accesses[1].sectors == 256
    assert "Seeded random values stand in for chosen" in str(guessed)


def test_what_is_only_stored_in_global_memory_is_not_needed_for_addresses():
    source, chosen = (tensor(name, 32, dtype=ir.INT32) for name in ("source", "chosen"))
    out, value = tensor("out", 32), ir.temporary("value", ir.INT32)
    body = ir.Let(value, source[TX]), Store(chosen[TX], value), Store(out[chosen[TX]], 1.0)
    profile = cost_model.profile(kernel([source, chosen, out], *body, block=[32]))
    assert "Seeded random values stand in for chosen, which" in str(profile)


def test_a_prediction_is_never_called_a_measurement():
    function = by_hand.add(2**26)
    predicted, measured = (
        cost_model.profile(function),
        cost_model.profile(function, measured_ms=0.5, registers=16),
    )
    assert (predicted.measured, measured.measured, measured.time_ms) == (False, True, 0.5)
    assert "ms predicted for the H100" in str(predicted)
    assert "measured" not in str(predicted)
    assert f"0.5 ms measured on the H100 ({measured.predicted_ms:.3g} ms predicted)" in str(measured)
    assert str(predicted).endswith(f"{predicted.verdict}\n{predicted.advice}")
    assert cost_model.predict(function) == predicted.time_ms


def test_several_launches_give_totals_and_the_worst_occupancy():
    functions = [by_hand.add(2**20), by_hand.add(2**20, threads=32)]
    both, parts = (
        cost_model.profile(functions, registers=[16, 24]),
        [cost_model.profile(function) for function in functions],
    )
    assert both.time_ms == pytest.approx(sum(launch.predicted_ms for launch in both.launches))
    assert both.terms["memory"] == pytest.approx(sum(part.terms["memory"] for part in parts))
    assert both.sectors == sum(part.sectors for part in parts)
    assert (both.occupancy, both.occupancy_limit, both.registers) == (0.5, "blocks", 24)


def test_an_empty_launch_has_an_empty_profile():
    profile = cost_model.profile(by_hand.add(ir.size_variable("n")), {"n": 0})
    assert (profile.time_ms, profile.global_efficiency, len(profile.frame), len(profile.lines)) == (
        0,
        1,
        0,
        0,
    )
    assert "Nothing is launched" in str(profile)


def test_a_trace_follows_one_warp_through_the_tile():
    trace = sim.trace(by_hand.transpose(64), block=(1, 0), warp=2)
    assert [(e.phase, e.kind, e.buffer) for e in trace.events] == (
        [(0, "load", "a"), (0, "store", "tile")] * 4 + [(1, "load", "tile"), (1, "store", "out")] * 4
    )
    first, column = trace.events[0], trace.events[8]
    assert first.threads.tolist() == list(range(64, 96))
    assert first.offsets.tolist() == list(range(2 * 64 + 32, 2 * 64 + 64))
    assert set(column.banks) == {2}
    assert (len(trace.frame), set(trace.frame.warp), trace.truncated) == (16 * 32, {2}, False)


def test_a_trace_stops_at_its_limit_and_refuses_a_block_that_does_not_exist():
    trace = sim.trace(by_hand.matmul(4096, 4096, 4096), limit=50)
    assert (len(trace.events), trace.truncated) == (50, True)
    with pytest.raises(Error, match="up to 1, 1, 0"):
        sim.trace(by_hand.transpose(64), block=2)


def test_a_kernel_with_nothing_to_do_says_only_that():
    empty = wb.spec((0, 6), "float32")
    profile = wb.kernels.transpose.kernel(empty, target="sim").predict(empty)
    assert repr(profile) == "Nothing is launched. There is nothing to speed up."


@pytest.mark.parametrize("limit", [None, -1, "all"])
def test_a_traces_limit_is_a_count(limit):
    square = wb.spec((8, 8), "float32")
    with pytest.raises(wb.Error, match="not a count"):
        wb.kernels.transpose.kernel(square, target="sim").trace(square, limit=limit)


@pytest.mark.parametrize("channels", [(16, 3), (64, 64)])
def test_bytes_count_inputs_whose_reads_a_sample_can_miss(channels):
    @wb.program
    def transposed_convolution(X, W):
        c, p, q = wb.axis(len(X), "c"), wb.axis(128, "p"), wb.axis(128, "q")

        def element(o, y, x):
            r, s = y - 4 * p, x - 4 * q
            inside = (r >= 0) & (r < 4) & (s >= 0) & (s < 4)
            return wb.sum(wb.where(inside, X[c, p, q] * W[c, o, r, s], 0), c, p, q)

        return wb.compute((W.shape[1], 513, 513), element)

    args = wb.spec((channels[0], 128, 128)), wb.spec((*channels, 4, 4))
    profile = transposed_convolution.kernel(*args, target="sim").predict()
    assert profile.bytes == profile.formulas["bytes"]


def test_bytes_leave_out_what_a_mask_spares():
    lower = wb.program(lambda X: wb.compute(X.shape, lambda i, j: wb.where(i < 1024, X[i, j], 0)))
    assert lower.kernel(wb.spec((4096, 4096)), target="sim").predict().bytes < 1.4 * 4 * 4096**2


def test_each_launch_has_its_own_figures():
    profile = wb.kernels.full_sum.kernel(wb.spec((2**24,)), target="sim").predict()
    first, second = profile.launches
    assert first.time_ms > second.time_ms and first.time_ms + second.time_ms == profile.time_ms
    assert max(first.registers, second.registers) == profile.registers
    assert min(first.occupancy, second.occupancy) == profile.occupancy
    assert first.sectors + second.sectors == profile.sectors


@pytest.mark.parametrize(
    ("target", "blocks", "is_ignored"), [("sim", 8, False), ("sim", 9, True), ("sim:t4", 8, True)]
)
def test_a_min_blocks_that_ptxas_ignores_changes_no_prediction(target, blocks, is_ignored):
    a = wb.spec((1024, 1024))
    schedule = wb.kernels.matmul_schedule(wb.kernels.matmul.schedule(a, a))
    free, bounded = (schedule.min_blocks(count).build(target) for count in (1, blocks))
    assert (free.predict().time_ms == bounded.predict().time_ms) == is_ignored
    pytest.importorskip("cuda.bindings")
    assert ("will be ignored" in bounded.compile().log) == is_ignored
