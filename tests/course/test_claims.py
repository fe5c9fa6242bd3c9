"""What the lessons say about their widgets and their numbers. Each test quotes their words."""

import re
from contextlib import chdir, closing
from functools import cache
from importlib.util import find_spec
from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import pytest

import workbench as wb
from tests.course.lessons import (
    FOLDER,
    LESSONS,
    cells,
    needs_nvrtc,
    prose,
    run_cell,
    set_up,
    solutions,
    starting_points,
)
from workbench import ir
from workbench.api import HandwrittenCode, Schedule
from workbench.cli.lab import copy_course
from workbench.course.exercises.spaces import points_of
from workbench.search.space.knobs import configure


def kernel_of(schedule):
    return schedule.build("sim") if isinstance(schedule, Schedule) else schedule


def predicted(schedule):
    return kernel_of(schedule).predict()


class Lesson:
    """A lesson that has been run. It has its cells' names as attributes, and stands in for its widget."""

    def __init__(self, number, folder):
        self.path, self.folder, self.names, self.shown = LESSONS[number - 1], folder, {}, {}
        copy_course(FOLDER, folder)
        with chdir(folder), patch.object(wb, "explore", self._explore):
            for cell in cells(self.path):
                if ".remap(" in cell.source and not find_spec("islpy"):
                    break
                if "exercise" not in cell.metadata.get("tags", ()):
                    self.shown[cell.source] = run_cell(cell.source, self.names)

    def _explore(self, program, *args, space=None, **options):
        self.program, self.args, self.knobs = program, args, space

    def __getattr__(self, name):
        return self.names[name]

    def says(self, words):
        assert words in " ".join(prose(self.path).replace("*", "").split())

    def widget(self):
        return closing(wb.explore(self.program, *self.args, space=self.knobs, target="sim"))

    def kernel(self, **setting):
        """What the widget shows with these controls moved. In a name, _ stands for a space."""
        setting = {name.replace("_", " "): value for name, value in setting.items()}
        is_cuda = isinstance(self.program, HandwrittenCode)
        point = configure(self.knobs, self.program if is_cuda else self.program.schedule(*self.args), setting)
        assert setting.items() <= point.config.items()
        return kernel_of(point.returned)

    def profile(self, **setting):
        return self.kernel(**setting).predict(*self.args)

    def both(self, figure, **setting):
        """A figure with estimated registers, and with NVRTC's. The widget shows some of each."""
        kernel = self.kernel(**setting)
        return np.array([getattr(method(*self.args), figure) for method in (kernel.predict, kernel.profile)])

    def time(self, **setting):
        return self.both("time_ms", **setting)

    def times(self):
        """The time of each setting that builds, by its knobs' values."""
        found = {}
        for point in points_of(self.knobs, self.program.schedule(*self.args)):
            try:
                found[tuple(point.config.values())] = self.time(**point.config)
            except wb.ScheduleError:
                continue
        return found


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    return cache(lambda number: Lesson(number, tmp_path_factory.mktemp("course")))


def falls(times, by=1.0):
    return all(np.all(before > by * after) for before, after in pairwise(times))


def are_level(*times, within=0.03):
    return np.all(np.max(times, axis=0) <= (1 + within) * np.min(times, axis=0))


def test_1_blocks_of_threads_and_vectors_win(lesson):
    one = lesson(1)
    one.says("With one block, most of the GPU has nothing to do")
    spread = {"binding": "blocks of threads"}
    assert one.profile().launches[0].grid == (1, 1, 1) and falls([one.time(), one.time(**spread)], by=10)
    one.says("Which loop has left the CUDA?")
    assert "for (" in one.kernel().source and "for (" not in one.kernel(**spread).source
    one.says("Set lanes to 4 and find `float4`")
    assert "float4" in one.kernel(lanes=4, **spread).source
    one.says("a scratchpad that this kernel does not use")
    assert one.profile(**spread).shared_bytes == 0
    one.says("leaves the controls on the fastest")
    with one.widget() as widget:
        widget.tune(wait=True)
        assert are_level(one.time(**widget.config), np.min(list(one.times().values()), axis=0), within=0.01)
    one.says("The tuner starts with those that look most promising")
    trials = one.result.frame["time_ms"]
    assert trials.iloc[0] < trials.median()
    one.says("That is a tuned, verified, vectorised kernel")
    assert re.search("float[24]", one.result.best.source)


