"""Which of PyTorch's own decompositions a trace uses to reach the operators of the table."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions

from workbench.pytorch.operators.table import OPERATORS, aten

# Core ATen keeps these whole, and PyTorch has a good decomposition for each.
_ALSO_DECOMPOSED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward dist
    grid_sampler_2d ldexp narrow_copy new_empty_strided permute_copy unbind_copy view_copy
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The decompositions to trace with: those that lead to core ATen, but for operators with an entry."""
    extra = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    return {
        operator: decomposition
        for operator, decomposition in (dict(core_aten_decompositions().items()) | extra).items()
        if operator not in OPERATORS and operator.overloadpacket not in OPERATORS
    }
