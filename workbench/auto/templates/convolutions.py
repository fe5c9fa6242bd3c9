"""Recognises direct convolutions, and the reductions that can take a contraction's results from registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from workbench import ir
from workbench.arith import bounds, depends_only_on_sizes, linear, simplify
from workbench.auto.analysis import Computation, fastest_axis, is_symbolic, volume
from workbench.auto.sides import LEAST_REUSE, Sides
from workbench.ir import Apply, Const, Element, Expr, Var
from workbench.schedule.reductions import reductions_in

_MOST_TAPS = 512  # of a window, which a tile holds whole
_MOST_STACKED = 8  # results that a reader makes of one set of terms
_MOST_PHASES = 32  # results of one filter that a thread must hold together


@dataclass(frozen=True, slots=True)
class PixelAxis:
    """One dimension of the image, as in `X[stride*axis + dilation*taps]`.

    In a transposed convolution, `axis` counts input pixels, and each has a `phase` for every output pixel.
    """

    axis: Var
    stride: int
    taps: Var | None
    phase: Var | None
    reach: int  # the pixels that one step of `axis` reads, from the first to the last

    @property
    def phases(self) -> int:
        return volume([self.phase] if self.phase is not None else [])

    def span(self, steps: Any) -> Any:
        """The pixels from the first to the last that this many steps of `axis` read."""
        return (steps - 1) * self.stride + self.reach

    @property
    def tap_count(self) -> int:
        return volume([self.taps] if self.taps is not None else [])


@dataclass(frozen=True, eq=False)
class Convolution:
    """A contraction of one `image` read with weights. With no taps, it is a matmul."""

    computation: Computation
    image: Element
    weights: tuple[Element, ...]
    pixels: tuple[PixelAxis, ...]  # in the order of the result's loops
    filters: Var
    channels: Var  # the reduction axis that tiles advance along

    @staticmethod
    def direct(comp: Computation) -> Convolution | None:
        """The convolution, if it has a window and is best computed directly, rather than as a matmul.

        That needs pixels that lie next to each other in the result. As a matmul, a transposed
        convolution would multiply the zeros between its pixels too.
        """
        convolution = Convolution.of(comp)
        if not convolution or not convolution.taps:
            return None
        last = convolution.pixels[-1]
        is_planar = fastest_axis(comp.store) in (last.axis, last.phase)
        return convolution if is_planar or convolution.phases > 1 else None

    @staticmethod
    def of(comp: Computation) -> Convolution | None:
        if not (sides := Sides.of(comp)) or len(sides.reductions) > 1:
            return None
        options = (
            _oriented(comp, sides, *pair)
            for pair in ((sides.rows, sides.columns), (sides.columns, sides.rows))
        )
        found = [convolution for convolution in options if convolution]
        return max(found, key=lambda c: (len(c.taps), volume(c.pixel_axes)), default=None)

    @property
    def taps(self) -> list[Var]:
        return [pixel.taps for pixel in self.pixels if pixel.taps is not None]

    @property
    def pixel_axes(self) -> list[Var]:
        return [axis for pixel in self.pixels for axis in (pixel.axis, pixel.phase) if axis is not None]

    @property
    def phases(self) -> int:
        return math.prod(pixel.phases for pixel in self.pixels)

    @property
    def is_contiguous(self) -> bool:
        """Whether the last pixel axis runs along the image's last dimension."""
        return self.pixels[-1].axis in self.image.indices[-1].variables

    def describe(self) -> str:
        if not self.taps:
            return f"{self.computation.name} is a matmul with depth {self.channels.name}"
        window = " x ".join(str(axis.stop) for axis in self.taps)
        kind = "transposed convolution" if self.phases > 1 else "convolution"
        return f"{self.computation.name} is a {kind} of {self.image.buffer.name} with a window of {window}"


def _oriented(
    comp: Computation, sides: Sides, pixels: tuple[Var, ...], filters: tuple[Var, ...]
) -> Convolution | None:
    """The convolution whose pixels and filters are these sides, if it is one."""
    weights = tuple(read for read in sides.reads if read.variables.isdisjoint(pixels))
    [image, *others] = [read for read in sides.reads if read not in weights]
    if others or any(index.buffers for index in image.indices) or not _is_padded_read(sides, image, filters):
        return None
    pairs = _phases_of(comp, weights)
    moving = [axis for axis in pixels if axis not in pairs.values()]
    described = [
        _pixel_axis(i, moving, pairs, comp.reducing) for i in image.indices if i.variables & set(moving)
    ]
    found = sorted(filter(None, described), key=lambda pixel: comp.spatial.index(pixel.axis))
    taps = [pixel.taps for pixel in found if pixel.taps is not None]
    channels = [axis for axis in comp.reducing if axis not in taps] or taps
    convolution = Convolution(
        comp, image, weights, tuple(found), filters[-1], max(channels, key=lambda a: volume([a]))
    )
    axes = [*convolution.pixel_axes, *taps]
    is_regular = len(found) == len(described) and len(set(axes)) == len(axes) and set(pixels) <= set(axes)
    is_small = volume(taps) <= _MOST_TAPS and not is_symbolic(taps) and convolution.phases <= _MOST_PHASES
    is_reused = volume(pixels) >= max(LEAST_REUSE, volume(taps)) and volume(comp.reducing) >= 2
    return convolution if is_regular and is_small and is_reused else None


