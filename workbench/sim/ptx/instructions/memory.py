"""Loads, stores, asynchronous copies and conversions of addresses."""

import re
from collections.abc import Iterable

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.syntax import MemoryOperand, size_of
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked, along, both
from workbench.sim.ptx.address_space import slot_of
from workbench.sim.ptx.group_state import AccessShape, GroupState, gathered, separated
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import ADDRESS, U32, U64, UNSIGNED
from workbench.sim.sanitizer.async_copies import BulkCopy
from workbench.sim.sanitizer.ordering import StrongAccess

# A device function's parameters are kept in local memory.
SCOPES = {
    "global": ("global",),
    "const": ("constant",),
    "local": ("local",),
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster"), ("shared",)),
    **dict.fromkeys(("param", "param::entry", "param::func"), ("param", "local")),
}
MEMORY_ORDERS = frozenset({"relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"})
_CACHE_HINTS = re.compile(r"L[12]::\w+|c[agsv]|lu|w[bt]|nc|weak")
_ELEMENT_TYPE = re.compile(r"[bus](8|16|32|64)|b128|f(32|64)|b?f16(x2)?")


def access_shape(instruction: Instruction, others: Iterable[str] = ()) -> AccessShape | None:
    """The shape of a load, store or atomic. None if it has a modifier unknown here and not among `others`."""
    modifiers, element = instruction.modifiers, element_type(instruction)
    address = next((operand for operand in instruction.operands if isinstance(operand, MemoryOperand)), None)
    unknown = set(modifiers) - {*SCOPES, *MEMORY_ORDERS, "v2", "v4", "v8", element, *others}
    if not address or not element or not all(map(_CACHE_HINTS.fullmatch, unknown)):
        return None
    count = next((int(modifier[1]) for modifier in modifiers if modifier in ("v2", "v4", "v8")), 1)
    return AccessShape(address.offset, size_of(element), count, scopes_of(instruction))


def element_type(instruction: Instruction) -> str:
    """The type that an access names, or "". It need not come last, as `atom.global.v4.f32.add` shows."""
    return next(filter(_ELEMENT_TYPE.fullmatch, instruction.modifiers), "")


def scopes_of(instruction: Instruction) -> tuple[str, ...]:
    return next((SCOPES[modifier] for modifier in instruction.modifiers if modifier in SCOPES), ())


def strong_access(instruction: Instruction, reads: bool, writes: bool) -> StrongAccess:
    """The ordering and the scope that an instruction's modifiers give to an atomic access."""
    modifiers = set(instruction.modifiers)
    releases, acquires = (bool(modifiers & {order, "acq_rel"}) for order in ("release", "acquire"))
    return StrongAccess(reads, writes, releases, acquires, bool(modifiers & {"cta", "cluster"}))


def with_cache_policy(instruction: Instruction, *operands: np.dtype | None) -> tuple[np.dtype | None, ...]:
    """The dtypes of an instruction's sources, with that of the cache policy if it takes one."""
    return (*operands, U64) if "L2::cache_hint" in instruction.modifiers else operands


