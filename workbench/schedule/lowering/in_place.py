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
    """The launches with such updates as late as can be, and the input of each output that they update."""
    by_name = {launch.root.nest.name: launch for launch in launches}
    copied = {}
    for output in state.graph.outputs:
        if base := state.bases.get(output.name):
            copy = by_name[base.name]
            value, axes = simplify(copy.root.value), tuple(map(simplify, copy.root.nest.axes))
            is_copy = (
                isinstance(value, ir.Element) and value.indices == axes and value.buffer.shape == output.shape
            )
            if (
                is_copy
                and (source := next(iter(value.buffers))) in state.graph.inputs
                and source.name not in state.layouts
            ):
                copied[output.name] = source

    def reads(launch: LaunchPlan) -> set[ir.Buffer]:
        return {source for read in launch.reads for source in state.sources(read)}

    updates, later, stale = list[LaunchPlan](), list[LaunchPlan](), set[ir.Buffer]()
    for launch in launches:
        if not stale.isdisjoint(reads(launch)):
            later.append(launch)
        elif launch.root.nest.name in copied:
            updates.append(launch)
        else:
            continue
        stale |= launch.writes
    read_late = {source for launch in updates + later for source in reads(launch)}
    sources = [copied[launch.root.nest.name] for launch in updates]
    in_place = {
        launch.root.nest.name: source.name
        for launch, source in zip(updates, sources)
        if source not in read_late and sources.count(source) == 1
    }
    return [launch for launch in launches if launch not in updates + later] + updates + later, in_place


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
    roots = [root for x in (launch.root, *launch.attached.values()) for root in (x.value, *x.terms)]
    if not any(ir.nodes_of_kind(state.from_memory(root), ir.Checked) for root in roots):
        return []
    update = launch.root.value
    assert isinstance(update, ir.Update) and function.role
    parts = [
        part for part in (*update.cell, update.value) if ir.nodes_of_kind(state.from_memory(part), ir.Checked)
    ]
    root: TensorComputation = replace(launch.root, only_evaluates=(update.when, *parts))
    dry = replace(
        state, stagings=tuple([s for s in state.stagings if not s.is_result or s.tensor != root.nest.name])
    )
    builder = LoopBuilder(dry, replace(launch, root=root), function.target, names)
    body, role = builder.body(), ("check", *function.role[1:])
    leaves = builder.leaves.definitions(state)
    return [replace(function, name=f"{function.name}_check", body=body, definitions=leaves, role=role)]
