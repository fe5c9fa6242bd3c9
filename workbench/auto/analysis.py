"""Analysis of a tensor's definition for scheduling: which axes are contiguous, reduced or reused."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from workbench import ir
from workbench.arith import Linear, known_factor, linear, simple_form, simplify
from workbench.auto.typical_sizes import typical_size
from workbench.ir import Buffer, Element, Expr, Var
from workbench.schedule.loop_nest import Nest
from workbench.schedule.state import State
from workbench.targets import WIDEST_ACCESS

_MOST_IRREGULAR = 2**24  # the most work that is assumed of a loop whose length is not known
_MINOR_ACCESS = 4  # an access this many times smaller than the largest does not shape the schedule


def extent(axis: Var) -> Expr:
    assert axis.stop is not None
    return axis.stop


def volume(axes: Iterable[Var]) -> int:
    """The product of the axes' extents, with a typical value for each symbolic size."""
    sizes = map(extent, axes)
    return math.prod(
        max(ir.evaluate_size(n, {v.name: typical_size(v.name) for v in n.variables}), 1) for n in sizes
    )


def is_symbolic(axes: Iterable[Var]) -> bool:
    return any(extent(axis).variables for axis in axes)


def fastest_axis(element: Element) -> Var | None:
    """The axis with the smallest stride in this access, along which threads coalesce best."""
    for index in reversed(element.indices):
        form = linear(index)
        steps = {var: abs(form.terms.get(var, 1)) for var in index.variables if var.stop is not None}
        if steps:
            return min(steps, key=lambda var: (steps[var], -volume([var]), var.name))
    return None


@dataclass(frozen=True, slots=True)
class _ReadPattern:
    """The indices of one tensor's reads: for each dimension, a linear form and the range of its offsets."""

    steps: list[Linear]  # the first read's index, without its constant
    widths: list[int]  # the span of the reads' constant offsets: 3 for i - 1, i and i + 1
    is_regular: bool  # whether all reads have those forms, and each term is a loop axis

    @staticmethod
    def of(reads: Sequence[Element]) -> _ReadPattern:
        dimensions = [list(map(linear, indices)) for indices in zip(*(read.indices for read in reads))]
        steps = [Linear(forms[0].terms) for forms in dimensions]
        offsets = [[form.constant for form in forms] for forms in dimensions]
        same = all(form.terms == forms[0].terms for forms in dimensions for form in forms)
        plain = all(isinstance(atom, Var) and atom.stop is not None for form in steps for atom in form.terms)
        return _ReadPattern(steps, [max(shifts) - min(shifts) + 1 for shifts in offsets], same and plain)


@dataclass(frozen=True, eq=False)
class Computation:
    """One tensor's definition after inlining: its spatial axes, its reduction axes and its formula.

    Once its loops have been split or fused, they stand for its axes, and `cell` gives its indices by them.
    """

    buffer: Buffer
    spatial: tuple[Var, ...]
    reducing: tuple[Var, ...]
    body: Expr
    cell: tuple[Expr, ...] | None = None

    @staticmethod
    def of(state: State, name: str) -> Computation:
        return Computation.of_all(state, [name])[0]

    @staticmethod
    def of_all(state: State, names: Iterable[str]) -> list[Computation]:
        nests = [state.nests[name] for name in names]
        return list(map(_computation, nests, state.expanded([nest.tensor.body for nest in nests])))

    @property
    def name(self) -> str:
        return self.buffer.name

    @cached_property
    def is_irregular(self) -> bool:
        """Whether it is a scan, a scatter's updates, a ranking or a ragged reduction."""
        return bool(ir.nodes_of_kind(self.body, (ir.Scan, ir.Update, ir.Ranked, ir.RaggedReduce)))

    @cached_property
    def reads(self) -> list[Element]:
        return ir.loads(self.body)

    @cached_property
    def store(self) -> Element:
        return self.buffer[tuple(map(simplify, self.spatial if self.cell is None else self.cell))]

    @cached_property
    def main_accesses(self) -> list[Element]:
        """The reads and the store that make up most of the memory traffic, largest first."""
        accesses = sorted([*self.reads, self.store], key=self.footprint, reverse=True)
        least = self.footprint(accesses[0]) / _MINOR_ACCESS
        return [access for access in accesses if self.footprint(access) >= least]

    @property
    def main_reads(self) -> list[Element]:
        return [access for access in self.main_accesses if access is not self.store]

    def footprint(self, element: Element) -> int:
        """The product of the extents of the axes that an access depends on."""
        return volume(axis for axis in (*self.spatial, *self.reducing) if axis in element.variables)

    @cached_property
    def reads_of(self) -> dict[Buffer, list[Element]]:
        reads: dict[Buffer, list[Element]] = {}
        for read in self.reads:
            reads.setdefault(read.buffer, []).append(read)
        return reads

    @cached_property
    def _patterns(self) -> dict[Buffer, _ReadPattern]:
        """Cached, because a long filter has thousands of reads."""
        return {tensor: _ReadPattern.of(reads) for tensor, reads in self.reads_of.items()}

    def pattern(self, tensor: Buffer) -> list[Linear] | None:
        """The linear indices that all reads of a tensor share up to constants, or None if they differ."""
        pattern = self._patterns[tensor]
        return pattern.steps if pattern.is_regular else None

    @cached_property
    def read_two_ways(self) -> list[Element]:
        """The second read of each tensor that has two with no common `pattern`, as in A[i, k] * A[j, k].

        A further read by the epilogue does not count, as it needs no tile.
        """
        pairs = (
            [read for read in reads if len(reads) == 2 or not read.variables.isdisjoint(self.reducing)]
            for reads in self.reads_of.values()
        )
        return [pair[1] for pair in pairs if len(pair) == 2 and not _ReadPattern.of(pair).is_regular]

    def with_aliases(self) -> Computation:
        """This computation with each of `read_two_ways` renamed, as if it read another tensor."""
        renamed: dict[Expr, Expr] = {
            read: replace(read.buffer, name=f"{read.buffer.name} again")[read.indices]
            for read in self.read_two_ways
        }
        return replace(self, body=ir.transform(self.body, lambda n: renamed.get(n, n))) if renamed else self

    def tile_of(self, tensor: Buffer, tile: dict[Var, int]) -> list[int]:
        """The shape of the region of `tensor` that a tile of the axes reads. Other axes are held fixed."""
        pattern = self._patterns[tensor]
        return [
            width + sum(abs(k) * (tile.get(atom, 1) - 1) for atom, k in form.terms.items())  # type: ignore[call-overload]
            for form, width in zip(pattern.steps, pattern.widths)
        ]


