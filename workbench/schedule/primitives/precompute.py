"""Making a part of a tensor's formula a tensor of its own, such as a contraction's operand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench import ir
from workbench.arith import negated, simplify
from workbench.errors import ScheduleError
from workbench.frontend import Computed
from workbench.frontend.range_checks.reads import reads_inside
from workbench.schedule.loop_nest import Loop, Nest
from workbench.schedule.primitives.loops import find_together, whole_number
from workbench.schedule.reductions import extents_of, reductions_in, separate_reductions
from workbench.schedule.state import State


class Part(NamedTuple):
    """A part of a formula that reads memory, and depends on only some of the loops."""

    written: ir.Expr  # in terms of the tensor's axes
    value: ir.Expr  # in terms of its loops
    path: frozenset[ir.Expr]  # the conditions of the `where`s around all its uses, in terms of the loops
    is_conditional: bool  # whether a `where` stands around any use


def parts_over(state: State, nest: Nest, loops: Sequence[Loop]) -> list[Part]:
    """The largest parts of a tensor's terms, or else of its formula, that depend on no other loops.

    If the terms hold the reduction of an inlined tensor, that is the only kind of part.
    """
    domain, [body] = nest.domain(), state.expanded([nest.tensor.body])
    others = {var for loop, var in zip(nest.loops, domain.variables) if loop not in loops}
    own = [reduction for reduction in reductions_in(body) if reduction.axes == nest.reduction_axes]
    roots = [term for reduction in own for term in reduction.term] or [body]
    has_inlined = state.formula(nest) is None
    roots = [body.value] if isinstance(body, ir.Update) else roots

    def is_leaf(node: ir.Expr) -> bool:
        return isinstance(node, ir.Element | ir.Reduce) or not node.buffers

    order = list(
        dict.fromkeys(node for root in roots for node in ir.postorder(root, lambda n: not is_leaf(n)))
    )
    mixed: set[ir.Expr] = set()  # the nodes that depend on other loops
    for node in order:
        # A node may need fewer loops than its operands do, as `where(c, x, x)` does.
        may_depend = is_leaf(node) or not mixed.isdisjoint(node.operands)
        is_other_kind = has_inlined and not isinstance(node, ir.Reduce)
        if (
            is_other_kind
            or not _needs_only(node, nest.axes)
            or (may_depend and not others.isdisjoint(domain.in_loops(node).variables))
        ):
            mixed.add(node)
    paths: dict[ir.Expr, list[frozenset[ir.Expr]]] = {root: [frozenset()] for root in roots}
    conditional: set[ir.Expr] = set()
    parts = []
    for node in reversed(order):
        if node not in paths or not node.buffers:
            continue
        path = frozenset.intersection(*paths[node])
        if node not in mixed:
            parts.append(Part(node, domain.in_loops(node), path, node in conditional))
        elif not is_leaf(node):
            for operand, test in zip(node.operands, _conditions_of_operands(node)):
                paths.setdefault(operand, []).append(path.union(ir.conjuncts(domain.in_loops(test))))
                if node in conditional or test is not ir.TRUE or isinstance(node, ir.Iterate):
                    conditional.add(operand)
    return parts[::-1]


def _needs_only(node: ir.Expr, loops: Sequence[ir.Var]) -> bool:
    """Whether these loops give it a value, without a scan's other elements or a loop inside the formula."""
    return ir.is_pointwise(node) and all(
        var in loops for var in node.variables if var.role in (ir.Role.LOOP, ir.Role.TEMPORARY)
    )


def _inlined_reduction(nest: Nest) -> ScheduleError:
    reason = "it would still hold the reduction of an inlined tensor"
    fix = "name all the loops of that reduction, or take this step before that `inline`"
    return ScheduleError("precompute", f"a part of {nest.name!r}", reason, fix)


def _conditions_of_operands(node: ir.Expr) -> Sequence[ir.Expr]:
    """For each operand, the condition under which the node evaluates it."""
    if isinstance(node, ir.Select):
        return ir.TRUE, node.condition, negated(node.condition)
    return [ir.TRUE] * len(node.operands)


