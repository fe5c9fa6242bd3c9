"""What statements read, write and wait for, worked out from what each class of statement declares."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.ir.async_statements import TensorCopy, WarpgroupMultiply
from workbench.ir.dag import postorder
from workbench.ir.expressions import Buffer, Element, Expr, Shuffle
from workbench.ir.interning import cached
from workbench.ir.statements import Access, Body, For, Stmt, Sync
from workbench.ir.traversal import TOP_LEVEL, Context, all_nodes, expressions, walk, walk_with_context


class Use(NamedTuple):
    """A memory access, with the statement that makes it and that statement's context."""

    element: Element
    lanes: int
    writes: bool
    statement: Stmt
    context: Context

    @property
    def path(self) -> tuple[Stmt, ...]:
        return self.context.path

    @property
    def bound_loops(self) -> dict[str, For]:
        return self.context.bound_loops


def loads(root: Expr) -> list[Element]:
    """The distinct elements that an expression reads."""
    return list(_loads(root)) if root.buffers else []


@cached
def _loads(root: Expr) -> tuple[Element, ...]:
    return tuple([node for node in postorder(root, lambda node: node.buffers) if isinstance(node, Element)])


def accesses(statement: Stmt) -> list[Access]:
    """The accesses of the statement itself: the loads in its values and indices, then its memory operands."""
    operands, values = statement.memory_operands(), expressions(statement)
    for operand in operands:
        if operand.element in values:
            values.remove(operand.element)
            values += operand.element.indices
    loaded = [element for root in values if root.buffers for element in _loads(root)]
    return [*map(Access, dict.fromkeys(loaded)), *operands] if loaded else list(operands)


def written(statement: Stmt) -> list[Element]:
    """The elements that the statement itself writes; for a wide access, the first."""
    return [access.element for access in statement.memory_operands() if access.writes]


def written_buffers(body: Body) -> set[Buffer]:
    return {element.buffer for statement in walk(body) for element in written(statement)}


def uses(body: Body, context: Context = TOP_LEVEL) -> Iterator[Use]:
    """Every access in a body, in program order."""
    for statement, place in walk_with_context(body, context):
        for access in accesses(statement):
            yield Use(*access, statement, place)


def uses_by_buffer(body: Body) -> dict[Buffer, list[Use]]:
    grouped: dict[Buffer, list[Use]] = {}
    for use in uses(body):
        grouped.setdefault(use.element.buffer, []).append(use)
    return grouped


def waits_for(body: Body) -> Sync:
    """The strongest synchronization in a body. A shuffle in an expression counts as Sync.WARP."""
    most = max([statement.waits_for for statement in walk(body)], default=Sync.NOTHING)
    has_shuffle = most < Sync.WARP and any(isinstance(node, Shuffle) for node in all_nodes(body))
    return Sync.WARP if has_shuffle else most


def async_tiles(body: Body) -> set[Buffer]:
    """The shared buffers that bulk copies or `wgmma` use, which must have the hardware's layouts."""
    tiles = set()
    for statement in walk(body):
        if isinstance(statement, TensorCopy):
            tiles.add(statement.tile.buffer)
        elif isinstance(statement, WarpgroupMultiply):
            tiles.update(matrix.buffer for matrix in statement.matrices)
    return tiles
