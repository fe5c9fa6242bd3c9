"""The values that symbolic sizes are taken to have when a schedule is chosen. It is right for any values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_TYPICAL_SIZE = 4096  # of a size about which nothing is known
_EXPECTED: ContextVar[Mapping[str, int]] = ContextVar("expected sizes")


def expected_sizes() -> Mapping[str, int]:
    """The values that the schedule now being chosen is for, by name. Only the tuner gives any."""
    return _EXPECTED.get({})


def typical_size(name: str) -> int:
    """The value to plan for. It is never 1, since templates give an axis of one element no loop."""
    return max(expected_sizes().get(name, _TYPICAL_SIZE), 2)


@contextmanager
def expecting(sizes: Mapping[str, int]) -> Iterator[None]:
    """Within this block, schedules and spaces are derived to suit these values."""
    token = _EXPECTED.set(sizes)
    try:
        yield
    finally:
        _EXPECTED.reset(token)
