"""The tensor-core instructions, in one table for the schedule, the CUDA, the simulators and the cost model.

A warp holds each matrix in its 32 lanes' registers, and one lane's part is its fragment. The layouts follow
the PTX manual's "Matrix Fragments for mma" and "Warp-level matrix load instruction: ldmatrix". The manual
leaves those of `wmma` open, so they follow the machine code for sm_80. They are plain arithmetic, so they
work on NumPy arrays and on index expressions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from workbench.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from workbench.targets import WARP, WARPGROUP

MATRIX_ROW = 8  # `ldmatrix` loads square matrices with rows of this many 16-bit values
_REGISTER_BITS = 32
_DTYPES = {"f16": FLOAT16, "bf16": BFLOAT16, "tf32": FLOAT32, "f32": FLOAT32, "f64": FLOAT64}
_DTYPES |= {"s8": INT8, "u8": UINT8, "s32": INT32}
ELEMENT_BITS = {name: 8 * dtype.itemsize for name, dtype in _DTYPES.items()}
ELEMENT_BITS |= {"e4m3": 8, "e5m2": 8, "s4": 4, "u4": 4, "b1": 1}

Layout = Callable[[Any, Any], tuple[Any, Any]]  # (lane, element of its fragment) -> (row, column)


@dataclass(frozen=True, eq=False)
class Fragment:
    """How one operand of an instruction is spread over a warp."""

    type: str  # of its elements, as PTX names it
    shape: tuple[int, int]  # of the whole matrix
    position: Layout
    is_input: bool  # whether it is a or b, and not an accumulator
    matrices: int = 1  # that the warp holds. Their rows are numbered through.

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.type]

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.type]

    @property
    def size(self) -> int:
        """The elements that one lane holds."""
        return self.matrices * self.shape[0] * self.shape[1] // WARP

    @property
    def registers(self) -> int:
        return self.size // per_register(self.type)


@dataclass(frozen=True)
class MatrixInstruction:
    """A warp-wide `d = a @ b + c`."""

    d: Fragment
    a: Fragment
    b: Fragment
    c: Fragment
    capability: int  # of the oldest architecture that has it
    name: str = "mma"  # or "wmma", or "wgmma", of which these fragments are one warp's share

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its m, n and k: the rows and columns of the result, and the terms of each sum."""
        return *self.c.shape, self.a.shape[1]

    @property
    def flops(self) -> int:
        return 2 * self.c.size * WARP * self.shape[2]

    @property
    def work(self) -> float:
        """The FLOPs on 16-bit floats that take the tensor cores as long. Narrower types are quicker."""
        return self.flops * self.a.bits / 16

    @property
    def operand_text(self) -> str:
        return (
            "TF32"
            if self.a.type == "tf32"
            else " and ".join(dict.fromkeys((self.a.dtype.name, self.b.dtype.name)))
        )

    @property
    def shape_name(self) -> str:
        m, n, k = self.shape
        return f"m{m * self.warps}n{n}k{k}"

    @property
    def warps(self) -> int:
        """The warps that issue it together. Each has the next 16 rows."""
        return WARPGROUP // WARP if self.name == "wgmma" else 1

    @property
    def ptx(self) -> str:
        types = [fragment.type for fragment in (self.d, self.a, self.b, self.c)]
        if self.name == "wgmma":
            return f"wgmma.mma_async.sync.aligned.{self.shape_name}.{'.'.join(types[:3])}"
        return f"mma.sync.aligned.{self.shape_name}.row.col.{'.'.join(types)}"


