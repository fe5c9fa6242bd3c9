"""The pass that gives names to indices made of block and thread ids, and to common subexpressions."""

from collections import Counter

from workbench import ir
from workbench.arith import Linear, bounds, linear, simple_form
from workbench.ir.names import fresh_name
from workbench.passes.common_subexpressions import SubexpressionEliminator, is_value


def name_temporaries(function: ir.Function) -> ir.Function:
    """Name the thread's position after the user's axes, and values that are used more than once.

    Before:                                            After:
        Y[256*blockIdx.x + threadIdx.x] = ...              i = 256*blockIdx.x + threadIdx.x
            X[256*blockIdx.x + threadIdx.x] ** 2           x = X[i]
                                                           Y[i] = x * x
    """
    positions, body = _name_positions(function)
    notes = [f"`{let.value}` is called {let.var.name}." for let in positions]
    return function.with_body((*positions, *SubexpressionEliminator().eliminate(body)), *notes)


@ir.cached
def _is_position(atom: ir.Expr) -> bool:
    """Whether an index term uses only GPU ids and sizes, and is safe to compute at the kernel's start."""
    roles = {var.role for var in atom.variables}
    if atom.buffers or ir.Role.GPU not in roles or not roles <= {ir.Role.GPU, ir.Role.SIZE}:
        return False
    return not (atom.nesting and any(map(_may_fail, ir.postorder(atom))))


def _may_fail(node: ir.Expr) -> bool:
    """Whether it is a checked index, or a division by something that may be zero."""
    divides = isinstance(node, ir.Apply) and node.op in ("floordiv", "mod")
    return isinstance(node, ir.Checked) or (divides and not isinstance(node.operands[1], ir.Const))


@ir.cached
def _indices_in(root: ir.Expr) -> list[ir.Expr]:
    """The outermost pieces of index arithmetic."""
    return [node for node in ir.postorder(root, is_value) if node.operands and not is_value(node)]


def _name_positions(function: ir.Function) -> tuple[list[ir.Let], ir.Body]:
    """Lets for the parts of indices that depend only on the thread, and the body in terms of those.

    A part takes the name of the user's axis whose value it is, and any other is called `offset`.
    """
    indices = Counter([index for root in ir.all_expressions(function.body) for index in _indices_in(root)])
    forms = {index: linear(index) for index in indices}
    lets: list[ir.Let] = []

    def name(wanted: str, part: Linear, least_uses: int) -> None:
        """Name a sum of terms if enough indices contain a multiple of it, and put the name in them."""
        if len(part.terms) < 2 and not any(atom.nesting for atom in part.terms):
            return
        lead, scale = next(iter(part.terms.items()))
        users = {}
        for index, form in forms.items():
            times = form.terms.get(lead, 0) // scale
            if times and all(form.terms.get(atom) == times * k for atom, k in part.terms.items()):
                users[index] = times
        if sum(indices[index] for index in users) >= least_uses:
            low, high = bounds(part.expr())
            start, stop = (ir.const(end) if isinstance(end, int) else None for end in (low, high + 1))
            unique = fresh_name(wanted, [let.var.name for let in lets])
            var = ir.Var(unique, ir.INDEX, start, stop, ir.Role.TEMPORARY)
            lets.append(ir.Let(var, part.expr()))
            for index, times in users.items():
                forms[index] = forms[index].plus(part, -times).plus(Linear({var: 1}), times)

    for label, value in function.labels:
        form = simple_form(value)
        part = form.only(_is_position)
        name(label if part.terms == form.terms else f"{label}0", part, 1 if len(part.terms) > 1 else 2)
    for index in indices:
        if len((part := forms[index].only(_is_position)).terms) > 1:
            name("offset", part, 2)

    renamed = {index: form.expr() for index, form in forms.items() if form != linear(index)}
    if not renamed:
        return lets, function.body

    def with_names(root: ir.Expr) -> ir.Expr:
        return ir.transform(root, None, is_value, renamed) if _indices_in(root) else root

    return lets, ir.map_expressions(function.body, with_names)
