"""What a target allows one launch: threads, blocks and memory."""

import math
from collections.abc import Mapping

from workbench import ir
from workbench.arith import bounds
from workbench.errors import ScheduleError
from workbench.passes.launch_shape import loops_by_axis
from workbench.targets import BLOCK_AXES, GPU_AXES, THREAD_AXES, WARP, WIDEST_ACCESS

TILE_ALIGNMENT = 1024  # bytes: 8 rows of the widest swizzle


def shared_bytes(function: ir.Function) -> dict[ir.Buffer, int]:
    """The bytes that each shared buffer takes, with its padding. They lie end to end in this order.

    The tiles of Hopper's asynchronous units come first, as each must start where a swizzle's pattern does.
    """
    sizes = _bytes(function, ir.Scope.SHARED)
    tiles = ir.async_tiles(function.body) if sizes and function.target.has_bulk_copy else ()
    return {b: -(-size // TILE_ALIGNMENT) * TILE_ALIGNMENT for b, size in sizes.items() if b in tiles} | {
        buffer: size for buffer, size in sizes.items() if buffer not in tiles
    }


def _bytes(function: ir.Function, scope: ir.Scope) -> dict[ir.Buffer, int]:
    sizes = {}
    for buffer in ir.allocations(function.body, scope):
        if buffer.static_shape is None:
            reason = f"its shape {buffer.shape} is not known when the kernel is compiled"
            fix = "let localize_buffers shrink it"
            raise ScheduleError("keep", f"{buffer.name!r} in {scope} memory", reason, fix)
        size = math.prod(buffer.static_shape) * buffer.dtype.itemsize
        sizes[buffer] = -(-size // WIDEST_ACCESS) * WIDEST_ACCESS
    return sizes


def check_memory(function: ir.Function) -> None:
    """Refuse a function that needs more shared or local memory than its target has."""
    target = function.target
    limits = {ir.Scope.SHARED: target.max_shared_bytes, ir.Scope.LOCAL: target.max_local_bytes}
    for scope, limit in limits.items():
        sizes = shared_bytes(function) if scope is ir.Scope.SHARED else _bytes(function, scope)
        if (total := sum(sizes.values())) > limit:
            largest = sorted(sizes, key=lambda buffer: -sizes[buffer])[:6]
            culprit = " and ".join(f"{buffer.name!r} ({sizes[buffer]} bytes)" for buffer in largest)
            reason = f"{total} bytes of {scope} memory are needed; the {target.name} allows {limit}"
            fix = "use smaller tiles, or place them at a loop further in"
            raise ScheduleError("fit", culprit, reason, fix)


def check_limits(function: ir.Function, sizes: Mapping[str, int] | None = None) -> None:
    """Refuse a grid or block over the target's limits. Symbolic extents are checked only with `sizes`."""
    target, extents = function.target, {}
    for axis in GPU_AXES:
        extent = function.extent(axis)
        extents[axis] = ir.evaluate_size(extent, sizes or {}) if sizes or isinstance(extent, ir.Const) else 1

    def culprit(*axes: str) -> str:
        loops = loops_by_axis(function.body)
        longest = {axis: max(loops[axis], key=lambda loop: bounds(loop.stop)[1]).var for axis in loops}
        names = {axis: repr(var.name) for axis, var in longest.items() if var.role is not ir.Role.GPU}
        return " x ".join(f"{names.get(axis, axis)} ({extents[axis]})" for axis in axes if extents[axis] > 1)

    threads = math.prod(extents[axis] for axis in THREAD_AXES)
    if threads > target.max_threads:
        reason = f"a block would have {threads} threads, and the {target.name} allows {target.max_threads}"
        fix = "split the loop, and bind its outer part to a block axis or leave that serial"
        raise ScheduleError("bind", culprit(*THREAD_AXES), reason, fix)
    for axis, limit in zip(GPU_AXES, target.max_grid + target.max_block):
        if extents[axis] > limit:
            kind, roomiest = ("grid", BLOCK_AXES[0]) if axis in BLOCK_AXES else ("block", THREAD_AXES[0])
            allowed = f"the {target.name} allows {limit} on {axis}"
            reason = f"{kind} {axis[-1]} would be {extents[axis]}, and {allowed}"
            rebind = f"bind it to {roomiest}, which allows more, or split it"
            fix = "split the loop" if axis == roomiest else rebind
            raise ScheduleError("bind", culprit(axis), reason, fix)


def check_tensor_cores(function: ir.Function) -> None:
    """Refuse a block that parts the threads which issue a product together."""
    kinds = ir.MatrixMultiply | ir.WarpgroupMultiply
    products = [statement for statement in ir.walk(function.body) if isinstance(statement, kinds)]
    sides = [extent.value for extent in function.block if isinstance(extent, ir.Const)]
    for mma in {product.instruction for product in products} if len(sides) == len(THREAD_AXES) else ():
        team, threads = mma.warps * WARP, math.prod(sides)
        if sides[0] % team and threads > sides[0]:
            reason = f"another loop makes threadIdx.x {sides[0]} long, which parts teams of {team} threads"
            raise ScheduleError("issue", mma.name, reason, f"bind only multiples of {team} to threadIdx.x")