def _is_padded_read(sides: Sides, image: Element, filters: tuple[Var, ...]) -> bool:
    """Whether the image meets the weights as it is, apart from conversions and padding."""
    [reduction] = sides.reductions
    nodes = (node for term in reduction.term for node in ir.postorder(term))
    on_image = [node for node in nodes if image.buffer in node.buffers and node.variables.isdisjoint(filters)]
    return not any(isinstance(node, Apply) for node in on_image)


def _phases_of(comp: Computation, weights: tuple[Element, ...]) -> dict[Var, Var]:
    """For each result index `n*axis + phase` whose `n` phases all use the same weights, the axis's phase."""
    pairs = {}
    for index in comp.store.indices:
        match sorted(linear(index).terms.items(), key=lambda term: -term[1]):
            case [(Var() as axis, count), (Var() as phase, 1)] if volume([phase]) == count <= _MOST_PHASES:
                if all(read.variables.isdisjoint((axis, phase)) for read in weights):
                    pairs[axis] = phase
    return pairs


def _pixel_axis(
    index: Expr, pixels: list[Var], phases: dict[Var, Var], reducing: tuple[Var, ...]
) -> PixelAxis | None:
    """Take apart `stride*y + dilation*r`, or a transposed convolution's `y + (phase - r) // stride`."""
    form, [axis, *others] = linear(index), [axis for axis in pixels if axis in index.variables]
    taps, stride = [tap for tap in reducing if tap in index.variables], form.terms.get(axis, 0)
    rest = simplify(index - stride * axis - form.only(depends_only_on_sizes).expr())
    low, high = bounds(ir.transform(rest, _rounded_up) if axis in phases else rest)[0], bounds(rest)[1]
    is_regular = stride > 0 and rest.variables <= {*taps, phases.get(axis)} and high - low < math.inf
    if others or len(taps) > 1 or not is_regular:
        return None
    return PixelAxis(axis, stride, next(iter(taps), None), phases.get(axis), high - low + 1)


def _rounded_up(node: Expr) -> Expr:
    """A quotient, rounded up. A transposed convolution reads pixels only where that makes no difference."""
    match node:
        case Apply("floordiv", (value, Const(stride))):
            return (value + stride - 1) // stride
    return node


@dataclass(frozen=True, slots=True)
class Driver:
    """The loop that steps through one of a convolution's axes, `step` results at a time."""

    axis: Var
    step: int = 1
    is_reduction: bool = False


def own_drivers(convolution: Convolution) -> dict[Var, Driver]:
    """For a convolution in a launch of its own: each pixel axis and the filters drive themselves."""
    drivers = {pixel.axis: Driver(pixel.axis, pixel.phases) for pixel in convolution.pixels}
    return drivers | {convolution.filters: Driver(convolution.filters)}


def drivers_in(reader: Computation, convolution: Convolution) -> dict[Var, Driver] | None:
    """The loops of a reduction that drive a convolution's axes. None if it reads a result twice.

    Pooling whose windows do not overlap has such loops, and so has a reduction over whole dimensions.
    """
    comp = convolution.computation
    reads = reader.reads_of[comp.buffer]
    if len(reads) > 1 or not any(reads[0] in ir.loads(node) for node in reductions_in(reader.body)):
        return None
    [read], drivers = reads, {}
    seen: list[Expr] = []
    inner = inner_axes(reader)
    for stored, index in zip(comp.store.indices, read.indices):
        owners = [axis for axis in own_drivers(convolution) if axis in stored.variables]
        form = linear(index)
        atoms = sorted(form.terms, key=form.terms.__getitem__, reverse=True)
        if not stored.variables:
            continue
        if len(owners) != 1 or not stored.variables <= {owners[0], *convolution.pixel_axes} or form.constant:
            return None
        axis, step = next(iter(atoms), None), 1
        for tap in reversed(atoms[1:]):  # the windows' taps must be the digits of a number below the step
            is_tap = tap in (*reader.reducing, *inner) and form.terms[tap] == step
            if not (is_tap and isinstance(tap, Var) and isinstance(tap.stop, Const)):
                return None
            step *= volume([tap])
        if not isinstance(axis, Var) or axis in inner or form.terms[axis] != step:
            return None
        drivers[owners[0]] = Driver(axis, step, axis in reader.reducing)
        seen += atoms
    in_terms = {var for node in reductions_in(reader.body) for var in node.variables}  # a stack has one more
    axes = [
        a
        for a in reader.spatial + reader.reducing
        if volume([a]) > 1 and (a in in_terms or a in reader.reducing)
    ]
    if volume(reader.spatial + reader.reducing) > _MOST_STACKED * volume(axes):
        return None
    axes += [axis for axis in inner if volume([axis]) > 1]
    return drivers if sorted(seen, key=id) == sorted(axes, key=id) else None


def inner_axes(reader: Computation) -> list[Var]:
    """The axes of the short reductions that are inlined in a reduction's terms."""
    terms = (term for node in reductions_in(reader.body) for term in node.term)
    return list(dict.fromkeys(axis for term in terms for node in reductions_in(term) for axis in node.axes))
