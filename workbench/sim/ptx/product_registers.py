"""Finds the instructions that touch the registers of a `wgmma`, so that only those are checked for it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

from workbench.ptx import Instruction
from workbench.ptx.data_flow import RegisterFlow, names_in, results_and_sources
from workbench.sim.lanes import Mask
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.instructions.wgmma import product_form_of
from workbench.sim.ptx.steps import PtxStep


def watch_product_registers(flow: RegisterFlow, steps: Mapping[Instruction, PtxStep]) -> None:
    """Give a `watch` to each of a function's steps that uses such a register, or a copy of one."""
    forms = [form for one in steps if one.name == "wgmma" and (form := product_form_of(one))]
    if not forms:
        return
    moves = {one for one in steps if one.name == "mov"}
    copies, origins = defaultdict[str, list[str]](list), defaultdict(list)
    for move in moves:
        for name in _sources(move):
            copies[name] += flow.writes[move]
            for result in flow.writes[move]:
                origins[result].append(name)
    own = {name for form in forms for name in form.accumulators}
    accumulators = _reached(own, copies)
    written = accumulators | _reached({*own, *(name for form in forms for name in form.inputs)}, origins)
    for one, step in steps.items():
        writes = [name for name in flow.writes[one] if name in written]
        reads = [name for name in _sources(one) if name in (written if one in moves else accumulators)]
        if one.name != "wgmma" and (reads or writes):
            step.watch = partial(_rename if one in moves else _access, step, reads, writes)


def _sources(instruction: Instruction) -> list[str]:
    return list(names_in(results_and_sources(instruction)[1]))


def _reached(names: Iterable[str], neighbours: Mapping[str, list[str]]) -> set[str]:
    unvisited = list(found := set(names))
    while unvisited:
        unvisited += (new := set(neighbours.get(unvisited.pop(), ())) - found)
        found |= new
    return found


def _rename(step: PtxStep, reads: list[str], writes: list[str], state: GroupState, mask: Mask) -> None:
    state.products.rename(step.site, reads, writes, mask)


def _access(step: PtxStep, reads: list[str], writes: list[str], state: GroupState, mask: Mask) -> None:
    # A fence names no register, so a compiler may move plain arithmetic past it.
    state.products.access(step.site, reads, writes, mask, may_have_moved=not step.waits)
