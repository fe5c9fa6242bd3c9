"""replace_calls: the skeleton's leaves become statements."""

from __future__ import annotations

from dataclasses import replace

from workbench.arith import simplify
from workbench.ir import Function, Invoke, expand_calls, walk


def replace_calls(function: Function) -> Function:
    """Replace each call of a definition by its body, with all arguments put in at once.

    Before, with C(i, j) defined as `C[i, j] = A[i, j]`:      After:
        C(j, i)                                                   C[j, i] = A[j, i]
    """
    definitions = {definition.name: definition for definition in function.definitions}
    calls = [
        each.call
        for each in walk(function.body)
        if isinstance(each, Invoke) and each.call.name in definitions
    ]
    notes = [f"The call `{call}` gives way to the statements that it stands for." for call in calls]
    return replace(function, definitions=()).with_body(
        expand_calls(function.body, definitions, simplify), *notes
    )
