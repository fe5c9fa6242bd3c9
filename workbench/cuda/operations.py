"""Constants, casts and operators in C++, each with NumPy's meaning and no undefined behaviour."""

import math
import re

from workbench import arith, ir
from workbench.cuda.helpers import HELPERS
from workbench.cuda.syntax import C_TYPES, CppExpr, call, cast, float_literal, infix, integer_literal, prefix

_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_CALL_WITH_EFFECTS = re.compile(r"\b(checked|checked_from_end|__shfl_xor_sync)\(")
_ZERO = CppExpr("0", is_int=True)


class Operations:
    """Prints one constant, cast or operator as C++, and records the device helpers that the kernel needs."""

    def __init__(self, index_bits: int | None) -> None:
        self.index_dtype = ir.INT32 if index_bits == 32 else ir.INT64
        self.helpers: set[str] = set()

    def c_type(self, dtype: ir.DType) -> str:
        name = C_TYPES[self.index_dtype if dtype is ir.INDEX else dtype]
        if name in HELPERS:
            self.helpers.add(name)
        return name

    def helper(self, name: str, *arguments: CppExpr, template: object = None) -> CppExpr:
        self.helpers.add(name)
        return call(name if template is None else f"{name}<{template}>", *arguments)

    def exactly(self, code: CppExpr, dtype: ir.DType) -> CppExpr:
        """Cast an expression that C++ sees as `int` to `dtype`, so that overloads and templates match."""
        c_type = self.c_type(dtype)
        return cast(code, c_type) if code.is_int and c_type != "int" else code

    def constant(self, value: float, dtype: ir.DType) -> CppExpr:
        if dtype is ir.BOOL:
            return CppExpr("true" if value else "false")
        if not dtype.is_float:
            return integer_literal(int(value), dtype)
        if math.isfinite(value):
            return self.convert(float_literal(value, dtype), dtype.computed_as, dtype)
        special = self.helper("not_a_number" if math.isnan(value) else "infinity")
        return self.convert(prefix("-", special) if value < 0 else special, ir.FLOAT32, dtype)

    def convert(self, code: CppExpr, source: ir.DType, target: ir.DType) -> CppExpr:
        """A conversion that rounds once, and saturates where C++ leaves the result undefined."""
        c_type = self.c_type(target)
        if self.c_type(source) == c_type:
            return code
        if source.computed_as is not source:
            return self.convert(self.helper(f"from_{source}", code), ir.FLOAT32, target)
        if target is ir.BFLOAT16 and source.is_integer and source.itemsize >= 4:
            return self.helper("integer_to_bfloat16", code)
        if target.computed_as is not target:
            return self.helper(f"double_to_{target}" if source is ir.FLOAT64 else f"to_{target}", code)
        if target is ir.BOOL:
            return infix(code, "!=", _ZERO)
        if source.is_float and target.is_integer:
            return self.helper("truncate_to", code, template=c_type)
        return cast(code, c_type)

    def apply(self, node: ir.Apply, operands: list[CppExpr]) -> CppExpr:
        dtype, operator = node.args[0].dtype, ir.OPERATORS[node.op]
        if operator.rule == "test":
            return infix(operands[0], operator.cuda, operands[1])
        is_sum = dtype is ir.INDEX and node.op in ("add", "sub", "mul")  # most are, and they need no care
        if is_sum and not (operands[0].is_int and operands[1].is_int):
            return infix(operands[0], operator.cuda, operands[1])
        if dtype.is_float:
            return self._on_floats(operator, dtype, operands)
        if dtype is ir.BOOL and operator.rule == "bits":
            return self._on_conditions(node, operands)
        return self._on_integers(node, operands)

    def _on_floats(self, operator: ir.Operator, dtype: ir.DType, operands: list[CppExpr]) -> CppExpr:
        name = operator.cuda
        if not name.isidentifier():
            return _with_symbol(name, operands)
        if operator.name in ("floordiv", "mod"):
            return self.helper(f"float_{name}", *operands)
        if name == "rounded_mul":
            return call("__dmul_rn" if dtype is ir.FLOAT64 else "__fmul_rn", *operands)
        if name in HELPERS:
            return self.helper(f"double_{name}" if dtype is ir.FLOAT64 else name, *operands)
        return call(name if dtype is ir.FLOAT64 else f"{name}f", *operands)

    def _on_conditions(self, node: ir.Apply, operands: list[CppExpr]) -> CppExpr:
        if node.op == "not":
            return prefix("!", operands[0])
        if node.op != "xor" and _CALL_WITH_EFFECTS.search(operands[1].text):  # && and || might skip it
            return _with_symbol(ir.OPERATORS[node.op].cuda, operands, is_int=True)
        return infix(operands[0], _LOGICAL[node.op], operands[1])

    def _on_integers(self, node: ir.Apply, operands: list[CppExpr]) -> CppExpr:
        """An integer operation: C++'s own operator where that agrees with NumPy, and otherwise a helper."""
        op, dtype, operator = node.op, node.dtype, ir.OPERATORS[node.op]
        promoted = dtype.itemsize < 4  # C++ computes on these as ints
        if op == "abs" and dtype.kind != "i":
            return operands[0]
        if op in ("min", "max") and promoted:
            return call(op, *operands, is_int=True)
        if not _is_plain_in_cpp(node):
            exact = [self.exactly(operand, dtype) for operand in operands]
            if op in ("min", "max"):
                return call(op, *exact)
            return self.helper(operator.cuda if operator.cuda in HELPERS else f"wrap_{op}", *exact)
        symbol = "/" if op == "floordiv" else operator.symbol
        if promoted:
            result = _with_symbol(symbol, operands, is_int=True)
            may_leave_range = op in ("add", "sub", "mul", "neg", "not", "lshift")
            return cast(result, self.c_type(dtype)) if may_leave_range else result
        if operands[0].is_int and (operands[-1].is_int or op in ("lshift", "rshift")):
            operands = [self.exactly(operands[0], dtype), *operands[1:]]
        return _with_symbol(symbol, operands)


def _with_symbol(symbol: str, operands: list[CppExpr], is_int: bool = False) -> CppExpr:
    if len(operands) == 1:
        return prefix(symbol, operands[0], is_int)
    return infix(operands[0], symbol, operands[1], is_int)


def _is_plain_in_cpp(node: ir.Apply) -> bool:
    """Whether C++'s own operator means the same as NumPy's on these integers."""
    dtype, first, last = node.dtype, node.args[0], node.args[-1]
    match node.op:
        case "add" | "sub" | "mul" | "neg":
            if dtype is ir.UINT16 and node.op == "mul":
                return False  # both become ints, and 65535 * 65535 overflows one
            return dtype is ir.INDEX or dtype.kind == "u" or dtype.itemsize < 4
        case "floordiv" | "mod" if dtype is ir.INDEX:
            return _is_positive(last) and arith.is_nonnegative(first)
        case "floordiv" | "mod":
            return dtype.kind == "u" and isinstance(last, ir.Const) and last.value > 0
        case "lshift" | "rshift":
            width = 32 if dtype is ir.INDEX else 8 * dtype.itemsize
            count_fits = isinstance(last, ir.Const) and 0 <= last.value < width
            return count_fits and (node.op == "rshift" or dtype.kind == "u")
    return node.op in ("and", "or", "xor", "not")


def _is_positive(divisor: ir.Expr) -> bool:
    return divisor.value > 0 if isinstance(divisor, ir.Const) else arith.prove(divisor > 0)
