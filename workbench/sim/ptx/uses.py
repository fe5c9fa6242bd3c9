"""How a function uses each of its instructions, where that changes the instruction's meaning."""

from collections.abc import Iterable

from workbench.ptx import Instruction, PtxFunction
from workbench.ptx.control_flow import PtxLoop
from workbench.ptx.data_flow import RegisterFlow, names_in, results_and_sources
from workbench.ptx.syntax import flattened
from workbench.sim.ptx.instructions.memory import MEMORY_ORDERS, scopes_of
from workbench.sim.ptx.steps import InstructionUse

_MOST_MOVES = 6  # around a shuffle, which takes 32 bits, to pack and unpack a value of another width


class InstructionUses:
    """Finds each instruction's `InstructionUse` within a function."""

    def __init__(self, function: PtxFunction, flow: RegisterFlow, loops: list[PtxLoop]) -> None:
        self.flow, self.read = (
            flow,
            {name for one in flow.reads for name in names_in(results_and_sources(one)[1])},
        )
        self.read |= (guards := {one.guard.name for one in flow.reads if one.guard})
        self.steering = flow.slice(guards)
        self.polling = set[Instruction]()
        for loop in loops:
            self.polling |= ending_slice(loop, flow) | relayed_reads(loop, flow)
        swaps = [one for one in flow.reads if one.name == "atom" and "cas" in one.modifiers]
        expected = flow.slice(name for swap in swaps for name in names_in(swap.operands[2:3]))
        origins = [flow.slice(names_in(swap.operands[1:2])) for swap in swaps]
        # A load that only computes the address, or the value to swap in, is no guess at the cell's value.
        self.guesses = {one for one in expected if one.name == "ld" and not any(one in o for o in origins)}
        self.has_observers = not function.is_kernel or any(
            one.name == "call" or (is_strong_read(one) and self._has_users(one)) for one in flow.reads
        )

    def _has_users(self, instruction: Instruction) -> bool:
        return not self.read.isdisjoint(self.flow.writes[instruction])

    def of(self, instruction: Instruction) -> InstructionUse:
        steers, polls, feeds_cas = (
            instruction in found for found in (self.steering, self.polling, self.guesses)
        )
        return InstructionUse(
            self._has_users(instruction),
            steers,
            polls,
            feeds_cas,
            _starts_butterfly(instruction, self.flow),
            self.has_observers,
        )


def is_strong_read(instruction: Instruction) -> bool:
    is_marked = not MEMORY_ORDERS.union(["volatile", "cg", "cv"]).isdisjoint(instruction.modifiers)
    return instruction.name in ("atom", "mbarrier") or (instruction.name == "ld" and is_marked)


def ending_slice(loop: PtxLoop, flow: RegisterFlow) -> set[Instruction]:
    """The instructions of a loop from which the conditions of its exits are computed."""
    return flow.slice([one.guard.name for one in loop.exits if one.guard], set(loop.instructions))


def relayed_reads(loop: PtxLoop, flow: RegisterFlow) -> set[Instruction]:
    """The reads of global memory that may end a loop by way of shared memory.

    That is how a whole block waits: one thread tries a lock, and tells the others across a barrier.
    """

    def in_shared(name: str, instructions: Iterable[Instruction]) -> list[Instruction]:
        return [one for one in instructions if one.name == name and scopes_of(one) == ("shared",)]

    if not in_shared("ld", ending_slice(loop, flow)):
        return set()
    stores = in_shared("st", loop.instructions)
    values = [name for store in stores for name in names_in(flattened(*store.operands[1:]))]
    sources = flow.slice(values, set(loop.instructions))
    return {one for one in sources if one.name in ("ld", "atom") and scopes_of(one) != ("shared",)}


def _starts_butterfly(instruction: Instruction, flow: RegisterFlow) -> bool:
    """Whether it is `fma(a, b, shuffle_xor(a * b))`, which compilers make of a warp's sum of products."""
    if instruction.name != "fma":
        return False
    factors, names, is_shuffled = set(instruction.operands[1:3]), names_in(instruction.operands[3:]), False
    for _ in range(_MOST_MOVES + 2):
        definitions = flow.definitions.get(next(names, ""), [])
        if len(definitions) != 1:
            break
        (source,) = definitions
        if source.name == "mul":
            return is_shuffled and set(source.operands[1:]) == factors
        if source.name not in ("mov", "cvt", "or") and "bfly" not in source.modifiers:
            break
        names, is_shuffled = iter(flow.reads[source]), is_shuffled or source.name == "shfl"
    return False
