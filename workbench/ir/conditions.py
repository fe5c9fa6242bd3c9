"""Joining conditions with `&`, and taking them apart again."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from workbench.ir.expressions import FALSE, TRUE, Apply, Expr


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction, with repeats and constant truths left out."""
    needed = [condition for condition in dict.fromkeys(conditions) if condition is not TRUE]
    return FALSE if FALSE in needed else reduce(Expr.__and__, needed) if needed else TRUE


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `&` joins."""
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if isinstance(part, Apply) and part.op == "and":
            pending += reversed(part.args)
        elif part is not TRUE:
            found.append(part)
    return found
