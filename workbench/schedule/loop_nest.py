"""One tensor's loops, and the moves that made them from its axes.

Moves hold no extents: `compute_at` may shrink a tensor to a region, and they then apply to that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Protocol

from workbench.arith import bounds, ceil_div, prove, simplify
from workbench.frontend import Computed
from workbench.ir import ONE, TRUE, ZERO, Expr, LoopKind, Var, const, variable
from workbench.ir.names import claim_name
from workbench.schedule.reductions import extents_of, reductions_in

Key = tuple[str, int]  # a loop's name and the number of moves before it, as names can be used again


@dataclass(frozen=True, slots=True)
class Loop:
    key: Key
    is_reduction: bool
    kind: LoopKind = LoopKind.SERIAL
    axis: str | None = None

    @property
    def name(self) -> str:
        return self.key[0]


def loop_names(wanted: Sequence[str], beside: Iterable[Loop] = ()) -> list[str]:
    """Names for new loops. One that is taken gets a suffix. A dot would end a tensor's name, so it is _."""
    taken = {loop.name for loop in beside}
    claimed = {
        place: claim_name(name.replace(".", "_"), taken)
        for place, name in sorted(enumerate(wanted), key=lambda each: "." in each[1])
    }
    return [claimed[place] for place in range(len(wanted))]


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    """A condition that leaves out iterations which the original loops did not have."""

    condition: Expr
    is_reduction: bool
    edge_of: Var | None = None  # the axis whose end it marks, if it marks one
    shortens: bool = False  # better as a serial loop's bound, as it may leave out most iterations


@dataclass(slots=True)
class Replay:
    """The state of a walk back through the moves, from the final loops to the axes."""

    extents: dict[Key, Expr]
    values: dict[Key, Expr] = field(default_factory=dict)
    overshoots: set[Key] = field(default_factory=set)  # values that may pass their extent
    guards: list[Guard] = field(default_factory=list)

    def confine(self, key: Key, is_reduction: bool, edge_of: Var | None = None) -> None:
        if key in self.overshoots:
            value, extent = self.values[key], self.extents[key]
            mostly_idle = bounds(value)[1] > 64 * bounds(extent)[1]
            self.guards.append(Guard(simplify(value < extent), is_reduction, edge_of, mostly_idle))


class Move(Protocol):
    def forward(self, extents: dict[Key, Expr]) -> None:
        """Add the new loops' extents."""

    def backward(self, replay: Replay) -> None:
        """Add the old loops' values."""


@dataclass(frozen=True, slots=True)
class Split:
    loop: Loop
    outer: Key
    inner: Key
    factor: int

    def forward(self, extents: dict[Key, Expr]) -> None:
        extents[self.outer], extents[self.inner] = (
            ceil_div(extents[self.loop.key], self.factor),
            const(self.factor),
        )

    def backward(self, replay: Replay) -> None:
        key, extent = self.loop.key, replay.extents[self.loop.key]
        replay.confine(self.inner, self.loop.is_reduction)
        replay.values[key] = simplify(replay.values[self.outer] * self.factor + replay.values[self.inner])
        if self.outer in replay.overshoots or simplify(extent % self.factor) is not ZERO:
            replay.overshoots.add(key)  # one guard on the whole covers the outer part's too


