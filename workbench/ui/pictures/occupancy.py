"""How full a multiprocessor is, and what keeps more blocks out."""

from __future__ import annotations

from workbench import sim
from workbench.sim.occupancy import Occupancy
from workbench.sim.occupancy import occupancy as blocks_that_fit
from workbench.targets import WARP
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, TINTS, Canvas, Picture
from workbench.ui.snapshot import Snapshot
from workbench.ui.wording import counted

_LEFT, _SLOT, _SLOTS_IN_A_ROW, _BAR = 104, 19, 32, 250


def tightest(snapshot: Snapshot) -> tuple[sim.LaunchProfile, Occupancy]:
    """The launch that fills a multiprocessor least."""

    def fit(launch: sim.LaunchProfile) -> Occupancy:
        threads, registers = launch.sample.launch.threads, snapshot.registers(launch)[0]
        return blocks_that_fit(launch.work.target, threads, registers, launch.work.shared_bytes)

    fits = [(launch, fit(launch)) for launch in snapshot.profile.launches]
    return min(fits, key=lambda pair: pair[1].fraction)


def occupancy(snapshot: Snapshot) -> Picture:
    target = snapshot.profile.target
    title = f"Occupancy of one multiprocessor of the {target.name}"
    if not snapshot.profile.launches:
        return Picture(title, "Nothing is launched.")
    launch, fit = tightest(snapshot)
    work, (registers, counted_by) = launch.work, snapshot.registers(launch)
    canvas, slots = Canvas(), target.threads_per_multiprocessor // WARP
    canvas.text(_LEFT - 8, 14, "warp slots", anchor="end")
    for slot in range(slots):
        row, column = divmod(slot, _SLOTS_IN_A_ROW)
        x, y, block = _LEFT + column * _SLOT, row * _SLOT, slot // work.warps
        canvas.box(x, y, _SLOT - 2, _SLOT - 2, TINTS[block % len(TINTS)] if block < fit.blocks else EMPTY)
        if block < fit.blocks:
            canvas.label(x + _SLOT / 2 - 1, y + _SLOT / 2 - 1, block)

    warps = work.warps * WARP
    resources = {  # what one block takes, what there is, and in words
        "threads": (warps, target.threads_per_multiprocessor, f"{counted(work.warps, 'warp')} a block"),
        "registers": (
            registers * warps,
            target.registers_per_multiprocessor,
            f"{registers} a thread, {counted_by}",
        ),
        "shared memory": (
            work.shared_bytes,
            target.shared_per_multiprocessor,
            f"{work.shared_bytes:,} bytes a block",
        ),
        "blocks": (1, target.blocks_per_multiprocessor, ""),
    }
    y = -(-slots // _SLOTS_IN_A_ROW) * _SLOT + 14
    for name, (each, available, remark) in resources.items():
        limits, taken = name == fit.limit, each * fit.blocks
        canvas.text(_LEFT - 8, y + 12, name, anchor="end", bold=limits)
        canvas.box(_LEFT, y, _BAR, 16, EMPTY)
        canvas.box(_LEFT, y, _BAR * min(taken / available, 1), 16, ORANGE if limits else BLUE)
        text = f"{taken:,} of {available:,}" + (remark and f" ({remark})") + ": the limit" * limits
        canvas.text(_LEFT + _BAR + 8, y + 12, text, bold=limits)
        y += 24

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
