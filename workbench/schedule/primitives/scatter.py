"""The `scatter` primitive: how a scatter's updates reach its cells.

"store"     Y[cell] += value                 only where no two updates have one cell
"atomic"    atomic_add(Y[cell], value)
"shared"    atomic_add(copy[cell], value)    and at the end of a loop, atomic_add(Y[cell], copy[cell])
"""

from dataclasses import replace
from functools import partial

from workbench.errors import ScheduleError, suggest
from workbench.ir import Layout, Scope, Update
from workbench.schedule.primitives.loops import whole_number
from workbench.schedule.state import LoopLevel, Staging, State
from workbench.targets import WARP

_WAYS = ("atomic", "shared", "store")


def scatter(state: State, tensor: str, way: str, at: str | None, copies: int) -> State:
    nest, refusal = state.nest("scatter into", tensor), partial(ScheduleError, "scatter into", repr(tensor))
    if not isinstance(update := nest.tensor.body, Update):
        raise refusal("it has no updates", "name a tensor that `.at[...]` made")
    if way not in _WAYS:
        raise refusal(f"{way!r} is not a way", suggest(way, _WAYS))
    if way == "store" and not update.is_distinct:
        reason = "two updates may have one cell, and plain stores would race"
        raise refusal(reason, "take 'atomic' or 'shared'")
    if (way == "shared") != (at is not None) or (way != "shared" and copies != 1):
        reason = "'shared' needs the loop `at`, and only 'shared' has `at` and `copies`"
        raise refusal(reason, f"write scatter({tensor!r}, 'shared', at='block')")

    stagings = tuple(s for s in state.stagings if not (s.is_result and s.tensor == nest.name))
    if at is not None:
        host, loop = state.find("scatter at", at if "." in str(at) else f"{nest.name}.{at}")
        whole_number("scatter into", repr(tensor), "copies", copies)
        if host is not nest or update.op == "set" or copies > WARP:
            reason = f"there can be up to {WARP} copies, for add, max or min, at one of the tensor's loops"
            raise ScheduleError(
                "scatter into", f"{tensor!r} at {at!r}", reason, "change that, or take 'atomic'"
            )
        level = LoopLevel(nest.name, loop.key)
        stagings += (Staging(nest.name, Scope.SHARED, level, Layout(), width=None, buffers=copies),)
    return replace(state.with_nest(replace(nest, is_atomic=way != "store")), stagings=stagings)
