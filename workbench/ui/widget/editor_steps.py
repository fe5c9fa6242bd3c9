"""The steps that the schedule editor offers, and how the values of its fields become one of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from workbench import ir
from workbench.api import Schedule
from workbench.errors import Error, ScheduleError
from workbench.schedule import LoopInfo
from workbench.schedule.loop_nest import Nest
from workbench.schedule.primitives.balance import Segments
from workbench.schedule.primitives.narrow import narrow
from workbench.schedule.primitives.online import one_pass_sums
from workbench.schedule.scatters import is_update
from workbench.schedule.state import State
from workbench.targets import Target


class EditorStep(NamedTuple):
    """What a step does, and the fields that it may need."""

    purpose: str
    fields: tuple[str, ...] = ()


STEPS = {
    "split": EditorStep("Make two loops of this one", ("factor", "outer", "inner")),
    "fuse": EditorStep("Make one loop of this one and the next inside it"),
    "reorder": EditorStep("Move this loop to the place of another", ("place",)),
    "bind": EditorStep("Spread this loop over blocks or threads", ("axis",)),
    "vectorize": EditorStep("Move this loop's elements in wide loads and stores"),
    "unroll": EditorStep("Write out every iteration"),
    "stage": EditorStep(
        "Keep what one iteration touches of a tensor close by",
        ("tensor", "scope", "pad", "buffers", "swizzle", "bulk"),
    ),
    "tensorize": EditorStep("Run this loop and the two inside it on tensor cores", ("instruction",)),
    "raster": EditorStep("Fuse this loop over tiles with the next, in bands that share the cache", ("band",)),
    "persistent": EditorStep("Have a fixed number of blocks take turns at this loop", ("blocks",)),
    "specialize": EditorStep("Add a producer warp that starts the bulk loads", ("subject",)),
    "compute_at": EditorStep("Compute a producer inside this loop", ("producer",)),
    "inline": EditorStep("Compute a producer where it is read", ("producer",)),
    "precompute": EditorStep(
        "Make a tensor of the part of the formula that needs only some loops",
        ("name", "over", "part", "rounded"),
    ),
    "narrow": EditorStep("Store a tensor in its 16-bit type", ("subject",)),
    "online": EditorStep("Take a sum and the maximum or mean that it needs in one pass", ("subject",)),
    "factor": EditorStep("Reduce runs of a long row in a new tensor first", ("subject", "size")),
    "balance": EditorStep("Share the long rows of a ragged reduction among blocks", ("subject", "size")),
    "tournament": EditorStep("Find the largest elements in rounds", ("subject", "fan")),
    "scatter": EditorStep(
        "Choose how updates are made: shared copies go at this loop", ("subject", "way", "copies")
    ),
}


def _can_narrow(state: State, nest: Nest) -> bool:
    try:
        return bool(narrow(state, nest.name))
    except ScheduleError:
        return False


# The steps that suit only some tensors, each with the test for those. A step with none gets no button.
_SUITS: dict[str, Callable[[State, Nest], object]] = {
    "specialize": lambda state, nest: any(s.is_bulk and s.level.tensor == nest.name for s in state.stagings),
    "narrow": _can_narrow,
    "online": lambda state, nest: one_pass_sums(state, nest.name),
    "factor": lambda _, nest: nest.reduction_axes and not ir.nodes_of_kind(nest.tensor.body, ir.RaggedReduce),
    "balance": lambda _, nest: Segments.of(nest.tensor.body),
    "tournament": lambda _, nest: isinstance(nest.tensor.body, ir.Ranked),
    "scatter": lambda _, nest: is_update(nest.tensor),
}


def subjects_of(step: str, state: State) -> list[str]:
    """The tensors that a step with a `subject` suits."""
    suits = _SUITS.get(step)
    return [name for name, nest in state.nests.items() if suits and suits(state, nest)]


def offered_steps(state: State) -> list[str]:
    """The steps that have something to work on."""
    nests = state.nests.values()
    nodes = ir.postorder_of_all(tensor.body for tensor in state.graph.tensors)
    has_short_operands = any(x.dtype.itemsize <= 2 for x in state.graph.inputs) or any(
        isinstance(node, ir.Apply) and node.op == "tf32" for node in nodes
    )
    has_sums = any(nest.reduction_axes for nest in nests)
    has_tiles = any(nest.reduction_axes and len(nest.tensor.axes) > 1 for nest in nests)
    is_useful = {
        **dict.fromkeys(("compute_at", "inline"), len(nests) > 1),
        **dict.fromkeys(("raster", "persistent"), has_tiles),
        "tensorize": has_sums and has_short_operands,
        "precompute": any(len(nest.loops) > 1 for nest in nests),
        **{step: any(suits(state, nest) for nest in nests) for step, suits in _SUITS.items()},
    }
    return [step for step in STEPS if is_useful.get(step, True)]


def needed_fields(values: Mapping[str, Any], target: Target) -> set[str]:
    """The chosen step's fields, without those that the other fields or the target leave no use for."""
    is_used = {
        **dict.fromkeys(("pad", "buffers", "swizzle"), values["scope"] == "shared"),
        "bulk": values["scope"] == "shared" and target.has_bulk_copy,
        "instruction": target.has_wgmma,
        "copies": values["way"] == "shared",
    }
    return {name for name in STEPS[values["step"]].fields if is_used.get(name, True)}


