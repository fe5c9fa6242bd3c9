"""Finds a softmax between two products, and takes the steps that let one launch compute all three.

inline(E), online(O)        the maximum and the sums become one reduction
inline(S), precompute(...)  the first product becomes a tensor with a dimension for each of O's loops
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from workbench import ir
from workbench.auto.analysis import Computation, is_symbolic, volume
from workbench.auto.axis_splitting import with_split_axes
from workbench.auto.builder import ScheduleBuilder
from workbench.auto.operands import OperandPlanner
from workbench.auto.templates.attention import (
    LEAST_KEYS,
    LEAST_WIDTH,
    MOST_WIDTH,
    Attention,
    inlined_scores,
    main_rows,
)
from workbench.errors import ScheduleError
from workbench.ir import Reduce
from workbench.ir.names import fresh_name
from workbench.schedule import BaseSchedule
from workbench.schedule.lowering.online_softmax import shared_exponent
from workbench.schedule.primitives.online import one_pass_sums
from workbench.schedule.reductions import folds_of, reductions_in
from workbench.schedule.state import State

_MOST_BETWEEN = 48  # tensors
_MANY_SCORES = 1 << 16  # storing fewer costs too little for a note
_FULL_TILE = 64  # rows; with fewer queries, the heads that share their keys fill a tile together


def between_products(schedule: BaseSchedule) -> dict[str, list[str]]:
    """For each product that only a softmax and a second product use: the elementwise tensors between."""
    state, found = schedule.state, {}
    outputs, order = {output.name for output in state.graph.outputs}, list(state.nests).index
    for scores, softmax, products, kinds in _softmaxes(state):
        size = volume(state.nests[scores].tensor.axes)
        # An output for each row, such as a log-sum-exp, can be stored on the way. One for each score cannot.
        is_private = all(volume(state.nests[name].tensor.axes) < size for name in softmax & outputs)
        if len(products) == 1 and is_private and all(kinds[name] for name in softmax):
            between = {name for name in softmax - outputs if kinds[name] == "elementwise"}
            found[scores] = sorted(between.union(_masks(state, kinds, softmax)), key=order)
    return found


def note_stored_scores(build: ScheduleBuilder, start: BaseSchedule) -> None:
    """Say what fused attention needs, for each large softmax between products that did not get it."""
    state = start.state
    for scores, softmax, _, kinds in _softmaxes(state):
        is_noted = any(note.startswith(f"{scores} is stored") for note in build.notes)
        is_noted |= scores not in build.schedule.state.nests  # it was fused
        if (
            not is_noted
            and "max" in map(kinds.get, softmax)
            and volume(state.nests[scores].tensor.axes) >= _MANY_SCORES
        ):
            build.note(
                f"{scores} is stored. To stay on the chip, the scores of a softmax must come from one"
                " product, and its weights must go as they are into one more, over the same keys."
            )


def _softmaxes(state: State) -> Iterator[tuple[str, set[str], set[str], dict[str, str]]]:
    """Each product whose exponentials reach others: its name, the tensors between, and those products.

    The last item has every tensor's `_kind`.
    """
    if not _has_exp(state, state.nests):
        return
    kinds, readers = {name: _kind(state, name) for name in state.nests}, defaultdict(list)
    for nest in state.nests.values():
        for read in state.reads(nest):
            readers[read].append(nest.name)
    for scores in (name for name, kind in kinds.items() if kind == "product"):
        inside, products = _up_to_products(state, scores, kinds, readers)
        if products and _has_exp(state, inside | products):
            yield scores, inside, products, kinds


def _up_to_products(
    state: State, scores: str, kinds: Mapping[str, str], readers: Mapping[str, list[str]]
) -> tuple[set[str], set[str]]:
    """The scores and all that comes from them before the next products, and those products."""
    pending, inside, products = [scores], {scores}, set[str]()
    size = volume(state.nests[scores].tensor.axes)

    def precedes_product(name: str) -> bool:
        return products.isdisjoint(state.reads(state.nests[name]))

    while pending:
        for reader in readers[pending.pop()]:
            if kinds[reader] == "product" and volume(state.nests[reader].axes) > size:
                products.add(reader)
            elif reader not in inside and precedes_product(reader):
                inside.add(reader)
                pending.append(reader)
        if len(inside) > _MOST_BETWEEN:
            return set(), set()
    return set(filter(precedes_product, inside)), products


def _masks(state: State, kinds: dict[str, str], readers: Iterable[str]) -> list[str]:
    """The tensors that these read and that are made from indices alone. Inlined, they can bound loops."""
    sources: dict[str, set[str]] = {}
    for name, nest in state.nests.items():
        may_inline = kinds[name] == "elementwise" and nest.tensor.buffer not in state.graph.outputs
        if may_inline and (reads := state.reads(nest)) <= sources.keys() and _is_cheap(nest.tensor.body):
            sources[name] = {name}.union(*(sources[read] for read in reads))
    used = (read for name in readers for read in state.reads(state.nests[name]))
    return [name for read in used for name in sources.get(read, ())]


def _is_cheap(body: ir.Expr) -> bool:
    """Whether it does no arithmetic on floats, as a table of sines does."""
    return not any(isinstance(node, ir.Apply) and node.dtype.is_float for node in ir.postorder(body))


def _kind(state: State, name: str) -> str:
    """One of "elementwise", "product", "max" and "sum". It is empty for any other tensor."""
    nest = state.nests[name]
    if not ir.is_pointwise(nest.tensor.body) or state.is_part_of_scatter(name):
        return ""
    match reductions_in(nest.tensor.body):
        case []:
            return "" if ir.nodes_of_kind(nest.tensor.body, (ir.Iterate, ir.Ranked)) else "elementwise"
        case [total] if (
            type(total) is Reduce and len(total.axes) == 1 and total.reducer.name in ("max", "sum")
        ):
            reads = [read for read in ir.loads(total.value) if total.axes[0] in read.variables]
            # After a reshape, one axis may stand for both the rows and the columns.
            rows = {frozenset(read.indices) if read.divisions else read.variables for read in reads}
            return (
                "product"
                if total.reducer.name == "sum" and len(rows) > 1 and _multiplies(total)
                else total.reducer.name
            )
    return ""


def _multiplies(total: Reduce) -> bool:
    """Whether the term is a product, and is not just an exponential that holds one."""
    nodes = ir.postorder(total.value, lambda node: isinstance(node, ir.Select | ir.Cast))
    return any(isinstance(node, ir.Apply) and node.op in ("mul", "div") for node in nodes)


def _has_exp(state: State, names: Iterable[str]) -> bool:
    bodies = (state.nests[name].tensor.body for name in names)
    return any(
        isinstance(n, ir.Apply) and n.op in ("exp", "exp2") for body in bodies for n in ir.postorder(body)
    )


def take_online(build: ScheduleBuilder, scores: Iterable[str], stored: Collection[str]) -> None:
    """Leave each of these products with one reader, an online softmax, and inline it there.

    The outputs in `stored` need launches of their own.
    """
    for name in scores:
        state = build.schedule.state
        readers = [nest for nest in state.nests.values() if name in state.reads(nest)]
        with suppress(ScheduleError):  # the sums are no softmax after all
            if readers and name in state.nests:
                _take_online(build, name, max(readers, key=lambda nest: volume(nest.axes)).name, stored)


def _take_online(build: ScheduleBuilder, scores: str, name: str, stored: Collection[str]) -> None:
    trial = build.schedule
    if (simpler := trial.simplify(scores)).state is not trial.state:
        trial = simpler
    # The first product's epilogue may hold the exponential itself.
    trial = trial.online(name) if one_pass_sums(trial.state, name) else trial.inline(scores).online(name)
    # Outputs such as the rows' log-sum-exp come from the same maximum and sum.
    state, users = trial.state, {scores}
    for nest in state.nests.values():
        if nest.name != name and not users.isdisjoint(state.reads(nest)):
            users.add(nest.name)
            trial = trial.online(nest.name) if _kind(state, nest.name) == "sum" else trial
    for nest in reversed(state.nests.values()):
        if nest.name in users and nest.name in trial.state.nests:
            if nest.name in stored or name in state.reads(nest) or not _kind(state, nest.name):
                return
            trial = trial.inline(nest.name)
    # A reshape of the result may have put the heads and the columns in one axis.
    trial, comp = with_split_axes(trial, Computation.of(trial.state, name), only_spatial=True)
    if (product := inlined_scores(comp)) is None:
        return
    attention = Attention.of(comp, product)
    widths = [attention.column, attention.depth] if attention else []
    if (
        not attention
        or volume([attention.key]) < LEAST_KEYS
        or min(volume([w]) for w in widths) < LEAST_WIDTH
    ):
        return
    if is_symbolic(widths) or max(volume([axis]) for axis in widths) > MOST_WIDTH:
        build.note(
            f"{scores} is stored, as the rows of its operands and of {name} must have a fixed length"
            f" up to {MOST_WIDTH} to stay on the chip."
        )
        return
    if attention.weighs_each_pair:
        build.note(f"{scores} is stored, as its softmax is multiplied by a factor for each query and key.")
        return
    build.schedule = trial
    build.note(
        f"{name} finds the maximum and the sum of its softmax as it goes, so {scores} is never stored."
    )


def plan_attention(build: ScheduleBuilder, comp: Computation) -> tuple[str, list[OperandPlanner]]:
    """Make the inlined product a tensor, and the three operands plain reads. Returns that tensor's name."""
    planner, exponent = OperandPlanner(build, comp), shared_exponent(folds_of(comp.body)[0])
    assert exponent is not None
    planner.fuse(
        [axis for axis in comp.spatial if axis not in exponent.variables and volume([axis]) > 1], "column"
    )
    planner.fuse(comp.reducing, "key")
    attention = _analysed(comp := Computation.of(build.schedule.state, comp.name))
    rows = [axis for axis in attention.rows if volume([axis]) > 1]
    if len(rows) > 1 and volume([main_rows(rows)]) < _FULL_TILE and not is_symbolic(rows):
        OperandPlanner(build, comp).fuse(rows, "row")
        attention = _analysed(comp := Computation.of(build.schedule.state, comp.name))
    batch = [axis for axis in attention.batch if axis in attention.product.variables]
    name = fresh_name(f"{comp.name}_scores", build.schedule.state.names)
    build.take("precompute", name, *build.loops(comp.name, [*batch, *attention.row, attention.key]))

    scores, comp = Computation.of_all(build.schedule.state, [name, comp.name])
    reads = [*scores.reads, *comp.reads]
    shared = {read.buffer for read in reads if sum(other.buffer is read.buffer for other in reads) > 1}
    on_cores = attention.suits_tensor_cores(build.target)
    first, second = OperandPlanner(build, scores), OperandPlanner(build, comp)
    *row, key = scores.spatial[len(batch) :]
    shared_by = volume(attention.rows)
    sides = [([*row, *scores.reducing], 1), ([key, *scores.reducing], shared_by)]
    for axes, reuse in sides if row else sides[:1]:  # keys that serve one query each need no tile
        first.for_tile([*scores.spatial[: len(batch)], *axes], axes, on_cores, reuse, shared)
    axes = [attention.key, attention.column]
    second.for_tile([*attention.batch, *axes], axes, on_cores, shared_by, shared)
    if not Attention.around(second.comp, first.comp):
        raise _unsuited(comp)
    return name, [first, second]


def _analysed(comp: Computation) -> Attention:
    product = inlined_scores(comp)
    if product is None or not (attention := Attention.of(comp, product)):
        raise _unsuited(comp)
    return attention


def _unsuited(comp: Computation) -> ScheduleError:
    reason = "its indices do not suit tiles"
    return ScheduleError("fuse", f"the softmax of {comp.name!r}", reason, "store its scores")
