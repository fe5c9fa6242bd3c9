"""Finds gains that take a new design: tiles, more work for each thread, wide accesses and tensor cores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench.advice.handwritten.evidence import Evidence
from workbench.advice.handwritten.what_if import (
    Remedy,
    coalesced,
    in_blocks,
    times,
    with_instructions,
    work_with,
)
from workbench.cost_model.diagnosis import NEAR_LIMIT
from workbench.cost_model.time_model import limit_ms, time_ms
from workbench.cost_model.workload import ARITHMETIC, UsefulWork
from workbench.memory_system import IDLE, SECTOR
from workbench.sim.ptx.profiler import PtxAccess
from workbench.targets import WARP, WIDEST_ACCESS
from workbench.wording import counted, listed

_LEAST_READERS = 4  # threads of a block that load one element, for it to count as reused
_MOST_REGISTERS = 80  # of a thread that has room for more results
_TILE_STEPS = 32  # loads by a thread from one tile, between two barriers
_VECTORS = {"float32": "float4", "int32": "int4", "uint32": "uint4", "float64": "double2"}


def _readers(evidence: Evidence, access: PtxAccess) -> float:
    """How many threads of a block load each element that one of them does."""
    addresses = evidence.addresses[access][0]
    active = addresses[addresses != IDLE]
    return active.size / len(np.unique(active))


def _reused_loads(evidence: Evidence, scope: str) -> list[PtxAccess]:
    """The loads of arrays that each thread reads many times, whose elements other threads read too."""
    loads, warps = evidence.accesses(scope, "load"), evidence.work.busy_blocks * evidence.work.warps
    busy = {one.buffer for one in loads}
    busy = {
        name
        for name in busy
        if evidence.total("requests", (a for a in loads if a.buffer == name)) >= 16 * warps
    }
    loads = [one for one in loads if one.buffer in busy and one in evidence.addresses]
    return [one for one in loads if _readers(evidence, one) >= _LEAST_READERS]


def _names(accesses: Sequence[PtxAccess]) -> list[str]:
    return sorted({one.buffer for one in accesses})


def repeated_loads(evidence: Evidence) -> Iterator[Remedy]:
    in_global = _reused_loads(evidence, "global")
    if in_global and not evidence.cooperates:
        tile = _shared_tile(evidence, in_global)
        if NEAR_LIMIT * tile.time_ms <= evidence.time_ms:
            yield tile
            return
    if loads := in_global + _reused_loads(evidence, "shared"):
        yield from _more_results(evidence, loads)


def _shared_tile(evidence: Evidence, loads: Sequence[PtxAccess]) -> Remedy:
    counts, from_tile = {}, 0.0
    for one in loads:
        requests = evidence.counts[one]["requests"]
        fills = requests / _readers(evidence, one)
        counts[one] = coalesced({"requests": fills, "bytes": fills * WARP * one.width})
        # ptxas joins a thread's loads along a row of a tile.
        from_tile += fills + requests * (
            one.width / WIDEST_ACCESS * 2 if evidence.walks_along_row(one) else 1
        )
    work, worst = work_with(evidence, counts), evidence.worst("requests", loads)
    barriers = 2 * evidence.total("requests", loads) / len(_names(loads)) / _TILE_STEPS
    work = replace(work, wavefronts=work.wavefronts + from_tile, round_trips=barriers / 2)
    # A tile's addresses are constants in an unrolled loop.
    work = with_instructions(
        work, memory=from_tile, barrier=barriers, integer=-work.instructions["integer"] / 2
    )
    seen = (
        f"in {evidence.place(worst)}, {_readers(evidence, worst):,.0f} threads of a block read each element"
    )
    change = (
        f"Let the block copy tiles of {listed(_names(loads))} to __shared__ memory, each element once, "
        "call __syncthreads(), and compute from the tiles"
    )
    return Remedy("tile", evidence.line(worst.step), seen, change, time_ms(work))


def _more_results(evidence: Evidence, loads: Sequence[PtxAccess]) -> Iterator[Remedy]:
    """With four results, a value of a product's two operands is used twice, and of a lone one four times."""
    work, names = evidence.work, _names(loads)
    arithmetic = work.instructions["float32"] + work.instructions["float64"]
    words = sum(evidence.counts[one]["requests"] * max(one.width / 4, 1) for one in loads)
    has_threads = work.busy_blocks * work.warps >= 32 * work.target.multiprocessors
    if (
        work.registers > _MOST_REGISTERS
        or work.tensor_flops
        or not has_threads
        or not 0.2 * words < arithmetic < 3 * words
    ):
        return
    uses = 4 if len(names) == 1 else 2
    # The block's tile grows too, so all but the arithmetic is done less often for each result.
    operands = [one for one in evidence.counts if one.buffer in names]
    counts = {one: times(evidence.counts[one], 1 / uses) for one in operands}
    fewer = work_with(evidence, counts)
    overhead = {unit: -fewer.instructions[unit] / 2 for unit in ("integer", "barrier", "other")}
    fewer = replace(with_instructions(fewer, **overhead), round_trips=work.round_trips / 2)
    worst = evidence.worst("requests", loads)
    seen = (
        f"a thread does {arithmetic / words:.2g} arithmetic instructions for each value that it loads, and "
        f"in {evidence.place(worst)}, {_readers(evidence, worst):,.0f} threads read the same element"
    )
    shape = "" if uses == 4 else ", in a tile that is about square"
    change = (
        f"Give each thread four times as many results{shape}, and keep the values of {listed(names)} that "
        "they share in registers"
    )
    yield Remedy("more results", evidence.line(worst.step), seen, change, time_ms(fewer), changes_launch=True)


