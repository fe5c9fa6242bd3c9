"""One warp's requests, laid over the sectors of global memory and the banks of shared memory."""

from collections.abc import Callable, Sequence

from workbench import memory_system
from workbench.errors import ArgumentError, suggest
from workbench.memory_system import BANK_BYTES, BANKS, SECTOR
from workbench.ui.hover_texts import hover_text
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, PALE, WIDTH, Canvas, Picture
from workbench.ui.pictures.warp_requests import WarpRequest, first_requests, most_blocks_and_warps
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import counted, shortened

_MOST_REQUESTS, _MOST_WAVEFRONTS = 6, 8  # drawn in one picture, and for one request
_SECTOR_GAP, _BANKS_LEFT, _BANK_WIDTH, _ROW_HEIGHT = 6, 33, 12.7, 17  # in pixels

Draw = Callable[[Canvas, WarpRequest, float], float]  # draws below a top edge, and returns the bottom edge


def sectors(profiled: ProfiledKernel, tensor: str | None = None, block: int = 0, warp: int = 0) -> Picture:
    caption = (
        f"Global memory moves in sectors of {SECTOR} bytes, each drawn as a box under its byte offset. "
        "The numbers in it are the warp's threads that asked for those bytes."
    )
    caption += f" {profiled.misalignment}".rstrip()
    legend = [(BLUE, "asked for"), (PALE, "moved for nothing")]
    requests = _chosen_requests(profiled, "global", tensor, block, warp)
    title = f"Sectors that warp {warp} of block {block} moves"
    return _picture(title, caption, requests, _draw_sectors, legend)


def banks(profiled: ProfiledKernel, tensor: str | None = None, block: int = 0, warp: int = 0) -> Picture:
    title = f"Shared-memory banks that warp {warp} of block {block} uses"
    if not profiled.profile.shared_bytes:
        how = "A __shared__ array" if profiled.profile.is_handwritten else 'stage(tensor, "shared", at=loop)'
        return Picture(title, f"This kernel uses no shared memory. {how} adds some.")
    caption = (
        f"Each column is a bank, which serves one {BANK_BYTES}-byte word at a time. Each row is one "
        "wavefront. The numbers are threads, and + marks a word that several threads share."
    )
    legend = [(BLUE, "served at once"), (ORANGE, "a conflict: it waits for its bank")]
    requests = _chosen_requests(profiled, "shared", tensor, block, warp)
    return _picture(title, caption, requests, _draw_banks, legend)


def _chosen_requests(
    profiled: ProfiledKernel, scope: str, tensor: str | None, block: int, warp: int
) -> list[WarpRequest]:
    """Check the user's choice of tensor, block and warp, and give the requests that match it."""
    for what, number, count in zip(("block", "warp"), (block, warp), most_blocks_and_warps(profiled)):
        if number not in range(count):
            fix = f"choose from 0 up to {count - 1}"
            raise ArgumentError("show", f"{what} {number!r}", f"the kernel has no such {what}", fix)
    requests = first_requests(profiled, scope, block, warp)
    if tensor is None:
        return requests
    names = [access.buffer for access in profiled.profile.accesses if access.scope == scope]
    name = tensor if tensor in names else f"{tensor}_{scope}"  # a staged tile goes by its tensor's name too
    if name not in names:
        reason = f"the kernel does not touch it in {scope} memory"
        raise ArgumentError("show", repr(tensor), reason, suggest(tensor, names))
    return [request for request in requests if request.access.buffer == name]


def _picture(
    title: str, caption: str, requests: Sequence[WarpRequest], draw: Draw, legend: list[tuple[str, str]]
) -> Picture:
    if not requests:
        return Picture(title, "This warp makes no such request in the first iteration of its loops.")
    canvas = Canvas()
    top = canvas.legend(0, legend)
    for request in requests[:_MOST_REQUESTS]:
        top = draw(canvas, request, top + 8)
    if len(requests) > _MOST_REQUESTS:
        shown = f"the first {_MOST_REQUESTS} of {len(requests)} accesses"
        caption += f" These are {shown}: name a tensor for the rest."
    if any(map(_turns, requests[:_MOST_REQUESTS])):
        caption += " Threads whose atomics have one address take turns."
    caption += " Loops are in their first iteration."
    return Picture(title, caption, canvas.markup(), top, tuple(canvas.headings))


def _lane_label(lanes: Sequence[int]) -> str:
    return f"{lanes[0]}{'+' * (len(lanes) > 1)}"


def _turns(request: WarpRequest) -> str:
    """A remark on an atomic whose threads meet at one address. It is empty for any other request."""
    turns = 1 + int(memory_system.atomic_turns(request.addresses))
    return f", {turns} turns" if request.access.kind == "atomic" and turns > 1 else ""


def _draw_sectors(canvas: Canvas, request: WarpRequest, top: float) -> float:
    """Draw a box for each sector that a request moves, with the lanes in the bytes that they ask for."""
    counts = memory_system.global_counts(request.addresses, request.width)
    used, moved = int(counts["bytes"]), int(counts["sectors"]) * SECTOR
    summary = (
        f"{counted(moved // SECTOR, 'sector')} for {used} bytes, {used / moved:.0%} used{_turns(request)}"
    )
    top = canvas.heading(top, f"{shortened(request.name, 50)}: {summary}", hover_text("bytes used"))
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
            canvas.label(start + width / 2, y + 9, _lane_label(askers), width - 2)
    return places[touched[-1]][1] + 22


def _draw_banks(canvas: Canvas, request: WarpRequest, top: float) -> float:
    """Draw a row for each wavefront of a request, with the lanes in the banks that serve them."""
    access = request.addresses, request.width, request.may_pair
    rows = memory_system.shared_wavefronts(*access)
    conflicts = int(memory_system.shared_counts(*access)["conflicts"])
    summary = f"{counted(len(rows), 'wavefront')}, {counted(conflicts, 'conflict')}{_turns(request)}"
    if request.width > BANK_BYTES:
        summary += f", {request.width} bytes a thread"
    if conflicts and not request.access.joined_conflicts:
        summary += " (none once the compiler joins the loads)"
    top = canvas.heading(top, f"{shortened(request.name, 40)}: {summary}", hover_text("bank conflicts"))
    canvas.text(_BANKS_LEFT - 4, top + 12, "bank", 10, "end")
    for bank in range(0, BANKS, 4):
        canvas.text(_BANKS_LEFT + (bank + 0.5) * _BANK_WIDTH, top + 12, bank, 10, "middle")
    y, span = top + 16, max(request.width // BANK_BYTES, 1) * _BANK_WIDTH
    for number, (waits, served) in enumerate(rows[:_MOST_WAVEFRONTS], 1):
        canvas.text(_BANKS_LEFT - 4, y + 12, f"#{number}", 10, "end")
        canvas.box(_BANKS_LEFT, y, BANKS * _BANK_WIDTH, _ROW_HEIGHT - 1, EMPTY)
        for bank, lanes in served.items():
            x = _BANKS_LEFT + bank * _BANK_WIDTH
            canvas.box(x + 0.5, y, span - 1, _ROW_HEIGHT - 1, ORANGE if waits else BLUE)
            canvas.label(x + span / 2, y + _ROW_HEIGHT / 2, _lane_label(lanes), span - 2)
        y += _ROW_HEIGHT
    if len(rows) > _MOST_WAVEFRONTS:
        canvas.text(
            _BANKS_LEFT, y + 12, f"… and {counted(len(rows) - _MOST_WAVEFRONTS, 'more wavefront')}", 11
        )
        y += _ROW_HEIGHT
    return y
