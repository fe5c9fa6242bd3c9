"""Batch, layer and group norm: a mean, and then the mean of the squared deviations, over the input's axes.

Instance norm arrives as a group or batch norm, and RMS norm as a plain mean.
"""

from typing import Any

import numpy as np

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.elements import elementwise, is_surely
from workbench.pytorch.operators.promotion import dtype_of, widened
from workbench.pytorch.operators.reductions import count_along, moments
from workbench.pytorch.operators.table import aten, implements


def _normalized(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Any:
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _inverse_deviation(variance: Tensor, eps: Any) -> Any:
    return elementwise(
        lambda value: wb.rsqrt(value.astype(dtype_of(value).computed_as) + eps), variance, name="rstd"
    )


def _on_channels(values: Tensor | None, rank: int) -> Any:
    """One value for each channel, shaped to broadcast against an input of that rank."""
    return None if values is None else values[(slice(None), *[None] * (rank - 2))]


@implements(aten.native_layer_norm)
def layer_norm(x: Tensor, shape: list[Any], weight: Any, bias: Any, eps: Any) -> tuple[Any, ...]:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    mean, variance = moments(x, axes)
    mean, rstd = np.expand_dims(mean, axes), np.expand_dims(_inverse_deviation(variance, eps), axes)
    return elementwise(_normalized, x, mean, rstd, weight, bias, name="layer_norm"), mean, rstd


@implements(aten.native_group_norm)
def group_norm(
    x: Tensor, weight: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: int, eps: Any
) -> tuple[Tensor, ...]:
    rank, members = x.ndim - 2, channels // groups
    names = "zyx"[3 - rank :] if rank <= 3 else [f"x{dim}" for dim in range(rank)]
    at = [wb.axis(size, name) for size, name in zip(x.shape[2:], names)]
    within = [] if at and is_surely(members == 1) else [wb.axis(members, "c")]

    def group_mean(term: Any, name: str) -> Tensor:
        def element(n: Any, g: Any) -> Any:
            value = x[n, g * members + sum(within), *at].astype(dtype_of(x).computed_as)
            return wb.sum(term(value, n, g), *within, *at) / (members * area)

        return define((batch, groups), element, name, loops="ng")

    mean = group_mean(lambda value, n, g: value, "mean")
    rstd = _inverse_deviation(group_mean(lambda value, n, g: (value - mean[n, g]) ** 2, "var"), eps)

    def element(n: Any, c: Any, *position: Any) -> Any:
        affine = (None if values is None else values[c] for values in (weight, bias))
        return _normalized(x[n, c, *position], mean[n, c // members], rstd[n, c // members], *affine)

    return define(x.shape, element, "group_norm", loops=["n", "c", *names]), mean, rstd


@implements(aten._native_batch_norm_legit_functional)
def batch_norm(
    x: Tensor, weight: Any, bias: Any, old_mean: Any, old_var: Any, training: bool, momentum: Any, eps: Any
) -> tuple[Any, ...]:
    """The result, the batch's mean and inverse deviation, and the new running mean and variance."""
    if training:
        axes = (0, *range(2, x.ndim))
        mean, variance = moments(x, axes)
    else:
        mean, variance = old_mean, old_var
    rstd = _inverse_deviation(variance, eps)
    y = elementwise(
        _normalized,
        x,
        *(_on_channels(values, x.ndim) for values in (mean, rstd, weight, bias)),
        name="batch_norm",
    )
    if not training:
        return y, mean[:0], rstd[:0], old_mean, old_var  # as on a CPU, nothing is saved
    if old_mean is None:
        return y, mean, rstd, None, None
    count = count_along(x, axes)
    new_mean = elementwise(
        lambda old, new: (1 - momentum) * old + momentum * new, old_mean, mean, name="running_mean"
    )
    new_var = elementwise(
        lambda old, new: (1 - momentum) * old + momentum * (new * count / (count - 1)),
        old_var,
        variance,
        name="running_var",
    )
    return y, mean, rstd, new_mean, new_var


@implements(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: Any, eps: Any
) -> tuple[Any, ...]:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@implements(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> tuple[Any, ...]:
    return batch_norm(x, weight, bias, None, None, *options)[:3]


@implements(aten._weight_norm_interface_backward)
def weight_norm_backward(grad: Tensor, v: Tensor, gain: Tensor, norm: Tensor, dim: int) -> tuple[Any, Any]:
    """The gradients of `gain * v / norm`, for `v` and for the gain."""
    others = tuple([axis for axis in range(v.ndim) if axis != dim % v.ndim])
    along = (widened(grad) * v).sum(others, keepdims=True) / norm
    return gain / norm * (grad - v * along / norm), along
