"""The meaning of each operator: its type rule, and its forms in NumPy, CUDA and SymPy."""

import operator as python_operators
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class Operator:
    """One row of the operator table. All operands have one dtype; `apply` inserts the casts."""

    name: str
    arity: int
    # Operand types. "number": all but bool. "float": floats. "bits": integers or bool. "test": any, to bool.
    rule: Literal["number", "float", "bits", "test"]
    numpy: Callable[..., Any]
    cuda: str  # a C operator, a function of CUDA's maths library, or one of our helpers
    symbol: str = ""  # how Python writes it, where that is not a call
    flops: int = 1


def _from_scipy(name: str) -> Callable[[Any], Any]:
    """A function of `scipy.special`, which is slow to load, and so is imported at the first call."""

    def function(x: Any) -> Any:
        from scipy import special

        return getattr(special, name)(x)

    return function


def _lgamma(x: Any) -> Any:
    """C's lgamma. SciPy's `gammaln` differs at -inf and subnormals, and loses digits near its two zeros."""
    size = np.abs(x)
    cases = [np.isinf(x), size < 1e-30, np.abs(np.abs(x - 1.5) - 0.5) < 0.2]
    near_zeros = _from_scipy("loggamma")(x + 0j).real + 0
    return np.select(cases, [size, -np.log(size), near_zeros], _from_scipy("gammaln")(x))


def _tf32(x: Any) -> Any:
    """Round to float32, and then to 10 bits of fraction, with ties away from zero."""
    x = np.asarray(x)
    with np.errstate(over="ignore", invalid="ignore"):
        bits = x.astype(np.float32).view(np.uint32) + np.uint32(0x1000) & np.uint32(0xFFFFE000)
        return np.where(np.isnan(x), x, bits.view(np.float32).astype(x.dtype))[()]


OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("add", 2, "number", np.add, "+", "+"),
        Operator("sub", 2, "number", np.subtract, "-", "-"),
        Operator("mul", 2, "number", np.multiply, "*", "*"),
        # A GPU never fuses the first into an addition, and always fuses the second. NumPy fuses nothing.
        Operator("rounded_mul", 2, "float", lambda a, b: a * b, "rounded_mul"),
        Operator("fma", 3, "float", lambda a, b, c: a * b + c, "fma", flops=2),
        Operator("div", 2, "float", np.divide, "/", "/"),
        Operator("floordiv", 2, "number", np.floor_divide, "floor_div", "//"),
        Operator("mod", 2, "number", np.remainder, "floor_mod", "%"),
        Operator("pow", 2, "float", np.power, "pow", "**"),
        Operator("neg", 1, "number", np.negative, "-", "-", flops=0),
        Operator("abs", 1, "number", np.absolute, "fabs", flops=0),
        Operator("min", 2, "number", np.minimum, "minimum"),
        Operator("max", 2, "number", np.maximum, "maximum"),
        Operator("lt", 2, "test", np.less, "<", "<", flops=0),
        Operator("le", 2, "test", np.less_equal, "<=", "<=", flops=0),
        Operator("gt", 2, "test", np.greater, ">", ">", flops=0),
        Operator("ge", 2, "test", np.greater_equal, ">=", ">=", flops=0),
        Operator("eq", 2, "test", np.equal, "==", "==", flops=0),
        Operator("ne", 2, "test", np.not_equal, "!=", "!=", flops=0),
        Operator("and", 2, "bits", np.bitwise_and, "&", "&", flops=0),
        Operator("or", 2, "bits", np.bitwise_or, "|", "|", flops=0),
        Operator("xor", 2, "bits", np.bitwise_xor, "^", "^", flops=0),
        Operator("not", 1, "bits", np.invert, "~", "~", flops=0),
        Operator("lshift", 2, "bits", np.left_shift, "shift_left", "<<", flops=0),
        Operator("rshift", 2, "bits", np.right_shift, "shift_right", ">>", flops=0),
        Operator("exp", 1, "float", np.exp, "exp"),
        # One instruction, as a result below 2 ** -126 may become 0.
        Operator("fast_exp2", 1, "float", lambda x: np.exp2(x), "fast_exp2"),
        Operator("exp2", 1, "float", np.exp2, "exp2"),
        Operator("expm1", 1, "float", np.expm1, "expm1"),
        Operator("log", 1, "float", np.log, "log"),
        Operator("log2", 1, "float", np.log2, "log2"),
        Operator("log1p", 1, "float", np.log1p, "log1p"),
        Operator("sqrt", 1, "float", np.sqrt, "sqrt"),
        Operator("rsqrt", 1, "float", lambda x: np.reciprocal(np.sqrt(x)), "rsqrt"),
        Operator("sin", 1, "float", np.sin, "sin"),
        Operator("cos", 1, "float", np.cos, "cos"),
        Operator("tan", 1, "float", np.tan, "tan"),
        Operator("arctan2", 2, "float", np.arctan2, "atan2"),
        Operator("tanh", 1, "float", np.tanh, "tanh"),
        Operator("sinh", 1, "float", np.sinh, "sinh"),
        Operator("cosh", 1, "float", np.cosh, "cosh"),
        Operator("arcsin", 1, "float", np.arcsin, "asin"),
        Operator("arccos", 1, "float", np.arccos, "acos"),
        Operator("arctan", 1, "float", np.arctan, "atan"),
        Operator("arcsinh", 1, "float", np.arcsinh, "asinh"),
        Operator("arccosh", 1, "float", np.arccosh, "acosh"),
        Operator("arctanh", 1, "float", np.arctanh, "atanh"),
        Operator("cbrt", 1, "float", np.cbrt, "cbrt"),
        Operator("hypot", 2, "float", np.hypot, "hypot"),
        Operator("fmod", 2, "float", np.fmod, "fmod"),
        Operator("copysign", 2, "float", np.copysign, "copysign", flops=0),
        Operator("erf", 1, "float", _from_scipy("erf"), "erf"),
        Operator("erfc", 1, "float", _from_scipy("erfc"), "erfc"),
        Operator("erfinv", 1, "float", lambda x: np.copysign(_from_scipy("erfinv")(x), x), "erfinv"),
        Operator("lgamma", 1, "float", _lgamma, "lgamma"),
        Operator("floor", 1, "float", np.floor, "floor"),
        Operator("ceil", 1, "float", np.ceil, "ceil"),
        Operator("rint", 1, "float", np.rint, "rint"),
        Operator("tf32", 1, "float", _tf32, "to_tf32", flops=0),
    )
}


def operator_formula(op: str, operands: Sequence[Any], is_boolean: bool) -> Any:
    """Apply an operator to SymPy formulas. One that SymPy lacks becomes a function of that name."""
    import sympy

    if op in ("add", "sub", "mul", "div", "neg", "lt", "le", "gt", "ge"):
        return getattr(python_operators, "truediv" if op == "div" else op)(*operands)
    if op in ("abs", "min", "max", "eq", "ne") or (is_boolean and op in ("and", "or", "not", "xor")):
        return getattr(sympy, op.capitalize())(*operands)
    if op == "mod":
        return sympy.Mod(*operands, evaluate=False)  # as written; SymPy's own rules for it are slow
    return sympy.floor(operands[0] / operands[1]) if op == "floordiv" else sympy.Function(op)(*operands)
