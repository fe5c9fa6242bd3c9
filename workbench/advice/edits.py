"""Proposes small edits of a schedule that may fix what its profile shows. adviser.py predicts each one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress, zip_longest
from math import prod
from typing import Any, NamedTuple

from workbench.auto.builder import make_step, split_step
from workbench.cost_model import Profile
from workbench.ir import LoopKind
from workbench.schedule import BaseSchedule, LoopInfo
from workbench.schedule.loop_nest import loop_names
from workbench.schedule.lowering.launches import plan_launches
from workbench.schedule.scatters import is_update
from workbench.schedule.steps import PRIMITIVES, Step
from workbench.targets import BLOCK_AXES, THREAD_AXES, WARP, WIDEST_ACCESS
from workbench.wording import listed

_THREADS = 256  # in a block that an edit makes
_MOST_UNROLLED = 64  # iterations
_PRIVATE_BLOCKS = 4  # for each multiprocessor, where each has its own copy of a scatter's cells

_LoopKey = tuple[str, str]  # a tensor's name and a loop's label


class Edit(NamedTuple):
    words: str
    steps: tuple[Step, ...]  # the whole schedule after it


def _arguments(step: Step) -> dict[str, Any]:
    """The step's arguments by parameter name, however the user passed them."""
    return PRIMITIVES[step.name].bind(None, *step.args, **dict(step.options)).arguments


def _with(step: Step, **changed: Any) -> Step:
    """The step with some arguments changed, each positional or named as the user wrote it."""
    names = list(PRIMITIVES[step.name].parameters)[1:]
    args = tuple([changed.pop(name, value) for name, value in zip(names, step.args)])
    return Step(step.name, args, tuple((dict(step.options) | changed).items()))


def _bind(loop: str, axis: str | None) -> Step:
    return make_step("bind", loop, axis)


def _quoted(names: Iterable[str]) -> str:
    return listed(list(map(repr, names)))


def _is_free(loop: LoopInfo) -> bool:
    """Whether the loop is serial, unbound and longer than one iteration."""
    return not loop.axis and loop.kind is LoopKind.SERIAL and loop.extent != 1


def _is_at_most(loop: LoopInfo, extent: int) -> bool:
    return isinstance(loop.extent, int) and loop.extent <= extent


