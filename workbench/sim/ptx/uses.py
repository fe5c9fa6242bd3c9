"""How a function uses each of its instructions, where that changes the instruction's meaning."""

from collections.abc import Callable, Iterable, Sequence

from workbench.ptx import Instruction, PtxFunction, PtxModule
from workbench.ptx.control_flow import PtxLoop
from workbench.ptx.data_flow import RegisterFlow, names_in, results_and_sources
from workbench.ptx.syntax import Immediate, Operand, flattened, size_of
from workbench.sim.ptx.instructions.memory import MEMORY_ORDERS, UNCACHED, scopes_of
from workbench.sim.ptx.steps import InstructionUse

_MOST_MOVES = 6  # around a shuffle, which takes 32 bits, to pack and unpack a value of another width


class InstructionUses:
    """Finds each instruction's `InstructionUse` within a function."""

    def __init__(
        self, function: PtxFunction, flow: RegisterFlow, loops: list[PtxLoop], tested_calls: set[str]
    ) -> None:
        """`tested_calls` are the functions whose results a caller compares. This one's callees are added."""
        self.flow, self.read = (
            flow,
            {name for one in flow.reads for name in names_in(results_and_sources(one)[1])},
        )
        self.read |= (guards := {one.guard.name for one in flow.reads if one.guard})
        self.steering = flow.slice(guards)
        results = {result.name for result in function.results}
        stores = [one for one in flow.reads if one.name == "st"]
        returned = _stored_values([one for one in stores if results.intersection(flow.reads[one])], flow)
        tests = [one for one in flow.reads if one.name in ("setp", "set", "brx")]
        self.tested = flow.slice((name for one in tests for name in flow.reads[one]), through_calls=True)
        self.tested |= returned if function.name in tested_calls else set()
        if any(one.name == "ld" and scopes_of(one) in ((), ("shared",)) for one in self.tested):
            relays = [one for one in stores if scopes_of(one) in ((), ("shared",), ("local",))]
            self.tested |= _stored_values(relays, flow)
        tested_calls.update(name for one in self.tested if one.name == "call" for name in flow.reads[one])
        self.polling = returned & self.tested
        for loop in loops:
            self.polling |= polling_slice(loop, flow)
        swaps = [operands for one in flow.reads if (operands := _swap_operands(one))]
        expected = flow.slice(names_in(guess for _, guess in swaps), through_calls=True)
        origins = [flow.slice(names_in([address]), through_calls=True) for address, _ in swaps]
        # A load that computes the address is not a first guess at the cell's value.
        self.guesses = {one for one in expected if one.name == "ld" and not any(one in o for o in origins)}
        self.has_observers = not function.is_kernel or any(
            one.name == "call" or (is_strong_read(one) and self._has_users(one)) for one in flow.reads
        )

    def _has_users(self, instruction: Instruction) -> bool:
        return not self.read.isdisjoint(self.flow.writes[instruction])

    def of(self, instruction: Instruction) -> InstructionUse:
        return InstructionUse(
            has_users=self._has_users(instruction),
            steers=instruction in self.steering,
            polls=instruction in self.polling,
            is_tested=instruction in self.tested,
            feeds_cas=instruction in self.guesses,
            starts_butterfly=_starts_butterfly(instruction, self.flow),
            kept_bits=_kept_bits(instruction, self.flow),
            has_observers=self.has_observers,
        )


def _swap_operands(instruction: Instruction) -> Sequence[Operand]:
    """The address and the expected value of a compare-and-swap. With -G, `atomicCAS` is a call."""
    operands = instruction.operands
    if instruction.name == "atom" and "cas" in instruction.modifiers:
        return operands[1:3]
    is_call = instruction.name == "call" and any("atomicCAS" in name for name in names_in(operands))
    arguments = list(flattened(operands[-1])) if is_call else []
    return arguments[:2] if len(arguments) >= 3 else ()


def _stored_values(
    stores: Iterable[Instruction], flow: RegisterFlow, within: set[Instruction] | None = None
) -> set[Instruction]:
    """The instructions from which the values of these stores are computed."""
    values = (name for one in stores for name in names_in(flattened(*one.operands[1:])))
    return flow.slice(values, within, through_calls=True)


