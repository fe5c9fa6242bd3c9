"""Which tensors run together in one launch, and in what order the launches run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter

from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir import (
    INDEX,
    INT64,
    ONE,
    Body,
    Buffer,
    Expr,
    Store,
    Var,
    all_of,
    guarded,
    loads,
    uses,
    variable,
)
from workbench.ir.names import claim_name, fresh_name
from workbench.schedule.loop_nest import Nest
from workbench.schedule.reductions import Fold, folds_of
from workbench.schedule.state import Site, State
from workbench.targets import BLOCK_AXES, WARP


@dataclass(frozen=True, slots=True, eq=False)
class Work:
    """What one nest computes, with inlined tensors put in."""

    nest: Nest
    folds: tuple[Fold, ...]
    value: Expr
    # Stores of fused outputs. A producer may compute a cell twice or never; its consumer meets each once.
    with_each_term: Body = ()
    with_each_result: Body = ()
    partials: tuple[tuple[Buffer, ...], ...] = ()  # for each fold, where blocks leave their parts of it
    parts_first: bool = True  # whether the part is a partial buffer's first index, or its last

    @property
    def reads(self) -> frozenset[Buffer]:
        return self.value.buffers.union(*(value.buffers for fold in self.folds for value in fold.values))


@dataclass(slots=True, eq=False)
class Launch:
    root: Work
    attached: dict[str, Work] = field(default_factory=dict)
    also_writes: set[Buffer] = field(default_factory=set)
    folds_parts: bool = False  # then its loops are ours, and nothing that the user staged applies

    @property
    def reads(self) -> set[Buffer]:
        """What other launches, or the caller, must provide."""
        extra = (*self.root.with_each_term, *self.root.with_each_result)
        found = {use.element.buffer for use in uses(extra) if not use.writes}
        found = found.union(self.root.reads, *(work.reads for work in self.attached.values()))
        return found - {work.nest.tensor.buffer for work in self.attached.values()}

    @property
    def writes(self) -> set[Buffer]:
        partials = {buffer for parts in self.root.partials for buffer in parts}
        return (partials or {self.root.nest.tensor.buffer}) | self.also_writes


def works_of(state: State, nests: list[Nest]) -> dict[str, Work]:
    parts = [folds_of(nest.tensor.body) for nest in nests]
    roots = [
        root for folds, value in parts for root in (value, *(part for fold in folds for part in fold.values))
    ]
    new = dict(zip(roots, state.expanded(roots)))
    return {
        nest.name: Work(
            nest, tuple(replace(f, values=tuple(map(new.__getitem__, f.values))) for f in folds), new[value]
        )
        for nest, (folds, value) in zip(nests, parts)
    }


def plan_launches(state: State, names: set[str]) -> list[Launch]:
    loose = [nest for nest in state.inlined.values() if nest.tensor.buffer in state.graph.outputs]
    works = works_of(state, [*state.nests.values(), *loose])
    launches = {name: Launch(works[name]) for name in state.nests if name not in state.attached}
    home = {name: _root_of(state, name) for name in state.nests}
    for name in state.nests:
        if name in state.attached:
            launches[home[name]].attached[name] = works[name]

    order = {name: place for place, name in enumerate(state.nests)}
    alone = []  # fused outputs that no consumer can write, and then the fused tensors that those read
    for output in state.graph.outputs:
        name = output.name
        if name in state.inlined:
            takers = sorted(
                launches.values(), key=lambda each: output not in each.root.nest.tensor.body.buffers
            )
            if not any(_write_too(launch, output, None, state) for launch in takers):
                alone.append(name)
        elif name in state.attached:
            site, root = state.attached[name], home[name]
            readers = [home[each] for each in state.nests if output in works[each].reads]
            needed_sooner = any(order[reader] < order[root] for reader in readers)
            if site.tensor != root or needed_sooner or not _write_too(launches[root], output, site, state):
                alone.append(name)
    for name in alone:
        if name not in launches:
            inside = [each for each in state.attached if each != name == _root_of(state, each, name)]
            launches[name] = Launch(works[name], {each: works[each] for each in inside})
            alone += sorted(each.name for each in launches[name].reads if each.name in state.attached)

    for launch in launches.values():
        needed = launch.root.reads.union(*(work.reads for work in launch.attached.values()))
        for name, work in launch.attached.items():
            if work.nest.tensor.buffer not in needed and not launch.also_writes:
                raise state.unread(name)
    return _in_order(
        state, [part for launch in launches.values() for part in _across_blocks(state, launch, names)]
    )


def _root_of(state: State, name: str, stop: str = "") -> str:
    while name in state.attached and name != stop:
        name = state.attached[name].tensor
    return name


def _write_too(launch: Launch, output: Buffer, site: Site | None, state: State) -> bool:
    """Have the root store a fused output, if its loops meet each of the output's cells."""
    root, nest = launch.root, launch.root.nest
    readers = [nest.tensor.body, root.value, *(value for fold in root.folds for value in fold.values)]
    candidates = [load.indices for value in readers for load in loads(value) if load.buffer is output]
    remaining = iter(nest.axes)
    candidates.append(
        tuple(next((axis for axis in remaining if axis.stop is size), ONE) for size in output.shape)
    )

    for indices in candidates:
        own = [axis for axis in nest.axes if axis in indices]
        if len(own) != len(indices) or any(
            getattr(i, "stop", None) is not n for i, n in zip(indices, output.shape)
        ):
            continue
        reduction_loops = [loop for loop in nest.loops if loop.is_reduction]
        with_term = not set(own).isdisjoint(nest.reduction_axes) or any(
            loop.axis in BLOCK_AXES or (site and site.key == loop.key) for loop in reduction_loops
        )
        others = [axis for axis in (nest.axes if with_term else nest.tensor.axes) if axis not in own]
        if any(axis.stop is None or bounds(axis.stop)[0] < 1 for axis in others) or (
            with_term and nest.tensorized
        ):
            continue
        [value] = state.expanded([output[indices]])
        store = guarded(all_of(axis.equals(0) for axis in others), (Store(output[indices], value),))
        if with_term:
            launch.root = replace(root, with_each_term=root.with_each_term + store)
        else:
            launch.root = replace(root, with_each_result=root.with_each_result + store)
        launch.also_writes.add(output)
        return True
    return False


