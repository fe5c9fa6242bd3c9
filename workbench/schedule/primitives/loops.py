"""The primitives that rearrange or mark one tensor's loops. Each gives a new state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from workbench.errors import ScheduleError, suggest
from workbench.ir import LoopKind, replace
from workbench.schedule.loop_nest import Loop, Nest, loop_names
from workbench.schedule.state import State
from workbench.targets import GPU_AXES

MAX_LOOPS = 64
_INSTRUCTIONS = ("mma", "wgmma")


def whole_number(step: str, culprit: str, name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**62:
        raise ScheduleError(step, culprit, f"{name} is {value!r}", f"give a whole number of at least {least}")
    return value


def require_plain(step: str, loop: Loop) -> None:
    """Refuse a loop that is already bound, unrolled or vectorized."""
    if loop.axis or loop.kind is not LoopKind.SERIAL:
        reason = f"it is already {f'bound to {loop.axis}' if loop.axis else loop.kind}"
        fix = "split and fuse first, then give each loop one role"
        raise ScheduleError(step, repr(loop.name), reason, fix)


def require_new_names(step: str, nest: Nest, old: Sequence[Loop], names: Any, count: int) -> None:
    """Check that `names` are `count` legal names for the loops that replace `old`."""
    refusal = partial(ScheduleError, step, ", ".join(repr(loop.name) for loop in old))
    is_sequence = isinstance(names, list | tuple) and len(names) == count
    if not is_sequence or not all(isinstance(name, str) and name and "." not in name for name in names):
        raise refusal(f"`into` is {names!r}", f"give {count} loop name(s), without dots")
    taken = [loop.name for loop in nest.loops if loop not in old]
    for name in names:
        if name in taken:
            raise refusal(f"{nest.name} would have two loops {name!r}", "choose another name")
        taken.append(name)
    if len(taken) > MAX_LOOPS:
        raise refusal(f"a tensor may have at most {MAX_LOOPS} loops", "fuse some of them")


def _default_names(nest: Nest, old: Sequence[Loop], *endings: str) -> list[str]:
    """Names made from those of the old loops, which the new ones replace."""
    stem = "_".join(loop.name for loop in old)
    return loop_names([stem + ending for ending in endings], [loop for loop in nest.loops if loop not in old])


def find_together(state: State, step: str, names: Sequence[str]) -> tuple[Nest, list[Loop]]:
    """The loops of these names, which must be distinct loops of one tensor."""
    matches = [state.find(step, name) for name in names]
    refusal = partial(ScheduleError, step, ", ".join(map(repr, names)))
    if len({nest.name for nest, _ in matches}) > 1:
        meant = ", ".join(f"{nest.name}.{loop.name}" for nest, loop in matches)
        raise refusal(f"they are loops of different tensors ({meant})", "name them as 'T.i'")
    if not matches or len({loop for _, loop in matches}) < len(matches):
        raise refusal("it takes distinct loops", "name each loop once")
    return matches[0][0], [loop for _, loop in matches]


def split(state: State, name: str, factor: int, into: Sequence[str] | None) -> State:
    """Replace a loop by an outer one, and an inner one of `factor` iterations."""
    nest, loop = state.find("split", name)
    names = _default_names(nest, [loop], "_outer", "_inner") if into is None else into
    require_plain("split", loop)
    require_new_names("split", nest, [loop], names, 2)
    whole_number("split", repr(name), "the factor", factor)
    return state.with_transformed_nest(nest.split(loop, factor, names))


def fuse(state: State, names: Sequence[str], into: str | None) -> State:
    nest, loops, name = _to_fuse(state, "fuse", names, into)
    return state.with_transformed_nest(nest.fuse(loops, name))


def raster(state: State, names: Sequence[str], band: int, into: str | None) -> State:
    nest, (rows, columns), name = _to_fuse(state, "raster", names, into)
    culprit = ", ".join(map(repr, names))
    if rows.is_reduction:
        raise ScheduleError("raster", culprit, "they are reduction loops", "fuse them instead")
    height = whole_number("raster", culprit, "the band", band)
    return state.with_transformed_nest(nest.raster(rows, columns, height, name))


def _to_fuse(state: State, step: str, names: Sequence[str], into: str | None) -> tuple[Nest, list[Loop], str]:
    """Loops that can become one, with their nest and the new loop's name."""
    nest, loops = find_together(state, step, names)
    refusal = partial(ScheduleError, step, ", ".join(map(repr, names)))
    first = nest.loops.index(loops[0])
    for loop in loops:
        require_plain(step, loop)
    if list(nest.loops[first : first + len(loops)]) != loops:
        raise refusal("each must stand directly inside the one before", "reorder them first")
    if len({loop.is_reduction for loop in loops}) > 1:
        reason = "one loop cannot run over both a reduction's terms and the results"
        raise refusal(reason, "fuse reduction loops only with each other")
    name = _default_names(nest, loops, "")[0] if into is None else into
    require_new_names(step, nest, loops, [name], 1)
    return nest, loops, name


