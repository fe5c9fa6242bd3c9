"""An IR function with concrete sizes: its grid, its block, and the variables' ranges at each statement."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ArgumentError, KernelError
from workbench.ir import Buffer, Element, Expr, Function, Role, Stmt, Var
from workbench.passes import check_limits
from workbench.shared_layouts import TensorMap
from workbench.sim.lanes import LaunchShape, Value
from workbench.sim.ranges import Ranges, Terms, add_terms, range_of, range_of_terms, terms_of
from workbench.sim.sanitizer.allocation import Allocation
from workbench.targets import GPU_AXES

Functions = Function | Sequence[Function]
_LONGEST_INDEX = 400  # nodes; a longer definition is not put into the indices that use it
_UNKNOWN_TRIPS = 2**62
_tensor_map = lru_cache(maxsize=64)(TensorMap.of_array)
# The statements that the interpreters run. Any other is refused, so none is ever passed over.
_ASYNCHRONOUS = (
    *(ir.InitBarrier, ir.ExpectBytes, ir.WarpArrive, ir.WaitBarrier, ir.TensorCopy, ir.WaitBulkStores),
    *(ir.WarpgroupFence, ir.WarpgroupMultiply, ir.WarpgroupCommit, ir.WarpgroupWait),
    *(ir.AsyncFence, ir.SetRegisters),
)
_RUNNABLE = (
    *_ASYNCHRONOUS,
    *(ir.Store, ir.Let, ir.For, ir.If, ir.Cooperative, ir.Allocate, ir.Barrier),
    *(ir.Copy, ir.CommitCopies, ir.WaitCopies, ir.LoadMatrix, ir.MatrixMultiply, ir.Atomic, ir.LookBack),
)


@dataclass(eq=False)
class Site:
    """One occurrence of a statement, with the loops around it and its variables' ranges."""

    statement: Stmt
    number: int
    around: tuple[Site, ...]  # the loops and conditions that it stands in, outermost first
    ranges: Ranges
    definitions: Mapping[Var, Expr]  # of named indices and sizes, in terms of loop variables and GPU ids
    bodies: list[list[Site]] = field(default_factory=list)
    trips: int = 1  # of a loop, at most
    cache: dict[Any, Any] = field(default_factory=dict)  # what analyses have worked out for it

    @property
    def loop_variable(self) -> Var | None:
        """The counter, if this is a loop that each thread runs by itself."""
        if isinstance(self.statement, ir.For) and self.statement.var.role is not Role.GPU:
            return self.statement.var
        return None

    @property
    def until(self) -> Expr | None:
        """The condition that ends it early, if it is such a loop."""
        return self.statement.until if isinstance(self.statement, ir.For) else None

    @cached_property
    def has_bounds_from_data(self) -> bool:
        """Whether it is a loop whose `trips` may be far more than it makes."""
        if not isinstance(loop := self.statement, ir.For):
            return False
        ends = [self.expanded(end) for end in (loop.start, loop.stop)]
        return any(
            end.buffers or any(v.role in (Role.SCALAR, Role.TEMPORARY) for v in end.variables) for end in ends
        )

    @cached_property
    def loops(self) -> tuple[Site, ...]:
        return tuple(outer for outer in self.around if outer.loop_variable is not None)

    @cached_property
    def accesses(self) -> tuple[ir.Access, ...]:
        return ir.accesses(self.statement)

    def inside(self) -> Iterator[Site]:
        """The sites in its bodies, at any depth."""
        for body in self.bodies:
            for site in body:
                yield site
                yield from site.inside()

    def expanded(self, index: Expr) -> Expr:
        """An index with Let variables and symbolic sizes replaced by their `definitions`."""
        used = {var: self.definitions[var] for var in index.variables if var in self.definitions}
        return ir.substitute(index, used)

    def terms(self, element: Element) -> Terms:
        """An element's offset as a linear form."""
        key = ("terms", element)
        if key not in self.cache:
            self.cache[key] = terms_of(self.expanded(element.offset))
        terms: Terms = self.cache[key]
        return terms


