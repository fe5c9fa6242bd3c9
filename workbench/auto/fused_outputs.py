"""Finds the outputs that were inlined in the hope that another launch would store them, but in vain."""

from collections.abc import Collection

from workbench import ir
from workbench.arith import linear
from workbench.auto.analysis import volume
from workbench.auto.templates.attention import LEAST_KEYS
from workbench.schedule.lowering.launches import LaunchPlan, plan_launches
from workbench.schedule.reductions import reductions_in
from workbench.schedule.state import State


def without_a_host(state: State, roots: Collection[str]) -> set[str]:
    """The outputs that no launch of these roots can store, or only by repeating much of its work."""
    if not state.inlined_outputs:
        return set()
    launches = plan_launches(state, set())
    found = {launch.root.nest.name for launch in launches}.difference(roots)
    found &= {output.name for output in state.graph.outputs}
    found |= {name for launch in launches for name in _repeating_softmax(launch)}
    return found.union(*(_widening_regions(state, launch) & set(state.inlined) for launch in launches))


def _repeating_softmax(launch: LaunchPlan) -> set[str]:
    """The outputs for whose elements a thread would go through a row of attention's scores by itself."""
    stores = ir.walk((*launch.root.with_each_term, *launch.root.with_each_result))
    return {
        store.target.buffer.name
        for store in stores
        if isinstance(store, ir.Store)
        for total in reductions_in(store.value)
        if any(map(reductions_in, total.term)) and volume(total.axes) >= LEAST_KEYS
    }


def _widening_regions(state: State, launch: LaunchPlan) -> set[str]:
    """The outputs that read other cells of a producer or a staged tensor than the launch needs for itself.

    Such a tensor is held for the box around all its reads. For P[i] and P[n - i], that is all of P.
    """
    own = {launch.root.nest.name, *launch.attached}
    held = {*launch.attached, *(s.tensor for s in state.stagings if s.level.tensor in own)}
    needed = {
        (read.buffer, _steps(read))
        for computation in (launch.root, *launch.attached.values())
        for value in (computation.value, *computation.terms)
        for read in ir.loads(value)
    }
    by_root = launch.root.reads
    return {
        store.target.buffer.name
        for store in ir.walk((*launch.root.with_each_term, *launch.root.with_each_result))
        if isinstance(store, ir.Store)
        for read in ir.loads(store.value)
        if read.buffer.name in held
        and (read.buffer, _steps(read)) not in needed
        and (read.buffer in by_root or not all(isinstance(x, ir.Var | ir.Const) for x in read.indices))
    }


def _steps(read: ir.Element) -> tuple[frozenset[tuple[ir.Expr, int]], ...]:
    """A read's indices without their constants."""
    return tuple(frozenset(linear(index).terms.items()) for index in read.indices)
