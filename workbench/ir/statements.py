"""Statements. A body is a tuple of them, and every thread of a launch runs the same one."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

from workbench.errors import ProgramError
from workbench.ir.dtypes import BOOL, DType
from workbench.ir.expressions import Buffer, Call, Element, Expr, Operand, Var, const


class Stmt:
    __slots__ = ()
    __match_args__: tuple[str, ...] = ()
    # The fields that walks and rewrites look into. A variable that the statement declares is not among them.
    expression_fields: ClassVar[tuple[str, ...]] = ()
    body_fields: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        from workbench.ir.printing import body_text

        return body_text((self,))


Body = tuple[Stmt, ...]


class LoopKind(StrEnum):
    SERIAL = "serial"
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(Stmt):
    """`for var in range(start, stop)`, within the variable's own range. `axis` binds it to a GPU axis."""

    var: Var
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    axis: str | None = None

    expression_fields = ("start", "stop")
    body_fields = ("body",)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()

    expression_fields = ("condition",)
    body_fields = ("then", "otherwise")

    def __post_init__(self) -> None:
        if not isinstance(self.condition, Expr) or self.condition.dtype is not BOOL:
            fix = "compare with <, >= or a.equals(b); `==` only asks whether two expressions are the same"
            raise ProgramError("branch on", f"`{self.condition}`", "it is not a condition of the kernel", fix)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """Converts the value, which may be given as a number, to the target's type."""

    target: Element
    value: Expr

    expression_fields = ("target", "value")

    def __post_init__(self) -> None:
        if not isinstance(self.target, Element):
            fix = "store to a buffer's element, such as B[i], or B[()] where its shape is ()"
            raise ProgramError(
                "store to", f"`{getattr(self.target, 'name', self.target)}`", "it is no element", fix
            )
        if not isinstance(self.value, Expr) or self.value.dtype is not self.target.dtype:
            object.__setattr__(self, "value", _converted(self.value, self.target.dtype))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Let(Stmt):
    """Names a value for the rest of the body that it stands in."""

    var: Var
    value: Expr

    expression_fields = ("value",)

    def __post_init__(self) -> None:
        if not isinstance(self.value, Expr) or self.value.dtype is not self.var.dtype:
            object.__setattr__(self, "value", _converted(self.value, self.var.dtype))


@dataclass(frozen=True, slots=True)
class Layout:
    """How a tile lies in shared memory."""

    order: tuple[int, ...] | None = None  # its dimensions from slowest to fastest
    pad: int = 0  # unused elements after each row
    swizzle: int = 0  # if not 0, groups of this many elements change places from row to row


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Allocate(Stmt):
    """Declares a shared or local buffer for the rest of the body that it stands in.

    A schedule indexes a tile as it would the whole tensor, and vouches that the accesses stay in the window
    of `extents` from `origin`. `localize_buffers` and `flatten_buffers` use up the window and the layout.
    """

    buffer: Buffer
    origin: tuple[Expr, ...] | None = None
    extents: tuple[int, ...] | None = None
    layout: Layout = Layout()

    expression_fields = ("origin",)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Invoke(Stmt):
    """A leaf of a schedule's skeleton, which `replace_calls` turns into statements."""

    call: Call

    expression_fields = ("call",)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Cooperative(Stmt):
    """Work that all threads along `axes` share, even those that an outer bound loop leaves idle.

    No two of them write one cell in it. A `prefetch` fills a slot that nobody reads until a later barrier.
    """

    axes: tuple[str, ...]
    body: Body
    prefetch: bool = False

    body_fields = ("body",)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Barrier(Stmt):
    """Waits for every thread of the block."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class AllReduce(Stmt):
    """Combines the local `state` of the threads along `axes`, and leaves the result in all of them.

    It does so for each value of the variables in `over`. `identity` is what an idle thread contributes.
    """

    reducer: str
    state: tuple[Element, ...]
    identity: tuple[Expr, ...]
    axes: tuple[str, ...]
    over: tuple[Var, ...] = ()

    expression_fields = ("state", "identity")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Copy(Stmt):
    """Moves `lanes` consecutive elements in one access of at most 16 bytes, aligned to its own size.

    An `asynchronous` one (global to shared; 4, 8 or 16 bytes) lands by the WaitCopies that covers its group.
    """

    target: Element
    source: Element
    lanes: int
    asynchronous: bool = False

    expression_fields = ("target", "source")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class CommitCopies(Stmt):
    """Closes a group, perhaps empty, of this thread's asynchronous copies."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WaitCopies(Stmt):
    """Waits until at most the `pending` latest groups of this thread are still in flight."""

    pending: int
    tiles: tuple[str, ...] = ()  # the names of the buffers that those copies fill


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoadMatrix(Stmt):
    """`ldmatrix.m8n8`: a warp loads `count` 8 x 8 matrices of 16-bit values from shared memory.

    `source` is the row that this lane points at. The lane gets 2 * count local elements from `target` on.
    """

    target: Element
    source: Element
    count: int
    transposed: bool = False

    expression_fields = ("target", "source")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class MatrixMultiply(Stmt):
    """`mma.sync.m16n8k16.row.col`: a warp adds a @ b to the accumulator.

    Each operand is the first local element of a lane's fragment: 4 float32, and 8 and 4 16-bit floats.
    """

    accumulator: Element
    a: Element
    b: Element

    expression_fields = ("accumulator", "a", "b")


def as_body(given: Any) -> Body:
    """A statement, or tuples and lists of them, as one flat body."""
    if isinstance(given, Stmt):
        return (given,)
    if not isinstance(given, tuple | list):
        fix = "use statements such as ir.Store, ir.loop and ir.when; a rule returns () to delete one"
        raise ProgramError("put", f"`{given}` in a body", "it is not a statement", fix)
    body: list[Stmt] = []
    for each in given:
        body += (each,) if isinstance(each, Stmt) else as_body(each)
    return tuple(body)


def _converted(value: Operand, dtype: DType) -> Expr:
    return value.astype(dtype) if isinstance(value, Expr) else const(value, dtype)
