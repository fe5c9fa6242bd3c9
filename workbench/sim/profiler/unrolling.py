"""Which loops NVIDIA's compiler is likely to unroll, and which of their accesses it then merges."""

from workbench import ir
from workbench.ir import Expr, Scope
from workbench.sim.launch import Site
from workbench.targets import WIDEST_ACCESS

_UNROLLED_STATEMENTS = 512  # the compiler unrolls a loop unasked if that leaves no more than these
UNROLLED_TRIPS = 32


def unrolled_size(body: list[Site]) -> int:
    """How many statements a body has once the compiler has unrolled its loops."""
    return sum(
        (site.trips if is_unrolled(site) else 1) * sum(map(unrolled_size, site.bodies)) if site.bodies else 1
        for site in body
    )


def is_unrolled(loop: Site) -> bool:
    """Whether NVIDIA's compiler is expected to unroll a loop: constant bounds, and short or marked so."""
    if "unrolled" not in loop.cache:
        statement, unrolled = loop.statement, False
        ends = (statement.start, statement.stop) if isinstance(statement, ir.For) else ()
        if isinstance(statement, ir.For) and not any(end.variables or end.buffers for end in ends):
            size = loop.trips * unrolled_size(loop.bodies[0])
            short = loop.trips <= UNROLLED_TRIPS and size <= _UNROLLED_STATEMENTS
            unrolled = short or statement.kind is not ir.LoopKind.SERIAL
        loop.cache["unrolled"] = unrolled
    return bool(loop.cache["unrolled"])


def written_in(loop: Site) -> set[ir.Buffer] | None:
    """The buffers that a loop writes, or None if it has a barrier, past which any may change."""
    if "changes" not in loop.cache:
        body = ir.bodies(loop.statement)[0]
        waits = any(isinstance(statement, ir.Barrier) for statement in ir.walk(body))
        loop.cache["changes"] = None if waits else ir.written_buffers(body)
    changes: set[ir.Buffer] | None = loop.cache["changes"]
    return changes


def variables_of(site: Site, node: Expr) -> set[ir.Var]:
    """The variables of an expression, with Let variables replaced by those of their definitions."""
    return {inner for var in node.variables for inner in site.definitions.get(var, var).variables}


def merged_loads(site: Site, access: ir.Access) -> int:
    """How many scalar shared accesses of an unrolled loop the compiler is expected to merge into one."""
    buffer = access.element.buffer
    if buffer.scope is not Scope.SHARED or access.lanes > 1:
        return 1
    terms = site.terms(access.element)
    neighbours = [atom for atom, stride in terms.items() if stride == 1]
    for loop in site.loops:
        if loop.loop_variable in neighbours and is_unrolled(loop) and written_in(loop) is not None:
            guards = [s.statement for s in site.around if isinstance(s.statement, ir.If)]
            if any(loop.loop_variable in variables_of(site, guard.condition) for guard in guards):
                return 1
            others = [loop.trips, *(n for atom, n in terms.items() if atom is not loop.loop_variable)]
            fitting = (n for n in (8, 4, 2) if n * buffer.dtype.itemsize <= WIDEST_ACCESS)
            return next((lanes for lanes in fitting if all(n % lanes == 0 for n in others)), 1)
    return 1