class Launch(LaunchShape):
    """A function with concrete sizes. `sites` has all its statements, and `body` the outermost."""

    def __init__(self, function: Function, sizes: Mapping[str, int]) -> None:
        extents = [ir.evaluate_size(extent, sizes) for extent in function.grid + function.block]
        super().__init__(tuple(extents[:3]), tuple(extents[3:]))
        self.function, self.sizes = function, dict(sizes)
        self.sites: list[Site] = []
        self._shapes: dict[Buffer, tuple[int, ...]] = {}
        ranges: dict[Var | str, Any] = {axis: (0, n - 1) for axis, n in zip(GPU_AXES, self.grid + self.block)}
        ranges |= {name: (size, size) for name, size in sizes.items()}
        numbers: dict[Var, Expr] = {
            param: ir.const(sizes[param.name])
            for param in function.params
            if isinstance(param, Var) and param.name in sizes
        }
        self.ranges: Ranges = ranges
        self.body = self._place(function.body, (), ranges, numbers)

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        if buffer not in self._shapes:
            self._shapes[buffer] = shape_of(buffer, self.sizes)
        return self._shapes[buffer]

    def size(self, buffer: Buffer) -> int:
        return prod(self.shape(buffer))

    def tensor_map(self, copy: ir.TensorCopy) -> TensorMap:
        """The map that the launcher would make for a bulk copy."""
        shape = tuple([max(ir.evaluate_size(extent, self.sizes), 1) for extent in copy.view.shape])
        return _tensor_map(copy.cell.dtype.numpy.name, shape, copy.box, copy.swizzle, copy.view.strides)

    def scalars(self, values: Mapping[str, Any]) -> dict[str, Value]:
        """Its sizes, and those of its scalar parameters that `values` has, as NumPy scalars by name."""
        scalars = {name: np.int64(size) for name, size in self.sizes.items()}
        for param in self.function.params:
            if isinstance(param, Var) and param.name in values:
                scalars[param.name] = ir.convert(values[param.name], param.dtype)[()]
        return scalars

    def allocated_bytes(self, scope: ir.Scope) -> int:
        buffers = ir.allocations(self.function.body, scope)
        return sum(self.size(buffer) * buffer.dtype.itemsize for buffer in buffers)

    @cached_property
    def allocations(self) -> dict[Buffer, Allocation]:
        """The sanitizer's description of every buffer that the function takes, declares or uses."""
        buffers = {param for param in self.function.params if isinstance(param, Buffer)}
        buffers.update(s.buffer for s in ir.walk(self.function.body) if isinstance(s, ir.Allocate))
        buffers.update(*(root.buffers for root in ir.all_expressions(self.function.body)))
        misaligned = {b for b in buffers if b.scope is ir.Scope.GLOBAL and b.name in self.function.misaligned}
        return {
            b: Allocation(b.name, str(b.scope), b.dtype.numpy, self.shape(b), b in misaligned)
            for b in buffers
        }

    @cached_property
    def written(self) -> set[Buffer]:
        return ir.written_buffers(self.function.body)

    @cached_property
    def is_asynchronous(self) -> bool:
        """Whether it uses Hopper's asynchronous units, or a barrier for only some threads."""
        statements = (site.statement for site in self.sites)
        return any(
            isinstance(s, _ASYNCHRONOUS) or (isinstance(s, ir.Barrier) and s.threads) for s in statements
        )

    @cached_property
    def needs_all_blocks(self) -> bool:
        """Whether a block's results depend on other blocks, so that a sample of them cannot be checked."""
        updates = (site.statement for site in self.sites if any(access.writes for access in site.accesses))
        return any(
            isinstance(s, ir.Atomic | ir.LookBack)
            or any(cell.buffer.scope is ir.Scope.GLOBAL and cell.offset.buffers for cell in ir.written(s))
            for s in updates
        )

    @cached_property
    def steps(self) -> int:
        """The statements that one thread runs if all branches are taken. A loop over data counts once."""
        return sum(
            prod(loop.trips for loop in site.loops if not loop.has_bounds_from_data and loop.until is None)
            for site in self.sites
            if not site.bodies
        )

    def _place(
        self, body: ir.Body, around: tuple[Site, ...], ranges: Ranges, definitions: Mapping[Var, Expr]
    ) -> list[Site]:
        """Make the sites of a body, carrying variables' ranges and definitions forward through it."""
        placed = []
        for statement in body:
            site = Site(statement, len(self.sites), around, ranges, definitions)
            self.sites.append(site)
            placed.append(site)
            inner = ranges
            match statement:
                case _ if not isinstance(statement, _RUNNABLE):
                    raise not_lowered(statement)
                case ir.Let(var, value) if var.dtype.is_integer:
                    ranges = {**ranges, var: range_of(value, ranges)}
                    definitions = {known: index for known, index in definitions.items() if known is not var}
                    if _is_short(value, definitions):
                        definitions[var] = site.expanded(value)
                case ir.For(var, start, stop) if var.role is not Role.GPU:
                    low, high = range_of(start, ranges)[0], range_of(stop, ranges)[1]
                    span = add_terms(terms_of(site.expanded(stop)), terms_of(site.expanded(start)), -1)
                    site.trips = int(max(0, min(range_of_terms(span, ranges)[1], high - low, _UNKNOWN_TRIPS)))
                    inner = {**ranges, var: (low, max(low, high - 1))}
            for nested in ir.bodies(statement):
                site.bodies.append(self._place(nested, (*around, site), inner, definitions))
        return placed