class _EditProposer:
    """Each public method yields the edits of one kind, for the launch that the profile diagnoses.

    An edit adds steps, or replaces earlier ones in place, since later steps may depend on them.
    """

    def __init__(self, schedule: BaseSchedule, profile: Profile) -> None:
        self.schedule, self.steps, diagnosis = schedule, schedule.steps, profile.diagnosis
        self.launch = diagnosis.launch
        planned = plan_launches(schedule.state, set(schedule.state.names))[self.launch.index]
        self.root = planned.root.nest.name
        self.tensors = {self.root, *planned.attached}
        self.all_loops = schedule.loops
        self.loops = [loop for loop in self.all_loops if loop.tensor == self.root]
        self.labels = Counter(loop.label for loop in self.all_loops)
        self.bound = {loop.axis: loop for loop in self.loops if loop.axis}
        self.free_block_axis = next((axis for axis in BLOCK_AXES if axis not in self.bound), None)
        self.at_fault = diagnosis.cause.tensor or (diagnosis.flaw.tensor if diagnosis.flaw else "")
        self.inputs = sorted(planned.reads, key=lambda buffer: (buffer.name != self.at_fault, buffer.name))
        self.itemsize = max(b.dtype.itemsize for b in (*self.inputs, planned.root.nest.tensor.buffer))
        self.loop_of_step = dict(self._loop_of_step())

    def _loop_of_step(self) -> Iterator[tuple[int, _LoopKey]]:
        """Yield the position of each loop step of this launch, with its loop (the inner one of a split)."""
        schedule = BaseSchedule(self.schedule.graph)
        for number, step in enumerate(self.steps):
            before, schedule = schedule, step.take(schedule)
            if step.name in ("split", "grid_stride", "bind", "unroll", "vectorize"):
                nest, loop = before.state.find(step.name, _arguments(step)["loop"])
                if step.name == "split":
                    loop = schedule.state.nests[nest.name].loops[nest.loops.index(loop) + 1]
                if nest.name in self.tensors:
                    yield number, (nest.name, loop.name)

    def _taken(self, *primitives: str) -> list[tuple[int, Step, _LoopKey]]:
        """This launch's steps of these primitives, each with its position and its loop."""
        steps = ((number, self.steps[number], loop) for number, loop in self.loop_of_step.items())
        return [(number, step, loop) for number, step, loop in steps if step.name in primitives]

    def _name(self, loop: LoopInfo) -> str:
        """The loop's label if that is unambiguous, or else its full name."""
        return loop.label if self.labels[loop.label] == 1 else loop.name

    def _fresh(self, *wanted: str) -> list[str]:
        """New loop labels, based on `wanted`, that are unique across all tensors."""
        nests = self.schedule.state.nests.values()
        return loop_names(wanted, [loop for nest in nests for loop in nest.loops])

    def _added(self, words: str, *steps: Step) -> Edit:
        return Edit(words, (*self.steps, *steps))

    def _replaced(self, words: str, changes: Mapping[int, Sequence[Step]], *added: Step) -> Edit:
        """An edit that puts `changes[n]` in place of step n, and then adds steps."""
        kept = (new for number, step in enumerate(self.steps) for new in changes.get(number, [step]))
        return Edit(words, (*kept, *added))

    def _split(self, loop: str, factor: int, label: str, axis: str | None = None) -> list[Step]:
        """The steps that split off an inner loop and, given an axis, bind it."""
        [inner] = self._fresh(label)
        return [split_step(loop, factor, inner), *([_bind(inner, axis)] if axis else [])]

    def bindings(self) -> Iterator[Edit]:
        """Spread serial loops over the GPU axes that are still free."""
        spatial = [loop for loop in self.loops if _is_free(loop) and not loop.is_reduction]
        reducing = [loop for loop in self.loops if _is_free(loop) and loop.is_reduction]
        block, thread = self.free_block_axis, next((a for a in THREAD_AXES if a not in self.bound), "")
        room = max(_THREADS // prod(self.launch.block), 2)
        if spatial and block and thread == THREAD_AXES[0]:
            outer, inner = self._fresh("block", "thread")
            names = list(map(self._name, spatial))
            fused = [make_step("fuse", *names, into=outer)] if names[1:] else []
            split = make_step("split", outer if fused else names[0], room, into=(outer, inner))
            words = f"Spread {_quoted(names)} over blocks of {room} threads"
            yield self._added(words, *fused, split, _bind(outer, block), _bind(inner, thread))
        blocks = [(n, step) for n, step, (tensor, _) in self._taken("bind") if tensor == self.root]
        for number, step in blocks[-1:] if thread == THREAD_AXES[0] and room == _THREADS else ():
            name = _arguments(step)["loop"]
            words = f"Give each block {room} iterations of {name!r}, one for each thread"
            yield self._replaced(words, {number: [*self._split(name, room, "thread", thread), step]})
        for loop in (*spatial[-1:], *reducing[-1:]) if thread else ():
            name = self._name(loop)
            if _is_at_most(loop, room):
                yield self._added(f"Bind {name!r} to {thread}", _bind(name, thread))
            else:
                steps = self._split(name, room, "thread", thread)
                yield self._added(f"Share {name!r} among {room} threads", *steps)
        for loop in (*spatial[:1], *reducing[:1]) if block else ():
            name = self._name(loop)
            if loop.is_reduction and not _is_at_most(loop, 2 * WARP):  # split-K
                steps = self._split(name, WARP, "term")
                yield self._added(f"Share {name!r} among blocks", *steps, _bind(name, block))
            else:
                yield self._added(f"Bind {name!r} to {block}", _bind(name, block))

    def swaps(self) -> Iterator[Edit]:
        """Bind another loop to threadIdx.x, which changes the elements that a warp accesses together."""
        binds = {loop: (n, step) for n, step, loop in self._taken("bind")}
        across = self.bound.get(THREAD_AXES[0])
        if across is None or (self.root, across.label) not in binds:
            return
        number, bind = binds[self.root, across.label]
        for loop in reversed(self.loops):
            name, old = self._name(loop), self._name(across)
            if loop is not across and (self.root, loop.label) in binds:
                other, its_bind = binds[self.root, loop.label]
                swapped = {number: [_with(bind, axis=loop.axis)], other: [_with(its_bind, axis=across.axis)]}
                yield self._replaced(f"Swap the axes of {old!r} and {name!r}", swapped)
            elif _is_free(loop):
                if _is_at_most(loop, _THREADS):
                    words = f"Bind {name!r} to {across.axis} in place of {old!r}"
                    added = [_bind(name, across.axis)]
                else:
                    words = f"Share {name!r} among the threads of a warp in place of {old!r}"
                    added = self._split(name, WARP, "thread", across.axis)
                # The loop that loses its threads goes to blocks, or becomes serial.
                if self.free_block_axis:
                    yield self._replaced(words, {number: [_with(bind, axis=self.free_block_axis)]}, *added)
                yield self._replaced(words, {number: []}, *added)

    def vectors(self) -> Iterator[Edit]:
        """Move more bytes in each access, and have more accesses in flight."""
        loops = [loop for loop in self.all_loops if loop.tensor in self.tensors]
        short = [loop for loop in reversed(loops) if _is_free(loop) and _is_at_most(loop, _MOST_UNROLLED)]
        for name in map(self._name, short[:1]):
            yield self._added(f"Vectorize {name!r}", make_step("vectorize", name))
        if not any(loop.kind is LoopKind.VECTORIZED for loop in self.loops):
            yield from self._lanes(WIDEST_ACCESS // self.itemsize)
        for number, step, (_, label) in self._taken("unroll")[-1:]:
            yield self._replaced(f"Vectorize {label!r}", {number: [replace(step, name="vectorize")]})
        for name in map(self._name, short[:2]):
            yield self._added(f"Unroll {name!r}", make_step("unroll", name))

    def _lanes(self, lanes: int) -> Iterator[Edit]:
        """Vectorize by splitting the loop that was split for threadIdx.x, or the innermost loop."""
        words = f"Give each thread a vector of {lanes} elements"
        across, [lane] = self.bound.get(THREAD_AXES[0]), self._fresh("lane")
        vectorize = make_step("vectorize", lane)
        if across:
            inside = [self._name(loop) for loop in self.loops[self.loops.index(across) + 1 :]]
            innermost = [make_step("reorder", *inside, lane)] if inside else []
            splits = [taken for taken in self._taken("split") if taken[2] == (self.root, across.label)]
            for number, step, _ in splits[-1:] or self._taken("grid_stride"):
                split = split_step(_arguments(step)["loop"], lanes, lane)
                yield self._replaced(words, {number: [split, vectorize, step]}, *innermost)
        if self.loops and _is_free(self.loops[-1]):
            yield self._added(words, split_step(self._name(self.loops[-1]), lanes, lane), vectorize)

    def launch_sizes(self) -> Iterator[Edit]:
        """Enlarge a tiny block to the usual size, and a small grid to one that fills the GPU."""
        launch = self.launch
        if (threads := prod(launch.block)) < 2 * WARP:
            across = {(self.root, loop.label) for loop in self.loops if loop.axis == THREAD_AXES[0]}
            yield from self._scaled(_THREADS // threads, across)
        for number, step, _ in self._taken("grid_stride") if launch.waves < 1 else ():
            new, old = round(launch.work.blocks / launch.waves), _arguments(step)["blocks"]
            yield self._replaced(f"Use {new} blocks, not {old}", {number: [_with(step, blocks=new)]})

    def larger(self) -> Iterator[Edit]:
        return chain(self._scaled(2), self._scaled(4))

    def smaller(self) -> Iterator[Edit]:
        return chain(self._scaled(1 / 2), self._scaled(1 / 4))

    def _scaled(self, scale: float, only: set[_LoopKey] | None = None) -> Iterator[Edit]:
        """Multiply one split factor or launch size by `scale`. Tensorized loops keep their sizes."""
        nests = self.schedule.state.nests.values()
        fixed = {(nest.name, key.name) for nest in nests for key in nest.tensorized}
        for number, step, loop in self._taken("split", "grid_stride"):
            if loop in fixed or (only is not None and loop not in only):
                continue
            given, is_split = _arguments(step), step.name == "split"
            for option in ("factor",) if is_split else ("blocks", "threads"):
                if new := int((old := given[option]) * scale):
                    words = f"Split {given['loop']!r} by {new}" if is_split else f"Use {new} {option}"
                    yield self._replaced(f"{words}, not {old}", {number: [_with(step, **{option: new})]})

    def _stagings(self) -> list[tuple[int, Step, dict[str, Any]]]:
        """This launch's `stage` steps with their positions and arguments, the tensor at fault first."""
        stages = [(n, step, _arguments(step)) for n, step in enumerate(self.steps) if step.name == "stage"]
        state = self.schedule.state  # `scatter` records its private copies as stagings too
        stagings = (s for s in state.stagings if not (s.is_result and s.tensor in state.bases))
        here = compress(stages, (staging.level.tensor in self.tensors for staging in stagings))
        return sorted(here, key=lambda stage: stage[2]["tensor"] != self.at_fault)

    def layouts(self) -> Iterator[Edit]:
        """Pad or swizzle a shared tile, to remove bank conflicts."""
        if not self.launch.bank_conflicts:
            return
        for number, step, given in self._stagings():
            if given["scope"] == "shared":
                tile = f"the shared tile of {given['tensor']!r}"
                itemsize = self.schedule.state.buffer("stage", given["tensor"]).dtype.itemsize
                for pad in dict.fromkeys([max(4 // itemsize, 1), WIDEST_ACCESS // itemsize]):
                    padded = _with(step, pad=pad, **({"swizzle": False} if given.get("swizzle") else {}))
                    yield self._replaced(f"Pad the rows of {tile} by {pad}", {number: [padded]})
                swizzled = _with(step, swizzle=True, **({"pad": 0} if given.get("pad") else {}))
                yield self._replaced(f"Swizzle {tile}", {number: [swizzled]})

    def buffers(self) -> Iterator[Edit]:
        """Add or remove a software pipeline stage, or stop staging a tensor."""
        shared = {number: given for number, _, given in self._stagings() if given["scope"] == "shared"}
        tiles = {number: given for number, given in shared.items() if given["tensor"] not in self.tensors}
        old = max((given.get("buffers", 1) for given in tiles.values()), default=0)
        names = _quoted(given["tensor"] for given in tiles.values())
        for new in filter(None, (old + 1, old - 1) if tiles else ()):
            changes = {number: [_with(self.steps[number], buffers=new)] for number in tiles}
            yield self._replaced(f"Stage {names} with buffers={new}", changes)
        for number, _, given in self._stagings():
            yield self._replaced(f"Do not stage {given['tensor']!r} in {given['scope']} memory", {number: []})

    def tiles(self) -> Iterator[Edit]:
        """Stage tiles in shared memory, and a reduction's accumulators in registers."""
        staged = {(staging.tensor, str(staging.scope)) for staging in self.schedule.state.stagings}
        names = [read.name for read in self.inputs if (read.name, "shared") not in staged and read.shape]
        blocks = self._block_loops(self.root)
        threads = [loop for loop in self.loops if loop.axis in THREAD_AXES]
        reducing = [loop for loop in self.loops if loop.is_reduction and not loop.axis]

        def staging(tensors: Sequence[str], at: str, *first: Step, **options: Any) -> Edit:
            stages = (make_step("stage", tensor, "shared", at=at, **options) for tensor in tensors)
            return self._added(f"Stage {_quoted(tensors)} in shared memory at {at!r}", *first, *stages)

        if names and threads and (reducing or self.at_fault):
            if reducing[1:]:
                yield staging(names, self._name(reducing[0]))
            elif reducing and _is_free(reducing[0]):
                outer = self._name(reducing[0])
                yield staging(names, outer, *self._split(outer, WARP, "term"))
            for at in map(self._name, blocks[-1:]):
                yield staging(names[:1], at, pad=1)
                yield staging(names[:1], at)
        for at in map(self._name, blocks[-1:] if self.at_fault == self.root else ()):
            yield staging([self.root], at, pad=1)
        for at in map(self._name, threads[-1:] if reducing else ()):
            words = f"Keep the sums of {self.root!r} in registers"
            yield self._added(words, make_step("stage", self.root, "local", at=at))

    def private_copies(self) -> Iterator[Edit]:
        """Make a scatter's atomics in a block's own copy of the cells, or spread them over more copies."""
        tensor, ways = self.schedule.state.nests[self.root].tensor, self._scatters()
        if not is_update(tensor):
            return
        for number, step in ways:
            given = _arguments(step)
            for copies in (
                n for n in (WARP, 8, 2) if given["way"] == "shared" and n > given.get("copies", 1)
            ):
                words = f"Keep {copies} copies of {self.root!r}, so that a warp's threads seldom meet"
                yield self._replaced(words, {number: [_with(step, copies=copies)]})
            if given["way"] == "shared":
                return
        # A block clears its copy and adds it in, which pays only if the blocks are few.
        turns = self.launch.work.blocks // (_PRIVATE_BLOCKS * self.launch.work.target.multiprocessors)
        binds = {loop: (number, step) for number, step, loop in self._taken("bind")}
        for loop in self._block_loops(self.root)[-1:]:
            changes: dict[int, list[Step]] = {number: [] for number, _ in ways}
            words = f"Give each block its own copy of {self.root!r} in shared memory"
            if turns > 1 and (self.root, loop.label) in binds:
                number, bind = binds[self.root, loop.label]
                changes[number] = [*self._split(_arguments(bind)["loop"], turns, "turn"), bind]
                words += f", and {turns} times the updates"
            for options in ({}, {"copies": 8}):
                private = make_step("scatter", self.root, "shared", at=self._name(loop), **options)
                yield self._replaced(words, changes, private)

    def _scatters(self) -> list[tuple[int, Step]]:
        """The `scatter` steps of this launch's tensor, with their positions."""
        steps = [(number, step) for number, step in enumerate(self.steps) if step.name == "scatter"]
        return [(number, step) for number, step in steps if _arguments(step)["tensor"] == self.root]

    def fusions(self) -> Iterator[Edit]:
        """Fuse a producer into its consumer, with `inline` or `compute_at`, to save a launch."""
        state = self.schedule.state
        bodies = dict(zip(state.nests, state.expanded([nest.tensor.body for nest in state.nests.values()])))
        readers = {buffer.name: name for name, body in bodies.items() for buffer in body.buffers}  # the last
        producers = [name for name in state.nests if name in readers and name not in state.attached]
        maps = [name for name in producers if not state.nests[name].reduction_axes]
        if maps[1:]:
            words = f"Inline {_quoted(maps)}, which saves their launches"
            yield self._added(words, *(make_step("inline", name) for name in maps))
        for name in reversed(producers):
            yield self._added(f"Inline {name!r}, which saves a launch", make_step("inline", name))
            own = {label for loop in self._block_loops(name) for label in (loop.name, self._name(loop))}
            binds = [n for n, s in enumerate(self.steps) if s.name == "bind" and _arguments(s)["loop"] in own]
            for at in map(self._name, self._block_loops(readers[name])[-1:]):
                words = f"Compute {name!r} at {at!r}, which saves a launch"
                yield self._replaced(words, dict.fromkeys(binds, ()), make_step("compute_at", name, at))

    def _block_loops(self, tensor: str) -> list[LoopInfo]:
        return [loop for loop in self.all_loops if loop.tensor == tensor and loop.axis in BLOCK_AXES]


_P = _EditProposer
# All kinds of edit, the most useful first, and for each cause the kinds to try before the others.
_KINDS = [_P.launch_sizes, _P.bindings, _P.fusions, _P.layouts, _P.vectors]
_KINDS += [_P.larger, _P.smaller, _P.swaps, _P.tiles, _P.buffers, _P.private_copies]
_CURES = {
    "few blocks": [_P.launch_sizes, _P.bindings, _P.smaller],
    "few threads": [_P.launch_sizes, _P.bindings, _P.larger],
    "short blocks": [_P.larger, _P.vectors],
    "sectors": [_P.swaps, _P.vectors, _P.tiles],
    "conflicts": [_P.layouts, _P.private_copies],
    "atomics": [_P.private_copies],
    "uneven": [_P.bindings, _P.swaps, _P.larger],
    "spills": [_P.smaller],
    "occupancy": [_P.smaller, _P.buffers],
    "in flight": [_P.vectors, _P.buffers],
    "instructions": [_P.vectors, _P.larger],
    "barriers": [_P.larger, _P.buffers],
    "shared": [_P.larger],
    "reuse": [_P.tiles, _P.larger],
    "launches": [_P.fusions],
}


def _interleaved(sources: Iterable[Iterator[Edit]]) -> Iterator[Edit]:
    return filter(None, chain.from_iterable(zip_longest(*sources)))


def edits_for(schedule: BaseSchedule, profile: Profile) -> Iterator[Edit]:
    """Yield edits, the likeliest first. Kinds are interleaved, so that the first few edits differ in kind."""
    proposer, cures = _EditProposer(schedule, profile), _CURES.get(profile.diagnosis.cause.kind, [])
    others = [kind for kind in _KINDS if kind not in cures]
    return _interleaved(_interleaved(kind(proposer) for kind in kinds) for kinds in (cures, others))
