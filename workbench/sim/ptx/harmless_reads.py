"""Reads of global memory that another thread may overwrite with no barrier between, and no harm done.

Triton makes both kinds when it updates an array in place. It may load in one layout, and shuffle to another
for the store. And where a block has more threads than a tile has elements, all load but only some store.
"""

from collections.abc import Mapping, Sequence

from workbench.ptx import Instruction
from workbench.ptx.control_flow import PtxLoop
from workbench.ptx.data_flow import RegisterFlow, names_in
from workbench.ptx.syntax import flattened
from workbench.sim.ptx.instructions.memory import scopes_of
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.sanitizer.races import HarmlessReads


def harmless_reads(
    store: Instruction, flow: RegisterFlow, loops: Sequence[PtxLoop], steps: Mapping[Instruction, PtxStep]
) -> HarmlessReads:
    """The sites of such reads for one store. `steps` are the function's, in the order of its blocks."""
    order = list(steps)
    loads = {one for one in order if one.name == "ld" and scopes_of(one) in ((), ("global",))}

    def sources(user: Instruction, values: list[str]) -> set[Instruction]:
        return flow.slice(values, set(order[: order.index(user)]))

    def is_only_stored(load: Instruction) -> bool:
        """Whether its value reaches nothing but arithmetic and the stores that this one's guard skips."""
        first = next((loop.instructions[0] for loop in loops if load in loop.instructions), load)
        later = order[order.index(first) :]
        users = [one for one in later if one is not load and not steps[one].semantics.compute]
        needed = [one for one in users if (one.name, one.guard) != ("st", store.guard)]
        return load not in flow.slice((name for one in needed for name in flow.reads[one]), set(later))

    def sites(chosen: set[Instruction]) -> list[int]:
        """A line of CUDA counts only if all its loads do."""
        return list({steps[one].site for one in loads & chosen} - {steps[one].site for one in loads - chosen})

    stored = sources(store, list(names_in(flattened(*store.operands[1:]))))
    shuffled = [sources(one, flow.reads[one]) for one in stored if one.name == "shfl"]
    only_stored = {load for load in loads & stored if store.guard and is_only_stored(load)}
    return HarmlessReads(sites(set[Instruction]().union(*shuffled)), sites(only_stored))
