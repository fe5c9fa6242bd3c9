"""Which of PyTorch's own decompositions a trace uses to reach the operators of the table."""

import math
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
_SDPA = aten.scaled_dot_product_attention.default
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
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


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The table's attention, also where the CPU's kernel does not fit.

    PyTorch would there convert all to float32, which rules out the tensor cores.
    """
    given, mask = (query, key, value), attn_mask
    is_plain = 2 <= query.ndim <= 4 and all(x.ndim == query.ndim and x.dtype == query.dtype for x in given)
    if mask is not None:
        is_plain &= mask.dtype in (torch.bool, query.dtype) and not (mask.requires_grad or is_causal)
    if is_plain and not dropout_p and query.is_floating_point():
        q, k, v = (x[(None,) * (4 - x.ndim)] for x in given)
        if _shapes_fit(q, k, v, mask, options.get("enable_gqa", False)):
            if mask is not None and mask.dtype is torch.bool:
                mask = torch.where(mask, 0, -math.inf).to(query.dtype)
            k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
            result, _ = _FLASH(q, k, v, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))
            return result[(0,) * (4 - query.ndim)]
    return _SDPA._op_dk(_COMPOSITE, *given, attn_mask, dropout_p, is_causal, **options)


def _shapes_fit(q: Any, k: Any, v: Any, mask: Any, is_grouped: bool) -> bool:
    """Whether they are valid, none is empty, and the result has the queries' batch and heads."""
    if any(x.numel() == 0 for x in (q, k, v)) or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        return False
    pairs = [(k.shape[0], q.shape[0])] + [(k.shape[1], q.shape[1])] * (not is_grouped)
    if mask is not None:
        pairs += zip(reversed(mask.shape), (k.shape[2], q.shape[2], q.shape[1], q.shape[0]))
    fits = all(size == whole or size == 1 for size, whole in pairs) and q.shape[1] % k.shape[1] == 0
    return bool(fits and (mask is None or 2 <= mask.ndim <= q.ndim))


def _attention_shapes(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
    """PyTorch's own rule takes the values to be as wide as the queries."""
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    is_alike = value.shape[-1] == query.shape[-1]
    result = torch.empty_like(query) if is_alike else query.new_empty((*rows, value.shape[-1]))
    return result, query.new_empty(rows, dtype=wide)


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
    ours[_SDPA] = {_COMPOSITE: _attention}
    ours[_FLASH] = _FLASH.py_kernels | {torch._C.DispatchKey.Meta: _attention_shapes}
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
