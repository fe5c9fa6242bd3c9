"""Which of PyTorch's own decompositions a trace uses to reach the operators of the table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size

from workbench.pytorch.operators.resampling import UPSAMPLINGS
from workbench.pytorch.operators.scans import GRADIENTS
from workbench.pytorch.operators.table import OPERATORS, aten

# Core ATen keeps these whole, and PyTorch has a good decomposition for each.
_ALSO_DECOMPOSED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward dist
    ldexp narrow_copy new_empty_strided permute_copy unbind_copy view_copy
"""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_EARLY = (_COMPOSITE, torch._C.DispatchKey.Autograd)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The decompositions to trace with: those that lead to core ATen, but for operators with an entry."""
    extra = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    return {
        operator: decomposition
        for operator, decomposition in (dict(core_aten_decompositions().items()) | extra).items()
        if operator not in OPERATORS and operator.overloadpacket not in OPERATORS
    }


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """A group for each channel. PyTorch would merge the batch into the channels, which hinders fusion."""
    if mean is None and variance is None and options[0] and x.shape[1] != 0:
        return torch.group_norm(x, x.shape[1], weight, bias, eps=options[2])
    return aten.instance_norm.default._op_dk(_COMPOSITE, x, weight, bias, mean, variance, *options)


def _upsample(packet: Any, x: Any, size: Any, *options: Any) -> Any:
    """An upsampling by its size or its factors. PyTorch's own version in C++ would fix symbolic sizes."""
    *alignment, factors = options
    return packet.default(x, upsample_compute_output_size(x.shape, size, factors), *alignment, *factors or ())


def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """PyTorch's gradient for the value goes through `unique`, whose shape depends on data."""
    size = x.shape[dim] if x.ndim else 1
    picked = torch.zeros(size, dtype=torch.bool).index_fill(0, index, True)
    shape = [size if n == dim % x.ndim else 1 for n in range(x.ndim)]
    return torch.where(picked.view(shape), value.to(x.dtype), x)


class _LogCumSumExp(torch.autograd.Function):
    """PyTorch's own gradient works on logarithms, and so loses digits where the elements are large."""

    @staticmethod
    def forward(ctx: Any, x: Any, dim: int) -> Any:
        ctx.dim = dim
        ctx.save_for_backward(x)
        return aten._logcumsumexp(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return GRADIENTS.logcumsumexp_backward(grad, *ctx.saved_tensors, ctx.dim), None


def fill_diagonal(x: Any, fill_value: Any, wrap: bool = False) -> Any:
    """`Tensor.fill_diagonal_`, which PyTorch writes with `as_strided`."""
    if x.ndim != 2 or wrap:
        return torch.Tensor.fill_diagonal_(x, fill_value, wrap)
    x.diagonal().fill_(fill_value)
    return x


@contextmanager
def early_decompositions() -> Iterator[None]:
    """Change, for one trace, the decompositions that PyTorch's Python dispatcher makes before autograd.

    Upsampling is kept whole, as it would become a gather, whose gradient is a slower scatter.
    """
    packets = [getattr(aten, name) for name in UPSAMPLINGS]
    ours = {
        op: {key: kernel for key, kernel in op.py_kernels.items() if key not in _EARLY}
        for op in (packet.default for packet in packets)
    }
    ours |= {packet.vec: dict.fromkeys(_EARLY, partial(_upsample, packet)) for packet in packets}
    ours[aten.instance_norm.default] = {_COMPOSITE: _instance_norm}
    ours[aten.index_fill.int_Tensor] = dict.fromkeys(_EARLY, _index_fill)
    ours[aten.index_fill_.int_Tensor] = dict.fromkeys(_EARLY, lambda x, *rest: x.copy_(_index_fill(x, *rest)))
    # Under a trace, PyTorch's own gradient of `cumprod` is a loop with quadratic work.
    ours[aten.cumprod_backward.default] = {_COMPOSITE: GRADIENTS.cumprod_backward}
    ours[aten.logcumsumexp.default] = dict.fromkeys(_EARLY, _LogCumSumExp.apply)
    # This assertion on values would stop the tracer before we can name the operator that is missing.
    ours[aten._linalg_check_errors.default] = dict.fromkeys(_EARLY, lambda *args, **options: None)
    theirs = {operator: operator.py_kernels for operator in ours}

    def install(kernels: dict[Any, dict[Any, Any]]) -> None:
        for operator, by_key in kernels.items():
            operator.py_kernels = by_key
            operator._dispatch_cache.clear()

    install(ours)
    try:
        yield
    finally:
        install(theirs)
