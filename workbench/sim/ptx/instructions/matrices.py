"""The tensor cores' instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`.

This file reads their opcodes and unpacks their registers. sim/warp_instructions.py does the work.
"""

import re
from collections.abc import Sequence

import numpy as np

from workbench.ir.matrix_instructions import (
    ELEMENT_BITS,
    MATRIX_ROW,
    Fragment,
    MatrixInstruction,
    find_matrix_instruction,
)
from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim import warp_instructions
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, Value, along, both
from workbench.sim.ptx.group_state import AccessShape, GroupState, gathered, separated
from workbench.sim.ptx.operations.formats import FORMATS
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import U32, Dtype
from workbench.sim.storage import regrouped_poison
from workbench.targets import WARP

ORDERS = ("row", "col")
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
_ROW_ACCESS = re.compile(r"(ld|st)matrix\.sync\.aligned(\.(m8n8|x[124]|trans|shared|shared::cta|b16))+")
_S32 = np.iinfo(np.int32)


def shape_of(instruction: Instruction) -> tuple[int, int, int]:
    """The m, n and k in an opcode, or zeros."""
    m, n, k = map(int, found.groups()) if (found := _SHAPE.search(instruction.opcode)) else (0, 0, 0)
    return m, n, k


def matrix_multiply_of(instruction: Instruction) -> MatrixInstruction | None:
    """What an `mma` or a `wmma.mma` computes. None for any other instruction, or for an unknown form."""
    name, modifiers = instruction.name, instruction.modifiers
    if name != "mma" and (name, *modifiers[:1]) != ("wmma", "mma"):
        return None
    types, orders = ([one for one in modifiers if one in kind] for kind in (ELEMENT_BITS, ORDERS))
    if name == "wmma" and len(types) == 2:
        types[1:1] = "f16", "f16"
    if len(types) != 4 or len(orders) != 2:
        return None
    options = {"s32": {"satfinite", "xor", "and", "popc"}, "f64": {"rn"}}.get(types[0], set())
    if not all(map(_SHAPE.fullmatch, set(modifiers) - {"mma", "sync", "aligned", *types, *orders, *options})):
        return None
    return find_matrix_instruction(name, shape_of(instruction), types, orders)


def matrix_rows_of(instruction: Instruction) -> int:
    """The 16-byte rows that a warp moves in an `ldmatrix` or `stmatrix`. It is 0 for other instructions."""
    if not _ROW_ACCESS.fullmatch(instruction.opcode):
        return 0
    return MATRIX_ROW * next((int(one[1]) for one in instruction.modifiers if one[0] == "x"), 0)


def register_dtypes(fragment: Fragment, instruction: Instruction) -> list[Dtype]:
    """The dtype of each register of an operand. `wmma` repeats a float16 input until it fills 8."""
    repeats = instruction.name == "wmma" and fragment.type == "f16" and fragment.is_input
    count = 8 if repeats else fragment.registers
    return [FORMATS[fragment.type].dtype if fragment.type in ("f32", "f64") else U32] * count


