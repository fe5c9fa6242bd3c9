"""From a schedule to the functions that the passes start from: loops whose leaves are calls."""

from dataclasses import replace
from functools import partial

from workbench import ir
from workbench.arith import simplify
from workbench.errors import Error
from workbench.ir.names import fresh_name
from workbench.schedule.lowering.in_place import index_check, with_role, with_updates_last
from workbench.schedule.lowering.launches import LaunchPlan, plan_launches
from workbench.schedule.lowering.loop_builder import LoopBuilder
from workbench.schedule.primitives.loops import MAX_LOOPS
from workbench.schedule.reductions import extents_of
from workbench.schedule.scatters import is_update
from workbench.schedule.state import State
from workbench.targets import H100, Target


@partial(ir.cached, kept=2)  # a default schedule is lowered to try it, and at once again to build it
def skeletons(state: State, target: Target) -> tuple[ir.Function, ...]:
    """One function for each launch, in the order that they run. An invalid placement raises an error.

    Those that check the indices of an update in place come last, though they run before it.
    """
    _check_depth(state)
    names, state = state.names, state.with_bodies(ir.unrounded)
    launches, in_place = with_updates_last(state, plan_launches(state, names))
    checks: list[ir.Function] = []
    available = set(state.graph.inputs)
    functions: dict[str, ir.Function] = {}
    placed: set[object] = set()
    for launch in launches:
        builder = LoopBuilder(state, launch, target, names)
        body, leaves = builder.body(), builder.leaves.definitions(state)
        placed |= builder.placements.placed
        statements = tuple(statement for leaf in leaves for statement in ir.as_body(leaf.body))
        uses = [use for use in ir.uses(statements) if use.element.buffer.scope is ir.Scope.GLOBAL]
        reads, writes = ([use.element.buffer for use in uses if use.writes == side] for side in (False, True))
        scratch = set(writes)  # accumulators that are too many for registers, and the cells of a scatter
        scratch -= set() if is_update(launch.root.nest.tensor) else launch.writes
        _check_producers(state, launch, placed, missing=set(reads) - available - scratch)
        available |= launch.writes

        nest = launch.root.nest
        suffix = f"_{nest.name}{'_finish' * launch.finishes_split_k}" if len(launches) > 1 else ""
        name = fresh_name(state.graph.name + suffix, functions)
        params = _parameters(state, statements, [*reads, *writes])
        function = ir.Function(
            name, params, body, target, leaves, labels=builder.labels, min_blocks=nest.min_blocks
        )
        function = replace(function, notes=tuple(builder.notes)) if builder.notes else function
        function = with_role(state, launch, in_place, function)
        if not body or ir.ZERO in extents_of(nest.tensor.axes):
            function = replace(function, body=(), grid=(ir.ZERO, ir.ONE, ir.ONE))
        elif function.role and function.role[0] == "update":
            checks += index_check(state, launch, function, names)
        functions[name] = function

    for staging in state.stagings:
        if staging not in placed:
            reason = "nothing inside that loop reads it"
            if level := state.attached.get(staging.tensor):
                reason += f" after it is computed at '{level}'"
            raise staging.error(reason, "name a loop that holds its reads")
    # An edit of one launch leaves the others as they were, and they need not be lowered again.
    return (*(map(ir.shared, functions.values()) if len(functions) > 1 else functions.values()), *checks)


def _parameters(state: State, leaves: ir.Body, buffers: list[ir.Buffer]) -> tuple[ir.Buffer | ir.Var, ...]:
    """The program's parameters that a launch uses, then its other global buffers, then all the sizes."""
    scalars = {var for root in ir.all_expressions(leaves) for var in root.variables}
    used = [param for param in state.graph.params if param in scalars or param in buffers]
    return tuple(dict.fromkeys([*used, *buffers, *state.graph.sizes]))


def _check_depth(state: State) -> None:
    """Refuse producers that are nested too deep, since the passes recurse into loops."""
    for name in state.attached:
        depth = len(state.nests[name].loops)
        for level in state.levels_around(name):
            depth += [loop.key for loop in state.nests[level.tensor].loops].index(level.key) + 1
        if depth > MAX_LOOPS:
            reason = f"it would be nested more than {MAX_LOOPS} loops deep"
            raise state.misplaced(name, reason, "place several producers at one loop, or fuse loops")


def _check_producers(state: State, launch: LaunchPlan, placed: set[object], missing: set[ir.Buffer]) -> None:
    """Refuse a `compute_at` whose loop holds none of the tensor's reads, or not all of them.

    `missing` has the tensors that the launch reads from global memory, where nothing has written them.
    """
    for name, producer in reversed(launch.attached.items()):
        if producer not in placed:
            raise state.unread(name)
    for tensor in sorted(missing, key=lambda buffer: buffer.name):
        readers = [reader for reader in (*launch.attached.values(), launch.root) if tensor in reader.reads]
        names = " or ".join(repr(reader.nest.name) for reader in readers or [launch.root])
        reason = f"{names} reads it outside that loop, where its values do not exist"
        fix = "compute its readers inside that loop too, place it further out, or leave this step out"
        raise state.misplaced(tensor.name, reason, fix)


def outline(state: State) -> str:
    """A schedule's loop nests as text. If it cannot be lowered yet, its placements are listed as comments."""
    try:
        functions, remarks = skeletons(state, H100), []
    except Error as error:
        remarks = [f"# {name} is to be computed at {level}" for name, level in state.attached.items()]
        remarks += [f"# {s.tensor} is to be staged in {s.scope} memory at {s.level}" for s in state.stagings]
        remarks += [f"# {line}" for line in f"Not yet: {error}".splitlines()]
        nests = {name: replace(nest, tensorized=()) for name, nest in state.nests.items()}
        try:
            functions = skeletons(replace(state, nests=nests, attached={}, stagings=()), H100)
        except Error:
            functions = ()
    functions = tuple([f for f in functions if not (f.role and f.role[0] == "check")])
    bodies = (ir.expand_calls(f.body, {leaf.name: leaf for leaf in f.definitions}) for f in functions)
    # Elements go first, innermost first, so that simplifying never recurses through a chain of gathers.
    simplified = (ir.map_statements(ir.map_elements(body, simplify), _simplified) for body in bodies)
    return "\n".join([*remarks, *map(ir.body_text, simplified)])


def _simplified(statement: ir.Stmt) -> ir.Stmt | ir.Body:
    statement = ir.map_parts(statement, simplify)
    if isinstance(statement, ir.If) and isinstance(statement.condition, ir.Const):
        return statement.then if statement.condition.value else statement.otherwise
    return statement
