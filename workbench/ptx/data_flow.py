"""What instructions read and write, and the analyses that follow from that.

The name of a variable counts as a register that holds its address from the function's start.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from workbench.ptx.control_flow import JUMPS, BasicBlock
from workbench.ptx.syntax import (
    SINK,
    Identifier,
    Instruction,
    MemoryOperand,
    Operand,
    OperandList,
    PtxFunction,
    Register,
    flattened,
)

CARRY = "%carry"  # the carry flag, as a register
_WITHOUT_RESULT = frozenset({"bar", "barrier", "call", "cp", "nanosleep", "pmevent", "setmaxnreg", *JUMPS})
_KEEPS_POINTER = frozenset({"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or", "xor"})


def results_and_sources(instruction: Instruction) -> tuple[list[Operand], list[Operand]]:
    """An instruction's operands, with vectors flattened, labels left out, and the carry flag added."""
    name, operands = instruction.name, instruction.operands
    if name in JUMPS or (name == "call" and any(isinstance(operand, Register) for operand in operands)):
        operands = operands[:-1]  # a label, or the prototype of a call through a pointer
    has_result = name not in _WITHOUT_RESULT or "red" in instruction.modifiers
    has_result &= "wait_group" not in instruction.modifiers
    count = int(has_result and bool(operands) and not isinstance(operands[0], MemoryOperand))
    results, sources = list(flattened(*operands[:count])), list(flattened(*operands[count:]))
    if name == "wgmma":  # it names its accumulators once, and reads them too
        sources = results + sources
    elif name == "cp":  # the coordinates of a box follow its tensor map
        sources = [part for one in sources for part in (one, *flattened(*getattr(one, "rest", ())))]
    if "cc" in instruction.modifiers:
        results.append(Register(CARRY))
    if name in ("addc", "subc", "madc"):
        sources.append(Register(CARRY))
    return results, sources


def result_size(instruction: Instruction) -> int:
    """The bytes of the registers that it writes. Those of `ld` and `cvt` may be wider than its type."""
    results = results_and_sources(instruction)[0]
    return max((result.size for result in results if isinstance(result, Register)), default=0)


def names_in(operands: Iterable[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, MemoryOperand):
            yield from names_in([operand.base, *flattened(*operand.rest)])
        elif isinstance(operand, Register | Identifier) and operand.name != SINK:
            yield operand.name


class RegisterFlow:
    """The registers that a function's instructions read and write, and where each register is live."""

    def __init__(self, blocks: Sequence[BasicBlock]) -> None:
        self.reads: dict[Instruction, list[str]] = {}
        self.writes: dict[Instruction, list[str]] = {}
        self.definitions: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in (instruction for block in blocks for instruction in block.instructions):
            results, sources = results_and_sources(instruction)
            self.reads[instruction], self.writes[instruction] = (
                list(names_in(sources)),
                list(names_in(results)),
            )
            if instruction.guard:  # threads that skip it keep the results' old values
                self.reads[instruction] += [instruction.guard.name, *self.writes[instruction]]
            for name in self.writes[instruction]:
                self.definitions[name].append(instruction)
        self.live = self._live_at_starts(blocks)

    def _live_at_starts(self, blocks: Sequence[BasicBlock]) -> dict[BasicBlock, set[str]]:
        live: dict[BasicBlock, set[str]] = {block: set() for block in blocks}
        written = {
            block: {name for one in block.instructions for name in self.writes[one]} for block in blocks
        }
        for block in blocks:
            for instruction in reversed(block.instructions):
                live[block].difference_update(self.writes[instruction])
                live[block].update(self.reads[instruction])
        size = -1
        while size != (size := sum(map(len, live.values()))):
            for block in reversed(blocks):
                for successor in block.successors:
                    live[block] |= live[successor] - written[block]
        return live

    def last_uses(self, block: BasicBlock) -> tuple[list[list[str]], int]:
        """The registers that die at each of a block's instructions, and the most that live at once."""
        live = set[str]().union(*(self.live[successor] for successor in block.successors))
        dying, most = [], len(live)
        for instruction in reversed(block.instructions):
            reads, writes = self.reads[instruction], self.writes[instruction]
            dying.append([name for name in {*reads, *writes} if name not in live])
            live.difference_update(writes)
            live.update(reads)
            most = max(most, len(live))
        return dying[::-1], most

    @cached_property
    def slot_writers(self) -> dict[str, list[Instruction]]:
        """For each variable that passes an argument to a call, its stores, and for a result, the call."""
        writers = defaultdict(list)
        for instruction in self.reads:
            first = instruction.operands[:1]
            is_result = instruction.name == "call" and isinstance(first[0], OperandList)
            if is_result or (instruction.name == "st" and "param" in instruction.modifiers):
                for name in names_in(flattened(*first)):
                    writers[name].append(instruction)
        return writers

    def slice(
        self, names: Iterable[str], within: set[Instruction] | None = None, through_calls: bool = False
    ) -> set[Instruction]:
        """The instructions, of those `within` if given, from whose results these registers are computed.

        With `through_calls`, a call's result counts as computed from its arguments.
        """
        unvisited = list(seen := set(names))
        found, slots = set(), self.slot_writers if through_calls else {}
        while unvisited:
            name = unvisited.pop()
            for instruction in self.definitions.get(name) or slots.get(name) or ():
                if instruction not in found and (within is None or instruction in within):
                    found.add(instruction)
                    unvisited += (new := set(self.reads[instruction]) - seen)
                    seen |= new
        return found


def pointer_key(param: str, offset: int) -> str:
    """What `pointer_origins` calls a pointer that is `offset` bytes into a kernel's parameter."""
    return f"{param}+{offset}"


def pointed_to(place: MemoryOperand, origins: Mapping[str, set[str]]) -> frozenset[str]:
    """The `pointer_origins` of an address. A tensor map stands for the array whose address it begins with."""
    keys = frozenset(key for name in names_in([place.base]) for key in origins[name])
    return frozenset(pointer_key(key, 0) for key in keys if "+" not in key) if place.rest else keys


def pointer_origins(function: PtxFunction, flow: RegisterFlow) -> dict[str, set[str]]:
    """For each register, the variables and pointer parameters that it may point into.

    It is a guess: it loses pointers that pass through memory, and takes a 64-bit number for a pointer.
    """
    origins: dict[str, set[str]] = defaultdict(set)
    users: dict[str, list[str]] = defaultdict(list)
    params = {param.name for param in function.params}
    for instruction, reads in flow.reads.items():
        results, operands = flow.writes[instruction], instruction.operands
        for operand in operands:
            if isinstance(
                base := operand.base if isinstance(operand, MemoryOperand) else operand, Identifier
            ):
                origins[base.name].add(base.name)
        if instruction.name in _KEEPS_POINTER:
            for name in reads:
                users[name] += results
        elif instruction.name == "ld" and instruction.opcode.endswith("64") and params.intersection(reads):
            start = next(operand.offset for operand in operands if isinstance(operand, MemoryOperand))
            for position, name in enumerate(results):
                origins[name].add(pointer_key(reads[0], start + 8 * position))
    unvisited = list(origins)
    while unvisited:
        for user in users[name := unvisited.pop()]:
            if not origins[name] <= origins[user]:
                origins[user] |= origins[name]
                unvisited.append(user)
    return origins
