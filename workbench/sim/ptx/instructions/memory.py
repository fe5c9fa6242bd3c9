"""Loads, stores and conversions of addresses."""

import re
from collections.abc import Iterable

import numpy as np

from workbench.ptx import Instruction
from workbench.ptx.data_flow import result_size
from workbench.ptx.syntax import MemoryOperand, size_of
from workbench.sim.lanes import LAUNCH_AXES, Mask, Tracked
from workbench.sim.ptx.address_space import slot_of
from workbench.sim.ptx.group_state import AccessShape, GroupState, gathered, separated
from workbench.sim.ptx.steps import InstructionUse, PtxStep, Semantics
from workbench.sim.ptx.values import ADDRESS, U32, U64, UNSIGNED, reinterpreted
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
UNCACHED = frozenset({"volatile", "cg", "cv"})  # loads that a stale L1 cache cannot serve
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
    is_volatile = not modifiers.isdisjoint(UNCACHED)
    # `volatile` makes an access atomic only when it reads a flag. Code that uses it to pass data, as in a
    # reduction within a warp, relies on lock step. A first guess for a compare-and-swap may be stale.
    is_flag = is_volatile and (
        use.polls or (use.steers and "volatile" in modifiers and shape.scopes != ("shared",))
    )
    is_strong = is_flag or use.feeds_cas or not modifiers.isdisjoint(MEMORY_ORDERS)
    strong = strong_access(instruction, reads=True, writes=False) if is_strong else None
    dtype = np.dtype(f"i{shape.size}") if element_type(instruction)[0] == "s" else UNSIGNED[shape.size]
    register = UNSIGNED[max(result_size(instruction), shape.size)]

    def load(state: GroupState, step: PtxStep, mask: Mask, base: Tracked, *policy: Tracked) -> list[Tracked]:
        value, poison = state.load(step, base, shape, mask, strong, is_volatile)
        return separated(Tracked(reinterpreted(value.view(dtype), register), poison))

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


def decode_cvta(instruction: Instruction, use: InstructionUse) -> Semantics | None:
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


_HINTS = ("prefetch", "prefetchu", "applypriority", "createpolicy", "nanosleep", "pmevent")
DECODERS = {
    "ld": decode_load,
    "ldu": decode_load,
    "st": decode_store,
    "cvta": decode_cvta,
    "isspacep": decode_space_test,
    **dict.fromkeys((*_HINTS, "discard", "griddepcontrol"), decode_hint),
}
