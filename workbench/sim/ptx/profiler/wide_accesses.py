"""Which neighbouring accesses of shared memory ptxas joins into one wide access.

It does so where it can prove the alignment, which it knows for shared variables and never for pointer
arguments. PTX does not show the result, since ptxas runs after it.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from workbench.ptx import Instruction
from workbench.ptx.syntax import Identifier, Immediate, MemoryOperand, Operand, Register
from workbench.sim.ptx.instructions.memory import access_shape
from workbench.sim.ptx.program import DecodedFunction
from workbench.targets import WIDEST_ACCESS

Residue = tuple[int, int]  # (m, r): a value is r modulo m, which is a power of two
_UNKNOWN: Residue = (1, 0)


class WideAccess(NamedTuple):
    offset: int  # from the base register
    width: int
    members: int  # the instructions that it replaces


def _product(a: Residue, b: Residue) -> Residue:
    return gcd(a[0] * b[0], a[0] * b[1], a[1] * b[0], WIDEST_ACCESS), a[1] * b[1]


def _residues(decoded: DecodedFunction) -> dict[str, Residue]:
    """What is known of each register's lowest bits, wherever it is read."""
    known: dict[str, Residue] = {}

    def of(operand: Operand) -> Residue | None:
        match operand:
            case Immediate(int(value)) | Identifier(_, value):
                return WIDEST_ACCESS, value % WIDEST_ACCESS
            case Register(name) if name in decoded.flow.definitions:
                return known.get(name)
        return _UNKNOWN

    def result(one: Instruction) -> Residue | None:
        if (
            len(decoded.flow.writes[one]) != 1
            or "hi" in one.modifiers
            or "f" in [m[0] for m in one.modifiers]
        ):
            return _UNKNOWN
        if len(sources := [r for operand in one.operands[1:] if (r := of(operand))]) < len(one.operands) - 1:
            return None
        match one.name, sources, one.operands[-1]:
            case "mov" | "cvt" | "cvta", [a], _:
                return a
            case "add" | "sub", [a, b], _:
                return min(a[0], b[0]), a[1] + (b[1] if one.name == "add" else -b[1])
            case "mul", [a, b], _:
                return _product(a, b)
            case "mad", [a, b, c], _:
                return min(_product(a, b)[0], c[0]), a[1] * b[1] + c[1]
            case "shl", [a, _], Immediate(int(bits)):
                return _product(a, (WIDEST_ACCESS, 2 ** min(bits, 8)))
            case "and", [a, b], _:
                return max(gcd(*a), gcd(*b)), 0
            case "or" | "xor", [a, b], _:
                return min(a[0], b[0]), a[1] | b[1] if one.name == "or" else a[1] ^ b[1]
            case "selp", [a, b, _], _:
                return gcd(a[0], b[0], a[1] - b[1]), a[1]
        return _UNKNOWN

    has_changed = True
    while has_changed:
        has_changed = False
        for one, names in decoded.flow.writes.items():
            for name in names if (new := result(one)) else ():
                assert new
                old = known.get(name, new)
                modulus = gcd(new[0], old[0], new[1] - old[1])
                has_changed |= known.get(name) != (modulus, old[1] % modulus)
                known[name] = modulus, old[1] % modulus
    return known


def _neighbours(decoded: DecodedFunction) -> Iterator[tuple[Operand, dict[int, Instruction]]]:
    """Accesses of one kind from one base address with nothing to order them, each by its offset."""
    for block in decoded.blocks:
        runs: dict[tuple[Operand, str, Register | None], dict[int, Instruction]] = defaultdict(dict)
        for one in block.instructions:
            is_shared = one.name in ("ld", "st", "atom", "red") and "shared" in one.modifiers
            written = {Register(name) for name in decoded.flow.writes[one]}
            for key in [k for k in runs if k[0] in written or (is_shared and k[1][:2] != one.name)]:
                yield key[0], runs.pop(key)
            if is_shared and one.name in ("ld", "st") and "volatile" not in one.modifiers:
                place = next(operand for operand in one.operands if isinstance(operand, MemoryOperand))
                runs[place.base, one.opcode, one.guard][place.offset] = one
        yield from ((key[0], run) for key, run in runs.items())


def wide_accesses(decoded: DecodedFunction) -> dict[Instruction, WideAccess]:
    """The wide access of which each joined instruction becomes a part."""
    runs = [(base, run) for base, run in _neighbours(decoded) if len(run) > 1]
    residues, joined = _residues(decoded) if runs else {}, dict[Instruction, WideAccess]()
    for base, run in runs:
        modulus, start = (
            residues.get(base.name, _UNKNOWN) if isinstance(base, Register) else (WIDEST_ACCESS, 0)
        )
        if not (shape := access_shape(next(iter(run.values())))):
            continue
        size = shape.size * shape.elements
        for width in (width for width in (16, 8, 4) if size < width <= modulus):
            for first in [offset for offset in run if (start + offset) % width == 0]:
                if all(offset in run for offset in range(first, first + width, size)):
                    wide = WideAccess(first, width, width // size)
                    joined |= {run.pop(offset): wide for offset in range(first, first + width, size)}
    return joined
