"""Values that are computed in 32 bits, and that a narrower type does or may hold, as tensor cores need."""

from workbench.ir.dag import postorder, transform
from workbench.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from workbench.ir.expressions import Apply, Cast, Const, Element, Expr, Roundable, Select, Var, const
from workbench.ir.interning import cached
from workbench.ir.matrix_instructions import MatrixInstruction, matrix_instruction
from workbench.ir.reducers import Reduce


def is_exactly(value: Expr, dtype: DType) -> bool:
    """Whether `dtype` represents exactly every value that the expression can take."""

    def enter(node: Expr) -> bool:
        return isinstance(node, Select) and node.dtype is value.dtype

    match value:  # a quantized value less its zero point
        case Apply("add" | "sub" as op, (Cast(byte), Const(zero))) if byte.dtype in (INT8, UINT8):
            low, high = (
                end + (zero if op == "add" else -zero) for end in (byte.dtype.lowest, byte.dtype.highest)
            )
            if dtype in (INT8, UINT8):
                return value.dtype is INT32 and dtype.lowest <= low and high <= dtype.highest

    def fits(node: Expr) -> bool:
        if isinstance(node, Const):
            is_in_range = dtype.is_float or dtype.lowest <= node.value <= dtype.highest
            return is_in_range and const(node.value, dtype).value == node.value
        return enter(node) or node.dtype is BOOL or (isinstance(node, Cast) and node.value.dtype is dtype)

    return value.dtype is dtype or all(map(fits, postorder(value, enter)))


def narrowest_type(value: Expr) -> DType:
    """A 16-bit float or an 8-bit integer, if that holds the value or may round it, and else its own type."""
    if isinstance(value, Roundable):
        return value.to
    narrower = {FLOAT32: (FLOAT16, BFLOAT16), INT32: (INT8, UINT8)}.get(value.dtype, ())
    return next((dtype for dtype in narrower if is_exactly(unrounded(value), dtype)), value.dtype)


def is_tf32(value: Expr) -> bool:
    """Whether each value that it can take has been rounded by `wb.tf32`, or is zero."""
    if isinstance(value, Select):
        return any(map(is_tf32, (value.then, value.otherwise))) and all(
            is_tf32(branch) or branch is const(0, FLOAT32) for branch in (value.then, value.otherwise)
        )
    return isinstance(value, Apply) and value.op == "tf32" and value.dtype is FLOAT32


def factor_type(value: Expr) -> DType | None:
    """The type in which tensor cores could take a product's factor. It is float32 for TF32."""
    narrowest = narrowest_type(value)
    return narrowest if narrowest is not value.dtype or is_tf32(value) else None


def converted_read(factor: Expr) -> Element | None:
    """The element that a factor reads, if all that it does is to widen that, or to round it to TF32."""
    match factor:
        case Cast(Element() as read) | Apply("tf32", (Element() as read,)):
            return read
        case Cast(Cast(Cast(Element() as read, wide), narrow)):  # a round trip, as np.pad makes
            return read if narrow is read.dtype and wide is factor.dtype else None
    return None


def product_instruction(term: Expr, capability: int | None, row: Var | None) -> MatrixInstruction | None:
    """The tensor-core instruction that can sum such terms, if any. Its first operand is that of the `row`."""
    if not isinstance(term, Apply) or term.op != "mul":
        return None
    a, b = map(factor_type, sorted(term.args, key=lambda factor: row not in factor.variables))
    instruction = matrix_instruction(a, capability, b) if a and b else None
    return instruction if instruction and instruction.c.dtype is term.dtype else None


def instruction_for(total: Reduce, capability: int, row: Var | None = None) -> MatrixInstruction | None:
    """The same for a whole reduction, which must be a sum."""
    return product_instruction(total.value, capability, row) if total.reducer.name == "sum" else None


@cached
def unrounded(root: Expr) -> Expr:
    """The expression with each `Roundable` left in float32."""
    return transform(root, lambda node: node.value if isinstance(node, Roundable) else node)
