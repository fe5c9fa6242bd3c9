"""Estimates the machine instructions and the memory round trips of a PTX kernel, once ptxas has run.

ptxas removes copies, folds constants and parameters into operands, fuses products with sums, and expands
divisions and roots into sequences.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from workbench.cost_model.instructions import waits_for
from workbench.ir.matrix_instructions import MatrixInstruction
from workbench.ptx import Instruction
from workbench.ptx.control_flow import BasicBlock, PtxLoop
from workbench.ptx.data_flow import names_in
from workbench.ptx.syntax import Identifier, Immediate, MemoryOperand
from workbench.sim.ptx.instructions.matrices import matrix_multiply_of
from workbench.sim.ptx.instructions.wgmma import product_form_of
from workbench.sim.ptx.profiler import PtxAccess, PtxSample
from workbench.sim.ptx.program import DecodedFunction

Cost = Mapping[str, float]  # machine instructions, by unit

_FLOATS = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
_MEMORY = {"ld", "ldu", "st", "atom", "red", "ldmatrix", "stmatrix", "wmma", "cp"}
_ACROSS_LANES = {"shfl", "match", "redux", "movmatrix"}  # these take shared memory's data path
_SPECIAL = {"ex2", "lg2", "sin", "cos", "tanh", "rsqrt", "rcp", "sqrt", "div"}
_BIT_COUNTS = {"popc", "clz", "bfind", "brev"}  # the special-function unit runs these
_FLOPS = {"fma": 2, "mad": 2, **dict.fromkeys(("add", "sub", "mul", "min", "max", *_SPECIAL), 1)}
_UNROLLED_SIZE, _MOST_COPIES = 128, 8  # ptxas unrolls a simple loop to about this many instructions
_MOST_PREDICATED = 7  # instructions


def _float_type(one: Instruction) -> str | None:
    return next((modifier for modifier in one.modifiers if modifier in _FLOATS), None)


def _is_access(one: Instruction) -> bool:
    return one.name in _MEMORY


def product_of(one: Instruction) -> MatrixInstruction | None:
    """One warp's share of what an instruction of the tensor cores computes."""
    return form.mma if (form := product_form_of(one)) else matrix_multiply_of(one)


def is_block_transfer(one: Instruction) -> bool:
    """Whether it moves a whole tile with no work for the threads, as bulk copies and `wgmma` do."""
    return one.name == "wgmma" or "bulk" in one.modifiers


def flops_of(one: Instruction) -> tuple[str, float]:
    """The type and the number of the floating-point operations that one thread does."""
    if multiply := product_of(one):
        return "tensor", multiply.flops / 32
    kind = _float_type(one) or ""
    name = "float64" if kind == "f64" else "float32"
    return name, bool(kind) * _FLOPS.get(one.name, "add" in one.modifiers) * (1 + kind.endswith("x2"))


def _float_cost(one: Instruction, kind: str) -> Cost:
    name, is_exact = one.name, not {"approx", "full"} & set(one.modifiers)
    if name in ("neg", "abs"):  # an operand can be negated for nothing
        return {}
    if kind == "f64":
        return {"float64": 8, "special": 1, "other": 5} if name in _SPECIAL and is_exact else {"float64": 1}
    if name not in _SPECIAL:
        return {"float32": 1}
    if is_exact:  # Newton's iteration, and a branch to a slow path
        return {"special": 1, "float32": 5 if name == "div" else 3, "other": 3}
    # Unless subnormal numbers are flushed, they are scaled before and after.
    return {"special": 1, "float32": (name in ("div", "sin", "cos")) + 3 * ("ftz" not in one.modifiers)}


