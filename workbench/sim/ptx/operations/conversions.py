"""cvt, whose opcode names the result's type and then the source's."""

import numpy as np

from workbench.sim.ptx.operations.exact import two_sum
from workbench.sim.ptx.operations.floats import finishing
from workbench.sim.ptx.operations.formats import ROUNDINGS, Unrounded, format_of
from workbench.sim.ptx.operations.integers import saturate
from workbench.sim.ptx.operations.opcodes import S32, Array, Compute, Opcode, defines, dtype_of, integer
from workbench.sim.ptx.operations.operation import Operation
from workbench.sim.ptx.operations.packing import on_parts, pack, unsigned
from workbench.sim.ptx.values import U32

_INTEGER = "[us](8|16|32|64)"
_FLOAT = "(f32|f64|b?f16)"
_FLOAT8_PAIR = "(e4m3|e5m2)x2"
_TO_WHOLE: dict[str, Compute] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@defines("cvt", rf"{_INTEGER}\.{_INTEGER}")
def _integer_to_integer(opcode: Opcode) -> Operation | None:
    if opcode.take("pack"):
        return _pack_integers(opcode)
    result, source = map(dtype_of, opcode.types)
    if opcode.take("sat"):
        return Operation(lambda a: saturate(a, result), (source,))
    return Operation(lambda a: a.astype(result), (source,))


@defines("cvt", r"[us][248]\.s32\.b32")
def _to_packed_fields(opcode: Opcode) -> Operation | None:
    return _pack_integers(opcode) if opcode.take("pack") else None


def _pack_integers(opcode: Opcode) -> Operation | None:
    """Saturates two sources and packs them, the second lowest. A third source fills the bits above them."""
    bits = int(opcode.types[0][1:])
    least = -(1 << bits - 1) if opcode.types[0].startswith("s") else 0
    mask = (1 << bits) - 1

    def compute(a: Array, b: Array, *rest: Array) -> Array:
        high, low = (unsigned(np.clip(x, least, least + mask)) & mask for x in (a, b))
        return sum((c << 2 * bits for c in rest), high << bits | low)

    if opcode.types[1] != "s32" or bits > 16 or not opcode.take("sat"):
        return None
    return Operation(compute, (S32, S32) if bits == 16 else (S32, S32, U32))


@defines("cvt", rf"{_INTEGER}\.{_FLOAT}")
def _float_to_integer(opcode: Opcode) -> Operation | None:
    result, source = map(dtype_of, opcode.types)
    to_whole = _TO_WHOLE.get(opcode.take(*_TO_WHOLE))
    if to_whole is None:
        return None
    opcode.take("sat")  # it saturates anyway
    read = format_of(opcode.types[1]).reader(opcode.types[1] == "f32" and bool(opcode.take("ftz")))
    limits = np.iinfo(result)
    # NaN gives 0, or only the highest bit if either type has 64 bits.
    for_nan = (limits.min or limits.max // 2 + 1) if 8 in (result.itemsize, source.itemsize) else 0

    def compute(a: Array) -> Array:
        whole = to_whole(read(a))
        converted = whole.astype(result)
        too_low, too_high = whole < float(limits.min), whole >= float(limits.max + 1)
        for lanes, value in ((too_low, limits.min), (too_high, limits.max), (np.isnan(whole), for_nan)):
            converted[lanes] = value
        return converted

    return Operation(compute, (source,))


@defines("cvt", rf"{_FLOAT}\.{_INTEGER}")
def _integer_to_float(opcode: Opcode) -> Operation | None:
    form, mode = format_of(opcode.types[0]), opcode.take(*ROUNDINGS)
    if opcode.types[0] == "f32":
        opcode.take("ftz")  # no integer is subnormal

    def compute(a: Array) -> Array:
        if mode == "rn" and opcode.types[0] in ("f32", "f64"):
            return a.astype(form.dtype)
        if a.itemsize < 8:
            return form.round(Unrounded(a.astype(np.float64)), mode)
        high, low = (a >> 32 << 32).astype(np.float64), (a & 0xFFFFFFFF).astype(np.float64)
        return form.round(Unrounded(*two_sum(high, low)), mode)

    operands = (dtype_of(opcode.types[1]),)
    return Operation(finishing(compute, form, False, opcode.take("sat")), operands) if mode else None


@defines("cvt", rf"{_FLOAT}\.{_FLOAT}|(tf32|b?f16x2)\.f32")
@defines("cvt", rf"{_FLOAT8_PAIR}\.(f32|f16x2)|f16x2\.{_FLOAT8_PAIR}")
def _float_to_float(opcode: Opcode) -> Operation | None:
    result, source = opcode.types
    form = format_of(result)
    to_whole = _TO_WHOLE.get(opcode.take(*_TO_WHOLE)) if result == source else None
    mode = (opcode.take("rna") if result == "tf32" else "") or opcode.take(*ROUNDINGS) or "rn"
    flushes = "f32" in opcode.types and bool(opcode.take("ftz"))  # which touches only float32
    read = format_of(source).reader(flushes and source == "f32")
    stays_finite = opcode.take("satfinite")
    if result.startswith("e") and not stays_finite:
        return None

    def convert(a: Array) -> Array:
        values = to_whole(read(a)) if to_whole else read(a)
        if stays_finite:
            values = np.clip(values, -form.largest, form.largest)
        return form.round(Unrounded(values), mode)

    compute = finishing(convert, form, flushes and result == "f32", opcode.take("sat", "relu"))
    dtype = dtype_of(source)
    if source.endswith("x2"):
        return Operation(on_parts(compute, integer(4 * dtype.itemsize)), (dtype,))
    if result.endswith("x2"):
        return Operation(lambda high, low: pack((compute(low), compute(high))), (dtype, dtype))
    return Operation(compute, (dtype,))
