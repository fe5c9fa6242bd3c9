"""The launches of a scatter whose output may be its input, as in `program(cache, new, at, out=cache)`.

Such a call skips the launch that copies the input. A bad index must then leave the array as it was, so one
more launch checks the indices first, and the call looks at the fault flag before any update.
"""

from dataclasses import replace

from workbench import ir
from workbench.arith import simplify
from workbench.schedule.lowering.launches import LaunchPlan, TensorComputation
from workbench.schedule.lowering.loop_builder import LoopBuilder
from workbench.schedule.state import State


def with_updates_last(state: State, launches: list[LaunchPlan]) -> tuple[list[LaunchPlan], dict[str, str]]:
    """Reorder the launches, so that those that may change an input run after the others that read it.

    It also gives the input that each output may update in place: one that no launch reads from then on.
    """
    by_name = {launch.root.nest.name: launch for launch in launches}
    copied: dict[str, ir.Buffer] = {}  # by the name of a scatter
    for output in state.graph.outputs:
        if (base := state.bases.get(output.name)) and (source := _copied_input(state, by_name[base.name])):
            copied[output.name] = source

    def reads(launch: LaunchPlan) -> set[ir.Buffer]:
        return {source for read in launch.reads for source in state.sources(read)}

    # `later` has the launches that need an update's result, and `delayed` what both lists write.
    updates, later, delayed = list[LaunchPlan](), list[LaunchPlan](), set[ir.Buffer]()
    for launch in launches:
        if not delayed.isdisjoint(reads(launch)):
            later.append(launch)
        elif launch.root.nest.name in copied:
            updates.append(launch)
        else:
            continue
        delayed |= launch.writes
    read_late = {source for launch in updates + later for source in reads(launch)}
    sources = [copied[launch.root.nest.name] for launch in updates]
    in_place = {
        launch.root.nest.name: source.name
        for launch, source in zip(updates, sources)
        if source not in read_late and sources.count(source) == 1
    }
    return [launch for launch in launches if launch not in updates + later] + updates + later, in_place


def _copied_input(state: State, launch: LaunchPlan) -> ir.Buffer | None:
    """The input that a launch copies whole, and in the order of memory, if that is all that it does."""
    nest, value = launch.root.nest, simplify(launch.root.value)
    if not isinstance(value, ir.Element) or value.indices != tuple(map(simplify, nest.axes)):
        return None
    source = value.buffer
    is_plain_input = source in state.graph.inputs and source.name not in state.layouts
    return source if is_plain_input and source.shape == nest.tensor.buffer.shape else None


def with_role(
    state: State, launch: LaunchPlan, in_place: dict[str, str], function: ir.Function
) -> ir.Function:
    """The function with its role, if it has one, and with a scatter's base stored in the scatter itself."""
    tensor = launch.root.nest.tensor.buffer
    if tensor.name in in_place:
        return replace(function, role=("update", tensor.name, in_place[tensor.name]))
    if not (name := next((name for name, base in state.bases.items() if base is tensor), None)):
        return function
    target = replace(tensor, name=name)

    def moved(leaf: ir.Definition) -> ir.Definition:
        body = ir.map_elements(ir.as_body(leaf.body), lambda cell: ir.Element(target, cell.indices), {tensor})
        return replace(leaf, body=body)

    return replace(
        function,
        params=tuple([target if param is tensor else param for param in function.params]),
        definitions=tuple(map(moved, function.definitions)),
        role=("copy", name, in_place[name]) if name in in_place else None,
    )


def index_check(
    state: State, launch: LaunchPlan, function: ir.Function, names: set[str]
) -> list[ir.Function]:
    """The launch that makes an update's index checks and changes nothing. None is needed if it has none."""
    update = launch.root.value
    assert isinstance(update, ir.Update) and function.role

    def is_checked(value: ir.Expr) -> bool:
        return bool(ir.nodes_of_kind(state.from_memory(value), ir.Checked))

    # A producer at one of the loops makes checks of its own, and runs only if something reads it.
    has_checked_producer = any(
        is_checked(root)
        for producer in launch.attached.values()
        for root in (producer.value, *producer.terms)
    )
    if not (has_checked_producer or is_checked(update)):
        return []
    parts = [part for part in (*update.cell, update.value) if has_checked_producer or is_checked(part)]
    root: TensorComputation = replace(launch.root, only_evaluates=(update.when, *parts))
    # With no updates, there is nothing for a private copy in shared memory to hold.
    stagings = tuple([s for s in state.stagings if not (s.is_result and s.tensor == root.nest.name)])
    dry = replace(state, stagings=stagings)
    builder = LoopBuilder(dry, replace(launch, root=root), function.target, names)
    body, role = builder.body(), ("check", *function.role[1:])
    leaves = builder.leaves.definitions(state)
    return [replace(function, name=f"{function.name}_check", body=body, definitions=leaves, role=role)]
