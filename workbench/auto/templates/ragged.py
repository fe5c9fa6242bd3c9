"""The template for reductions whose bounds come from data, as in a CSR matrix times a vector."""

from collections.abc import Sequence

from workbench import ir
from workbench.arith import linear
from workbench.auto.analysis import Computation, fastest_axis, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2, powers_of_two
from workbench.auto.templates.elementwise import schedule_elementwise
from workbench.schedule.primitives.balance import Segments
from workbench.schedule.reductions import non_unit, reductions_in
from workbench.targets import WARP

_BLOCK = 256
_UNKNOWN_LENGTH = 32  # of a row, if no array's size says more
_LONGEST_ARRAY = 2**29
_TERMS_EACH = 4  # of a usual row, for each of its threads
_RUN_STEPS = 128  # of a row's threads, in one of `balance`'s runs
_LEAST_RUNS = 16


def is_ragged(comp: Computation) -> bool:
    return any(isinstance(node, ir.RaggedReduce) for node in reductions_in(comp.body))


def usual_length(comp: Computation) -> int:
    """The mean number of terms, if the rows share the array that they lie in, and else a guess."""
    total = next(node for node in reductions_in(comp.body) if isinstance(node, ir.RaggedReduce))
    terms = volume(axis for axis in total.axes if axis not in total.lengths)
    for axis, length in total.lengths.items():
        rows, limit = [var for var in length.variables if var in comp.spatial], volume([axis])
        has_offsets = sum(isinstance(atom, ir.Checked) for atom in linear(length).terms) > 1
        is_unknown = limit > _LONGEST_ARRAY or (has_offsets and is_symbolic([axis]))
        terms *= _UNKNOWN_LENGTH if is_unknown else max(limit // (volume(rows) if has_offsets else 2), 1)
    return terms


def schedule_ragged(build: ScheduleBuilder, comp: Computation) -> None:
    """Neighbouring threads take a row's terms, or its columns, as in a CSR matrix times a matrix."""
    last, length = non_unit(comp.spatial)[-1:], usual_length(comp)
    reads = [read for read in comp.reads if not read.variables.isdisjoint(comp.reducing)]
    has_columns = any(
        read.indices and read.indices[-1] in last and fastest_axis(read) in last for read in reads
    )
    columns = min(ceil_pow2(volume(last)), _BLOCK) if has_columns else 1
    to_fill = ceil_pow2(
        build.target.threads_per_multiprocessor * build.target.multiprocessors / volume(comp.spatial)
    )
    most = min(_BLOCK // columns, 4 * ceil_pow2(length))
    usual = min(
        max(
            min(ceil_pow2(length / _TERMS_EACH), max(WARP // columns, 1)), min(to_fill, ceil_pow2(length / 2))
        ),
        most,
    )
    threads = build.choose("threads", powers_of_two(1, most), usual)
    unroll = build.choose("unroll", (1, 2, 4), min(ceil_pow2(length / threads), 4))

    size, name = _RUN_STEPS * max(threads, 4), comp.name
    may_balance = Segments.of(comp.body) and Segments.of(build.schedule.state.nests[name].tensor.body)
    is_large = is_symbolic(comp.reducing) or _LEAST_RUNS * size <= volume(comp.reducing) <= _LONGEST_ARRAY
    build.note(f"{name} has ragged rows, guessed at {length:,} terms, so {threads} threads take each.")
    if not (may_balance and is_large and build.choose("balance", (False, True), True)):
        _rows(build, comp, threads, columns, unroll)
        return
    before = set(build.schedule.state.nests)
    build.take("balance", name, build.choose("run", (size // 4, size, 4 * size), size))
    owner, runs, long = Computation.of_all(
        build.schedule.state, [n for n in build.schedule.state.nests if n not in before]
    )
    notes = len(build.notes)
    schedule_elementwise(build.without_knobs(), owner)
    build.notes[notes:] = [
        f"Where a row is very long, {runs.name} sums its whole runs first, so that blocks share it."
    ]
    _rows(build, runs, max(WARP // columns, 1), columns, 4)
    _rows(build, long, max(_BLOCK // 2 // columns, 1), columns, 1, 2 * _BLOCK)
    _rows(build, Computation.of(build.schedule.state, name), threads, columns, unroll)


def _split_terms(
    build: ScheduleBuilder, loops: Sequence[str], threads: int, columns: int, unroll: int
) -> None:
    """Spread the longest reduction loop over threads. It is not fused, so that its bound follows the data."""
    extents = {info.name: info.extent for info in build.schedule.loops}
    loop = max(loops, key=lambda name: extent if isinstance(extent := extents[name], int) else _LONGEST_ARRAY)
    build.split_as(loop, threads, "thread", "threadIdx.y" if columns > 1 else "threadIdx.x")
    build.split_as(loop, unroll, "turn", "unroll")


def _rows(
    build: ScheduleBuilder, comp: Computation, threads: int, columns: int, unroll: int, size: int = _BLOCK
) -> None:
    """Give each result a group of threads, in blocks of this size."""
    if comp.spatial:
        block = build.fuse(build.loops(comp.name, comp.spatial), "row")
        team = build.split(block, min(max(size // threads, 1), ceil_pow2(volume(comp.spatial))), "team")
        build.take("bind", team, "threadIdx.x" if columns > 1 or threads == 1 else "threadIdx.y")
        build.take("bind", block, "blockIdx.x")
    _split_terms(build, build.loops(comp.name, comp.reducing), threads, columns, unroll)
