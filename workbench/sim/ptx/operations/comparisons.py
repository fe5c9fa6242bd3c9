"""Comparing and selecting."""

from typing import Any

import numpy as np

from workbench.sim.ptx.operations.bits import LOGIC
from workbench.sim.ptx.operations.formats import FORMATS, format_of
from workbench.sim.ptx.operations.opcodes import (
    BITS,
    FLOAT,
    INTEGER,
    Array,
    Compute,
    Opcode,
    defines,
    dtype_of,
    integer,
)
from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.operations.packing import pack, unpack
from workbench.sim.ptx.values import BOOL

ORDERINGS: dict[str, Compute] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = ORDERINGS | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
# With a NaN, those that end in "u" (unordered) hold and the plain ones do not.
_FLOATING: dict[str, Compute] = ORDERINGS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_SCALAR = f"({BITS}|{INTEGER}|f32|f64)"


def _comparison(opcode: Opcode) -> Compute | None:
    """The test that set or setp makes. For packed sources it gives a result for each half."""
    source = opcode.types[-1]
    table = _FLOATING if "f" in source else ORDERINGS if source.startswith("s") else _UNSIGNED
    compare = table.get(opcode.take(*table))
    flushes = any("f" in name for name in opcode.types) and bool(opcode.take("ftz"))
    if compare is None or "f" not in source:
        return compare
    read = format_of(source).reader(flushes)
    if source.endswith("x2"):
        half = integer(16)
        return lambda a, b: tuple(compare(read(x), read(y)) for x, y in zip(unpack(a, half), unpack(b, half)))
    return lambda a, b: compare(read(a), read(b))


@defines("setp", f"{BITS}|{INTEGER}|{FLOAT}", results=(1, 2))
@defines("set", rf"([us](16|32)|f32|b?f16)\.({_SCALAR}|b?f16)|([us]32|b?f16x2)\.b?f16x2")
def _set(opcode: Opcode) -> Operation | None:
    compare, combine = _comparison(opcode), LOGIC.get(opcode.take(*LOGIC))
    is_packed = opcode.types[-1].endswith("x2")
    operands = (dtype_of(opcode.types[-1]),) * 2 + ((BOOL,) if combine else ())
    if compare is None:
        return None

    def predicates(a: Array, b: Array, c: Array | None = None) -> Any:
        tests = compare(a, b)
        if not is_packed:
            tests = (tests, ~tests) if opcode.results == 2 else (tests,)
        return tuple(combine(test, c) for test in tests) if combine else tests

    if opcode.name == "setp":
        if opcode.results == 2:
            return Operation(predicates, operands)
        if is_packed:
            return None
        return Operation((lambda *sources: predicates(*sources)[0]) if combine else compare, operands)

    # set writes 1.0 to a float and all ones to an integer.
    if "f" in opcode.types[0]:
        true = format_of(opcode.types[0]).encode(np.ones(1, np.float32))[0]
    else:
        true = ~(integer(16) if is_packed else opcode.dtype).type(0)

    def compute(*sources: Array) -> Array:
        values = [test * true for test in predicates(*sources)]
        return pack(values) if is_packed else values[0]

    return Operation(compute, operands)


def _select(a: Array, b: Array, condition: Array) -> Array:
    if condition.size == 1:
        return a if condition.item() else b
    return np.where(condition, a, b)


@defines("selp", _SCALAR)
def _select_by_predicate(opcode: Opcode) -> Operation:
    return Operation(_select, (opcode.dtype, opcode.dtype, BOOL))


@defines("slct", rf"{_SCALAR}\.[sf]32")
def _select_by_sign(opcode: Opcode) -> Operation:
    flushes = opcode.types[1] == "f32" and opcode.take("ftz")
    operands = (opcode.dtype, opcode.dtype, dtype_of(opcode.types[1]))
    return Operation(
        lambda a, b, c: _select(a, b, (FORMATS["f32"].flush(c) if flushes else c) >= 0), operands
    )


def _is_subnormal(a: Array) -> Array:
    return (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal)


_CLASSES: dict[str, Compute] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),  # PTX counts zero as normal
    "subnormal": _is_subnormal,
}


@defines("testp", "f32|f64")
def _test_class(opcode: Opcode) -> Operation | None:
    name = opcode.take(*_CLASSES)
    return Operation(_CLASSES[name], (opcode.dtype,)) if name else None