def _computation(nest: Nest, body: Expr) -> Computation:
    tensor = nest.tensor
    if isinstance(body, ir.Update) and not nest.transforms:
        return Computation(tensor.buffer, tensor.axes, (), simplify(body), body.cell)
    if not nest.transforms:
        return Computation(tensor.buffer, tensor.axes, nest.reduction_axes, simplify(body))
    domain = nest.domain()
    spatial, reducing = (
        tuple(var for loop, var in zip(nest.loops, domain.variables) if loop.is_reduction is kind)
        for kind in (False, True)
    )
    cell = tuple(domain.values[axis] for axis in tensor.axes)
    return Computation(tensor.buffer, spatial, reducing, domain.in_loops(body), cell)


@dataclass(eq=False)
class FusionGroup:
    """The tensors of one launch: its result `root`, and the reductions (`members`) computed for each row."""

    root: Computation
    rows: tuple[Var, ...] = ()  # the root's axes that select a row; empty if there are no members
    members: dict[Computation, tuple[Var, ...]] = field(default_factory=dict)  # with their axes for `rows`
    producer: Computation | None = None  # a contraction that the root reduces, in its threads' registers
    keeps_producer: bool = False  # whether the launch also stores that
    windowed: tuple[Computation, ...] = ()  # what the root reads by windows, also computed in registers
    inner: Computation | None = None  # a reduction of the rows that the root reduces, computed tile by tile
    positions: Computation | None = None  # of the `top_k` that the root is, or whose values it gathers
    factored: tuple[Computation, ...] = ()  # reductions of a few long `rows`, which an earlier launch begins
    boxed: tuple[str, ...] = ()  # of a convolution on boxes of pixels: its matmul's row, column and depth

    @property
    def work(self) -> int:
        """The terms or elements of its largest tensor."""
        tensors = (self.root, self.producer, self.inner, *self.members, *self.windowed)
        reach = (
            max(map(comp.footprint, comp.reads), default=1) for comp in tensors if comp and comp.is_irregular
        )
        return max(
            *(volume(comp.spatial + comp.reducing * (not comp.is_irregular)) for comp in tensors if comp),
            *(min(n, _MOST_IRREGULAR) for n in reach),
            1,
        )


def most_lanes(accesses: Sequence[Element]) -> int:
    return WIDEST_ACCESS // max(access.dtype.itemsize for access in accesses)


def vector_lanes(accesses: Sequence[Element], axes: Sequence[Var]) -> int:
    """The widest vector along the fused `axes` for which all the accesses are contiguous and aligned."""
    lanes = most_lanes(accesses) if axes and accesses else 1
    while lanes > 1 and not all(_is_vector(access, axes, lanes) for access in accesses):
        lanes //= 2
    return lanes


def _is_vector(element: Element, axes: Sequence[Var], lanes: int) -> bool:
    """Whether `lanes` consecutive iterations of the fused axes touch one element, or an aligned vector."""
    length = simplify(reduce(Expr.__mul__, map(extent, axes)))
    lane = ir.variable("lane", 0, lanes, "probe")
    rest = ir.variable("group", 0, simplify((length + lanes - 1) // lanes), "probe") * lanes + lane
    values = {}
    for axis in reversed(axes):
        size = ir.ONE if volume([axis]) == 1 else extent(axis)
        values[axis], rest = rest if axis is axes[0] else simplify(rest % size), simplify(rest // size)
    form = simple_form(ir.substitute(element.offset, values))
    moving = form.involving([lane])
    # Terms with a symbolic stride are left out: the kernel checks their alignment when it runs.
    start = (form - moving).only(lambda atom: all(var.stop is not None for var in atom.variables))
    aligned = known_factor((start + form.constant).expr()) % lanes == 0
    return not moving.terms or (moving.terms == {lane: 1} and aligned)


def aligned_width(tensor: Buffer) -> int:
    """The widest vector, in elements, that keeps all rows aligned. Symbolic rows are checked at run time."""
    row = tensor.shape[-1]
    unproved = len(tensor.shape) == 1 or row.variables
    return math.gcd(WIDEST_ACCESS // tensor.dtype.itemsize, 0 if unproved else known_factor(row))
