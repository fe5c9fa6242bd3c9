"""How full a multiprocessor is, and what keeps more blocks out."""

from __future__ import annotations

from workbench.targets import WARP
from workbench.ui.hover_texts import meaning
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, TINTS, WIDTH, Canvas, Picture
from workbench.ui.profiled_kernel import Snapshot
from workbench.ui.formatting import counted

_SLOTS_IN_A_ROW, _TOP, _ROW = 32, 18.0, 17
_SLOT = WIDTH / _SLOTS_IN_A_ROW


def occupancy(snapshot: Snapshot) -> Picture:
    target = snapshot.profile.target
    title = f"Occupancy of one multiprocessor of the {target.name}"
    if not snapshot.profile.launches:
        return Picture(title, "Nothing is launched.")
    launch = min(snapshot.informed.launches, key=lambda each: each.occupancy)
    work, fit, registers = launch.work, launch.work.occupancy, launch.registers
    canvas, slots = Canvas(), target.threads_per_multiprocessor // WARP
    canvas.text(0, 12, "warp slots, with the block in each", meaning=meaning("occupancy"))
    for slot in range(slots):
        row, column = divmod(slot, _SLOTS_IN_A_ROW)
        x, y, block = column * _SLOT, _TOP + row * _ROW, slot // work.warps
        canvas.box(x, y, _SLOT - 1, _ROW - 1, TINTS[block % len(TINTS)] if block < fit.blocks else EMPTY)
        if block < fit.blocks:
            canvas.label(x + (_SLOT - 1) / 2, y + (_ROW - 1) / 2, block, _SLOT - 2)

    warps = work.warps * WARP
    resources = {  # what one block takes, what there is, and in words
        "threads": (warps, target.threads_per_multiprocessor, f"{counted(work.warps, 'warp')} a block"),
        "registers": (
            registers * warps,
            target.registers_per_multiprocessor,
            f"{registers} a thread, {snapshot.counted_by(registers)}",
        ),
        "shared memory": (
            work.shared_bytes,
            target.shared_per_multiprocessor,
            f"{work.shared_bytes:,} bytes a block",
        ),
        "blocks": (1, target.blocks_per_multiprocessor, ""),
    }
    y = _TOP + -(-slots // _SLOTS_IN_A_ROW) * _ROW + 8
    for name, (each, available, remark) in resources.items():
        limits, taken = name == fit.limit, each * fit.blocks
        text = f"{taken:,} of {available:,}" + (remark and f" ({remark})") + ": the limit" * limits
        canvas.text(0, y + 11, name, 11, bold=limits, meaning=meaning(name))
        canvas.text(WIDTH, y + 11, text, 11, "end", limits, meaning(name))
        y += 15
        canvas.box(0, y, WIDTH, 10, EMPTY)
        canvas.box(0, y, WIDTH * min(taken / available, 1), 10, ORANGE if limits else BLUE)
        y += 16

    wave = max(fit.blocks, 1) * target.multiprocessors
    caption = (
        f"It holds {counted(fit.blocks, 'block')} at once, in {fit.blocks * work.warps} of its {slots} warp "
        f"slots: {fit.fraction:.0%}. While one warp waits for memory, the others can run. "
        f"The {target.multiprocessors} multiprocessors hold {counted(wave, 'block')}, and the grid has "
        f"{work.blocks:,}"
        + (f": {work.blocks / wave:,.1f} waves." if work.blocks >= wave else ", too few to fill them.")
    )
    if len(snapshot.profile.launches) > 1:
        caption += f" This is {launch.name}, the launch with the lowest occupancy."
    return Picture(title, caption, canvas.markup(), y - 4)
