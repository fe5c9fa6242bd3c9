"""What a schedule has decided so far."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from workbench.arith import simplify
from workbench.errors import ScheduleError, suggest
from workbench.frontend import Graph
from workbench.ir import (
    Buffer,
    Call,
    Definition,
    Element,
    Expr,
    Layout,
    Let,
    Scope,
    Var,
    expand_calls,
    transform,
)
from workbench.schedule.loop_nest import Key, Loop, Nest
from workbench.schedule.reductions import separate
from workbench.schedule.rounding import with_fixed_rounding

MAX_INLINED_INDICES = 50_000


@dataclass(frozen=True, slots=True)
class Site:
    """The start of a loop's body."""

    tensor: str
    key: Key

    def __str__(self) -> str:
        return f"{self.tensor}.{self.key[0]}"


@dataclass(frozen=True, slots=True)
class Staging:
    tensor: str
    scope: Scope
    site: Site
    layout: Layout
    width: int | None
    buffers: int

    @property
    def is_result(self) -> bool:
        return self.tensor == self.site.tensor

    def error(self, reason: str, fix: str) -> ScheduleError:
        return ScheduleError("stage", f"{self.tensor!r} in {self.scope} memory at '{self.site}'", reason, fix)


@dataclass(frozen=True, slots=True, eq=False)
class State:
    graph: Graph
    nests: Mapping[str, Nest]  # producers before their consumers
    inlined: Mapping[str, Nest] = field(default_factory=dict)
    attached: Mapping[str, Site] = field(default_factory=dict)
    stagings: tuple[Staging, ...] = ()
    aliases: Mapping[Element, Buffer] = field(default_factory=dict)  # reads that have a name of their own

    @staticmethod
    def plain(graph: Graph) -> State:
        names = {
            each.name for each in (*graph.params, *graph.sizes, *(tensor.buffer for tensor in graph.tensors))
        }
        tensors = [part for tensor in with_fixed_rounding(graph) for part in separate(tensor, names)]
        return State(graph, {tensor.buffer.name: Nest.plain(tensor) for tensor in tensors})

    def with_nest(self, nest: Nest) -> State:
        return replace(self, nests={**self.nests, nest.name: nest})

    def nest(self, step: str, name: str | None) -> Nest:
        """The tensor of that name, or the only output."""
        outputs = [output.name for output in self.graph.outputs if output.name in self.nests]
        name = outputs[0] if name is None and len(outputs) == 1 else name
        if not isinstance(name, str) or name not in self.nests:
            reason = "it was inlined" if name in list(self.inlined) else "the program computes no such tensor"
            raise ScheduleError(step, repr(name), reason, suggest(name, self.nests))
        return self.nests[name]

    def buffer(self, step: str, name: str) -> Buffer:
        """An input, an alias or a computed tensor."""
        inputs = {buffer.name: buffer for buffer in (*self.graph.inputs, *self.aliases.values())}
        if isinstance(name, str) and name in inputs:
            return inputs[name]
        if name not in [*self.nests, *self.inlined]:
            raise ScheduleError(
                step, repr(name), "there is no such tensor", suggest(name, [*inputs, *self.nests])
            )
        return self.nest(step, name).tensor.buffer

    def find(self, step: str, name: str, skip: str = "") -> tuple[Nest, Loop]:
        """The loop "i" or "M.i". A bare name that several tensors have means the output's."""
        tensor, _, label = str(name).rpartition(".")
        if tensor in self.nests:
            found = [(self.nests[tensor], loop) for loop in self.nests[tensor].loops if loop.name == label]
        else:
            found = [(nest, loop) for nest in self.nests.values() for loop in nest.loops if loop.name == name]
        found = found or self._by_axis(name)
        if tensor not in self.nests:
            found = [each for each in found if each[0].name != skip] or found
        chosen = found if len(found) == 1 else [f for f in found if f[0].tensor.buffer in self.graph.outputs]
        if len(chosen) == 1:
            return chosen[0]
        if found:
            options = suggest("", [f"{nest.name}.{loop.name}" for nest, loop in found])
            raise ScheduleError(step, repr(name), "several tensors have a loop of that name", options)
        prefix = "{}." if len(self.nests) > 1 else ""
        names = [prefix.format(nest.name) + loop.name for nest in self.nests.values() for loop in nest.loops]
        raise ScheduleError(step, repr(name), "there is no such loop", suggest(name, names))

    def _by_axis(self, name: str) -> list[tuple[Nest, Loop]]:
        """The loop "k_0" also answers to the name of its axis, "k.0"."""
        return [
            (nest, loop)
            for nest in self.nests.values()
            for axis, root in nest.roots
            if "." in axis.name and name in (axis.name, f"{nest.name}.{axis.name}")
            for loop in nest.loops
            if loop.key == root.key
        ]

    def misplaced(self, name: str, reason: str, fix: str) -> ScheduleError:
        return ScheduleError("compute", f"{name!r} at '{self.attached[name]}'", reason, fix)

    def unread(self, name: str) -> ScheduleError:
        fix = "name a loop of a tensor that reads it, or compute that one there too"
        return self.misplaced(name, "nothing inside that loop reads it", fix)

    def following(self, old: Nest, new: Nest) -> State:
        """With `new` for `old`. What stood at a lost loop goes to its namesake, or its innermost heir."""
        gone = {loop.key for loop in old.loops} - {loop.key for loop in new.loops}
        heirs = [loop.key for loop in new.loops if loop.key[1] == len(new.moves)]

        def follow(site: Site) -> Site:
            if site.tensor != old.name or site.key not in gone:
                return site
            return Site(site.tensor, next((key for key in heirs if key[0] == site.key[0]), heirs[-1]))

        return replace(
            self.with_nest(new),
            attached={name: follow(site) for name, site in self.attached.items()},
            stagings=tuple(replace(each, site=follow(each.site)) for each in self.stagings),
        )

    @property
    def names(self) -> set[str]:
        named = (*self.graph.params, *self.graph.sizes, *self.aliases.values())
        return {*self.nests, *self.inlined, *(each.name for each in named)}

    def original(self, buffer: Buffer) -> Buffer:
        """The tensor whose memory this is."""
        return next((read.buffer for read, alias in self.aliases.items() if alias is buffer), buffer)

    def expanded(self, values: list[Expr]) -> list[Expr]:
        """The values, with the definitions of inlined tensors put in, and reads under their aliases."""

        def renamed(node: Expr) -> Expr:
            if isinstance(node, Element) and node in self.aliases:
                return Element(self.aliases[node], node.indices)
            return node

        values = self._with_definitions(values)
        return [transform(value, renamed) for value in values] if self.aliases else values

    def _with_definitions(self, values: list[Expr]) -> list[Expr]:
        if not self.inlined:
            return values

        def as_call(node: Expr) -> Expr:
            if isinstance(node, Element) and node.buffer.name in self.inlined:
                return Call(node.buffer.name, tuple(map(simplify, node.indices)), node.dtype)
            return node

        definitions = {
            name: Definition(name, nest.tensor.axes, transform(nest.tensor.body, as_call))
            for name, nest in self.inlined.items()
        }
        spent = 0

        def tidy(index: Expr) -> Expr:
            nonlocal spent
            if (spent := spent + index.size * (1 + index.nesting)) > MAX_INLINED_INDICES:
                reason = (
                    f"the indices that they are read at have over {MAX_INLINED_INDICES:,} operations in all"
                )
                raise ScheduleError(
                    "inline", f"these {len(definitions)} tensors", reason, "inline fewer tensors"
                )
            return simplify(index)

        holders = (Let(Var("value", value.dtype), transform(value, as_call)) for value in values)
        body = expand_calls(tuple(holders), definitions, tidy)
        return [statement.value for statement in body if isinstance(statement, Let)]
