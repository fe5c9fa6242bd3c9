"""Reordering iterations by an ISL map. ISL generates the new loops, and the old indices in terms of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from workbench.arith import simplify
from workbench.errors import ScheduleError, SetupError
from workbench.extras import how_to_install
from workbench.ir import ONE, ZERO, Const, Expr, Select, Var, apply, conjuncts, const, substitute, variable
from workbench.ir.names import claim_name
from workbench.schedule.loop_nest import Guard, Loop, LoopIndices, LoopKey, Nest
from workbench.schedule.primitives.loops import require_new_names, require_plain
from workbench.schedule.reductions import extents_of
from workbench.schedule.state import State

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "min", "max", "eq", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), "floordiv"),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), "mod"),  # ISL only compares the second with 0
    **dict.fromkeys(("and_", "and_then"), "and"),
    **dict.fromkeys(("or_", "or_else"), "or"),
}


def _isl() -> Any:
    try:
        import islpy
    except ImportError:
        fix = f"{how_to_install('isl')} (not on Windows)"
        raise SetupError("remap", "loops", "that needs islpy, which is not installed", fix) from None
    return islpy


def _refusal(mapping: str, reason: str, fix: str) -> ScheduleError:
    return ScheduleError("remap by", repr(mapping), reason, fix)


def _parse(mapping: str) -> Any:
    isl = _isl()
    try:
        parsed = isl.Map(mapping)
    except (isl.Error, TypeError):
        fix = 'write it as "{ [i, j] -> [i + j, j] }"'
        raise _refusal(mapping, "ISL cannot read it as a map", fix) from None
    if parsed.dim(isl.dim_type.param):
        raise _refusal(mapping, "it has parameters", "write their values into it")
    return parsed


def _restricted(mapping: str, extents: Sequence[Expr]) -> tuple[Any, dict[str, Expr]]:
    """The map on the iterations, checked to be one-to-one, and ISL's parameters for symbolic extents."""
    isl = _isl()
    sizes = {f"n{place}": extent for place, extent in enumerate(extents) if not isinstance(extent, Const)}
    limits = [f"0 <= x{p} < {e.value if isinstance(e, Const) else f'n{p}'}" for p, e in enumerate(extents)]
    points = ", ".join(f"x{place}" for place in range(len(extents)))
    domain = isl.Set(f"[{', '.join(sizes)}] -> {{ S[{points}] : {' and '.join(limits)} }}")
    order = _parse(mapping).set_tuple_name(isl.dim_type.in_, "S").reset_tuple_id(isl.dim_type.out)
    order = order.align_params(domain.get_space()).intersect_domain(domain)
    if not order.is_bijective() or not order.domain().is_equal(domain):
        reason = "it is not one-to-one: each iteration needs exactly one new position, of its own"
        fix = "keep enough of the old loops in the result, as in [i, j] -> [i + j, j]"
        raise _refusal(mapping, reason, fix)
    return order, sizes


def _expression(node: Any, known: dict[str, Expr]) -> Expr:
    """An expression of ISL's syntax tree as IR. `known` has the values of its identifiers."""
    isl = _isl()
    if node.get_type() == isl.ast_expr_type.int:
        return const(node.get_val().to_python())
    if node.get_type() == isl.ast_expr_type.id:
        return known[node.get_id().get_name()]
    op = node.get_op_type().name
    args = [_expression(node.get_op_arg(place), known) for place in range(node.get_op_n_arg())]
    if op in ("cond", "select"):
        return Select(*args)
    return -args[0] if op == "minus" else reduce(lambda a, b: apply(_OPERATORS[op], a, b), args)


@dataclass(frozen=True, slots=True, eq=False)
class _GeneratedNest:
    """ISL's nest as loops that count from 0 over a box, with guards for its real bounds."""

    counters: list[Var]
    guards: list[Expr]
    old_values: list[Expr]


@lru_cache(64)
def _generate(mapping: str, extents: tuple[Expr, ...]) -> _GeneratedNest:
    """Have ISL generate the loops that run a box of these extents in the map's order."""
    isl = _isl()
    order, known = _restricted(mapping, extents)
    rank = order.dim(isl.dim_type.out)
    counters = [variable(f"c{place}", 0, ZERO if order.is_empty() else ONE, "isl") for place in range(rank)]
    if order.is_empty():
        return _GeneratedNest(counters, [], [ZERO] * len(extents))
    build = isl.AstBuild.from_context(isl.Set.universe(order.params().get_space()))
    points = ", ".join(counter.name for counter in counters)
    one_nest = build.set_options(isl.UnionMap(f"{{ [{points}] -> atomic[x] }}"))
    node, guards = one_nest.node_from_schedule_map(isl.UnionMap.from_map(order)), []

    while (kind := node.get_type()) != isl.ast_node_type.user:
        if kind == isl.ast_node_type.for_:
            name = node.for_get_iterator().get_id().get_name()
            place, stride = int(name[1:]), node.for_get_inc().get_val().to_python()
            width = order.range().dim_max(place).sub(order.range().dim_min(place))
            most = _expression(build.expr_from_pw_aff(width), known) // stride + 1
            counters[place] = variable(name, 0, simplify(apply("max", most, 0)), "isl")
            known[name] = _expression(node.for_get_init(), known) + stride * counters[place]
            guards += conjuncts(_expression(node.for_get_cond(), known))
            node = node.for_get_body()
        elif kind == isl.ast_node_type.if_ and not node.if_has_else_node():
            guards += conjuncts(_expression(node.if_get_cond(), known))
            node = node.if_get_then_node()
        else:
            raise _refusal(mapping, "ISL needs several loop nests for it", "use a map of one piece")
    call = node.user_get_expr()
    values = [_expression(call.get_op_arg(place + 1), known) for place in range(len(extents))]
    return _GeneratedNest(counters, guards, values)


