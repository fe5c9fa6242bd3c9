"""A profile as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.cost_model import time_model
from workbench.wording import BOTTLENECKS, counted, scaled, shortened

if TYPE_CHECKING:
    from workbench.cost_model.profiles import Access, Profile

_SHOWN_ACCESSES = 24


def notes(profile: Profile) -> tuple[str, ...]:
    """What a reader must know to trust the figures."""
    samples = [launch.sample for launch in profile.launches]
    found = [
        f"The cost model was fitted to measurements of one GPU, the {time_model.fitted_on()}."
        if time_model.fitted_on()
        else "The cost model is uncalibrated."
    ]
    if not all(sample.exact for sample in samples):
        found.append("Counts are scaled up from a sample of the blocks and loop iterations.")
    if invented := sorted({name for sample in samples for name in sample.invented}):
        found.append(
            f"Seeded random values stand in for {', '.join(invented)}, which addresses or branches depend on."
        )
    if joined := dict.fromkeys(a.buffer for a in profile.accesses if a.joined_conflicts < a.conflicts):
        left = counted(sum(access.joined_conflicts for access in profile.accesses), "conflict")
        found.append(
            f"The compiler is likely to join scalar accesses of {', '.join(joined)}, which leaves {left}."
        )
    return tuple(found)


def access_rows(accesses: tuple[Access, ...]) -> list[list[str]]:
    """A header, and a row for each of the first accesses."""
    rows = [["line", "access", "bytes", "requests", "sectors", "efficiency", "wavefronts", "conflicts"]]
    for each in accesses[:_SHOWN_ACCESSES]:
        in_global = [f"{each.sectors:,}", f"{each.efficiency:.0%}", "", ""]
        in_shared = ["", "", f"{each.wavefronts:,}", f"{each.conflicts:,}"]
        start = [str(each.line), f"{each.kind} {shortened(each.buffer, 24)}", str(each.bytes_per_thread)]
        rows.append([*start, f"{each.requests:,}", *(in_global if each.scope == "global" else in_shared)])
    return rows


def _table(accesses: tuple[Access, ...]) -> list[str]:
    rows = access_rows(accesses)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(f"{cell:{'<' if i == 1 else '>'}{widths[i]}}" for i, cell in enumerate(row)) for row in rows
    ]
    more = len(accesses) - _SHOWN_ACCESSES
    return [line.rstrip() for line in lines] + [f"and {more} more in .frame"] * (more > 0)


def worded_terms(profile: Profile) -> list[tuple[str, float]]:
    """The cost model's terms in plain words, each with its time, the largest first."""
    terms = [(BOTTLENECKS[name], ms) for name, ms in profile.terms.items() if ms]
    return sorted(terms, key=lambda each: -each[1])


def text(profile: Profile) -> str:
    if not profile.launches:
        return f"{profile.verdict} {profile.advice}"
    roofline, kind = profile.roofline, "measured" if profile.measured else "predicted"
    time = f"{profile.time_ms:.3g} ms {kind} {'on' if profile.measured else 'for'} the {profile.target.name}"
    registers = f"{'about ' * profile.registers_estimated}{profile.registers} registers"
    conflicts = counted(profile.bank_conflicts, "bank conflict")
    work = f"{scaled(profile.flops, 'FLOP')} and {scaled(profile.bytes, 'B')}"
    terms = [f"{ms:.2g} ms predicted for {words}" for words, ms in worded_terms(profile)]
    facts = {
        "time": time + (f" ({profile.predicted_ms:.3g} ms predicted)" if profile.measured else ""),
        "limit": f"{profile.limit_ms:.3g} ms predicted, for the work that no schedule avoids",
        "terms": f"\n{'':<11}".join(terms),
        "launch": "; ".join(f"grid {each.grid}, block {each.block}" for each in profile.launches)
        + f"; {profile.waves:.3g} waves",
        "occupancy": f"{profile.occupancy:.0%}, limited by {profile.occupancy_limit} "
        f"({registers} a thread, {profile.shared_bytes:,} shared bytes a block)",
        "memory": f"{profile.global_efficiency:.0%} global efficiency, {conflicts}",
        "branches": f"{profile.divergence:.0%} divergent",
        "work": f"{work}: {profile.intensity:.3g} FLOP/B",
        "roofline": f"{scaled(roofline.attained, 'FLOP/s')} {kind}, under the {roofline.bound} roof "
        f"(the ridge is at {roofline.ridge:.3g} FLOP/B)",
    }
    lines = [f"{name:<10} {fact}" for name, fact in facts.items()]
    return "\n".join(
        [*lines, "", *_table(profile.accesses), "", *profile.notes, profile.verdict, profile.advice]
    )
