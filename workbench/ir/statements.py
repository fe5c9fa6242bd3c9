"""Statements. A body is a tuple of them, and every thread of a launch runs the same one.

Each class declares what generic code needs: its expression and body fields, its effects and its text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import partial
from typing import Any, ClassVar, NamedTuple

from workbench.errors import ProgramError
from workbench.ir.dtypes import BOOL, DType
from workbench.ir.expressions import ZERO, Apply, Buffer, Call, Element, Expr, Operand, Role, Var, const
from workbench.ir.matrix_instructions import MatrixInstruction, matrix_instruction
from workbench.ir.printing import expression_text
from workbench.ir.reducers import Reducer

Text = Callable[[Expr], str]


class Access(NamedTuple):
    """A read or a write of `lanes` consecutive elements, from `element` on."""

    element: Element
    lanes: int = 1
    writes: bool = False


class Sync(IntEnum):
    """What a thread waits for at a statement, from the least to the most."""

    NOTHING = 0
    COPIES = 1  # its own asynchronous copies
    WARP = 2  # the other threads of its warp, which must all reach the statement
    BLOCK = 3  # likewise, the other threads of its block


class Stmt:
    """The base of statements."""

    __slots__ = ()
    __match_args__: tuple[str, ...] = ()
    # The fields that walks and rewrites look into. A variable that the statement declares is not among them.
    expression_fields: ClassVar[tuple[str, ...]] = ()
    body_fields: ClassVar[tuple[str, ...]] = ()
    waits_for: ClassVar[Sync] = Sync.NOTHING
    is_fence: ClassVar[bool] = False  # whether accesses must not move from one side of it to the other

    def memory_operands(self) -> tuple[Access, ...]:
        """The accesses to the elements that it takes by address, such as a store's target."""
        return ()

    def spell(self, text: Text) -> str:
        """Its line of Python-like text, without its bodies. `text` gives that of an expression."""
        return f"{type(self).__name__}(...)"

    def __repr__(self) -> str:
        return body_text((self,))


Body = tuple[Stmt, ...]


class LoopKind(StrEnum):
    """How a loop is to be compiled."""

    SERIAL = "serial"
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(Stmt):
    """`for var in range(start, stop)`, within the variable's own range. `axis` binds it to a GPU axis.

    A thread leaves the loop early if `until` holds before an iteration.
    """

    var: Var
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    axis: str | None = None
    until: Expr | None = None

    expression_fields = ("start", "stop", "until")
    body_fields = ("body",)

    def spell(self, text: Text) -> str:
        span = text(self.stop) if self.start is ZERO else f"{text(self.start)}, {text(self.stop)}"
        remark = self.axis if self.axis and self.var.role is not Role.GPU else self.kind.replace("serial", "")
        until = "" if self.until is None else f" until {text(self.until)}"
        return f"for {text(self.var)} in range({span}){until}:" + (f"  # {remark}" if remark else "")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    """Each thread runs `then` if its condition holds, and else `otherwise`."""

    condition: Expr
    then: Body
    otherwise: Body = ()

    expression_fields = ("condition",)
    body_fields = ("then", "otherwise")

    def __post_init__(self) -> None:
        if not isinstance(self.condition, Expr) or self.condition.dtype is not BOOL:
            fix = "compare with <, >= or a.equals(b); `==` only asks whether two expressions are the same"
            raise ProgramError("branch on", f"`{self.condition}`", "it is not a condition of the kernel", fix)

    def spell(self, text: Text) -> str:
        return f"if {text(self.condition)}:"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """`target = value`. The value, which may be given as a number, is converted to the target's type."""

    target: Element
    value: Expr

    expression_fields = ("target", "value")

    def __post_init__(self) -> None:
        if not isinstance(self.target, Element):
            culprit = f"`{getattr(self.target, 'name', self.target)}`"
            fix = "store to a buffer's element, such as B[i], or B[()] where its shape is ()"
            raise ProgramError("store to", culprit, "it is no element", fix)
        if not isinstance(self.value, Expr) or self.value.dtype is not self.target.dtype:
            object.__setattr__(self, "value", _converted(self.value, self.target.dtype))

    def memory_operands(self) -> tuple[Access, ...]:
        return (Access(self.target, 1, True),)

    def spell(self, text: Text) -> str:
        match self.value:
            case Apply("add", (first, rest)) if first is self.target:
                return f"{text(self.target)} += {text(rest)}"
        return f"{text(self.target)} = {text(self.value)}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Atomic(Stmt):
    """Combines `value` into `target` in one step, so other threads may update it too, in any order.

    `op` is "add", "max", "min" or "set". Threads that set one cell must give it the same value.
    """

    op: str
    target: Element
    value: Expr

    expression_fields = ("target", "value")

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", _converted(self.value, self.target.dtype))

    def memory_operands(self) -> tuple[Access, ...]:
        return (Access(self.target, 1, True),)

    def spell(self, text: Text) -> str:
        return f"atomic_{self.op}({text(self.target)}, {text(self.value)})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Let(Stmt):
    """Binds a variable to a value for the rest of the enclosing body."""

    var: Var
    value: Expr

    expression_fields = ("value",)

    def __post_init__(self) -> None:
        if not isinstance(self.value, Expr) or self.value.dtype is not self.var.dtype:
            object.__setattr__(self, "value", _converted(self.value, self.var.dtype))

    def spell(self, text: Text) -> str:
        return f"{self.var.name} = {text(self.value)}"