def test_2_guards_divergence_and_occupancy(lesson):
    two = lesson(2)

    def spread(length, threads):
        return two.spread(two.add_one.schedule(wb.spec(length, "float32")), "i", threads).build("sim")

    two.says("Change 40 to 48 above, run both cells again, and it is gone")
    assert "if (" in spread(40, 16).source and "if (" not in spread(48, 16).source
    two.says("it divides only the one warp at the array's end")
    assert spread(1000, 256).predict().divergence == 1 / 32
    two.says("holds 64 warps, but only 32 blocks, so tiny blocks cannot fill it")
    assert [spread(2**20, threads).predict().occupancy for threads in (32, 128, 256)] == [0.5, 1, 1]
    two.says("of which an H100 has 132")
    assert spread(40, 16).target.multiprocessors == 132


def test_2_tiles(lesson):
    two = lesson(2)
    two.says("Which tiles leave no thread idle? Check in the CUDA tab that they have no guard")
    for height, width in product([1, 2, 4, 8], [4, 8, 16, 32]):
        assert ("if (" in two.kernel(height=height, width=width).source) == bool(12 % height or 24 % width)
    two.says("A warp fills along `x` first")
    offsets = two.kernel(height=8, width=8).trace(warp=0).events[0].offsets
    assert list(offsets) == [24 * row + column for row in range(4) for column in range(8)]
    two.says("Ask for 64 × 32 threads, and read the error")
    with pytest.raises(wb.ScheduleError, match="2048 threads"):
        two.kernel(height=64, width=32)


def test_3_coalesced_is_never_beaten(lesson):
    three = lesson(3)
    rows, columns = predicted(three.along_rows), predicted(three.down_columns)
    three.says("eight times as many sectors move")
    assert columns.sectors == 8 * rows.sectors and 4 < columns.time_ms / rows.time_ms < 8

    chunks = (1, 2, 4, 8, 16)
    profiles, times = [three.profile(chunk=n) for n in chunks], [three.time(chunk=n) for n in chunks]
    three.says("the blocks and the arithmetic never change")
    assert len({(profile.launches[0].grid, profile.flops, profile.requests) for profile in profiles}) == 1
    three.says("Why does the share of bytes used stop falling at 8?")
    assert [profile.global_efficiency for profile in profiles] == [1, 1 / 2, 1 / 4, 1 / 8, 1 / 8]
    three.says("At 2, half the bytes go unused, and yet the time stays")
    assert are_level(*times[:2]) and np.all(times[0] <= times[1] * 1.001)
    three.says("From 4 on they cannot, and the time climbs")
    assert falls(times[:0:-1], by=1.2) and {profile.bottleneck for profile in profiles[2:]} <= {"l1", "l2"}


def test_4_vectors(lesson):
    four = lesson(4)
    one, two, wide = (predicted(four.vectors(four.plain, "i", lanes)) for lanes in (1, 2, 4))
    four.says("The same sectors move, in a quarter of the requests. The gain is smaller than coalescing's")
    assert (wide.sectors, 4 * wide.requests) == (one.sectors, one.requests)
    assert falls([one.time_ms, two.time_ms, wide.time_ms]) and 1.1 < one.time_ms / wide.time_ms < 2
    four.says("Here `X[i + 1]` starts four bytes off")
    assert "+ 1] goes lane by lane" in str(four.names["kernel"].passes["vectorize"].notes)
    four.says("Find the wide path, and the slow path for the tail. How many threads take the slow one?")
    loads = [access for access in four.profile(lanes=4).accesses if access.kind == "load"]
    assert [access.bytes_per_thread for access in loads] == [16, 4] and loads[1].bytes == 3 * 4
    four.says("why is that worse than four?")
    assert four.profile(lanes=8).global_efficiency < 0.51 and falls([four.time(lanes=8), four.time(lanes=4)])


@needs_nvrtc
def test_4_ptx(lesson):
    lesson(4).says("find the load with `.v4`")
    assert re.search(r"ld\.global\S*\.v4", lesson(4).kernel(lanes=4).compile().ptx)


def test_5_staging_and_padding(lesson):
    five = lesson(5)
    direct, staged, padded = map(predicted, (five.direct, five.staged, five.padded))
    five.says("`T` is written well, and `A` is read badly")
    assert {access.buffer: access.efficiency for access in direct.accesses} == {"A": 1 / 8, "T": 1}
    five.says("Staging alone swaps one waste for another. With the pad, both are gone")
    assert staged.global_efficiency == padded.global_efficiency == 1
    assert staged.bank_conflicts > padded.bank_conflicts == 0
    assert are_level(direct.time_ms, staged.time_ms, within=0.15) and direct.time_ms > 1.4 * padded.time_ms

    five.says("Guess how high the stacks are for a pad of 2, 3 and 16")
    for pad, height in {0: 32, 2: 2, 3: 1, 16: 16}.items():
        assert max(access.wavefronts / access.requests for access in five.profile(pad=pad).accesses) == height
    five.says("Only the tallest stack shows in the time")
    assert are_level(*[five.time(pad=pad) for pad in (1, 2, 3, 4, 8, 16)])
    assert falls([five.time(pad=0), five.time(pad=16)], by=1.4)
    five.says("Set the pad to 0 and the swizzle to 1. Find the `^`")
    assert "^" in five.kernel(swizzle=1).source and five.profile(swizzle=1).bank_conflicts == 0


