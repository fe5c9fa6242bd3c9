"""The checks of a hand-written kernel's launch: all that would make a GPU refuse it."""

import math
import re
from numbers import Integral
from typing import Any

import numpy as np

from workbench.cost_model.occupancy import MAX_REGISTERS, occupancy, register_limit
from workbench.cuda.kernel import MAX_STATIC_SHARED_BYTES
from workbench.errors import ArgumentError, ScheduleError
from workbench.runtime.handwritten.entries import KernelEntry
from workbench.targets import Target
from workbench.wording import dimensions

Extents = tuple[int, int, int]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_extents(what: str, given: Any) -> Extents:
    """A grid or a block, given as a number or up to three, as CUDA's x, y and z."""
    listed = given.tolist() if isinstance(given, np.ndarray) else given
    sizes = list(listed) if isinstance(listed, tuple | list) else [listed]
    if not 1 <= len(sizes) <= 3:
        reason, fix = f"it has {len(sizes)} extents", "pass one to three, for x, y and z"
    elif not all(map(_is_count, sizes)):
        reason, fix = "its extents must be integers", "to divide and round up, write -(-n // size)"
    elif min(sizes) < 1:
        reason, fix = "each extent must be at least 1", "round up, and skip the call if there is no work"
    else:
        x, y, z = [*map(int, sizes), 1, 1][:3]
        return x, y, z
    raise ArgumentError("launch", f"a {what} of {given!r}", reason, fix)


def as_shared_bytes(given: Any) -> int:
    if not _is_count(given) or given < 0:
        fix = "pass the bytes of dynamic shared memory, such as 4 * 256 for 256 floats"
        raise ArgumentError("launch", f"with shared={given!r}", "that is no number of bytes", fix)
    return int(given)


def check_launch(entry: KernelEntry, grid: Extents, block: Extents, shared: int, target: Target) -> None:
    """Raise a ScheduleError if the launch does not fit the target or the kernel's own bounds."""

    def refusal(reason: str, fix: str) -> ScheduleError:
        return ScheduleError("launch", f"{entry.name} in blocks of {dimensions(block)}", reason, fix)

    threads, allows = math.prod(block), f"the {target.name} allows"
    if threads > target.max_threads:
        reason = f"a block would have {threads:,} threads, and {allows} {target.max_threads:,}"
        raise refusal(reason, "use smaller blocks, and more of them")
    for what, extents, limits in (("block", block, target.max_block), ("grid", grid, target.max_grid)):
        for axis, extent, limit in zip("xyz", extents, limits):
            if extent > limit:
                reason = f"{what}Dim.{axis} would be {extent:,}, and {allows} {limit:,}"
                raise refusal(reason, "put the longest extent on x, or let each thread do more")

    directives = entry.program.kernel.directives
    if (required := directives.get("reqntid")) and (*required, 1, 1)[:3] != block:
        raise refusal(f"it requires blocks of {dimensions(required)} (.reqntid)", f"pass block={required}")
    if threads > (most := math.prod(directives.get("maxntid") or [threads])):
        bound = "__launch_bounds__" if entry.cuda else ".maxntid"
        raise refusal(f"its {bound} allows {most:,} threads", "use smaller blocks, or raise that bound")
    cluster = directives.get("reqnctapercluster", ())
    if any(blocks % size for blocks, size in zip(grid, cluster)):
        reason = f"a grid of {dimensions(grid)} does not divide into its clusters of {dimensions(cluster)}"
        raise refusal(reason, "round the grid up to whole clusters")

    needed = re.match(r"sm_(\d+)(a?)", entry.program.module.target)
    # Code for an architecture that ends in `a` runs on no later one.
    if needed and (int(needed[1]) > target.capability or (needed[2] and int(needed[1]) < target.capability)):
        reason = f"its PTX is for {needed[0]}, and the {target.name} is {target.arch}"
        raise refusal(reason, f"compile it for {target.arch}, or pass a newer `target`")

    static = entry.program.static_shared_bytes
    if static > MAX_STATIC_SHARED_BYTES:
        reason = f"it declares {static:,} bytes of shared memory, and CUDA allows {MAX_STATIC_SHARED_BYTES:,}"
        raise refusal(reason, "use smaller arrays, or `extern __shared__` with shared=...")
    if (total := static + shared) > target.max_shared_bytes:
        reason = f"a block needs {total:,} bytes of shared memory, and {allows} {target.max_shared_bytes:,}"
        raise refusal(reason, "use smaller tiles")

    # Counting registers takes a second compilation. Small blocks and launch bounds make it needless.
    limit = register_limit(target, threads)
    may_not_fit = entry.cuda and limit < MAX_REGISTERS and "maxntid" not in directives
    if may_not_fit and (registers := entry.machine_code().registers) > limit:
        reason = f"each thread needs {registers} registers, and {threads:,} threads can have {limit} each"
        raise refusal(reason, f"use smaller blocks, or declare it __launch_bounds__({threads})")

    if entry.program.is_cooperative:
        registers = entry.machine_code().registers if entry.cuda else 0
        room = occupancy(target, threads, registers, total).blocks * target.multiprocessors
        if (blocks := math.prod(grid)) > room:
            reason = f"grid.sync() needs all {blocks:,} blocks to run at once, and {allows} {room:,}"
            raise refusal(reason, f"launch at most {room:,} blocks, and let each loop over the work")
