"""The picture of which thread computes which element."""

from itertools import groupby
from math import prod

import numpy as np

from workbench.errors import ArgumentError, suggest
from workbench.sim.lanes import Value
from workbench.targets import WARP
from workbench.ui.pictures.canvas import EMPTY, TINTS, WIDTH, Canvas, Picture
from workbench.ui.pictures.element_writers import COLUMNS, UNKNOWN, Writers, writers_of
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import counted, dimensions, shortened

COLOURINGS = ("block", "warp", "thread")
_LEFT, _TOP, _WIDEST_CELL = 24, 16, 21  # in pixels


def written_tensors(profiled: ProfiledKernel) -> list[str]:
    """The names of the outputs, followed by those of the intermediates in global memory."""
    kernel, profile = profiled.kernel, profiled.profile
    if kernel.signature.follows_c:  # any pointer that is not const could be an output
        written = {a.buffer for a in profile.accesses if a.scope == "global" and a.kind != "load"}
        arrays = (array for launch in profile.launches for array in launch.sample.launch.arrays)
        return [array.name for array in arrays if array.name in written]
    return [array.name for array in (*kernel.signature.results, *kernel.variants.workspaces)]


def threads(profiled: ProfiledKernel, tensor: str | None = None, by: str | None = None) -> Picture:
    """Draw the thread that writes each element of a tensor's corner, coloured `by` block, warp or thread."""
    names = written_tensors(profiled)
    if tensor not in (None, *names):
        reason = "the kernel does not write it to global memory"
        raise ArgumentError("show the threads of", repr(tensor), reason, suggest(tensor, names))
    if by not in (None, *COLOURINGS):
        raise ArgumentError("colour by", repr(by), "there is no such group", suggest(by, COLOURINGS))
    if not names:
        return Picture("Which thread computes which element", "No thread was seen to write to an argument.")
    name = tensor or names[0]
    handwritten = profiled.profile.is_handwritten
    title = f"Which thread computes which element of {shortened(name, 40)}"
    if (writers := writers_of(profiled.profile, name)) is None:
        return Picture(
            title, "No thread was seen to write it." if handwritten else "It is empty, so no thread runs."
        )

    if writers.are_updates:
        title = title.replace("computes", "updates", 1)
    known = writers.threads != UNKNOWN
    groups = {"block": writers.blocks, "warp": writers.threads // WARP, "thread": writers.threads}
    by = by or next((level for level in COLOURINGS if len(np.unique(groups[level][known])) > 1), "thread")
    tints = {int(group): TINTS[n % len(TINTS)] for n, group in enumerate(np.unique(groups[by][known]))}
    canvas = Canvas()
    is_vector = len(writers.shape) < 2
    layers = [writers.blocks, writers.threads, groups[by]]
    bottom = _draw_cells(canvas, list(map(_folded, layers)) if is_vector else layers, tints, is_vector)
    entries = [(tint, _group_name(writers, by, group)) for group, tint in tints.items()]
    more = [("none", "…")] * (len(entries) > len(TINTS))
    bottom = canvas.legend(bottom + 6, entries[: len(TINTS)] + more)
    return Picture(title, _caption(writers, by, handwritten), canvas.markup(), bottom)


def _folded(vector: Value) -> list[Value]:
    """Cut a vector into rows that fit the picture."""
    return [vector[0, start : start + COLUMNS] for start in range(0, vector.shape[1], COLUMNS)]


def _draw_cells(canvas: Canvas, layers: list[Value], tints: dict[int, str], is_vector: bool) -> float:
    """Draw the grid, and return its bottom edge. Adjacent elements of one thread share one number."""
    blocks, threads, groups = layers
    columns = len(threads[0])
    cell = min((WIDTH - _LEFT) / columns, _WIDEST_CELL)
    # Where numbers of three digits have a narrow cell each, they stand alternately high and low.
    is_crowded = cell < 18 and any(
        ((row[1:] != row[:-1]) & (row[1:] > 99)).mean() > 0.5 for row in threads if len(row) > 1
    )
    height, stagger, spare = (26, 6, 1) if is_crowded else (17, 0, -2)
    for column in range(0, columns, 1 if columns <= 16 else 4):
        canvas.text(_LEFT + (column + 0.5) * cell, _TOP - 5, f"{'+' * is_vector}{column}", 10, "middle")
    for row in range(len(threads)):
        y, column = _TOP + row * height, 0
        canvas.text(_LEFT - 5, y + height / 2 + 4, row * COLUMNS if is_vector else row, 10, "end")
        for (block, thread), run in groupby(zip(blocks[row].tolist(), threads[row].tolist())):
            x, length = _LEFT + column * cell, len(list(run))
            fill = EMPTY if thread == UNKNOWN else tints[int(groups[row][column])]
            canvas.box(x + 0.5, y + 0.5, length * cell - 1, height - 1, fill)
            for edge in range(1, length):
                canvas.tick(x + edge * cell, y + height - 3.5, 3)
            if thread != UNKNOWN:
                middle = y + height / 2 + (stagger if column % 2 else -stagger)
                canvas.label(x + length * cell / 2, middle, thread, length * cell + spare)
            if column and blocks[row][column - 1] != block:
                canvas.line((x, y), (x, y + height), width=2)
            column += length
        for start, stop in _runs(blocks[row] != blocks[row - 1][:column]) if row else ():
            canvas.line((_LEFT + start * cell, y), (_LEFT + stop * cell, y), width=2)
    return _TOP + len(threads) * height


def _runs(flags: Value) -> Value:
    """The start and the stop of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _group_name(writers: Writers, by: str, number: int) -> str:
    grid = writers.launch.grid
    if by != "block" or grid[1:] == (1, 1):
        return f"{by} {number}"
    place = np.unravel_index(number, grid, order="F")[: 2 + (grid[2] > 1)]
    return "block " + " ".join(f"{axis}={n}" for axis, n in zip("xyz", place))


def _caption(writers: Writers, by: str, handwritten: bool) -> str:
    shape, launch, shown = writers.shape, writers.launch, writers.threads.shape
    blocks, threads = prod(launch.grid), prod(launch.block)
    may_share = handwritten or writers.are_updates  # many threads may write one element, or none
    sentences = [
        f"The launch has {dimensions(launch.grid)} block{'s' * (blocks > 1)} of "
        f"{dimensions(launch.block)} thread{'s' * (threads > 1)}."
    ]
    if writers.threads.size < prod(shape):
        whole = " × ".join(f"{size:,}" for size in shape)
        part = " × ".join(map(str, shown[-len(shape) :]))
        sentences.append(f"These are the first {part} of its {whole} elements.")
    elif writers.is_complete and not may_share:
        busy = len(np.unique(writers.blocks * threads + writers.threads))
        if idle := blocks * threads - busy:
            sentences.append(f"Of its {counted(blocks * threads, 'thread')}, {idle:,} write nothing.")
    numbering = "threadIdx.x" if launch.block[1:] == (1, 1) else "place in its block (x counts fastest)"
    sentences.append(f"Numbers give the writing thread's {numbering}, and colours tell {by}s apart.")
    if len(np.unique(writers.blocks)) > 1:
        sentences.append("Heavy lines part the blocks.")
    if may_share:
        sentences.append("Where several threads write an element, one is shown.")
    if not writers.is_complete:
        sentences.append(f"Grey cells were not {'written, or not ' * may_share}traced.")
    return " ".join(sentences)
