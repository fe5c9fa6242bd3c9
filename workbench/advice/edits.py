"""Small edits of a schedule that may cure what its profile shows. None is trusted until it is predicted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from workbench.cost_model import Profile
from workbench.ir import LoopKind
from workbench.schedule import LoopInfo, Plan
from workbench.schedule.loop_nest import loop_names
from workbench.schedule.lowering.launches import plan_launches
from workbench.schedule.steps import PRIMITIVES, Step
from workbench.targets import BLOCK_AXES, THREAD_AXES, WARP, WIDEST_ACCESS
from workbench.wording import listed

_THREADS = 256  # in a block that an edit makes
_MOST_UNROLLED = 64


class Edit(NamedTuple):
    words: str
    steps: tuple[Step, ...]  # the whole schedule after it


def _step(name: str, *args: Any, **options: Any) -> Step:
    return Step(name, args, tuple(options.items()))


def _arguments(step: Step) -> dict[str, Any]:
    return PRIMITIVES[step.name].bind(None, *step.args, **dict(step.options)).arguments


def _with(step: Step, **changed: Any) -> Step:
    """The step with other arguments, each where the user wrote it."""
    names = list(PRIMITIVES[step.name].parameters)[1:]
    args = tuple([changed.pop(name, value) for name, value in zip(names, step.args)])
    return Step(step.name, args, tuple((dict(step.options) | changed).items()))


def _is_free(loop: LoopInfo) -> bool:
    return not loop.axis and loop.kind is LoopKind.SERIAL and loop.extent != 1


def _is_at_most(loop: LoopInfo, extent: int) -> bool:
    return isinstance(loop.extent, int) and loop.extent <= extent


class _Editor:
    """Each public method gives the edits of one kind, for the launch that the verdict is about."""

    def __init__(self, plan: Plan, profile: Profile) -> None:
        self.plan, self.steps, self.diagnosis = plan, plan.steps, profile.diagnosis
        launch = plan_launches(plan.state, set(plan.state.names))[self.diagnosis.launch.index]
        self.root = launch.root.nest.name
        self.tensors = {self.root, *launch.attached}
        self.all_loops = plan.loops
        self.loops = [loop for loop in self.all_loops if loop.tensor == self.root]
        self.labels = Counter(loop.label for loop in self.all_loops)
        self.bound = {loop.axis: loop for loop in self.loops if loop.axis}
        flaw = self.diagnosis.flaw
        self.at_fault = at_fault = self.diagnosis.cause.tensor or (flaw.tensor if flaw else "")
        self.inputs = sorted(launch.reads, key=lambda buffer: (buffer.name != at_fault, buffer.name))
        self.itemsize = max(each.dtype.itemsize for each in (*self.inputs, launch.root.nest.tensor.buffer))
        self.subjects = dict(self._subjects())

    def _subjects(self) -> Iterator[tuple[int, tuple[str, str]]]:
        """For each step that makes or marks a loop of this launch, the tensor and that loop's label."""
        plan = Plan(self.plan.graph)
        for number, step in enumerate(self.steps):
            before, plan = plan, step.take(plan)
            if step.name in ("split", "grid_stride", "bind", "unroll", "vectorize"):
                nest, loop = before.state.find(step.name, _arguments(step)["loop"])
                if step.name == "split":
                    loop = plan.state.nests[nest.name].loops[nest.loops.index(loop) + 1]
                if nest.name in self.tensors:
                    yield number, (nest.name, loop.name)

    def _taken(self, *names: str) -> Iterator[tuple[int, Step, tuple[str, str]]]:
        return ((n, self.steps[n], loop) for n, loop in self.subjects.items() if self.steps[n].name in names)

    def _name(self, loop: LoopInfo) -> str:
        return loop.label if self.labels[loop.label] == 1 else loop.name

    def _fresh(self, *wanted: str) -> list[str]:
        """Labels that no loop of any tensor has, so that they need no tensor's name before them."""
        return loop_names(wanted, [loop for nest in self.plan.state.nests.values() for loop in nest.loops])

    def _added(self, words: str, *steps: Step) -> Edit:
        return Edit(words, (*self.steps, *steps))

    def _replaced(self, words: str, changes: dict[int, Sequence[Step]], *added: Step) -> Edit:
        kept = (new for number, step in enumerate(self.steps) for new in changes.get(number, [step]))
        return Edit(words, (*kept, *added))

    def _peeled(self, loop: LoopInfo, factor: int, label: str) -> tuple[Step, str]:
        [inner] = self._fresh(label)
        return _step("split", self._name(loop), factor, into=(loop.label, inner)), inner

    def bindings(self) -> Iterator[Edit]:
        """Spread serial loops over the GPU axes that are still free."""
        spatial = [loop for loop in self.loops if _is_free(loop) and not loop.is_reduction]
        reducing = [loop for loop in self.loops if _is_free(loop) and loop.is_reduction]
        block = next((axis for axis in BLOCK_AXES if axis not in self.bound), None)
        thread = next((axis for axis in THREAD_AXES if axis not in self.bound), None)
        room = max(_THREADS // self.diagnosis.launch.sample.launch.threads, 2)
        if spatial and block and thread == THREAD_AXES[0]:
            outer, inner = self._fresh("block", "thread")
            names = list(map(self._name, spatial))
            fused = [_step("fuse", *names, into=outer)] if names[1:] else []
            yield self._added(
                f"Spread {listed(list(map(repr, names)))} over blocks of {room} threads",
                *fused,
                _step("split", outer if fused else names[0], room, into=(outer, inner)),
                _step("bind", outer, block),
                _step("bind", inner, thread),
            )
        blocks = [(n, step) for n, step, (tensor, _) in self._taken("bind") if tensor == self.root]
        for number, step in blocks[-1:] if thread == THREAD_AXES[0] and room == _THREADS else ():
            name, [inner] = _arguments(step)["loop"], self._fresh("thread")
            split = _step("split", name, room, into=(name.rpartition(".")[2], inner))
            words = f"Give each block {room} iterations of {name!r}, one for each thread"
            yield self._replaced(words, {number: [split, _step("bind", inner, thread), step]})
        for loop in (*spatial[-1:], *reducing[-1:]) if thread else ():
            name = self._name(loop)
            if _is_at_most(loop, room):
                yield self._added(f"Bind {name!r} to {thread}", _step("bind", name, thread))
            else:
                split, inner = self._peeled(loop, room, "thread")
                yield self._added(f"Share {name!r} among {room} threads", split, _step("bind", inner, thread))
        for loop in (*spatial[:1], *reducing[:1]) if block else ():
            name = self._name(loop)
            if loop.is_reduction and not _is_at_most(loop, 2 * WARP):
                split, _ = self._peeled(loop, WARP, "term")
                yield self._added(f"Share {name!r} among blocks", split, _step("bind", name, block))
            else:
                yield self._added(f"Bind {name!r} to {block}", _step("bind", name, block))

    def swaps(self) -> Iterator[Edit]:
        """Put another loop across the threads of a warp."""
        binds = {loop: (n, step) for n, step, loop in self._taken("bind")}
        across = self.bound.get(THREAD_AXES[0])
        if across is None or (self.root, across.label) not in binds:
            return
        number, bind = binds[self.root, across.label]
        for loop in reversed(self.loops):
            name, old = self._name(loop), self._name(across)
            words = f"Bind {name!r} to {across.axis} in place of {old!r}"
            if loop is not across and (self.root, loop.label) in binds:
                other, its_bind = binds[self.root, loop.label]
                swapped: dict[int, Sequence[Step]] = {
                    number: [_with(bind, axis=loop.axis)],
                    other: [_with(its_bind, axis=across.axis)],
                }
                yield self._replaced(f"Swap the axes of {old!r} and {name!r}", swapped)
            elif _is_free(loop):
                # The loop that loses its threads goes to blocks, or becomes serial.
                block = next((axis for axis in BLOCK_AXES if axis not in self.bound), None)
                split, inner = self._peeled(loop, WARP, "thread")
                short = _is_at_most(loop, _THREADS)
                added = (
                    [_step("bind", name, across.axis)]
                    if short
                    else [split, _step("bind", inner, across.axis)]
                )
                words = words if short else f"Share {name!r} among the threads of a warp in place of {old!r}"
                if block:
                    yield self._replaced(words, {number: [_with(bind, axis=block)]}, *added)
                yield self._replaced(words, {number: []}, *added)

    def vectors(self) -> Iterator[Edit]:
        """Move more bytes in each access, and have more accesses in flight."""
        loops = [loop for loop in self.all_loops if loop.tensor in self.tensors]
        short = [loop for loop in reversed(loops) if _is_free(loop) and _is_at_most(loop, _MOST_UNROLLED)]
        for name in map(self._name, short[:1]):
            yield self._added(f"Vectorize {name!r}", _step("vectorize", name))
        if not any(loop.kind is LoopKind.VECTORIZED for loop in self.loops):
            yield from self._lanes(WIDEST_ACCESS // self.itemsize)
        for number, step, (_, label) in list(self._taken("unroll"))[-1:]:
            yield self._replaced(f"Vectorize {label!r}", {number: [replace(step, name="vectorize")]})
        for name in map(self._name, short[:2]):
            yield self._added(f"Unroll {name!r}", _step("unroll", name))

    def _lanes(self, lanes: int) -> Iterator[Edit]:
        """Split a vector off the loop that the threads' loop was split from, or off the innermost one."""
        words = f"Give each thread a vector of {lanes} elements"
        across, [lane] = self.bound.get(THREAD_AXES[0]), self._fresh("lane")
        vectorize = _step("vectorize", lane)
        if across:
            inside = [self._name(loop) for loop in self.loops[self.loops.index(across) + 1 :]]
            innermost = [_step("reorder", *inside, lane)] if inside else []
            makers = [
                (n, step) for n, step, loop in self._taken("split") if loop == (self.root, across.label)
            ]
            for number, step in makers[-1:] or [(n, step) for n, step, _ in self._taken("grid_stride")]:
                name = _arguments(step)["loop"]
                split = _step("split", name, lanes, into=(name.rpartition(".")[2], lane))
                yield self._replaced(words, {number: [split, vectorize, step]}, *innermost)
        if self.loops and _is_free(self.loops[-1]):
            yield self._added(words, self._peeled(self.loops[-1], lanes, "lane")[0], vectorize)

    def launch_sizes(self) -> Iterator[Edit]:
        """Go straight to a usual block, and to a grid that fills the GPU."""
        launch = self.diagnosis.launch
        if (threads := launch.sample.launch.threads) < 2 * WARP:
            across = {(self.root, loop.label) for loop in self.loops if loop.axis == THREAD_AXES[0]}
            yield from self._scaled(_THREADS // threads, across)
        for number, step, _ in self._taken("grid_stride") if launch.waves < 1 else ():
            new, old = round(launch.work.blocks / launch.waves), _arguments(step)["blocks"]
            yield self._replaced(f"Use {new} blocks, not {old}", {number: [_with(step, blocks=new)]})

    def larger(self) -> Iterator[Edit]:
        return chain(self._scaled(2), self._scaled(4))

    def smaller(self) -> Iterator[Edit]:
        return chain(self._scaled(1 / 2), self._scaled(1 / 4))

    def _scaled(self, scale: float, only: set[tuple[str, str]] | None = None) -> Iterator[Edit]:
        fixed = {(name, key[0]) for name, nest in self.plan.state.nests.items() for key in nest.tensorized}
        for number, step, loop in self._taken("split", "grid_stride"):
            if loop in fixed or (only is not None and loop not in only):
                continue
            given = _arguments(step)
            for option in ("factor",) if step.name == "split" else ("blocks", "threads"):
                if new := int((old := given[option]) * scale):
                    what = (
                        f"Split {given['loop']!r} by {new}" if option == "factor" else f"Use {new} {option}"
                    )
                    yield self._replaced(f"{what}, not {old}", {number: [_with(step, **{option: new})]})

    def _stagings(self) -> list[tuple[int, Step, dict[str, Any]]]:
        """This launch's, with the tensor at fault first."""
        found = [(n, step, _arguments(step)) for n, step in enumerate(self.steps) if step.name == "stage"]
        here = [
            each for each, kept in zip(found, self.plan.state.stagings) if kept.site.tensor in self.tensors
        ]
        return sorted(here, key=lambda each: each[2]["tensor"] != self.at_fault)

    def layouts(self) -> Iterator[Edit]:
        """Move a shared tile's rows to other banks."""
        if not self.diagnosis.launch.bank_conflicts:
            return
        for number, step, given in self._stagings():
            if given["scope"] == "shared":
                tile = f"the shared tile of {given['tensor']!r}"
                itemsize = self.plan.state.buffer("stage", given["tensor"]).dtype.itemsize
                for pad in dict.fromkeys([max(4 // itemsize, 1), WIDEST_ACCESS // itemsize]):
                    padded = _with(step, pad=pad, **({"swizzle": False} if given.get("swizzle") else {}))
                    yield self._replaced(f"Pad the rows of {tile} by {pad}", {number: [padded]})
                swizzled = _with(step, swizzle=True, **({"pad": 0} if given.get("pad") else {}))
                yield self._replaced(f"Swizzle {tile}", {number: [swizzled]})

    def buffers(self) -> Iterator[Edit]:
        """Copy the next tiles while these are in use, or take less shared memory."""
        tiles = [each for each in self._stagings() if each[2]["scope"] == "shared"]
        tiles = [each for each in tiles if each[2]["tensor"] not in self.tensors]
        old = max((given.get("buffers", 1) for _, _, given in tiles), default=0)
        names = listed([repr(given["tensor"]) for _, _, given in tiles])
        for new in filter(None, (old + 1, old - 1) if tiles else ()):
            changes: dict[int, Sequence[Step]] = {n: [_with(step, buffers=new)] for n, step, _ in tiles}
            yield self._replaced(f"Stage {names} with buffers={new}", changes)
        for number, _, given in self._stagings():
            yield self._replaced(f"Do not stage {given['tensor']!r} in {given['scope']} memory", {number: []})

    def tiles(self) -> Iterator[Edit]:
        """Keep inputs in shared memory, and the sums in registers."""
        staged = {(each.tensor, str(each.scope)) for each in self.plan.state.stagings}
        names = [each.name for each in self.inputs if (each.name, "shared") not in staged and each.shape]
        blocks = [loop for loop in self.loops if loop.axis in BLOCK_AXES]
        threads = [loop for loop in self.loops if loop.axis in THREAD_AXES]
        reducing = [loop for loop in self.loops if loop.is_reduction and not loop.axis]

        def staging(tensors: Sequence[str], at: str, *first: Step, **options: Any) -> Edit:
            words = f"Stage {listed(list(map(repr, tensors)))} in shared memory at {at!r}"
            return self._added(
                words, *first, *(_step("stage", t, "shared", at=at, **options) for t in tensors)
            )

        if names and threads and (reducing or self.at_fault):
            if reducing[1:]:
                yield staging(names, self._name(reducing[0]))
            elif reducing and _is_free(reducing[0]):
                yield staging(names, self._name(reducing[0]), self._peeled(reducing[0], WARP, "term")[0])
            for at in map(self._name, blocks[-1:]):
                yield staging(names[:1], at, pad=1)
                yield staging(names[:1], at)
        for at in map(self._name, blocks[-1:] if self.at_fault == self.root else ()):
            yield staging([self.root], at, pad=1)
        for at in map(self._name, threads[-1:] if reducing else ()):
            words = f"Keep the sums of {self.root!r} in registers"
            yield self._added(words, _step("stage", self.root, "local", at=at))

    def fusions(self) -> Iterator[Edit]:
        """Compute a tensor where it is read, and not in a launch of its own."""
        state = self.plan.state
        bodies = dict(zip(state.nests, state.expanded([nest.tensor.body for nest in state.nests.values()])))
        readers = {buffer.name: name for name, body in bodies.items() for buffer in body.buffers}  # the last
        producers = [name for name in state.nests if name in readers and name not in state.attached]
        maps = [name for name in producers if not state.nests[name].reduction_axes]
        if maps[1:]:
            words = f"Inline {listed(list(map(repr, maps)))}, which saves their launches"
            yield self._added(words, *(_step("inline", name) for name in maps))
        for name in reversed(producers):
            yield self._added(f"Inline {name!r}, which saves a launch", _step("inline", name))
            hosts = [
                loop for loop in self.all_loops if loop.tensor == readers[name] and loop.axis in BLOCK_AXES
            ]
            unbound: dict[int, Sequence[Step]] = {
                number: [] for number, step in enumerate(self.steps) if self._binds_blocks(step, name)
            }
            for at in map(self._name, hosts[-1:]):
                words = f"Compute {name!r} at {at!r}, which saves a launch"
                yield self._replaced(words, unbound, _step("compute_at", name, at))

    def _binds_blocks(self, step: Step, tensor: str) -> bool:
        given = _arguments(step)
        loops = [loop for loop in self.all_loops if loop.tensor == tensor and loop.axis in BLOCK_AXES]
        return step.name == "bind" and any(given["loop"] in (loop.name, self._name(loop)) for loop in loops)


_Kind = Callable[[_Editor], Iterator[Edit]]
_E = _Editor
_KINDS = (
    _E.launch_sizes,
    _E.bindings,
    _E.fusions,
    _E.layouts,
    _E.vectors,
    _E.larger,
    _E.smaller,
    _E.swaps,
    _E.tiles,
    _E.buffers,
)
# For each cause, the kinds of edit to try before the others.
_CURES: dict[str, tuple[_Kind, ...]] = {
    "few blocks": (_E.launch_sizes, _E.bindings, _E.smaller),
    "few threads": (_E.launch_sizes, _E.bindings, _E.larger),
    "short blocks": (_E.larger, _E.vectors),
    "sectors": (_E.swaps, _E.vectors, _E.tiles),
    "conflicts": (_E.layouts,),
    "spills": (_E.smaller,),
    "occupancy": (_E.smaller, _E.buffers),
    "in flight": (_E.vectors, _E.buffers),
    "instructions": (_E.vectors, _E.larger),
    "barriers": (_E.larger, _E.buffers),
    "shared": (_E.larger,),
    "reuse": (_E.tiles, _E.larger),
    "launches": (_E.fusions,),
}


def edits_for(plan: Plan, profile: Profile) -> Iterator[Edit]:
    """The likeliest first. Kinds take turns, so that the first few edits are of several kinds."""
    editor, cures = _Editor(plan, profile), _CURES.get(profile.diagnosis.cause.kind, ())

    def in_turns(kinds: Sequence[_Kind]) -> Iterator[Edit]:
        return filter(None, chain.from_iterable(zip_longest(*(kind(editor) for kind in kinds))))

    others = in_turns([kind for kind in _KINDS if kind not in cures])
    return filter(None, chain.from_iterable(zip_longest(in_turns(cures), others)))