def shuffles(kernel):
    """How far apart the partners are, in each shuffle of the CUDA."""
    return [int(apart) for apart in re.findall(r"__shfl_xor_sync\(.*, (\d+)\)", kernel.source)]


def test_6_reductions_and_fusion(lesson):
    six = lesson(6)
    six.says("But then a warp reads down a column")
    alone, together = predicted(six.thread_per_row(six.plain)), predicted(six.together)
    assert alone.global_efficiency < 0.13 and alone.time_ms > 3 * together.time_ms
    six.says("Partners are 16 apart, then 8, 4, 2 and 1")
    assert shuffles(six.kernel()) == [16, 8, 4, 2, 1]
    six.says("Go from 32 threads down to 4. How many shuffles are left?")
    assert shuffles(six.kernel(threads=4)) == [2, 1]
    six.says("what carries the sums between warps?")
    assert six.profile(threads=64).shared_bytes > six.profile(threads=32).shared_bytes == 0

    separate, fused, kept = map(predicted, (six.separate, six.fused, six.kept))
    six.says("That is fusion: one launch")
    assert (len(separate.launches), len(fused.launches)) == (3, 1) and separate.time_ms > 1.5 * fused.time_ms
    six.says("The row is still loaded three times")
    six.says("Now `X` is read once and `Y` is written once")
    assert [profile.sectors * 32 / (4 * 4096**2) for profile in (fused, kept)] == [3 + 1, 1 + 1]
    six.says("The time hardly changes")
    assert are_level(fused.time_ms, kept.time_ms, within=0.05)


def test_6_split_k(lesson):
    six = lesson(6)
    six.says("each block sums one chunk of a row, and a second launch adds up those partial sums")
    s = six.row_sum.schedule(wb.spec((4, 2**20), "float32")).bind("i", "blockIdx.x")
    split = s.split("k", 4096, into=("chunk", "k")).bind("chunk", "blockIdx.y")
    whole, chunks = (predicted(six.share(schedule, "k", 256)) for schedule in (s, split))
    assert len(chunks.launches) == 2 and chunks.time_ms < whole.time_ms / 2


def test_7_common_subexpressions(lesson):
    seven = lesson(7)
    seven.says("computes it once and names it `offset`")
    kernel = seven.names["kernel"]
    assert "Y[offset] = X[offset]" in kernel.source and "offset" in kernel.passes["name_temporaries"].text
    assert "offset" not in kernel.passes["name_temporaries"].previous.text


def test_7_divisions(lesson):
    seven = lesson(7)
    seven.says(
        "For which number of threads does the `%` lose the block's number, and for which does it vanish?"
    )
    remainders = {n: re.findall(r"bias\[(.*?)\]", seven.kernel(threads=n).source)[0] for n in (12, 24, 32)}
    assert (remainders[12], remainders[24]) == ("tx", "tx % 12") and remainders[32] != "tx % 12"
    seven.says("Why can `X` no longer do without a division? Which block size cures that?")
    sources = {n: seven.kernel(order="column by column", threads=n).source for n in (8, 12, 24, 32)}
    assert [n for n, source in sources.items() if not re.search(" [/%] ", source)] == [8]


def test_8_blocks_and_index_widths(lesson):
    eight = lesson(8)
    eight.says("The same sectors move, in about twice the time")
    narrow, wide = eight.profile(), eight.profile(index_bits=64)
    assert narrow.sectors == wide.sectors and np.allclose(eight.time(index_bits=64) / eight.time(), 2, 0.2)
    eight.says("most of its work is index arithmetic")
    assert wide.bottleneck == narrow.bottleneck == "issue"
    eight.says("though the simulator's estimate does not")
    assert narrow.registers == wide.registers
    eight.says("each holds eight of these blocks. Where do more blocks stop helping?")
    times = [eight.time(blocks=blocks) for blocks in (8, 33, 132, 528, 1056, 65536)]
    assert narrow.waves == 1 and falls(times[:4], by=1.5) and are_level(*times[3:5], within=0.1)
    eight.says("With 65,536 blocks each thread has one element, and it is slower again")
    assert falls([times[5], times[4]], by=1.5) and eight.profile(blocks=65536).bottleneck == "latency"

    eight.says("A kernel that only waits for memory hardly notices")
    s = eight.add_one.schedule(wb.spec(2**24, "float32")).grid_stride("i", blocks=1056, threads=256)
    assert are_level(*[s.build("sim", index_bits=bits).predict().time_ms for bits in (32, 64)])


