"""Hopper's `wgmma`: the product of a warpgroup, with its fence, its commits and its waits.

This file reads the opcodes and the operands. sim/warpgroup_instructions.py multiplies, and
sanitizer/warpgroups.py reads the tiles and keeps track of what is in flight.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.ir.matrix_instructions import (
    ELEMENT_BITS,
    Fragment,
    MatrixInstruction,
    find_matrix_instruction,
)
from workbench.ptx import Instruction
from workbench.ptx.data_flow import names_in
from workbench.ptx.syntax import Immediate, OperandList, flattened
from workbench.shared_layouts import MatrixDescriptor
from workbench.sim import warpgroup_instructions
from workbench.sim.lanes import Mask, Tracked, both, by_value, merged_poison, settled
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
from workbench.targets import WARPGROUP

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
    active = group.to_warpgroups(mask, False)[:, 0]
    shape = mma.d.size, group.launch.threads, len(group.blocks)
    values, poison = np.zeros(shape, np.float32), None
    if len(a) > 1:
        fragments = [group.to_warpgroups(part) for part in fragment_numbers(a, mma.a) if part is not None]
    for warpgroup in np.flatnonzero(active.any(-1)).tolist():
        blocks, threads = (
            settled(active[warpgroup]),
            slice(warpgroup * WARPGROUP, (warpgroup + 1) * WARPGROUP),
        )
        if len(a) > 1:
            left = warpgroup_instructions.as_matrix(
                Tracked(*(part[:, warpgroup] for part in fragments)), mma.a
            )
        else:
            left = _operand(state, step, form, True, a[0], warpgroup, blocks)
        right = _operand(state, step, form, False, b, warpgroup, blocks)
        product = warpgroup_instructions.product(left, right, mma.d)
        values[:, threads] = product.value if form.sign > 0 else -product.value
        if product.poison is not None:
            poison = np.zeros(shape, np.int64) if poison is None else poison
            poison[:, threads] = product.poison
    return Tracked(*(part.reshape(-1, *group.shape) for part in (values, poison) if part is not None))


def _operand(
    state: GroupState,
    step: PtxStep,
    form: ProductForm,
    is_a: bool,
    descriptors: Tracked,
    warpgroup: int,
    blocks: Mask,
) -> Tracked:
    """A warpgroup's operand from shared memory, over (block, mn, k). Blocks may differ in where it is."""
    layout: Fragment = form.mma.a if is_a else form.mma.b
    extent, is_k_major = (
        form.mma.warps * layout.shape[0] if is_a else layout.shape[1],
        form.is_k_major[not is_a],
    )
    value = poison = None
    for descriptor, part in _descriptors(state, step, descriptors, warpgroup, blocks):
        region, start = state.shared_at(
            step, descriptor.start, both(part, state.group.thread_numbers // WARPGROUP == warpgroup)
        )
        own = state.products.read_operand(
            step.site,
            region.buffer,
            descriptor._replace(start=start),
            extent,
            layout.bits // 8,
            is_k_major,
            is_a,
            warpgroup,
            part,
        )
        if value is None:
            value, poison = own
            continue
        chosen = part.reshape(-1, 1, 1)
        value = np.where(chosen, own.value, value)
        if poison is not None or own.poison is not None:
            poison = np.where(chosen, *(0 if one is None else one for one in (own.poison, poison)))
    return Tracked(as_numbers(value, layout), poison)


def _descriptors(
    state: GroupState, step: PtxStep, operand: Tracked, warpgroup: int, blocks: Mask
) -> Iterator[tuple[MatrixDescriptor, Mask]]:
    """Each descriptor that a warpgroup has, with the blocks in which it has that one."""
    group = state.group
    threads = both(blocks, group.thread_numbers // WARPGROUP == warpgroup)
    bits = first = state.decided(step, operand, threads, "a descriptor")
    if bits.size > bits.shape[-1]:
        first = group.to_warpgroups(bits)[warpgroup, 0]
        if (others := both(threads, bits != first)) is not False:
            (thread,) = group.first(others)
            reason = f"divergent warpgroup: {thread} has another descriptor than its warpgroup's first"
            raise state.source.fault("divergent warp", reason, step.site, "group", threads=(thread,))
    for value, part in by_value(first.reshape(-1), blocks):
        if value & _BASE_OFFSET:
            raise state.unsupported(
                step, "descriptors with a base offset", "start the tile on a 1,024-byte boundary"
            )
        yield MatrixDescriptor.from_bits(value), part


def _fence(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.products.fence(mask)
    return []


def _commit(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.products.commit(mask)
    return []


def _wait(state: GroupState, step: PtxStep, mask: Mask, pending: Tracked) -> list[Tracked]:
    state.products.wait(pending.value.item(0), mask)
    return []


DECODERS = {"wgmma": decode_wgmma}
