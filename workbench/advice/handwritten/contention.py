"""Finds accesses whose threads take turns: atomics on few addresses, and constant reads of many."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench.advice.handwritten.evidence import Evidence, grouped
from workbench.advice.handwritten.what_if import (
    Remedy,
    count_block,
    in_blocks,
    times,
    with_instructions,
    work_with,
)
from workbench.cost_model.time_model import time_ms
from workbench.memory_system import IDLE, LINE, SECTOR
from workbench.sim.ptx.profiler import PtxAccess
from workbench.targets import WARP
from workbench.wording import counted

_ASSOCIATIVE = frozenset({"add", "min", "max", "and", "or", "xor"})
_SHUFFLES = 5  # to reduce a warp's values
_MOST_PRIVATE_BYTES = 32 * 1024
_PRIVATE_BLOCKS = 4  # for each multiprocessor


def _may_combine(evidence: Evidence, access: PtxAccess) -> bool:
    """Whether an atomic's updates can be combined first: their order is free, and none needs its result."""
    one = access.step.instruction
    decoded = evidence.function_of(one)
    is_used = any(name in decoded.readers for name in decoded.flow.writes[one])
    return not is_used and not _ASSOCIATIVE.isdisjoint(one.modifiers) and access in evidence.addresses


def contended_atomics(evidence: Evidence) -> Iterator[Remedy]:
    atomics = [*evidence.accesses("global", "atomic"), *evidence.accesses("shared", "atomic")]
    for accesses in grouped(atomics, lambda one: one.buffer):
        if not all(_may_combine(evidence, one) for one in accesses):
            continue
        worst = evidence.worst("requests", accesses)
        counts, addresses = evidence.counts[worst], evidence.addresses[worst]
        lanes = 1 + counts["serialized"] / counts["requests"]
        places = len(np.unique(addresses[addresses != IDLE]))
        is_float = "f" in worst.step.instruction.modifiers[-1]
        if (
            worst.scope == "global"
            and places == 1
            and counts["bytes"] <= 1.01 * counts["requests"] * worst.width
        ):
            yield from _block_reduction(evidence, accesses, worst, lanes)
        elif lanes > WARP - 1:
            if is_float:  # ptxas combines a warp's integers by itself
                yield _warp_reduction(evidence, accesses, worst)
        elif worst.scope == "global":
            yield from _private_copy(evidence, accesses, worst)


def _block_reduction(
    evidence: Evidence, accesses: Sequence[PtxAccess], worst: PtxAccess, lanes: float
) -> Iterator[Remedy]:
    blocks, requests = evidence.work.busy_blocks, evidence.total("requests", accesses)
    if (updates := round(lanes * requests / blocks)) < 2:
        return
    once = {one: times(evidence.counts[one], blocks / requests) | {"serialized": 0} for one in accesses}
    work, warps = work_with(evidence, once), blocks * evidence.work.warps
    shuffles = _SHUFFLES * (warps * (lanes > 1) + blocks)
    work = replace(work, wavefronts=work.wavefronts + shuffles + warps)
    work = with_instructions(work, shuffle=shuffles, float32=shuffles, integer=4 * warps, barrier=warps)
    # One warp goes on alone, with a shuffle, an addition and an index for each step.
    last_steps = 3 * _SHUFFLES * warps / sum(work.instructions.values())
    work = replace(work, longest_warp=work.longest_warp + last_steps)
    seen = (
        f"in {evidence.place(worst)}, each block makes {updates:,} updates of one address, one after another"
    )
    first = "within each warp by __shfl_down_sync, then " * (lanes > 1)
    change = f"Reduce in the block first, {first}across its warps in shared memory"
    change += ", and let one thread do the atomic"
    yield Remedy("reduce first", evidence.line(worst.step), seen, change, time_ms(work))


def _warp_reduction(evidence: Evidence, accesses: Sequence[PtxAccess], worst: PtxAccess) -> Remedy:
    work = work_with(evidence, {one: evidence.counts[one] | {"serialized": 0} for one in accesses})
    shuffles = _SHUFFLES * evidence.total("requests", accesses)
    work = replace(work, wavefronts=work.wavefronts + shuffles)
    work = with_instructions(work, shuffle=shuffles, float32=shuffles)
    seen = f"in {evidence.place(worst)}, all the threads of a warp take turns at one address"
    change = "Reduce in the warp first, by __shfl_down_sync, and let one thread of each warp do the atomic"
    return Remedy("reduce first", evidence.line(worst.step), seen, change, time_ms(work))


def _private_copy(evidence: Evidence, accesses: Sequence[PtxAccess], worst: PtxAccess) -> Iterator[Remedy]:
    """As for a histogram. Merging a copy costs an atomic for each element, so the blocks must be few."""
    buffer, work = evidence.block.regions[worst].buffer, evidence.work
    size = buffer.nbytes
    blocks = min(work.blocks, _PRIVATE_BLOCKS * work.target.multiprocessors)
    sectors, merged = evidence.total("sectors", accesses), blocks * -(-size // SECTOR)
    if work.shared_bytes + size > _MOST_PRIVATE_BYTES or sectors < 4 * merged:
        return
    in_shared = count_block(
        {one._replace(scope="shared"): evidence.addresses[one] for one in accesses}
    ).values()
    turns = sum(n["wavefronts"] + n["serialized"] for n in in_shared) / sum(n["requests"] for n in in_shared)
    requests, lines = evidence.total("requests", accesses), blocks * -(-size // LINE)
    merge = {
        "requests": lines,
        "bytes": blocks * size,
        "sectors": merged,
        "lines": lines,
        "l1 wavefronts": lines,
    }
    fewer = work_with(evidence, dict.fromkeys(accesses, times(merge, 1 / len(accesses))))
    fewer = with_instructions(replace(fewer, wavefronts=fewer.wavefronts + turns * requests), memory=requests)
    places = counted(size // worst.width, "address", "addresses")
    seen = f"in {evidence.place(worst)}, the whole grid contends for {places}"
    change = (
        f"Give each block its own copy of {worst.buffer} in shared memory, and merge the copies at the end"
    )
    change += f". Launch about {blocks:,} blocks that loop over the input" * (blocks < work.blocks)
    # The loads of a loop over the input can be in flight together.
    time = time_ms(replace(in_blocks(fewer, blocks), round_trips=fewer.round_trips * blocks / work.blocks))
    yield Remedy(
        "private copy",
        evidence.line(worst.step),
        seen,
        change,
        time,
        is_bound=True,
        changes_launch=blocks < work.blocks,
    )


def constant_reads(evidence: Evidence) -> Iterator[Remedy]:
    for accesses in grouped(evidence.accesses("constant"), lambda one: one.buffer):
        worst = evidence.worst("serialized", accesses)
        counts, work = evidence.counts[worst], evidence.work
        if counts["serialized"] < counts["requests"] or not evidence.is_own(worst.step.instruction):
            continue
        seen = (
            f"in {evidence.place(worst)}, a warp reads {1 + counts['serialized'] / counts['requests']:.3g} "
            "addresses, and constant memory serves one at a time"
        )
        change = f"Keep {worst.buffer} in global memory, or copy it from there to shared memory"
        replays = work.constant_replays - evidence.total("serialized", accesses)
        wavefronts = work.l1_wavefronts + evidence.total("requests", accesses)
        time = time_ms(replace(work, constant_replays=max(replays, 0), l1_wavefronts=wavefronts))
        yield Remedy("constant", evidence.line(worst.step), seen, change, time, is_bound=True)
