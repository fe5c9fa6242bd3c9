"""Finds global accesses that waste sectors, and the cure that suits their addresses."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.advice.handwritten.evidence import Evidence, grouped
from workbench.advice.handwritten.what_if import (
    Remedy,
    coalesced,
    count_block,
    in_blocks,
    times,
    with_instructions,
    work_with,
)
from workbench.cost_model.time_model import time_ms
from workbench.memory_system import SECTOR
from workbench.sim.ptx.profiler import PtxAccess
from workbench.targets import WARP
from workbench.wording import dimensions, listed

_WASTEFUL = 1.9  # times the sectors that an access needs


def _waste(evidence: Evidence, access: PtxAccess) -> float:
    """The sectors that an access moves, for each that it needs."""
    return evidence.counts[access]["sectors"] / coalesced(evidence.counts[access])["sectors"]


def strided_accesses(evidence: Evidence) -> Iterator[Remedy]:
    """Only an even stride has a known cure. A gather's addresses are the data's, so it gets no advice."""
    wasteful = [one for one in evidence.accesses("global") if _waste(evidence, one) >= _WASTEFUL]
    strided = [one for one in wasteful if abs(evidence.stride(one) or 0) > one.width]
    if not strided:
        return
    arrays = sorted(
        grouped(strided, lambda one: one.buffer), key=lambda ones: evidence.total("sectors", ones)
    )
    worst = evidence.worst("sectors", arrays[-1])
    stride, counts = abs(evidence.stride(worst) or 0), evidence.counts[worst]
    seen = (
        f"in {evidence.place(worst)}, neighbouring threads are {stride:,} bytes apart, so a request moves "
        f"{counts['sectors'] / counts['requests']:.3g} sectors where "
        f"{coalesced(counts)['sectors'] / counts['requests']:.3g} would do"
    )
    if swap := _swapped_axes(evidence, worst, seen):
        yield swap
        return
    # One cure serves all the arrays that are walked in the same way.
    cure = _cure(evidence, worst)
    alike = [ones for ones in arrays if _cure(evidence, ones[0])[0] == cure[0] or ones is arrays[-1]]
    cured = [one for ones in alike for one in ones]
    work = work_with(evidence, {one: coalesced(evidence.counts[one]) for one in cured})
    kind, change = cure
    if others := [ones[0].buffer for ones in alike[:-1]]:
        change += f". Do the same for {listed(others)}"
    if kind == "transpose":
        requests = evidence.total("requests", cured)
        work = replace(work, wavefronts=work.wavefronts + 2 * requests)
        work = with_instructions(
            work, memory=2 * requests, integer=4 * requests, barrier=work.blocks * work.warps
        )
    elif kind == "own run":  # a warp for each run may fill a GPU that a thread for each did not
        wave = work.occupancy.blocks * work.target.multiprocessors
        work = in_blocks(work, max(work.busy_blocks, min(WARP * work.busy_blocks, wave)))
    is_bound = kind in ("own run", "stride")
    yield Remedy(kind, evidence.line(worst.step), seen, change, time_ms(work), is_bound, kind == "own run")


def _cure(evidence: Evidence, access: PtxAccess) -> tuple[str, str]:
    """The kind of a strided access, and what to do about it."""
    name, stride, across = access.buffer, abs(evidence.stride(access) or 0), evidence.stride(access, "y")
    cuda = evidence.program.lines.cuda
    types = [one.type for one in (cuda.parameters if cuda else ()) if one.name == name]
    if types and types[0].size == stride:
        return "structs", f"Turn {name} from an array of structs into a struct of arrays, one for each field"
    rows = (one for one in evidence.accesses("global") if evidence.stride(one) == one.width)
    if across == access.width and any(one.kind != access.kind for one in rows) and not evidence.cooperates:
        return "transpose", (
            "Swapping threadIdx.x and threadIdx.y would only move the stride to another access. Pass the "
            "data through a __shared__ tile with one column of padding: fill it by rows, call "
            f"__syncthreads(), and read it by columns, so that threadIdx.x runs along the rows of {name} too"
        )
    if across != 0 and stride >= WARP * access.width and evidence.walks_along_row(access):
        return "own run", (
            f"Each thread loops over its own run of {name}. Unless the order of the steps matters, give each "
            f"run to a warp: its threads take neighbouring elements, step by {WARP}, and combine any partial "
            "sums with __shfl_down_sync"
        )
    how = "as with one array for each field" if stride <= SECTOR else "as by storing it transposed"
    return "stride", f"Lay out or index {name} so that neighbouring threads take neighbouring elements, {how}"


def _swapped_axes(evidence: Evidence, worst: PtxAccess, seen: str) -> Remedy | None:
    """Count the block again with x and y exchanged. That is a cure only if it leaves nothing else strided."""
    x, y, z = evidence.launch.block
    if y == 1 or evidence.uses_warps:
        return None
    before = count_block(evidence.addresses)
    after = count_block({one: addresses.swapaxes(2, 3) for one, addresses in evidence.addresses.items()})
    counts = {
        one: times(after[one], evidence.counts[one]["requests"] / before[one]["requests"]) for one in before
    }
    for one in counts.keys() & evidence.accesses("global"):
        # A warp that now spans several rows may read one value from each, which costs little.
        most = max(_WASTEFUL * coalesced(counts[one])["sectors"], counts[one]["requests"] * -(-WARP // y))
        if counts[one]["sectors"] > most and (one is worst or _waste(evidence, one) < _WASTEFUL):
            return None
    if counts[worst]["sectors"] * _WASTEFUL > evidence.counts[worst]["sectors"]:
        return None
    dense = {one.buffer for one in evidence.accesses("global") if evidence.stride(one, "y") == one.width}
    change = "Swap the roles of threadIdx.x and threadIdx.y"
    if x != y:
        change += f", and of blockDim.x and blockDim.y, in blocks of {dimensions((y, x, z))}"
    if dense:
        change += f", so that neighbouring threads take neighbouring elements of {listed(sorted(dense))}"
    time = time_ms(work_with(evidence, counts))
    return Remedy("swap", evidence.line(worst.step), seen, change, time, changes_launch=x != y)
