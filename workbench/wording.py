"""Formats numbers, durations, lists and tables for messages and views."""

from collections.abc import Sequence


def shortened(text: str, width: int = 140) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def scaled(amount: float, unit: str) -> str:
    """The amount with an SI prefix, as in "1.5 GB"."""
    power = next((power for power in (5, 4, 3, 2, 1) if amount >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


def listed(names: Sequence[str]) -> str:
    """The names joined as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def multiple(factor: float, word: str = " times") -> str:
    """A ratio as in "2.5 times"."""
    return f"{factor:.3g}{word}" if factor < 100 else f"{factor:,.0f}{word}"


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1e3:.3g} s" if ms < 1e5 else f"{ms / 1e3:,.0f} s"
    return f"{ms:.3g} ms" if ms >= 0.9995 else f"{ms * 1e3:.3g} µs"


def time_source(gpu: str, measured: bool = False) -> str:
    """Where a time comes from, as in "predicted for the H100"."""
    return f"measured on the {gpu}" if measured else f"predicted for the {gpu}"


def ratio(ms: float, other_ms: float) -> str:
    """Compare two times in words, as in "2.1× faster than"."""
    slow, fast = max(ms, other_ms), min(ms, other_ms)
    if slow <= 1.005 * fast or not fast:  # only a kernel with nothing to do takes no time
        return "as fast as"
    return f"{multiple(slow / fast, '×')} {'faster' if ms < other_ms else 'slower'} than"


def dimensions(extents: Sequence[object]) -> str:
    """A launch size such as "16 × 16", without the trailing ones."""
    sizes = [f"{size:,}" if isinstance(size, int) else str(size) for size in extents]
    while len(sizes) > 1 and sizes[-1] == "1":
        sizes.pop()
    return " × ".join(sizes)


def aligned(rows: Sequence[Sequence[str]], text_column: int) -> list[str]:
    """The lines of a table. Its `text_column` aligns left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.ljust if n == text_column else str.rjust for n in range(len(widths))]
    return ["  ".join(pad(cell, n) for pad, cell, n in zip(pads, row, widths)).rstrip() for row in rows]
