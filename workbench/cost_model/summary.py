"""Formats a profile's figures as text."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.cost_model.figures import AccessCounts, KernelFigures
from workbench.cost_model.time_model import BOTTLENECKS, calibration
from workbench.wording import counted, scaled, shortened

_SHOWN_ACCESSES = 24


def notes(profile: KernelFigures) -> tuple[str, ...]:
    """The caveats that a reader must know to trust the figures."""
    lines = [f"The cost model was fitted to measurements of one GPU, the {calibration()[1]}."]
    if not all(launch.exact for launch in profile.launches):
        lines.append("Counts are scaled up from a sample of the blocks and loop iterations.")
    if invented := ", ".join(sorted({name for launch in profile.launches for name in launch.invented})):
        lines.append(f"Seeded random values stand in for {invented}, which addresses or branches depend on.")
    if joined := ", ".join({a.buffer: None for a in profile.accesses if a.joined_conflicts < a.conflicts}):
        left = counted(sum(access.joined_conflicts for access in profile.accesses), "conflict")
        lines.append(f"The compiler is likely to join scalar accesses of {joined}, which leaves {left}.")
    return tuple(lines)


def access_rows(accesses: Sequence[AccessCounts]) -> list[list[str]]:
    """A header, and a row for each of the first accesses."""
    rows = [["line", "access", "bytes", "requests", "sectors", "efficiency", "wavefronts", "conflicts"]]
    for row in accesses[:_SHOWN_ACCESSES]:
        in_global = [f"{row.sectors:,}", f"{row.efficiency:.0%}", "", ""]
        in_shared = ["", "", f"{row.wavefronts:,}", f"{row.conflicts:,}"]
        start = [str(row.line), f"{row.kind} {shortened(row.buffer, 24)}", str(row.bytes_per_thread)]
        rows.append([*start, f"{row.requests:,}", *(in_global if row.scope == "global" else in_shared)])
    return rows


def _table(accesses: Sequence[AccessCounts]) -> list[str]:
    rows = access_rows(accesses)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(f"{cell:{'<' if i == 1 else '>'}{widths[i]}}" for i, cell in enumerate(row)) for row in rows
    ]
    more = len(accesses) - _SHOWN_ACCESSES
    return [line.rstrip() for line in lines] + [f"and {more} more in .frame"] * (more > 0)


def worded_terms(profile: KernelFigures) -> list[tuple[str, float]]:
    """The cost model's terms in plain words, each with its time, the largest first."""
    terms = [(BOTTLENECKS[name], ms) for name, ms in profile.terms.items() if ms]
    return sorted(terms, key=lambda term: -term[1])


def text(profile: KernelFigures, verdict: str, advice: str) -> str:
    if not profile.launches:
        return f"{verdict} {advice}"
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
        "launch": "; ".join(f"grid {launch.grid}, block {launch.block}" for launch in profile.launches)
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
    return "\n".join([*lines, "", *_table(profile.accesses), "", *notes(profile), verdict, advice])
