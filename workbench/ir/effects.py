"""What statements read, write and wait for, worked out from what each class of statement declares."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

from workbench.ir.async_statements import TensorCopy, WarpgroupMultiply
from workbench.ir.dag import postorder, postorder_of_all
from workbench.ir.expressions import Buffer, Element, Expr, Shuffle
from workbench.ir.interning import cached
from workbench.ir.statements import Access, Body, For, MatrixMultiply, Stmt, Sync
from workbench.ir.traversal import TOP_LEVEL, Context, all_expressions, expressions, walk, walk_with_context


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


_use = partial(tuple.__new__, Use)  # from a tuple of its fields, at half the cost of Use(...)


def loads(root: Expr) -> list[Element]:
    """The distinct elements that an expression reads."""
    return list(_loads(root)) if root.buffers else []


@cached
def _loads(root: Expr) -> tuple[Element, ...]:
    return tuple([node for node in postorder(root, attrgetter("buffers")) if isinstance(node, Element)])


@partial(cached, kept=256)
def accesses(statement: Stmt) -> tuple[Access, ...]:
    """The accesses of the statement itself: the loads in its values and indices, then its memory operands."""
    operands, values = statement.memory_operands(), expressions(statement)
    for operand in operands:
        if operand.element in values:
            values.remove(operand.element)
            values += operand.element.indices
    loaded: tuple[Element, ...] = ()
    for root in values:
        if root.buffers:
            loaded += _loads(root)
    return (*map(Access, dict.fromkeys(loaded)), *operands) if loaded else operands


def written(statement: Stmt) -> list[Element]:
    """The elements that the statement itself writes; for a wide access, the first."""
    return [access.element for access in statement.memory_operands() if access.writes]


def written_buffers(body: Body) -> set[Buffer]:
    return {a.element.buffer for statement in walk(body) for a in statement.memory_operands() if a.writes}


def uses(body: Body, context: Context = TOP_LEVEL) -> list[Use]:
    """Every access in a body, in program order."""
    placed = walk_with_context(body, context)
    return [_use(access + place) for place in placed for access in accesses(place[0])]


def uses_by_buffer(body: Body) -> dict[Buffer, list[Use]]:
    grouped: dict[Buffer, list[Use]] = {}
    for use in uses(body):
        grouped.setdefault(use.element.buffer, []).append(use)
    return grouped


def waits_for(body: Body) -> Sync:
    """The strongest synchronization in a body. A shuffle in an expression counts as Sync.WARP."""
    most = max([statement.waits_for for statement in walk(body)], default=Sync.NOTHING)
    has_shuffle = most < Sync.WARP and Shuffle in map(type, postorder_of_all(all_expressions(body)))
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


def instruction_families(body: Body) -> set[str]:
    """Which of "mma", "wgmma" and "bulk" a body uses. PROVEN_INSTRUCTIONS has those that a default may."""
    families = {MatrixMultiply: "mma", WarpgroupMultiply: "wgmma", TensorCopy: "bulk"}
    return {families[type(statement)] for statement in walk(body) if type(statement) in families}
