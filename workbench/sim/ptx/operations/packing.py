"""Several values in one register. The first is in the lowest bits."""

from collections.abc import Sequence

from workbench.sim.ptx.operations.opcodes import Array, Compute, integer
from workbench.sim.ptx.values import Dtype


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(integer(8 * values.itemsize))


def unpack(whole: Array, part: Dtype) -> tuple[Array, ...]:
    shifts = range(0, 8 * whole.itemsize, 8 * part.itemsize)
    return tuple((whole >> shift if shift else whole).astype(part) for shift in shifts)


def pack(parts: Sequence[Array]) -> Array:
    bits = 8 * parts[0].itemsize
    dtype = integer(bits * len(parts))
    whole = unsigned(parts[0]).astype(dtype)
    for index in range(1, len(parts)):
        whole = whole | unsigned(parts[index]).astype(dtype) << bits * index
    return whole


def on_parts(compute: Compute, part: Dtype) -> Compute:
    """Applies a function to each part of packed operands, and packs its results."""
    return lambda *operands: pack([compute(*parts) for parts in zip(*(unpack(x, part) for x in operands))])
