"""The pass that turns the contiguous accesses of a vectorised loop into wide ones."""

from math import gcd

from workbench import ir
from workbench.arith import Linear, facts_of, linear, simple_form, simplify, slack
from workbench.errors import ScheduleError
from workbench.passes.normalize_indices import facts_at, simplify_body
from workbench.passes.wide_accesses import Widener

MAX_LANES = 256


def vectorize(function: ir.Function) -> ir.Function:
    """Load before the loop and store after it, 16 bytes at a time. The arithmetic stays lane by lane.

    Before:                                  After:
        for v in range(4):  # vectorized         if 4*t + 3 < n:
            if 4*t + v < n:                          copy(a_lanes[0], a[4*t], lanes=4)
                c[4*t + v] = 2*a[4*t + v]            for v in range(4): c_lanes[v] = 2*a_lanes[v]
                                                     copy(c[4*t], c_lanes[0], lanes=4)
                                                 else: the loop as it was
    """
    if ir.LoopKind.VECTORIZED not in [loop.kind for loop in ir.find_all(function.body, ir.For)]:
        return function
    widener = Widener(function)

    def widen(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        if isinstance(statement, ir.For) and statement.kind is ir.LoopKind.VECTORIZED:
            return _vectorized(statement, facts_at(context), widener)
        return statement

    return function.with_body(ir.rewrite(function.body, after=widen), *widener.notes)


def _vectorized(loop: ir.For, facts: list[Linear], widener: Widener) -> ir.Body:
    """Vectorize one loop, with a scalar fallback for when a lane fails a guard or rows are misaligned."""
    length = simplify(loop.stop - loop.start)
    if not isinstance(length, ir.Const) or length.value > MAX_LANES:
        reason = f"it has {length} iterations, and a vector has a fixed number of lanes, up to {MAX_LANES}"
        fix = "split it by 4, say, and vectorize the inner loop"
        raise ScheduleError("vectorize", repr(loop.var.name), reason, fix)
    scalar = ir.replace(loop, kind=ir.LoopKind.UNROLLED)
    if length.value < 2 or ir.waits_for(loop.body):
        why = "it runs once" if length.value < 2 else "threads work together inside it"
        widener.notes.append(f"The loop {loop.var.name!r} stays scalar, as {why}.")
        return (scalar,)

    lane, body = ir.replace(loop.var, start=ir.ZERO, stop=length), loop.body
    if lane is not loop.var or loop.start is not ir.ZERO:
        body = simplify_body(ir.substitute(body, {loop.var: loop.start + lane}), [])
    settled, whole = _settle_conditions(body, lane, length.value)
    if settled:
        body = simplify_body(ir.replace_expressions(body, settled), [])
    wide = widener.widened(body, lane, facts + facts_of(ir.all_of(whole)))
    if wide is None:
        if not (whole and _is_in_registers(body)):
            return (scalar,)
        wide = (ir.loop(lane, *body, kind=ir.LoopKind.UNROLLED),)  # still one test for all lanes
    if whole:
        widener.notes.append(
            f"Where `{ir.all_of(whole)}` fails, the last lanes of {lane.name!r} run one by one."
        )
    condition = ir.all_of([*widener.assumed, *whole])
    return wide if condition is ir.TRUE else (ir.If(condition, wide, (scalar,)),)


def _is_in_registers(body: ir.Body) -> bool:
    return all(use.element.buffer.scope is ir.Scope.LOCAL for use in ir.uses(body))


def _settle_conditions(
    body: ir.Body, lane: ir.Var, lanes: int
) -> tuple[dict[ir.Expr, ir.Expr], list[ir.Expr]]:
    """Find the conditions on `lane` that can be replaced by one test for the whole vector.

    It returns a replacement for each, and the conditions under which those replacements are valid.
    """
    statements = list(ir.walk(body))
    declared = {statement.var for statement in statements if isinstance(statement, ir.For | ir.Let)}
    guards = [part for s in statements if isinstance(s, ir.If) for part in ir.conjuncts(s.condition)]
    nodes = (node for root in ir.all_expressions(body) if root.nesting for node in ir.postorder(root))
    choices = [part for node in nodes if isinstance(node, ir.Select) for part in ir.conjuncts(node.condition)]

    settled: dict[ir.Expr, ir.Expr] = {}
    whole = []
    for condition in dict.fromkeys(guards + choices):
        form = slack(condition)
        if form is None or condition.buffers:
            continue
        if list((form := _undivided(form, lane)).involving([lane]).terms) != [lane]:
            continue
        reach = form.terms[lane] * (lanes - 1)
        hardest = simplify(ir.substitute(condition, {lane: ir.const(lanes - 1 if reach < 0 else 0)}))
        step = gcd(*(k for atom, k in form.terms.items() if atom is not lane))
        # All lanes may agree, as in 4*t + v < 1000.
        if step and form.constant // step == (form.constant + reach) // step:
            settled[condition] = simplify(ir.substitute(condition, {lane: ir.ZERO}))
        elif condition in guards and declared.isdisjoint(condition.variables) and hardest is not ir.FALSE:
            settled[condition] = ir.TRUE
            whole.append(hardest)
    return settled, whole


def _undivided(form: Linear, lane: ir.Var) -> Linear:
    """A form that is not negative just when this one is, with no division of `lane`, if one is simple.

    `n - (4*t + lane) // 3 >= 0`, from a fused loop, is `3*n + 2 - 4*t - lane >= 0`.
    """
    moving = form.involving([lane])
    match list(moving.terms.items()):
        case [(ir.Apply("floordiv", (value, ir.Const(divisor))), (1 | -1) as sign)] if divisor > 0:
            whole = linear(value)
        case [
            (
                ir.Apply("mod", (ir.Apply("floordiv", (value, ir.Const(divisor))), ir.Const(count))),
                (1 | -1) as sign,
            )
        ] if min(divisor, count) > 0:
            whole = simple_form(value % (divisor * count))
        case _:
            return form
    return ((form - moving) * divisor).plus(whole, sign) + (divisor - 1) * (sign < 0)
