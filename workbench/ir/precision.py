"""Values that are held in float32, and that a 16-bit float does or may hold."""

from workbench.ir.dag import postorder, transform
from workbench.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from workbench.ir.expressions import Cast, Const, Expr, Roundable, Select, const
from workbench.ir.interning import cached


def is_exactly(value: Expr, dtype: DType) -> bool:
    """Whether `dtype` represents exactly every value that the expression can take."""

    def enter(node: Expr) -> bool:
        return isinstance(node, Select) and node.dtype is value.dtype

    def fits(node: Expr) -> bool:
        if isinstance(node, Const):
            return const(node.value, dtype).value == node.value
        return enter(node) or node.dtype is BOOL or (isinstance(node, Cast) and node.value.dtype is dtype)

    return value.dtype is dtype or all(map(fits, postorder(value, enter)))


def narrowest_type(value: Expr) -> DType:
    """A 16-bit float if that holds the value exactly or may round it, and else its own type."""
    if isinstance(value, Roundable):
        return value.to
    halves = (FLOAT16, BFLOAT16) if value.dtype is FLOAT32 else ()
    return next((dtype for dtype in halves if is_exactly(unrounded(value), dtype)), value.dtype)


@cached
def unrounded(root: Expr) -> Expr:
    """The expression with each `Roundable` left in float32."""
    return transform(root, lambda node: node.value if isinstance(node, Roundable) else node)
