"""From a schedule to the functions that the passes start from: loops whose leaves are calls."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from workbench.arith import simplify
from workbench.errors import Error
from workbench.ir import (
    ZERO,
    Body,
    Buffer,
    Const,
    Definition,
    Element,
    Expr,
    Function,
    If,
    Scope,
    Stmt,
    Var,
    all_expressions,
    body_text,
    expand_calls,
    map_elements,
    map_parts,
    map_statements,
    transform,
    uses,
)
from workbench.ir.names import fresh_name
from workbench.schedule.lowering.launches import Launch, plan_launches
from workbench.schedule.lowering.loop_builder import Builder
from workbench.schedule.primitives.loops import MAX_LOOPS
from workbench.schedule.state import State
from workbench.targets import H100, Target

if TYPE_CHECKING:
    from workbench.schedule.plan import Plan


def skeletons(plan: Plan, target: Target) -> tuple[Function, ...]:
    """One function for each launch, in the order that they run."""
    return _functions(plan.state, target)


def outline(state: State) -> str:
    """The loop nests with their statements in. Until the placements fit together, they are listed instead."""
    try:
        functions, remarks = _functions(state, H100), []
    except Error as error:
        nests = {name: replace(nest, tensorized=()) for name, nest in state.nests.items()}
        remarks = [f"# {name} is to be computed at {site}" for name, site in state.attached.items()]
        remarks += [
            f"# {each.tensor} is to be staged in {each.scope} memory at {each.site}"
            for each in state.stagings
        ]
        remarks += [f"# {line}" for line in f"Not yet: {error}".splitlines()]
        try:
            functions = _functions(replace(state, nests=nests, attached={}, stagings=()), H100)
        except Error:
            functions = ()
    bodies = (expand_calls(each.body, {d.name: d for d in each.definitions}) for each in functions)
    # Elements go first, innermost first, so that simplifying never recurses through a chain of gathers.
    tidy = (map_statements(map_elements(body, simplify), _tidied) for body in bodies)
    return "\n".join([*remarks, *map(body_text, tidy)])


def _tidied(statement: Stmt) -> Stmt | Body:
    statement = map_parts(statement, simplify)
    if isinstance(statement, If) and isinstance(statement.condition, Const):
        return statement.then if statement.condition.value else statement.otherwise
    return statement


def _functions(state: State, target: Target) -> tuple[Function, ...]:
    graph = state.graph
    _check_depth(state)
    names = state.names
    launches = plan_launches(state, names)
    available = set(graph.inputs)
    functions: list[Function] = []
    placed: set[object] = set()
    for launch in launches:
        builder = Builder(state, launch, target, names)
        body = builder.body()
        placed |= builder.placed
        definitions = tuple(_without_aliases(each, state) for each in builder.leaves.definitions.values())
        touched = [use for each in definitions if isinstance(each.body, tuple) for use in uses(each.body)]
        touched = [use for use in touched if use.element.buffer.scope is Scope.GLOBAL]
        scratch = {use.element.buffer for use in touched if use.writes} - launch.writes
        _check_producers(
            state,
            launch,
            builder,
            {use.element.buffer for use in touched if not use.writes} - available - scratch,
        )
        available |= launch.writes

        buffers = dict.fromkeys(use.element.buffer for use in sorted(touched, key=lambda use: use.writes))
        used = {var for each in definitions if isinstance(each.body, tuple) for var in _variables(each.body)}
        params = [param for param in graph.params if param in buffers or param in used]
        params += [buffer for buffer in buffers if buffer not in params]
        nest = launch.root.nest
        name = (
            graph.name if len(launches) == 1 else f"{graph.name}_{nest.name}{'_finish' * launch.folds_parts}"
        )
        function = Function(
            fresh_name(name, [each.name for each in functions]),
            (*params, *graph.sizes),
            () if ZERO in nest.tensor.buffer.shape else body,
            target,
            definitions,
            labels=tuple(builder.labels),
            min_blocks=nest.min_blocks,
        )
        functions.append(
            replace(function, grid=(ZERO, *function.grid[1:])) if not function.body else function
        )

    for staging in state.stagings:
        if staging not in placed:
            site = state.attached.get(staging.tensor)
            reason, fix = "nothing inside that loop reads it", "name a loop that holds its reads"
            if site:
                reason += f" after it is computed at '{site}'"
            raise staging.error(reason, fix)
    return tuple(functions)


def _without_aliases(leaf: Definition, state: State) -> Definition:
    """Once the tiles are made, what is left of an alias reads its tensor."""

    def restored(node: Expr) -> Expr:
        return Element(state.original(node.buffer), node.indices) if isinstance(node, Element) else node

    def restore(statement: Stmt) -> Stmt:
        return map_parts(statement, lambda root: transform(root, restored))

    if state.aliases and isinstance(leaf.body, tuple):
        return replace(leaf, body=map_statements(leaf.body, restore))
    return leaf


def _variables(body: Body) -> set[Var]:
    return {var for root in all_expressions(body) for var in root.variables}


def _check_depth(state: State) -> None:
    """Passes recurse into loops, so how deep those nest has a limit."""
    around = dict.fromkeys(state.nests.keys() - state.attached.keys(), 0)
    for name in state.attached:
        chain = [name]
        while chain[-1] not in around:
            chain.append(state.attached[chain[-1]].tensor)
        for inner in reversed(chain[:-1]):
            site = state.attached[inner]
            keys = [loop.key for loop in state.nests[site.tensor].loops]
            around[inner] = around[site.tensor] + keys.index(site.key) + 1
            if around[inner] + len(state.nests[inner].loops) > MAX_LOOPS:
                reason = f"it would be nested more than {MAX_LOOPS} loops deep"
                raise state.misplaced(inner, reason, "place several producers at one loop, or fuse loops")


def _check_producers(state: State, launch: Launch, builder: Builder, missing: set[Buffer]) -> None:
    for name, work in reversed(launch.attached.items()):
        if work not in builder.placed:
            raise state.unread(name)
    for tensor in sorted(missing, key=lambda buffer: buffer.name):
        readers = [work for work in launch.attached.values() if tensor in work.reads]
        readers += [launch.root] if tensor in launch.root.reads or not readers else []
        names = " or ".join(repr(work.nest.name) for work in readers)
        reason = f"{names} reads it outside that loop, where its values do not exist"
        fix = "compute its readers inside that loop too, place it further out, or leave this step out"
        raise state.misplaced(tensor.name, reason, fix)
