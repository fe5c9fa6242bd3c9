"""The template for direct convolutions: a thread takes several filters for a short run of pixels.

The block stages its pixels with their halo. A reduction that reads each result once, such as pooling, can be
the root of the launch: the convolution is then computed in its threads' registers, and never stored.
"""

import math
from typing import NamedTuple

from workbench.auto.analysis import Computation, vector_lanes, volume
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.templates.convolution_costs import block_tiles, choose_tile, reduced_tiles, serial_tiles
from workbench.auto.templates.convolution_tiles import ConvolutionTile
from workbench.auto.templates.convolutions import Convolution
from workbench.targets import WARP

_MOST_HELD_PIXELS = 36  # in a thread's registers, beside its accumulators
_MOST_UNROLLED_PRODUCTS = 2048  # in the code of one channel, to stay within the instruction cache
_RESIDENT_WARPS = 16  # this leaves a thread 128 registers, which is enough for the usual accumulators


def schedule_convolution(build: ScheduleBuilder, convolution: Convolution) -> None:
    """Schedule a convolution in a launch of its own."""
    comp, tile = convolution.computation, choose_tile(build, convolution, convolution.computation)
    threads, own = _split_over_threads(build, tile, comp)
    phases = _phase_loops(build, convolution)
    serial = _reduction_loops(build, tile)
    blocks = [loop for loop in build.loops(comp.name, comp.spatial) if loop not in phases]
    block = build.grid(_filters_last(build, tile, comp, blocks), [*threads, *serial.loops, *own, *phases])
    build.take("stage", comp.name, "local", at=_bind_threads(build, threads))
    if tile.stages_results:
        build.take("stage", comp.name, "shared", at=block)
    elif phases and vector_lanes([comp.store], convolution.pixel_axes[-2:]) > 1:
        build.take("vectorize", phases.pop())
    for loop in (*own, *phases):
        build.take("unroll", loop)
    _stage_operands(build, tile, serial, comp)


def schedule_inside(
    build: ScheduleBuilder, convolution: Convolution, reader: Computation, keeps: bool
) -> None:
    """Schedule a reduction, with the convolution that it reads computed in its threads' registers."""
    comp, tile = convolution.computation, choose_tile(build, convolution, reader)
    level = _arrange_reader(build, tile, reader, *_split_over_threads(build, tile, reader))
    build.take("compute_at", comp.name, level, **({"keep": True} if keeps else {}))
    phases, serial = _phase_loops(build, convolution), _reduction_loops(build, tile)
    axes = sorted(comp.spatial, key=lambda axis: (axis in convolution.pixel_axes, axis is tile.columns.axis))
    own = [*(loop for loop in build.loops(comp.name, axes) if loop not in phases), *phases]
    build.reorder(*serial.loops, *own)
    for loop in own:
        build.take("unroll", loop)
    _stage_operands(build, tile, serial, reader)
    _stage_biases(build, convolution, level)
    also = ", and stores them for its other readers" if keeps else ""
    build.note(f"{reader.name} reads each result of {comp.name} once, so it takes them from registers{also}.")


def _stage_biases(build: ScheduleBuilder, convolution: Convolution, level: str) -> None:
    """Load what the epilogue needs for each filter into registers, so that it runs with no edge guards."""
    comp = convolution.computation
    for tensor, [read, *others] in comp.reads_of.items():
        is_operand = read is convolution.image or read in convolution.weights
        if not (is_operand or others) and read.variables.isdisjoint(convolution.pixel_axes):
            build.take("stage", tensor.name, "local", at=level)


def _phase_loops(build: ScheduleBuilder, convolution: Convolution) -> list[str]:
    phases = [pixel.phase for pixel in convolution.pixels if pixel.phase is not None]
    return build.loops(convolution.computation.name, phases)


def _split_over_threads(
    build: ScheduleBuilder, tile: ConvolutionTile, root: Computation
) -> tuple[list[str], list[str]]:
    """Split the root's loops. Return those over threads, from filters to columns, and those within one."""
    convolution, threads, inner = tile.convolution, [], []
    for axis, (results, count) in tile.shares.items():
        if not (driver := tile.drivers.get(axis)):
            continue
        [loop], own = build.loops(root.name, [driver.axis]), results // driver.step
        # Along the columns, a thread's results lie a row of threads apart, so that stores coalesce.
        is_strided = axis is tile.columns.axis and not tile.is_fused
        if own > 1 and not is_strided:
            inner.append(build.split(loop, own, f"{driver.axis.name}_own"))
        if count > 1 or axis in (convolution.filters, tile.columns.axis):
            threads.append(build.split(loop, count, f"{driver.axis.name}_thread"))
        if own > 1 and is_strided:
            inner.append(build.split(loop, own, f"{driver.axis.name}_own"))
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
    build: ScheduleBuilder, tile: ConvolutionTile, root: Computation, blocks: list[str]
) -> list[str]:
    """The block loops with the filters' innermost, so that blocks which share pixels run together."""
    filters = build.loops(root.name, [tile.drivers[tile.convolution.filters].axis])
    return sorted(blocks, key=filters.__contains__)