@dataclass(frozen=True, slots=True)
class Fuse:
    loops: tuple[Loop, ...]
    fused: Key

    def forward(self, extents: dict[Key, Expr]) -> None:
        extents[self.fused] = simplify(reduce(Expr.__mul__, [extents[loop.key] for loop in self.loops]))

    def backward(self, replay: Replay) -> None:
        replay.confine(self.fused, self.loops[0].is_reduction)
        rest = replay.values[self.fused]
        for loop in reversed(self.loops[1:]):
            extent = ONE if replay.extents[loop.key] is ZERO else replay.extents[loop.key]
            replay.values[loop.key], rest = simplify(rest % extent), simplify(rest // extent)
        replay.values[self.loops[0].key] = rest


@dataclass(frozen=True, slots=True, eq=False)
class Unfolded:
    """A nest at given extents: a variable for each loop, and the axes in terms of those."""

    variables: dict[Key, Var]
    values: dict[Var, Expr]
    guards: list[Guard]


@dataclass(frozen=True, eq=False)
class Nest:
    tensor: Computed
    roots: tuple[tuple[Var, Loop], ...]  # each axis with the loop that it began as
    loops: tuple[Loop, ...]
    moves: tuple[Move, ...] = ()
    tensorized: tuple[Key, ...] = ()
    min_blocks: int = 0

    @staticmethod
    def plain(tensor: Computed, reduction_axes: Sequence[Var] | None = None) -> Nest:
        names = loop_names([axis.name for axis in tensor.axes])
        roots = tuple((axis, Loop((name, 0), False)) for axis, name in zip(tensor.axes, names))
        nest = Nest(tensor, roots, tuple(loop for _, loop in roots))
        return nest.reducing(reduction_axes or next((each.axes for each in reductions_in(tensor.body)), ()))

    def reducing(self, axes: Sequence[Var]) -> Nest:
        """With new innermost loops over reduction axes."""
        names = loop_names([axis.name for axis in axes], self.loops)
        loops = [Loop((name, -1), True) for name in names]
        return replace(self, roots=(*self.roots, *zip(axes, loops)), loops=(*self.loops, *loops))

    @property
    def name(self) -> str:
        return self.tensor.buffer.name

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(axis for axis, _ in self.roots)

    @property
    def reduction_axes(self) -> tuple[Var, ...]:
        return self.axes[len(self.tensor.axes) :]

    def new_key(self, name: str) -> Key:
        return name, len(self.moves) + 1

    def moved(self, move: Move, old: Sequence[Loop], new: Sequence[Loop]) -> Nest:
        """With the new loops where the outermost old one stood."""
        place = min(map(self.loops.index, old))
        kept = [loop for loop in self.loops if loop not in old]
        return replace(self, loops=(*kept[:place], *new, *kept[place:]), moves=(*self.moves, move))

    def split(self, loop: Loop, factor: int, names: Sequence[str]) -> Nest:
        outer, inner = (Loop(self.new_key(name), loop.is_reduction) for name in names)
        return self.moved(Split(loop, outer.key, inner.key, factor), [loop], [outer, inner])

    def fuse(self, loops: Sequence[Loop], name: str) -> Nest:
        fused = Loop(self.new_key(name), loops[0].is_reduction)
        return self.moved(Fuse(tuple(loops), fused.key), loops, [fused])

    def marked(self, loop: Loop, kind: LoopKind = LoopKind.SERIAL, axis: str | None = None) -> Nest:
        new = replace(loop, kind=kind, axis=axis)
        return replace(self, loops=tuple(new if each.key == loop.key else each for each in self.loops))

    @cached_property
    def extents(self) -> dict[Key, Expr]:
        """Of every loop that it has or had, over the whole tensor."""
        return self._extents_over(self.tensor.buffer.shape)

    def _extents_over(self, region: Sequence[Expr]) -> dict[Key, Expr]:
        sizes = [*region, *extents_of(self.reduction_axes)]
        extents = {loop.key: size for (_, loop), size in zip(self.roots, sizes)}
        for move in self.moves:
            move.forward(extents)
        return extents

    def unfold(self, origin: Sequence[Expr] | None = None, region: Sequence[Expr] | None = None) -> Unfolded:
        """Over the whole tensor, or over the `region` that starts at `origin`."""
        replay = Replay(self.extents if region is None else self._extents_over(region))
        variables = {
            loop.key: variable(loop.name, 0, replay.extents[loop.key], self.name) for loop in self.loops
        }
        replay.values.update(variables)
        for move in reversed(self.moves):
            move.backward(replay)
        values = {}
        for axis, loop in self.roots:
            replay.confine(loop.key, loop.is_reduction, edge_of=axis)
            values[axis] = replay.values[loop.key]
        windows = zip(origin or (), region or ())
        for axis, (start, extent), size in zip(self.tensor.axes, windows, self.tensor.buffer.shape):
            if start is not ZERO or not prove(extent <= size):
                values[axis] = simplify(start + values[axis])
                edges = (values[axis] >= 0, values[axis] < size)
                replay.guards += [Guard(simplify(edge), False, axis) for edge in edges if not prove(edge)]
        return Unfolded(variables, values, [guard for guard in replay.guards if guard.condition is not TRUE])