@needs_nvrtc
def test_8_wide_indices_take_more_registers(lesson):
    eight = lesson(8)
    eight.says("NVRTC's count of registers rises too")
    assert eight.kernel(index_bits=64).compile().registers > eight.kernel().compile().registers


def test_9_recomputing_is_cheaper_than_memory(lesson):
    nine = lesson(9)
    nine.says("Count the kernels, and the calls of `expf`, for each choice")
    places = {"own launch": (2, 1), "inline": (1, 3), "in each block": (1, 1)}
    for place, (launches, calls) in places.items():
        kernel = nine.kernel(P="inline", E=place)
        assert (len(kernel.functions), kernel.source.count("expf(")) == (launches, calls)
    nine.says("Is computing `exp` three times dearer than a trip to global memory?")
    assert falls([nine.time(), nine.time(P="inline"), nine.time(P="inline", E="inline")], by=1.3)
    nine.says("Each block computes the 258 elements of `E` that it needs, once, into shared memory")
    assert nine.profile(P="inline", E="in each block").shared_bytes // 16 in (64, 65)


def test_10_each_step_is_faster(lesson):
    ten = lesson(10)
    steps = list(map(predicted, (ten.steps | ten.more_steps).values()))
    assert len(steps) == 5 and falls([profile.time_ms for profile in steps], by=1.4)
    ten.says("Occupancy fell, and yet the kernel got faster")
    assert steps[2].occupancy < steps[1].occupancy and steps[2].requests < steps[1].requests / 4
    ten.says("so it lies under the flat one")
    assert {profile.roofline.bound for profile in steps[:3]} == {"compute"}
    ten.says("loading is the limit again. A swizzle removes the bank conflicts")
    assert steps[3].bottleneck == "shared" and steps[3].bank_conflicts > steps[4].bank_conflicts == 0
    ten.says("Find the two barriers")
    assert ten.kernel().source.count("__syncthreads") == 2


def test_10_reuse_pays_until_registers_spill(lesson):
    ten = lesson(10)
    ten.says("Lower each to 2. Occupancy rises, and yet the kernel is slower")
    assert falls([ten.both("occupancy", each=2), ten.both("occupancy")])
    assert falls([ten.time(each=2), ten.time()], by=1.3)
    times, occupancy, limits, registers, spills = (
        [ten.both(figure, tile=128, each=each) for each in (4, 8, 16)]
        for figure in ("time_ms", "occupancy", "occupancy_limit", "registers", "spill_bytes")
    )
    ten.says("What limits occupancy? At 4 and at 8 the times are close")
    assert set(limits[1]) == {"registers"} and falls(occupancy[:2])
    assert are_level(*times[:2], within=0.2)
    ten.says("no longer fit a thread's 255 registers")
    assert set(registers[2]) == {255} and all(spills[2]) and not any(spills[1])
    ten.says("That costs far more than the reuse gains")
    assert falls([times[2], np.maximum(*times[:2])], by=1.4)
    for tile in (16, 32, 64):
        assert falls([ten.time(tile=tile, each=16), ten.time(tile=tile, each=8)], by=1.4)


def loops_over_steps(schedule):
    loops = ir.find_all(kernel_of(schedule).functions[0].body, ir.For)
    return [str(loop) for loop in loops if loop.var.name == "step"]


def test_10_each_step_for_hopper_shows_in_the_inner_loop(lesson):
    ten = lesson(10)
    (wgmma,), (bulk,), (producer, consumers), _ = map(loops_over_steps, ten.hopper.values())
    ten.says("No fragment is loaded any more")
    assert "ldmatrix" in kernel_of(ten.more_steps["5. swizzled, prefetched"]).source
    assert "ldmatrix" not in kernel_of(ten.hopper["6. wgmma"]).source
    for name in ("async_fence", "warpgroup_fence", "warpgroup_commit", "warpgroup_wait"):
        ten.says(f"| `{name}` |")
        assert f" {name}(" in wgmma
    ten.says("The block's barrier has left the loop")
    assert " barrier()" in wgmma and " barrier()" not in bulk
    ten.says("`B` takes four copies")
    assert bulk.count("bulk_load(B_shared") == 4
    ten.says("One loop becomes two")
    assert "bulk_load" in producer and "bulk_load" not in consumers
    assert "warpgroup_multiply" in consumers and "warpgroup_multiply" not in producer


