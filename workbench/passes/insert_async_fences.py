"""The pass that orders threads' own uses of shared memory before those of Hopper's asynchronous units."""

from workbench import ir


def insert_async_fences(function: ir.Function) -> ir.Function:
    """Fence before each barrier, where bulk copies or `wgmma` use shared memory that threads use too.

    Those units reach shared memory by a path of their own, which a barrier alone does not order.

    Before:                                After:
        tile[t] = A[i]                         tile[t] = A[i]
        barrier()                              async_fence()
        warpgroup_multiply(c, tile, ...)       barrier()
                                               warpgroup_multiply(c, tile, ...)
    """
    if not (tiles := ir.async_tiles(function.body)):
        return function
    is_async = ir.TensorCopy | ir.WarpgroupMultiply
    plain = [
        u
        for u in ir.uses(function.body)
        if u.element.buffer in tiles and not isinstance(u.statement, is_async)
    ]
    is_read = any(not use.writes for use in plain)
    is_written = any(use.writes for use in plain)
    notes = []

    def fenced(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        if isinstance(statement, ir.Barrier) and (is_written or not context.path):
            notes.append("A fence before each barrier shows threads' writes to the asynchronous units.")
        elif isinstance(statement, ir.WarpArrive) and is_read:
            notes.append("A fence ends a warp's reads of a tile, before a bulk copy may fill it again.")
        else:
            return statement
        return ir.AsyncFence(), statement

    return function.with_body(ir.rewrite(function.body, after=fenced), *notes)
