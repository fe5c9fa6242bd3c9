"""The statements of Hopper's asynchronous units: bulk copies, their `mbarrier`s, and `wgmma`.

Each of these units works on while the thread that started it goes ahead, so each has its own way to wait.
An `mbarrier` is a uint64 in shared memory. Its phase ends once it has had all its arrivals and bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from workbench.ir.expressions import Element, Expr, Var
from workbench.ir.matrix_instructions import MatrixInstruction
from workbench.ir.statements import Access, Body, Stmt, Sync, Text
from workbench.shared_layouts import SWIZZLES


def strip_bytes(row_bytes: int) -> int:
    """The width of the strips of columns that a tile with such rows is swizzled in. 0 if none."""
    return next((width for width in SWIZZLES[:0:-1] if row_bytes % width == 0), 0)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Leader(Stmt):
    """A body that one thread runs for its whole block: the first, or that of a producer warp."""

    body: Body
    is_producer: bool = False

    body_fields = ("body",)

    def spell(self, text: Text) -> str:
        return f"with {'producer' if self.is_producer else 'first_thread'}():"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class BarrierStatement(Stmt):
    """The base of the statements on one `mbarrier`."""

    barrier: Element

    expression_fields: ClassVar[tuple[str, ...]] = ("barrier",)
    is_fence = True

    def memory_operands(self) -> tuple[Access, ...]:
        return (Access(self.barrier),)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class InitBarrier(BarrierStatement):
    """Sets up an `mbarrier`, each of whose phases needs so many arrivals."""

    arrivals: int

    def spell(self, text: Text) -> str:
        return f"init_barrier({text(self.barrier)}, arrivals={self.arrivals})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ExpectBytes(BarrierStatement):
    """The thread arrives, and makes the phase wait for bulk copies of `size` bytes in all."""

    size: int

    def spell(self, text: Text) -> str:
        return f"expect_bytes({text(self.barrier)}, {self.size})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WarpArrive(BarrierStatement):
    """The lanes of a warp meet, and make one arrival for them all."""

    waits_for = Sync.WARP

    def spell(self, text: Text) -> str:
        return f"warp_arrive({text(self.barrier)})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WaitBarrier(BarrierStatement):
    """Waits until the phase of this parity has ended. A new barrier counts as having ended an odd one."""

    parity: Expr

    expression_fields = ("barrier", "parity")
    waits_for = Sync.COPIES

    def spell(self, text: Text) -> str:
        return f"wait_barrier({text(self.barrier)}, parity={text(self.parity)})"


class TensorView(NamedTuple):
    """A slice or a reshape of a tensor. Its start and strides count elements, and the last is 1."""

    shape: tuple[Expr, ...]
    strides: tuple[int, ...] = ()  # none if it is the whole tensor as it lies
    start: int = 0


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TensorCopy(Stmt):
    """`cp.async.bulk.tensor`: one thread starts to copy a whole box between a tensor and a tile.

    The box starts at the tensor's `cell`, whose indices in the `view` are `origin`, and lies densely from
    `tile` on. With a `barrier` it is a load, which gives zeros beyond the view's edges and reports its bytes
    there. Without one it is a store, which leaves out what is beyond the edges.
    """

    tile: Element
    cell: Element
    view: TensorView
    origin: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int  # in bytes, or 0
    barrier: Element | None = None

    expression_fields = ("tile", "cell", "origin", "barrier")
    is_fence = True

    @property
    def size(self) -> int:
        """The bytes of the box."""
        return math.prod(self.box) * self.tile.dtype.itemsize

    def memory_operands(self) -> tuple[Access, ...]:
        loads = self.barrier is not None
        ends = Access(self.cell, self.box[-1], not loads), Access(self.tile, math.prod(self.box), loads)
        return ends if self.barrier is None else (*ends, Access(self.barrier))

    def spell(self, text: Text) -> str:
        cell = f"{self.cell.buffer.name}[{', '.join(map(text, self.origin))}]"
        if self.barrier is None:
            return f"bulk_store({cell}, {text(self.tile)}, box={self.box})"
        return f"bulk_load({text(self.tile)}, {cell}, {text(self.barrier)}, box={self.box})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WaitBulkStores(Stmt):
    """Waits until the bulk stores that this thread has started have read their tiles."""

    waits_for, is_fence = Sync.COPIES, True

    def spell(self, text: Text) -> str:
        return "wait_bulk_stores()"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class AsyncFence(Stmt):
    """`fence.proxy.async`: orders this thread's uses of shared memory before the asynchronous units'."""

    is_fence = True

    def spell(self, text: Text) -> str:
        return "async_fence()"


class MatrixLayout(NamedTuple):
    """How an operand of `wgmma` lies in shared memory, from its first element on. All are in bytes."""

    leading: int  # from one strip to the next
    stride: int  # from 8 rows of a strip to the next 8
    swizzle: int
    is_transposed: bool  # whether the tile's rows run along M or N, and not along K


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WarpgroupMultiply(Stmt):
    """`wgmma`: four warps start to add a @ b to their accumulators.

    `b` is a matrix in a shared tile, and `a` is that or the start of a lane's fragment. A schedule gives a
    matrix as its cell at the row, column and depth in `over`. `flatten_buffers` replaces that by its first
    cell and one of the `descriptors`.
    """

    instruction: MatrixInstruction
    accumulator: Element
    a: Element
    b: Element
    over: tuple[Var, ...] = ()
    descriptors: tuple[MatrixLayout, ...] = ()

    expression_fields = ("accumulator", "a", "b")
    waits_for, is_fence = Sync.WARP, True

    @property
    def matrices(self) -> tuple[Element, ...]:
        """The operands that are in shared memory."""
        return (self.b,) if self.a.buffer.scope == "local" else (self.a, self.b)

    def memory_operands(self) -> tuple[Access, ...]:
        mma, row = self.instruction, 1 if self.over else self.instruction.shape[2]
        total = Access(self.accumulator, mma.c.size)
        a = Access(self.a, row if len(self.matrices) == 2 else mma.a.size)
        return a, Access(self.b, row), total, total._replace(writes=True)

    def spell(self, text: Text) -> str:
        operands = ", ".join(map(text, (self.accumulator, self.a, self.b)))
        return f"warpgroup_multiply({operands}, shape={self.instruction.shape_name})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WarpgroupFence(Stmt):
    """`wgmma.fence`: hands the local buffers of these names over to the products that follow."""

    registers: tuple[str, ...]

    waits_for, is_fence = Sync.WARP, True

    def spell(self, text: Text) -> str:
        return f"warpgroup_fence({', '.join(self.registers)})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WarpgroupCommit(Stmt):
    """`wgmma.commit_group`: closes a group of the products that have been started."""

    waits_for, is_fence = Sync.WARP, True

    def spell(self, text: Text) -> str:
        return "warpgroup_commit()"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class WarpgroupWait(Stmt):
    """`wgmma.wait_group`: waits for all but the `pending` latest groups, and takes `registers` back."""

    pending: int
    registers: tuple[str, ...]

    waits_for, is_fence = Sync.WARP, True

    def spell(self, text: Text) -> str:
        return f"warpgroup_wait({', '.join([*self.registers, f'pending={self.pending}'])})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class SetRegisters(Stmt):
    """`setmaxnreg`: a warpgroup gives registers back to its block, or waits to take more, to have `count`."""

    count: int
    grows: bool

    waits_for, is_fence = Sync.WARP, True

    def spell(self, text: Text) -> str:
        return f"{'take' if self.grows else 'give_back'}_registers({self.count})"
