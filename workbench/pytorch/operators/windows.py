"""The geometry of convolution and pooling along one dimension: which inputs each output covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.frontend import functions as wb
from workbench.pytorch.operators.elements import ceil_div, is_surely, within

Place = tuple[Any, list[Any]]  # an index, and the conditions under which it counts


@dataclass(frozen=True, eq=False)
class SlidingWindows:
    """`count` windows of `length` taps on `size` inputs, at a regular stride."""

    size: Any
    count: Any
    length: Any
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def tap(self, window: Any, r: Any) -> Place:
        """The input that is a window's tap `r`."""
        position = window * self.stride + r * self.dilation - self.padding
        return position, within(position, self.size)

    def with_tap(self, position: Any, r: Any) -> Place:
        """The window whose tap `r` is this input."""
        window, rest = divmod(position + self.padding - r * self.dilation, self.stride)
        return window, [rest == 0, *within(window, self.count)]

    def terms(self, window: Any, with_padding: bool) -> Any:
        """How many taps an average divides by. Those beyond the padding never count."""
        start, margin = window * self.stride - self.padding, self.padding if with_padding else 0
        stop, end = start + self.length, self.size + margin
        stop = stop if is_surely(stop <= end) else wb.minimum(stop, end)
        return stop - (start if is_surely(start >= -margin) else wb.maximum(start, -margin))

    @property
    def span(self) -> Any:
        """The distance that one window covers."""
        return (self.length - 1) * self.dilation + 1

    @property
    def overlap(self) -> Any:
        """The most windows that span one input."""
        return ceil_div(self.span, self.stride)

    def spanning(self, position: Any, j: Any) -> Place:
        """The j-th of the windows that span an input."""
        window, offset = divmod(position + self.padding, self.stride)
        return window - j, [*within(window - j, self.count), offset + j * self.stride < self.span]


@dataclass(frozen=True, eq=False)
class AdaptiveWindows:
    """`count` windows that share `size` inputs as evenly as they can. Neighbours may overlap by one."""

    size: Any
    count: Any

    def _range(self, window: Any) -> tuple[Any, Any]:
        return window * self.size // self.count, ceil_div((window + 1) * self.size, self.count)

    @property
    def length(self) -> Any:
        return ceil_div(self.size, self.count) + 1

    def tap(self, window: Any, r: Any) -> Place:
        start, stop = self._range(window)
        return start + r, [start + r < stop, *within(start + r, self.size)]

    def terms(self, window: Any, with_padding: bool) -> Any:
        start, stop = self._range(window)
        return stop - start

    # The windows that span an input follow the same rule, with inputs and outputs swapped.
    @property
    def overlap(self) -> Any:
        return AdaptiveWindows(self.count, self.size).length

    def spanning(self, position: Any, j: Any) -> Place:
        return AdaptiveWindows(self.count, self.size).tap(position, j)


Windows = SlidingWindows | AdaptiveWindows


def per_dimension(values: Any, rank: int) -> list[Any]:
    """An argument such as `stride`, of which one number may stand for all dimensions."""
    values = list(values) if isinstance(values, Sequence) else [values]
    return values * rank if len(values) == 1 else values


def sliding(
    sizes: Sequence[Any], lengths: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False
) -> list[SlidingWindows]:
    """For each dimension, as many windows as fit. With `ceil_mode` the last may hang over the end."""
    windows = []
    options = (per_dimension(option, len(sizes)) for option in (lengths, stride, padding, dilation))
    for size, length, step, pad, spacing in zip(sizes, *options):
        room = size + 2 * pad - (length - 1) * spacing - 1
        count = room // step + 1
        if ceil_mode:  # but no window starts in the padding at the end
            counts = ceil_div(room, step) + 1, ceil_div(size + pad, step)
            count = min(counts) if all(isinstance(n, int) for n in counts) else wb.minimum(*counts)
        windows.append(SlidingWindows(size, count, length, step, pad, spacing))
    return windows


def adaptive(sizes: Sequence[Any], counts: Sequence[Any]) -> list[Windows]:
    """Adaptive windows, which are plain sliding ones where their number divides the size."""
    return [
        SlidingWindows(size, count, size // count, size // count)
        if isinstance(count, int) and (count == 1 or (isinstance(size, int) and count and size % count == 0))
        else AdaptiveWindows(size, count)
        for size, count in zip(sizes, counts)
    ]


def position_names(rank: int) -> str:
    return "zyx"[-rank:]


def tap_axes(lengths: Sequence[Any]) -> list[Any]:
    """The axes that run over a window."""
    return [wb.axis(length, name) for length, name in zip(lengths, "trs"[-len(lengths) :])]


def joined(places: Sequence[Place]) -> tuple[list[Any], list[Any]]:
    """The indices of a place in each dimension, and all their conditions."""
    return [index for index, _ in places], [test for _, tests in places for test in tests]


def taps(
    windows: Sequence[Windows], at: Sequence[Any], offsets: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The input at some offsets in the window of the output `at`, and the conditions that it exists."""
    return joined([along.tap(window, r) for along, window, r in zip(windows, at, offsets)])
