"""Which tensors run together in one launch, and in what order the launches run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter

from workbench import ir
from workbench.arith import bounds, linear, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.ir.names import claim_name, fresh_name
from workbench.schedule.loop_nest import Nest
from workbench.schedule.lowering.shared_folds import with_shared_folds
from workbench.schedule.reductions import Fold, extents_of, folds_of, reductions_in
from workbench.schedule.scans import scan_loops, scans_in
from workbench.schedule.state import State
from workbench.targets import BLOCK_AXES, WARP

_FINISHING_THREADS = 512  # the most in a block of split-K's second launch
_MANY_RESULTS, _FEW_PARTS = 1 << 13, 32  # with these, one thread of that launch may take a whole result


@dataclass(frozen=True, slots=True, eq=False)
class TensorComputation:
    """One nest's computation after inlining: its reductions, and the element's `value` from their results."""

    nest: Nest
    folds: tuple[Fold, ...]
    value: ir.Expr
    # Stores of fused outputs. The consumer makes them, as a producer may compute a cell twice or never.
    with_each_term: ir.Body = ()
    with_each_result: ir.Body = ()
    partials: tuple[tuple[ir.Buffer, ...], ...] = ()  # with split-K, where blocks store each fold's state
    parts_first: bool = True  # whether the block's number is the first index of those buffers, or the last
    base: ir.Buffer | None = None  # of a scatter
    only_evaluates: tuple[ir.Expr, ...] = ()  # in place of a scatter's update, for their index checks
    status: ir.Buffer | None = None  # where the blocks that share a scan publish their totals

    @property
    def terms(self) -> list[ir.Expr]:
        return [value for fold in self.folds for value in fold.values]

    @property
    def reads(self) -> frozenset[ir.Buffer]:
        return self.value.buffers.union(
            *(term.buffers for term in self.terms), filter(None, (self.base, self.status))
        )


@dataclass(slots=True, eq=False)
class LaunchPlan:
    """What one launch computes: a root tensor, and the producers that `compute_at` puts inside its loops."""

    root: TensorComputation
    attached: dict[str, TensorComputation] = field(default_factory=dict)
    fused_outputs: set[ir.Buffer] = field(default_factory=set)  # which the root stores as well
    finishes_split_k: bool = False  # then its loops are not the user's, and no staging applies

    @property
    def operands(self) -> frozenset[ir.Buffer]:
        """The tensors that the root and its producers read."""
        return self.root.reads.union(*(producer.reads for producer in self.attached.values()))

    @property
    def reads(self) -> frozenset[ir.Buffer]:
        """The tensors that other launches, or the caller, must provide."""
        stores = (*self.root.with_each_term, *self.root.with_each_result)
        needed = self.operands | {use.element.buffer for use in ir.uses(stores) if not use.writes}
        return needed - {producer.nest.tensor.buffer for producer in self.attached.values()}

    @property
    def writes(self) -> set[ir.Buffer]:
        partials = {buffer for parts in self.root.partials for buffer in parts}
        return (partials or {self.root.nest.tensor.buffer}) | self.fused_outputs


def tensor_computations(state: State) -> dict[str, TensorComputation]:
    """The computation of each tensor that has loops, and of each inlined output."""
    nests = [*state.nests.values(), *state.inlined_outputs]
    plain = [TensorComputation(nest, *folds_of(nest.tensor.body)) for nest in nests]
    roots = [root for computation in plain for root in (computation.value, *computation.terms)]
    expanded = dict(zip(roots, state.expanded(roots)))

    def with_inlined(old: TensorComputation) -> TensorComputation:
        folds = tuple(replace(fold, values=tuple(expanded[v] for v in fold.values)) for fold in old.folds)
        return TensorComputation(old.nest, folds, expanded[old.value], base=state.bases.get(old.nest.name))

    return {computation.nest.name: with_inlined(computation) for computation in plain}


def plan_launches(state: State, names: set[str]) -> list[LaunchPlan]:
    """The launches of a schedule, in an order that they can run in. New buffers' names are added to `names`.

    Each tensor that is neither inlined nor computed at a loop is the root of a launch. An output that is
    fused must still be written whole: by a root if one can, and else by a launch of its own.
    """
    computations = tensor_computations(state)
    hosts = {name: [level.tensor for level in state.levels_around(name)] for name in state.nests}
    inside: dict[str, dict[str, TensorComputation]] = {name: {} for name in computations}
    for name in state.nests:
        for host in hosts[name]:
            inside[host][name] = computations[name]

    def ancestors(name: str) -> set[str]:
        found, pending = set[str](), [name]
        while pending:
            reads = {read.name for read in computations[pending.pop()].reads} & computations.keys() - found
            found, pending = found | reads, [*pending, *reads]
        return found

    def is_stored_by_a_root(output: ir.Buffer) -> bool:
        # Any root can compute an inlined one: first one that has its reductions or inputs, or reads it.
        if output.name in state.inlined:
            earlier = ancestors(output.name)  # it needs their results, so they cannot store it
            [value] = state.expanded([state.inlined[output.name].tensor.body])
            lengths = {extents_of(total.axes) for total in reductions_in(value)}
            takers = sorted(
                launches.values(),
                key=lambda t: (
                    bool(lengths) and extents_of(t.root.nest.reduction_axes) not in lengths,
                    earlier.isdisjoint(t.attached),
                    output not in t.root.nest.tensor.body.buffers,
                ),
            )
            return any(
                _store_fused_output(state, t, output) for t in takers if t.root.nest.name not in earlier
            )
        root, order = hosts[output.name][0], list(state.nests)
        readers = [[name, *hosts[name]][-1] for name in state.nests if output in computations[name].reads]
        is_needed_sooner = any(order.index(reader) < order.index(root) for reader in readers)
        return not (hosts[root] or is_needed_sooner) and _store_fused_output(state, launches[root], output)

    launches = {name: LaunchPlan(computations[name], inside[name]) for name in state.nests if not hosts[name]}
    fused = [out for out in state.graph.outputs if out.name in state.inlined or out.name in state.attached]
    kept = [state.nests[name].tensor.buffer for name in state.attached if name in state.kept]
    fused += [tensor for tensor in kept if tensor not in fused]
    pending = [output.name for output in fused if not is_stored_by_a_root(output)]
    for name in pending:  # a launch of its own may read other fused tensors, which then need one too
        if name not in launches:
            launches[name] = LaunchPlan(computations[name], inside[name])
            pending += sorted(read.name for read in launches[name].reads if read.name in state.attached)

    for launch in launches.values():
        needed = launch.operands
        for name, producer in launch.attached.items():
            if producer.nest.tensor.buffer not in needed and not launch.fused_outputs:
                raise state.unread(name)
    parts = [part for launch in launches.values() for part in _split_k(state, launch, names)]
    return _in_order(state, [part for launch in parts for part in _with_status(launch, names)])


def _first_axes(nest: Nest, shape: Sequence[ir.Expr], unit: ir.Expr | None) -> tuple[ir.Expr, ...]:
    """The next axis of each extent, or 1 if there is none. `unit`, if given, stands for an extent of 1."""
    remaining = iter(nest.axes)
    return tuple(
        unit
        if size is ir.ONE and unit is not None
        else next((a for a in remaining if a.stop is size), ir.ONE)
        for size in shape
    )


def _store_fused_output(state: State, launch: LaunchPlan, output: ir.Buffer) -> bool:
    """Add the store of a fused output to a launch's root, and say whether that was possible.

    It is possible if some of the root's axes span exactly the output's dimensions. The store is made in the
    iterations where all the other axes are 0, so that each cell is written once.
    """
    root, nest, level = launch.root, launch.root.nest, state.attached.get(output.name)
    if state.is_part_of_scatter(nest.name):  # such a launch may be skipped, or may skip updates
        return False
    # Try the indices at which the root reads the output, and then its first axes of the right extents.
    readers = [nest.tensor.body, root.value, *root.terms]
    options = [load.indices for value in readers for load in ir.loads(value) if load.buffer is output]
    options += [_first_axes(nest, output.shape, unit) for unit in (None, ir.ZERO)]
    needs_reduction_loops = any(
        loop.is_reduction and (loop.axis in BLOCK_AXES or (level and level.key == loop.key))
        for loop in nest.loops
    )
    for indices in options:
        own = [axis for axis in nest.axes if any(axis in index.variables for index in indices)]
        whole = list(map(_group_of, indices, output.shape))
        if not _spans([index for index, _, _ in whole], own, [size for _, size, _ in whole]):
            continue
        [plain] = state.expanded([output[indices]])
        folds, value, is_of_terms = root.folds, plain, not set(own).isdisjoint(nest.reduction_axes)
        if not is_of_terms and not level and not scans_in(root.value):
            folds, value = with_shared_folds(nest, folds, plain, output.name)
        with_term = is_of_terms or (needs_reduction_loops and value is plain)
        others = [axis for axis in (nest.axes if with_term else nest.tensor.axes) if axis not in own]
        may_be_empty = any(axis.stop is None or bounds(axis.stop)[0] < 1 for axis in others)
        if may_be_empty or (with_term and nest.tensorized):
            continue
        tests = [*(axis.equals(0) for axis in others), *(is_first for _, _, is_first in whole)]
        store = ir.guarded(ir.all_of(tests), (ir.Store(output[indices], value),))
        if with_term:
            launch.root = replace(root, with_each_term=root.with_each_term + store)
        else:
            launch.root = replace(root, folds=folds, with_each_result=root.with_each_result + store)
        launch.fused_outputs.add(output)
        return True
    return False


def _group_of(index: ir.Expr, size: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    """For an index `j // n` that meets every cell: `j`, its extent, and the test for a cell's first `j`.

    Any other index stands for itself.
    """
    match index:
        case ir.Apply("floordiv", (ir.Var(stop=ir.Const() as stop) as axis, ir.Const(count))):
            if count > 0 and size is ir.const(-(-stop.value // count)):
                return axis, stop, (axis % count).equals(0)
    return index, size, ir.TRUE


def _spans(indices: Sequence[ir.Expr], axes: Sequence[ir.Var], shape: Sequence[ir.Expr]) -> bool:
    """Whether the indices meet each cell once as the axes run: each is an axis, or has axes as digits."""
    used: list[ir.Expr] = []
    for index, size in zip(indices, shape):
        form = linear(index)
        reach: ir.Expr = ir.ONE
        for atom, step in sorted(form.terms.items(), key=lambda term: term[1]):
            if atom not in axes or ir.const(step) is not reach:
                return False
            used, reach = [*used, atom], simplify(reach * atom.stop)  # type: ignore[attr-defined]
        if form.constant or reach is not size:
            return False
    return len(used) == len(set(used))


def _split_k(state: State, launch: LaunchPlan, names: set[str]) -> list[LaunchPlan]:
    """Split-K: blocks that share a reduction each store their part, and a second launch combines the parts.

    Atomics would save that launch, but the order of their additions, and so the result, would vary.
    """
    root, tensor = launch.root, launch.root.nest.tensor
    split = [loop for loop in root.nest.loops if loop.is_reduction and loop.axis in BLOCK_AXES]
    if not split:
        return [launch]
    for name, producer in launch.attached.items():
        if producer.nest.tensor.buffer in root.value.buffers:
            reason = f"{split[0].name!r} is bound to blocks, so a later launch finishes {root.nest.name!r}"
            raise state.misplaced(name, reason, "inline it, or let it run as a launch of its own")
    count = simplify(reduce(ir.Expr.__mul__, [root.nest.extents[loop.key] for loop in split]))
    results = bounds(reduce(ir.Expr.__mul__, (ir.ONE, *tensor.buffer.shape)))[1]
    # Results lie contiguous if they fill a warp, unless that leaves a few blocks very many parts each.
    parts_first = results >= WARP and bounds(count)[0] <= max(results, _FINISHING_THREADS)
    part = ir.variable(fresh_name("part", [a.name for a in tensor.axes]), 0, count, f"{root.nest.name}[]")
    axes = (part, *tensor.axes) if parts_first else (*tensor.axes, part)
    shape = (count, *tensor.buffer.shape) if parts_first else (*tensor.buffer.shape, count)

    partials, folds = [], []
    for fold in root.folds:
        buffers = [global_buffer(claim_name(f"{root.nest.name}_parts", names), v, shape) for v in fold.values]
        partials.append(tuple(buffers))
        parts = tuple(buffer[axes].astype(value.dtype) for buffer, value in zip(buffers, fold.values))
        folds.append(replace(fold, values=parts))
    launch.root = replace(
        root, value=ir.ONE, with_each_result=(), partials=tuple(partials), parts_first=parts_first
    )
    # Merging states such as a softmax's is costly, so threads share a result only if they would else be idle.
    is_serial = (
        _MANY_RESULTS <= results < math.inf
        and bounds(count)[1] <= _FEW_PARTS
        and any(len(fold.values) > 1 for fold in folds)
    )
    nest = _finishing_nest(
        Computed(tensor.buffer, tensor.axes, root.value), part, count, parts_first, is_serial
    )
    last = TensorComputation(nest, tuple(folds), root.value, with_each_result=root.with_each_result)
    stored = ir.written_buffers(root.with_each_result)
    launch.fused_outputs -= stored
    return [launch, LaunchPlan(last, fused_outputs=set(stored), finishes_split_k=True)]


def _with_status(launch: LaunchPlan, names: set[str]) -> list[LaunchPlan]:
    """Blocks that share a scan tell each other their totals in an array, which an earlier launch clears."""
    nest = launch.root.nest
    if not (scans := scans_in(nest.tensor.body)) or not (loops := scan_loops(nest, nest.domain())).tiles:
        return [launch]
    size = simplify(1 + loops.line_count * loops.tiles[0].stop * ir.LookBack.words(scans[0].reducer))
    status = ir.Buffer(claim_name(f"{nest.name}_status", names), ir.UINT64, (size,))
    launch.root, zero = replace(launch.root, status=status), ir.const(0, ir.UINT64)
    clearing = Nest.plain(Computed(status, (ir.variable("i", 0, size, f"{status.name}[]"),), zero))
    clearing = clearing.split(clearing.loops[0], _FINISHING_THREADS, ("block", "thread"))
    for loop, axis in zip(clearing.loops, ("blockIdx.x", "threadIdx.x")):
        clearing = clearing.marked(loop, axis=axis)
    return [LaunchPlan(TensorComputation(clearing, (), zero)), launch]


def global_buffer(name: str, like: ir.Expr, shape: tuple[ir.Expr, ...]) -> ir.Buffer:
    """A buffer for values like this one. Indices are stored in 64 bits, as their width is decided later."""
    return ir.Buffer(name, ir.INT64 if like.dtype is ir.INDEX else like.dtype, shape)


def _finishing_nest(
    tensor: Computed, part: ir.Var, count: ir.Expr, parts_first: bool, is_serial: bool
) -> Nest:
    """The loops of split-K's second launch. threadIdx.x runs along the contiguous dimension of the parts."""
    nest = Nest.plain(tensor, [part])
    if spatial := nest.loops[:-1]:
        nest = nest.fuse(spatial, "result")
        if parts_first:
            nest = nest.split(nest.loops[0], 4 * WARP if is_serial else WARP, ("block", "column"))
            nest = nest.marked(nest.loops[1], axis="threadIdx.x")
        nest = nest.marked(nest.loops[0], axis="blockIdx.x")
    if is_serial:
        return nest
    most = _FINISHING_THREADS // WARP if parts_first else _FINISHING_THREADS
    threads = 1 << (int(max(min(bounds(count)[1], most), 1)) - 1).bit_length()  # the next power of two
    nest = nest.split(nest.loops[-1], threads, ("round", "part"))
    return nest.marked(nest.loops[-1], axis="threadIdx.y" if parts_first else "threadIdx.x")


def _in_order(state: State, launches: list[LaunchPlan]) -> list[LaunchPlan]:
    """The launches, each after those that write what it reads."""
    writer = {buffer: launch for launch in launches for buffer in launch.writes}
    sorter = TopologicalSorter[LaunchPlan](dict.fromkeys(launches, ()))
    for launch in launches:
        needed = sorted({b for read in launch.reads for b in state.sources(read)}, key=lambda b: b.name)
        sorter.add(launch, *(writer[buffer] for buffer in needed if buffer in writer))
    try:
        return list(sorter.static_order())
    except CycleError as cycle:
        culprit = " and ".join(dict.fromkeys(repr(launch.root.nest.name) for launch in cycle.args[1]))
        reason = "with what is fused into them, each needs another's result first"
        fix = "leave out a compute_at or inline"
        raise ScheduleError("order the launches of", culprit, reason, fix) from None
