"""What the entries share: elementwise maps, guarded reads, and arithmetic on dimensions and indices."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from workbench.arith import facts_of_running, prove, simplify
from workbench.frontend import Tensor, Value
from workbench.frontend import functions as wb
from workbench.frontend.arrays.definition import derive
from workbench.frontend.arrays.operands import element_of
from workbench.frontend.arrays.shapes import broadcast
from workbench.pytorch.operators.promotion import operand, result_type
from workbench.pytorch.operators.table import Entry, implements


def is_surely(condition: Any) -> bool:
    """Whether a condition on sizes and loop indices is proved to hold always."""
    if not isinstance(condition, Value):
        return bool(condition)
    test = simplify(condition.typed.expr)
    return prove(test, facts_of_running(test.variables))


def within(index: Any, size: Any) -> list[Any]:
    return [index >= 0, index < size]


def guarded(conditions: Iterable[Any], value: Any, otherwise: Any) -> Any:
    """`value` where all the conditions hold. Those that always do are left out."""
    doubtful = [condition for condition in conditions if not is_surely(condition)]
    return wb.where(reduce(operator.and_, doubtful), value, otherwise) if doubtful else value


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def divided_toward_zero(a: Any, b: Any) -> Any:
    """C's division of integers."""
    return wb.where((a % b != 0) & ((a < 0) != (b < 0)), a // b + 1, a // b)


def raveled(index: Sequence[Any], shape: Sequence[Any]) -> Any:
    """An element's position in row-major order."""
    return reduce(lambda position, along: position * along[1] + along[0], zip(index[1:], shape[1:]), index[0])


def unraveled(position: Any, shape: Sequence[Any]) -> list[Any]:
    """The index of the element at a position in row-major order."""
    index = []
    for size in reversed(shape[1:]):
        position, along = divmod(position, size)
        index.append(along)
    return [position, *reversed(index)] if shape else []


def replaced(index: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    """An index or a shape with the entry at `dim` replaced by any number of others."""
    dim %= max(len(index), 1)
    return (*index[:dim], *new, *index[dim + 1 :])


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that `dim=` names. None and [] stand for all, and a tensor of shape () accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def broadcast_element(x: Any, index: Sequence[Any]) -> Any:
    """What broadcasting puts at an index. Anything but a tensor stands for itself."""
    if not isinstance(x, Tensor):
        return x
    own = index[len(index) - x.ndim :]
    return x[tuple(0 if isinstance(size, int) and size == 1 else i for i, size in zip(own, x.shape))]


def elementwise(function: Callable[..., Any], *operands: Any, name: str) -> Tensor:
    """One tensor that applies a function of elements, with broadcasting. An operand may be None."""
    extents = broadcast(*(x.extents for x in operands if isinstance(x, Tensor)))

    def element(cell: Any) -> Any:
        return function(*(element_of(x, cell) if isinstance(x, Tensor) else x for x in operands))

    return derive(extents, element, name)


def pointwise(
    *operators: Any, operands: int | None = None, floating: bool = False
) -> Callable[[Entry], Entry]:
    """Enter a function of elements in the table, with PyTorch's broadcasting and type promotion.

    The first `operands` arguments, or all the positional ones, are promoted. With `floating`, integers
    become floats.
    """

    def enter(function: Entry) -> Entry:
        @implements(*operators)
        def entry(*args: Any, **options: Any) -> Tensor:
            given = args[:operands]
            dtype = result_type([x for x in given if x is not None], floating)

            def element(*values: Any) -> Any:
                promoted = [None if value is None else operand(value, dtype) for value in values]
                return function(*promoted, *args[len(given) :], **options)

            return elementwise(element, *given, name=operators[0].__name__.partition(".")[0].strip("_"))

        return function

    return enter
