"""The primitives as a schedule's methods, and the record of the steps taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from workbench.errors import ScheduleError
from workbench.frontend import Graph
from workbench.ir import Const, Expr, LoopKind
from workbench.schedule.lowering.skeleton import outline
from workbench.schedule.primitives import loops as loop_steps
from workbench.schedule.primitives import placement
from workbench.schedule.primitives.align import align
from workbench.schedule.primitives.balance import balance
from workbench.schedule.primitives.factor import factor
from workbench.schedule.primitives.narrow import narrow
from workbench.schedule.primitives.online import online
from workbench.schedule.primitives.precompute import precompute
from workbench.schedule.primitives.remap import remap
from workbench.schedule.primitives.repack import repack
from workbench.schedule.primitives.scatter import scatter
from workbench.schedule.primitives.simplify import simplify_sums
from workbench.schedule.primitives.stack import stack
from workbench.schedule.primitives.tournament import tournament
from workbench.schedule.state import State
from workbench.schedule.steps import MAX_STEPS, Step, from_json, recorded, to_json, to_python


@dataclass(frozen=True, slots=True)
class LoopInfo:
    """One loop of a schedule, as `Schedule.loops` shows it."""

    tensor: str
    label: str
    extent: int | Expr  # over the whole tensor; compute_at may shrink it
    is_reduction: bool
    kind: LoopKind
    axis: str | None

    @property
    def name(self) -> str:
        return f"{self.tensor}.{self.label}"


class BaseSchedule:
    """The users' `Schedule` without `build`, so that it needs no runtime.

    It is immutable: every primitive returns a new one. A loop is named "i", or "M.i" to say which tensor's.
    """

    notes: tuple[str, ...] = ()  # of a default schedule: which templates were chosen, and why

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state = State.plain(graph)
        self.steps: tuple[Step, ...] = ()

    @property
    def loops(self) -> tuple[LoopInfo, ...]:
        """Every loop, tensor by tensor and outermost first."""
        loops = []
        for nest in self.state.nests.values():
            for loop in nest.loops:
                extent = nest.extents[loop.key]
                size = extent.value if isinstance(extent, Const) else extent
                loops.append(LoopInfo(nest.name, loop.name, size, loop.is_reduction, loop.kind, loop.axis))
        return tuple(loops)

    def with_step(self, step: Step, state: State) -> Self:
        """A copy that has taken one more step, which led to `state`."""
        if len(self.steps) >= MAX_STEPS:
            reason = f"a schedule may have {MAX_STEPS} steps"
            raise ScheduleError("add", f"a {step.name} step", reason, "use fewer")
        schedule = object.__new__(type(self))
        schedule.graph, schedule.state, schedule.steps = self.graph, state, (*self.steps, step)
        return schedule

    @recorded
    def split(self, loop: str, factor: int, into: Sequence[str] | None = None) -> State:
        """Split a loop in two. `factor` is the inner extent, and a remainder is guarded."""
        return loop_steps.split(self.state, loop, factor, into)

    @recorded
    def fuse(self, *loops: str, into: str | None = None) -> State:
        """Fuse several directly nested loops into one."""
        return loop_steps.fuse(self.state, loops, into)

    @recorded
    def reorder(self, *loops: str) -> State:
        """Permute these loops into the given order. All other loops keep their positions."""
        return loop_steps.reorder(self.state, loops)

    @recorded
    def remap(self, mapping: str, tensor: str | None = None) -> State:
        """Run the iterations in the order of an ISL map, such as "{ [i, j] -> [i + j, j] }"."""
        return remap(self.state, mapping, tensor)

    @recorded
    def align(self, loop: str, tensor: str) -> State:
        """Start a loop at the 32-byte boundary before its row of a tensor, to align its vectors."""
        return align(self.state, loop, tensor)

    @recorded
    def unroll(self, loop: str) -> State:
        """Have the CUDA compiler write out every iteration."""
        return loop_steps.mark(self.state, "unroll", loop, LoopKind.UNROLLED)

    @recorded
    def vectorize(self, loop: str) -> State:
        """Move this loop's contiguous elements in wide loads and stores."""
        return loop_steps.mark(self.state, "vectorize", loop, LoopKind.VECTORIZED)

    @recorded
    def bind(self, loop: str, axis: str) -> State:
        """Spread a loop over a GPU axis. On a reduction loop, the threads or blocks combine their results."""
        return loop_steps.bind(self.state, loop, axis)

    @recorded
    def grid_stride(self, loop: str, blocks: int, threads: int, into: Sequence[str] | None = None) -> State:
        """Step through a loop with a grid of a fixed size. `into` names the loops (step, block, thread)."""
        return loop_steps.grid_stride(self.state, loop, blocks, threads, into)

    @recorded
    def raster(self, rows: str, columns: str, band: int, into: str | None = None) -> State:
        """Fuse two loops over tiles, to run down each column of a `band` of rows before the next column."""
        return loop_steps.raster(self.state, (rows, columns), band, into)

    @recorded
    def persistent(self, loop: str, blocks: int, into: Sequence[str] | None = None) -> State:
        """Have a fixed number of blocks take turns at a loop. `into` names the loops (wave, block)."""
        return loop_steps.persistent(self.state, loop, blocks, into)

    @recorded
    def tensorize(self, rows: str, columns: str, depth: str, *, instruction: str = "mma") -> State:
        """Run the innermost three loops on tensor cores.

        For "mma" they are 16, 8 or 16, and 32 bytes long, and threadIdx.x is the lane. For "wgmma" they are
        64, up to 256, and 32 bytes long, and threadIdx.x counts the 128 threads of a warpgroup.
        """
        return loop_steps.tensorize(self.state, (rows, columns, depth), instruction)

    @recorded
    def specialize(self, tensor: str | None = None) -> State:
        """Add a producer warp to each block of a tensor's launch, which does nothing but start bulk loads."""
        return loop_steps.specialize(self.state, tensor)

    @recorded
    def min_blocks(self, count: int, tensor: str | None = None) -> State:
        """Have the CUDA compiler use few enough registers for `count` blocks to share a multiprocessor."""
        return loop_steps.min_blocks(self.state, count, tensor)

    @recorded
    def stage(
        self,
        tensor: str,
        scope: str,
        at: str,
        *,
        pad: int = 0,
        swizzle: bool | int = False,
        layout: Sequence[int] | None = None,
        width: int | None = None,
        buffers: int = 1,
        bulk: bool = False,
    ) -> State:
        """Keep the part of a tensor that one iteration of `at` touches in "shared" or "local" memory.

        `pad` adds unused elements to each row, `swizzle` shuffles each row's groups of that many elements
        (True: 16 bytes), and `layout` orders the dimensions. `width` is the elements in one load, by default
        the most that fit. With 2 or more `buffers`, later tiles are copied while this one is in use.
        With `bulk`, one thread starts a copy of the whole tile, on sm_90 or later.
        """
        return placement.stage(self.state, tensor, scope, at, pad, swizzle, layout, width, buffers, bulk)

    @recorded
    def alias(self, tensor: str, name: str, read: int = 1, reader: str | None = None) -> State:
        """Name one of several reads of a tensor, counted from 0, so that it can be staged by itself."""
        return placement.alias(self.state, tensor, name, read, reader)

    @recorded
    def compute_at(self, tensor: str, loop: str, *, keep: bool = False) -> State:
        """Compute the part of a tensor that one iteration of a consumer's loop needs, inside that loop.

        With `keep`, it is also written whole, so that later launches can read it.
        """
        return placement.compute_at(self.state, tensor, loop, keep)

    @recorded
    def duplicate(self, tensor: str, name: str, reader: str | None = None) -> State:
        """Give one reader a copy of a computed tensor, with the same loops, to place by itself."""
        return placement.duplicate(self.state, tensor, name, reader)

    @recorded
    def inline(self, tensor: str) -> State:
        """Compute a tensor's elements where they are read. A reduction's loops go to its consumers."""
        return placement.inline(self.state, tensor)

    @recorded
    def precompute(self, name: str, *loops: str, part: int = 0, rounded: bool = False) -> State:
        """Make the part of a formula that depends only on these loops a tensor, with a dimension for each.

        `part` counts from 0 if there are several. `rounded` stores an operand in its 16-bit NumPy type.
        After an `inline` of a reduction, the part is that reduction.
        """
        return precompute(self.state, name, loops, part, rounded)

    @recorded
    def repack(
        self,
        tensor: str,
        name: str,
        order: Sequence[int],
        *,
        reader: str | None = None,
        rounded: bool = False,
    ) -> State:
        """Give a reader a copy of a tensor whose dimensions are in this order, slowest first.

        `rounded` stores a contraction's operand in its 16-bit NumPy type.
        """
        return repack(self.state, tensor, name, order, reader, rounded)

    @recorded
    def narrow(self, tensor: str) -> State:
        """Store a tensor in its 16-bit NumPy type, if all its reads are operands of contractions."""
        return narrow(self.state, tensor)

    @recorded
    def simplify(self, tensor: str | None = None) -> State:
        """Move factors and conditions that no term changes out of a tensor's sums, and group the others."""
        return simplify_sums(self.state, tensor)

    @recorded
    def online(self, tensor: str, *, shifted: bool = True) -> State:
        """Compute a sum of `exp(x - max(x))` or of `(x - mean(x)) ** 2` without a first pass over its row.

        A division by the sum of the exponentials joins the same pass, as in `softmax(S) @ V`.
        A `shifted` variance measures from the row's first element, so each thread must be able to read that.
        """
        return online(self.state, tensor, shifted)

    @recorded
    def stack(self, *tensors: str, into: str | None = None) -> State:
        """Make reductions of one shape the rows of a new tensor, so that one set of loops computes them."""
        return stack(self.state, tensors, into)

    @recorded
    def scatter(self, tensor: str, way: str, *, at: str | None = None, copies: int = 1) -> State:
        """Make a scatter's updates by "atomic" instructions, by a plain "store", or in "shared" memory first.

        Each iteration of `at` then has its own `copies` of the cells, and adds them to the tensor at its end.
        """
        return scatter(self.state, tensor, way, at, copies)

    @recorded
    def tournament(self, tensor: str, fan: int, *, into: str | None = None) -> State:
        """Find a `top_k` in rounds: rank groups by their largest values, and split the best `fan` ways."""
        return tournament(self.state, tensor, fan, into)

    @recorded
    def factor(self, *tensors: str, size: int, into: str | None = None) -> State:
        """Reduce runs of `size` terms in a new tensor, and leave these tensors to combine the runs."""
        return factor(self.state, tensors, size, into)

    @recorded
    def balance(self, tensor: str, size: int, *, into: str | None = None) -> State:
        """Reduce the runs of `size` terms that lie inside a long ragged row in a new tensor, in parallel."""
        return balance(self.state, tensor, size, into)

    @recorded
    def layout(self, tensor: str, order: Sequence[int]) -> State:
        """Read an input in place that is stored with its dimensions in this order, slowest first."""
        return placement.layout(self.state, tensor, order)

    def with_notes(self, notes: Sequence[str]) -> Self:
        """A copy that says why it has these steps. A further step drops the notes."""
        schedule = self.copy_of(self)
        schedule.notes = tuple(notes)
        return schedule

    @classmethod
    def copy_of(cls, other: "BaseSchedule") -> Self:
        schedule = object.__new__(cls)
        vars(schedule).update(vars(other))
        return schedule

    def to_python(self) -> str:
        """The steps as an expression on a schedule `s`."""
        return to_python(self.steps)

    def to_json(self) -> str:
        return to_json(self.steps)

    def apply(self, saved: Any) -> Self:
        """Apply the steps that `to_json` saved, and return the new schedule."""
        return reduce(lambda schedule, step: step.take(schedule), from_json(saved), self)

    def __repr__(self) -> str:
        return outline(self.state)