def precompute(state: State, name: str, loop_names: Sequence[str], part: int, rounded: bool) -> State:
    nest, loops = find_together(state, "precompute", loop_names)
    culprit, indices = f"{name!r} over {', '.join(map(repr, loop_names))}", nest.loop_indices()
    if not isinstance(name, str) or not name or name in state.names:
        raise ScheduleError("precompute", culprit, "it needs a new name", "choose another")
    if any(loop.key not in indices for loop in loops) or state.aliases:
        raise ScheduleError(
            "precompute", culprit, "it follows a remap, a raster or an alias", "take this step first"
        )
    parts = parts_over(state, nest, loops)
    if not parts and state.formula(nest) is None:
        raise _inlined_reduction(nest)
    if whole_number("precompute", culprit, "part", part, 0) >= len(parts):
        found = " and ".join(f"`{each.value}`" for each in parts) or "none"
        reason = f"the parts of {nest.name!r} that depend on no other loops are {found}"
        raise ScheduleError("precompute", culprit, reason, "name all the loops of a part, and count from 0")
    chosen, domain = parts[part], nest.domain()
    variables = [domain.variables[nest.loops.index(loop)] for loop in loops]
    value = _stored_value(culprit, _guarded(culprit, chosen, variables, nest, state), chosen.value, rounded)
    axes = tuple(replace(var, owner=f"{name}[]") for var in variables)
    buffer = ir.Buffer(name, value.dtype, extents_of(axes))
    read = buffer[tuple(simplify(indices[loop.key]) for loop in loops)].astype(chosen.written.dtype)
    if ir.is_tf32(chosen.written):  # rounding again changes nothing, and keeps the product on tensor cores
        read = ir.apply("tf32", read)
    [body] = state.expanded([nest.tensor.body])

    def with_read(root: ir.Expr) -> ir.Expr:
        # Inside another part or an index, it may stand under other conditions than those that guard it here.
        whole = {each.written for each in parts}
        return ir.transform(
            root,
            lambda node: read if node is chosen.written else node,
            lambda node: node not in whole and not isinstance(node, ir.Element),
        )

    terms: dict[ir.Expr, ir.Expr] = {
        node: with_read(node) for node in reductions_in(body) if node.axes == nest.reduction_axes
    }  # outside them, a term's loops do not run
    body = (
        ir.transform(body, lambda n: terms.get(n, n), lambda n: n not in terms) if terms else with_read(body)
    )
    reader = replace(nest.with_body(body), precomputed=(*nest.precomputed, (chosen.written, read)))
    if state.formula(reader) is None:
        raise _inlined_reduction(nest)
    tensor = Computed(buffer, axes, ir.substitute(value, dict(zip(variables, axes))))
    nests: dict[str, Nest] = {}
    for other in state.nests.values():
        if other is nest:
            nests |= {t.buffer.name: Nest.plain(t) for t in separate_reductions(tensor, state.names | {name})}
        nests[other.name] = reader if other is nest else other
    return replace(state, nests=nests)


def _guarded(culprit: str, part: Part, variables: Sequence[ir.Var], nest: Nest, state: State) -> ir.Expr:
    """The condition under which the part is to be computed: that under which it was, if it reads by it."""
    domain = nest.domain()
    conditions = [*(guard.condition for guard in domain.guards), *sorted(part.path, key=str)]
    usable = [test for test in conditions if _needs_only(test, variables) and not test.buffers]
    is_gathered = any(isinstance(node, ir.Checked) for node in ir.postorder(part.value))
    is_gathered &= not (isinstance(part.value, ir.Reduce) and _reads_real_elements(state, nest))
    for test in (ir.TRUE, ir.all_of(usable)) if not (is_gathered and part.is_conditional) else ():
        if reads_inside(ir.Select(test, part.value, ir.const(0, part.value.dtype)), tuple(variables)):
            return ir.all_of(usable) if is_gathered else test
    reason = f"`{part.value}` stays inside its tensors only under a condition on other loops, or on data"
    raise ScheduleError("precompute", culprit, reason, "put that part in a wb.where of its own")


def _reads_real_elements(state: State, nest: Nest) -> bool:
    """Whether each read of an inlined reduction is of an element that it has, whatever the reader's mask.

    As a tensor, the reduction made its index checks for all those elements, so making them again is no error.
    """
    reads = [read for read in ir.loads(nest.tensor.body) if reductions_in(state.expanded([read])[0])]
    return bool(reads) and all(
        not ir.nodes_of_kind(read, ir.Checked)
        and read.buffer.name in state.inlined
        and state.inlined[read.buffer.name].reduction_axes
        and reads_inside(read, nest.axes)
        for read in reads
    )


def _stored_value(culprit: str, test: ir.Expr, value: ir.Expr, rounded: bool) -> ir.Expr:
    """The value, or 0 where the test fails, in the narrowest type that is exact or that `rounded` allows."""
    if rounded and not isinstance(value, ir.Roundable):
        reason = f"`{value}` is not a contraction's operand whose NumPy type is a 16-bit float"
        raise ScheduleError("precompute", culprit, reason, "leave out `rounded`, or convert it with astype")
    dtype = ir.narrowest_type(value if rounded else ir.unrounded(value))
    dtype = ir.INT64 if dtype is ir.INDEX else dtype  # launches may differ in their index's width
    stored = value if isinstance(value, ir.Reduce) else _narrowed(ir.unrounded(value), dtype)
    return stored if test is ir.TRUE else ir.Select(test, stored, ir.const(0, dtype))


def _narrowed(value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    """`value.astype(dtype)`, without widening what is only moved."""
    match value:
        case ir.Cast(inner) if inner.dtype is dtype and ir.narrowest_type(value) is dtype:
            return inner
        case ir.Select(test, then, otherwise) if value.dtype is not dtype:
            return ir.Select(test, _narrowed(then, dtype), _narrowed(otherwise, dtype))
    return simplify(value.astype(dtype))