def _is_short(value: Expr, definitions: Mapping[Var, Expr]) -> bool:
    parts = [value, *(definitions[var] for var in value.variables if var in definitions)]
    return sum(part.size for part in parts) < _LONGEST_INDEX and sum(part.nesting for part in parts) < 30


def not_lowered(node: Stmt | Expr) -> KernelError:
    """The error for a node that a pass should have replaced."""
    if not isinstance(node, ir.AllReduce | ir.Invoke | ir.Call):
        reason = "the simulator does not know what it does"
        return KernelError("simulate", f"a {type(node).__name__}", reason, "replace it in a later pass")
    missing = "lower_all_reduce" if isinstance(node, ir.AllReduce) else "replace_calls"
    fix = f"keep the pass {missing} in the pipeline"
    return KernelError("simulate", f"`{node}`", "a GPU has no such instruction", fix)


def shape_of(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(max(ir.evaluate_size(extent, sizes), 0) for extent in buffer.shape)


@lru_cache(maxsize=32)
def _launch(function: Function, sizes: tuple[tuple[str, int], ...]) -> Launch:
    launch = Launch(function, dict(sizes))
    if not launch.is_empty:
        check_limits(function, launch.sizes)
    return launch


def prepare(functions: Functions, values: Mapping[str, Any]) -> list[Launch]:
    """The launches of a kernel, for arguments given by name. Sizes that are left out come from the shapes."""
    listed = [functions] if isinstance(functions, Function) else list(functions)
    params = {param.name: param for function in listed for param in function.params}
    sizes: dict[str, int] = {}
    for name, param in params.items():
        if isinstance(param, Buffer) and name in values:
            for extent, length in zip(param.shape, np.shape(values[name])):
                if isinstance(extent, Var):
                    sizes.setdefault(extent.name, length)
    sizes |= {name: int(value) for name, value in values.items() if _is_size(params.get(name), value)}
    for name, param in params.items():
        if isinstance(param, Var) and param.role is Role.SIZE and name not in sizes:
            raise ArgumentError("simulate", repr(listed[0].name), f"size {name!r} has no value", "pass it")
    return [_launch(function, tuple(sizes.items())) for function in listed]


def _is_size(param: Buffer | Var | None, value: Any) -> bool:
    if param is None:  # a size that only a buffer's shape mentions
        return isinstance(value, int)
    return isinstance(param, Var) and param.dtype is ir.INDEX and param.role is not Role.SCALAR