def with_step(s: Any, values: Mapping[str, Any], siblings: Mapping[str, LoopInfo]) -> Schedule:
    """The schedule after one step. `siblings` are the loops of the chosen loop's tensor."""
    step, loop, names = values["step"], values["loop"], list(siblings)
    from_here = names[names.index(loop) :] if names else []

    def unless_default(**defaults: Any) -> dict[str, Any]:
        return {name: values[name] for name, usual in defaults.items() if values.get(name, usual) != usual}

    match step:
        case "split":
            outer, inner = values["outer"].strip(), values["inner"].strip()
            if not (outer or inner):
                return s.split(loop, values["factor"])
            label = siblings[loop].label
            return s.split(loop, values["factor"], into=(outer or label, inner or label))
        case "fuse" | "raster":
            if len(from_here) < 2:
                raise Error(step, repr(loop), "no loop stands inside it", "pick the outer loop of the two")
            return s.fuse(*from_here[:2]) if step == "fuse" else s.raster(loop, from_here[1], values["band"])
        case "tensorize":
            if len(from_here) != 3:
                fix = "pick the loop over a fragment's rows, with its columns and its terms inside it"
                raise Error("tensorize", repr(loop), "it is not the third loop from the inside", fix)
            return s.tensorize(*from_here, **unless_default(instruction="mma"))
        case "reorder":
            if values["place"] is None:
                raise Error("reorder", repr(loop), "its tensor has no other loop", "split it first")
            order = [name for name in names if name != loop]
            order.insert(names.index(values["place"]), loop)
            return s.reorder(*order)
        case "stage":
            options = unless_default(pad=0, swizzle=False, buffers=1, bulk=False)
            return s.stage(values["tensor"], values["scope"], at=loop, **options)
        case "precompute":
            if not values["over"]:
                raise Error(
                    "precompute", "a part", "no loop is chosen for it", "select its loops under 'over'"
                )
            return s.precompute(
                values["name"].strip(), *values["over"], **unless_default(part=0, rounded=False)
            )
        case "compute_at":
            return s.compute_at(values["producer"], loop)
        case "factor":
            return s.factor(values["subject"], size=values["size"])
        case "scatter":
            private = {"at": loop, "copies": values["copies"]} if values["way"] == "shared" else {}
            return s.scatter(values["subject"], values["way"], **private)
    # The others take their fields in order, after the loop if they are steps of a loop.
    arguments = [values[name] for name in STEPS[step].fields]
    is_of_tensor = not {"subject", "producer"}.isdisjoint(STEPS[step].fields)
    return getattr(s, step)(*arguments) if is_of_tensor else getattr(s, step)(loop, *arguments)