def decode_load(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    if not (shape := access_shape(instruction, ("volatile", "mmio"))):
        return None
    modifiers = set(instruction.modifiers)
    is_volatile = not modifiers.isdisjoint({"volatile", "cg", "cv"})
    # `volatile` makes an access atomic only when it reads a flag. Code that uses it to pass data, as in a
    # reduction within a warp, relies on lock step. A first guess for a compare-and-swap may be stale.
    is_flag = is_volatile and (
        use.polls or (use.steers and "volatile" in modifiers and shape.scopes != ("shared",))
    )
    is_strong = is_flag or use.feeds_cas or not modifiers.isdisjoint(MEMORY_ORDERS)
    strong = strong_access(instruction, reads=True, writes=False) if is_strong else None
    dtype = np.dtype(f"i{shape.size}") if element_type(instruction)[0] == "s" else None

    def load(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *policy: Tracked) -> list[Tracked]:
        value, poison = state.load(step, base, shape, mask, strong, is_volatile)
        return separated(Tracked(value.view(dtype) if dtype else value, poison))

    return Semantics(with_cache_policy(instruction, None), load)


def decode_store(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    if not (shape := access_shape(instruction, ("volatile", "mmio"))):
        return None
    is_strong = not MEMORY_ORDERS.union(["volatile"]).isdisjoint(instruction.modifiers)
    strong = strong_access(instruction, reads=False, writes=True) if is_strong else None
    element = element_type(instruction)
    dtype = np.dtype(f"f{shape.size}") if element in ("f32", "f64") else UNSIGNED[shape.size]

    def store(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *values: Tracked) -> list[Tracked]:
        state.store(step, base, shape, mask, gathered(values[: shape.elements]), strong)
        return []

    operands = with_cache_policy(instruction, None, *[dtype] * shape.elements)
    return Semantics(operands, store, orders=bool(strong and strong.releases))


def decode_copy(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`cp.async`, from global to shared memory, with its commits and waits."""
    match instruction.modifiers, instruction.operands:
        case ("async", "commit_group"), ():
            return Semantics((), _commit)
        case ("async", "wait_group"), (_,):
            return Semantics((U32,), _wait)
        case ("async", "wait_all"), ():
            return Semantics((), wait_for_all_copies)
        case ("async", "ca" | "cg", *_), (MemoryOperand() as target, MemoryOperand() as origin, _, *rest):
            has_limit = len(rest) > ("L2::cache_hint" in instruction.modifiers)
        case _:
            return None

    def copy(
        state: GroupState, step: PtxStep, mask: Mask, to: Tracked, base: Tracked, *sizes: Tracked
    ) -> list[Tracked]:
        width = sizes[0].value.item(0)
        limit = state.decided(step, sizes[1], mask, "a size") if has_limit else sizes[0].value
        limit = (
            np.where(limit, 0, width) if limit.dtype == bool else limit
        )  # a predicate says to read nothing
        words = _read_up_to(
            state, step, base, AccessShape(origin.offset, 4, width // 4, ("global",)), limit, mask
        )
        start_copy(state, step, mask, to, AccessShape(target.offset, 4, width // 4, ("shared",)), words)
        return []

    return Semantics(with_cache_policy(instruction, None, None, U32, *[None] * has_limit), copy)


def start_copy(
    state: GroupState,
    step: PtxStep,
    mask: Mask,
    to: Tracked,
    shape: AccessShape,
    words: Tracked,
    bulk: BulkCopy | None = None,
) -> None:
    for access in state.resolve(step, to, shape, mask, writes=True):
        tracked = state.before_write(access, words, is_strong=False)
        state.copies.start(step.site, access.region.buffer, access.cells, tracked, access.mask, bulk)


def _read_up_to(
    state: GroupState, step: PtxStep, base: Tracked, shape: AccessShape, limit: np.ndarray, mask: Mask
) -> Tracked:
    """The words of an access of which each thread reads only `limit` bytes. The rest are zero."""
    width = shape.size * shape.elements
    words = np.zeros((shape.elements,) + (1,) * LAUNCH_AXES, U32)
    if (whole := both(mask, limit >= width)) is not False:
        words = state.load(step, base, shape, whole).value * (limit >= width)
    if (some := both(mask, (limit > 0) & (limit < width))) is not False:
        for byte in range(width - 1):
            if (reading := both(some, limit > byte)) is not False:
                value = state.load(
                    step, base, shape._replace(offset=shape.offset + byte, size=1, elements=1), reading
                ).value
                word = along(np.arange(shape.elements), LAUNCH_AXES) == byte // 4
                words = words | (value.astype(U32) << 8 * (byte % 4)) * (word & reading)
    return Tracked(words)


def _commit(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.copies.commit(mask)
    return []


def _wait(state: GroupState, step: PtxStep, mask: Mask, pending: Tracked) -> list[Tracked]:
    state.copies.wait(pending.value.item(0), mask)
    return []


def wait_for_all_copies(state: GroupState, step: PtxStep, mask: Mask) -> list[Tracked]:
    state.copies.commit(mask)
    state.copies.wait(0, mask)
    return []


def decode_conversion(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`cvta`, which changes nothing here, as every state space uses the same addresses."""
    dtype = {"u32": U32, "u64": U64}.get(instruction.modifiers[-1])
    return Semantics((dtype,), compute=lambda address: address) if dtype and scopes_of(instruction) else None


def decode_space_test(instruction: Instruction, use: InstructionUse) -> Semantics | None:
    """`isspacep`, which says whether a generic address is in a state space."""

    def test(state: GroupState, step: PtxStep, mask: Mask, address: Tracked) -> list[Tracked]:
        slots = [slot for slot, region in state.space.regions.items() if region.buffer.scope == scopes[0]]
        return [Tracked(np.isin(slot_of(address.value), slots), address.poison)]

    scopes = scopes_of(instruction)
    return Semantics((ADDRESS,), test) if scopes else None


def decode_hint(instruction: Instruction, use: InstructionUse) -> Semantics:
    """An instruction that only affects speed. A cache policy that it gives is never looked at."""
    return Semantics((), lambda state, step, mask: [Tracked(np.zeros((1,) * LAUNCH_AXES, U64))])


_HINTS = ("prefetch", "prefetchu", "applypriority", "createpolicy", "nanosleep", "pmevent", "setmaxnreg")
DECODERS = {
    "ld": decode_load,
    "ldu": decode_load,
    "st": decode_store,
    "cvta": decode_conversion,
    "isspacep": decode_space_test,
    **dict.fromkeys((*_HINTS, "discard", "griddepcontrol"), decode_hint),
}
