"""The machine behind profiles and traces. It computes only what steers addresses and branches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Element, Expr, Scope, Var
from workbench.sim.interpreter.base import Datum, Evaluation, Machine
from workbench.sim.interpreter.expressions import Recipe, flattened
from workbench.sim.lanes import Group, Mask, Value, both
from workbench.sim.launch import Launch, Site, Touch
from workbench.sim.ranges import range_of
from workbench.sim.running import scalars_of
from workbench.sim.storage import Cells


def _is_memory(buffer: Buffer) -> bool:
    return buffer.scope is not Scope.LOCAL


def _is_followed(buffer: Buffer) -> bool:
    """Following floats through registers and tiles would mean running the whole kernel."""
    return buffer.scope is Scope.GLOBAL or not buffer.dtype.is_float


def _guides(root: Expr) -> list[Expr]:
    """The parts of an expression that decide where, and whether, it reads memory."""
    guides: list[Expr] = []
    for node in ir.postorder(root, lambda node: node.buffers):
        if isinstance(node, Element) and _is_memory(node.buffer):
            guides += node.indices
        elif isinstance(node, ir.Select) and all(map(_is_followed, node.condition.buffers)):
            guarded = {load for branch in node.operands[1:] for load in ir.loads(branch)}
            if any(_is_memory(load.buffer) for load in guarded.difference(ir.loads(node.condition))):
                guides.append(node.condition)
    return guides


class Steering:
    """The variables and buffers that a launch's addresses and branches depend on."""

    def __init__(self, launch: Launch) -> None:
        self.names: set[Var | Buffer] = set()
        self.guides: dict[Site, list[Expr]] = {}
        for site in launch.sites:
            roots = ir.expressions(site.statement)
            self.guides[site] = roots if site.bodies else [part for root in roots for part in _guides(root)]
            self._add(self.guides[site])
        self.sites: set[Site] = set()  # those that define them
        while found := [site for site in launch.sites if site not in self.sites and self._defines(site)]:
            self.sites.update(found)
            self._add(root for site in found for root in ir.expressions(site.statement))
        # Made-up integers stay within the dimension that they index.
        self.extents: dict[Buffer, int] = {}
        if any(isinstance(name, Buffer) for name in self.names):
            self._find_extents(launch)

    def _add(self, roots: Iterable[Expr]) -> None:
        for root in roots:
            self.names.update(root.variables, [each for each in root.buffers if _is_followed(each)])

    def _defines(self, site: Site) -> bool:
        match site.statement:
            case ir.Let(var):
                return var in self.names
            case ir.Store(target) | ir.Copy(target):
                return target.buffer in self.names and target.buffer.scope is not Scope.GLOBAL
        return False

    def _find_extents(self, launch: Launch) -> None:
        sources: dict[Var | Buffer, set[Buffer]] = {}  # the buffers that each name's value came from

        def traced(root: Expr) -> set[Buffer]:
            names: list[Var | Buffer] = [*root.variables, *root.buffers]
            return set(root.buffers).union(*(sources.get(name, ()) for name in names))

        for site in launch.sites:
            match site.statement:
                case ir.Let(var, value):
                    sources[var] = traced(value)
                case ir.Store(target, value) | ir.Copy(target, value):
                    sources.setdefault(target.buffer, set()).update(traced(value))
            for node in (node for root in ir.expressions(site.statement) for node in ir.postorder(root)):
                if isinstance(node, ir.Checked):
                    extent = max(int(range_of(node.extent, site.ranges)[1]), 1)
                    for buffer in traced(node.value):
                        self.extents[buffer] = min(extent, self.extents.get(buffer, extent))


steering_of = lru_cache(maxsize=32)(Steering)


def made_up(offset: Value, dtype: ir.DType, extent: int) -> Value:
    """Seeded random contents, as a hash of the offset, so that no array of the buffer's size is needed."""
    bits = np.asarray(offset).astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        bits = bits * np.uint64(0x9E3779B97F4A7C15)
        bits = bits ^ bits >> np.uint64(32)
    if dtype.is_float:
        return (bits / 2.0**63 - 1).astype(dtype.numpy)
    return (bits % np.uint64(min(extent, dtype.highest + 1))).astype(dtype.numpy)


