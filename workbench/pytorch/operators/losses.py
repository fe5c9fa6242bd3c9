"""The negative log-likelihood, whose gradient needs no scatter. The other losses decompose well."""

from typing import Any

from workbench.frontend import Tensor
from workbench.frontend import functions as wb
from workbench.frontend.arrays import define
from workbench.pytorch.operators.elements import replaced
from workbench.pytorch.operators.indexing import checked
from workbench.pytorch.operators.promotion import widened
from workbench.pytorch.operators.table import aten, implements

_NONE, _MEAN = 0, 1  # PyTorch's codes for `reduction`


@implements(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Any, Any]:
    """The loss, and the total weight of the targets that count."""
    dim = min(1, x.ndim - 1)  # of the classes
    target = target.reshape(replaced(x.shape, dim))

    def weighted(term: Any) -> Tensor:
        def element(*index: Any) -> Any:
            label = checked(target[index], x, dim)
            value = term((*index[:dim], label, *index[dim:]))
            return wb.where(target[index] != ignored, value if weight is None else value * weight[label], 0)

        return define(target.shape, element, "nll")

    wide = widened(x)
    losses, total = weighted(lambda at: -wide[at]), weighted(lambda at: wide.dtype.type(1)).sum()
    if reduction == _NONE:
        return losses, 0 if target.ndim else total
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@implements(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    dim = min(1, x.ndim - 1)
    target = target.reshape(replaced(x.shape, dim))

    def element(*index: Any) -> Any:
        sample, label = replaced(index, dim), index[dim]
        value = -grad[sample if grad.ndim else ()]
        value = value / total[()] if reduction == _MEAN else value
        value = value if weight is None else value * weight[label]
        return wb.where((target[sample] == label) & (target[sample] != ignored), value, 0)

    return define(x.shape, element, "nll_grad")
