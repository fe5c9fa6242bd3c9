"""What a kernel's PTX shows of arithmetic in types narrower than float32."""

from workbench.ptx import Instruction
from workbench.runtime.verify.tolerances import NarrowArithmetic
from workbench.sim.ptx import PtxProgram

_NARROW = {"f16": "float16", "f16x2": "float16", "bf16": "bfloat16", "bf16x2": "bfloat16", "tf32": "tf32"}
_ADDING = ("add", "sub", "fma")


def narrow_arithmetic(program: PtxProgram) -> NarrowArithmetic:
    """Conversions alone do not count, since a kernel that only stores 16-bit results has them too."""
    multiplied, computed, summed = set[str](), set[str](), set[str]()
    for function in program.functions.values():
        flow, carried = function.flow, set[Instruction]()
        for loop in {loop for block in function.blocks for loop in block.loops}:
            carried |= flow.slice(flow.live[loop.header], set(loop.instructions))
        for one in function.steps:
            types = {_NARROW[modifier] for modifier in one.modifiers if modifier in _NARROW}
            if one.name == "mma" or (one.name == "wmma" and "mma" in one.modifiers):
                if "f32" not in one.modifiers:
                    summed |= types
                elif types or one.name == "wmma":
                    multiplied |= types or {"float16"}  # which wmma leaves unnamed
            elif one.name in ("atom", "red") or (one.name in _ADDING and one in carried):
                summed |= types
            elif one.name in (*_ADDING, "mul", "ex2", "tanh"):
                computed |= types
    return NarrowArithmetic(frozenset(multiplied), frozenset(computed), frozenset(summed))
