"""Finds blocks and grids that leave lanes or multiprocessors idle."""

from collections.abc import Iterator
from math import prod

from workbench.advice.handwritten.evidence import Evidence
from workbench.advice.handwritten.what_if import Remedy, in_blocks
from workbench.cost_model.occupancy import occupancy
from workbench.cost_model.ptx_profile import PtxLaunchProfile
from workbench.cost_model.time_model import time_ms
from workbench.sim import Fault
from workbench.sim.ptx import PtxLaunch
from workbench.sim.ptx.profiler import PtxSample
from workbench.targets import WARP
from workbench.wording import counted, dimensions

_USUAL_THREADS = 256
_SHORTEST_WARP = 100  # instructions: work is not divided further than this
# What an instruction makes of parts of the launch's shape. "" is a value that any shape gives alike.
_COMBINED = {
    ("mul", "ctaid", "ntid"): "start",
    ("add", "start", "tid"): "",
    ("mad", "ctaid", "ntid", "tid"): "",
    ("mul", "nctaid", "ntid"): "",
    ("mad", "nctaid", "ntid"): "",
}


def _launch_parts(evidence: Evidence) -> set[str] | None:
    """The special registers that a kernel reads, if any shape of block gives it the same result.

    That holds if threads work alone, and know only their index in the grid and the grid's size.
    """
    if evidence.cooperates or len(evidence.program.functions) > 1:
        return None
    (decoded,) = evidence.program.functions.values()
    parts = {f"%{part}.{axis}": (part, axis) for part in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"}
    specials, read = set(parts), set()
    for one in decoded.function.instructions:
        read |= specials.intersection(decoded.flow.reads[one])
        if sources := sorted(parts[name] for name in decoded.flow.reads[one] if name in parts):
            names, axes = zip(*sources)
            made = names[0] if one.name in ("mov", "cvt") else _COMBINED.get((one.name, *names))
            if made is None or len(set(axes)) > 1:
                return None
            parts |= dict.fromkeys(decoded.flow.writes[one] if made else (), (made, axes[0]))
    return read


def _idle_multiprocessors(evidence: Evidence) -> str:
    work, target, blocks = evidence.work, evidence.work.target, counted(evidence.work.blocks, "block")
    if work.idle_blocks and work.busy_blocks < target.multiprocessors:
        return f"the work falls to only {work.busy_blocks:,} of its {blocks}"
    if work.blocks < target.multiprocessors:
        return f"{blocks} cannot fill the {target.multiprocessors} multiprocessors of the {target.name}"
    return f"{blocks} are only {work.waves:.0%} of those that the {target.name} can run at once"


def better_launch(evidence: Evidence) -> Iterator[Remedy]:
    """Profile the same code in another launch, if the launch has a flaw and the code suits any."""
    launch, work = evidence.launch, evidence.work
    extents = [blocks * threads for blocks, threads in zip(launch.grid, launch.block)]
    read = _launch_parts(evidence)
    if read is None or any(n > 1 and f"%tid.{axis}" not in read for axis, n in zip("xyz", extents)):
        return
    is_flat, kind, threads = extents[1] == 1, "block size", _USUAL_THREADS
    if work.waves < 0.5 and is_flat and "%nctaid.x" in read and evidence.sample.sliced.loops:
        kind, seen = "more blocks", f"{_idle_multiprocessors(evidence)}, and the threads loop over the data"
        fit = occupancy(work.target, threads, work.registers, 0)
        extents[0] = fit.blocks * work.target.multiprocessors * threads
    elif 2 * work.blocks <= work.target.multiprocessors and launch.warps > 2:
        kind, seen, threads = "more blocks", _idle_multiprocessors(evidence), 2 * WARP
    elif launch.threads % WARP:
        idle = 1 - launch.threads / (launch.warps * WARP)
        seen = f"a block of {counted(launch.threads, 'thread')} leaves {idle:.0%} of its warps' lanes idle"
    elif launch.block[0] < WARP <= extents[0] and not is_flat:
        seen = f"with blockDim.x = {launch.block[0]}, a warp spans {-(-WARP // launch.block[0])} rows"
    elif launch.threads < _USUAL_THREADS and evidence.figures.bottleneck in ("blocks", "latency"):
        seen = f"blocks of {launch.threads} threads are too small to keep a multiprocessor busy"
    elif launch.threads > _USUAL_THREADS and work.occupancy.fraction < 0.7:
        seen = f"blocks of {launch.threads:,} threads reach only {work.occupancy.fraction:.0%} occupancy"
    else:
        return
    block = (threads, 1, 1) if is_flat else (WARP, threads // WARP, 1)
    grid = tuple(-(-extent // size) for extent, size in zip(extents, block))
    directives = evidence.program.kernel.directives
    if "reqntid" in directives or threads > prod(directives.get("maxntid", [threads])):
        return
    if any(size > most for size, most in zip(grid, work.target.max_grid)):
        return
    changed = PtxLaunch(grid, block, launch.arguments, work.target, 0, launch.symbols)
    try:
        sample = PtxSample(evidence.program, changed)
    except Fault:  # the added threads follow a wild pointer
        return
    other = PtxLaunchProfile(evidence.figures.index, sample, work.registers, work.spill_bytes)
    if set(sample.notes) <= set(evidence.sample.notes):  # or else the added threads have no guard
        change = f"Launch a grid of {dimensions(grid)} with blocks of {dimensions(block)} threads"
        change += ", and keep the threads past the end idle" * (prod(grid) * threads > prod(extents))
        yield Remedy(kind, None, seen, change, other.predicted_ms, changes_launch=True)


def too_few_blocks(evidence: Evidence) -> Iterator[Remedy]:
    """The same work in more blocks, where the code must change with the launch."""
    work = evidence.work
    if not evidence.sample.sliced.loops or evidence.time_ms < 4 * evidence.figures.terms["launch"]:
        return
    most = int(sum(work.instructions.values()) / work.warps / _SHORTEST_WARP)
    blocks = min(work.target.multiprocessors * work.occupancy.blocks, most)
    requests = evidence.total("requests", evidence.accesses("global"))
    if blocks >= 4 * work.busy_blocks and requests >= blocks * work.warps:
        change = f"If the iterations of its loops can be shared out, spread them over about {blocks:,} blocks"
        seen, time = _idle_multiprocessors(evidence), time_ms(in_blocks(work, blocks))
        yield Remedy("more blocks", None, seen, change, time, is_bound=True, changes_launch=True)
