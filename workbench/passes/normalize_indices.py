"""The pass that gives every index its simplest form, and removes needless guards."""

from workbench import ir
from workbench.arith import Linear, facts_of, negated, prove, simplify


def normalize_indices(function: ir.Function) -> ir.Function:
    """Simplify indices with the loops' ranges, and drop the conditions that those ranges prove.

    Before, with i in range(8):            After:
        if i < 10:                             B[i] = A[0]
            B[i % 8] = A[i // 8]
    """
    notes: list[str] = []
    body = simplify_body(function.body, notes)
    if (before := _divisions_in(function.body)) and (after := _divisions_in(body)) < before:
        notes.append(f"Divisions and remainders went from {before} to {after}.")
    return function.with_body(body, *notes)


def _divisions_in(body: ir.Body) -> int:
    return sum([root.divisions for root in ir.all_expressions(body)])


def facts_at(context: ir.Context) -> list[Linear]:
    """The inequalities that the enclosing guards imply. Guards that read memory are left out as unstable."""
    return [fact for guard in context.guards for fact in _lasting_facts(guard)]


@ir.cached
def _lasting_facts(guard: ir.Expr) -> list[Linear]:
    return [fact for part in ir.conjuncts(guard) if not part.buffers for fact in facts_of(part)]


def simplify_body(body: ir.Body, notes: list[str]) -> ir.Body:
    """Simplify every expression, and remove the conditions that are always true or false. Adds to `notes`."""

    def simplify_statement(statement: ir.Stmt, context: ir.Context) -> ir.Stmt | ir.Body:
        if not isinstance(statement, ir.If):
            return ir.map_parts(statement, simplify)
        needed, facts = [], facts_at(context)
        for part in ir.conjuncts(statement.condition):
            simple = simplify(part)
            if simple is ir.TRUE or (facts and prove(simple, facts)):
                notes.append(f"The guard `{part}` always holds, so it is gone.")
            else:
                needed.append(simple)
                facts += _lasting_facts(simple)
        condition = ir.all_of(needed)
        if condition in (ir.TRUE, ir.FALSE):
            return statement.then if condition is ir.TRUE else statement.otherwise
        return ir.If(condition, statement.then, statement.otherwise)

    def drop_empty_branch(statement: ir.Stmt, _: ir.Context) -> ir.Stmt | ir.Body:
        if isinstance(statement, ir.If) and not statement.then:
            return ir.guarded(negated(statement.condition), statement.otherwise)
        return statement

    if not ir.find_all(body, ir.If):
        return ir.map_expressions(body, simplify)
    return ir.rewrite(body, before=simplify_statement, after=drop_empty_branch)