def test_10_what_is_predicted_for_hopper(lesson):
    ten = lesson(10)
    before = predicted(ten.more_steps["5. swizzled, prefetched"])
    wgmma, bulk, producer, persistent = map(predicted, ten.hopper.values())
    ten.says("shared memory is still the bottleneck")
    ten.says("`wgmma` takes the bottleneck off shared memory, and bulk copies save more than half")
    assert before.bottleneck == "shared" != wgmma.bottleneck and bulk.requests < wgmma.requests / 2
    assert falls([before.time_ms, wgmma.time_ms], by=1.3)
    ten.says("The block grows by a warpgroup for its producer")
    assert (bulk.launches[0].block, producer.launches[0].block) == ((128, 2, 1), (128, 3, 1))
    ten.says("so it predicts no gain for them")
    assert min(producer.time_ms, persistent.time_ms) > 0.97 * bulk.time_ms
    ten.says("One of these blocks fills a multiprocessor")
    assert producer.launches[0].work.occupancy.blocks == 1
    ten.says("one block for each of the 132 multiprocessors")
    assert persistent.launches[0].grid == (persistent.target.multiprocessors, 1, 1)
    ten.says("Both are lines")
    assert min(ten.memory_ms[1], ten.memory_ms[128]) > 1.5 * ten.memory_ms[8]


@pytest.mark.parametrize(
    ("words", "dropped", "fault"),
    [
        ("while the tensor cores were still reading it", ir.WarpgroupWait, "tile in use.*wgmma"),
        ("Who waits for ever?", ir.WarpArrive, r"never finishes: thread \(0, 2, 0\).*step_empty"),
        ("Then try `ir.WarpgroupFence`", ir.WarpgroupFence, "missing fence"),
    ],
)
def test_10_a_dropped_wait_is_a_fault(lesson, words, dropped, fault):
    ten = lesson(10)
    ten.says(words)
    with pytest.raises(wb.Error, match=fault):
        ten.small.build("sim", passes=ten.without(dropped))(ten.r, ten.r)


def test_10_who_gets_which_instruction(lesson):
    ten = lesson(10)
    ten.says("the threads copy the tiles, as in step 6, and a note says why")
    assert "bulk_load" not in ten.ragged.source and "wgmma" in ten.ragged.source
    assert all("200 bytes" in note for note in ten.ragged.passes["schedule"].notes[:2])
    ten.says("none of steps 6 to 9 has been timed on a GPU")
    ten.says("A default schedule stops at step 5")
    assert "wgmma" not in ten.matmul.kernel(ten.h, ten.h, target="sim").source
    ten.says("it also stores `C` by a bulk copy")
    asked = ten.matmul.schedule_with({"instruction": "wgmma"}, ten.h, ten.h, target="sim")
    assert {"raster", "persistent", "specialize"} < {step.name for step in asked.steps}
    assert "bulk_store" in kernel_of(asked).source
    ten.says("`float32` gets tensor cores only if you ask")
    for name, (function, x, target) in ten.others.items():
        source = wb.program(function).kernel(x, x, target=target).source
        assert ("mma.sync" in source) == (not name.startswith("float32"))


def test_11_the_game_takes_several_moves(lesson):
    eleven = lesson(11)
    times, start = eleven.times(), eleven.time()
    best = np.min(list(times.values()), axis=0)
    eleven.says("The best choice takes little more than half the time of this one")
    assert np.all((best / start > 0.5) & (best / start < 0.6))
    eleven.says("No single move from the start gains anything")
    for move in ({"tile": 32}, {"tile": 64}, {"rows": 8}, {"rows": 32}, {"shared": True}):
        assert np.all(eleven.time(**move) > 0.99 * start)
    eleven.says("Press Tune. It goes on from what you have tried")
    with eleven.widget() as widget:
        widget.controls["tile"].value = 32
        widget.tune(wait=True)
        assert are_level(eleven.time(**widget.config), best) and len(widget.frame) <= len(times)
        eleven.says("a click on one of its rows takes you back there")
        widget.pick(1)
        assert widget.config == {"tile": 32, "rows": 2, "shared": False}
    eleven.says("an illegal one costs no trial")
    assert len(eleven.result.rejected) and all(trial.ok for trial in eleven.result.trials)
    eleven.says("spends its trials on the most promising")
    assert eleven.result.frame["time_ms"].iloc[:3].min() == eleven.result.frame["time_ms"].min()
    eleven.says("it has 260 schedules")
    assert len(eleven.names["times"]) == 260


