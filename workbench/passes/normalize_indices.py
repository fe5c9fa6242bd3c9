"""normalize_indices: every index gets its simplest form, and needless guards go."""

from __future__ import annotations

from workbench.arith import Linear, facts_of, negated, prove, simplify
from workbench.ir import (
    FALSE,
    TRUE,
    Body,
    Function,
    If,
    Stmt,
    all_of,
    conjuncts,
    expressions,
    map_parts,
    walk,
)


def normalize_indices(function: Function) -> Function:
    """Simplify indices with the loops' ranges, and drop the conditions that those ranges prove.

    Before, with i in range(8):            After:
        if i < 10:                             B[i] = A[0]
            B[i % 8] = A[i // 8]
    """
    notes: list[str] = []
    body = simplify_body(function.body, [], notes)
    before, after = (
        sum(root.divisions for statement in walk(each) for root in expressions(statement))
        for each in (function.body, body)
    )
    if after < before:
        notes.append(f"Divisions and remainders went from {before} to {after}.")
    return function.with_body(body, *notes)


def simplify_body(body: Body, facts: list[Linear], notes: list[str]) -> Body:
    rebuilt: list[Stmt] = []
    for statement in body:
        if not isinstance(statement, If):
            rebuilt.append(map_parts(statement, simplify, lambda inner: simplify_body(inner, facts, notes)))
            continue
        needed, known = [], list(facts)
        for part in conjuncts(statement.condition):
            simple = simplify(part)
            if simple is TRUE or (known and prove(simple, known)):
                notes.append(f"The guard `{part}` always holds, so it is gone.")
            else:
                needed.append(simple)
                known += [] if simple.buffers else facts_of(simple)  # memory may change under the guard
        condition = all_of(needed)
        then = () if condition is FALSE else simplify_body(statement.then, known, notes)
        otherwise = () if condition is TRUE else simplify_body(statement.otherwise, facts, notes)
        if condition in (TRUE, FALSE):
            rebuilt += then + otherwise
        elif then or otherwise:
            rebuilt.append(If(condition, then, otherwise) if then else If(negated(condition), otherwise))
    return tuple(rebuilt)
