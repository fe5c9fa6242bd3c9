"""Convolutions in one to three dimensions, transposed or not, and their gradients.

The gradient of a convolution's input is a transposed convolution, and the other way round. So three sums
serve for everything. Each relates a "fine" tensor, on which the windows lie, to a "coarse" one, which has an
element for each window. A filter's shape is (coarse channels, fine channels of a group, *taps).
"""

from collections.abc import Sequence
from typing import Any

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.elements import guarded, within
from workbench.pytorch.operators.table import aten, implements
from workbench.pytorch.operators.windows import (
    SlidingWindows,
    per_dimension,
    position_names,
    sliding,
    tap_axes,
    taps,
)


def _channel(f: Any, filters: Any, c: Any, channels: Any, groups: int) -> Any:
    """Channel `c` of the group that `f` is in. A group has `filters` of the one kind, and `channels`."""
    return c if groups == 1 else f // filters * channels + c


def _convolve(
    fine: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[SlidingWindows], groups: int
) -> Tensor:
    filters, channels, *lengths = weight.shape
    c, offsets = wb.axis(channels, "c"), tap_axes(lengths)

    def element(n: Any, f: Any, *at: Any) -> Any:
        source, inside = taps(windows, at, offsets)
        value = guarded(inside, fine[n, _channel(f, filters // groups, c, channels, groups), *source], 0)
        total = wb.sum(value * weight[f, c, *offsets], c, *offsets)
        return total if bias is None else total + bias[f]

    shape = (fine.shape[0], filters, *(along.count for along in windows))
    return define(shape, element, "conv", loops="nf" + position_names(len(windows)))


def _convolve_transposed(
    coarse: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[SlidingWindows], groups: int
) -> Tensor:
    channels, filters, *lengths = weight.shape
    c, offsets = wb.axis(channels // groups, "c"), tap_axes(lengths)

    def element(n: Any, f: Any, *at: Any) -> Any:
        # A tap reaches this position only if the window that it would belong to starts at a whole stride.
        starts = [y + along.padding - r * along.dilation for along, y, r in zip(windows, at, offsets)]
        on_stride = [start % along.stride == 0 for along, start in zip(windows, starts)]
        source = [start // along.stride for along, start in zip(windows, starts)]
        inside = [test for along, index in zip(windows, source) for test in within(index, along.count)]
        channel = _channel(f, filters, c, channels // groups, groups)
        value = guarded(inside, coarse[n, channel, *source], 0)
        term = value * weight[channel, f if groups == 1 else f % filters, *offsets]
        total = wb.sum(guarded(on_stride, term, 0), c, *offsets)
        return total if bias is None else total + bias[f]

    shape = (coarse.shape[0], filters * groups, *(along.size for along in windows))
    return define(shape, element, "conv_transpose", loops="nf" + position_names(len(windows)))


def _filter_gradient(fine: Tensor, coarse: Tensor, windows: Sequence[SlidingWindows], groups: int) -> Tensor:
    filters, channels, rank = coarse.shape[1], fine.shape[1] // groups, len(windows)
    n = wb.axis(fine.shape[0], "n")
    at = [wb.axis(along.count, name) for along, name in zip(windows, position_names(rank))]

    def element(f: Any, c: Any, *offsets: Any) -> Any:
        source, inside = taps(windows, at, offsets)
        value = guarded(inside, fine[n, _channel(f, filters // groups, c, channels, groups), *source], 0)
        return wb.sum(value * coarse[n, f, *at], n, *at)

    shape = (filters, channels, *(along.length for along in windows))
    return define(shape, element, "filter_grad", loops="fc" + "trs"[-rank:])


def _windows(
    fine: Sequence[Any], coarse: Sequence[Any], weight: Tensor, *options: Any
) -> list[SlidingWindows]:
    """The windows between two known shapes. The options are the stride, padding and dilation."""
    steps = (per_dimension(option, weight.ndim - 2) for option in options)
    return [SlidingWindows(*along) for along in zip(fine, coarse, weight.shape[2:], *steps)]


@implements(aten.convolution, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *backend_options: bool,
) -> Tensor:
    sizes, lengths = x.shape[2:], weight.shape[2:]
    if not transposed:
        return _convolve(x, weight, bias, sliding(sizes, lengths, stride, padding, dilation), groups)
    options = (per_dimension(option, len(sizes)) for option in (stride, padding, dilation, output_padding))
    grown = [
        (size - 1) * step - 2 * pad + (length - 1) * spacing + extra + 1
        for size, length, step, pad, spacing, extra in zip(sizes, lengths, *options)
    ]
    return _convolve_transposed(
        x, weight, bias, _windows(grown, sizes, weight, stride, padding, dilation), groups
    )


@implements(aten.convolution_backward)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Any, ...]:
    fine, coarse = (grad, x) if transposed else (x, grad)
    windows = _windows(fine.shape[2:], coarse.shape[2:], weight, stride, padding, dilation)
    inverse = _convolve if transposed else _convolve_transposed
    return (
        inverse(grad, weight, None, windows, groups) if wanted[0] else None,
        _filter_gradient(fine, coarse, windows, groups) if wanted[1] else None,
        grad.sum((0, *range(2, grad.ndim))) if wanted[2] else None,
    )
