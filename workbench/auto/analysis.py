"""What a schedule needs to know of a tensor: which axes are contiguous, reduced or reused."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from workbench.arith import Linear, known_factor, linear, simple_form, simplify
from workbench.ir import (
    ONE,
    Buffer,
    Element,
    Expr,
    Var,
    evaluate_size,
    loads,
    substitute,
    transform,
    variable,
)
from workbench.targets import WIDEST_ACCESS

_TYPICAL_SIZE = 4096  # what a symbolic size is taken to be when choosing a schedule


def typical(size: Expr) -> int:
    return max(evaluate_size(size, {var.name: _TYPICAL_SIZE for var in size.variables}), 1)


def extent(axis: Var) -> Expr:
    assert axis.stop is not None
    return axis.stop


def volume(axes: Iterable[Var]) -> int:
    return math.prod(typical(extent(axis)) for axis in axes)


def is_symbolic(axes: Iterable[Var]) -> bool:
    return any(extent(axis).variables for axis in axes)


def power_above(count: float) -> int:
    """The least power of two that is not below `count`."""
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()


def powers(low: int, high: int) -> list[int]:
    return [1 << bit for bit in range(high.bit_length()) if low <= 1 << bit] or [high]


def fastest_axis(element: Element) -> Var | None:
    """The axis whose steps move the address least: threads along it touch neighbouring cells."""
    for index in reversed(element.indices):
        form = linear(index)
        steps = {var: abs(form.terms.get(var, 1)) for var in index.variables if var.stop is not None}
        if steps:
            return min(steps, key=lambda var: (steps[var], -volume([var]), var.name))
    return None


@dataclass(frozen=True, slots=True)
class _Window:
    """The cells of one tensor that one iteration reads, dimension by dimension."""

    steps: list[Linear]  # the first read's index, without its constant
    widths: list[int]  # from the lowest constant to the highest
    is_regular: bool  # whether all reads share those steps, which are along plain axes

    @staticmethod
    def of(reads: Sequence[Element]) -> _Window:
        dimensions = [list(map(linear, indices)) for indices in zip(*(read.indices for read in reads))]
        steps = [Linear(forms[0].terms) for forms in dimensions]
        offsets = [[form.constant for form in forms] for forms in dimensions]
        same = all(form.terms == forms[0].terms for forms in dimensions for form in forms)
        plain = all(isinstance(atom, Var) and atom.stop is not None for form in steps for atom in form.terms)
        return _Window(steps, [max(each) - min(each) + 1 for each in offsets], same and plain)


@dataclass(frozen=True, eq=False)
class Shape:
    """One tensor's computation, with inlined tensors put in."""

    buffer: Buffer
    spatial: tuple[Var, ...]
    reducing: tuple[Var, ...]
    body: Expr

    @property
    def name(self) -> str:
        return self.buffer.name

    @cached_property
    def reads(self) -> list[Element]:
        return loads(self.body)

    @cached_property
    def store(self) -> Element:
        return self.buffer[tuple(map(simplify, self.spatial))]

    @cached_property
    def streams(self) -> list[Element]:
        """The accesses that make up most of its traffic, largest first."""
        accesses = sorted([*self.reads, self.store], key=lambda each: -self.cells(each))
        return [each for each in accesses if 4 * self.cells(each) >= self.cells(accesses[0])]

    def cells(self, element: Element) -> int:
        return volume(axis for axis in (*self.spatial, *self.reducing) if axis in element.variables)

    @cached_property
    def reads_of(self) -> dict[Buffer, list[Element]]:
        reads: dict[Buffer, list[Element]] = {}
        for read in self.reads:
            reads.setdefault(read.buffer, []).append(read)
        return reads

    @cached_property
    def _windows(self) -> dict[Buffer, _Window]:
        """Found once, as a long filter has thousands of reads, and schedules ask about each."""
        return {tensor: _Window.of(reads) for tensor, reads in self.reads_of.items()}

    def pattern(self, tensor: Buffer) -> list[Linear] | None:
        """The linear index that all reads of a tensor follow, up to constants. A tile of it is then small."""
        window = self._windows[tensor]
        return window.steps if window.is_regular else None

    @cached_property
    def read_two_ways(self) -> list[Element]:
        """The second read of each tensor whose two reads no one tile covers, as in A[i, k] * A[j, k]."""
        return [
            each[1] for tensor, each in self.reads_of.items() if len(each) == 2 and not self.pattern(tensor)
        ]

    def with_aliases(self) -> Shape:
        """As if those were reads of other tensors."""
        renamed: dict[Expr, Expr] = {
            read: replace(read.buffer, name=f"{read.buffer.name} again")[read.indices]
            for read in self.read_two_ways
        }
        return replace(self, body=transform(self.body, lambda n: renamed.get(n, n))) if renamed else self

    def tile_of(self, tensor: Buffer, tile: dict[Var, int]) -> list[int]:
        """The box of a tensor with a `pattern` that a tile of the axes reads. Axes left out stand still."""
        window = self._windows[tensor]
        return [
            width + sum(abs(k) * (tile.get(atom, 1) - 1) for atom, k in form.terms.items())  # type: ignore[call-overload]
            for form, width in zip(window.steps, window.widths)
        ]


def most_lanes(accesses: Sequence[Element]) -> int:
    return WIDEST_ACCESS // max(each.dtype.itemsize for each in accesses)


def widest(accesses: Sequence[Element], axes: Sequence[Var]) -> int:
    """The most lanes of a loop over the fused `axes` with which all these accesses are aligned vectors.

    One that is not would be made lane by lane, with gaps between neighbouring threads.
    """
    lanes = most_lanes(accesses) if axes and accesses else 1
    while lanes > 1 and not all(_is_vector(each, axes, lanes) for each in accesses):
        lanes //= 2
    return lanes


def _is_vector(element: Element, axes: Sequence[Var], lanes: int) -> bool:
    length = simplify(reduce(Expr.__mul__, map(extent, axes)))
    lane = variable("lane", 0, lanes, "probe")
    rest = variable("group", 0, simplify((length + lanes - 1) // lanes), "probe") * lanes + lane
    values = {}
    for axis in reversed(axes):
        size = ONE if volume([axis]) == 1 else extent(axis)
        values[axis], rest = rest if axis is axes[0] else simplify(rest % size), simplify(rest // size)
    form = simple_form(substitute(element.offset, values))
    moving = form.involving([lane])
    start = (form - moving).only(
        lambda atom: all(var.stop is not None for var in atom.variables)
    ) + form.constant
    aligned = known_factor(start.expr()) % lanes == 0  # a symbolic stride is checked when the kernel runs
    return not moving.terms or (moving.terms == {lane: 1} and aligned)


def aligned_width(tensor: Buffer) -> int:
    """The most elements in one access that leave every row aligned. Kernels check a symbolic length."""
    row = tensor.shape[-1]
    unproved = len(tensor.shape) == 1 or row.variables
    return math.gcd(WIDEST_ACCESS // tensor.dtype.itemsize, 0 if unproved else known_factor(row))
