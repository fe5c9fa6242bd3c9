"""How long a chain of additions a lowered kernel can make, which bounds the rounding of its sums."""

from collections.abc import Mapping, Sequence

from workbench import ir

_MMA_ADDITIONS = 16  # one tensor-core instruction adds this many products into each element


def longest_sum(functions: Sequence[ir.Function], sizes: Mapping[str, int]) -> int | None:
    """Count the floating-point additions of one thread of each launch. None if a loop's length is unknown.

    No chain of additions is longer: a sum that passes between threads still moves forward through the code.
    A look-back adds up one total for each tile, so it counts as that many additions.
    """
    total = 0
    for statement in (s for function in functions for s in ir.walk(function.body)):
        match statement:
            case ir.LookBack(tile=ir.Var(role=ir.Role.GPU, stop=ir.Expr() as tiles)):
                total += ir.evaluate_size(tiles, sizes)
            case ir.LookBack() | ir.Atomic():
                return None  # a chain may pass through every block
    pending = [(function.body, 1) for function in functions]
    while pending:
        body, runs = pending.pop()
        for statement in body:
            if isinstance(statement, ir.For) and statement.var.role is not ir.Role.GPU:
                start, stop = statement.var.start, statement.var.stop
                length = None if start is None or stop is None else stop - start
                if length is None or any(var.role is not ir.Role.SIZE for var in length.variables):
                    return None
                pending.append((statement.body, runs * max(ir.evaluate_size(length, sizes), 0)))
            else:
                pending += [(inner, runs) for inner in ir.bodies(statement)]
                total += runs * _additions(statement)
    return total


def _additions(statement: ir.Stmt) -> int:
    if isinstance(statement, ir.MatrixMultiply | ir.WarpgroupMultiply):
        return _MMA_ADDITIONS
    nodes = [node for root in ir.expressions(statement) for node in ir.postorder(root)]
    return sum(
        isinstance(node, ir.Apply) and node.op in ("add", "sub", "fma") and node.dtype.is_float
        for node in nodes
    )
