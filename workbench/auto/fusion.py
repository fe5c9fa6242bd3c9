"""Which tensors share a launch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from workbench.arith import simplify
from workbench.auto.analysis import Shape, fastest_axis, is_symbolic, volume
from workbench.auto.templates.contractions import Contraction
from workbench.auto.templates.transposes import crossing_reads
from workbench.frontend import fresh_name
from workbench.ir import ONE, Buffer, Cast, Element, Expr, Select, Var
from workbench.schedule import Plan
from workbench.targets import Target

_MOST_INLINED_READS = (
    40  # stencils of stencils multiply their reads, and then a launch of their own is cheaper
)
_MOST_INLINED_DEPTH, _MOST_INLINED_NESTING = 4000, 24  # well inside the IR's limits
_MOST_FOR_ONE_BLOCK = 1 << 15  # elements that a lone block reduces sooner than a second launch starts


@dataclass(eq=False)
class Group:
    """A tensor, and the reductions that are computed inside it, once for each of its rows."""

    root: Shape
    rows: tuple[Var, ...] = ()  # the root's axes that tell rows apart, once it has members
    members: dict[Shape, tuple[Var, ...]] = field(
        default_factory=dict
    )  # with their axes in the order of `rows`


def shapes_of(plan: Plan) -> list[Shape]:
    nests = list(plan.state.nests.values())
    bodies = plan.state.expanded([nest.tensor.body for nest in nests])
    return [
        Shape(n.tensor.buffer, n.tensor.axes, n.reduction_axes, simplify(body))
        for n, body in zip(nests, bodies)
    ]


def _readers(shapes: list[Shape]) -> dict[Buffer, list[tuple[Shape, Element]]]:
    readers = defaultdict(list)
    for shape in shapes:
        for read in shape.reads:
            readers[read.buffer].append((shape, read))
    return readers


def _only_moves(value: Expr) -> bool:
    """Whether it only rearranges, converts or pads another tensor."""
    match value:
        case Cast(inner):
            return _only_moves(inner)
        case Select(condition, then, otherwise):
            return not condition.buffers and _only_moves(then) and _only_moves(otherwise)
    return isinstance(value, Element) or not value.operands


@dataclass(frozen=True, slots=True)
class _Weight:
    """What computing one element costs, with all that is inlined into it."""

    places: int = 1  # distinct positions that it reads
    depth: int = 0
    nesting: int = 0
    only_moves: bool = True

    @staticmethod
    def of(shape: Shape, inlined: dict[Buffer, _Weight]) -> _Weight:
        parts = [inlined.get(read.buffer, _Weight()) for read in shape.reads]
        places: dict[tuple[Expr, ...], int] = {}
        for read, part in zip(shape.reads, parts):
            places[read.indices] = max(places.get(read.indices, 0), part.places)
        return _Weight(
            sum(places.values()),
            shape.body.depth + max((part.depth for part in parts), default=0),
            shape.body.nesting + max((part.nesting for part in parts), default=0),
            _only_moves(shape.body) and all(part.only_moves for part in parts),
        )


def cheap_to_repeat(plan: Plan, outputs_too: bool) -> list[str]:
    """Tensors without a reduction that cost less to compute where they are read than to store and load."""
    shapes = shapes_of(plan)
    readers, outputs = _readers(shapes), plan.graph.outputs
    contractions = {shape for shape in shapes if Contraction.of(shape.with_aliases())}
    last_of_shape = {shape.buffer.shape: shape for shape in shapes if shape.buffer in outputs}
    inlined: dict[Buffer, _Weight] = {}
    for shape in shapes:
        weight, uses = _Weight.of(shape, inlined), [reader for reader, _ in readers[shape.buffer]]
        repeats = max(map(uses.count, uses), default=1)
        too_deep = weight.depth > _MOST_INLINED_DEPTH or weight.nesting > _MOST_INLINED_NESTING
        too_often = repeats > 1 and weight.places * repeats > _MOST_INLINED_READS
        too_often |= not weight.only_moves and not contractions.isdisjoint(uses)
        is_stored_by_another = outputs_too and (uses or last_of_shape.get(shape.buffer.shape) is not shape)
        if not (shape.reducing or too_deep or too_often) and (
            shape.buffer not in outputs or is_stored_by_another
        ):
            inlined[shape.buffer] = weight
    return [buffer.name for buffer in inlined]


def _own_axes(read: Element, reader: Shape) -> tuple[Var, ...] | None:
    """The reader's axes, if the read is at just those: each cell then belongs to one row of the reader."""
    pairs = [(index, size) for index, size in zip(read.indices, read.buffer.shape) if size is not ONE]
    axes = tuple(
        index
        for index, size in pairs
        if isinstance(index, Var) and index in reader.spatial and index.stop is size
    )
    return axes if len(set(axes)) == len(pairs) else None


