"""The instructions that only compute registers from registers."""

from workbench.sim.ptx.operations.operation import Operation


def find_operation(opcode: str, results: int, sources: int) -> Operation | None:
    """The meaning of an opcode such as "fma.rn.f32" with so many operands, or None if it is not known."""
    return None
