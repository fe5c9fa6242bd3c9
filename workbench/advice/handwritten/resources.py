"""Finds time that is lost to a thread's or a block's storage: local arrays, spills and low occupancy."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.advice.handwritten.evidence import Evidence
from workbench.advice.handwritten.what_if import Remedy, with_instructions, work_with
from workbench.cost_model.occupancy import occupancy, register_limit
from workbench.cost_model.ptx_profile import PtxLaunchProfile
from workbench.cost_model.time_model import time_ms
from workbench.wording import counted

_MOST_ARRAY_BYTES = 512  # of a thread's arrays, if they are to fit in its registers
_KB = 1024


def local_arrays(evidence: Evidence) -> Iterator[Remedy]:
    # printf and some maths functions use local memory too.
    accesses = [one for one in evidence.accesses("local") if evidence.is_written(one.step, r"\[")]
    accesses = [one for one in accesses if evidence.is_own(one.step.instruction)]
    if not accesses or evidence.sample.local_bytes > _MOST_ARRAY_BYTES:
        return
    worst = evidence.worst("sectors", accesses)
    name = "an array" if worst.buffer.startswith("memory") else f"the array {worst.buffer}"
    seen = f"{name} on {evidence.where(worst.step)} is indexed at run time, so it is in local memory"
    change = (
        "Make every index a compile-time constant: give its loops constant bounds and #pragma unroll. "
        "If an index must vary, keep the array in shared memory, with a column for each thread"
    )
    # Unrolling also removes the indices and the branches around the accesses.
    steps = {one.step for one in accesses}
    blocks = (block for block in evidence.program.blocks if not steps.isdisjoint(block.steps))
    cost = evidence.cost(step.instruction for block in blocks for step in (*block.steps, block.last) if step)
    work = work_with(evidence, {one: {} for one in accesses})
    time = time_ms(with_instructions(work, integer=-cost["integer"], other=-cost["other"]))
    yield Remedy("local array", evidence.line(worst.step), seen, change, time, is_bound=True)


def spills(evidence: Evidence) -> Iterator[Remedy]:
    work, registers = evidence.work, evidence.work.registers
    if not work.spill_bytes:
        return
    seen = f"each thread has {registers} registers, and spills {work.spill_bytes:,} bytes to local memory"
    change = "Keep fewer values live at once, with a smaller tile for each thread or less unrolling"
    if registers < (most := register_limit(work.target, evidence.launch.threads)):
        change = "Allow it more registers, by relaxing __launch_bounds__ or --maxrregcount"
        registers = min(most, registers + work.spill_bytes // 8)  # a value is stored once and loaded once
    time = PtxLaunchProfile(evidence.figures.index, evidence.sample, registers, 0).predicted_ms
    yield Remedy("spills", None, seen, change, time, is_bound=True)


def low_occupancy(evidence: Evidence) -> Iterator[Remedy]:
    """Room for more blocks, where warps wait and the shared memory leaves too few."""
    work, fit = evidence.work, evidence.work.occupancy
    is_crowded = fit.limit == "shared memory" and fit.fraction <= 0.5 and work.waves > 1
    if not is_crowded or evidence.figures.bottleneck != "latency":
        return
    size = work.target.shared_per_multiprocessor // (2 * fit.blocks) // _KB - 1  # the driver reserves 1 KB
    better = occupancy(work.target, evidence.launch.threads, work.registers, size * _KB)
    seen = (
        f"with {work.shared_bytes:,} bytes of shared memory a block, a multiprocessor holds "
        f"{counted(fit.blocks, 'block')}, and at {fit.fraction:.0%} occupancy too few warps hide each "
        "other's waits"
    )
    change = f"Use at most {size} KB for the same threads, which makes room for {better.blocks} blocks"
    yield Remedy("occupancy", None, seen, change, time_ms(replace(work, occupancy=better)), is_bound=True)
