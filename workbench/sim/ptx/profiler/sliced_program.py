"""A kernel reduced to its address slice: the instructions that addresses and branches depend on.

Any other access only reports its addresses, and any other instruction is left out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from workbench.ir.matrix_instructions import MATRIX_ROW
from workbench.ptx import Instruction
from workbench.ptx.data_flow import names_in, pointed_to, pointer_origins, results_and_sources
from workbench.ptx.syntax import MemoryOperand
from workbench.sim.lanes import Mask, Tracked, both
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.instructions.bulk_copies import BulkForm, bulk_form_of
from workbench.sim.ptx.instructions.matrices import matrix_rows_of
from workbench.sim.ptx.instructions.memory import access_shape, scopes_of
from workbench.sim.ptx.instructions.wgmma import ProductForm, product_form_of
from workbench.sim.ptx.instructions.wmma import tile_of
from workbench.sim.ptx.profiler.counted_loops import LoopCounters, counters_of
from workbench.sim.ptx.profiler.tile_accesses import GLOBAL_CHUNK, SHARED_CHUNK, copied_chunks, operand_chunks
from workbench.sim.ptx.profiler.wide_accesses import wide_accesses
from workbench.sim.ptx.program import CONTROL, DecodedBlock, DecodedFunction, PtxProgram
from workbench.sim.ptx.steps import PtxStep, Semantics, Waits
from workbench.sim.ptx.values import BOOL, U32, lanes
from workbench.targets import WARP

ATOMICS = ("atom", "red")
_NOT_RUN = ("mbarrier", "wgmma")

# An access's base address, shape, threads, and whether it writes.
_Touch = tuple[Tracked, AccessShape, Mask, bool]


class _Addressing(NamedTuple):
    """How to find an instruction's accesses from a few of its sources, without its data."""

    positions: Sequence[int]  # of those sources
    touches: Callable[..., Iterator[_Touch]]  # from a state, a mask, and those sources


def _addressing(step: PtxStep) -> _Addressing | None:
    """None for an instruction that makes no access worth counting."""
    instruction, sources = step.instruction, results_and_sources(step.instruction)[1]
    name, places = instruction.name, [one for one in sources if isinstance(one, MemoryOperand)]
    if product := product_form_of(instruction):
        b = len(product.accumulators) + max(len(product.inputs), 1)
        return _Addressing([b] if product.inputs else [b - 1, b], partial(_of_product, product, step))
    if not places or not step.semantics.operands or "param" in scopes_of(instruction):
        return None
    writes = is_write(instruction)
    if name in ("ld", "ldu", "st", *ATOMICS) and (shape := access_shape(instruction, instruction.modifiers)):
        return _Addressing([0], lambda state, mask, base: iter([(base, shape, mask, writes)]))
    if rows := matrix_rows_of(instruction):
        row = AccessShape(places[0].offset, 2, MATRIX_ROW, ("shared",))

        def of_rows(state: GroupState, mask: Mask, base: Tracked) -> Iterator[_Touch]:
            yield base, row, both(mask, state.group.thread_numbers % WARP < rows), writes

        return _Addressing([0], of_rows)
    if name == "wmma" and (tile := tile_of(instruction)):

        def of_tile(state: GroupState, mask: Mask, *operands: Tracked) -> Iterator[_Touch]:
            for base in tile.addresses(state, step, mask, *operands):
                yield base, tile.shape, mask, writes

        return _Addressing([0, len(sources) - 1] if len(instruction.operands) > 2 else [0], of_tile)
    if form := bulk_form_of(instruction):
        return _Addressing(range(len(form.operands)), partial(_of_bulk_copy, form, step))
    if name == "cp" and len(places) == 2:
        words = step.constants[2].item(0) // 4
        target, origin = (AccessShape(p.offset, 4, words, (s,)) for p, s in zip(places, ("shared", "global")))

        def of_copy(
            state: GroupState, mask: Mask, to: Tracked, base: Tracked, *limit: Tracked
        ) -> Iterator[_Touch]:
            # A size of zero, or a true predicate, says to read nothing.
            reads = (limit[0].value != 0) ^ (limit[0].value.dtype == bool) if limit else True
            yield base, origin, both(mask, reads), False
            yield to, target, mask, True

        has_limit = len(sources) > 3 + ("L2::cache_hint" in instruction.modifiers)
        return _Addressing([0, 1, 3] if has_limit else [0, 1], of_copy)
    return None


def _of_bulk_copy(
    form: BulkForm, step: PtxStep, state: GroupState, mask: Mask, *operands: Tracked
) -> Iterator[_Touch]:
    for in_array, inside, in_tile, threads in copied_chunks(form, state, step, mask, operands):
        yield in_array, GLOBAL_CHUNK, inside, not form.is_load
        yield in_tile, SHARED_CHUNK, threads, form.is_load


