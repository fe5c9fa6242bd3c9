"""A kernel of a PTX module, with the functions that it calls, analysed and decoded once for all its runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from workbench.cuda.handwritten import CudaKernel, compile_kernel, demangle
from workbench.cuda.handwritten.translation import PRELUDE
from workbench.errors import KernelError
from workbench.ptx import Instruction, PtxFunction, PtxModule
from workbench.ptx.control_flow import ENDINGS, JUMPS, BasicBlock, basic_blocks
from workbench.ptx.data_flow import RegisterFlow, names_in, pointed_to, pointer_origins, results_and_sources
from workbench.ptx.syntax import SINK, Identifier, Immediate, MemoryOperand, Register
from workbench.sim.lanes import Mask, Tracked
from workbench.sim.ptx.address_space import GRID_WORKSPACE, MemoryPlan
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.harmless_reads import harmless_reads
from workbench.sim.ptx.instructions import semantics_of, waits_of
from workbench.sim.ptx.instructions.memory import access_shape
from workbench.sim.ptx.instructions.special_registers import UNSUPPORTED
from workbench.sim.ptx.loops import LoopSummary, summary_of
from workbench.sim.ptx.product_registers import watch_product_registers
from workbench.sim.ptx.source_lines import SourceLines
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.uses import InstructionUses, calls, functions_with, is_strong_read
from workbench.sim.ptx.values import ADDRESS, U32, immediate

CONTROL = JUMPS | ENDINGS | {"call"}
_WRITERS = ("st", "atom", "red")


@dataclass(eq=False)
class DecodedBlock:
    """A basic block's steps. Other blocks are given by their numbers in the whole program."""

    function: PtxFunction
    steps: list[PtxStep]
    last: PtxStep | None  # a step after those that jumps, returns, calls or waits
    targets: list[int]
    next: int | None
    live: set[str]  # the registers that are needed from its start
    latch: int | None = None  # for the header of a loop: the block that closes that loop
    closes: LoopSummary | None = None  # for a latch
    only_exits: bool = False


@dataclass(eq=False)
class DecodedFunction:
    """A function's analyses, and where its blocks begin."""

    function: PtxFunction
    entry: int
    blocks: list[BasicBlock]
    flow: RegisterFlow
    steps: dict[Instruction, PtxStep] = field(default_factory=dict)
    readers: dict[str, list[Instruction]] = field(default_factory=dict)  # of each register, in order

    def first_use(self, name: str) -> int:
        """The site that first uses a register, or a copy of it."""
        copies, users = [name], []
        for copy in copies:
            for reader in self.readers.get(copy, ()):
                if _passes_value_on(reader):
                    copies += [result for result in self.flow.writes[reader] if result not in copies]
                else:
                    users.append(reader)
        return self.steps[min(users or self.readers[name], key=lambda user: user.line)].site