def reorder(state: State, names: Sequence[str]) -> State:
    nest, loops = find_together(state, "reorder", names)
    wanted = iter(loops)
    reordered = tuple(next(wanted) if old in loops else old for old in nest.loops)
    return state.with_nest(replace(nest, loops=reordered))


def mark(state: State, step: str, name: str, kind: LoopKind) -> State:
    nest, loop = state.find(step, name)
    if loop.kind is not kind:
        require_plain(step, loop)
    return state.with_nest(nest.marked(loop, kind))


def bind(state: State, name: str, axis: str) -> State:
    """Mark a loop as spread over a GPU axis, which no other loop of its tensor may have."""
    nest, loop = state.find("bind", name)
    if axis not in GPU_AXES:
        raise ScheduleError("bind", repr(name), f"{axis!r} is not a GPU axis", suggest(axis, GPU_AXES))
    require_plain("bind", loop)
    for other in nest.loops:
        if other.axis == axis:
            reason = f"{other.name!r} is already bound to {axis}, and the two would always be equal"
            raise ScheduleError("bind", repr(name), reason, "fuse the two loops first, or use another axis")
    return state.with_nest(nest.marked(loop, axis=axis))


def grid_stride(state: State, name: str, blocks: int, threads: int, into: Sequence[str] | None) -> State:
    nest, loop = state.find("stride over", name)
    names = _default_names(nest, [loop], "_step", "_block", "_thread") if into is None else into
    require_new_names("stride over", nest, [loop], names, 3)
    step, block, thread = (f"{nest.name}.{label}" for label in names)
    state = split(split(state, name, threads, names[1:]), block, blocks, names[:2])
    return reorder(bind(bind(state, block, "blockIdx.x"), thread, "threadIdx.x"), (block, thread, step))


def persistent(state: State, name: str, blocks: int, into: Sequence[str] | None) -> State:
    nest, loop = state.find("make persistent", name)
    names = _default_names(nest, [loop], "_wave", "_block") if into is None else into
    require_plain("make persistent", loop)
    whole_number("make persistent", repr(name), "the number of blocks", blocks)
    require_new_names("make persistent", nest, [loop], names, 2)
    wave, block = (f"{nest.name}.{label}" for label in names)
    return reorder(bind(split(state, name, blocks, names), block, "blockIdx.x"), (block, wave))


def tensorize(state: State, names: Sequence[str], instruction: str) -> State:
    nest, loops = find_together(state, "tensorize", names)
    if instruction not in _INSTRUCTIONS:
        reason = "tensor cores have no such instruction"
        raise ScheduleError("tensorize with", repr(instruction), reason, suggest(instruction, _INSTRUCTIONS))
    for loop in loops:
        require_plain("tensorize", loop)
    if [loop.is_reduction for loop in loops] != [False, False, True]:
        reason = "it takes a row loop, a column loop and a reduction loop, in that order"
        fix = "write tensorize('i', 'j', 'k')"
        raise ScheduleError("tensorize", ", ".join(map(repr, names)), reason, fix)
    keys = tuple(loop.key for loop in loops)
    return state.with_nest(replace(nest, tensorized=keys, instruction=instruction))


def specialize(state: State, tensor: str | None) -> State:
    return state.with_nest(replace(state.nest("specialize the warps of", tensor), has_producer_warp=True))


def min_blocks(state: State, count: int, tensor: str | None) -> State:
    nest = state.nest("set min_blocks of", tensor)
    return state.with_nest(replace(nest, min_blocks=whole_number("set", "min_blocks", "the count", count)))