def is_strong_read(instruction: Instruction) -> bool:
    is_marked = not (MEMORY_ORDERS | UNCACHED).isdisjoint(instruction.modifiers)
    return instruction.name in ("atom", "mbarrier") or (instruction.name == "ld" and is_marked)


def functions_with(module: PtxModule, is_wanted: Callable[[Instruction], object]) -> set[str]:
    """The names of the device functions that have such an instruction, or call one that does."""
    callees = [function for function in module.functions.values() if not function.is_kernel]
    found, count = set[str](), -1
    while count != (count := len(found)):
        for callee in (callee for callee in callees if callee.name not in found):
            if any(is_wanted(one) or calls(one, found) for one in callee.instructions):
                found.add(callee.name)
    return found


def calls(instruction: Instruction, functions: set[str]) -> bool:
    """Whether it calls one of these functions by name."""
    return instruction.name == "call" and not functions.isdisjoint(names_in(instruction.operands))


def ending_slice(loop: PtxLoop, flow: RegisterFlow) -> set[Instruction]:
    """The instructions of a loop from which the conditions of its exits are computed."""
    conditions = [one.guard.name for one in loop.exits if one.guard]
    return flow.slice(conditions, set(loop.instructions), through_calls=True)


def polling_slice(loop: PtxLoop, flow: RegisterFlow) -> set[Instruction]:
    """The instructions of a loop that decide whether it goes round again.

    Jumps back count as well as exits, since a compiler may merge a loop that waits into the one around it.
    """
    conditions = [one.guard.name for one in loop.jumps_back if one.guard]
    repeating = flow.slice(conditions, set(loop.instructions), through_calls=True)
    return repeating | ending_slice(loop, flow) | _relayed_reads(loop, flow)


def _relayed_reads(loop: PtxLoop, flow: RegisterFlow) -> set[Instruction]:
    """The reads of global memory that may end a loop by way of shared memory.

    That is how a whole block waits: one thread tries a lock, and tells the others across a barrier.
    """

    def in_shared(name: str, instructions: Iterable[Instruction]) -> list[Instruction]:
        return [one for one in instructions if one.name == name and scopes_of(one) == ("shared",)]

    if not in_shared("ld", ending_slice(loop, flow)):
        return set()
    sources = _stored_values(in_shared("st", loop.instructions), flow, set(loop.instructions))
    return {one for one in sources if one.name in ("ld", "atom") and scopes_of(one) != ("shared",)}


def _sole_definition(names: Iterable[str], flow: RegisterFlow) -> Instruction | None:
    """The instruction that writes the first of these registers, if only one does."""
    definitions = flow.definitions.get(next(iter(names), ""), [])
    return definitions[0] if len(definitions) == 1 else None


def _kept_bits(instruction: Instruction, flow: RegisterFlow) -> int | None:
    """For `or(and(loaded, mask), field)`, the position of the `and`. That is how a bit-field is set."""
    for position, source in enumerate(instruction.operands[1:] if instruction.name == "or" else ()):
        masking = _sole_definition(names_in([source]), flow)
        if not masking or masking.name != "and" or not isinstance(mask := masking.operands[-1], Immediate):
            continue
        load = _sole_definition(names_in(masking.operands[1:2]), flow)
        if load and load.name == "ld":
            cleared = ~mask.value % 256 ** size_of(masking.modifiers[0])
            if cleared & (cleared + (cleared & -cleared)) == 0:  # the cleared bits are one run
                return position
    return None


def _starts_butterfly(instruction: Instruction, flow: RegisterFlow) -> bool:
    """Whether it is `fma(a, b, shuffle_xor(a * b))`, which compilers make of a warp's sum of products."""
    if instruction.name != "fma":
        return False
    factors, names, is_shuffled = set(instruction.operands[1:3]), names_in(instruction.operands[3:]), False
    for _ in range(_MOST_MOVES + 2):
        if not (source := _sole_definition(names, flow)):
            break
        if source.name == "mul":
            return is_shuffled and set(source.operands[1:]) == factors
        if source.name not in ("mov", "cvt", "or") and "bfly" not in source.modifiers:
            break
        names, is_shuffled = iter(flow.reads[source]), is_shuffled or source.name == "shfl"
    return False