def unpacked(registers: Tracked, bits: int) -> Tracked:
    """Unsigned registers along a first axis, as their elements of this many bits, lowest first."""
    value, poison = registers
    if (count := 8 * value.itemsize // bits) == 1:
        return registers
    shifts = along(np.arange(count, dtype=value.dtype) * bits, LAUNCH_AXES)
    value = (value[:, None] >> shifts & 2**bits - 1).reshape(-1, *value.shape[1:])
    return Tracked(value, regrouped_poison(poison, len(value)))


def packed(elements: Tracked, bits: int, is_input: bool) -> Tracked:
    """The inverse of `unpacked`.

    All the elements in a register of a product's input feed the same results, so any of them poisons it.
    """
    value, poison = elements
    if bits >= 32:
        return elements
    shifts = along(np.arange(count := 32 // bits, dtype=U32) * bits, LAUNCH_AXES)
    value = np.bitwise_or.reduce(value.reshape(-1, count, *value.shape[1:]) << shifts, axis=1)
    if is_input and poison is not None:
        poison = poison.reshape(-1, count, *poison.shape[1:]).max(axis=1)
    return Tracked(value, regrouped_poison(poison, len(value)))


def as_numbers(value: Value, fragment: Fragment) -> Value:
    """Unsigned elements of an operand, as floats that hold their products exactly."""
    kind, bits = fragment.type, fragment.bits
    if kind in FORMATS and bits < 32:
        return FORMATS[kind].decode(value.astype(f"u{bits // 8}"))
    if kind in FORMATS:
        return (
            warp_instructions.as_multiplied(value, fragment)
            if kind == "tf32"
            else value.view(FORMATS[kind].dtype)
        )
    if kind == "s32":
        return value.view(np.int32).astype(np.float64)
    sign = 2 ** (bits - 1) if kind[0] == "s" else 0
    return (value ^ sign).astype(np.float32) - sign


def fragment_numbers(registers: Sequence[Tracked], fragment: Fragment) -> Tracked:
    """The elements of a fragment that is in the first of these registers."""
    value, poison = unpacked(gathered(registers[: fragment.registers]), fragment.bits)
    return Tracked(as_numbers(value, fragment), poison)


def result_registers(total: Tracked, fragment: Fragment, saturates: bool) -> list[Tracked]:
    """The inverse of `fragment_numbers`, for an accumulator."""
    value = total.value
    if fragment.type == "s32":
        value = value.astype(np.int64)
        value = (value.clip(_S32.min, _S32.max) if saturates else value).astype(np.int32)
    elif fragment.type == "f16":
        value = FORMATS["f16"].encode(value)
    return separated(packed(Tracked(value, total.poison), fragment.bits, is_input=False))


def _differing_bits(a: Value, b: Value) -> Value:
    return a @ (1 - b) + (1 - a) @ b


def decode_multiply(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    mma, modifiers = matrix_multiply_of(instruction), instruction.modifiers
    if mma is None or len(results_and_sources(instruction)[0]) != mma.d.registers:
        return None
    of_a, of_b, of_c = (register_dtypes(fragment, instruction) for fragment in (mma.a, mma.b, mma.c))
    starts = (0, mma.a), (len(of_a), mma.b), (len(of_a + of_b), mma.c)
    product = _differing_bits if "xor" in modifiers else np.matmul

    def multiply(state: GroupState, step: PtxStep, mask: Mask, *registers: Tracked) -> list[Tracked]:
        a, b, c = (fragment_numbers(registers[start:], fragment) for start, fragment in starts)
        total = warp_instructions.multiply_add(state.group, mma, a, b, c, product)
        return result_registers(total, mma.d, "satfinite" in modifiers)

    return Semantics((*of_a, *of_b, *of_c), multiply)


def decode_row_access(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`ldmatrix` and `stmatrix`. Each of the first lanes gives the address of one row."""
    rows, is_transposed = matrix_rows_of(instruction), "trans" in instruction.modifiers
    results, sources = results_and_sources(instruction)
    count, stores = rows // MATRIX_ROW, instruction.name == "stmatrix"
    if (
        not rows
        or len(results) != count * (not stores)
        or not sources
        or not isinstance(sources[0], MemoryOperand)
    ):
        return None
    shape = AccessShape(sources[0].offset, 2, MATRIX_ROW, ("shared",))

    def with_rows(state: GroupState, mask: Mask) -> Mask:
        return mask if rows == WARP else both(mask, state.group.thread_numbers % WARP < rows)

    def load(state: GroupState, step: PtxStep, mask: Mask, base: Tracked) -> list[Tracked]:
        read = state.load(step, base, shape, with_rows(state, mask))
        fragments = warp_instructions.load_matrices(state.group, read, count, is_transposed)
        return separated(packed(fragments, 16, is_input=True))

    def store(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *values: Tracked) -> list[Tracked]:
        halves = unpacked(gathered(values), 16)
        value, poison = warp_instructions.store_matrices(state.group, halves, count, is_transposed)
        state.store(step, base, shape, with_rows(state, mask), Tracked(value.astype(np.uint16), poison))
        return []

    return Semantics((None, *[U32] * count), store) if stores else Semantics((None,), load)


def decode_transpose(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`movmatrix`, which transposes an 8 x 8 matrix."""

    def transpose(state: GroupState, step: PtxStep, mask: Mask, register: Tracked) -> list[Tracked]:
        rows = warp_instructions.store_matrices(state.group, unpacked(gathered([register]), 16), 1, False)
        columns = warp_instructions.load_matrices(state.group, rows, 1, True)
        return separated(packed(columns, 16, is_input=False))

    is_known = set(instruction.modifiers) == {"sync", "aligned", "m8n8", "trans", "b16"}
    return Semantics((U32,), transpose) if is_known else None


DECODERS = {
    "mma": decode_multiply,
    "ldmatrix": decode_row_access,
    "stmatrix": decode_row_access,
    "movmatrix": decode_transpose,
}
