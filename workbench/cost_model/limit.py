"""A program's limit: the time that the cost model gives its unavoidable work, under a perfect schedule.

Where the work cannot be counted exactly it is counted low, so that a kernel does not seem nearer than it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from workbench import ir
from workbench.cost_model import time_model
from workbench.cost_model.instructions import (
    cost_of,
    fused_product,
)
from workbench.cost_model.occupancy import occupancy
from workbench.cost_model.workload import MMA_FLOPS, Workload
from workbench.frontend.graph import Computed, Graph
from workbench.ir import ONE, Apply, Buffer, Cast, Element, Expr, Reduce, Select, Var
from workbench.memory_system import LINE, SECTOR
from workbench.sim.lanes import Value
from workbench.sim.profiler.address_interpreter import synthetic_values
from workbench.sim.ranges import Range, range_of, terms_of
from workbench.targets import WARP, Target

if TYPE_CHECKING:
    from workbench.cost_model.profiles import LaunchProfile

ARITHMETIC = ("float32", "float64", "special", "tensor")  # the units that do a program's own work
_MOST_APART = 64  # reads of one tensor that are compared with each other
_POINTS = 2**14  # at which the conditions of `wb.where` are tried
_RUN = 8  # they lie in runs along the last axis, as a sector moves if any of its cells is read


@dataclass
class Work:
    """Bytes that cross the memory bus, and arithmetic."""

    reads: float = 0.0  # bytes
    writes: float = 0.0
    instructions: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by the warp

    @property
    def bytes(self) -> float:
        return self.reads + self.writes

    @property
    def arithmetic(self) -> float:
        return sum(self.instructions[unit] for unit in ARITHMETIC)

    def time_ms(self, target: Target) -> float:
        """One launch that fills every multiprocessor, moves each byte once and waits for memory once."""
        fit = occupancy(target, WARP, registers=1, shared_bytes=0)
        blocks = fit.blocks * target.multiprocessors
        perfect = Workload(
            target,
            follows=False,
            blocks=blocks,
            warps=1,
            registers=1,
            spill_bytes=0,
            shared_bytes=0,
            occupancy=fit,
            dram_reads=self.reads,
            dram_writes=self.writes,
            l2_reads=self.reads,
            l2_writes=self.writes,
            l2_read_lines=self.reads / LINE,
            l2_write_lines=self.writes / LINE,
            l1_lines=0,
            l1_wavefronts=0,
            wavefronts=0,
            instructions=self.instructions,
            round_trips=blocks,
            prefetches=True,
        )
        terms = time_model.terms_ms(perfect)
        del terms["blocks"]  # fewer, larger blocks would do as well
        return terms.pop("launch") + max(terms.values())


def least_work(graph: Graph | None, launches: Sequence[LaunchProfile]) -> Work:
    """Of the traced program. IR that has none is taken to need the work that it does."""
    return _Needs(graph, launches).work if graph and launches else counted_work(launches)


def counted_work(launches: Sequence[LaunchProfile]) -> Work:
    work = Work()
    for launch in launches:
        work.writes += (written := min(launch.work.dram_writes, launch.bytes))
        work.reads += launch.bytes - written
        for unit in ARITHMETIC:
            work.instructions[unit] += launch.work.instructions[unit]
    return work


@dataclass(frozen=True)
class _Read:
    element: Element
    share: float  # of its axes' values at which it is made


class _Needs:
    """Goes from the outputs back to the inputs, as a tensor is needed only where it is read."""

    def __init__(self, graph: Graph, launches: Sequence[LaunchProfile]) -> None:
        self.launches, self.work = launches, Work()
        self.sizes = {name: n for launch in launches for name, n in launch.sample.launch.sizes.items()}
        self.has_tensor_cores = launches[0].work.target.has_tensor_cores
        self.inputs, self.values = graph.inputs, launches[0].sample.values
        self.random = np.random.default_rng(0)
        self.reads: dict[Buffer, list[_Read]] = defaultdict(list)
        for tensor in reversed(graph.tensors):
            buffer = tensor.buffer
            if cells := prod(self._shape(buffer)):
                self._visit(tensor, 1 if buffer in graph.outputs else self._cells_read(buffer, 1) / cells)
        self.work.writes = sum(prod(self._shape(each)) * each.dtype.itemsize for each in graph.outputs)
        self.work.reads = sum(map(self._bytes_read, graph.inputs))

    def _shape(self, buffer: Buffer) -> list[int]:
        return [ir.evaluate_size(extent, self.sizes) for extent in buffer.shape]

    def _is_axis(self, var: Var) -> bool:
        return var.stop is not None and var.name not in self.sizes

    def _range(self, axis: Var) -> range:
        assert axis.start is not None and axis.stop is not None
        return range(ir.evaluate_size(axis.start, self.sizes), ir.evaluate_size(axis.stop, self.sizes))

    def _volume(self, variables: Iterable[Var]) -> int:
        return prod(len(self._range(var)) for var in variables if self._is_axis(var))

    def _visit(self, tensor: Computed, share: float) -> None:
        """Count a tensor's operations and note its reads. Each is done once for the axes that it uses."""
        nodes = ir.postorder(tensor.body)
        sums = [node.args for node in nodes if isinstance(node, Apply) and node.op in ("add", "sub")]
        sums += [(node.value,) for node in nodes if isinstance(node, Reduce) and node.reducer.name == "sum"]
        sums.append((tensor.body,))  # a reader may add it to something
        fused = {fused_product(terms) for terms in sums}
        for node, mask in self._reached(nodes, tensor.axes[-1:]):
            runs = share * float(mask.mean())
            if isinstance(node, Element):
                if node.buffer in self.inputs and node.indices[-1:] == tensor.axes[-1:] and mask.ndim:
                    sectors = mask.reshape(-1, min(SECTOR // node.dtype.itemsize, _RUN))
                    runs = share * float(sectors.any(1).mean())
                self.reads[node.buffer].append(_Read(node, runs))
            elif isinstance(node, Reduce) and node.value.dtype.is_float:
                terms = runs * self._volume(node.value.variables)
                if self.has_tensor_cores and _suits_tensor_cores(node):
                    self.work.instructions["tensor"] += 2 * terms / MMA_FLOPS
                else:
                    self.work.instructions[node.value.dtype.computed_as.name] += terms / WARP
            elif isinstance(node, Apply) and node.dtype.is_float and node not in fused:
                for unit, count in cost_of(node).items():
                    self.work.instructions[unit] += count * runs * self._volume(node.variables) / WARP

    def _reached(self, nodes: list[Expr], last: Sequence[Var]) -> Iterator[tuple[Expr, Value]]:
        """Each node, with whether each of some random points needs it."""

        @cache
        def points(axis: Var) -> Value:
            values = self._range(axis)
            length = max(len(values), 1)
            starts = self.random.integers(length, size=_POINTS // _RUN).repeat(_RUN)
            steps = (starts // _RUN * _RUN + np.arange(_POINTS) % _RUN) % length if axis in last else starts
            return values.start + steps

        masks: dict[Expr, Value] = {nodes[-1]: np.True_}
        for node in reversed(nodes):
            yield node, (mask := masks.pop(node))
            passed = [mask] * len(node.operands)
            if isinstance(node, Select):
                holds = self._evaluate(node.condition, points)
                passed[1:] = [np.False_] * 2 if holds is None else [mask & holds, mask & ~holds]
            for operand, each in zip(node.operands, passed):
                masks[operand] = masks.get(operand, False) | each

    def _evaluate(self, condition: Expr, points: Callable[[Var], Value]) -> Value:
        """On the data that the profile has or makes up. None if that would take running the program."""
        is_plain = not any(isinstance(node, ir.Checked | Reduce) for node in ir.postorder(condition))
        if not is_plain or not condition.buffers.issubset(self.inputs):
            return None
        known = {
            var.name: points(var) if self._is_axis(var) else self.values.get(var.name, 1)
            for var in sorted(condition.variables, key=lambda var: var.name)
        } | self.sizes

        def loaded(node: Expr) -> Expr:
            if not isinstance(node, Element):
                return node
            offset, array = ir.evaluate(node.offset, known), self.values.get(node.buffer.name, ())
            name = f"load {len(known)}"
            known[name] = (
                array.take(offset, mode="clip")
                if np.size(array)
                else synthetic_values(offset, node.dtype, 2**31)
            )
            return Var(name, node.dtype)

        return ir.evaluate(ir.transform(condition, loaded), known)

    def _cells_read(self, buffer: Buffer, unit: int) -> float:
        """In runs of `unit` cells. Reads that may overlap count as the largest of them."""
        shape, counted = self._shape(buffer), []
        for read in self.reads[buffer]:
            box = [self._span(index, extent) for index, extent in zip(read.element.indices, shape)]
            counted.append((self._cells(read, box, shape, unit), read.element, box))
        apart: list[tuple[float, Element, list[Range]]] = []
        for cells, element, box in sorted(counted, key=lambda each: -each[0]):
            if len(apart) < _MOST_APART and all(_never_meet(element, box, *each[1:]) for each in apart):
                apart.append((cells, element, box))
        return min(sum(cells for cells, _, _ in apart), prod(shape))

    def _span(self, index: Expr, extent: int) -> Range:
        low, high = self._bounds(index)
        return max(low, 0), min(high, extent - 1)

    def _bounds(self, index: Expr) -> Range:
        ranges: dict[Var | str, Range] = {name: (size, size) for name, size in self.sizes.items()}
        for axis in filter(self._is_axis, index.variables):
            ranges[axis] = self._range(axis).start, self._range(axis).stop - 1
        return range_of(index, ranges)

    def _distinct_values(self, index: Expr) -> float:
        """At most. `2 * (i // 8)` has no more than `i // 8` has."""
        of_terms = prod(max(high - low + 1, 0) for low, high in map(self._bounds, terms_of(index)))
        return min(of_terms, self._volume(index.variables))

    def _cells(self, read: _Read, box: list[Range], shape: list[int], unit: int) -> float:
        spans = [max(high - low + 1, 0) for low, high in box]
        counts = [min(n, self._distinct_values(index)) for n, index in zip(spans, read.element.indices)]
        if counts:  # along the last dimension, a cell brings its neighbours
            counts[-1] = min(counts[-1] * unit, max(spans[-1], unit), shape[-1])
        volume = self._volume(read.element.variables)
        neighbours = max(prod(counts) / max(volume, 1), 1)
        return min(prod(counts), read.share * volume * min(neighbours, unit))

    def _bytes_read(self, buffer: Buffer) -> float:
        """A gather may take only part of the tensor, which the kernel's own counts then show."""
        itemsize = buffer.dtype.itemsize
        most = self._cells_read(buffer, SECTOR // itemsize) * itemsize
        if not any(index.buffers for read in self.reads[buffer] for index in read.element.indices):
            return most
        accesses = (each for launch in self.launches for each in launch.sample.accesses.items())
        sectors = sum(
            count["sectors"] for (_, touch), count in accesses if touch.element.buffer.name == buffer.name
        )
        return min(most, SECTOR * sectors)


def _never_meet(first: Element, first_box: list[Range], second: Element, second_box: list[Range]) -> bool:
    """Whether two reads lie in separate boxes, or in rows that interleave, such as 2 * i and 2 * i + 1."""
    if any(a[1] < b[0] or b[1] < a[0] for a, b in zip(first_box, second_box)):
        return True
    for a, b in zip(map(terms_of, first.indices[:-1]), map(terms_of, second.indices[:-1])):
        step = gcd(*(n for terms in (a, b) for atom, n in terms.items() if atom is not ONE))
        if step and (a.get(ONE, 0) - b.get(ONE, 0)) % step:
            return True
    return False


def _suits_tensor_cores(node: Reduce) -> bool:
    """Whether it sums products of 16-bit floats, each of which serves a whole row or column of results."""
    match node.value:
        case Apply("mul", (Cast(a), Cast(b))) if node.reducer.name == "sum" and a.dtype is b.dtype:
            is_matrix = a.variables - b.variables and b.variables - a.variables
            return bool(is_matrix) and a.dtype.is_float and a.dtype.itemsize == 2
    return False
