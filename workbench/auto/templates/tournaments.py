"""The template for `wb.top_k`: one block plays all of a row's rounds, after a pass that finds the maxima."""

from workbench import ir
from workbench.auto.analysis import Computation, FusionGroup, is_symbolic, volume
from workbench.auto.builder import ScheduleBuilder, ceil_pow2
from workbench.auto.templates.elementwise import schedule_elementwise
from workbench.auto.templates.reductions import schedule_reductions
from workbench.targets import WARP

_LARGEST_BLOCK = 1024
_MOST_FOR_ONE_BLOCK = 16 * 1024  # elements of a row, which its block then reads by itself
_MOST_CANDIDATES = 2048  # of a round, in shared memory
_MOST_FOR_THREADS, _MANY_ROWS = 64, 4096  # k times a row's length; with many such rows, blocks would idle
_TERMS_EACH = 8


def has_short_rows(positions: Computation) -> bool:
    """Whether the rows are so many and so short, as in routing to experts, that they need no rounds."""
    assert isinstance(positions.body, ir.Ranked)
    steps = [*positions.spatial[-1:], positions.body.axis]
    is_short = volume(steps) <= _MOST_FOR_THREADS and not is_symbolic(steps)
    return is_short and volume(positions.spatial[:-1]) >= _MANY_ROWS


def schedule_tournament(build: ScheduleBuilder, root: Computation, positions: Computation) -> None:
    """`root` is the positions, or the tensor of their shape that gathers the values."""
    k, before = volume(positions.spatial[-1:]), set(build.schedule.state.nests)
    if has_short_rows(positions):
        schedule_elementwise(build, positions)
        build.note(f"The rows of {positions.name} are so short that one thread finds each of its ranks.")
        return
    fan = build.choose("fan", (2, 4, 8, 16), 2 if k > _LARGEST_BLOCK // 4 else 4 if k > 8 else 8)
    build.take("tournament", positions.name, fan)
    state = build.schedule.state
    rounds = Computation.of_all(state, [name for name in state.nests if name not in before])
    first, rows = rounds[0], volume(root.spatial[:-1])
    widest = max(volume(comp.spatial[-1:]) for comp in rounds)
    # The rounds that get launches of their own. A row's block computes the others.
    # Ranking is quadratic in the candidates, so a few blocks would take longer than a launch for each step.
    most = _MOST_CANDIDATES // (4 if rows * 4 <= build.target.multiprocessors else 1)
    apart = [
        comp for comp in rounds if is_symbolic(comp.spatial[-1:]) or widest > most or not build.may_stage
    ]
    is_long = volume(first.spatial[-1:] + first.reducing) > _MOST_FOR_ONE_BLOCK
    if not apart and is_long and rows < 2 * build.target.multiprocessors:
        apart = [first]
    notes = len(build.notes)
    for comp in apart:
        plain = build.without_knobs()
        if comp.reducing:
            schedule_reductions(plain, FusionGroup(comp))
        else:
            schedule_elementwise(plain, comp)
    build.notes[notes:] = [
        f"{positions.name} is found in rounds, which keep the best {k} groups and split them {fan} ways."
    ]

    threads = build.choose("threads", (), min(max(ceil_pow2(widest), WARP), _LARGEST_BLOCK))
    threads = _LARGEST_BLOCK // 2 if threads < _LARGEST_BLOCK // 2 and is_long else threads
    *outer, last = build.loops(root.name, root.spatial)
    if outer:
        block = build.fuse(outer, "row")
    else:  # compute_at needs a loop, so make one with a single iteration
        block, last = last, build.split(last, k, "place")
    build.take("bind", block, "blockIdx.x")
    _spread(build, last, [], k, 1, threads)
    for comp in [*rounds, positions]:
        if comp not in apart and comp is not root:
            build.take("compute_at", comp.name, block)
            own = Computation.of(build.schedule.state, comp.name)
            for result in build.loops(own.name, own.spatial[-1:]):  # a single result has no loop
                terms = build.loops(own.name, own.reducing)
                # Where each result has terms of its own, a warp reads them best together.
                has_runs = any(
                    read.variables.issuperset(own.spatial[-1:] + own.reducing) for read in own.reads
                )
                shared_from = WARP if has_runs else _TERMS_EACH * WARP
                _spread(
                    build, result, terms, volume(own.spatial[-1:]), volume(own.reducing), threads, shared_from
                )


def _spread(
    build: ScheduleBuilder,
    result: str,
    terms: list[str],
    results: int,
    length: int,
    threads: int,
    shared_from: int = WARP,
) -> None:
    """Give a block of WARP x (threads / WARP) a tensor's results, a warp each from `shared_from` terms."""
    if terms and (length >= shared_from or results * 2 <= threads // WARP):
        build.split_as(result, threads // WARP, "warp", "threadIdx.y")
        build.split_as(terms[0], WARP, "thread", "threadIdx.x")
        build.split_as(terms[0], min(ceil_pow2(length / WARP), 4), "turn", "unroll")
    else:
        build.split_as(result, WARP, "thread", "threadIdx.x")
        build.split_as(result, threads // WARP, "warp", "threadIdx.y")