class Walker(Machine):
    def __init__(self, group: Group, values: Mapping[str, Any]) -> None:
        launch = group.launch
        missing = {param.name: 1 for param in launch.function.params if isinstance(param, Var)}
        super().__init__(group, scalars_of(launch, {**missing, **launch.sizes, **values}))
        self.values, self.steering = values, steering_of(launch)
        self.cells: dict[Buffer, Cells] = {}
        self.invented: set[str] = set()  # the buffers whose contents were needed, and not known

    @abstractmethod
    def access(self, site: Site, touch: Touch, offset: Value, mask: Mask) -> None:
        """Told of each access to global or shared memory."""

    def addresses(self, buffer: Buffer, offset: Value) -> Value:
        """In bytes. A misaligned buffer is taken to start one element past a boundary."""
        return (offset + (buffer.name in self.launch.function.misaligned)) * buffer.dtype.itemsize

    def recipe(self, site: Site, root: Expr) -> Recipe:
        return Recipe(root)

    def skim(self, site: Site, root: Expr, mask: Mask) -> None:
        """Make an expression's accesses, without computing its value."""
        if any(map(_is_memory, root.buffers)):
            flat = flattened(root)
            needed = {node for guide in _guides(flat) for node in ir.postorder(guide)}
            self.follow(site, Recipe(flat, only=needed), mask)

    def execute(self, site: Site, mask: Mask) -> None:
        if isinstance(site.statement, ir.Let) and site not in self.steering.sites:
            self.skim(site, site.statement.value, mask)
        else:
            super().execute(site, mask)

    def allocate(self, buffer: Buffer) -> None:
        if buffer in self.steering.names:
            owners = 1 if buffer.scope is Scope.SHARED else self.axes
            self.cells[buffer] = Cells(np.zeros(self.launch.size(buffer), buffer.dtype.numpy), owners)

    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Datum:
        if buffer in self.cells:
            return Datum(self.cells[buffer].load(offset))
        if buffer.scope is Scope.GLOBAL and np.size(self.values.get(buffer.name, ())):
            return Datum(self.values[buffer.name].take(offset, mode="clip"))
        self.invented.add(buffer.name)
        return Datum(made_up(offset, buffer.dtype, self.steering.extents.get(buffer, 2**31)))

    def watch(self, site: Site, node: Expr, done: Evaluation, mask: Mask) -> None:
        if isinstance(node, Element) and _is_memory(node.buffer):
            self.access(site, Touch(node, 1, False), done.known[node.indices[0]], mask)

    def _touch(self, site: Site, touch: Touch, mask: Mask) -> Value:
        """Make a store or a wide access, and give its offsets if anything needs them."""
        if not _is_memory(touch.element.buffer) and site not in self.steering.sites:
            return None
        offset = self.offset(site, touch.element, mask)
        if _is_memory(touch.element.buffer):
            self.access(site, touch, offset, mask)
        return offset

    def store(self, site: Site, store: ir.Store, mask: Mask) -> None:
        if site in self.steering.sites:
            value = self.evaluate(site, store.value, mask).value
            self._keep(store.target.buffer, self._touch(site, site.touches[-1], mask), value, mask)
        else:
            self.skim(site, store.value, mask)
            self._touch(site, site.touches[-1], mask)

    def _keep(self, buffer: Buffer, offset: Value, value: Value, mask: Mask) -> None:
        cells = self.cells[buffer]
        cells.store(np.clip(offset, 0, max(cells.size - 1, 0)), value, mask)

    def perform(self, site: Site, mask: Mask) -> None:
        match site.statement:
            case ir.Copy(target, source, lanes):
                start, end = (self._touch(site, touch, mask) for touch in site.touches[-2:])
                if site in self.steering.sites:
                    value = self.fetch(site, source.buffer, self.widened(start, lanes)).value
                    self._keep(target.buffer, self.widened(end, lanes), value, mask)
            case ir.LoadMatrix(count=count):
                self._touch(site, site.touches[-2], both(mask, self.row_lanes(count)))