def _of_product(
    form: ProductForm, step: PtxStep, state: GroupState, mask: Mask, *descriptors: Tracked
) -> Iterator[_Touch]:
    for base, threads in operand_chunks(form, state, step, mask, descriptors):
        yield base, SHARED_CHUNK, threads, False


def _move_in_bulk(
    form: BulkForm, state: GroupState, step: PtxStep, mask: Mask, *operands: Tracked
) -> list[Tracked]:
    """A bulk copy whose data the slice needs."""
    for in_array, inside, in_tile, threads in copied_chunks(form, state, step, mask, operands):
        if form.is_load:
            words = (
                lanes(0, U32)[None]
                if inside is False
                else state.load(step, in_array, GLOBAL_CHUNK, inside).value * inside
            )
            state.store(
                step,
                in_tile,
                SHARED_CHUNK,
                threads,
                Tracked(np.broadcast_to(words, (SHARED_CHUNK.elements, *words.shape[1:]))),
            )
        elif inside is not False:
            state.store(
                step, in_array, GLOBAL_CHUNK, inside, state.load(step, in_tile, SHARED_CHUNK, threads)
            )
    return []


def _without_waiting(step: PtxStep) -> PtxStep:
    """A step of the slice, with no waiting: each test of an `mbarrier` passes, and a product is 0."""
    one = step.instruction
    if form := bulk_form_of(one):
        return replace(step, semantics=Semantics((), partial(_move_in_bulk, form)))
    if one.name not in _NOT_RUN:
        return step
    is_test = not {"try_wait", "test_wait"}.isdisjoint(one.modifiers)
    results = [Tracked(lanes(True, BOOL) if is_test else lanes(0, U32))] * len(step.results)
    semantics = Semantics((), lambda state, step, mask: results)
    return replace(step, semantics=semantics, constants=[], registers=[], adjustments=[], waits=None)


def is_write(instruction: Instruction) -> bool:
    """Whether an instruction writes at its first address."""
    writers = ("st", "stmatrix", "cp", *ATOMICS)
    return instruction.name in writers or "store" in instruction.modifiers


def may_pair(instruction: Instruction) -> bool:
    """Whether a shared access is a plain load, which can serve pairs of lanes together."""
    return instruction.name == "ld"


def _address_only(step: PtxStep, addressing: _Addressing) -> PtxStep:
    """A step that resolves the addresses of this one, and moves no data."""

    def perform(state: GroupState, _: PtxStep, mask: Mask, *operands: Tracked) -> list[Tracked]:
        for base, shape, threads, writes in addressing.touches(state, mask, *operands):
            if threads is not False:
                state.touch(step, base.value, shape, threads, writes)  # type: ignore[attr-defined]
        return []

    kept = {position: new for new, position in enumerate(addressing.positions)}
    return replace(
        step,
        semantics=Semantics((), perform),
        constants=[step.constants[position] for position in kept],
        registers=[(kept[at], name, dtype) for at, name, dtype in step.registers if at in kept],
        adjustments=[(kept[at], adjust) for at, adjust in step.adjustments if at in kept],
        results=[],
        waits=None,
    )


class _Place(NamedTuple):
    """Where an address may point: a state space, and variables or arguments. Empty means any."""

    scopes: frozenset[str]
    origins: frozenset[str]

    def may_alias(self, other: "_Place") -> bool:
        return all(not own or not theirs or own & theirs for own, theirs in zip(self, other))