def per_register(element_type: str) -> int:
    return max(_REGISTER_BITS // ELEMENT_BITS[element_type], 1)


# A matrix is made of blocks of 8 rows. Four lanes share a row of each block, with `run` adjacent cells each.
def _down_then_right(run: int, lane: Any, element: Any) -> tuple[Any, Any]:
    """The layout of a matrix that is two blocks high."""
    column = run * (lane % 4) + element % run + 4 * run * (element // (2 * run))
    return lane // 4 + 8 * (element // run % 2), column


def _right_then_down(run: int, columns: int, lane: Any, element: Any) -> tuple[Any, Any]:
    across = columns // (4 * run)
    column = run * (lane % 4) + element % run + 4 * run * (element // run % across)
    return lane // 4 + 8 * (element // (run * across)), column


def _in_panels(run: int, columns: int, lane: Any, element: Any) -> tuple[Any, Any]:
    """The layout of panels of 16 rows, one below the other."""
    panel, inner = divmod(element, 16 * columns // WARP)
    row, column = _down_then_right(run, lane, inner)
    return 16 * panel + row, column


def _by_rows(rows: int, columns: int, run: int) -> Layout:
    if rows == 16:
        return partial(_down_then_right, run)
    return partial(_right_then_down if rows == 8 else _in_panels, run, columns)


def _transposed(layout: Layout) -> Layout:
    return partial(
        _column_and_row, layout
    )  # a lambda would not pickle, and kernels go to the tuner's workers


def _column_and_row(layout: Layout, lane: Any, element: Any) -> tuple[Any, Any]:
    return layout(lane, element)[::-1]


def _in_quad_pairs(form: str, lane: Any, element: Any) -> tuple[Any, Any]:
    """The layouts of m8n8k4 on float16, in which lanes 4i to 4i + 3 and those 16 above them do product i."""
    matrix, own, upper = lane // 4 % 4, lane % 4, 4 * (lane // 16)
    row, column = {
        "a row": (own + upper, element),
        "a col": (element + upper, own),
        "b row": (own, element + upper),
        "b col": (element, own + upper),
        "c f16": (own + upper, element),
        "c f32": ((lane & 1) + (element & 2) + upper, (element & 5) + (lane & 2)),
    }[form]
    return matrix * (4 if form[0] == "b" else 8) + row, column


@cache
def _fragment(
    operand: str, shape: tuple[int, int, int], element_type: str, order: str, quads: bool
) -> Fragment:
    (m, n, k), run = shape, per_register(element_type)
    extents = {"a": (m, k), "b": (k, n), "c": (m, n)}[operand]
    if quads:
        layout: Layout = partial(_in_quad_pairs, f"{operand} {order or element_type}")
    elif operand == "a":
        layout = _by_rows(m, k, run)
    elif n == 32:  # the hardware computes the transposed product
        layout = _transposed(_by_rows(n, k, run) if operand == "b" else _by_rows(n, m, 2))
    else:
        layout = _transposed(partial(_right_then_down, run, k)) if operand == "b" else _by_rows(m, n, 2)
    return Fragment(element_type, extents, layout, operand != "c", 4 if quads else 1)


class _Family(NamedTuple):
    """Instructions that differ only in shape and in type. Each shape has its oldest compute capability."""

    inputs: tuple[str, ...]
    accumulators: tuple[str, ...]
    mma: dict[tuple[int, int, int], int]
    wmma: dict[tuple[int, int, int], int]


_WMMA_SHAPES = (16, 16, 16), (32, 8, 16), (8, 32, 16)
_FAMILIES = (
    _Family(
        ("f16",),
        ("f16", "f32"),
        {(8, 8, 4): 70, (16, 8, 8): 75, (16, 8, 16): 80},
        dict.fromkeys(_WMMA_SHAPES, 70),
    ),
    _Family(("bf16",), ("f32",), {(16, 8, 8): 80, (16, 8, 16): 80}, dict.fromkeys(_WMMA_SHAPES, 80)),
    _Family(("tf32",), ("f32",), {(16, 8, 4): 80, (16, 8, 8): 80}, {(16, 16, 8): 80}),
    _Family(
        ("f64",), ("f64",), {(8, 8, 4): 80, (16, 8, 4): 90, (16, 8, 8): 90, (16, 8, 16): 90}, {(8, 8, 4): 80}
    ),
    _Family(("e4m3", "e5m2"), ("f16", "f32"), {(16, 8, 16): 89, (16, 8, 32): 89}, {}),
    _Family(
        ("s8", "u8"),
        ("s32",),
        {(8, 8, 16): 75, (16, 8, 16): 80, (16, 8, 32): 80},
        dict.fromkeys(_WMMA_SHAPES, 72),
    ),
    _Family(("s4", "u4"), ("s32",), {(8, 8, 32): 75, (16, 8, 32): 80, (16, 8, 64): 80}, {(8, 8, 32): 75}),
    _Family(("b1",), ("s32",), {(8, 8, 128): 75, (16, 8, 128): 80, (16, 8, 256): 80}, {(8, 8, 128): 75}),
)


def find_matrix_instruction(
    name: str, shape: tuple[int, int, int], types: Sequence[str], orders: Sequence[str] = ("row", "col")
) -> MatrixInstruction | None:
    """The instruction with these types of d, a, b and c, and these orders of a and b, if there is one."""
    if name == "wgmma":
        return _warpgroup_instruction(shape, tuple(types))
    d, a, b, c = types
    quads = (name, shape, a) == ("mma", (8, 8, 4), "f16")
    if name == "mma" and not quads and tuple(orders) != ("row", "col"):
        return None
    for family in _FAMILIES:
        capability = (family.mma if name == "mma" else family.wmma).get(shape)
        if capability and {a, b} <= set(family.inputs) and {c, d} <= set(family.accumulators):
            operands = zip("cabc", types, ("", *orders, ""))
            of_d, of_a, of_b, of_c = (_fragment(x, shape, kind, order, quads) for x, kind, order in operands)
            return MatrixInstruction(of_d, of_a, of_b, of_c, capability, name)
    return None


@cache
def _warpgroup_instruction(shape: tuple[int, int, int], types: tuple[str, ...]) -> MatrixInstruction | None:
    """A `wgmma` is 64 rows high and 32 bytes deep. Its b, and perhaps its a, stay in shared memory."""
    (m, n, k), (d, a, b, c) = shape, types
    family = next((family for family in _FAMILIES if {a, b} <= set(family.inputs)), None)
    if not family or a in ("f64", "s4", "u4", "b1") or d != c or d not in family.accumulators:
        return None
    step = 16 if d == "s32" and n > 32 else 8
    if m != 64 or k * ELEMENT_BITS[a] != 256 or n not in range(step, 257, step):
        return None
    total = Fragment(d, (16, n), _by_rows(16, n, 2), False)
    of_a = Fragment(a, (16, k), _by_rows(16, k, per_register(a)), True)
    of_b = Fragment(b, (k, n), _transposed(partial(_right_then_down, per_register(b), k)), True)
    return MatrixInstruction(total, of_a, of_b, total, 90, "wgmma")


def find_wmma_fragment(operand: str, shape: tuple[int, int, int], element_type: str) -> Fragment | None:
    """What `wmma` loads for "a", "b" or "c", if it has this shape and type."""
    for family in _FAMILIES:
        if shape in family.wmma and element_type in (
            family.accumulators if operand == "c" else family.inputs
        ):
            return _fragment(operand, shape, element_type, "", False)
    return None


def _scheduled(a: str, b: str, total: str) -> MatrixInstruction:
    instruction = find_matrix_instruction("mma", (16, 8, 256 // ELEMENT_BITS[a]), (total, a, b, total))
    assert instruction
    return instruction


# Those that schedules use. Each is 32 bytes deep, so all take the same time, and the same registers.
MATRIX_INSTRUCTIONS = (
    *(_scheduled(x, x, "f32") for x in ("f16", "bf16", "tf32")),
    *(_scheduled(a, b, "s32") for a in ("s8", "u8") for b in ("s8", "u8")),
)
# The families that have passed on a real GPU, as data/ records. Only these may be a schedule's default.
PROVEN_INSTRUCTIONS = ("mma",)


@cache
def smaller_instruction(whole: MatrixInstruction) -> MatrixInstruction | None:
    """The `mma` of sm_75 of which several do the work of a later one, if there is such."""
    types = [part.type for part in (whole.d, whole.a, whole.b, whole.c)]
    m, n, k = whole.shape
    halves = (find_matrix_instruction("mma", (rows, n, k // 2), types) for rows in (m, m // 2))
    return next((half for half in halves if half and half.capability < whole.capability), None)


def oldest_capability(instruction: MatrixInstruction) -> int:
    """The first compute capability that can do an instruction's work on tensor cores."""
    return min(instruction.capability, (smaller_instruction(instruction) or instruction).capability)


def matrix_instruction(
    a: DType, capability: int | None = None, b: DType | None = None
) -> MatrixInstruction | None:
    """The instruction for operands that are stored as `a` and `b`, if a GPU of this capability can run it.

    For float32 it is that of TF32, which is right only for values that have been rounded to that.
    """
    for instruction in MATRIX_INSTRUCTIONS:
        if instruction.a.dtype is a and instruction.b.dtype is (b or a):
            return instruction if capability is None or capability >= oldest_capability(instruction) else None
    return None


def warpgroup_instruction(mma: MatrixInstruction, shape: tuple[int, int, int]) -> MatrixInstruction | None:
    """The `wgmma` of this shape that takes the same types as an `mma`, if there is one."""
    return find_matrix_instruction("wgmma", shape, [part.type for part in (mma.d, mma.a, mma.b, mma.c)])


def loaded_from(lane: Any, element: Any, is_transposed: bool, run: int = 2) -> tuple[Any, Any]:
    """For `ldmatrix`: (the lane that supplies the address of the element's row, its column in that row).

    A register holds `run` elements. Only 16-bit ones can be transposed.
    """
    row, column = _down_then_right(run, lane, element % run)[:: -1 if is_transposed else 1]
    return MATRIX_ROW * (element // run) + row, column