def _conversion_cost(one: Instruction, capability: int) -> Cost:
    result, source = one.modifiers[-2:]
    if result not in _FLOATS and source not in _FLOATS:
        return {"integer": 1} if source == "s32" and result.endswith("64") else {}
    if result == source == "f32" and not any(modifier.endswith("i") for modifier in one.modifiers):
        return {"float32": 1}  # it only saturates
    # Floats widen on the ordinary units, and from Ampere on they narrow there. Integers follow at sm_86.
    is_narrow = "f16" in source or ("f16" in result and capability >= 80)
    is_quick = result == "f32" and source in ("s32", "u32") and capability >= 86
    if (is_narrow and {result, source} <= _FLOATS - {"f64"}) or is_quick:
        return {"other": 1}
    return {"special": 1}


def _integer_cost(one: Instruction) -> Cost:
    words = 2 if one.modifiers[-1:] in (("s64",), ("u64",), ("b64",)) else 1
    if one.name in ("div", "rem"):
        if isinstance(one.operands[-1], Immediate):
            return {"integer": 4 * words**2}
        return {"integer": 20 * words**2}
    if one.name in _BIT_COUNTS:
        return {"special": words}
    return {"integer": 3 if words == 2 and one.name in ("mul", "mad") else words}


def _is_predicated(block: BasicBlock) -> bool:
    """Whether a block's branch only skips a few instructions, which ptxas puts under a predicate instead."""
    if not (skipped := block.next) or len(block.targets) != 1 or skipped.successors != block.targets:
        return False
    is_plain = not any(one.name in ("call", "bar", "barrier") for one in skipped.instructions)
    return is_plain and len(skipped.instructions) <= _MOST_PREDICATED


def costs_of(decoded: DecodedFunction, capability: int) -> dict[Instruction, Cost]:
    """What each instruction costs, apart from its accesses to memory."""
    flow = decoded.flow

    def users(one: Instruction) -> list[Instruction]:
        return [user for name in flow.writes[one] for user in decoded.readers.get(name, ())]

    def is_fused(one: Instruction) -> bool:
        """Whether it becomes part of the sums that use it, as in a multiply-add or an address."""
        is_product = one.name in ("mul", "shl") and not {"rn", "rz", "rm", "rp", "hi"} & set(one.modifiers)
        return is_product and all(user.name in ("add", "sub") for user in users(one))

    skips = {block.instructions[-1] for block in decoded.blocks if _is_predicated(block)}

    def cost(one: Instruction) -> Cost:
        name, kind = one.name, _float_type(one)
        if multiply := product_of(one):
            return {"tensor": max(multiply.flops / 4096, 1) if name == "wmma" else 1}
        if is_block_transfer(one) or name in ("mbarrier", "elect", "setmaxnreg"):
            return {"other": 1}
        if name in _MEMORY or name == "cvta" or is_fused(one) or one in skips:
            return {}
        if name == "mov":  # only a special register or a loop's first value takes an instruction
            source = next(names_in(one.operands[1:]), "")
            is_first = not source and len(flow.definitions.get(flow.writes[one][0], ())) > 1
            return {"other": 1} if is_first or source.startswith(("%tid", "%ctaid", "%laneid")) else {}
        if name in ("bar", "barrier"):
            return {"other": 1} if "warp" in one.modifiers else {"barrier": 1}
        if name in _ACROSS_LANES:
            return {"shuffle": 1}
        if name == "cvt":
            return _conversion_cost(one, capability)
        if name in ("bra", "brx", "call", "ret", "exit", "vote", "membar", "fence", "selp"):
            return {"other": 1}
        if kind:
            return _float_cost(one, kind)
        if name == "add" and one.modifiers[-1].endswith("64"):
            products = (d for source in flow.reads[one] for d in flow.definitions.get(source, ()))
            if any("wide" in product.modifiers for product in products):
                return {"integer": 1}  # a wide multiply-add
        if name == "add" and isinstance(one.operands[-1], Immediate) and all(map(_is_access, users(one))):
            return {}  # an address has room for a constant
        return {} if one.modifiers[-1:] == ("pred",) else _integer_cost(one)

    return {one: cost(one) for one in flow.reads}


def is_operand(one: Instruction) -> bool:
    """Whether a load is of a fixed place in constant memory, which other instructions read directly."""
    place = one.operands[-1]
    return (
        "const" in one.modifiers and isinstance(place, MemoryOperand) and isinstance(place.base, Identifier)
    )