@dataclass(frozen=True, slots=True)
class Layout:
    """A tile's layout in shared memory."""

    order: tuple[int, ...] | None = None  # its dimensions from slowest to fastest
    pad: int = 0  # unused elements after each row
    swizzle: int = 0  # if not 0, groups of this many elements are XOR-swizzled by row


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Allocate(Stmt):
    """Declares a shared or local buffer for the rest of the enclosing body.

    A schedule indexes a tile as it would the whole tensor, and guarantees that accesses stay in the window
    of `extents` from `origin`. `localize_buffers` applies the window, and `flatten_buffers` the layout.
    """

    buffer: Buffer
    origin: tuple[Expr, ...] | None = None
    extents: tuple[int, ...] | None = None
    layout: Layout = Layout()

    expression_fields = ("origin",)

    def spell(self, text: Text) -> str:
        name, scope = self.buffer.name, self.buffer.scope
        if not (self.origin and self.extents):
            return f"{name} = {scope}({self.buffer.type_text})"
        starts = ", ".join(map(text, self.origin))
        return f"{name} = {scope}({self.buffer.dtype}{list(self.extents)})  # from [{starts}]"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Invoke(Stmt):
    """A call as a statement, at a leaf of a schedule's loop nest. `replace_calls` inlines it."""

    call: Call

    expression_fields = ("call",)

    def spell(self, text: Text) -> str:
        return text(self.call)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Cooperative(Stmt):
    """A body that all threads along `axes` run together, even those that an outer bound loop leaves idle.

    It is used to fill shared tiles. No two threads write the same element in it. With `prefetch`, it fills
    a buffer of a software pipeline, which no thread reads before a later barrier.
    """

    axes: tuple[str, ...]
    body: Body
    prefetch: bool = False

    body_fields = ("body",)

    def spell(self, text: Text) -> str:
        return f"with {'prefetch' if self.prefetch else 'together'}({', '.join(self.axes)}):"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Barrier(Stmt):
    """`__syncthreads()`: waits for every thread of the block, or for its first `threads` if that is not 0."""

    threads: int = 0

    waits_for, is_fence = Sync.BLOCK, True

    def spell(self, text: Text) -> str:
        return f"barrier({f'threads={self.threads}' if self.threads else ''})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class AllReduce(Stmt):
    """Combines the local `state` of the threads along `axes`, and leaves the result in all of them.

    It does so for each value of the variables in `over`.
    """

    reducer: Reducer
    state: tuple[Element, ...]
    axes: tuple[str, ...]
    over: tuple[Var, ...] = ()

    expression_fields: ClassVar[tuple[str, ...]] = ("state",)
    waits_for = Sync.BLOCK

    def memory_operands(self) -> tuple[Access, ...]:
        return tuple([Access(cell, 1, writes) for writes in (False, True) for cell in self.state])

    def spell(self, text: Text) -> str:
        loops = "".join(f" for {var.name} in range({var.stop})" for var in self.over)
        return f"all_reduce({', '.join([self.reducer.name, *map(text, self.state), *self.axes])}){loops}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class AllScan(AllReduce):
    """An AllReduce in the order of the threads, which also gives each what those before it make: `prefix`."""

    prefix: tuple[Element, ...] = ()

    expression_fields = ("state", "prefix")

    def memory_operands(self) -> tuple[Access, ...]:
        return (*AllReduce.memory_operands(self), *(Access(cell, 1, True) for cell in self.prefix))

    def spell(self, text: Text) -> str:
        call = AllReduce.spell(self, text).replace("reduce", "scan", 1)
        return f"{', '.join(map(text, self.prefix))} = {call}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LookBack(Stmt):
    """A scan across blocks: publishes this `tile`'s `total`, and stores in `prefix` that of the tiles before.

    `width` neighbouring threads do it together. `status` is this tile's first word in an array that starts
    as zeros, and the earlier tiles' words stand just before. That array's element 0 counts the blocks that
    have started. Blocks take their ids from it, so one waits only for blocks that are already running.
    """

    reducer: Reducer
    total: tuple[Element, ...]
    prefix: tuple[Element, ...]
    status: Element
    tile: Expr
    thread: Expr  # its number in the block
    width: int

    expression_fields = ("total", "prefix", "status", "tile", "thread")
    waits_for, is_fence = Sync.WARP, True

    @staticmethod
    def words(reducer: Reducer) -> int:
        """The words of status for a tile. Each holds 4 bytes of its state, which is laid out as in C."""
        end, sizes = 0, [part.dtype.itemsize for part in reducer.old]
        for size in sizes:
            end += -end % size + size  # each part starts at a multiple of its size
        end += -end % max(*sizes, 4)
        return end // 4

    def memory_operands(self) -> tuple[Access, ...]:
        return (*map(Access, self.total), *(Access(cell, 1, True) for cell in (*self.prefix, self.status)))

    def spell(self, text: Text) -> str:
        prefix, total = (", ".join(map(text, cells)) for cells in (self.prefix, self.total))
        return f"{prefix} = look_back({self.reducer.name}, {total}, {text(self.status)}, width={self.width})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Copy(Stmt):
    """Moves `lanes` consecutive elements in one access of at most 16 bytes, aligned to its own size.

    An `asynchronous` one (global to shared; 4, 8 or 16 bytes) is complete after the WaitCopies for its group.
    """

    target: Element
    source: Element
    lanes: int
    asynchronous: bool = False

    expression_fields = ("target", "source")

    def memory_operands(self) -> tuple[Access, ...]:
        return Access(self.source, self.lanes), Access(self.target, self.lanes, True)

    def spell(self, text: Text) -> str:
        name = "copy_async" if self.asynchronous else "copy"
        return f"{name}({text(self.target)}, {text(self.source)}, lanes={self.lanes})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class CommitCopies(Stmt):
    """`cp.async.commit_group`: closes a group, perhaps empty, of this thread's asynchronous copies."""

    is_fence = True

    def spell(self, text: Text) -> str:
        return "commit_copies()"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WaitCopies(Stmt):
    """Waits until at most the `pending` latest groups of this thread are still in flight."""

    pending: int
    tiles: tuple[str, ...] = ()  # the names of the buffers that those copies fill

    waits_for, is_fence = Sync.COPIES, True

    def spell(self, text: Text) -> str:
        return f"wait_copies(pending={self.pending})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoadMatrix(Stmt):
    """`ldmatrix.m8n8`: a warp loads `count` matrices of 8 rows of 16 bytes from shared memory.

    `source` is the row that this lane points at. The lane gets 4 bytes of each, from `target` on.
    """

    target: Element
    source: Element
    count: int
    transposed: bool = False

    expression_fields = ("target", "source")
    waits_for = Sync.WARP

    def memory_operands(self) -> tuple[Access, ...]:
        run = 4 // self.source.dtype.itemsize
        return Access(self.source, 4 * run), Access(self.target, run * self.count, True)

    def spell(self, text: Text) -> str:
        options = f"count={self.count}, transposed={self.transposed}"
        return f"load_matrix({text(self.target)}, {text(self.source)}, {options})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class MatrixMultiply(Stmt):
    """`mma.sync`: a warp adds a @ b to the accumulator. Each operand is the start of a lane's fragment."""

    accumulator: Element
    a: Element
    b: Element

    expression_fields = ("accumulator", "a", "b")
    waits_for = Sync.WARP

    @property
    def instruction(self) -> MatrixInstruction:
        if instruction := matrix_instruction(self.a.dtype, b=self.b.dtype):
            return instruction
        reason = "no tensor-core instruction takes that type"
        raise ProgramError(
            "multiply", f"fragments of {self.a.dtype}", reason, "use a 16-bit float, int8 or TF32"
        )

    def memory_operands(self) -> tuple[Access, ...]:
        mma = self.instruction
        total = Access(self.accumulator, mma.c.size)
        return Access(self.a, mma.a.size), Access(self.b, mma.b.size), total, total._replace(writes=True)

    def spell(self, text: Text) -> str:
        return f"matrix_multiply({text(self.accumulator)}, {text(self.a)}, {text(self.b)})"