class PtxProgram:
    """The blocks of a kernel and of the functions that it may call, in one list."""

    def __init__(
        self, module: PtxModule, kernel: str, cuda: CudaKernel | None = None, at_calls: bool = False
    ) -> None:
        """`kernel` is the entry's name in the PTX. `cuda` is what it was compiled from, if that is known.

        `at_calls` is for `SourceLines`.
        """
        self.module, self.kernel, self.name = (
            module,
            module.functions[kernel],
            cuda.name if cuda else demangle(kernel),
        )
        self.lines, self.plan = SourceLines(module, cuda, at_calls), MemoryPlan()
        self.blocks: list[DecodedBlock] = []
        self.functions: dict[str, DecodedFunction] = {}
        self.used: set[str] = set()  # the names of variables and functions that it can reach
        self.most_live = 0  # registers
        self._tested_calls: set[str] = set()
        unvisited: list[tuple[str, int | None]] = [(kernel, None)]
        while unvisited:
            name, site = unvisited.pop(0)
            if name not in self.used:
                self.used.add(name)
                unvisited += self._visit(name, site)
        self.steps = {one: step for each in self.functions.values() for one, step in each.steps.items()}
        self.has_epochs = any(step.semantics.orders for step in self.steps.values())
        self.has_products = any(one.name == "wgmma" for one in self.steps)
        self.has_tiles = self.has_products or any("bulk" in one.modifiers for one in self.steps)
        self.may_spin = any(block.closes and block.closes.spins for block in self.blocks)
        self.source = self.lines.source_map(self.name, self.may_spin)

    @cached_property
    def unoptimized(self) -> "PtxProgram | None":
        """The same CUDA compiled with -G, which makes only the accesses that the text has."""
        if (
            not (cuda := self.lines.cuda) or self.has_products
        ):  # -G stores accumulators while they are in flight
            return None
        source = replace(cuda.source, options=(*cuda.source.options, "-G"))
        try:
            plain = compile_kernel(source, cuda.arch, cuda.name, dict(cuda.defines))
        except KernelError:
            return None
        return PtxProgram(plain.module, plain.entry, plain, self.lines.at_calls)

    @property
    def is_cooperative(self) -> bool:
        """Whether it has a barrier of the whole grid, so that all its blocks must run at once."""
        # With -G, `this_grid()` reads the barrier's address even if nothing waits there.
        return self.may_spin and self.used.issuperset(GRID_WORKSPACE)

    @cached_property
    def static_shared_bytes(self) -> int:
        scopes, end = (
            [self.module.variables, *(each.function.variables for each in self.functions.values())],
            0,
        )
        for variable in (variable for scope in scopes for variable in scope.values()):
            if variable.space == "shared" and variable.size and variable.name in self.used:
                end += -end % variable.align + variable.size
        return end

    @cached_property
    def uses_local_array(self) -> bool:
        return self.lines.uses_local_array(self.kernel)

    @cached_property
    def _strong_readers(self) -> set[str]:
        return functions_with(self.module, is_strong_read)

    @cached_property
    def returns(self) -> set[PtxStep] | None:
        """The jumps of early `return` statements. None if it is optimized, which merges jumps."""
        if not self.lines.cuda or {"-G", "--device-debug"}.isdisjoint(self.lines.cuda.source.options):
            return None
        waiting = functions_with(self.module, waits_of)
        return {jump for decoded in self.functions.values() for jump in self._early_returns(decoded, waiting)}

    def _early_returns(self, decoded: DecodedFunction, waiting: set[str]) -> Iterator[PtxStep]:
        """The `return`s after which a function waits no more. `waiting` are the functions that may wait."""
        blocks = decoded.blocks
        waits = {one: b for b in blocks for one in b.instructions if waits_of(one) or calls(one, waiting)}
        may_wait, last_wait = set(waits.values()), max((one.line for one in waits), default=0)
        while earlier := {b for b in blocks if may_wait.intersection(b.successors)} - may_wait:
            may_wait |= earlier
        for block in (b for b in blocks if b.targets and not b.next and may_wait.isdisjoint(b.targets)):
            jump = decoded.steps[block.instructions[-1]]
            # A device function's last `return` skips nothing, and its thread goes on.
            is_early = decoded.function.is_kernel or jump.instruction.line < last_wait
            if is_early and self.lines.has_return(self.lines.locate(jump.site)[1]):
                yield jump

    def _visit(self, name: str, site: int | None) -> Iterator[tuple[str, int | None]]:
        """Decode what has this name, and give the names that it mentions, each with the site that does."""
        if variable := self.module.variables.get(name):
            addresses = (value[0] if isinstance(value, tuple) else value for value in variable.initial)
            yield from ((address.name, site) for address in addresses if isinstance(address, Identifier))
        elif (function := self.module.functions.get(name)) and function.has_body:
            decoded = self._decode(function, site)
            for name in sorted(self.blocks[decoded.entry].live):
                yield name, decoded.steps[decoded.readers[name][0]].site

    def _decode(self, function: PtxFunction, call_site: int | None) -> DecodedFunction:
        blocks = basic_blocks(function, lambda instruction: waits_of(instruction) is not None)
        flow, entry = RegisterFlow(blocks), len(self.blocks)
        self.functions[function.name] = decoded = DecodedFunction(function, entry, blocks, flow)
        loops = list(dict.fromkeys(loop for block in blocks for loop in block.loops))
        uses = InstructionUses(function, flow, loops, self._tested_calls)
        site = call_site
        for block in blocks:
            dying, live = flow.last_uses(block)
            self.most_live = max(self.most_live, live)
            steps = []
            for instruction, names in zip(block.instructions, dying):
                # With -G, a library's inlined code names no caller. It belongs to the line before it.
                site = self.lines.site(instruction, site if call_site is None else call_site)
                steps.append(_step(instruction, site, uses.of(instruction), names))
                for name in flow.reads[instruction]:
                    decoded.readers.setdefault(name, []).append(instruction)
            decoded.steps.update(zip(block.instructions, steps))
            self.blocks.append(self._block(decoded, block, steps))
        for loop in loops:
            self.blocks[entry + loop.header.number].latch = entry + loop.latch.number
            self.blocks[entry + loop.latch.number].closes = summary_of(
                loop, flow, decoded.steps, self._strong_readers
            )
        for store in (step for step in decoded.steps.values() if step.instruction.name == "st"):
            store.harmless_reads = cache(
                partial(harmless_reads, store.instruction, flow, loops, decoded.steps)
            )
        watch_product_registers(flow, decoded.steps)
        self._plan_memory(function, flow)
        return decoded

    def _block(self, decoded: DecodedFunction, block: BasicBlock, steps: list[PtxStep]) -> DecodedBlock:
        function, entry = decoded.function, decoded.entry
        last = steps.pop() if steps and (steps[-1].waits or steps[-1].instruction.name in CONTROL) else None
        if last and last.waits:
            before = last.instruction if function.is_kernel and not block.loops else None
            in_kernel = partial(self.lines.may_return, self.kernel.instructions, before)
            in_helper = partial(self.lines.helper_may_return, function, last.instruction)
            last.allows_exits = cache(lambda: in_kernel() or in_helper())
        ends = last.instruction.name if last and not last.instruction.guard and not steps else ""
        return DecodedBlock(
            function,
            steps,
            last,
            [entry + target.number for target in block.targets],
            entry + block.next.number if block.next else None,
            decoded.flow.live[block],
            only_exits=ends == "exit" or (ends == "ret" and function.is_kernel),
        )

    def _plan_memory(self, function: PtxFunction, flow: RegisterFlow) -> None:
        """Guess how wide each array's accesses are, and which arrays are written. A run corrects that."""
        origins = pointer_origins(function, flow)
        for instruction in flow.reads:
            for operand in instruction.operands:
                if isinstance(operand, MemoryOperand):
                    shape = access_shape(instruction, instruction.modifiers)
                    size = shape.size if shape and instruction.name in ("ld", *_WRITERS) else U32.itemsize
                    writes = instruction.name in _WRITERS or not {"store", "bulk_group"}.isdisjoint(
                        instruction.modifiers
                    )
                    for key in pointed_to(operand, origins):
                        self.plan.expect(key, size, writes)