def _is_streamed(evidence: Evidence, accesses: Sequence[PtxAccess]) -> bool:
    """Whether neighbouring threads take neighbouring elements, from the start of a sector."""
    is_dense = all(
        evidence.counts[a]["sectors"] * SECTOR < 1.05 * evidence.counts[a]["bytes"] for a in accesses
    )
    return bool(accesses) and is_dense and all(evidence.stride(one) == one.width for one in accesses)


def short_reduction(evidence: Evidence) -> Iterator[Remedy]:
    """A block whose threads load only a value or two each, and then spend their time combining them."""
    work, loads = evidence.work, evidence.accesses("global", "load")
    each = evidence.total("requests", loads) / (work.busy_blocks * work.warps) / max(len(_names(loads)), 1)
    if not (evidence.is_reduction and each <= 4 and work.waves >= 4 and _is_streamed(evidence, loads)):
        return
    # All that is done once for each block falls to a quarter.
    instructions = defaultdict(float, times(work.instructions, 1 / 4))
    fewer = in_blocks(work, -(-work.busy_blocks // 4))
    fewer = replace(fewer, instructions=instructions, wavefronts=work.wavefronts / 4)
    fewer = replace(fewer, round_trips=work.round_trips / 4, atomic_clocks=work.atomic_clocks / 4)
    added = 0.75 * evidence.total("requests", loads)
    time = time_ms(with_instructions(fewer, memory=added, float32=added, integer=added))
    worst, taken = evidence.worst("requests", loads), counted(max(round(each), 1), "element")
    seen = f"in {evidence.place(worst)}, a thread takes only {taken} before the block combines them"
    change = (
        "Let each thread first combine four times as many elements, and launch a quarter of the blocks. "
        "If a block has a row of its own, give it four"
    )
    yield Remedy("more elements", evidence.line(worst.step), seen, change, time, changes_launch=True)


def narrow_accesses(evidence: Evidence) -> Iterator[Remedy]:
    """An elementwise kernel whose threads could each move 16 bytes at once."""
    work, accesses = evidence.work, evidence.accesses("global")
    if (
        evidence.cooperates
        or any(one.kind == "atomic" for one in accesses)
        or not _is_streamed(evidence, accesses)
    ):
        return
    widest = max(accesses, key=lambda one: (one.width, one.kind == "load"))
    count, moved = WIDEST_ACCESS // widest.width, evidence.total("bytes", accesses)
    loops = any(evidence.sample.sweeps[one].loops for one in accesses)
    if count == 1 or moved > 1.5 * evidence.figures.bytes or work.waves < (0.5 if loops else count):
        return
    counts = {
        a: coalesced({**evidence.counts[a], "requests": evidence.counts[a]["requests"] / count})
        for a in accesses
    }
    wide = work_with(evidence, counts)
    overhead = {unit: n / count for unit, n in work.instructions.items() if unit not in ARITHMETIC}
    wide = replace(wide, instructions=defaultdict(float, work.instructions | overhead))
    wide = replace(wide, round_trips=work.round_trips / count)
    wide = wide if loops else in_blocks(wide, -(-work.busy_blocks // count))
    dtypes = [array.dtype for array in evidence.launch.arrays if array.name == widest.buffer]
    is_plain = dtypes and dtypes[0].itemsize == widest.width
    vector = _VECTORS.get(dtypes[0].name, "uint4") if is_plain else "uint4"
    seen = f"{evidence.place(widest)} moves only {counted(widest.width, 'byte')} for each thread"
    change = (
        f"Let each thread load and store {count} neighbouring elements at once, as one {vector}, "
        "and handle any that are left over one by one"
    )
    yield Remedy(
        "wide accesses", evidence.line(widest.step), seen, change, time_ms(wide), changes_launch=not loops
    )


def tensor_cores(evidence: Evidence) -> Iterator[Remedy]:
    """A product of two 16-bit arrays, told by how often it uses each element."""
    work, figures, loads = evidence.work, evidence.figures, evidence.accesses("global", "load")
    allowed = ("float16", "bfloat16") if work.target.capability >= 80 else ("float16",)
    halves = {array.name for array in evidence.launch.arrays if array.dtype.name in allowed}
    operands = [name for name in _names(loads) if name in halves]
    if work.tensor_flops or len(operands) < 2 or figures.flops < 32 * figures.bytes:
        return
    products = [one for one in evidence.runs if one.name == "fma" or one.opcode.startswith("mul.f16")]
    reused = _names(_reused_loads(evidence, "global") + _reused_loads(evidence, "shared"))
    if not products or len(reused) < 2 or work.instructions["special"] > 0.05 * work.instructions["float32"]:
        return
    step = evidence.steps[max(products, key=evidence.runs.__getitem__)]
    seen = f"{evidence.where(step)} multiplies 16-bit values of {listed(operands)} without the tensor cores"
    change = "If it is a matrix product, let each warp multiply 16 × 16 tiles with nvcuda::wmma, from <mma.h>"
    time = limit_ms(UsefulWork(reads=figures.bytes, tensor_flops=figures.flops), work.target)
    yield Remedy("tensor cores", evidence.line(step), seen, change, time, is_bound=True, changes_launch=True)
