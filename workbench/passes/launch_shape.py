"""The grid and the block that a function's bound loops ask for."""

from functools import partial, reduce
from math import inf

from workbench import ir
from workbench.arith import bounds, simplify
from workbench.errors import ScheduleError
from workbench.targets import GPU_AXES, THREAD_AXES


def loops_by_axis(body: ir.Body) -> dict[str, list[ir.For]]:
    """The loops that are bound to each GPU axis."""
    loops: dict[str, list[ir.For]] = {}
    for loop in ir.find_all(body, ir.For):
        if loop.axis:
            loops.setdefault(loop.axis, []).append(loop)
    return loops


def with_launch_shape(function: ir.Function) -> ir.Function:
    """The function with a launch that is, along each axis, as long as the longest loop bound to it."""
    loops, extents = loops_by_axis(function.body), []
    for axis in GPU_AXES:
        stops = dict.fromkeys(map(_largest_stop, loops.get(axis, ())))
        extent = simplify(reduce(partial(ir.apply, "max"), stops)) if stops else function.extent(axis)
        extents.append(ir.ONE if extent is ir.ZERO and axis in THREAD_AXES else extent)
    return function.with_body(function.body, grid=tuple(extents[:3]), block=tuple(extents[3:]))


def is_size(expr: ir.Expr) -> bool:
    """Whether it is made of numbers and symbolic sizes alone, and so is known before the launch."""
    return not expr.buffers and all(var.role is ir.Role.SIZE for var in expr.variables)


def _largest_stop(loop: ir.For) -> ir.Expr:
    """A bound on the loop's stop that the host can work out before the launch."""
    if loop.start is ir.ZERO and isinstance(loop.stop, ir.Const):
        return loop.stop
    is_nonnegative = bounds(loop.start)[0] >= 0
    for stop in (loop.stop, loop.var.stop) if is_nonnegative else ():
        if stop is not None and is_size(stop):
            return stop
    if not is_nonnegative or bounds(loop.stop)[1] == inf:
        reason = "ids start at 0, and the launch must be known before the kernel runs"
        raise ScheduleError("bind", repr(loop.var.name), reason, "give its variable a range within [0, size)")
    return ir.const(bounds(loop.stop)[1])
