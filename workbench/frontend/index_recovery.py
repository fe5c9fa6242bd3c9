"""Turning int64 data that is made of loop indices, as `wb.arange` is, back into index arithmetic.

Index algebra then understands masks such as `i >= j`, and a gather by `2 * wb.arange(n)` is a plain read.
"""

from workbench import ir
from workbench.arith import facts_of_running, prove, range_of, simplify
from workbench.arith.ranges import Range
from workbench.frontend.promotion.typed_expr import cast
from workbench.frontend.range_checks.reads import needs_data
from workbench.frontend.tensors import is_within
from workbench.ir import BOOL, INDEX, OPERATORS, Apply, Cast, Checked, Const, Expr, Role, Select, Var, cached

_LARGEST_SIZE = 2**48  # no memory holds an axis longer than this
_LARGEST_VALUE = 2**42
_LARGEST = 64  # nodes; index algebra is slow on long formulas
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod")


def recovered(node: Expr) -> Expr:
    """The node in index arithmetic, if its operands are converted indices and nothing can overflow."""
    match node:
        case Checked(value, extent) if (index := as_index(value)) is not None:
            if is_within(index, extent):
                return index
            return simplify(index % extent) if node.wraps and is_within(index, extent, -extent) else node
        case Cast(value, dtype) if isinstance(value, Cast) and (index := as_index(value)) is not None:
            return cast(index, dtype)
        case Apply(op, args) if args[0].dtype is not INDEX and args[0].dtype.is_integer and not node.buffers:
            indices = [index for index in map(as_index, args) if index is not None]
            if len(indices) < len(args) or node.size > _LARGEST:
                return node
            if OPERATORS[op].rule == "test":
                return Apply(op, tuple(indices), BOOL)
            is_defined = op not in ("floordiv", "mod") or _is_positive(indices[1])
            if op in _ARITHMETIC and is_defined and _fits(result := ir.apply(op, *indices), node.dtype):
                return cast(simplify(result), node.dtype)
    return node


def _is_positive(index: Expr) -> bool:
    return prove(index > 0, facts_of_running(index.variables))


@cached
def as_index(value: Expr) -> Expr | None:
    """The index expression that has the same value as this integer, if there is one."""
    match value:
        case _ if value.dtype is INDEX:
            return value
        case Const(number, dtype) if dtype.is_integer and _fits(ir.const(number), ir.INT64):
            return ir.const(number)
        case Cast(index, dtype) if index.dtype is INDEX and dtype.is_integer and _fits(index, dtype):
            return index
        case Select(condition, then, otherwise) if value.dtype.is_integer and not needs_data(condition):
            a, b = as_index(then), as_index(otherwise)
            return None if a is None or b is None else Select(condition, a, b)
    return None


def _fits(index: Expr, dtype: ir.DType) -> bool:
    """Whether the type holds the index. Its constants must also leave room for a schedule to split loops."""
    low, high = _range(index, _LARGEST_SIZE)
    is_held = max(dtype.lowest, -(2**62)) <= low and high <= min(dtype.highest, 2**62)
    return is_held and max(map(abs, _range(index, 2))) <= _LARGEST_VALUE


@cached
def _range(index: Expr, size: int) -> Range:
    """The values that an index can take, if no symbolic size is above `size`."""
    is_size = isinstance(index, Var) and index.role is Role.SIZE
    return (0, size) if is_size else range_of(index, lambda part: _range(part, size))
