"""Formats a profile's figures as text."""

from collections.abc import Callable, Sequence

from workbench.cost_model.figures import AccessCounts, KernelFigures
from workbench.cost_model.time_model import BOTTLENECKS, calibration
from workbench.wording import aligned, counted, scaled, shortened, time_source

_SHOWN_ACCESSES = 24
_UNORDERED = {
    "atomics": "atomics add its terms in any order",
    "look-back": "a block that looks back combines whichever totals are ready",
}


def notes(profile: KernelFigures) -> tuple[str, ...]:
    """The caveats that a reader must know to trust the figures."""
    lines = [f"The cost model was fitted to measurements of one GPU, the {calibration()[1]}."]
    if any(launch.work.wgmma_share for launch in profile.launches):
        lines.append("It has seen no kernel with wgmma, and takes the rate that cuBLAS reaches for that.")
    if profile.is_sampled:
        lines.append("Counts are scaled up from a sample of the blocks and loop iterations.")
    if invented := _invented(profile):
        lines.append(f"Seeded random values stand in for {invented}, which addresses or branches depend on.")
    if joined := ", ".join({a.buffer: None for a in profile.accesses if a.joined_conflicts < a.conflicts}):
        left = counted(sum(access.joined_conflicts for access in profile.accesses), "conflict")
        lines.append(f"The compiler is likely to join scalar accesses of {joined}, which leaves {left}.")
    return (*lines, *(note for launch in profile.launches for note in launch.notes))


def _invented(profile: KernelFigures) -> str:
    """What random values stood in for. The compiler's own buffers and the intermediates are not named."""
    names = {name for launch in profile.launches for name in launch.invented}
    written = {access.buffer for access in profile.accesses if access.kind != "load"}
    computed = {
        name for name in names if profile.tensors and (name in written or name not in profile.tensors)
    }
    parts = [", ".join(sorted(names - computed)), "some values that the kernel computes" * bool(computed)]
    return " and ".join(filter(None, parts))


def order_of_sums(profile: KernelFigures) -> str:
    """Where the rounding can differ from run to run, and why. It is empty if it cannot."""
    return "; ".join(
        f"the rounding of {name} can differ from run to run, as {_UNORDERED[why]}"
        for name, why in profile.unordered.items()
    )


def _atomics(profile: KernelFigures) -> str:
    parts = [
        f"{counted(counts.requests, 'request')} to {scope} memory, with "
        + (f"{counts.contention:.3g} threads" if counts.contention >= 1.005 else "no two threads")
        + " of a warp on one address"
        for scope, counts in profile.atomics.items()
    ]
    if (
        "global" in profile.atomics
        and (queue := round(max(x.work.atomic_clocks for x in profile.launches))) > 1
    ):
        parts.insert(1, f"about {queue:,} updates take turns at one sector")
    return "; ".join(parts)


def access_rows(accesses: Sequence[AccessCounts]) -> list[list[str]]:
    """A header, and a row for each of the first accesses."""
    rows = [["line", "access", "bytes", "requests", "sectors", "efficiency", "wavefronts", "conflicts"]]
    for row in accesses[:_SHOWN_ACCESSES]:
        in_global = [f"{row.sectors:,}", f"{row.efficiency:.0%}", "", ""]
        in_shared = ["", "", f"{row.wavefronts:,}", f"{row.conflicts:,}"]
        counts = in_shared if row.scope == "shared" else [""] * 4 if row.scope == "constant" else in_global
        name = (
            f"{row.kind} {f'{row.scope} ' * (row.scope in ('local', 'constant'))}{shortened(row.buffer, 24)}"
        )
        rows.append([str(row.line), name, str(row.bytes_per_thread), f"{row.requests:,}", *counts])
    if any(turns := [row.serialized for row in accesses[:_SHOWN_ACCESSES]]):
        for cells, cell in zip(rows, ["serialized", *(f"{count:,}" if count else "" for count in turns)]):
            cells.append(cell)
    return rows


def worded_terms(profile: KernelFigures) -> list[tuple[str, float]]:
    """The cost model's terms in plain words, each with its time, the largest first."""
    terms = [(BOTTLENECKS[name], ms) for name, ms in profile.terms.items() if ms]
    return sorted(terms, key=lambda term: -term[1])


def facts(profile: KernelFigures, duration: Callable[[float], str]) -> dict[str, str]:
    """The figures in words, by topic. `duration` formats milliseconds as text."""
    roofline, kind = profile.roofline, "measured" if profile.measured else "predicted"
    time = f"{duration(profile.time_ms)} {time_source(profile.target.name, profile.measured)}"
    registers = f"{'about ' * profile.registers_estimated}{profile.registers} registers"
    conflicts = counted(profile.bank_conflicts, "bank conflict")
    work = f"{scaled(profile.flops, 'FLOP')} and {scaled(profile.bytes, 'B')}"
    least = (
        "its bytes and its arithmetic alone" if profile.is_handwritten else "the work that no schedule avoids"
    )
    worded = {
        "time": time + (f" ({duration(profile.predicted_ms)} predicted)" if profile.measured else ""),
        "limit": f"{duration(profile.limit_ms)} predicted, for {least}",
        "terms": "\n".join(f"{ms:.2g} ms predicted for {words}" for words, ms in worded_terms(profile)),
        "launch": "; ".join(f"grid {launch.grid}, block {launch.block}" for launch in profile.launches)
        + f"; {profile.waves:.3g} waves",
        "occupancy": f"{profile.occupancy:.0%}, limited by {profile.occupancy_limit} "
        f"({registers} a thread, {profile.shared_bytes:,} shared bytes a block)",
        "memory": f"{profile.global_efficiency:.0%} global efficiency, {conflicts}",
        "atomics": _atomics(profile),
        "order": order_of_sums(profile),
        "branches": f"{profile.divergence:.0%} divergent",
        "work": f"{work}: {profile.intensity:.3g} FLOP/B",
        "roofline": f"{scaled(roofline.attained, 'FLOP/s')} {kind}, under the {roofline.bound} roof "
        f"(the ridge is at {roofline.ridge:.3g} FLOP/B)",
    }
    return {topic: words for topic, words in worded.items() if words}


def text(profile: KernelFigures, caveats: Sequence[str], verdict: str, advice: str) -> str:
    if not profile.launches:
        return f"{verdict} {advice}"
    worded = facts(profile, "{:.3g} ms".format)
    lines = [f"{name:<10} {fact}".replace("\n", f"\n{'':<11}") for name, fact in worded.items()]
    table = aligned(access_rows(profile.accesses), text_column=1)
    if (more := len(profile.accesses) - _SHOWN_ACCESSES) > 0:
        table.append(f"and {more} more in .frame")
    return "\n".join([*lines, "", *table, "", *caveats, verdict, advice])