def _arrange_reader(
    build: ScheduleBuilder, tile: ConvolutionTile, root: Computation, threads: list[str], inner: list[str]
) -> str:
    """Order and bind the loops of the convolution's reader, and return its innermost thread loop."""
    loops = {loop.name: loop for loop in build.schedule.loops if loop.tensor == root.name}
    drivers = build.loops(root.name, [driver.axis for driver in tile.drivers.values()])
    own = [name for name in loops if name in inner or name not in (*threads, *drivers)]
    own.sort(key=lambda name: loops[name].is_reduction)
    blocks = _filters_last(build, tile, root, [name for name in drivers if not loops[name].is_reduction])
    parts = [name for name in drivers if loops[name].is_reduction]
    build.reorder(*blocks, *parts, *threads, *own)
    if blocks:
        build.take("bind", build.fuse(blocks, "block"), "blockIdx.x")
    count = int(reduced_tiles(tile))
    if count > (serial := int(serial_tiles(count, block_tiles(tile), build.target))):
        part = build.fuse(parts, "part")
        if serial > 1:
            build.split(part, serial, "turn")
        build.take("bind", part, "blockIdx.y" if blocks else "blockIdx.x")
    for loop in own:
        build.take("unroll", loop)
    return _bind_threads(build, threads)


class _SerialLoops(NamedTuple):
    """The loops of a convolution's sum, and those of them at which its operands are staged."""

    loops: list[str]
    tiles: str  # in shared memory
    pixels: str  # in registers
    weights: str


def _reduction_loops(build: ScheduleBuilder, tile: ConvolutionTile) -> _SerialLoops:
    """Split the channels, order the taps, and unroll as many of those loops as the code's size allows."""
    convolution, comp = tile.convolution, tile.convolution.computation
    outer = [axis for axis in comp.reducing if axis not in (convolution.channels, *convolution.taps)]
    [step] = build.loops(comp.name, [convolution.channels])
    inside = {build.split(step, tile.channels, f"{convolution.channels.name}_in"): tile.channels}
    # Taps whose pixels a thread shares between its results go inside the level of its registers.
    windowed = {
        p: p.taps for p in convolution.pixels if p.taps is not None and p.taps is not convolution.channels
    }
    shared = [pixel for pixel in windowed if tile.unit(pixel) > 1 or pixel is tile.run_axis]
    while shared and shared[0].phases == 1 and tile.cells(shared) > _MOST_HELD_PIXELS:
        del shared[0]
    for pixel in sorted(windowed, key=shared.__contains__):
        inside[build.loops(comp.name, [windowed[pixel]])[0]] = pixel.tap_count
    products, loops = tile.products_per_tap, list(inside)
    for depth, loop in enumerate(reversed(loops)):
        products *= inside[loop]
        if depth < len(shared) or products <= _MOST_UNROLLED_PRODUCTS:
            build.take("unroll", loop)
    return _SerialLoops(
        [*build.loops(comp.name, outer), step, *loops], step, loops[-1 - len(shared)], loops[-1]
    )


def _stage_operands(
    build: ScheduleBuilder, tile: ConvolutionTile, serial: _SerialLoops, root: Computation
) -> None:
    """Stage the image and the weights in shared memory and then in registers, and limit the registers."""
    convolution = tile.convolution
    build.note(f"{convolution.describe()}. Each thread keeps {tile.results} results in registers.")
    has_steps = volume([convolution.channels]) > tile.channels
    buffers = build.choose("buffers", (1, 2), 2) if has_steps and build.target.has_async_copy else 1
    operands = [(convolution.image, convolution.pixel_axes, serial.pixels)]
    operands += [(weights, [convolution.filters], serial.weights) for weights in convolution.weights]
    for read, axes, level in operands:
        # A tile is turned on its way in, if need be, so that a thread's pixels or filters are adjacent.
        moves = [not index.variables.isdisjoint(axes) for index in read.indices]
        order = sorted(range(len(moves)), key=moves.__getitem__)
        turned = {"layout": order, "pad": 4, "width": 1} if any(moves) and not moves[-1] else {}
        build.stage_operand(read.buffer.name, serial.tiles, buffers=buffers, **turned)
        build.take("stage", read.buffer.name, "local", at=level)
    blocks = _RESIDENT_WARPS // math.ceil(tile.threads / WARP)
    if tile.is_light and blocks > 1:
        build.take("min_blocks", blocks, root.name)
