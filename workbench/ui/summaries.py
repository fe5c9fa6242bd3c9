"""A kernel's figures in brief: alone, or beside another's."""

from __future__ import annotations

from collections.abc import Mapping

from workbench import cuda
from workbench.errors import Error
from workbench.ui import markup
from workbench.ui.markup import Page, escape, paragraph
from workbench.ui.pictures.occupancy import tightest
from workbench.ui.snapshot import Snapshot
from workbench.ui.wording import counted, dimensions, duration, ratio, time_source


def _occupancy(snapshot: Snapshot) -> float:
    return tightest(snapshot)[1].fraction if snapshot.profile.launches else 0.0


def _registers(snapshot: Snapshot) -> tuple[int, str]:
    if isinstance(snapshot.compiled, cuda.Compiled):
        return snapshot.compiled.registers, "by NVRTC"
    return snapshot.profile.registers, "estimated"


def _against(current: Snapshot, pinned: Snapshot) -> tuple[str, str]:
    """Like is compared with like: a measurement never with a prediction."""
    measured = current.is_measured and pinned.is_measured
    times = [each.time_ms if measured else each.profile.predicted_ms for each in (current, pinned)]
    how, _, word = ratio(*times).rpartition(" ")
    return how, f"{word} pinned, {'measured' if measured else 'predicted'}"


def headline(snapshot: Snapshot, pinned: Snapshot | None = None) -> str:
    """The figures that stay in sight whatever the view."""
    profile, (registers, counted_by) = snapshot.profile, _registers(snapshot)
    figures = [(duration(snapshot.time_ms), time_source(profile.target, snapshot.is_measured))]
    if pinned:
        figures.append(_against(snapshot, pinned))
    if len(profile.launches) == 1:
        only = profile.launches[0]
        figures += [(dimensions(only.grid), "blocks"), (dimensions(only.block), "threads each")]
    else:
        figures.append((str(len(profile.launches)), "launches"))
    left = sum(access.joined_conflicts for access in profile.accesses)
    joined = f", {left:,} once joined" if left < profile.bank_conflicts else ""
    figures += [
        (f"{profile.global_efficiency:.0%}", "of moved bytes used"),
        (f"{profile.bank_conflicts:,}", f"bank conflicts{joined}"),
        (f"{_occupancy(snapshot):.0%}", "occupancy"),
        (str(registers), f"registers, {counted_by}"),
    ]
    tiles = "".join(f"<div><b>{escape(value)}</b> {escape(name)}</div>" for value, name in figures)
    remarks = paragraph(f"{profile.verdict} {profile.advice}")
    if isinstance(snapshot.measured, Error):
        remarks += paragraph(f"Not measured: {snapshot.measured.reason}.", quiet=True)
    return f'<div class="wb-figures">{tiles}</div>{remarks}'


def _figures(snapshot: Snapshot) -> dict[str, str]:
    profile = snapshot.profile
    measured = {f"time, {time_source(profile.target, True)}": duration(snapshot.time_ms)}
    return (measured if snapshot.is_measured else {}) | {
        f"time, {time_source(profile.target)}": duration(profile.predicted_ms),
        "blocks": "; ".join(dimensions(launch.grid) for launch in profile.launches),
        "threads in a block": "; ".join(dimensions(launch.block) for launch in profile.launches),
        "requests by warps": f"{profile.requests:,}",
        "sectors moved": f"{profile.sectors:,}",
        "moved bytes used": f"{profile.global_efficiency:.0%}",
        "bank conflicts": f"{profile.bank_conflicts:,}",
        "shared memory in a block": counted(profile.shared_bytes, "byte"),
        "registers in a thread": "{}, {}".format(*_registers(snapshot)),
        "occupancy": f"{_occupancy(snapshot):.0%}",
        "predicted bottleneck": profile.bottleneck,
    }


def comparison(snapshots: Mapping[str, Snapshot]) -> Page:
    """A column for each kernel."""
    columns = [_figures(each) for each in snapshots.values()]
    names = sorted(
        dict.fromkeys(name for column in columns for name in column), key=lambda n: "time" not in n
    )
    header, rows = ["", *snapshots], [[name, *(column.get(name, "") for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(header, *rows)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)
    ]
    return Page(markup.table(header, rows), "\n".join(lines))


def problem(error: Error, remark: str = "") -> str:
    """An error in place, with its culprit in bold."""
    what = f"⚠ Cannot {escape(error.step)} <b>{escape(error.culprit)}</b>: {escape(error.reason)}."
    parts = [
        f"<p>{what}</p>",
        error.where and paragraph(f"At {error.where}", quiet=True),
        error.fix and paragraph(f"{error.fix}.", lead="Fix:"),
        remark and paragraph(remark, quiet=True),
    ]
    return f'<div class="wb-problem" role="alert">{"".join(parts)}</div>'
