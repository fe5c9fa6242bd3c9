"""The template for direct convolutions: a thread takes several filters for a short run of pixels.

The block stages its pixels with their halo. A reduction that reads each result once, such as pooling, can be
the root of the launch: the convolution is then computed in its threads' registers, and never stored.
"""

import math

from workbench.auto.analysis import Computation, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.convolution_tiles import ConvolutionTile, TileSearch
from workbench.auto.templates.convolutions import Convolution, drivers_in, own_drivers
from workbench.ir import Var

_MOST_SERIAL_TILES = 8  # that one block reduces in turn, rather than leave them to split-K
_MOST_HELD_PIXELS = 36  # in a thread's registers, beside its accumulators
_MOST_UNROLLED_PRODUCTS = 2048  # in the code of one channel, to stay within the instruction cache


def schedule_convolution(
    build: ScheduleBuilder, convolution: Convolution, root: Computation, keeps: bool = False
) -> None:
    comp = convolution.computation
    drivers = own_drivers(convolution) if root is comp else drivers_in(root, convolution)
    assert drivers is not None
    search = TileSearch(convolution, drivers, build.target)
    tile = search.choose(build)
    build.note(
        f"{convolution.describe()}. Each thread keeps {tile.filters} filters' results for a few pixels."
    )
    threads, inner = _split_over_threads(build, search, tile, root)
    phases = build.loops(comp.name, [pixel.phase for pixel in convolution.pixels if pixel.phase is not None])
    if root is comp:
        results, used = [*inner, *phases], {*threads, *inner, *phases}
    else:
        build.note(f"{root.name} reads each result of {comp.name} once, so it takes them from registers.")
        last = convolution.pixels[-1].axis
        axes = sorted(comp.spatial, key=lambda axis: (axis in convolution.pixel_axes, axis is last))
        own = build.loops(comp.name, axes)
        results, used = [*(loop for loop in own if loop not in phases), *phases], {*threads, *inner}
    serial, step, image_level, weights_level = _reduction_loops(build, convolution, search, tile)
    if root is comp:
        blocks = [loop for loop in build.loops(comp.name, comp.spatial) if loop not in used]
        block = build.grid(_filters_last(build, blocks, root, search), [*threads, *serial, *results])
        build.take("stage", comp.name, "local", at=_bind_threads(build, threads))
        if tile.stages_results:
            build.take("stage", comp.name, "shared", at=block)
    else:
        build.take(
            "compute_at",
            comp.name,
            _arrange_reader(build, root, search, threads, inner),
            **({"keep": True} if keeps else {}),
        )
        build.reorder(*serial, *results)
    is_wide = (
        root is comp
        and not tile.stages_results
        and vector_lanes([comp.store], convolution.pixel_axes[-2:]) > 1
    )
    for loop in results:
        build.take("vectorize" if is_wide and phases and loop is results[-1] else "unroll", loop)

    steps = volume(comp.reducing) // volume(convolution.taps) > tile.channels
    buffers = build.choose("buffers", (1, 2), 2) if steps and build.target.has_async_copy else 1
    sides = [(convolution.image, convolution.pixel_axes, image_level)]
    sides += [(weights, [convolution.filters], weights_level) for weights in convolution.weights]
    for read, axes, level in sides:
        # A tile is turned on its way in, if need be, so that a thread's pixels or filters are adjacent.
        moves = [not index.variables.isdisjoint(axes) for index in read.indices]
        order = sorted(range(len(moves)), key=moves.__getitem__)
        turned = {"layout": order, "pad": 4, "width": 1} if any(moves) and not moves[-1] else {}
        build.stage_operand(read.buffer.name, step, buffers=buffers, **turned)
        build.take("stage", read.buffer.name, "local", at=level)
    count = tile.filter_threads * tile.column_threads * tile.row_threads * tile.plane_threads
    held = tile.filters * tile.run * search.words
    for pixel in convolution.pixels:
        held *= search.unit(pixel)
    if (
        held <= 64 and (blocks_wanted := 16 // -(-count // 32)) > 1
    ):  # 128 registers are enough for 64 accumulators
        build.take("min_blocks", blocks_wanted, root.name)


def _split_over_threads(
    build: ScheduleBuilder, search: TileSearch, tile: ConvolutionTile, root: Computation
) -> tuple[list[str], list[str]]:
    """Split the root's loops. Return those over threads, from filters to columns, and those within one."""
    convolution, drivers = search.convolution, search.drivers
    counts = dict(zip(search.pixels[::-1], (tile.column_threads, tile.row_threads, tile.plane_threads)))
    shares: list[tuple[Var, int, int]] = [(convolution.filters, tile.filters, tile.filter_threads)]
    for pixel in convolution.pixels:
        run = tile.run if pixel is search.run_axis else 1
        shares.append((pixel.axis, run * search.unit(pixel), counts.get(pixel, 1)))
    threads, inner = [], []
    for axis, results, count in shares:
        if driver := drivers.get(axis):
            [loop], name, own = (
                build.loops(root.name, [driver.axis]),
                driver.axis.name,
                results // driver.step,
            )
            is_last = axis is convolution.pixels[-1].axis
            # Along the columns, a thread's results lie a row of threads apart, so that stores coalesce.
            is_strided = is_last and root is convolution.computation
            if own > 1 and not is_strided:
                inner.append(build.split(loop, own, f"{name}_own"))
            if count > 1 or is_last or axis is convolution.filters:
                threads.append(build.split(loop, count, f"{name}_thread"))
            if own > 1 and is_strided:
                inner.append(build.split(loop, own, f"{name}_own"))
    return threads, inner


def _bind_threads(build: ScheduleBuilder, threads: list[str]) -> str:
    """Bind the thread loops, and return the innermost.

    A warp with few columns takes several filters, and not several rows, whose pixels could share a bank.
    """
    filters, *between, columns = threads
    build.take("bind", filters, "threadIdx.y")
    if between:
        build.take("bind", build.fuse(between, "band"), "threadIdx.z")
    build.take("bind", columns, "threadIdx.x")
    return columns


def _filters_last(
    build: ScheduleBuilder, blocks: list[str], root: Computation, search: TileSearch
) -> list[str]:
    """The block loops with the filters' innermost, so that blocks which share pixels run together."""
    filters = build.loops(root.name, [search.drivers[search.convolution.filters].axis])
    return sorted(blocks, key=filters.__contains__)


def _arrange_reader(
    build: ScheduleBuilder, root: Computation, search: TileSearch, threads: list[str], inner: list[str]
) -> str:
    """Order and bind the loops of the convolution's reader, and return its innermost thread loop."""
    loops = {loop.name: loop for loop in build.schedule.loops if loop.tensor == root.name}
    drivers = build.loops(root.name, [driver.axis for driver in search.drivers.values()])
    own = [name for name in loops if name in inner or name not in (*threads, *drivers)]
    own.sort(key=lambda name: loops[name].is_reduction)
    blocks = _filters_last(build, [name for name in drivers if not loops[name].is_reduction], root, search)
    parts = [name for name in drivers if loops[name].is_reduction]
    build.reorder(*blocks, *parts, *threads, *own)
    if blocks:
        build.take("bind", build.fuse(blocks, "block"), "blockIdx.x")
    sizes = [loops[name].extent for name in parts]
    if any(size != 1 for size in sizes) and not (blocks and math.prod(sizes) <= _MOST_SERIAL_TILES):
        build.take("bind", build.fuse(parts, "part"), "blockIdx.y" if blocks else "blockIdx.x")
    for loop in own:
        build.take("unroll", loop)
    return _bind_threads(build, threads)


def _reduction_loops(
    build: ScheduleBuilder, convolution: Convolution, search: TileSearch, tile: ConvolutionTile
) -> tuple[list[str], str, str, str]:
    """Split the channels, and unroll the taps.

    Returns the reduction's loops in order, then those that get the shared tiles, the pixels' registers and
    the weights' registers.
    """
    comp = convolution.computation
    outer = [axis for axis in comp.reducing if axis not in (convolution.channels, *convolution.taps)]
    [step] = build.loops(comp.name, [convolution.channels])
    channel = build.split(step, tile.channels, f"{convolution.channels.name}_in")
    windowed = [p for p in convolution.pixels if p.taps is not None and p.taps is not convolution.channels]
    # Taps whose pixels a thread shares between its results go inside the level of its registers.
    shared = [p for p in windowed if p.phases > 1 or search.unit(p) > 1 or p is search.run_axis]
    while shared and shared[0].phases == 1 and search.cells(shared, tile.run) > _MOST_HELD_PIXELS:
        del shared[0]
    ordered = [*(p for p in windowed if p not in shared), *shared]
    taps = build.loops(comp.name, [p.taps for p in ordered if p.taps is not None])
    products = tile.filters * tile.run
    for pixel in convolution.pixels:
        products *= search.unit(pixel) // pixel.phases
    for loop, count, is_shared in reversed(
        [
            (channel, tile.channels, False),
            *zip(taps, [p.tap_count for p in ordered], [p in shared for p in ordered]),
        ]
    ):
        products *= count
        if is_shared or products <= _MOST_UNROLLED_PRODUCTS:
            build.take("unroll", loop)
    inside = [channel, *taps]
    return [*build.loops(comp.name, outer), step, *inside], step, inside[-1 - len(shared)], inside[-1]
