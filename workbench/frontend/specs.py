"""Shapes and dtypes that stand for arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from workbench import ir
from workbench.arith import simplify
from workbench.errors import ArgumentError
from workbench.ir import DType, Expr, as_dtype, const

MAX_RANK = 32


@dataclass(frozen=True, slots=True)
class Spec:
    """An array's shape and dtype, without its data. `wb.spec` makes one."""

    shape: tuple[Any, ...]  # ints and SymPy expressions
    dtype: DType
    offset: int = field(default=0, compare=False)  # elements past a 16-byte boundary; no trace depends on it
    order: tuple[int, ...] = field(default=(), compare=False)  # of the dimensions in memory; nor on this

    def __repr__(self) -> str:
        options = f", offset={self.offset}" * bool(self.offset) + f", order={self.order}" * bool(self.order)
        return f"spec({self.shape}, {self.dtype.name!r}{options})"

    def extents(self) -> tuple[Expr, ...]:
        """The shape as index expressions."""
        return tuple(const(n) if isinstance(n, int) else simplify(ir.from_sympy(n)) for n in self.shape)


def spec(shape: Any, dtype: Any = "float32", offset: int = 0, order: Any = "C") -> Spec:
    """Stands for an array wherever no data is needed. A dimension may be a `sympy.Symbol`.

    With `offset`, it stands for a view such as `x[offset:]` of an array on a GPU, which may be misaligned.
    `order` is "C", "F", or the dimensions from the slowest in memory to the fastest: (1, 0) stands for a
    transposed matrix, and (0, 2, 3, 1) for PyTorch's `channels_last`.
    """
    if not isinstance(offset, Integral) or offset < 0:
        reason = "that is no count of elements"
        raise ArgumentError("make", f"a spec with offset={offset!r}", reason, "pass 0 or more")
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    for size in sizes:
        if not (int(size) >= 0 if isinstance(size, Integral) else getattr(size, "free_symbols", None)):
            fix = "use whole numbers or SymPy symbols"
            raise ArgumentError("make", f"a spec of shape {shape}", f"{size!r} is not a size", fix)
    sizes = tuple(int(size) if isinstance(size, Integral) else size for size in sizes)
    return Spec(sizes, as_dtype(dtype), int(offset), _order(order, len(sizes)))


def _order(given: Any, rank: int) -> tuple[int, ...]:
    """The order as a permutation, or () for row-major."""
    row_major = tuple(range(rank))
    if isinstance(given, str):
        order = {"C": row_major, "F": row_major[::-1]}.get(given)
    else:
        order = tuple(given) if isinstance(given, Iterable) else None
    if order is None or not all(isinstance(n, Integral) for n in order) or sorted(order) != list(row_major):
        fix = f'pass "C", "F", or each of {row_major} once, the slowest in memory first'
        raise ArgumentError("make", f"a spec with order={given!r}", "that is no order of its dimensions", fix)
    return () if order == row_major else tuple(map(int, order))
