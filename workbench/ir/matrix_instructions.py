"""The tensor-core instructions, in one table for the schedule, the CUDA, the simulator and the cost model.

A warp holds each matrix in its 32 lanes' registers, and one lane's part is its fragment. The layouts follow
the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type" and "Warp-level matrix load
instruction: ldmatrix". They are plain arithmetic, so they work on NumPy arrays and on index expressions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from workbench.targets import WARP

MATRIX_ROW = 8  # `ldmatrix` loads square matrices with rows of this many 16-bit values
_PTX_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "f32"}


@dataclass(frozen=True)
class Fragment:
    """How one operand of an instruction is spread over a warp."""

    dtype: DType
    shape: tuple[int, int]  # of the whole matrix
    position: Callable[[Any, Any], tuple[Any, Any]]  # (lane, element of its fragment) -> (row, column)

    @property
    def size(self) -> int:
        """The elements that one lane holds."""
        return self.shape[0] * self.shape[1] // WARP


@dataclass(frozen=True)
class MatrixInstruction:
    """A warp-wide `c += a @ b`."""

    a: Fragment
    b: Fragment
    c: Fragment
    capability: int  # of the oldest architecture that has it

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its m, n and k: the rows and columns of the result, and the terms of each sum."""
        return *self.c.shape, self.a.shape[1]

    @property
    def flops(self) -> int:
        return 2 * self.c.size * WARP * self.shape[2]

    @property
    def shape_name(self) -> str:
        return "m{}n{}k{}".format(*self.shape)

    @property
    def ptx(self) -> str:
        types = (_PTX_TYPES[fragment.dtype] for fragment in (self.c, self.a, self.b, self.c))
        return f"mma.sync.aligned.{self.shape_name}.row.col.{'.'.join(types)}"


def _in_row_major_blocks(lane: Any, element: Any) -> tuple[Any, Any]:
    """An element's (row, column). A lane has 2 adjacent cells per 8 x 8 block; blocks go down, then right."""
    return lane // 4 + 8 * (element // 2 % 2), 2 * (lane % 4) + element % 2 + 8 * (element // 4)


def _in_column_major_blocks(lane: Any, element: Any) -> tuple[Any, Any]:
    """Like `_in_row_major_blocks`, but four lanes share a column of each block."""
    return 2 * (lane % 4) + element % 2 + 8 * (element // 2 % 2), lane // 4 + 8 * (element // 4)


MATRIX_INSTRUCTIONS = tuple(
    MatrixInstruction(
        a=Fragment(dtype, (16, 16), _in_row_major_blocks),
        b=Fragment(dtype, (16, 8), _in_column_major_blocks),
        c=Fragment(FLOAT32, (16, 8), _in_row_major_blocks),
        capability=80,
    )
    for dtype in (FLOAT16, BFLOAT16)
)


def matrix_instruction(dtype: DType, capability: int | None = None) -> MatrixInstruction | None:
    """The instruction that multiplies matrices of this type, if a GPU of this compute capability has one."""
    for instruction in MATRIX_INSTRUCTIONS:
        if instruction.a.dtype is dtype and (capability is None or capability >= instruction.capability):
            return instruction
    return None


def loaded_from(lane: Any, element: Any, transposed: bool) -> tuple[Any, Any]:
    """For `ldmatrix`: (the lane that supplies the address of the element's row, its column in that row)."""
    row, column = (_in_column_major_blocks if transposed else _in_row_major_blocks)(lane, element % 2)
    return MATRIX_ROW * (element // 2) + row, column
