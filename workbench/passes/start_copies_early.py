"""start_copies_early: loads into rotating tiles no longer wait for their data."""

from __future__ import annotations

from workbench.ir import Copy, Element, Function, Scope, Stmt, Store, WaitCopies, map_statements, walk

_ASYNCHRONOUS_BYTES = (4, 8, 16)  # the sizes that cp.async has


def start_copies_early(function: Function) -> Function:
    """Make a copy from global memory asynchronous if a wait covers its tile.

    Before:                                After:
        copy(tile[t], A[i], lanes=4)           copy_async(tile[t], A[i], lanes=4)
    """
    awaited = {name for each in walk(function.body) if isinstance(each, WaitCopies) for name in each.tiles}
    notes = []

    def start(statement: Stmt) -> Stmt:
        match statement:
            case Copy(target, source) | Store(target, Element() as source) if target.buffer.name in awaited:
                lanes = getattr(statement, "lanes", 1)
                size = lanes * target.dtype.itemsize
                if source.buffer.scope is Scope.GLOBAL and size in _ASYNCHRONOUS_BYTES:
                    notes.append(f"{target.buffer.name} is filled by asynchronous {size}-byte copies.")
                    return Copy(target, source, lanes, asynchronous=True)
        return statement

    return function.with_body(map_statements(function.body, start), *notes) if awaited else function