def as_body(given: Any) -> Body:
    """A statement, or tuples and lists of them, as one flat body."""
    if isinstance(given, Stmt):
        return (given,)
    if not isinstance(given, (tuple, list)):
        fix = "use statements such as ir.Store, ir.loop and ir.when; a rule returns () to delete one"
        raise ProgramError("put", f"`{given}` in a body", "it is not a statement", fix)
    for part in given:
        if not isinstance(part, Stmt):
            return tuple([statement for inner in given for statement in as_body(inner)])
    return tuple(given)


def _converted(value: Operand, dtype: DType) -> Expr:
    return value.astype(dtype) if isinstance(value, Expr) else const(value, dtype)


def body_text(body: Body) -> str:
    """A body as Python-like text."""
    return "\n".join(_lines(body, {}))


def _lines(body: Body, names: Mapping[Var, str]) -> Iterator[str]:
    """The lines of a body. `names` has the enclosing loops' variables; a shadowing one shows its owner."""
    for statement in body:
        if isinstance(statement, Cooperative) and not statement.axes:
            yield from _lines(statement.body, names)
            continue
        inside = names
        if isinstance(statement, For):
            var = statement.var
            hides = any(other is not var and other.name == var.name for other in names)
            inside = {**names, var: f"{var.owner}.{var.name}" if hides and var.owner else var.name}
        yield statement.spell(partial(expression_text, names=inside))
        for field in statement.body_fields:
            lines = [f"    {line}" for line in _lines(getattr(statement, field), inside)]
            if field != "otherwise":
                yield from lines or ["    pass"]
            elif lines:
                yield from ["else:", *lines]