def _moving(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(axis for axis in axes if axis.stop is not ONE)


def with_epilogues(plan: Plan) -> Plan:
    """Inline each reduction whose only reader takes one result for each of its own."""
    shapes = shapes_of(plan)
    readers = _readers(shapes)
    taken: dict[
        Shape, list[Expr | None]
    ] = {}  # a reader has one set of reduction loops for all that it takes in
    for shape in reversed(shapes):
        if shape.reducing and shape.buffer not in plan.graph.outputs and len(readers[shape.buffer]) == 1:
            [(reader, read)] = readers[shape.buffer]
            axes = _own_axes(read, reader)
            is_one_to_one = axes is not None and len(axes) == len(_moving(reader.spatial))
            lengths = [axis.stop for axis in shape.reducing]
            if is_one_to_one and not reader.reducing and taken.setdefault(reader, lengths) == lengths:
                plan = plan.inline(shape.name)
    return plan


def with_aliases(plan: Plan) -> Plan:
    """Name the second read of a tensor apart, where that lets both be tiled."""
    for shape in shapes_of(plan):
        if not shape.read_two_ways:
            continue
        apart = shape.with_aliases()
        job = Contraction.of(apart)
        tiled = job.operands if job else apart.streams if crossing_reads(apart) else ()
        for read in shape.read_two_ways:
            if any(each.buffer is read.buffer for each in tiled):
                name = fresh_name(read.buffer.name, plan.state.names)
                plan = plan.alias(read.buffer.name, name, reader=shape.name)
    return plan


def groups_of(plan: Plan, target: Target, fuses_rows: bool) -> list[Group]:
    shapes = shapes_of(plan)
    readers = _readers(shapes)
    homes: dict[Shape, Group] = {}
    for shape in reversed(shapes):
        homes[shape] = Group(shape)
        if not fuses_rows or not shape.reducing or Contraction.of(shape):
            continue
        uses = readers[shape.buffer] or _twin(shape, homes)
        if (
            uses
            and len({homes[reader] for reader, _ in uses}) == 1
            and _join(homes[uses[0][0]], shape, uses, target)
        ):
            homes[shape] = homes[uses[0][0]]
    return [group for shape, group in reversed(homes.items()) if group.root is shape]


def _twin(shape: Shape, homes: dict[Shape, Group]) -> list[tuple[Shape, Element]]:
    """An output that nothing reads can go with a later one of its shape that streams the same input."""
    for other, group in homes.items():
        alike = other is not shape and other.reducing and other.buffer.shape == shape.buffer.shape
        if alike and group.root is other and _sweep_alike(shape, other):
            return [(other, shape.buffer[other.spatial])]
    return []


def _sweep_alike(first: Shape, second: Shape) -> bool:
    """Row sums and column sums of a square matrix read the same tensor, but across each other."""

    def sweep(shape: Shape) -> tuple[Buffer, bool]:
        return shape.streams[0].buffer, fastest_axis(shape.streams[0]) in shape.spatial

    return sweep(first) == sweep(second)


def _join(group: Group, shape: Shape, uses: list[tuple[Shape, Element]], target: Target) -> bool:
    root, own = group.root, _moving(shape.spatial)
    found = set()
    for reader, read in uses:
        axes = _own_axes(read, reader)
        if axes is None or (reader is not root and len(axes) != len(group.rows)):
            return False
        in_root = dict(zip(group.members[reader], group.rows)) if reader is not root else {}
        found.add(tuple(in_root.get(axis, axis) for axis in axes))
    as_read = found.pop()
    rows = tuple(axis for axis in root.spatial if axis in as_read)
    differs = (
        found or (group.members and rows != group.rows) or (root.reducing and rows != _moving(root.spatial))
    )
    has_no_loop = not rows and (not root.spatial + root.reducing or is_symbolic(root.spatial + root.reducing))
    if differs or has_no_loop or Contraction.of(root):
        return False

    # One block takes a whole row, or a few dozen columns, so there must be enough of them to fill the GPU.
    abreast = 16 if fastest_axis(shape.streams[0]) in shape.spatial else 1
    if (
        volume(rows) < abreast * target.multiprocessors // 2
        and abreast * volume(shape.reducing) > _MOST_FOR_ONE_BLOCK
    ):
        return False
    group.rows = rows
    group.members[shape] = tuple(own[as_read.index(axis)] for axis in rows)
    return True
