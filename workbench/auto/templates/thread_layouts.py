"""The choices of the template for reductions: how many threads take a row, and how many rows a block."""

import math
from typing import NamedTuple

from workbench.arith import simple_form
from workbench.auto.analysis import is_symbolic, most_lanes, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.row_sweeps import RowSweep, runs_along_rows, start_alike
from workbench.ir import Buffer
from workbench.memory_system import SECTOR
from workbench.schedule.reductions import non_unit
from workbench.targets import WARP, WIDEST_ACCESS

_THREADS_TO_FILL = 2048  # for each multiprocessor
# Threads in a block. Under 64, the limit on blocks leaves a multiprocessor part empty. Over 512, few blocks
# fit on one, and it idles while they combine their values.
_SMALL_BLOCK, _USUAL_BLOCK, _LARGE_BLOCK, _LARGEST_BLOCK = 64, 128, 512, 1024
_USUAL_GROUP = 256  # the most threads for a row, unless they must cache it or fill the GPU
_VECTOR_LOADS, _SCALAR_LOADS = 4, 12  # for each thread: about 64 bytes, to outweigh combining the values
_VECTORS_IN_LINE = 8  # threads whose 16-byte loads cover one cache line
_MOST_COLUMNS = 256  # groups in a block, which leaves each column 4 threads
_CACHED_LOADS = 8  # for each thread that caches a column, to keep it within its registers
_LEAST_SPLIT_STEPS = 32  # a shorter loop ends before split-K's second launch could start
_HEAVY_STEPS = 64  # of a thread, to outweigh the combining of heavy states
_MOST_ACCUMULATORS = 32  # of a thread that keeps several results
_MOST_REUSED_BYTES = 64  # that a thread holds at once of what its rows have in common
_MOST_REUSING_ROWS = 8
_CACHED_BYTES = 128 * 1024  # of columns, in the registers of a large block
_LEAST_RUN = 64  # bytes of a row that a block of columns reads: one access to DRAM
# Terms in a row. The two ends of an aligned row go lane by lane, which only a long row makes up for.
_LEAST_ALIGNED, _USUALLY_ALIGNED = 512, 8192
_LONG_ROW = 4096  # loads; the largest blocks then leave the fewest rows competing for the L2 cache


class ThreadLayout(NamedTuple):
    """How a block's threads are arranged: a group of threads reduces a row, and a block has several."""

    along_rows: bool  # whether adjacent threads take adjacent terms; if not, they take adjacent results
    lanes: int  # elements in one access
    threads: int  # in a group
    groups: int  # in a block
    steps: int  # iterations that a group needs for its row
    total_groups: int
    is_heavy: bool  # whether combining the threads' states takes long, so that each should get more terms
    reusing: int  # neighbouring rows that a group takes together, as they have reads in common
    aligns: bool  # whether loops start at the boundary before their rows


def choose_layout(build: ScheduleBuilder, sweeps: list[RowSweep], cached: list[Buffer]) -> ThreadLayout:
    """Choose the vector width, the threads that reduce one row, and the rows in one block.

    The defaults coalesce a warp's loads and give each thread several. Groups grow when there are too few
    rows to keep memory busy, and when they are to keep their rows of the `cached` tensors on the chip.
    """
    root, along_rows = sweeps[0], runs_along_rows(sweeps)
    aligns = along_rows and _choose_aligning(build, sweeps)
    lanes = _choose_lanes(build, sweeps, along_rows, aligns)
    reusing = _choose_reusing(build, root) if along_rows and len(sweeps) == 1 and not aligns else 1
    length = max(volume(sweep.along) for sweep in sweeps) + (
        SECTOR // _narrowest(sweeps) - 1 if aligns else 0
    )
    loads = math.ceil(length / (lanes if along_rows else 1))
    total = math.ceil(volume(root.rows) / (reusing if along_rows else lanes))
    serial = ThreadLayout(
        along_rows, lanes, 1, 1, loads, total, len(sweeps) == 1 and root.is_heavy, reusing, aligns
    )
    itemsize = sum(tensor.dtype.itemsize for tensor in cached)
    threads, groups = (_for_rows if along_rows else _for_columns)(build, sweeps, serial, itemsize)
    return serial._replace(threads=threads, groups=groups, steps=math.ceil(loads / threads))


def _threads_to_fill(build: ScheduleBuilder, layout: ThreadLayout) -> float:
    """The threads in a group at full occupancy. A quarter of that keeps memory busy."""
    return _THREADS_TO_FILL * build.target.multiprocessors / layout.total_groups


