"""Formats numbers, durations and lists of names for messages."""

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


def multiple(ratio: float) -> str:
    """A ratio as in "2.5 times"."""
    return f"{ratio:.3g} times" if ratio < 100 else f"{ratio:,.0f} times"


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1e3:.3g} s" if ms < 1e5 else f"{ms / 1e3:,.0f} s"
    return f"{ms:.3g} ms" if ms >= 0.9995 else f"{ms * 1e3:.3g} µs"