def instruction_runs(sample: PtxSample) -> Iterator[tuple[DecodedFunction, Instruction, float, float]]:
    """Each instruction that ran, with how often a warp and how often a thread ran it."""
    for decoded in sample.program.functions.values():
        for block in decoded.blocks:
            if warps := sample.warps.get(number := decoded.entry + block.number):
                for one in block.instructions:
                    yield decoded, one, warps, sample.threads[number]


def round_trips(sample: PtxSample, registers: int, miss_rates: Mapping[PtxAccess, float]) -> float:
    """How often, in all, a warp waits for global memory.

    Loads share a wait unless a barrier, a loop's boundary or a store comes between, or one needs the other.
    Only a sector that misses the L1 cache causes a wait. `miss_rates` has the share of each load's that do.
    """
    requests: dict[Instruction, float] = defaultdict(float)
    words: dict[Instruction, float] = defaultdict(float)
    misses: dict[Instruction, float] = defaultdict(float)
    moved: dict[Instruction, float] = defaultdict(float)
    stores = set()
    for access, counts in sample.accesses.items():
        if access.scope == "global":
            one = access.step.instruction
            if access.kind != "load":
                stores.add(one)
            if access.kind == "load" or (one.name == "atom" and one in sample.sliced.kept):
                requests[one] += counts["requests"]
                moved[one] += counts["bytes"]
                misses[one] += counts["sectors"] * miss_rates.get(access, 1)
                words[one] += counts["requests"] * max(access.width / 4, 1) * (one.name != "cp")
    waits = 0.0
    for decoded in sample.program.functions.values():
        batches: dict[tuple[PtxLoop | None, int, int], list[Instruction]] = defaultdict(list)
        depths: dict[str, int] = defaultdict(int)  # the loads, one after another, that a register waits for
        fences = stored = 0
        runs = {}
        for block in decoded.blocks:
            for one in block.instructions:
                depth = max((depths[name] for name in decoded.flow.reads[one]), default=0)
                if one in requests:
                    # A store may change what a later load reads, unless the compiler knows it cannot.
                    epoch = fences + stored * (one.name != "cp" and "nc" not in one.modifiers) * 2**16
                    batches[block.loops[-1] if block.loops else None, epoch, depth].append(one)
                    runs[one], depth = sample.warps[decoded.entry + block.number], depth + 1
                depths.update(dict.fromkeys(decoded.flow.writes[one], depth))
                fences += one.name in ("bar", "barrier") and "warp" not in one.modifiers
                stored += one in stores
        for (loop, *_), loads in batches.items():
            iterations = max(min(runs[one], requests[one]) for one in loads)
            ahead = _unroll_factor(loop, decoded, sample, stores) if loop else 1
            if all(map(is_block_transfer, loads)):
                # One warp starts them, and all wait. Shared memory has room for the tiles that are in flight.
                stages = sample.shared_bytes * iterations // max(sum(moved[one] for one in loads), 1)
                iterations, ahead = iterations * sample.launch.warps, int(max(stages - 1, 1)) if loop else 1
            most = waits_for(sum(words[one] for one in loads), iterations / ahead, registers)
            waits += min(most, sum(misses[one] for one in loads))
    return waits


def _unroll_factor(
    loop: PtxLoop, decoded: DecodedFunction, sample: PtxSample, stores: set[Instruction]
) -> int:
    """The iterations whose loads ptxas issues together. It needs a count, and no branch, barrier or store."""
    instructions = loop.instructions
    branches = sum(one.name == "bra" and one.guard is not None for one in instructions)
    is_ordered = any(one.name in ("bar", "barrier", "call") or one in stores for one in instructions)
    if branches > 1 or is_ordered or not sample.sliced.loops[decoded.entry + loop.latch.number].is_counted:
        return 1
    return min(max(_UNROLLED_SIZE // len(instructions), 1), _MOST_COPIES)