@dataclass(frozen=True, slots=True)
class Remap:
    """The loop transform of an ISL map."""

    mapping: str
    old: tuple[Loop, ...]
    new: tuple[Loop, ...]

    def _nest(self, extents: dict[LoopKey, Expr]) -> _GeneratedNest:
        return _generate(self.mapping, tuple(extents[loop.key] for loop in self.old))

    def derive_extents(self, extents: dict[LoopKey, Expr]) -> None:
        counters = tuple(self._nest(extents).counters)
        extents.update(zip([loop.key for loop in self.new], extents_of(counters)))

    def derive_indices(self, indices: LoopIndices) -> None:
        """ISL gives the old loops in terms of the new ones, and not the reverse."""

    def recover_indices(self, indices: LoopIndices) -> None:
        """Put the new loops' indices into ISL's formulas for the old loops, and add its bounds as guards.

        A spatial loop must not depend on a new reduction loop, which runs within one accumulator.
        """
        generated = self._nest(indices.extents)
        values = {counter: indices.values[loop.key] for counter, loop in zip(generated.counters, self.new)}
        reducing = {counter for counter, loop in zip(generated.counters, self.new) if loop.is_reduction}
        for loop in self.new:
            indices.confine(loop.key, loop.is_reduction)
        for loop, value in zip(self.old, generated.old_values):
            if not loop.is_reduction and not reducing.isdisjoint(simplify(value).variables):
                raise _refusal(
                    self.mapping,
                    "it breaks a dependence: the terms of one result would be spread among those of others",
                    "keep reduction loops out of the result's loops, and inside them",
                )
            indices.values[loop.key] = simplify(substitute(value, values))
        only_reduces = all(loop.is_reduction for loop in self.old)
        for guard in generated.guards:
            is_reduction = only_reduces or not reducing.isdisjoint(guard.variables)
            indices.guards.append(Guard(simplify(substitute(guard, values)), is_reduction, shortens=True))


def remap(state: State, mapping: str, tensor: str | None) -> State:
    isl, parsed = _isl(), _parse(mapping)
    inward, outward = isl.dim_type.in_, isl.dim_type.out
    named = parsed.get_tuple_name(inward) if parsed.has_tuple_name(inward) else None
    nest = state.nest("remap", tensor or (named if named in state.nests else None))
    by_name = {loop.name: loop for loop in nest.loops}
    inputs = [parsed.get_dim_name(inward, place) for place in range(parsed.dim(inward))]
    old = [by_name[name] for name in inputs] if set(inputs) <= set(by_name) else list(nest.loops)
    if len(old) != len(inputs) or not old or not parsed.dim(outward):
        reason = f"{nest.name}'s loops are {list(by_name)}"
        raise _refusal(mapping, reason, "name some of them, or list them all")
    for loop in old:
        require_plain("remap", loop)
    new = _new_loops(mapping, nest, old)
    require_new_names("remap", nest, old, [loop.name for loop in new], len(new))
    remapped = nest.transformed(Remap(mapping, tuple(old), tuple(new)), old, new)
    remapped.domain()  # refuses a broken dependence at this step, rather than at the build
    return state.with_transformed_nest(remapped)


def _new_loops(mapping: str, nest: Nest, old: list[Loop]) -> list[Loop]:
    """A loop for each result of the map. It is a reduction loop unless the old spatial indices fix it.

    It takes the map's name for it, or that of an old loop that it equals, or else c0, c1, ...
    """
    isl, parsed = _isl(), _parse(mapping)
    order, _ = _restricted(mapping, [nest.extents[loop.key] for loop in old])
    for place in reversed([place for place, loop in enumerate(old) if loop.is_reduction]):
        order = order.project_out(isl.dim_type.in_, place, 1)
    identity = isl.Map.identity(parsed.get_space().domain().map_from_set())
    taken, new = {loop.name for loop in nest.loops if loop not in old}, []
    for place in range(parsed.dim(isl.dim_type.out)):
        result = _coordinate(parsed, place)
        same = [loop.name for n, loop in enumerate(old) if result.is_equal(_coordinate(identity, n))]
        name = claim_name(parsed.get_dim_name(isl.dim_type.out, place) or [*same, f"c{place}"][0], taken)
        is_spatial = _coordinate(order, place).is_single_valued() and not all(o.is_reduction for o in old)
        new.append(nest.new_loop(name, not is_spatial))
    return new


def _coordinate(relation: Any, place: int) -> Any:
    """The map to one of the relation's results."""
    outward = _isl().dim_type.out
    rest = relation.project_out(outward, place + 1, relation.dim(outward) - place - 1)
    return rest.project_out(outward, 0, place).reset_tuple_id(outward)
