"""`atom` and `red`. The threads that update one cell take turns, in the order of their blocks and numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from workbench.ptx import Instruction
from workbench.sim.lanes import Mask, Tracked, Value, of_active, settled
from workbench.sim.ptx.group_state import AccessShape, CellAccess, GroupState, merged, separated
from workbench.sim.ptx.instructions.memory import access_shape, element_type, strong_access, with_cache_policy
from workbench.sim.ptx.operations.formats import FORMATS
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import UNSIGNED, stacked
from workbench.sim.sanitizer.ordering import StrongAccess
from workbench.sim.storage import regrouped

# Each gives a cell's new value from its old one and the operands, for arrays and for Python integers alike.
Combine = Callable[..., Any]
_COMBINES: dict[str, Combine] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: _chosen(old == expected, new, old),
    "inc": lambda old, most: (old + 1) * (old < most),
    "dec": lambda old, most: most ^ (most ^ old - 1) * ((old != 0) & (old <= most)),
}
_LONG_QUEUE = 48  # threads at one cell, from which that cell is best handled by itself


def _chosen(condition: Any, first: Any, second: Any) -> Any:
    return (
        (first if condition else second)
        if isinstance(condition, bool)
        else np.where(condition, first, second)
    )


def decode_atomic(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    name = next((modifier for modifier in instruction.modifiers if modifier in _COMBINES), None)
    if not name or not (shape := access_shape(instruction, (name, "noftz"))):
        return None
    element = element_type(instruction)
    whole = np.dtype(f"i{shape.size}") if element[0] == "s" else UNSIGNED[shape.size]
    dtype = FORMATS[element.removesuffix("x2")].dtype if "f" in element else whole
    sources = (1 + (name == "cas")) * shape.elements
    access = strong_access(instruction, reads=instruction.name == "atom" and use.has_users, writes=True)
    # Triton's atomics all release, and keeping a record of each is slow.
    access = replace(access, releases=access.releases and use.has_observers, is_tested=use.is_tested)
    # Each element of a vector, and each half of a pair, is an atomic of its own.
    parts = shape._replace(size=dtype.itemsize, elements=shape.size * shape.elements // dtype.itemsize)

    def atomic(
        state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *operands: Tracked
    ) -> list[Tracked]:
        values = [state.decided(step, operand, mask, "an atomic") for operand in operands[:sources]]
        per_element = [stacked(values[n : n + shape.elements]) for n in range(0, sources, shape.elements)]
        typed = [regrouped(value.view(UNSIGNED[shape.size]), parts.size).view(dtype) for value in per_element]
        old = None
        for target in state.resolve(step, base, parts, mask, writes=True):
            if target.region.buffer.dtype.itemsize > parts.size:
                raise state.space.replan(target.region, parts.size, writes=True)
            old = merged(target.mask, update(state, step, target, parts, access, _COMBINES[name], typed), old)
        assert old is not None
        poison = old.poison if old.poison is None else old.poison[:: parts.elements // shape.elements]
        return separated(Tracked(regrouped(old.value, shape.size), poison))

    register = dtype if dtype.itemsize == shape.size else UNSIGNED[shape.size]
    return Semantics(
        with_cache_policy(instruction, None, *[register] * sources), atomic, orders=access.releases
    )


def update(
    state: GroupState,
    step: PtxStep,
    target: CellAccess,
    shape: AccessShape,
    access: StrongAccess,
    combine: Combine,
    operands: Sequence[Value],
) -> Tracked:
    """Read, combine and write atomically, and return the unsigned elements that each thread found."""
    (region, cells, mask), group, dtype = target, state.group, operands[0].dtype
    state.memory.check_strong(step.site, region.buffer, cells, mask, access)
    old, poison = state.fetch(step, region, cells, shape)
    whole = (shape.elements, *group.shape)
    active = np.broadcast_to(mask, whole)
    flat = of_active(
        active, cells[:: len(cells) // shape.elements], np.arange(whole[-1]), old.view(dtype), *operands
    )
    places, columns, before, *given = flat
    order = np.argsort(places * whole[-1] + columns, kind="stable")
    is_last = np.ones(len(order), bool)  # of the threads at its cell
    if region.buffer.scope != "local":
        owners = places * whole[-1] + columns if region.buffer.scope == "shared" else places
        is_last[:-1] = np.diff(owners[order]) != 0
    found, left = _in_turn(combine, before[order], [operand[order] for operand in given], is_last)

    def by_thread(values: Value) -> Value:
        result = np.zeros(active.size, values.dtype)
        result[np.flatnonzero(active)[order]] = values
        return result.reshape(whole)

    unsigned, last = UNSIGNED[shape.size], settled(by_thread(is_last).any(0))
    new = Tracked(by_thread(left).view(unsigned), None if combine is _COMBINES["exch"] else poison)
    tracked = state.before_write(target._replace(mask=last), new, is_strong=True)
    state.memory.put(step.site, region.buffer, cells, tracked, last)
    return Tracked(by_thread(found).view(unsigned), poison)


def _in_turn(combine: Combine, before: Value, operands: list[Value], is_last: Value) -> tuple[Value, Value]:
    """What each thread finds in its cell and leaves there. The threads at one cell are next to each other."""
    ends = np.flatnonzero(is_last) + 1
    starts = np.append(0, ends[:-1])
    left, is_long = np.empty_like(before), ends - starts >= _LONG_QUEUE
    for start, end in zip(starts[is_long], ends[is_long]):
        queue = [operand[start:end] for operand in operands]
        if isinstance(combine, np.ufunc):
            left[start:end] = combine.accumulate(np.append(before[start], queue[0]), dtype=before.dtype)[1:]
        else:
            turns = zip(*(operand.tolist() for operand in queue))
            left[start:end] = list(
                accumulate(turns, lambda old, new: combine(old, *new), initial=before[start].item())
            )[1:]
    heads = starts[~is_long]
    current = before[heads]
    while len(heads):  # the first thread of every short queue, then the second, and so on
        left[heads] = combine(current, *(operand[heads] for operand in operands))
        heads = heads[~is_last[heads]]
        current, heads = left[heads], heads + 1
    found = np.roll(left, 1)
    found[starts] = before[starts]
    return found, left


DECODERS = {"atom": decode_atomic, "red": decode_atomic}
