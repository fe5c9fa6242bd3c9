"""A kernel's figures in brief: alone, or beside another's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from workbench.errors import Error
from workbench.ui import markup
from workbench.ui.markup import Page, escape, hover, paragraph
from workbench.ui.hover_texts import meaning
from workbench.ui.profiled_kernel import Snapshot
from workbench.ui.formatting import counted, dimensions, duration, ratio, time_source
from workbench.wording import BOTTLENECKS

_NOTABLE = 0.05  # a change in the predicted time


class _Figure(NamedTuple):
    value: str
    name: str
    meaning: str


def _count(snapshot: Snapshot, value: str, name: str, *terms: str) -> _Figure:
    """One of the simulator's counts, marked if it is an estimate."""
    is_certain = value == "0" and not snapshot.profile.wavefronts  # no shared memory, so no conflict
    sampled = snapshot.is_sampled and not is_certain
    return _Figure("≈" * sampled + value, name, meaning(*terms, "sampled" * sampled))


def _against(current: Snapshot, pinned: Snapshot) -> _Figure:
    """Like is compared with like: a measurement never with a prediction."""
    measured = current.is_measured and pinned.is_measured
    times = [each.time_ms if measured else each.profile.predicted_ms for each in (current, pinned)]
    how, _, word = ratio(*times).rpartition(" ")
    return _Figure(
        how, f"{word} pinned, {'measured' if measured else 'predicted'}", meaning("against pinned")
    )


def _tiles(snapshot: Snapshot, pinned: Snapshot | None) -> list[_Figure]:
    profile, measured = snapshot.informed, snapshot.is_measured
    kind = "measured time" if measured else "predicted time"
    figures = [_Figure(duration(snapshot.time_ms), time_source(profile.target, measured), meaning(kind))]
    if pinned:
        figures.append(_against(snapshot, pinned))
    if len(profile.launches) == 1:
        figures.append(_Figure(dimensions(profile.launches[0].grid), "blocks", meaning("blocks")))
        figures.append(_Figure(dimensions(profile.launches[0].block), "threads each", meaning("threads")))
    else:
        figures.append(_Figure(str(len(profile.launches)), "launches", meaning("launches")))
    left = sum(access.joined_conflicts for access in snapshot.profile.accesses)
    joined = f", {left:,} once joined" if left < profile.bank_conflicts else ""
    return [
        *figures,
        _count(snapshot, f"{profile.global_efficiency:.0%}", "of moved bytes used", "bytes used"),
        _count(
            snapshot,
            f"{profile.bank_conflicts:,}",
            f"bank conflicts{joined}",
            "bank conflicts",
            "joined" * bool(joined),
        ),
        _Figure(f"{profile.occupancy:.0%}", "occupancy", meaning("occupancy")),
        _Figure(
            str(profile.registers),
            f"registers, {snapshot.counted_by(profile.registers)}",
            meaning("registers"),
        ),
    ]


def _advice(snapshot: Snapshot) -> str:
    """The steps that carry it out open on a click, so that the tabs below keep their place."""
    if (advice := snapshot.advice) is None:
        return paragraph("Looking for a change that helps…", quiet=True)
    if isinstance(advice, Error):
        return paragraph(f"There is no advice: {advice.reason}.", quiet=True)
    if not advice.steps:
        return paragraph(advice.words)
    return f"<details><summary>{escape(advice.words)}</summary><pre>{escape(advice.steps)}</pre></details>"


def headline(snapshot: Snapshot, pinned: Snapshot | None = None) -> str:
    """The figures that stay in sight whatever the view."""
    tiles = "".join(
        f"<div{hover(each.meaning)}><b>{escape(each.value)}</b> {escape(each.name)}</div>"
        for each in _tiles(snapshot, pinned)
    )
    remarks = ["≈ marks counts that are estimated from a sample."] * snapshot.is_sampled
    estimated, informed = snapshot.profile, snapshot.informed
    if abs(informed.predicted_ms - estimated.predicted_ms) > _NOTABLE * estimated.predicted_ms:
        remarks.append(
            f"Predicted times assume an estimated {estimated.registers} registers, as Tune does. "
            f"With NVRTC's figures this one would be {duration(informed.predicted_ms)}."
        )
    if isinstance(snapshot.measured, Error):
        remarks.append(f"Not measured: {snapshot.measured.reason}.")
    words = paragraph(informed.verdict, meaning=meaning("bottleneck")) + _advice(snapshot)
    words += paragraph(" ".join(remarks), quiet=True) if remarks else ""
    return f'<div class="wb-figures">{tiles}</div><div class="wb-words">{words}</div>'


def _column(snapshot: Snapshot) -> dict[str, _Figure]:
    profile, launches = snapshot.informed, snapshot.profile.launches
    figures = [
        _Figure(
            duration(snapshot.time_ms), f"time, {time_source(profile.target, True)}", meaning("measured time")
        ),
        _Figure(
            duration(snapshot.profile.predicted_ms),
            f"time, {time_source(profile.target)}",
            meaning("predicted time"),
        ),
        _Figure("; ".join(dimensions(each.grid) for each in launches), "blocks", meaning("blocks")),
        _Figure(
            "; ".join(dimensions(each.block) for each in launches), "threads in a block", meaning("threads")
        ),
        _count(snapshot, f"{profile.requests:,}", "requests by warps", "requests"),
        _count(snapshot, f"{profile.sectors:,}", "sectors moved", "sectors"),
        _count(snapshot, f"{profile.global_efficiency:.0%}", "moved bytes used", "bytes used"),
        _count(snapshot, f"{profile.bank_conflicts:,}", "bank conflicts", "bank conflicts"),
        _Figure(counted(profile.shared_bytes, "byte"), "shared memory in a block", meaning("shared memory")),
        _Figure(
            f"{profile.registers}, {snapshot.counted_by(profile.registers)}",
            "registers in a thread",
            meaning("registers"),
        ),
        _Figure(f"{profile.occupancy:.0%}", "occupancy", meaning("occupancy")),
        _Figure(BOTTLENECKS[profile.bottleneck], "predicted bottleneck", meaning("bottleneck")),
    ]
    if misaligned := snapshot.kernel.misaligned:
        figures.append(_Figure(", ".join(sorted(misaligned)), "misaligned arrays", snapshot.misalignment))
    return {each.name: each for each in figures[not snapshot.is_measured :]}


def comparison(snapshots: Mapping[str, Snapshot]) -> Page:
    """A column for each kernel."""
    columns = [_column(each) for each in snapshots.values()]
    meanings = {name: figure.meaning for column in columns for name, figure in column.items()}
    names = sorted(meanings, key=lambda name: not name.startswith("time"))
    header = ["", *snapshots]
    rows = [[name, *(column[name].value if name in column else "" for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(header, *rows)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)
    ]
    html = markup.table(header, rows, meanings=[meanings[name] for name in names])
    if any(each.is_sampled for each in snapshots.values()):
        html, lines = html + paragraph(meaning("sampled"), quiet=True), [*lines, meaning("sampled")]
    return Page(html, "\n".join(lines))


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