def test_12_what_check_can_see(lesson):
    twelve = lesson(12)

    def answer(number, sources):
        return run_cell(sources(twelve.path)[number], set_up(twelve.path) | {"check": lambda _, given: given})

    twelve.says("That catches a rule that loses a sign, or goes wrong on large numbers")
    with pytest.raises(wb.KernelError, match="differ"):
        answer("12.2", starting_points).check()
    twelve.says("A kernel's own `check` refuses it, on its large inputs")
    with pytest.raises(wb.KernelError, match="on large inputs"):
        answer("12.1", solutions).check()
    twelve.says("A rule for every divisor passes `check` too, and yet it changes results")
    x, y = twelve.x, twelve.y
    assert "No faults" in str(twelve.loose.check())
    assert np.array_equal(twelve.names["kernel"](x, y), x / 8 + y / 3)
    assert not np.array_equal(twelve.loose(x, y), x / 8 + y / 3)


def test_12_each_pass_leaves_its_mark(lesson):
    twelve = lesson(12)
    twelve.says("In the Passes tab, your passes stand among the others, with their notes")
    with twelve.widget() as widget:
        assert "0.125" not in widget.kernel.source and "3840" not in widget.kernel.source
        widget.controls["multiply_instead"].value = widget.controls["last_block_first"].value = True
        assert "0.125" in widget.kernel.source and "3840" in widget.kernel.source
        assert widget.kernel.passes["multiply_instead"].notes and "last_block_first" in widget.kernel.passes


def test_13_the_recipe(lesson):
    last = lesson(13)
    default = last.default.predict()
    last.says("A kernel that nearly touches it is finished")
    assert "Little is left to gain" in default.advice
    roof = default.roofline
    assert roof.bound == "memory" and roof.attained > 0.85 * roof.intensity * roof.bandwidth

    last.says(
        "inline `AB`, `AA` and `BB`, bind `C.i` to `blockIdx.x`, split `C.k` by 256, and bind the inner part"
    )
    plain = last.cosine.schedule(last.big, last.big)
    rows = plain.inline("AB").inline("AA").inline("BB").bind("C.i", "blockIdx.x")
    done = rows.split("C.k", 256).bind("k_inner", "threadIdx.x")
    times = [predicted(schedule).time_ms for schedule in (plain, rows, done)]
    assert falls(times, by=2) and are_level(times[-1], default.time_ms, within=0.15)

    last.says("the Loops tab says why its steps were chosen")
    assert last.default.schedule.notes
    last.says("Each variable has become a tensor")
    assert list(plain.state.nests) == ["AB", "AA", "BB", "C"]

    last.says("They go into the folder `exported`, beside this lesson")
    assert {"cosine.cu", "cosine_launcher.py"} == {path.name for path in (last.folder / "exported").iterdir()}


def test_13_any_number_of_rows(lesson):
    last = lesson(13)
    last.says("a call runs the winner of the nearest")
    [example] = re.findall(r"```python\n(import sympy.*?)```", prose(LESSONS[12]), re.DOTALL)
    names = dict(last.names)
    np.testing.assert_allclose(run_cell(example, names), last.expected, atol=1e-6)
    tuned = names["any_rows"]
    assert tuned.best.kernel_for(last.a, last.b) is tuned.results[256].best


def test_13_from_pytorch():
    torch = pytest.importorskip("torch")
    [example] = re.findall(r"```python\n(import torch.*?)```", prose(LESSONS[12]), re.DOTALL)
    names = {"wb": wb}
    with closing(run_cell(example, names)) as widget:
        assert widget.error is None
    p, q = names["p"], names["q"]
    torch.testing.assert_close(p.grad, *torch.autograd.grad(torch.cosine_similarity(p, q).sum(), p))


@needs_nvrtc
def test_14_the_shape_of_a_block(lesson):
    first = lesson(14)
    first.says("Guess how few threads along `x` it takes before no byte of a sector is wasted")
    assert [first.profile(threads_along_x=width).global_efficiency for width in (32, 8, 4)] == [
        1 / 8,
        1 / 2,
        1,
    ]
    first.says("swap the names `row` and `col` on lines 3 and 4")
    lines = first.halve.source.splitlines()
    lines[2:4] = lines[2].replace("row", "col"), lines[3].replace("col", "row")
    swapped = first.kernel().with_source("\n".join(lines))
    assert swapped.predict(*first.args).global_efficiency == 1


