"""The instructions that do more than compute registers from registers, and the table that finds each.

A decoder takes an instruction and its use. It returns its semantics, or None for a form that it lacks.
"""

from collections.abc import Callable

from workbench.ptx import Instruction
from workbench.ptx.data_flow import CARRY, result_size, results_and_sources
from workbench.ptx.syntax import Register
from workbench.sim.lanes import Value
from workbench.sim.ptx.instructions import (
    atomics,
    barriers,
    copies,
    matrices,
    mbarriers,
    memory,
    special_registers,
    warps,
    wgmma,
    wmma,
)
from workbench.sim.ptx.operations import Operation, find_operation
from workbench.sim.ptx.steps import InstructionUse, Semantics, Waits
from workbench.sim.ptx.values import UNSIGNED, Dtype, reinterpreted

DECODERS: dict[str, Callable[[Instruction, InstructionUse], Semantics | None]] = {
    **memory.DECODERS,
    **atomics.DECODERS,
    **barriers.DECODERS,
    **mbarriers.DECODERS,
    **copies.DECODERS,
    **warps.DECODERS,
    **matrices.DECODERS,
    **wgmma.DECODERS,
    **wmma.DECODERS,
}


def semantics_of(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """What an instruction does, or None if that is not known. Jumps and calls are the scheduler's."""
    if decoder := DECODERS.get(instruction.name):
        return decoder(instruction, use)
    if special_registers.reads_clock(instruction):
        return special_registers.CLOCK
    results, sources = (
        len(listed) - listed.count(Register(CARRY)) for listed in results_and_sources(instruction)
    )
    operation = find_operation(instruction.opcode, results, sources)
    if operation and use.starts_butterfly:
        operation = _unfused(instruction.opcode) or operation
    if operation and instruction.name == "cvt" and (size := result_size(instruction)):
        convert, register = operation.compute, UNSIGNED[size]
        operation = operation._replace(compute=lambda *sources: _filling(register, convert(*sources)))
    return Semantics(operation.operands, compute=operation.compute) if operation else None


def _filling(register: Dtype, value: Value) -> Value:
    """A value extended by its own sign, if it is narrower than its register."""
    return reinterpreted(value, register) if value.itemsize < register.itemsize else value


def _unfused(opcode: str) -> Operation | None:
    """An `fma` as the product and the sum that the source code had, each rounded.

    Fused, the first step of a butterfly sum leaves the lanes with totals that differ by a rounding error.
    They often all store that total in one cell, which would then count as a race.
    """
    multiply, add = (find_operation(opcode.replace("fma", name), 1, 2) for name in ("mul", "add"))
    if not multiply or not add:
        return None
    return Operation(lambda a, b, c: add.compute(multiply.compute(a, b), c), add.operands[:1] * 3)


def waits_of(instruction: Instruction) -> Waits | None:
    """Whom an instruction waits for, if anyone."""
    name, modifiers = instruction.name, instruction.modifiers
    if name in ("bar", "barrier"):
        return Waits.MEMBERS if "warp" in modifiers else None if "cluster" in modifiers else Waits.BARRIER
    if name == "wgmma":
        return Waits.WARPGROUP
    if "sync" in modifiers and name != "setmaxnreg":
        return Waits.WARP if "aligned" in modifiers else Waits.MEMBERS
    return None