def _for_rows(
    build: ScheduleBuilder, sweeps: list[RowSweep], serial: ThreadLayout, cached_bytes: int
) -> tuple[int, int]:
    """The threads in a group and the groups in a block, where a warp reads along one row or a few."""
    loads, most_groups = serial.steps, ceil_pow2(serial.total_groups)
    most_threads = min(ceil_pow2(loads), _LARGEST_BLOCK)
    accesses = [access for sweep in sweeps for access in sweep.accesses]
    width = serial.lanes * max((access.dtype.itemsize for access in accesses), default=4)
    per_thread, fewest = (_VECTOR_LOADS, _VECTORS_IN_LINE) if serial.lanes > 1 else (_SCALAR_LOADS, WARP)
    if width < WIDEST_ACCESS and loads % WARP:
        # Such rows share their cache lines, which L1 keeps. So a warp can take several, and combine less.
        only_reads = bool(sweeps[0].comp.reducing) and len(sweeps) == 1
        is_half = width == 2 * serial.lanes
        per_thread *= 2 if serial.lanes == 1 and (only_reads or is_half) else 1
        if only_reads:
            fewest = min(ceil_pow2(loads / 8), _VECTORS_IN_LINE)
        else:  # stores are not merged in L1, so a group must fill whole sectors
            fewest = min(max(ceil_pow2(loads / 4), 1 if is_half else _VECTORS_IN_LINE), fewest)
    rereads = cached_bytes or (sum(bool(sweep.accesses) for sweep in sweeps) > 1 and loads > _LONG_ROW)
    largest = _LARGEST_BLOCK if rereads else WARP if serial.reusing > 1 else _USUAL_GROUP
    if (
        sweeps[0].follows_data and len(sweeps) == 1
    ):  # short steps let the loop end soon after a row's last term
        largest = WARP
    for_row = min(max(ceil_pow2(loads / per_thread), fewest), largest)
    for_gpu = min(
        ceil_pow2(_threads_to_fill(build, serial) / 4), _USUAL_GROUP if serial.is_heavy else _LARGE_BLOCK
    )
    usual = min(max(for_row, for_gpu), most_threads)
    threads = build.choose("threads", powers_of_two(max(usual // 4, 1), most_threads), usual)
    counts = powers_of_two(_SMALL_BLOCK // threads, max(_LARGE_BLOCK // threads, 1))
    usual = min(max(_USUAL_BLOCK // threads, 1), most_groups)
    return threads, build.choose("rows", [count for count in counts if count <= most_groups], usual)


def _for_columns(
    build: ScheduleBuilder, sweeps: list[RowSweep], serial: ThreadLayout, cached_bytes: int
) -> tuple[int, int]:
    """The same where a warp spans the groups, or fewer of them if the columns are to fit in registers."""
    loads, most_groups = serial.steps, ceil_pow2(serial.total_groups)
    most_threads = min(ceil_pow2(loads), _LARGEST_BLOCK)
    usual = min(
        most_groups, _VECTORS_IN_LINE if (cached_bytes or serial.is_heavy) and serial.lanes > 1 else WARP
    )
    width = serial.lanes * cached_bytes
    if width and usual * width > _LEAST_RUN and _CACHED_BYTES < usual * width * loads <= 2 * _CACHED_BYTES:
        usual //= 2
    if len(sweeps) > 1 and not cached_bytes:  # with no split-K, only narrower blocks can fill the GPU
        narrowest = _LEAST_RUN // (serial.lanes * sweeps[-1].comp.main_accesses[0].dtype.itemsize)
        usual = min(usual, max(ceil_pow2(serial.total_groups / build.target.multiprocessors / 2), narrowest))
    run = volume(non_unit(sweeps[0].rows)[-1:]) // serial.lanes
    if run in (1, 2, 4) and loads >= _USUAL_GROUP and _terms_follow(sweeps[-1]):
        usual = run  # a warp then reads consecutive terms of those few columns
    groups = build.choose("columns", powers_of_two(_VECTORS_IN_LINE, min(most_groups, _MOST_COLUMNS)), usual)
    to_fill = _threads_to_fill(build, serial) / (4 if serial.is_heavy else 1)
    wanted = ceil_pow2(max(to_fill, loads / _CACHED_LOADS if cached_bytes else 0))
    counts = powers_of_two(1, min(most_threads, _LARGEST_BLOCK // groups))
    largest = _USUAL_GROUP if serial.is_heavy else _LARGE_BLOCK
    threads = build.choose("threads", counts, min(wanted, largest // groups, most_threads))
    return threads, max(groups, min(_USUAL_BLOCK // threads, most_groups))


def _terms_follow(sweep: RowSweep) -> bool:
    """Whether the next term lies directly after the last result axis's elements, as in X[i, k, j]."""
    strides = simple_form(sweep.comp.main_accesses[0].offset).terms
    return bool(sweep.along) and strides.get(sweep.along[-1]) == volume(non_unit(sweep.rows)[-1:])


def _choose_aligning(build: ScheduleBuilder, sweeps: list[RowSweep]) -> bool:
    """Whether to `align` rows that start off a boundary.

    Scalar loads of 4 bytes keep memory nearly busy, so those gain only in one pass over nothing else.
    """
    length = max(volume(sweep.along) for sweep in sweeps)
    lanes = ((vector_lanes(s.accesses, s.along), most_lanes(s.accesses)) for s in sweeps if s.accesses)
    if length < _LEAST_ALIGNED or all(got == most for got, most in lanes) or not start_alike(sweeps):
        return False
    gains = _narrowest(sweeps) < 4 or (len(sweeps) == 1 and not sweeps[0].reused)
    return bool(build.choose("align", (False, True), gains and length >= _USUALLY_ALIGNED))


def _narrowest(sweeps: list[RowSweep]) -> int:
    return min(access.dtype.itemsize for sweep in sweeps for access in sweep.accesses)


def _choose_lanes(build: ScheduleBuilder, sweeps: list[RowSweep], along_rows: bool, aligns: bool) -> int:
    """The widest vectors, unless what goes with one of them would take too many registers."""
    widths = [
        most_lanes(s.accesses) if aligns else vector_lanes(s.accesses, s.along if along_rows else s.rows)
        for s in sweeps
        if s.accesses
    ]
    root, widest = sweeps[0], min(widths, default=1)
    if not along_rows and len(sweeps) > 1:  # a member's region must be a plain run of the last axis
        is_split = any(len(sweep.comp.spatial) > len(sweep.comp.buffer.shape) for sweep in sweeps[1:])
        widest = 1 if is_symbolic(root.rows) or is_split else math.gcd(widest, volume(root.rows[-1:]))
    most = _MOST_REUSED_BYTES // max(_reused_bytes(root), 1) if along_rows else _MOST_ACCUMULATORS
    usual = min(widest, powers_of_two(1, max(most // (1 if along_rows else volume(root.sharing)), 1))[-1])
    return int(build.choose("lanes", powers_of_two(1, widest), usual))


def _reused_bytes(sweep: RowSweep) -> int:
    """The bytes that a row shares with its neighbours, for each element of its own."""
    short = (*sweep.sharing, *sweep.packed)
    return sum(read.dtype.itemsize * volume(read.variables.intersection(short)) for read in sweep.reused)


def _choose_reusing(build: ScheduleBuilder, sweep: RowSweep) -> int:
    """Take enough rows together that what they share is no more to load than their own elements."""
    if not build.may_stage or not sweep.reused or not sweep.accesses or sweep.accesses[0] in sweep.reused:
        return 1
    fitting = powers_of_two(1, _MOST_ACCUMULATORS // volume(sweep.sharing))[-1]
    spare = ceil_pow2(volume(sweep.rows) / (8 * build.target.multiprocessors))
    most = min(_MOST_REUSING_ROWS, fitting, spare, ceil_pow2(volume(sweep.rows[-1:])))
    wanted = ceil_pow2(_reused_bytes(sweep) / sweep.accesses[0].dtype.itemsize)
    return int(build.choose("together", powers_of_two(1, most), min(wanted, most)))


def choose_parts(build: ScheduleBuilder, layout: ThreadLayout, unroll: int) -> int:
    """Choose the split-K factor: how many blocks share a row, when there are too few rows to fill the GPU."""
    threads = math.ceil(layout.total_groups / layout.groups) * layout.groups * layout.threads
    wanted = _THREADS_TO_FILL * build.target.multiprocessors / threads
    most = ceil_pow2(layout.steps / unroll)
    if layout.is_heavy:
        wanted = min(wanted, max(wanted / 4, layout.steps / _HEAVY_STEPS))
    usual = min(ceil_pow2(wanted), most) if wanted >= 2 and layout.steps >= _LEAST_SPLIT_STEPS else 1
    # The tuner may try up to 8 waves of blocks, unless there are two already.
    counts = powers_of_two(1, min(most, 8 * ceil_pow2(wanted))) if wanted > 0.5 else [1]
    return int(build.choose("parts", counts, usual))


def choose_items(build: ScheduleBuilder, layout: ThreadLayout, length: int) -> int:
    """Choose how many short rows each thread group reduces. It takes several only if the GPU stays full."""
    if not layout.along_rows or length >= WARP or layout.steps * layout.lanes > 2 or layout.reusing > 1:
        return 1
    waves = layout.total_groups * layout.threads / (_THREADS_TO_FILL * build.target.multiprocessors)
    spare = ceil_pow2(waves / 2)
    return int(build.choose("items", powers_of_two(1, min(spare, 16)), min(spare, 8 // layout.lanes)))
