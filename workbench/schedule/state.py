"""What a schedule has decided so far: each tensor's loop nest, and where it is computed and staged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ScheduleError, suggest
from workbench.frontend import Computed, Graph
from workbench.schedule.loop_nest import Loop, LoopKey, Nest
from workbench.schedule.powers import with_cheap_powers
from workbench.schedule.reductions import separate_reductions
from workbench.schedule.rounding import with_fixed_rounding
from workbench.schedule.scatters import Bases, separate_scatter

MAX_INLINED_INDICES = 50_000


class LoopLevel(NamedTuple):
    """A place for a producer or a tile: the start of the body of one of a tensor's loops."""

    tensor: str
    key: LoopKey

    def __str__(self) -> str:
        return f"{self.tensor}.{self.key.name}"


@dataclass(frozen=True, slots=True)
class Staging:
    """A `stage` step: a tensor is kept in shared memory or registers during each iteration of a loop."""

    tensor: str
    scope: ir.Scope
    level: LoopLevel
    layout: ir.Layout
    width: int | None
    buffers: int  # or for a scatter's private copy, how many copies the lanes spread over
    is_bulk: bool = False

    @property
    def is_result(self) -> bool:
        """Whether the tensor is staged at one of its own loops, so that the tile holds what they write."""
        return self.tensor == self.level.tensor

    def error(self, reason: str, fix: str) -> ScheduleError:
        culprit = f"{self.tensor!r} in {self.scope} memory at '{self.level}'"
        return ScheduleError("stage", culprit, reason, fix)


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """A schedule's loop nests and placements. A `step` parameter is the verb to use in an error message."""

    graph: Graph
    nests: Mapping[str, Nest]  # producers before their consumers
    inlined: Mapping[str, Nest] = field(default_factory=dict)
    attached: Mapping[str, LoopLevel] = field(default_factory=dict)  # by compute_at
    kept: frozenset[str] = frozenset()  # those of them that are also written whole, as outputs are
    stagings: tuple[Staging, ...] = ()
    aliases: Mapping[ir.Element, ir.Buffer] = field(default_factory=dict)  # reads with a name of their own
    layouts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of inputs, slowest dimension first
    bases: Mapping[str, ir.Buffer] = field(default_factory=dict)  # of scatters; each is stored in its scatter

    @staticmethod
    def plain(graph: Graph) -> State:
        """The state before any step, in which each tensor is a launch of serial loops."""
        names = {named.name for named in (*graph.params, *graph.sizes, *(t.buffer for t in graph.tensors))}
        tensors = with_fixed_rounding(with_cheap_powers(graph))
        bases: Bases = {}
        parts = [part for tensor in tensors for part in separate_scatter(tensor, names, bases)]
        parts = [part for tensor in parts for part in separate_reductions(tensor, names)]
        return State(graph, {tensor.buffer.name: Nest.plain(tensor) for tensor in parts}, bases=bases)

    def with_tensors(self, name: str, tensors: Sequence[Computed]) -> State:
        """The state with these unscheduled tensors in the place of one. The last of them has its name."""
        names = self.names | {tensor.buffer.name for tensor in tensors}
        new = {
            part.buffer.name: Nest.plain(part)
            for tensor in tensors
            for part in separate_reductions(tensor, names)
        }
        nests = (new.items() if other == name else [(other, nest)] for other, nest in self.nests.items())
        return ir.replace(self, nests=dict(chain.from_iterable(nests)))

    def is_unscheduled(self, nest: Nest) -> bool:
        """Whether no step has split, fused or marked its loops, placed it, or placed something in it."""
        placed = {*self.attached, *(level.tensor for level in self.attached.values())}
        placed |= {name for staging in self.stagings for name in (staging.tensor, staging.level.tensor)}
        return nest.name not in placed and set(nest.loops) == {loop for _, loop in nest.roots}

    def is_part_of_scatter(self, name: str) -> bool:
        return name in self.bases or any(base.name == name for base in self.bases.values())

    def with_nest(self, nest: Nest) -> State:
        return ir.replace(self, nests={**self.nests, nest.name: nest})

    def with_bodies(self, change: Callable[[ir.Expr], ir.Expr]) -> State:
        """The state with each tensor's definition passed through `change`."""

        def changed(nests: Mapping[str, Nest]) -> dict[str, Nest]:
            return {name: nest.with_body(change(nest.tensor.body)) for name, nest in nests.items()}

        return ir.replace(self, nests=changed(self.nests), inlined=changed(self.inlined))

    def with_transformed_nest(self, nest: Nest) -> State:
        """Like `with_nest`, for a nest whose last transform removed loops.

        Placements at a removed loop move to the new loop of that name, or else to the innermost new loop.
        """
        if not (self.attached or self.stagings):
            return self.with_nest(nest)
        gone = {loop.key for loop in self.nests[nest.name].loops} - {loop.key for loop in nest.loops}
        new = {loop.name: loop.key for loop in nest.loops if loop.key.generation == len(nest.transforms)}

        def moved(level: LoopLevel) -> LoopLevel:
            if level.tensor != nest.name or level.key not in gone:
                return level
            return LoopLevel(level.tensor, new.get(level.key.name, [*new.values()][-1]))

        return ir.replace(
            self.with_nest(nest),
            attached={name: moved(level) for name, level in self.attached.items()},
            stagings=tuple(ir.replace(staging, level=moved(staging.level)) for staging in self.stagings),
        )

    def nest(self, step: str, name: str | None) -> Nest:
        """The nest of the tensor of that name, or by default of the only output."""
        outputs = [output.name for output in self.graph.outputs if output.name in self.nests]
        name = outputs[0] if name is None and len(outputs) == 1 else name
        if not isinstance(name, str) or name not in self.nests:
            reason = "it was inlined" if name in list(self.inlined) else "the program computes no such tensor"
            raise ScheduleError(step, repr(name), reason, suggest(name, self.nests))
        return self.nests[name]

    def buffer(self, step: str, name: str) -> ir.Buffer:
        """The input, alias or computed tensor of that name."""
        inputs = {buffer.name: buffer for buffer in (*self.graph.inputs, *self.aliases.values())}
        if isinstance(name, str) and name in inputs:
            return inputs[name]
        if isinstance(name, str) and name in self.inlined and self.can_fill_a_tile(self.inlined[name]):
            return self.inlined[name].tensor.buffer
        if name not in [*self.nests, *self.inlined]:
            fix = suggest(name, [*inputs, *self.nests])
            raise ScheduleError(step, repr(name), "there is no such tensor", fix)
        return self.nest(step, name).tensor.buffer

    def can_fill_a_tile(self, nest: Nest) -> bool:
        """Whether the tensor may be both inlined and staged."""
        return not nest.reduction_axes and nest.tensor.buffer not in self.graph.outputs

    def find(self, step: str, name: str, skip: str = "") -> tuple[Nest, Loop]:
        """Find the loop "i" or "M.i". An ambiguous name prefers an output, and avoids the tensor `skip`."""
        tensor, _, label = str(name).rpartition(".")
        nests, label = ([self.nests[tensor]], label) if tensor in self.nests else (self.nests.values(), name)
        matches = [(nest, loop) for nest in nests for loop in nest.loops if loop.key.name == label]
        if len(matches := matches or self._by_axis(name)) == 1:
            return matches[0]
        if tensor not in self.nests:
            matches = [(nest, loop) for nest, loop in matches if nest.name != skip] or matches
        of_outputs = [(nest, loop) for nest, loop in matches if nest.tensor.buffer in self.graph.outputs]
        if len(chosen := of_outputs or matches) == 1:
            return chosen[0]
        if matches:
            options = suggest("", [f"{nest.name}.{loop.name}" for nest, loop in matches])
            raise ScheduleError(step, repr(name), "several tensors have a loop of that name", options)
        prefix = "{}." if len(self.nests) > 1 else ""
        names = [prefix.format(nest.name) + loop.name for nest in self.nests.values() for loop in nest.loops]
        raise ScheduleError(step, repr(name), "there is no such loop", suggest(name, names))

    def _by_axis(self, name: str) -> list[tuple[Nest, Loop]]:
        """The loops whose axis has this name with a dot, such as "k.0" for the loop "k_0"."""
        return [
            (nest, loop)
            for nest in self.nests.values()
            for axis, root in nest.roots
            if "." in axis.name and name in (axis.name, f"{nest.name}.{axis.name}")
            for loop in nest.loops
            if loop.key == root.key
        ]

    def levels_around(self, name: str) -> Iterator[LoopLevel]:
        """The level that a tensor is computed at, then that of the level's own tensor, and so on outwards."""
        while level := self.attached.get(name):
            yield level
            name = level.tensor

    def misplaced(self, name: str, reason: str, fix: str) -> ScheduleError:
        """The error for a tensor's `compute_at` step."""
        return ScheduleError("compute", f"{name!r} at '{self.attached[name]}'", reason, fix)

    def unread(self, name: str) -> ScheduleError:
        """The error for a tensor that is computed at a loop which does not read it."""
        fix = "name a loop of a tensor that reads it, or compute that one there too"
        return self.misplaced(name, "nothing inside that loop reads it", fix)

    @property
    def names(self) -> set[str]:
        """A new set of all the names that tensors, parameters and sizes have."""
        others = (*self.graph.params, *self.graph.sizes, *self.aliases.values())
        return {*self.nests, *self.inlined, *(other.name for other in others)}

    @property
    def inlined_outputs(self) -> list[Nest]:
        return [nest for nest in self.inlined.values() if nest.tensor.buffer in self.graph.outputs]

    def original(self, buffer: ir.Buffer) -> ir.Buffer:
        """The tensor that an alias stands for. Any other buffer stands for itself."""
        return next((read.buffer for read, alias in self.aliases.items() if alias is buffer), buffer)

    @property
    def recomputed(self) -> dict[str, Computed]:
        """The inlined tensors that are staged. Their elements are computed as their tiles are filled."""
        return {s.tensor: self.inlined[s.tensor].tensor for s in self.stagings if s.tensor in self.inlined}

    def from_memory(self, value: ir.Expr) -> ir.Expr:
        """The value with its reads of aliases and of `recomputed` tensors traced back to stored tensors."""
        if not value.buffers.isdisjoint(tensor.buffer for tensor in self.recomputed.values()):
            [value] = self._with_definitions([value], self.inlined)

        def restored(node: ir.Expr) -> ir.Expr:
            return (
                ir.Element(self.original(node.buffer), node.indices) if isinstance(node, ir.Element) else node
            )

        is_aliased = not value.buffers.isdisjoint(self.aliases.values())
        return ir.transform(value, restored) if is_aliased else value

    def sources(self, buffer: ir.Buffer) -> frozenset[ir.Buffer]:
        """The stored tensors that a read of this one comes down to."""
        tensor = self.recomputed.get(buffer.name)
        return self.from_memory(buffer[tensor.axes]).buffers if tensor else frozenset([self.original(buffer)])

    def reads(self, nest: Nest) -> set[str]:
        """The names of the tensors that one reads, also through inlined ones. It expands no formula."""
        found, pending = set[str](), [nest]
        while pending:
            names = {self.original(buffer).name for buffer in pending.pop().tensor.body.buffers} - found
            found |= names
            pending += [self.inlined[name] for name in names if name in self.inlined]
        return found | ({self.bases[nest.name].name} if nest.name in self.bases else set())

    def formula(self, nest: Nest) -> ir.Expr | None:
        """A tensor's whole definition, to be rewritten. None if it reads an inlined tensor's reduction."""
        [body] = self.expanded([nest.tensor.body])
        reductions = (node for node in ir.postorder(body, lambda n: n.nesting) if isinstance(node, ir.Reduce))
        return body if all(node.axes == nest.reduction_axes for node in reductions) else None

    def expanded(self, values: list[ir.Expr]) -> list[ir.Expr]:
        """The values with unstaged inlined tensors' definitions substituted, and aliased reads renamed."""

        def renamed(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Element) and node in self.aliases:
                return ir.Element(self.aliases[node], node.indices)
            return node

        staged = self.recomputed
        inlined = {name: nest for name, nest in self.inlined.items() if name not in staged}
        values = self._with_definitions(values, inlined) if inlined else values
        return [ir.transform(value, renamed) for value in values] if self.aliases else values

    def _with_definitions(self, values: list[ir.Expr], inlined: Mapping[str, Nest]) -> list[ir.Expr]:
        """Turn the reads of inlined tensors into calls, and expand those."""
        operations = 0

        def as_call(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Element) and node.buffer.name in inlined:
                return ir.Call(node.buffer.name, tuple(map(simplify, node.indices)), node.dtype)
            return node

        def simplify_within_limit(index: ir.Expr) -> ir.Expr:
            nonlocal operations
            if (operations := operations + index.size * (1 + index.nesting)) > MAX_INLINED_INDICES:
                culprit, limit = f"these {len(self.inlined)} tensors", f"{MAX_INLINED_INDICES:,}"
                reason = f"the indices that they are read at have over {limit} operations in all"
                raise ScheduleError("inline", culprit, reason, "inline fewer tensors")
            return simplify(index)

        definitions: dict[str, ir.Definition] = {}
        pending = [buffer.name for value in values for buffer in value.buffers]
        while pending:  # only those that the values need, so that the work follows their size
            if (nest := inlined.get(name := pending.pop())) and name not in definitions:
                definitions[name] = ir.Definition(
                    name, nest.tensor.axes, ir.transform(nest.tensor.body, as_call)
                )
                pending += [buffer.name for buffer in nest.tensor.body.buffers]
        lets = tuple(ir.Let(ir.Var("value", value.dtype), ir.transform(value, as_call)) for value in values)
        return ir.all_expressions(ir.expand_calls(lets, definitions, simplify_within_limit))
