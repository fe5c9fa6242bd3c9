"""A call of a ufunc, or of its `outer` or `reduce`, with the options that all ufuncs share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.array_syntax import OPERATIONS
from workbench.frontend.arrays.dispatch import implements, name_of, run, unsupported
from workbench.frontend.arrays.element_functions import element_function
from workbench.frontend.arrays.elementwise import elementwise, require_same_kind
from workbench.frontend.arrays.operands import as_tensor, as_type, type_of
from workbench.frontend.arrays.statistics import log_sum_exp
from workbench.frontend.tensors import Tensor
from workbench.frontend.traced_values import Value
from workbench.ir import BOOL, as_dtype

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
    np.logaddexp: log_sum_exp,
}


@implements("ufunc")
def call_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    name = name_of(ufunc) + ("" if method == "__call__" else f".{method}")
    options.pop("order", None)  # a tensor has no layout in memory
    operation: Callable[..., Any]
    if method == "__call__" and ufunc in OPERATIONS:
        operation = OPERATIONS[ufunc]
    elif method == "reduce" and ufunc in _REDUCTIONS:
        operation, options = OPERATIONS.get(_REDUCTIONS[ufunc], _REDUCTIONS[ufunc]), {"axis": 0, **options}
        if options.get("dtype") is None:
            options.pop("dtype", None)
    elif method in ("accumulate", "at") and element_function(ufunc):
        operation = partial(OPERATIONS[f"ufunc.{method}"], ufunc)
    elif method == "__call__" and element_function(ufunc):
        operation = partial(_apply, ufunc, options.get("out", [None])[0])
    elif method == "outer" and element_function(ufunc):
        operation = partial(_outer, ufunc)
    else:
        raise unsupported(name)
    return run(operation, name, inputs, options)


def _apply(
    ufunc: np.ufunc, out: Any, /, *operands: Any, dtype: Any = None, where: Any = True, casting: Any = None
) -> Any:
    """The ufunc's result, which with `where` has the elements of `out` at the other places."""
    name, function = name_of(ufunc), element_function(ufunc)
    assert function is not None
    if casting not in (None, "unsafe"):
        raise unsupported(f"{name} with casting={casting!r}", "on tensors it takes 'same_kind' or 'unsafe'")

    def in_type(*values: Value) -> Any:
        wanted = as_dtype(dtype)
        if wanted is not BOOL or (result := function(*values)).dtype != bool:
            for value in () if casting else values:
                is_whole_number = value.typed.weak and value.typed.type.is_integer and wanted.is_integer
                require_same_kind(wanted if is_whole_number else value.typed.type, wanted, name)
            result = function(*(as_type(value, wanted) for value in values))
        if result.typed.type is not wanted:
            raise unsupported(f"{name} with dtype={wanted}", "NumPy has no such version either")
        return result

    result = elementwise(function if dtype is None else in_type, operands, ufunc.__name__)
    if casting and out is not None:
        result = result.astype(out.dtype, copy=False)
    return result if where is True else _merged(where, as_tensor(result), out, name)


def _merged(mask: Any, result: Tensor, out: Tensor | None, name: str) -> Tensor:
    if out is None:
        reason, fix = "the other elements would have no value", "give out= too, or use np.where"
        raise ProgramError("trace", f"{name} with where= and no out=", reason, fix)
    dtype = type_of(out)
    require_same_kind(type_of(result), dtype, name)
    return elementwise(
        lambda m, new, old: np.where(m, as_type(new, dtype), old), (mask, result, out), "where"
    )


def _outer(ufunc: np.ufunc, a: Any, b: Any, /, dtype: Any = None) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    return _apply(ufunc, None, a[(..., *[None] * b.ndim)], b, dtype=dtype)
