"""The pass that inlines the calls at the leaves of a schedule's loop nest."""

from workbench import ir
from workbench.arith import simplify


def replace_calls(function: ir.Function) -> ir.Function:
    """Replace each call of a definition by its body, with all arguments put in at once.

    Before, with C(i, j) defined as `C[i, j] = A[i, j]`:      After:
        C(j, i)                                                   C[j, i] = A[j, i]
    """
    definitions = {definition.name: definition for definition in function.definitions}
    calls = [leaf.call for leaf in ir.find_all(function.body, ir.Invoke) if leaf.call.name in definitions]
    notes = [f"The call `{call}` gives way to the statements that it stands for." for call in calls]
    return function.with_body(ir.expand_calls(function.body, definitions, simplify), *notes, definitions=())