@needs_nvrtc
def test_15_each_step_gains(lesson):
    tiles = lesson(15)
    steps = [
        kernel.predict(*tiles.args) for kernel in (tiles.direct, tiles.tiled, tiles.padded, tiles.coarse)
    ]
    direct, _, padded, coarse = steps
    tiles.says("one of lines 6 and 7 moves eight times the sectors of the other")
    sectors = {access.line: access.sectors for access in direct.accesses}
    assert sectors[7] == 8 * sectors[6]
    assert falls([step.time_ms for step in steps], by=1.05)
    tiles.says("None of them. Counts show waste")
    assert (padded.sectors, padded.bank_conflicts) == (coarse.sectors, coarse.bank_conflicts)
    assert sum(a.requests for a in padded.accesses) == sum(a.requests for a in coarse.accesses)
    tiles.says("Where does the gain stop?")
    assert are_level(tiles.time(rows=8, pad=1), tiles.time(rows=4, pad=1), within=0.1)


@needs_nvrtc
def test_16_the_ways_to_meet(lesson):
    sums = lesson(16)
    steps = [kernel.predict(*sums.args) for kernel in (sums.atomic, sums.tree, sums.shuffles, sums.coarse)]
    sums.says("The cheapest way to combine two numbers is within one thread")
    assert falls([step.time_ms for step in steps], by=1.1)
    sums.says("The loop on line 10 is a grid-stride loop")
    assert "gridDim.x" in sums.shuffle_code.source.splitlines()[9]
    sums.says("The time falls, and then rises again")
    assert falls([sums.time(elements_each=4096), sums.time(), sums.time(elements_each=32)])
    sums.says("The block has less to add up, so why is it slower?")
    assert falls([sums.time(threads=32), sums.time()], by=2)


@needs_nvrtc
def test_17_a_barrier_mends_one_block_and_not_two(lesson):
    races = lesson(17)
    races.says("mend it by changing one word")
    with races.widget() as widget:
        widget.controls["threads"].value = 64
        widget.wait()
        assert widget.error.kind == "race"
        widget.source = widget.source.replace("__syncwarp", "__syncthreads")
        widget.wait()
        assert widget.error is None and widget.report
        races.says("Now choose 2 blocks. Why is the race back?")
        widget.controls["blocks"].value = 2
        widget.wait()
        assert "blocks run in any order" in widget.error.reason


def test_18_the_search_refuses_a_kernel_that_skips_a_row():
    """From the saved outputs, which nbval keeps true. A second search would take seconds."""
    last = LESSONS[17]
    saved = "".join(str(cell.outputs) for cell in cells(last))
    assert "What will the bottleneck be?" in prose(last) and "bottleneck at latency" in saved
    assert "so the last row has no block" in prose(last)
    assert "rows = [3]" in saved and "Y[255] is never written" in saved
    times = [float(re.search(rf"{name}: ([\d.]+) ms", saved)[1]) for name in ("generated", "tuned by hand")]
    assert "They are level" in prose(last) and are_level(*times, within=0.1)


def test_19_from_a_thread_to_the_whole_gpu(lesson):
    scans = lesson(19)
    serial, warp, block, items = map(predicted, scans.steps.values())
    scans.says("but a warp reads down a column")
    assert serial.global_efficiency == 1 / 8
    scans.says("Five such rounds scan 32 elements")
    assert warp.source.text.count("__shfl") == 5
    np.testing.assert_array_equal(scans.before + scans.x, np.cumsum(scans.x))
    scans.says("That costs barriers for every tile")
    assert "__syncthreads" in block.source.text and "__syncthreads" not in warp.source.text
    scans.says("it is as fast as a copy. The block is slower until its threads take four items")
    assert are_level(warp.time_ms, items.time_ms, warp.limit_ms, within=0.1)
    assert falls([block.time_ms, warp.time_ms], by=1.5)
    scans.says("Each element is still read once and written once. A small first launch clears")
    shared = predicted(scans.looking_back)
    moved = [sum(row.bytes for row in shared.accesses if row.buffer == name) for name in "XS"]
    assert moved == [4 * 2**24] * 2 and shared.launches[0].bytes < shared.bytes / 100
    scans.says("The profile says so. Sums of integers, and maxima, always come out the same")
    whole = scans.running_sum.schedule(wb.spec((1, 4096), "int32")).bind("i", "blockIdx.y")
    assert shared.unordered and not predicted(scans.tiles(whole, 32).bind("tile", "blockIdx.x")).unordered
    scans.says("Their order matters here, and every schedule keeps it")
    assert [value for source, value in scans.shown.items() if "np.allclose" in source] == [True]


def test_19_the_widget(lesson):
    scans = lesson(19)
    scans.says("There are eight rows. What does the verdict blame?")
    assert "8 blocks cannot fill" in scans.profile().verdict
    scans.says("The time falls by more than half")
    assert falls([scans.time(), scans.time(look_back=True), scans.time(look_back=True, items=4)], by=2)
    scans.says("the array of the warps' totals")
    sources = [scans.kernel(look_back=True, items=4, threads=threads).source for threads in (256, 32)]
    assert ["S_total_of_warps" in source for source in sources] == [True, False]


