"""The instructions that only compute registers from registers.

operation.py    what the scheduler gets for an instruction
opcodes.py      an opcode's parts, and the table that the files below fill
integers.py     integer arithmetic, carry chains, dot products and the SIMD video instructions
bits.py         moves, logic, shifts, bit fields and byte permutations
comparisons.py  comparing and selecting
floats.py       floating-point arithmetic
conversions.py  cvt
packing.py      several values in one register
formats.py      the floating-point formats, and rounding to them
exact.py        floating-point results before they are rounded
"""

from functools import lru_cache

from workbench.sim.ptx.operations import bits, comparisons, conversions, floats, integers
from workbench.sim.ptx.operations.opcodes import DEFINITIONS, Opcode
from workbench.sim.ptx.operations.operation import Operation


@lru_cache(maxsize=4096)
def find_operation(opcode: str, results: int, sources: int) -> Operation | None:
    """The meaning of an opcode such as "fma.rn.f32" with so many operands, or None if it is not known."""
    parts = Opcode(opcode, results, sources)
    for definition in DEFINITIONS.get(parts.name, ()):
        if results in definition.results and definition.types.fullmatch(".".join(parts.types)):
            operation = definition.build(parts)
            if operation and not parts.unread and len(operation.operands) == sources + operation.reads_carry:
                return operation
            break
    return None
