"""Floating-point arithmetic.

An approximate instruction gives the nearest value, which is within the error that PTX allows a GPU.
"""

import numpy as np

from workbench.sim.ptx.operations import exact
from workbench.sim.ptx.operations.formats import FORMATS, ROUNDINGS, FloatFormat, Unrounded, format_of
from workbench.sim.ptx.operations.opcodes import FLOAT, Array, Compute, Opcode, defines, integer
from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.operations.packing import on_parts, unsigned

_CLAMPS: dict[str, Compute] = {
    "sat": lambda a: np.where(a > 0, np.minimum(a, 1), 0),  # NaN becomes 0
    "relu": lambda a: np.where(a <= 0, 0, a),
}


def finishing(compute: Compute, result: FloatFormat, flushes: bool, clamp: str) -> Compute:
    """Applies .ftz, and .sat or .relu, to what a function returns."""
    if not (flushes or clamp):
        return compute
    read, limit = result.reader(flushes), _CLAMPS.get(clamp, np.asarray)
    return lambda *sources: result.encode(limit(read(compute(*sources))))


def _on_registers(opcode: Opcode, function: Compute, sources: int, clamp: str = "") -> Operation:
    """The operation of a function that takes float32 or float64 values and returns a register."""
    type_name = opcode.types[0]
    form, flushes = format_of(type_name), bool(opcode.take("ftz"))
    read = form.reader(flushes)
    needs_reading = flushes or type_name not in ("f32", "f64")
    compute = (lambda *registers: function(*map(read, registers))) if needs_reading else function
    compute = finishing(compute, form, flushes, clamp)
    if type_name.endswith("x2"):
        compute = on_parts(compute, integer(16))
    return Operation(compute, (opcode.dtype,) * sources)


# The number of sources, the result before rounding, and NumPy's function, which rounds to nearest
_ROUNDED: dict[str, tuple[int, Compute, Compute]] = {
    "add": (2, lambda a, b: exact.multiply_add(a, np.ones(1, a.dtype), b), np.add),
    "sub": (2, lambda a, b: exact.multiply_add(a, np.ones(1, a.dtype), -b), np.subtract),
    "mul": (2, exact.product, np.multiply),
    "div": (2, exact.quotient, np.divide),
    "rcp": (1, lambda a: exact.quotient(np.ones(1), a), np.reciprocal),
    "sqrt": (1, exact.square_root, np.sqrt),
}


def _rounded(name: str, type_name: str, mode: str) -> Compute:
    """An IEEE 754 operation, from values to a register."""
    form = format_of(type_name)
    if name == "fma":
        unrounded: Compute = exact.multiply_add
        if mode == "rn" and type_name in ("f32", "f64"):
            return exact.fma_float32 if type_name == "f32" else exact.fma_float64
    else:
        _, unrounded, native = _ROUNDED[name]
        if mode == "rn" and type_name in ("f32", "f64"):
            return native
        if mode == "rn":  # float32 has over twice the bits of a half, so rounding to it first does no harm
            return lambda *values: form.round(Unrounded(native(*values)), mode)
    # Terms that cancel give -0 when rounding down and +0 otherwise, so down is computed as up, negated.
    if mode == "rm" and name == "fma":
        return lambda a, b, c: -form.round(unrounded(-a, b, -c), "rp")
    if mode == "rm" and name in ("add", "sub"):
        return lambda a, b: -form.round(unrounded(-a, -b), "rp")
    return lambda *values: form.round(unrounded(*values), mode)


@defines("add sub mul fma", FLOAT)
@defines("mad", "f32|f64")
def _arithmetic(opcode: Opcode) -> Operation:
    type_name, name = opcode.types[0], "fma" if opcode.name == "mad" else opcode.name
    mode = (opcode.take("rn") if "16" in type_name else opcode.take(*ROUNDINGS)) or "rn"
    clamp = opcode.take("sat") or (opcode.take("relu") if name == "fma" and "16" in type_name else "")
    return _on_registers(opcode, _rounded(name, type_name, mode), 3 if name == "fma" else 2, clamp)


_APPROXIMATE: dict[str, Compute] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


def _on_upper_word(function: Compute, a: Array) -> Array:
    """The coarse float64 approximations, which read and write only the upper 32 bits."""
    upper = np.uint64(0xFFFFFFFF << 32)
    result = function(FORMATS["f64"].flush((unsigned(a) & upper).view(np.float64)))
    bits = np.where(np.isnan(result), np.uint64(0x7FFFFFFF << 32), (unsigned(result) + (1 << 31)) & upper)
    return bits.view(np.float64)


def _approximate_quotient(a: Array, b: Array) -> Array:
    """The GPU multiplies by the reciprocal, which it takes as zero where that is subnormal."""
    return a / np.where(np.abs(b) > 2.0**126, b * np.inf, b)


@defines("div rcp sqrt rsqrt", "f32|f64")
@defines("sin cos lg2", "f32")
@defines("ex2 tanh", "f32|b?f16(x2)?")
def _function(opcode: Opcode) -> Operation | None:
    name, type_name = opcode.name, opcode.types[0]
    if name in _ROUNDED and (mode := opcode.take(*ROUNDINGS)):
        return _on_registers(opcode, _rounded(name, type_name, mode), _ROUNDED[name][0])
    if name == "div" and opcode.take("full"):
        return _on_registers(opcode, np.divide, 2)
    if not opcode.take("approx"):
        return None
    if name == "div":
        return _on_registers(opcode, _approximate_quotient, 2) if type_name == "f32" else None
    function, form = _APPROXIMATE[name], format_of(type_name)
    if type_name == "f64" and "ftz" in opcode.unread:
        return _on_registers(opcode, lambda a: _on_upper_word(function, a), 1)
    return _on_registers(opcode, lambda a: form.round(Unrounded(function(a.astype(np.float64))), "rn"), 1)


@defines("abs neg", FLOAT)
def _change_sign(opcode: Opcode) -> Operation:
    form = format_of(opcode.types[0])
    function: Compute = np.abs if opcode.name == "abs" else np.negative
    return _on_registers(opcode, lambda a: form.encode(function(a)), 1)


@defines("copysign", "f32|f64")
def _copy_sign(opcode: Opcode) -> Operation:
    return Operation(lambda sign, magnitude: np.copysign(magnitude, sign), (opcode.dtype,) * 2)


@defines("min max", FLOAT)
def _extreme(opcode: Opcode) -> Operation | None:
    """-0 counts as less than +0. A NaN loses to a number, unless the opcode has .NaN."""
    form, keeps_nan = format_of(opcode.types[0]), opcode.take("NaN")
    on_magnitudes = bool(opcode.take("xorsign"))
    if on_magnitudes != bool(opcode.take("abs")):
        return None
    pick: Compute = np.minimum if opcode.name == "min" else np.maximum
    merge_signs: Compute = np.bitwise_or if opcode.name == "min" else np.bitwise_and

    def extreme(a: Array, b: Array) -> Array:
        result = pick(a, b)
        if (ties := a == b).any():
            result = np.where(ties, merge_signs(unsigned(a), unsigned(b)).view(a.dtype), result)
        if not keeps_nan and np.isnan(result).any():
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        return result

    def compute(a: Array, b: Array) -> Array:
        if not on_magnitudes:
            return form.encode(extreme(a, b))
        result = extreme(np.abs(a), np.abs(b))
        return form.encode(np.where((np.signbit(a) ^ np.signbit(b)) & ~np.isnan(result), -result, result))

    return _on_registers(opcode, compute, 2)
