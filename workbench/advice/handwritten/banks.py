"""Finds bank conflicts, and a pad that removes them when every access of the array is counted again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench.advice.handwritten.evidence import Evidence, grouped
from workbench.advice.handwritten.what_if import Remedy, count_block, with_instructions
from workbench.cost_model.occupancy import occupancy
from workbench.cost_model.time_model import time_ms
from workbench.cuda.kernel import MAX_STATIC_SHARED_BYTES
from workbench.memory_system import BANK_BYTES, BANKS, IDLE
from workbench.sim.ptx.profiler import PtxAccess
from workbench.targets import WIDEST_ACCESS
from workbench.wording import counted

_PADS = (4, 8, 16, 32, 64)  # bytes
_TELLING_SHARE = 0.04  # of a kernel's wavefronts; fewer conflicts are not worth a pad
_PENALTY = 1 / 2000  # of the time, for each byte of a pad, so that the smallest wins a near tie


def _joined(evidence: Evidence, access: PtxAccess, name: str) -> float:
    """A count, once ptxas has joined neighbouring accesses."""
    return evidence.counts[access].get(f"merged {name}", evidence.counts[access][name])


def bank_conflicts(evidence: Evidence) -> Iterator[Remedy]:
    for accesses in grouped(evidence.accesses("shared"), lambda one: one.buffer):
        conflicts = sum(_joined(evidence, one, "conflicts") for one in accesses)
        is_telling = conflicts > _TELLING_SHARE * evidence.work.wavefronts
        if not is_telling or not evidence.addresses.keys() >= set(accesses):
            continue
        worst = evidence.worst("conflicts", [one for one in accesses if _joined(evidence, one, "conflicts")])
        instruction = worst.step.instruction
        if not (evidence.is_own(instruction) or instruction.name == "wmma"):  # a library lays out its own
            continue
        wavefronts = _joined(evidence, worst, "wavefronts")
        ways = wavefronts / (wavefronts - _joined(evidence, worst, "conflicts"))
        seen = f"{evidence.place(worst)} has {f'{ways:.3g}-way ' * (ways > 1.05)}bank conflicts"
        if remedy := _best_pad(evidence, accesses, worst, seen):
            yield remedy


def _best_pad(
    evidence: Evidence, accesses: Sequence[PtxAccess], worst: PtxAccess, seen: str
) -> Remedy | None:
    """The quickest pad that removes most of the worst access's conflicts."""
    region, work = evidence.block.regions[worst], evidence.work
    name, shape, element = worst.buffer, region.buffer.shape, region.buffer.element_bytes
    has_rows = len(shape) > 1
    # A wide access must stay whole and aligned, and so must a row of a matrix for the tensor cores.
    is_tile = any(one.step.instruction.name == "wmma" for one in accesses)
    unit = max(element, WIDEST_ACCESS * is_tile, *(one.width for one in accesses))
    if has_rows:
        row = shape[-1] * element
    elif is_tile or element > min(one.width for one in accesses) or element < worst.width < WIDEST_ACCESS:
        return None  # the text's indices do not count in this array's elements
    else:
        row = max(abs(evidence.stride(worst) or 0), BANKS * BANK_BYTES)
    size = region.buffer.nbytes
    before = _recount(evidence, accesses, row, 0, joins=True)[0]
    options = []
    for pad in (pad for pad in _PADS if pad % unit == 0 and row % unit == 0 and pad < row):
        # A pad inside a flat array costs a shift and an add, which hide from ptxas that accesses adjoin.
        wavefronts, requests, conflicts = _recount(evidence, accesses, row, pad, joins=has_rows)
        shared = work.shared_bytes + size // row * pad
        fits = shared <= (work.target.max_shared_bytes if evidence.launch.shared else MAX_STATIC_SHARED_BYTES)
        if fits and conflicts[worst] <= 0.25 * _joined(evidence, worst, "conflicts"):
            fit = occupancy(work.target, evidence.launch.threads, work.registers, shared)
            padded = replace(work, wavefronts=work.wavefronts + wavefronts - before, occupancy=fit)
            more = requests - sum(_joined(evidence, one, "requests") for one in accesses)
            padded = with_instructions(padded, memory=more, integer=0 if has_rows else 2 * requests)
            options.append((time_ms(padded), pad, sum(conflicts.values())))
    if not options:
        return None
    time, pad, left = min(options, key=lambda option: option[0] * (1 + _PENALTY * option[1]))
    length, extra = row // element, pad // element
    if has_rows:
        extents = "".join(f"[{extent}]" for extent in shape[:-1])
        change = f"Pad its rows by {counted(extra, 'element')}, as {name}{extents}[{length + extra}]"
        change += ", and pass the new row length to the wmma calls" * is_tile
    else:
        index = f"i + i / {length}" + f" * {extra}" * (extra > 1)
        change = f"Leave {counted(extra, 'element')} of padding after every {length}: enlarge {name}, and "
        change += f"keep element i at {index}"
    old = sum(_joined(evidence, one, "conflicts") for one in accesses)
    change += f". That leaves {f'{left / old:.0%}' if left else 'none'} of its conflicts"
    return Remedy("pad", evidence.line(worst.step), seen, change, time, changes_launch=region.is_dynamic)


def _recount(
    evidence: Evidence, accesses: Sequence[PtxAccess], row: int, pad: int, joins: bool
) -> tuple[float, float, dict[PtxAccess, float]]:
    """The wavefronts, the requests and each access's conflicts, with `pad` bytes after each `row` bytes."""
    padded, made = {}, {}
    for access in accesses:
        addresses = evidence.addresses[access]
        wide = evidence.sample.sliced.joined.get(access.step.instruction)
        # ptxas joins accesses only while the wide one stays aligned.
        width = wide.width if joins and wide and not (pad % wide.width or row % wide.width) else access.width
        made[access] = access._replace(width=width)
        moved = (addresses + addresses // row * pad) // width * width
        padded[made[access]] = np.where(addresses == IDLE, IDLE, moved)
    block, wavefronts, requests, conflicts = count_block(padded), 0.0, 0.0, {}
    for access in accesses:
        requests += (count := evidence.counts[access]["requests"] * access.width / made[access].width)
        counts = block[made[access]]
        wavefronts += counts["wavefronts"] * count / counts["requests"]
        conflicts[access] = counts["conflicts"] * count / counts["requests"]
    return wavefronts, requests, conflicts
