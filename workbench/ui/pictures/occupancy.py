"""The picture of a multiprocessor's occupancy, and of the resource that limits it."""

from workbench.targets import WARP
from workbench.ui.hover_texts import hover_text
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, TINTS, WIDTH, Canvas, Picture
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import counted

_SLOTS_IN_A_ROW = 32
_TOP, _ROW = 18.0, 17  # the grid's top edge and the height of a row, in pixels
_SLOT = WIDTH / _SLOTS_IN_A_ROW


def occupancy(profiled: ProfiledKernel) -> Picture:
    """Draw the warp slots and a bar for each resource, for the launch with the lowest occupancy."""
    target = profiled.profile.target
    title = f"Occupancy of one multiprocessor of the {target.name}"
    if not profiled.profile.launches:
        return Picture(title, "Nothing is launched.")
    launch = min(profiled.refined.launches, key=lambda launch: launch.occupancy)
    work, fit, registers = launch.work, launch.work.occupancy, launch.registers
    canvas, slots = Canvas(), target.threads_per_multiprocessor // WARP
    canvas.text(0, 12, "warp slots, with the block in each", hover=hover_text("occupancy"))
    for slot in range(slots):
        row, column = divmod(slot, _SLOTS_IN_A_ROW)
        x, y, block = column * _SLOT, _TOP + row * _ROW, slot // work.warps
        canvas.box(x, y, _SLOT - 1, _ROW - 1, TINTS[block % len(TINTS)] if block < fit.blocks else EMPTY)
        if block < fit.blocks:
            canvas.label(x + (_SLOT - 1) / 2, y + (_ROW - 1) / 2, block, _SLOT - 2)

    threads, shared = work.warps * WARP, work.shared_bytes
    per_thread = f"{registers} a thread, {profiled.register_source(registers)}"
    resources = {  # what one block takes, what a multiprocessor has, and a remark
        "threads": (threads, target.threads_per_multiprocessor, f"{counted(work.warps, 'warp')} a block"),
        "registers": (registers * threads, target.registers_per_multiprocessor, per_thread),
        "shared memory": (shared, target.shared_per_multiprocessor, f"{shared:,} bytes a block"),
        "blocks": (1, target.blocks_per_multiprocessor, ""),
    }
    y = _TOP + -(-slots // _SLOTS_IN_A_ROW) * _ROW + 8
    for name, (per_block, available, remark) in resources.items():
        is_limit, taken = name == fit.limit, per_block * fit.blocks
        text = f"{taken:,} of {available:,}" + (remark and f" ({remark})") + ": the limit" * is_limit
        canvas.text(0, y + 11, name, 11, bold=is_limit, hover=hover_text(name))
        canvas.text(WIDTH, y + 11, text, 11, "end", is_limit, hover_text(name))
        y += 15
        canvas.box(0, y, WIDTH, 10, EMPTY)
        canvas.box(0, y, WIDTH * min(taken / available, 1), 10, ORANGE if is_limit else BLUE)
        y += 16

    wave = max(fit.blocks, 1) * target.multiprocessors
    caption = (
        f"It holds {counted(fit.blocks, 'block')} at once, in {fit.blocks * work.warps} of its {slots} warp "
        f"slots: {fit.fraction:.0%}. While one warp waits for memory, the others can run. "
        f"The {target.multiprocessors} multiprocessors hold {counted(wave, 'block')}, and the grid has "
        f"{work.blocks:,}"
        + (f": {work.blocks / wave:,.1f} waves." if work.blocks >= wave else ", too few to fill them.")
    )
    if len(profiled.profile.launches) > 1:
        caption += f" This is {launch.name}, the launch with the lowest occupancy."
    return Picture(title, caption, canvas.markup(), y - 4)
