"""The methods of NumPy's arrays, and the table by which traced values reach the operations in `arrays/`.

Those operations make tensors, so they import the stand-ins, and enter themselves in the table.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# By NumPy's function, or by a name such as "getitem" for what Python's syntax asks for.
OPERATIONS: dict[Any, Callable[..., Any]] = {}


def _method(function: Any) -> Callable[..., Any]:
    """The method that does what a function of NumPy's does, with the array as its first argument."""
    return lambda self, *args, **options: OPERATIONS["call"](function, self, *args, **options)


class ArraySyntax:
    """What traced tensors and elements have in common with `np.ndarray`, apart from operators."""

    __slots__ = ()

    sum, prod, max, min = map(_method, (np.sum, np.prod, np.max, np.min))
    argmax, argmin, any, all = map(_method, (np.argmax, np.argmin, np.any, np.all))
    mean, var, std, dot, trace = map(_method, (np.mean, np.var, np.std, np.dot, np.trace))
    ravel, squeeze, swapaxes, diagonal = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.diagonal))
    copy, take, repeat, round = map(_method, (np.copy, np.take, np.repeat, np.round))
    cumsum, cumprod = map(_method, (np.cumsum, np.cumprod))
    clip, conj, conjugate = map(_method, (np.clip, np.real, np.real))
    T, mT, real, imag = (property(_method(f)) for f in (np.transpose, np.matrix_transpose, np.real, np.imag))

    @property
    def is_array(self) -> bool:
        """Whether operations on it give tensors, and not elements."""
        return False

    @property
    def may_be_scalar(self) -> bool:
        """Whether NumPy may have a scalar for it. That shares no memory, unlike an array of no axes."""
        return True

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return _method(np.copy)(_method(np.ravel)(self, order))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __matmul__(self, other: Any) -> Any:
        return _method(np.matmul)(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _method(np.matmul)(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return OPERATIONS["ufunc"](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return OPERATIONS["call"](function, *args, **options)


def is_array(given: Any) -> bool:
    """Whether an operand makes an operation one on whole arrays."""
    if isinstance(given, ArraySyntax):
        return given.is_array
    return isinstance(given, list | tuple | range) or (isinstance(given, np.ndarray) and given.ndim > 0)