class SlicedProgram:
    """`program` runs like the original, with the same block numbers, but computes only the address slice."""

    def __init__(self, whole: PtxProgram) -> None:
        functions = list(whole.functions.values())
        self.addressing = {one: found for one, step in whole.steps.items() if (found := _addressing(step))}
        self.places = {one: places for decoded in functions for one, places in _places(decoded, whole)}
        self.kept: set[Instruction] = set()
        self.needed = {decoded: set[str]() for decoded in functions}  # registers
        for decoded in functions:
            for step in decoded.steps.values():
                self._need(decoded, self._always_needed(step))
        self._keep_stores(functions)
        # Barriers matter only to values that pass between threads.
        self.has_stores = any(is_write(one) and "param" not in one.modifiers for one in self.kept)
        self.loops: dict[int, LoopCounters] = {}  # by the number of the latch
        self.latches: list[tuple[int, ...]] = []  # for each block: of the loops around it, outermost first
        self.program = copy(whole)
        self.program.blocks = []
        for decoded in functions:
            for block in decoded.blocks:
                number = decoded.entry + block.number
                self.program.blocks.append(self._sliced(whole.blocks[number], self.needed[decoded]))
                self.latches.append(tuple(decoded.entry + loop.latch.number for loop in block.loops))
                if block.loops and block is block.loops[-1].latch:
                    self.loops[number] = counters_of(block.loops[-1], decoded, self.needed[decoded])
        self.last_steps = [block.last for block in whole.blocks]  # with the barriers that were left out
        for loop in self.loops.values():
            for step in loop.guards:
                step.decides_loop = True  # so that the scheduler keeps its operands
        self.indexed = self._indexed(functions)
        self.joined = {one: wide for decoded in functions for one, wide in wide_accesses(decoded).items()}

    def _always_needed(self, step: PtxStep) -> list[str]:
        """The registers of an instruction's guard, of its addresses, and of where it jumps."""
        one = step.instruction
        names = [one.guard.name] if one.guard else []
        if one.name in CONTROL or step.waits is Waits.BARRIER:
            return names + [name for _, name, _ in step.registers]
        positions = self.addressing[one].positions if one in self.addressing else ()
        return names + [name for position, name, _ in step.registers if position in positions]

    def _need(self, decoded: DecodedFunction, names: Sequence[str]) -> None:
        needed, unvisited = self.needed[decoded], list(names)
        while unvisited:
            if (name := unvisited.pop()) not in needed:
                needed.add(name)
                for one in decoded.flow.definitions.get(name, ()):
                    self.kept.add(one)
                    if one.guard or one.name not in _NOT_RUN:
                        unvisited += decoded.flow.reads[one]

    def _keep_stores(self, functions: Sequence[DecodedFunction]) -> None:
        """Add the writes that a load of the slice may see, with all that they need."""
        size = -1
        while size != (size := len(self.kept)):
            loads = (one for one in self.kept if one in self.places and one.name not in ("st", "stmatrix"))
            read = {self.places[one][-1] for one in loads}
            for decoded in functions:
                for one in decoded.steps.keys() & self.places.keys() - self.kept:
                    if is_write(one) and any(map(self.places[one][0].may_alias, read)):
                        self.kept.add(one)
                        self._need(decoded, decoded.flow.reads[one])

    def _sliced(self, block: DecodedBlock, needed: set[str]) -> DecodedBlock:
        last, steps = block.last, block.steps
        is_needed = last and (
            last.instruction in self.kept or (self.has_stores and last.waits is Waits.BARRIER)
        )
        if last and last.waits and (not is_needed or last.instruction.name in _NOT_RUN):
            steps, last = [*steps, last], None
        sliced = []
        for step in steps:
            one = step.instruction
            if one in self.kept:
                if one.name in _NOT_RUN and one in self.addressing:
                    sliced.append(_address_only(step, self.addressing[one]))
                sliced.append(_without_waiting(step))
            elif one in self.addressing:
                sliced.append(_address_only(step, self.addressing[one]))
            elif one.name == "cp" and one not in self.places:  # a commit or a wait
                sliced.append(step)
            elif (
                step.semantics.perform and not step.semantics.operands
            ):  # it may be one that the simulator lacks
                sliced.append(step)
        return replace(block, steps=sliced, last=last, live=block.live & needed)

    def _indexed(self, functions: Sequence[DecodedFunction]) -> dict[str, set[str]]:
        """For each array or variable that the slice loads from, those whose addresses depend on it."""
        indexed: dict[str, set[str]] = defaultdict(set)
        for decoded in functions:
            bases: dict[frozenset[str], set[str]] = defaultdict(set)
            for one in decoded.steps.keys() & self.addressing.keys() & self.places.keys():
                operands = (operand for operand in one.operands if isinstance(operand, MemoryOperand))
                for operand, place in zip(operands, self.places[one]):
                    bases[place.origins].update(names_in([operand]))
            for origins, names in bases.items():
                for load in decoded.flow.slice(names) & self.addressing.keys() & self.places.keys():
                    for key in self.places[load][-1].origins:
                        indexed[key] |= origins
        return indexed


def _places(decoded: DecodedFunction, program: PtxProgram) -> Iterator[tuple[Instruction, list[_Place]]]:
    """Each instruction that has addresses, with where they may point."""
    origins = pointer_origins(decoded.function, decoded.flow)
    params = {param.name for param in program.kernel.params}
    for one in decoded.steps:
        operands = [operand for operand in one.operands if isinstance(operand, MemoryOperand)][:2]
        if operands and {one.name, *one.modifiers}.isdisjoint(("mbarrier", "prefetch")):
            scopes = [("shared",), ("global",)] if one.name == "cp" else [scopes_of(one)]
            scopes = scopes[::-1] if "bulk_group" in one.modifiers else scopes
            found = [pointed_to(at, origins) for at in operands]
            if "param" in one.modifiers:  # those of calls have other names in the caller and the callee
                scopes, found = [("param",)], [found[0] & params or frozenset(["of a call"])]
            elif not decoded.function.is_kernel:
                found = [frozenset()] * len(found)
            yield one, [_Place(frozenset(scope), keys) for scope, keys in zip(scopes * 2, found)]


_SLICED: WeakKeyDictionary[PtxProgram, SlicedProgram] = WeakKeyDictionary()


def sliced(program: PtxProgram) -> SlicedProgram:
    """A program's slice, which is found once."""
    if program not in _SLICED:
        _SLICED[program] = SlicedProgram(program)
    return _SLICED[program]
