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

    def __repr__(self) -> str:
        return f"spec({self.shape}, {self.dtype.name!r}{f', offset={self.offset}' * bool(self.offset)})"

    def extents(self) -> tuple[Expr, ...]:
        """The shape as index expressions."""
        return tuple(const(n) if isinstance(n, int) else simplify(ir.from_sympy(n)) for n in self.shape)


def spec(shape: Any, dtype: Any = "float32", offset: int = 0) -> Spec:
    """Stands for an array wherever no data is needed. A dimension may be a `sympy.Symbol`.

    With `offset`, it stands for a view such as `x[offset:]` of an array on a GPU, which may be misaligned.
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
    return Spec(sizes, as_dtype(dtype), int(offset))
