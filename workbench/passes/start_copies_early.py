"""The pass that makes the loads of a software pipeline asynchronous."""

from workbench import ir

_ASYNCHRONOUS_BYTES = (4, 8, 16)  # the sizes that cp.async has


def start_copies_early(function: ir.Function) -> ir.Function:
    """Make a copy from global memory asynchronous if a wait covers its tile.

    Before:                                After:
        copy(tile[t], A[i], lanes=4)           copy_async(tile[t], A[i], lanes=4)
    """
    awaited = {name for wait in ir.find_all(function.body, ir.WaitCopies) for name in wait.tiles}
    notes = []

    def start(statement: ir.Stmt) -> ir.Stmt:
        match statement:
            case ir.Copy(target, source) | ir.Store(target, ir.Element() as source) if (
                target.buffer.name in awaited
            ):
                lanes = getattr(statement, "lanes", 1)
                size = lanes * target.dtype.itemsize
                if source.buffer.scope is ir.Scope.GLOBAL and size in _ASYNCHRONOUS_BYTES:
                    notes.append(f"{target.buffer.name} is filled by asynchronous {size}-byte copies.")
                    return ir.Copy(target, source, lanes, asynchronous=True)
        return statement

    return function.with_body(ir.map_statements(function.body, start), *notes) if awaited else function
