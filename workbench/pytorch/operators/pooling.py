"""Max and average pooling, plain or adaptive. A gradient sums over the windows that span its element."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.ir import as_dtype
from workbench.pytorch.operators.elements import divided_toward_zero, guarded, is_surely, raveled, unraveled
from workbench.pytorch.operators.table import aten, implements
from workbench.pytorch.operators.windows import (
    SlidingWindows,
    Windows,
    adaptive,
    joined,
    position_names,
    sliding,
    tap_axes,
    taps,
)


def _over_planes(like: Tensor, sizes: Sequence[Any], element: Callable[..., Any], name: str) -> Tensor:
    """A tensor with the batch and channels of `like`, whose element is `element(plane, position)`."""
    lead = like.ndim - len(sizes)
    loops = "nc"[-lead:] + position_names(len(sizes))
    return define((*like.shape[:lead], *sizes), lambda *i: element(i[:lead], i[lead:]), name, loops=loops)


def _max_pool(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """The largest element of each window, and its position in the flattened plane."""
    counts, lengths = [along.count for along in windows], [along.length for along in windows]
    offsets = tap_axes(lengths)

    def term(plane: Any, at: Any) -> Any:
        source, inside = taps(windows, at, offsets)
        return guarded(inside, x[*plane, *source], as_dtype(x.dtype).lowest)

    def position(plane: Any, at: Any) -> Any:
        source, _ = taps(windows, at, unraveled(wb.argmax(term(plane, at), *offsets), lengths))
        # Padding ties with a window of nothing but -inf. The first tap after the padding then wins.
        source = [
            wb.where(y < 0, y % along.dilation, y)
            if isinstance(along, SlidingWindows) and along.padding
            else y
            for along, y in zip(windows, source)
        ]
        return raveled(source, [along.size for along in windows])

    largest = _over_planes(x, counts, lambda plane, at: wb.max(term(plane, at), *offsets), "max_pool")
    return largest, _over_planes(x, counts, position, "max_pool_at")


def _divisor(windows: Sequence[Windows], at: Any, with_padding: bool, override: int | None) -> Any:
    return override or math.prod(along.terms(window, with_padding) for along, window in zip(windows, at))


def _average_pool(
    x: Tensor, windows: Sequence[Windows], with_padding: bool = True, override: int | None = None
) -> Tensor:
    offsets = tap_axes([along.length for along in windows])

    def element(plane: Any, at: Any) -> Any:
        source, inside = taps(windows, at, offsets)
        total = wb.sum(guarded(inside, x[*plane, *source], 0), *offsets)
        divisor = _divisor(windows, at, with_padding, override)
        return total / divisor if as_dtype(x.dtype).is_float else divided_toward_zero(total, divisor)

    return _over_planes(x, [along.count for along in windows], element, "avg_pool")


def _pool_gradient(x: Tensor, windows: Sequence[Windows], share: Callable[..., Any]) -> Tensor:
    """Sum `share(plane, window, position)` over the windows that span each position."""

    def element(plane: Any, at: Any) -> Any:
        axes = tap_axes([along.overlap for along in windows])
        steps = [0 if is_surely(along.overlap == 1) else j for along, j in zip(windows, axes)]
        window, exists = joined([along.spanning(y, j) for along, y, j in zip(windows, at, steps)])
        term = guarded(exists, share(plane, window, at), 0)
        loops = [j for j in steps if not isinstance(j, int)]
        return wb.sum(term, *loops) if loops else term

    return _over_planes(x, [along.size for along in windows], element, "pool_grad")


def _max_pool_gradient(grad: Tensor, x: Tensor, windows: Sequence[Windows], positions: Tensor) -> Tensor:
    def share(plane: Any, window: Any, at: Any) -> Any:
        won = positions[*plane, *window] == raveled(at, x.shape[len(plane) :])
        return wb.where(won, grad[*plane, *window], 0)

    return _pool_gradient(x, windows, share)


def _average_pool_gradient(
    grad: Tensor,
    x: Tensor,
    windows: Sequence[Windows],
    with_padding: bool = True,
    override: int | None = None,
) -> Tensor:
    def share(plane: Any, window: Any, at: Any) -> Any:
        return grad[*plane, *window] / _divisor(windows, window, with_padding, override)

    return _pool_gradient(x, windows, share)


def _windows(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> list[SlidingWindows]:
    return sliding(x.shape[-rank:], kernel, stride or kernel, padding, dilation, ceil)


def max_pool(rank: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(x, _windows(rank, x, *options))


def max_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _max_pool_gradient(grad, x, _windows(rank, x, *options[:-1]), options[-1])


def avg_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *divisor: Any
) -> Tensor:
    return _average_pool(x, _windows(rank, x, kernel, stride, padding, 1, ceil), *divisor)


def avg_pool_backward(
    rank: int, grad: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, *divisor: Any
) -> Tensor:
    return _average_pool_gradient(grad, x, _windows(rank, x, kernel, stride, padding, 1, ceil), *divisor)


def adaptive_max_pool(rank: int, x: Tensor, counts: list[Any]) -> tuple[Tensor, Tensor]:
    return _max_pool(x, adaptive(x.shape[-rank:], counts))


def adaptive_max_pool_backward(rank: int, grad: Tensor, x: Tensor, positions: Tensor) -> Tensor:
    return _max_pool_gradient(grad, x, adaptive(x.shape[-rank:], grad.shape[-rank:]), positions)


def adaptive_avg_pool(rank: int, x: Tensor, counts: list[Any]) -> Tensor:
    return _average_pool(x, adaptive(x.shape[-rank:], counts))


def adaptive_avg_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _average_pool_gradient(grad, x, adaptive(x.shape[-rank:], grad.shape[-rank:]))


# PyTorch pools in one dimension as in two, with a height of 1.
for _rank in (2, 3):
    for _name, _forward, _backward in (
        (f"max_pool{_rank}d_with_indices", max_pool, max_pool_backward),
        (f"avg_pool{_rank}d", avg_pool, avg_pool_backward),
        (f"adaptive_max_pool{_rank}d", adaptive_max_pool, adaptive_max_pool_backward),
        (f"_adaptive_avg_pool{_rank}d", adaptive_avg_pool, adaptive_avg_pool_backward),
    ):
        implements(getattr(aten, _name))(partial(_forward, _rank))
        implements(getattr(aten, f"{_name}_backward"))(partial(_backward, _rank))