def _passes_value_on(instruction: Instruction) -> bool:
    """Whether it may be the compiler's way to join two branches' values, or part of a variable's mark."""
    is_mark = bool(instruction.origin) and instruction.origin[0][0] == PRELUDE
    return is_mark or instruction.name in ("mov", "selp") or instruction.opcode in ("or.pred", "and.pred")


def _lacking(what: str) -> Semantics:
    """Semantics that raise an error for the first thread that gets there."""

    def refuse(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
        raise state.unsupported(step, what)

    return Semantics((), refuse)


def _step(instruction: Instruction, site: int, use: InstructionUse, dying: list[str]) -> PtxStep:
    results, sources = results_and_sources(instruction)
    waits = waits_of(instruction)
    if instruction.name in CONTROL:
        semantics: Semantics | None = Semantics([None] * len(sources))
    else:
        semantics = semantics_of(instruction, use)
    special = next((name for name in names_in(results + sources) if UNSUPPORTED.match(name)), None)
    if special or semantics is None or len(semantics.operands) not in (0, len(sources)):
        what = f"the register {special}" if special else f"the PTX instruction `{instruction.opcode}`"
        semantics, waits = _lacking(what), None
    names = [result.name if isinstance(result, Register) else SINK for result in results]
    step = PtxStep(instruction, site, semantics, [], [], [], names, dying, waits)
    step.kept_bits = use.kept_bits
    step.divides = instruction.name in ("div", "rem") and not {"f32", "f64"} & set(instruction.modifiers)
    for position, (source, dtype) in enumerate(zip(sources, semantics.operands)):
        source = source.base if isinstance(source, MemoryOperand) else source
        step.constants.append(
            immediate(source.value, dtype or ADDRESS) if isinstance(source, Immediate) else None
        )
        if isinstance(source, Register | Identifier):
            step.registers.append((position, source.name, dtype))
        if isinstance(source, Register) and source.negated:
            step.adjustments.append((position, np.logical_not))
        elif isinstance(source, Identifier) and source.offset:
            step.adjustments.append((position, partial(np.add, immediate(source.offset, dtype or ADDRESS))))
    return step
