"""One warp's requests, laid over the sectors of global memory and the banks of shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from workbench.errors import ArgumentError, suggest
from workbench.memory_system import BANK_BYTES, BANKS, SECTOR, global_counts, shared_counts
from workbench.targets import WARP
from workbench.ui.hover_texts import meaning
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, PALE, WIDTH, Canvas, Picture
from workbench.ui.pictures.warp_requests import Request, first_requests
from workbench.ui.profiled_kernel import Snapshot
from workbench.ui.formatting import counted, shortened

MOST_REQUESTS = 6
_SECTOR_GAP = 6
_MOST_WAVEFRONTS, _BANKS_LEFT, _BANK, _WAVEFRONT = 8, 33, 12.7, 17

Draw = Callable[[Canvas, Request, float], float]  # from a top edge, and returns the bottom one


def sectors(snapshot: Snapshot, tensor: str | None = None, block: int = 0, warp: int = 0) -> Picture:
    caption = (
        f"Global memory moves in sectors of {SECTOR} bytes, each drawn as a box under its byte offset. "
        "The numbers in it are the warp's threads that asked for those bytes."
    )
    caption += f" {snapshot.misalignment}".rstrip()
    legend = [(BLUE, "asked for"), (PALE, "moved for nothing")]
    requests = _chosen(snapshot, "global", tensor, block, warp)
    return _picture(
        f"Sectors that warp {warp} of block {block} moves", caption, requests, _draw_sectors, legend
    )


def banks(snapshot: Snapshot, tensor: str | None = None, block: int = 0, warp: int = 0) -> Picture:
    title = f"Shared-memory banks that warp {warp} of block {block} uses"
    if not snapshot.profile.shared_bytes:
        return Picture(
            title, 'This kernel uses no shared memory. stage(tensor, "shared", at=loop) adds some.'
        )
    caption = (
        f"Each column is a bank, which serves one {BANK_BYTES}-byte word at a time. Each row is one turn, "
        "a wavefront. The numbers are threads, and + marks a word that several threads share."
    )
    legend = [(BLUE, "served at once"), (ORANGE, "a conflict: it waits for its bank")]
    return _picture(title, caption, _chosen(snapshot, "shared", tensor, block, warp), _draw_banks, legend)


def _chosen(snapshot: Snapshot, scope: str, tensor: str | None, block: int, warp: int) -> list[Request]:
    launches = [each.sample.launch for each in snapshot.profile.launches]
    for what, number, counts in (
        ("block", block, [launch.blocks for launch in launches]),
        ("warp", warp, [launch.warps for launch in launches]),
    ):
        if number not in range(count := max(counts, default=1)):
            fix = f"choose from 0 up to {count - 1}"
            raise ArgumentError("show", f"{what} {number!r}", f"the kernel has no such {what}", fix)
    requests = first_requests(snapshot, scope, block, warp)
    if tensor is None:
        return requests
    names = [access.buffer for access in snapshot.profile.accesses if access.scope == scope]
    name = tensor if tensor in names else f"{tensor}_{scope}"  # a staged tile goes by its tensor's name too
    if name not in names:
        reason = f"the kernel does not touch it in {scope} memory"
        raise ArgumentError("show", repr(tensor), reason, suggest(tensor, names))
    return [request for request in requests if request.access.buffer == name]


def _picture(
    title: str, caption: str, requests: Sequence[Request], draw: Draw, legend: list[tuple[str, str]]
) -> Picture:
    if not requests:
        return Picture(title, "This warp makes no such request in the first turn of its loops.")
    canvas = Canvas()
    top = canvas.legend(0, legend)
    for request in requests[:MOST_REQUESTS]:
        top = draw(canvas, request, top + 8)
    if len(requests) > MOST_REQUESTS:
        caption += (
            f" These are the first {MOST_REQUESTS} of {len(requests)} accesses: name a tensor for the rest."
        )
    return Picture(
        title, f"{caption} Loops are in their first turn.", canvas.markup(), top, tuple(canvas.headings)
    )


def _lanes(lanes: Sequence[int]) -> str:
    return f"{lanes[0]}{'+' * (len(lanes) > 1)}"


def _draw_sectors(canvas: Canvas, request: Request, top: float) -> float:
    counts = global_counts(request.addresses, request.width)
    used, moved = int(counts["bytes"]), int(counts["sectors"]) * SECTOR
    summary = f"{counted(moved // SECTOR, 'sector')} for {used} bytes, {used / moved:.0%} used"
    top = canvas.heading(top, f"{shortened(request.name, 50)}: {summary}", meaning("bytes used"))
    in_a_row = 2 if request.width == 2 else 4  # so that a thread's number fits in its bytes
    pitch = (WIDTH + _SECTOR_GAP) / in_a_row
    byte = (pitch - _SECTOR_GAP) / SECTOR
    lanes = request.lanes_by_address()
    touched = sorted({address // SECTOR for address in lanes})
    places = {}
    for number, sector in enumerate(touched):
        row, column = divmod(number, in_a_row)
        x, y = places[sector] = column * pitch, top + 14 + row * 33
        follows = not number or touched[number - 1] == sector - 1
        canvas.text(x, y - 3, f"{'' if follows else '… '}{sector * SECTOR:,}", 10)
        canvas.outline(x, y, SECTOR * byte, 18)
        if sum(address // SECTOR == sector for address in lanes) * request.width < SECTOR:
            canvas.box(x, y, SECTOR * byte, 18, PALE)
    for address, askers in lanes.items():
        left, y = places[address // SECTOR]
        start, width = left + address % SECTOR * byte, request.width * byte
        canvas.box(start + 0.5, y, width - 1, 18, BLUE)
        if request.width > 1:
            canvas.label(start + width / 2, y + 9, _lanes(askers), width - 2)
    return places[touched[-1]][1] + 22


def _wavefronts(request: Request, lanes_at_once: int) -> list[tuple[bool, dict[int, list[int]]]]:
    """For each wavefront, whether a conflict caused it, and the lanes that each first bank serves in it."""
    word, rows = max(request.width, BANK_BYTES), []
    for first in range(0, WARP, lanes_at_once):
        queues: dict[int, dict[int, list[int]]] = {}
        for address, lanes in request.lanes_by_address(range(first, first + lanes_at_once)).items():
            start = address // word * word
            queues.setdefault(start // BANK_BYTES % BANKS, {}).setdefault(start, []).extend(lanes)
        for turn in range(max(map(len, queues.values()), default=0)):
            served = {bank: list(queue.values())[turn] for bank, queue in queues.items() if turn < len(queue)}
            rows.append((turn > 0, served))
    return rows


def _draw_banks(canvas: Canvas, request: Request, top: float) -> float:
    counts = shared_counts(request.addresses, request.width, request.may_pair)
    wavefronts, conflicts = int(counts["wavefronts"]), int(counts["conflicts"])
    lanes_at_once = min(BANKS * BANK_BYTES // request.width, WARP)
    rows = _wavefronts(request, lanes_at_once)
    if len(rows) != wavefronts:  # lanes that want the same words in pairs go twice as many at a time
        rows = _wavefronts(request, 2 * lanes_at_once)
    summary = f"{counted(wavefronts, 'wavefront')}, {counted(conflicts, 'conflict')}"
    if request.width > BANK_BYTES:
        summary += f", {request.width} bytes a thread"
    if conflicts and not request.access.joined_conflicts:
        summary += " (none once the compiler joins the loads)"
    top = canvas.heading(top, f"{shortened(request.name, 40)}: {summary}", meaning("bank conflicts"))
    canvas.text(_BANKS_LEFT - 4, top + 12, "bank", 10, "end")
    for bank in range(0, BANKS, 4):
        canvas.text(_BANKS_LEFT + (bank + 0.5) * _BANK, top + 12, bank, 10, "middle")
    y, span = top + 16, max(request.width // BANK_BYTES, 1) * _BANK
    for number, (waits, served) in enumerate(rows[:_MOST_WAVEFRONTS], 1):
        canvas.text(_BANKS_LEFT - 4, y + 12, f"turn {number}", 10, "end")
        canvas.box(_BANKS_LEFT, y, BANKS * _BANK, _WAVEFRONT - 1, EMPTY)
        for bank, lanes in served.items():
            x = _BANKS_LEFT + bank * _BANK
            canvas.box(x + 0.5, y, span - 1, _WAVEFRONT - 1, ORANGE if waits else BLUE)
            canvas.label(x + span / 2, y + _WAVEFRONT / 2, _lanes(lanes), span - 2)
        y += _WAVEFRONT
    if len(rows) > _MOST_WAVEFRONTS:
        canvas.text(_BANKS_LEFT, y + 12, f"… and {counted(len(rows) - _MOST_WAVEFRONTS, 'more turn')}", 11)
        y += _WAVEFRONT
    return y