def _across_blocks(state: State, launch: Launch, names: set[str]) -> list[Launch]:
    """Blocks that share a reduction each store their part, and a second launch folds the parts.

    Atomics would save that launch, but the order of their additions, and so the result, would vary.
    """
    root, tensor = launch.root, launch.root.nest.tensor
    shared = [loop for loop in root.nest.loops if loop.is_reduction and loop.axis in BLOCK_AXES]
    if not shared:
        return [launch]
    for name, work in launch.attached.items():
        if work.nest.tensor.buffer in root.value.buffers:
            reason = f"{shared[0].name!r} is bound to blocks, so a later launch finishes {root.nest.name!r}"
            raise state.misplaced(name, reason, "inline it, or let it run as a launch of its own")
    extents = root.nest.extents
    count = simplify(reduce(Expr.__mul__, [extents[loop.key] for loop in shared]))
    results = bounds(reduce(Expr.__mul__, (ONE, *tensor.buffer.shape)))[1]
    parts_first = results >= WARP  # whichever of the two is long enough to fill a warp lies contiguous
    part = variable(
        fresh_name("part", [axis.name for axis in tensor.axes]), 0, count, f"{tensor.buffer.name}[]"
    )
    axes: tuple[Var, ...] = (part, *tensor.axes) if parts_first else (*tensor.axes, part)
    shape = (count, *tensor.buffer.shape) if parts_first else (*tensor.buffer.shape, count)

    def partial(value: Expr) -> Buffer:
        name = claim_name(f"{tensor.buffer.name}_parts", names)
        return Buffer(name, INT64 if value.dtype is INDEX else value.dtype, shape)

    partials = tuple(tuple(map(partial, fold.values)) for fold in root.folds)
    folds = tuple(
        replace(
            fold, values=tuple(buffer[axes].astype(old.dtype) for buffer, old in zip(buffers, fold.values))
        )
        for fold, buffers in zip(root.folds, partials)
    )
    launch.root = replace(root, value=ONE, partials=partials, parts_first=parts_first)
    nest = _folding_nest(
        Nest.plain(Computed(tensor.buffer, tensor.axes, root.value), [part]), parts_first, count
    )
    return [launch, Launch(Work(nest, folds, root.value), folds_parts=True)]


def _folding_nest(nest: Nest, parts_first: bool, count: Expr) -> Nest:
    if spatial := nest.loops[:-1]:
        nest = nest.fuse(spatial, "result")
        if parts_first:
            nest = nest.split(nest.loops[0], WARP, ("block", "column"))
            nest = nest.marked(nest.loops[1], axis="threadIdx.x")
        nest = nest.marked(nest.loops[0], axis="blockIdx.x")
    most = 16 if parts_first else 512
    threads = 1 << (int(max(min(bounds(count)[1], most), 1)) - 1).bit_length()
    nest = nest.split(nest.loops[-1], threads, ("round", "part"))
    return nest.marked(nest.loops[-1], axis="threadIdx.y" if parts_first else "threadIdx.x")


def _in_order(state: State, launches: list[Launch]) -> list[Launch]:
    writer = {buffer: launch for launch in launches for buffer in launch.writes}
    sorter: TopologicalSorter[Launch] = TopologicalSorter()
    for launch in launches:
        sorter.add(launch)
    for launch in launches:
        needed = sorted(map(state.original, launch.reads), key=lambda buffer: buffer.name)
        sorter.add(launch, *(writer[buffer] for buffer in needed if buffer in writer))
    try:
        return list(sorter.static_order())
    except CycleError as cycle:
        culprit = " and ".join(dict.fromkeys(repr(launch.root.nest.name) for launch in cycle.args[1]))
        reason = "with what is fused into them, each needs another's result first"
        raise ScheduleError(
            "order the launches of", culprit, reason, "leave out a compute_at or inline"
        ) from None
