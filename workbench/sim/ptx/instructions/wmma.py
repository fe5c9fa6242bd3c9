"""`wmma.load` and `wmma.store`, which move a whole tile between memory and a warp's registers.

They make the accesses that machine code does, each of 4 to 16 bytes a lane. CUDA promises that they wait for
the whole warp, so each begins with a warp barrier. A load also ends with one, since the warp has its tile
only once every lane has read. What a store writes is ordered before plain loads only by `__syncwarp`.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from workbench.ir.matrix_instructions import Fragment, find_wmma_fragment, per_register
from workbench.ptx import Instruction
from workbench.ptx.data_flow import results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import Mask, Tracked, Value, both
from workbench.sim.ptx.address_space import slot_of
from workbench.sim.ptx.group_state import AccessShape, GroupState, gathered, separated
from workbench.sim.ptx.instructions.matrices import (
    ORDERS,
    decode_multiply,
    packed,
    register_dtypes,
    shape_of,
    unpacked,
)
from workbench.sim.ptx.instructions.memory import SCOPES, scopes_of
from workbench.sim.ptx.instructions.warps import WHOLE_WARP
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import ADDRESS, lanes, reinterpreted
from workbench.sim.warp_instructions import from_lanes, positions, rearranged
from workbench.targets import WARP

_ALIGNMENT = 16  # bytes, of each row. CUDA's guide asks 32 of the first, but its own samples use 16.


@cache
def _in_memory(fragment: Fragment, is_row_major: bool) -> Fragment:
    """The layout in which lanes access a tile. Narrow elements move as whole words, and then change lanes."""
    if fragment.bits >= 32:
        return fragment
    run, length = per_register(fragment.type), fragment.shape[is_row_major]
    sharing = min(length // run, 4)  # the lanes that access one line together

    def position(lane: Value, element: Value) -> tuple[Value, Value]:
        down, right = np.divmod(element // run, length // (run * sharing))
        line, cell = (
            lane // sharing + WARP // sharing * down,
            (lane % sharing + sharing * right) * run + element % run,
        )
        return (line, cell) if is_row_major else (cell, line)

    return Fragment(fragment.type, fragment.shape, position, fragment.is_input)


class WmmaTile:
    """The accesses of one instruction. A line is a row or a column, whichever is contiguous in memory."""

    def __init__(self, instruction: Instruction, fragment: Fragment, offset: int) -> None:
        is_row_major = "row" in instruction.modifiers
        self.fragment, self.layout, self.offset = fragment, _in_memory(fragment, is_row_major), offset
        self.length = fragment.shape[is_row_major]  # of a line, in elements
        lines, cells = positions(self.layout)[:: 1 if is_row_major else -1]
        in_pairs = fragment.bits >= 32 and len(cells) > 1 and (cells[1] - cells[0] == 1).all()
        self.shape = AccessShape(
            offset, max(fragment.bits // 8, 4), 2 if in_pairs else 1, scopes_of(instruction)
        )
        moved = per_register(fragment.type) * self.shape.elements
        self.lines, self.starts = lines[::moved], cells[::moved] * fragment.bits // 8

    def addresses(
        self, state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *stride: Tracked
    ) -> Iterator[Tracked]:
        """Check the operands, and give the lanes' addresses for each access."""
        start = reinterpreted(self._uniform(state, step, mask, base, "an address"), ADDRESS)
        elements = self._uniform(state, step, mask, stride[0], "a stride") if stride else self.length
        pitch = lanes(elements, ADDRESS) * self.fragment.bits
        self._check_aligned(state, step, mask, start + self.offset, pitch)
        lane = state.group.thread_numbers % WARP
        for lines, starts in zip(self.lines, self.starts):
            yield Tracked(start + (lines[lane] * (pitch // 8) + starts[lane]))

    def _uniform(self, state: GroupState, step: PtxStep, mask: Mask, operand: Tracked, use: str) -> Value:
        value, group = state.decided(step, operand, mask, use), state.group
        if (
            value.size > value.shape[-1]
            and (odd := both(mask, value != from_lanes(group, value, 0))) is not False
        ):
            thread, block, number = group.first(odd, group.blocks, group.thread_numbers)
            first = group.thread(block, number // WARP * WARP)
            reason = f"divergent warp: {thread} gives wmma {use} other than that of {first}, in the same warp"
            raise state.source.fault("divergent warp", reason, step.site, "tile", threads=(thread, first))
        return value

    def _check_aligned(
        self, state: GroupState, step: PtxStep, mask: Mask, start: Value, pitch: Value
    ) -> None:
        """`pitch` is the stride in bits."""
        size = min(_ALIGNMENT, self.length * self.fragment.bits // 8)
        if (guilty := both(mask, (start % size != 0) | (pitch % (8 * size) != 0))) is False:
            return
        thread, address, bits = state.group.first(guilty, start, pitch)
        if region := state.space.regions.get(slot_of(address)):  # otherwise the access is out of bounds
            cell, details = region.buffer.describe((address - region.start) // region.buffer.dtype.itemsize)
            why = f"which is not on a {size}-byte boundary"
            if address % size == 0:
                why = f"whose stride of {bits // self.fragment.bits} elements is no multiple of {size} bytes"
            reason = f"misaligned: {thread} gives wmma a tile at {cell}, {why}"
            raise state.source.fault("misaligned", reason, step.site, "tile", threads=(thread,), **details)


def tile_of(instruction: Instruction) -> WmmaTile | None:
    """The tile of a `wmma.load` or a `wmma.store`. None for another instruction, or an unknown form."""
    match [one for one in instruction.modifiers if one not in ("sync", "aligned", *ORDERS, *SCOPES)]:
        case ["load", "a" | "b" | "c" as operand, _, element] | ["store", "d" as operand, _, element]:
            fragment = find_wmma_fragment(operand.replace("d", "c"), shape_of(instruction), element)
        case _:
            return None
    sources = results_and_sources(instruction)[1]
    if fragment is None or not sources or not isinstance(sources[0], MemoryOperand):
        return None
    return WmmaTile(instruction, fragment, sources[0].offset)


def decode_wmma(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    if (tile := tile_of(instruction)) is None:
        return decode_multiply(instruction, use)
    fragment, results = tile.fragment, results_and_sources(instruction)[0]
    dtypes = register_dtypes(fragment, instruction)
    stride = [np.dtype(np.int32)] * (len(instruction.operands) > 2)

    def load(state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        state.memory.ordering.pass_warp_barrier(mask, WHOLE_WARP)
        parts = [
            state.load(step, at, tile.shape, mask) for at in tile.addresses(state, step, mask, *operands)
        ]
        state.memory.ordering.pass_warp_barrier(mask, WHOLE_WARP)
        words = gathered([word for part in parts for word in separated(part)])
        elements = rearranged(state.group, unpacked(words, fragment.bits), tile.layout, fragment)
        return separated(packed(elements, fragment.bits, fragment.is_input)) * (
            len(dtypes) // fragment.registers
        )

    def store(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *rest: Tracked) -> list[Tracked]:
        state.memory.ordering.pass_warp_barrier(mask, WHOLE_WARP)
        elements = unpacked(gathered(rest[: len(dtypes)]), fragment.bits)
        words = separated(
            packed(rearranged(state.group, elements, fragment, tile.layout), fragment.bits, False)
        )
        for number, at in enumerate(tile.addresses(state, step, mask, base, *rest[len(dtypes) :])):
            count = tile.shape.elements
            state.store(step, at, tile.shape, mask, gathered(words[number * count : (number + 1) * count]))
        return []

    if "store" in instruction.modifiers:
        return Semantics((None, *dtypes, *stride), store, orders=True)
    return Semantics((None, *stride), load, orders=True) if len(results) == len(dtypes) else None


DECODERS = {"wmma": decode_wmma}