def test_20_contention_and_private_copies(lesson):
    atomics = lesson(20)
    atomics.says("a night sky that is nine tenths black")
    assert np.mean(atomics.night == 0) == pytest.approx(0.9, abs=0.01)
    noise, night = (atomics.direct.build("sim").predict(x) for x in (atomics.noise, atomics.night))
    assert night.time_ms > 10 * noise.time_ms
    assert night.launches[1].work.atomic_clocks == pytest.approx(np.sum(atomics.night == 0), rel=0.05)
    atomics.says("Few threads of one warp meet, but all the warps of the GPU queue for the same 32 sectors")
    assert noise.atomics["global"].contention < 2.5 and noise.bottleneck == "atomics"
    atomics.says("most of a warp still meets at cell 0")
    private, copied = (s.build("sim").predict(atomics.night) for s in (atomics.private, atomics.copied))
    assert private.atomics["shared"].contention > 24
    atomics.says("each thread of a warp has a bank to itself, whatever the data")
    for profile in (copied, atomics.copied.build("sim").predict(atomics.noise)):
        assert profile.atomics["shared"].contention == 1 and profile.bank_conflicts == 0
    assert falls([night.time_ms, private.time_ms, copied.time_ms], by=2)
    atomics.says("No two of these updates have one cell, so they are plain stores")
    in_place = atomics.names["kernel"].predict(atomics.cache, atomics.token, 7, out=atomics.cache)
    assert not in_place.atomics and in_place.bytes == 2 * atomics.token.nbytes == 8 * atomics.cache.sum()


def test_20_the_widget(lesson):
    atomics = lesson(20)
    atomics.says("How many turns does the atomic take? At 0 there is no private copy")
    turns = [atomics.profile(copies=copies).atomics["shared"].contention for copies in (1, 4, 32)]
    assert falls(turns, by=3) and list(atomics.profile(copies=0).atomics) == ["global"]
    atomics.says("clears and adds up 8,192 cells for the sake of 256 updates")
    few, usual, many = (atomics.profile(copies=32, turns=turns) for turns in (1, 32, 2048))
    assert few.shared_bytes == 4 * 8192 and few.time_ms > 2 * usual.time_ms
    atomics.says("Each block has plenty to do, so why is it slower?")
    assert many.time_ms > 2 * usual.time_ms and "8 blocks cannot fill" in many.verdict


def test_21_each_step_moves_less(lesson):
    attention = lesson(21)
    stored, online, fused = map(predicted, attention.steps.values())
    attention.says("`Q`, `K`, `V` and `O` have 4 MB each")
    assert fused.bytes == 4 * 2**22
    attention.says("`S` is written once and read three times, and `P` is written and read")
    assert stored.bytes == pytest.approx((4 * 4 + 2 * 2) * 32768**2, rel=0.01)
    attention.says("Afterwards nothing reads `M` or `L`, so they are gone")
    assert list(attention.one_pass(attention.plain).state.nests) == ["S", "O"]
    assert attention.weighted / attention.total == pytest.approx(
        np.average(attention.values, weights=attention.weights)
    )
    attention.says("they stay in its registers from one product to the next")
    assert not any(row.buffer.startswith("S") for row in fused.accesses)
    attention.says("The products are the same in all three, and only the traffic has changed")
    assert are_level(*(profile.counted_work.tensor_flops for profile in (stored, online, fused)))
    assert [len(profile.launches) for profile in (stored, online, fused)] == [5, 2, 1]
    assert falls([stored.time_ms, online.time_ms, fused.time_ms], by=1.5)
    attention.says("The default schedule finds them in plain NumPy")
    assert predicted(attention.in_numpy.auto_schedule(*attention.args, target="sim")).bytes == fused.bytes


def test_21_the_widget_and_the_masks(lesson):
    attention = lesson(21)
    attention.says("What does the verdict blame? Raise rows to 32")
    assert attention.profile().bottleneck == "shared" and falls(
        [attention.time(), attention.time(rows=32)], by=1.1
    )
    attention.says("A warp's results and scores no longer fit its registers")
    assert attention.both("spill_bytes", rows=64).all()
    attention.says("lower keys to 16. The sums are now rescaled four times as often")
    assert falls([attention.time(keys=16), attention.time()], by=1.1)
    attention.says("The compiler solves the mask's condition for the loop's variable")
    assert "for step in range(block + 1):" in str(attention.masked["causal"])
    assert falls([predicted(s).time_ms for s in attention.masked.values()], by=1.4)
