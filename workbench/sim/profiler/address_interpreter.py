"""The interpreter behind profiles and traces. It computes only the address slice, and reports each access."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench import ir
from workbench.ir import Buffer, Element, Expr, Scope, Var
from workbench.sim.interpreter.base import Interpreter, Values
from workbench.sim.interpreter.expressions import CompiledExpression, flattened
from workbench.sim.lanes import Mask, Tracked, Value, both, of_active
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler.address_slice import address_parts, address_slice, is_memory
from workbench.sim.storage import Storage


def synthetic_values(offset: Value, dtype: np.dtype[Any], extent: int) -> Value:
    """Random contents for a buffer that has none. They are a hash of the offset, so no array is needed."""
    bits = np.asarray(offset).astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        bits = np.multiply(bits, np.uint64(0x9E3779B97F4A7C15))  # `*` would warn as a lone number wraps
        bits = bits ^ bits >> np.uint64(32)
    if dtype.kind not in "biu":
        return (bits / 2.0**63 - 1).astype(dtype)
    return (bits % np.uint64(min(extent, 2 if dtype.kind == "b" else np.iinfo(dtype).max + 1))).astype(dtype)


def kind_of(site: Site, access: ir.Access) -> str:
    """Whether an access is a "load", a "store" or an "atomic"."""
    return "load" if not access.writes else "atomic" if isinstance(site.statement, ir.Atomic) else "store"


def may_pair(site: Site, access: ir.Access) -> bool:
    """Whether a shared access is a plain load, which can serve pairs of lanes together."""
    return not access.writes and not isinstance(site.statement, ir.LoadMatrix)


class AddressInterpreter(Interpreter):
    """Calls `on_access` for the accesses of some blocks. A subclass says which iterations of loops run."""

    def __init__(
        self, launch: Launch, blocks: Value, values: Mapping[str, Any], only: Iterable[Site] | None = None
    ) -> None:
        """`values` may lack any array or scalar. With `only`, it runs just those sites and what they need."""
        ones = {param.name: 1 for param in launch.function.params if isinstance(param, Var)}
        super().__init__(launch, blocks, launch.scalars({**ones, **launch.sizes, **values}))
        self.values, self.slice = values, address_slice(launch)
        wanted = () if only is None else (*only, *self.slice.sites)
        self.needed = None if only is None else {needed for site in wanted for needed in (site, *site.around)}
        self.storage: dict[Buffer, Storage] = {}
        self.invented: set[str] = set()  # the buffers whose contents were needed, and not known

    @abstractmethod
    def on_access(self, site: Site, access: ir.Access, offset: Value, mask: Mask) -> None:
        """Called for each access to global or shared memory."""

    def addresses(self, buffer: Buffer, offset: Value) -> Value:
        """Offsets as byte addresses. A misaligned buffer is taken to start one element past a boundary."""
        return (offset + (buffer.name in self.launch.function.misaligned)) * buffer.dtype.itemsize

    def box_cells(self, site: Site, copy: ir.TensorCopy, mask: Mask) -> list[Value]:
        """The offset, the block and the thread of each element of the tensor that a bulk copy moves."""
        origin = (np.asarray(self.decide(site, index, mask)) for index in copy.origin[::-1])
        blocks, threads, *corner = of_active(mask, self.group.blocks, self.group.thread_numbers, *origin)
        tensor = self.launch.tensor_map(copy)
        offsets, inside = tensor.global_offset(
            corner, np.arange(0, tensor.box_bytes, tensor.itemsize)[:, None]
        )
        return of_active(inside, offsets // tensor.itemsize + copy.view.start, blocks, threads)

    def compile(self, site: Site, root: Expr) -> CompiledExpression:
        return CompiledExpression(root)

    def skim(self, site: Site, root: Expr, mask: Mask) -> None:
        """Report an expression's loads, computing their addresses but not its value."""
        if any(map(is_memory, root.buffers)):
            flat = flattened(root)
            needed = {node for part in address_parts(flat) for node in ir.postorder(part)}
            self.run_compiled(site, CompiledExpression(flat, only=needed), mask)

    def execute(self, site: Site, mask: Mask) -> None:
        if not (self.needed is None or site in self.needed or isinstance(site.statement, ir.Allocate)):
            return
        if isinstance(site.statement, ir.Let) and site not in self.slice.sites:
            self.skim(site, site.statement.value, mask)
        else:
            super().execute(site, mask)

    def allocate(self, buffer: Buffer) -> None:
        if buffer in self.slice.buffers:
            owners = 1 if buffer.scope is Scope.SHARED else self.axes
            self.storage[buffer] = Storage(np.zeros(self.launch.size(buffer), buffer.dtype.numpy), owners)

    def fetch(self, site: Site, buffer: Buffer, offset: Value) -> Tracked:
        if buffer in self.storage:
            return Tracked(self.storage[buffer].load(offset))
        if buffer.scope is Scope.GLOBAL and np.size(self.values.get(buffer.name, ())):
            return Tracked(self.values[buffer.name].take(offset, mode="clip"))
        self.invented.add(buffer.name)
        return Tracked(synthetic_values(offset, buffer.dtype.numpy, self.slice.extents.get(buffer, 2**31)))

    def watch(self, site: Site, node: Expr, known: Values, poison: Values, mask: Mask) -> None:
        if isinstance(node, Element) and is_memory(node.buffer):
            self.on_access(site, ir.Access(node), known[node.indices[0]], mask)

    def _make_access(self, site: Site, access: ir.Access, mask: Mask) -> Value:
        """Report a store or a wide access, and return its offsets if anything needs them."""
        if not is_memory(access.element.buffer) and site not in self.slice.sites:
            return None
        offset = self.offset(site, access.element, mask)
        if is_memory(access.element.buffer):
            self.on_access(site, access, offset, mask)
        return offset

    def store(self, site: Site, store: ir.Store, mask: Mask) -> None:
        if site in self.slice.sites:
            value = self.evaluate(site, store.value, mask).value
            self._keep(store.target.buffer, self._make_access(site, site.accesses[-1], mask), value, mask)
        else:
            self.skim(site, store.value, mask)
            self._make_access(site, site.accesses[-1], mask)

    def _keep(self, buffer: Buffer, offset: Value, value: Value, mask: Mask) -> None:
        """Store a value that a later address depends on."""
        storage = self.storage[buffer]
        storage.store(np.clip(offset, 0, max(storage.size - 1, 0)), value, mask)

    def perform(self, site: Site, mask: Mask) -> None:
        match site.statement:
            case ir.Copy(target, source, lanes):
                start, end = (self._make_access(site, access, mask) for access in site.accesses[-2:])
                if site in self.slice.sites:
                    value = self.fetch(site, source.buffer, self.widened(start, lanes)).value
                    self._keep(target.buffer, self.widened(end, lanes), value, mask)
            case ir.LoadMatrix(count=count):
                self._make_access(site, site.accesses[-2], both(mask, self.row_lanes(count)))
            case ir.BarrierStatement():
                pass  # an mbarrier is no data
            case ir.TensorCopy() as copy:
                for access in copy.memory_operands()[:2]:
                    self._make_access(site, access, mask)
            case ir.Atomic(value=value):
                self.skim(site, value, mask)
                self._make_access(site, site.accesses[-1], mask)
            case ir.LookBack(thread=thread, width=width):
                leads = both(mask, self.decide(site, thread, mask) % width == 0)
                for access in site.statement.memory_operands():
                    self._make_access(site, access, leads)
            case other:
                for access in other.memory_operands():
                    self._make_access(site, access, mask)
