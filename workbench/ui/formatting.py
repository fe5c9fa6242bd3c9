"""Phrases about kernels that several views share. Plain numbers and lists are in `workbench.wording`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from workbench.targets import WIDEST_ACCESS, Target


def time_source(target: Target, measured: bool = False) -> str:
    """Where a time comes from, as in "predicted for the H100"."""
    return f"measured on the {target.name}" if measured else f"predicted for the {target.name}"


def misalignment(names: Collection[str]) -> str:
    """A sentence that names a kernel variant's misaligned arrays. It is empty if there are none."""
    if not names:
        return ""
    verb, pronoun = ("starts", "it") if len(names) == 1 else ("start", "them")
    return (
        f"{', '.join(sorted(names))} {verb} off a {WIDEST_ACCESS}-byte boundary, so this is the variant for "
        f"misaligned arrays, which never moves {pronoun} in wide accesses."
    )


def ratio(ms: float, other_ms: float) -> str:
    """Compare two times in words, as in "2.1× faster than"."""
    slow, fast = max(ms, other_ms), min(ms, other_ms)
    if slow <= 1.005 * fast or not fast:  # only a kernel with nothing to do takes no time
        return "as fast as"
    factor = f"{slow / fast:.3g}" if slow < 100 * fast else f"{slow / fast:,.0f}"
    return f"{factor}× {'faster' if ms < other_ms else 'slower'} than"


def dimensions(extents: Sequence[object]) -> str:
    """A launch size such as "16 × 16", without the trailing ones."""
    sizes = [f"{size:,}" if isinstance(size, int) else str(size) for size in extents]
    while len(sizes) > 1 and sizes[-1] == "1":
        sizes.pop()
    return " × ".join(sizes)
