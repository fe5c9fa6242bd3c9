"""Hopper's `wgmma`: the product of a warpgroup, with its fence, its commits and its waits; and `setmaxnreg`.

This file reads the opcodes and the operands. sim/warpgroup_instructions.py multiplies, and
sanitizer/warpgroups.py reads the tiles and keeps track of what is in flight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.ir.matrix_instructions import (
    ELEMENT_BITS,
    MatrixInstruction,
    find_matrix_instruction,
)
from workbench.ptx import Instruction
from workbench.ptx.data_flow import names_in
from workbench.ptx.syntax import Immediate, OperandList, flattened
from workbench.shared_layouts import MatrixDescriptor
from workbench.sim import warpgroup_instructions
from workbench.sim.lanes import Mask, Tracked, merged_poison, settled
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.instructions.matrices import (
    as_numbers,
    fragment_numbers,
    register_dtypes,
    result_registers,
    shape_of,
)
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import BOOL, U32, U64
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.warpgroups import SharedOperand

_BASE_OFFSET = 7 << 49  # the bits of a descriptor that shift its swizzle's pattern


class ProductForm(NamedTuple):
    """What the text of a `wgmma.mma_async` says."""

    mma: MatrixInstruction
    accumulators: list[str]
    inputs: list[str]  # the registers of A, if it is not in shared memory
    sign: int  # of the product
    is_k_major: tuple[bool, bool]  # for A and B


def product_form_of(instruction: Instruction) -> ProductForm | None:
    """None for any other instruction, and for a form that is not simulated: sparse, or on single bits."""
    modifiers, operands = instruction.modifiers, instruction.operands
    types = [modifier for modifier in modifiers if modifier in ELEMENT_BITS]
    others = set(modifiers) - {
        "sync",
        "aligned",
        "satfinite",
        "m{}n{}k{}".format(*shape_of(instruction)),
        *types,
    }
    if instruction.name != "wgmma" or others != {"mma_async"} or len(types) != 3 or len(operands) < 4:
        return None
    if not (mma := find_matrix_instruction("wgmma", shape_of(instruction), (*types, types[0]))):
        return None
    in_registers = isinstance(operands[1], OperandList)
    options = [operand.value for operand in operands[4:] if isinstance(operand, Immediate)]
    signs, transposes = options[:2] or [1, 1], [0] * in_registers + options[2:] if options[2:] else [0, 0]
    counts = [len(list(flattened(operand))) for operand in operands[:2]]
    if counts != [mma.d.registers, mma.a.registers if in_registers else 1] or len(signs + transposes) != 4:
        return None
    accumulators, inputs = (list(names_in(flattened(operand))) for operand in operands[:2])
    return ProductForm(
        mma, accumulators, inputs * in_registers, signs[0] * signs[1], (not transposes[0], not transposes[1])
    )


def decode_wgmma(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    match instruction.modifiers:
        case ("fence", "sync", "aligned"):
            return Semantics((), _fence)
        case ("commit_group", "sync", "aligned"):
            return Semantics((), _commit)
        case ("wait_group", "sync", "aligned"):
            return Semantics((U32,), _wait)
    if not (form := product_form_of(instruction)):
        return None
    mma, options = form.mma, len(instruction.operands) - 4
    of_d = register_dtypes(mma.d, instruction)
    of_a = [U32] * mma.a.registers if isinstance(instruction.operands[1], OperandList) else [U64]

    def multiply(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        *a, b, keeps = operands[len(of_d) : len(operands) - options]
        state.products.start(step.site, form.accumulators, form.inputs, mask)
        value, poison = _products(state, step, mask, form, a, b)
        if (keeps := settled(state.decided(step, keeps, mask, "a wgmma's scale-d"))) is not False:
            old, old_poison = fragment_numbers(operands, mma.d)
            value = value + (old if keeps is True else np.where(keeps, old, 0))
            poison = merged_poison(poison, None if old_poison is None else old_poison * keeps)
        return result_registers(Tracked(value, poison), mma.d, "satfinite" in instruction.modifiers)

    return Semantics((*of_d, *of_a, U64, BOOL, *[None] * options), multiply)


def _products(
    state: GroupState, step: PtxStep, mask: Mask, form: ProductForm, a: Sequence[Tracked], b: Tracked
) -> Tracked:
    """Each thread's fragment of its warpgroup's `a @ b`."""
    group, mma = state.group, form.mma

    def locate(bits: int, threads: Mask) -> tuple[Allocation, MatrixDescriptor]:
        if bits & _BASE_OFFSET:
            raise state.unsupported(
                step, "descriptors with a base offset", "start the tile on a 1,024-byte boundary"
            )
        descriptor = MatrixDescriptor.from_bits(bits)
        region, start = state.shared_at(step, descriptor.start, threads)
        return region.buffer, descriptor._replace(start=start)

    def in_shared(descriptors: Tracked, is_k_major: bool) -> SharedOperand:
        return SharedOperand(state.decided(step, descriptors, mask, "a descriptor"), locate, is_k_major)

    left = fragment_numbers(a, mma.a) if len(a) > 1 else in_shared(a[0], form.is_k_major[0])
    right = in_shared(b, form.is_k_major[1])
    shape = mma.d.size, group.launch.threads, len(group.blocks)
    values, poison = np.zeros(shape, np.float32), None
    for threads, product in warpgroup_instructions.products(
        state.products, step.site, mma, left, right, mask, as_numbers
    ):
        values[:, threads] = product.value if form.sign > 0 else -product.value
        if product.poison is not None:
            poison = np.zeros(shape, np.int64) if poison is None else poison
            poison[:, threads] = product.poison
    return Tracked(*(part.reshape(-1, *group.shape) for part in (values, poison) if part is not None))


def decode_set_registers(instruction: Instruction, use: InstructionUse) -> Semantics:
    def set_registers(state: GroupState, step: PtxStep, mask: Mask, count: Tracked) -> list[Tracked]:
        if state.registers:
            state.registers.set(step.site, count.value.item(0), "inc" in instruction.modifiers, mask)
        return []

    return Semantics((U32,), set_registers)


def _fence(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.products.fence(mask)
    return []


def _commit(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.products.commit(mask)
    return []


def _wait(state: GroupState, step: PtxStep, mask: Mask, pending: Tracked) -> list[Tracked]:
    state.products.wait(pending.value.item(0), mask)
    return []


DECODERS = {"wgmma": decode_wgmma, "setmaxnreg": decode_set_registers}
