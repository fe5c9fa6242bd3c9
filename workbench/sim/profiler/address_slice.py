"""The address slice of a launch: the statements that its addresses and branches depend on."""

from functools import lru_cache

from workbench import ir
from workbench.sim.launch import Launch, Site
from workbench.sim.ranges import range_of


def is_memory(buffer: ir.Buffer) -> bool:
    """Whether a buffer's accesses are counted. Those of registers are not."""
    return buffer.scope is not ir.Scope.LOCAL


def _is_followed(buffer: ir.Buffer) -> bool:
    """Whether to compute a buffer's values. For local or shared floats that would run the whole kernel."""
    return buffer.scope is ir.Scope.GLOBAL or not buffer.dtype.is_float


def _writes_globally(site: Site) -> bool:
    return any(cell.buffer.scope is ir.Scope.GLOBAL for cell in ir.written(site.statement))


def address_parts(root: ir.Expr) -> list[ir.Expr]:
    """The indices and conditions of an expression's loads, but for conditions on local or shared floats."""
    if not any(map(is_memory, root.buffers)):
        return []
    parts = ir.deciders(root, lambda element: is_memory(element.buffer))
    return [part for part in parts if part.dtype is not ir.BOOL or all(map(_is_followed, part.buffers))]


class AddressSlice:
    """The `sites` and `buffers` that a profile must compute to know a launch's addresses and branches."""

    def __init__(self, launch: Launch) -> None:
        self.parts: dict[Site, list[ir.Expr]] = {}  # each site's addresses, conditions and loop bounds
        for site in launch.sites:
            roots = ir.expressions(site.statement)
            self.parts[site] = roots if site.bodies else [p for root in roots for p in address_parts(root)]
            self.parts[site] += site.statement.origin if isinstance(site.statement, ir.TensorCopy) else ()
        # Stores to global memory are not made here, so what they store is not needed.
        kept = [site for site in launch.sites if not site.bodies and not _writes_globally(site)]
        # Nor are atomics, of which a sample makes too few. What they update gets invented values.
        updated = {site.statement.target.buffer for site in kept if isinstance(site.statement, ir.Atomic)}
        kept = [site for site in kept if updated.isdisjoint(ir.defined_by(site.statement))]
        flow = ir.DataFlow(tuple(site.statement for site in kept), _is_followed)
        names = flow.sources(part for parts in self.parts.values() for part in parts)
        # How long a loop with an early exit runs does depend on floats.
        exits = [site.until for site in launch.sites if site.until is not None]
        names |= ir.DataFlow(tuple(site.statement for site in kept)).sources(exits) if exits else set()
        self.buffers = {name for name in names if isinstance(name, ir.Buffer)} - updated
        self.sites = {site for site in kept if not names.isdisjoint(ir.defined_by(site.statement))}
        self.extents: dict[ir.Buffer, int] = {}  # the shortest dimension that each buffer's values index
        for site in launch.sites if self.buffers else ():
            for node in (node for root in ir.expressions(site.statement) for node in ir.postorder(root)):
                if isinstance(node, ir.Checked):
                    extent = max(int(range_of(node.extent, site.ranges)[1]), 1)
                    for buffer in flow.buffers([node.value]):
                        self.extents[buffer] = min(extent, self.extents.get(buffer, extent))


address_slice = lru_cache(maxsize=32)(AddressSlice)
