"""Matrix products and attention."""

import math
from typing import Any

import numpy as np

from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.arithmetic import scaled
from workbench.pytorch.operators.elements import broadcast_element, elementwise
from workbench.pytorch.operators.promotion import converted, widened
from workbench.pytorch.operators.reductions import exponentials
from workbench.pytorch.operators.table import aten, implements, refuse


@implements(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def matmul(a: Tensor, b: Tensor) -> Any:
    return a @ b


@implements(aten._int_mm)
def matmul_of_bytes(a: Tensor, b: Tensor) -> Any:
    return converted(a, "int32") @ converted(b, "int32")


def _added(bias: Tensor, product: Any, beta: Any, alpha: Any) -> Tensor:
    if not isinstance(beta, Value) and beta == 0:  # then even a NaN in the bias is ignored
        return elementwise(lambda total: scaled(total, alpha), product, name="linear")
    return elementwise(
        lambda total, offset: scaled(total, alpha) + scaled(offset, beta), product, bias, name="linear"
    )


@implements(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added(bias, a @ b, beta, alpha)


@implements(aten.addbmm)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _added(bias, np.einsum("bik,bkj->ij", a, b), beta, alpha)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's. In grouped-query attention, several share one."""
    if x.buffer.shape[1] is query.buffer.shape[1]:
        return x
    sharing = query.shape[1] // x.shape[1]
    return define(
        (x.shape[0], query.shape[1], *x.shape[2:]),
        lambda n, h, i, d: x[n, h // sharing, i, d],
        "shared",
        view=True,
    )


def _scale(query: Tensor, scale: Any) -> Any:
    size = query.shape[-1]
    return scale if scale is not None else 1 / math.sqrt(size) if isinstance(size, int) else wb.rsqrt(size)


def _scores(query: Tensor, key: Tensor, dropout: float, is_causal: bool, mask: Any, scale: Any) -> Tensor:
    if dropout:
        refuse("attention with dropout", "a program draws no random numbers", "pass dropout_p=0")
    key, d = _for_each_head(key, query), wb.axis(query.shape[-1], "d")

    def score(n: Any, h: Any, i: Any, j: Any) -> Any:
        product = wb.sum(query[n, h, i, d] * key[n, h, j, d], d)
        value = product.astype(product.typed.type.computed_as) * _scale(query, scale)
        value = value if mask is None else value + broadcast_element(mask, (n, h, i, j))
        return wb.where(j <= i, value, -math.inf) if is_causal else value

    return define((*query.shape[:-1], key.shape[-2]), score, "scores", loops="nhij")


@implements(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> tuple[Tensor, Tensor]:
    """The result, and each row's logsumexp for the gradient. Both products keep the inputs' type."""
    scores = _scores(query, key, dropout, is_causal, attn_mask, scale)
    top, terms, total = exponentials(scores, (3,), may_be_infinite=attn_mask is not None)
    total = total if attn_mask is None else np.maximum(total, 1)  # a row that is all masked out gives zeros
    weights = converted(terms / total[..., None], value.dtype)
    return weights @ _for_each_head(value, query), np.log(total) + top


@implements(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    totals: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> tuple[Tensor, ...]:
    def summed_over_sharers(a: Tensor, b: Tensor) -> Tensor:
        a, b = (x.reshape(x.shape[0], key.shape[1], x.shape[1] // key.shape[1], *x.shape[2:]) for x in (a, b))
        return np.einsum("nhgij,nhgid->nhjd", a, b)

    weights = np.exp(_scores(query, key, dropout, is_causal, attn_mask, scale) - totals[..., None])
    of_weights = grad @ np.swapaxes(_for_each_head(value, query), -1, -2)
    expected = (widened(grad) * out).sum(-1, keepdims=True)
    of_scores = converted(weights * (of_weights - expected) * _scale(query, scale), query.dtype)
    return (
        of_scores @ _for_each_head(key, query),
        summed_over_sharers(of_scores, query),
        summed_over_sharers(converted(weights, grad.dtype), grad),
    )


@implements(aten._trilinear)
def trilinear(a: Any, b: Any, c: Any, *dims: Any) -> Tensor:
    """The sum behind `bilinear`. `dims` holds the axes that each operand lacks, and then the summed ones."""
    a, b, c = (np.expand_dims(x, tuple(lacking)) for x, lacking in zip((a, b, c), dims))
    return (a * b * c).sum(tuple(dims[3]))
