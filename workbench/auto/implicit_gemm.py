"""Brings a 16-bit convolution to the form of a matmul whose tiles are boxes of the image.

With the channels last, the pixels of a box, shifted by one tap, are a plain tile of the matmul's operand. So
it is filled by wide copies, or by one bulk copy, and the padding is what those give beyond the edges.
"""

import math
from itertools import product

from workbench import ir
from workbench.auto.analysis import fastest_axis, is_symbolic, volume
from workbench.auto.builder import ceil_pow2, powers_of_two
from workbench.auto.operands import OperandPlanner
from workbench.auto.templates.convolutions import Convolution
from workbench.ir.names import fresh_name
from workbench.schedule.lowering.edges import Edges
from workbench.schedule.reductions import reductions_in
from workbench.shared_layouts import MAX_RANK

_BOX_PIXELS, _LEAST_WIDTH = 256, 8
_LEAST_CHANNELS = 16
_ENOUGH_RESULTS, _DEEP = 1 << 20, 2048
_MOST_PADDING = 1.5  # the pixels of all boxes, over those of the result
_LEAST_WORK_TO_REPACK = 1 << 28  # terms; with fewer, launches for the image and the weights cost too much


def plan_implicit_gemm(planner: OperandPlanner, convolution: Convolution) -> tuple[str, ...] | None:
    """Take the steps if the convolution suits them. Returns the names of its row, column and depth axes."""
    build, comp, image = planner.build, planner.comp, convolution.image
    channels, filters = convolution.channels, convolution.filters
    if not _suits(planner, convolution) or not (sides := _box_sides(convolution)):
        return None
    if volume(comp.spatial) < _ENOUGH_RESULTS and volume(comp.reducing) >= _DEEP:
        return None  # too few tiles to fill the GPU, where the plain matmul has split-K
    is_rounded = image.dtype.itemsize != 2
    if is_rounded or image.indices[-1] is not channels:
        if volume(comp.spatial + comp.reducing) < _LEAST_WORK_TO_REPACK:
            return None
        name = fresh_name(f"{image.buffer.name}_channels_last", build.schedule.state.names)
        order = sorted(range(len(image.indices)), key=lambda dimension: image.indices[dimension] is channels)
        options = {"rounded": True} if is_rounded else {}
        build.take("repack", image.buffer.name, name, order, reader=comp.name, **options)
        build.note(f"{name} is {image.buffer.name} with its channels last, so that its tiles are boxes.")
        planner.stored.append(name)
        planner.refresh()
    planner.store_unless_plain([*convolution.taps, filters, channels], filters, channels)

    loops = build.loops(comp.name, list(sides))
    inner = [build.split(loop, side, f"{axis.name}_in") for loop, (axis, side) in zip(loops, sides.items())]
    others = [axis for axis in comp.spatial if axis is not filters]
    outer, [across] = build.loops(comp.name, others), build.loops(comp.name, [filters])
    terms = sorted(comp.reducing, key=lambda axis: axis is channels)
    build.reorder(*outer, across, *inner, *build.loops(comp.name, terms))
    pixel, across = (loop.rpartition(".")[2] for loop in (build.fuse(inner, "pixel"), across))
    box = " x ".join(map(str, sides.values()))
    build.note(f"{convolution.describe()}. Each tap is a matmul on boxes of {box} pixels.")
    planner.refresh()
    depth = build.loops(comp.name, [channels])[0].rpartition(".")[2]
    return (pixel, across, depth) if fastest_axis(comp.store) is filters else (across, pixel, depth)


def _suits(planner: OperandPlanner, convolution: Convolution) -> bool:
    """Whether it sums an image, padded with zeros if at all, over a window and its channels, at stride 1."""
    comp, image, channels = convolution.computation, convolution.image, convolution.channels
    [total] = reductions_in(comp.body)
    factor = next(factor for factor in total.value.operands if image.buffer in factor.buffers)
    plain = ir.unrounded(Edges.zeros(image.buffer).applied_to(factor))
    is_half = ir.narrowest_type(factor).itemsize == 2 and (
        plain is image or ir.converted_read(plain) is image
    )
    is_dense = all(pixel.stride == 1 and pixel.phase is None for pixel in convolution.pixels)
    has_channels = (
        channels in image.indices and image.buffer.shape[image.indices.index(channels)] is channels.stop
    )
    known = {*convolution.pixel_axes, *convolution.taps, convolution.filters, channels}
    return (
        bool(is_half and is_dense and has_channels and convolution.taps)
        and all(axis.stop is ir.ONE for axis in comp.spatial + comp.reducing if axis not in known)
        and len(image.indices) <= MAX_RANK
        and not is_symbolic([channels])
        and volume([channels]) >= _LEAST_CHANNELS
        and volume([channels]) % _LEAST_WIDTH == 0
        and sum(read.buffer is image.buffer for read in ir.loads(total.value)) == 1
        and not planner.build.schedule.state.nests[comp.name].transforms
    )


def _box_sides(convolution: Convolution) -> dict[ir.Var, int]:
    """The widest of the boxes that waste the fewest pixels at the edges. Empty if all waste many."""
    indices = convolution.image.indices
    axes = [axis for index in indices for axis in convolution.pixel_axes if axis in index.variables]
    options = [powers_of_two(1, min(ceil_pow2(volume([axis])), _BOX_PIXELS)) for axis in axes]
    boxes = [box for box in product(*options) if math.prod(box) == _BOX_PIXELS and box[-1] >= _LEAST_WIDTH]

    def padded(box: tuple[int, ...]) -> int:
        return math.prod(math.ceil(volume([axis]) / side) * side for axis, side in zip(axes, box))

    best = min(boxes, key=lambda box: (padded(box), [-side for side in box[::-1]]), default=None)
    if best is None or padded(best) > _MOST_PADDING * volume(axes):
        return {}
    return {axis: side for axis, side in zip(axes, best) if side > 1}
