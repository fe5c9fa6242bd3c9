"""Powers such as `r2 ** -1.5`, as a root and products, which take a fifth of the instructions of `pow`."""

from workbench import ir
from workbench.frontend import Graph
from workbench.ir.expressions import MAX_NESTING

_EXPONENTS = (-1.5, -0.5, 1.5)  # for these, the products stay within the error that `pow` may have


def with_cheap_powers(graph: Graph) -> Graph:
    """The graph with those powers rewritten. They give what `pow` gives for zeros, infinities and NaN."""
    tensors = tuple(ir.replace(tensor, body=ir.transform(tensor.body, _by_roots)) for tensor in graph.tensors)
    is_same = all(new.body is old.body for new, old in zip(tensors, graph.tensors))
    return graph if is_same else ir.replace(graph, tensors=tensors)


def _by_roots(node: ir.Expr) -> ir.Expr:
    match node:
        case ir.Apply("pow", (x, ir.Const(exponent))) if (
            exponent in _EXPONENTS and x.nesting < MAX_NESTING // 2
        ):
            # `pow` takes -inf as inf, though any other negative number gives NaN.
            base = ir.Select(x.equals(x.dtype.lowest), abs(x), x)
            if exponent > 0:
                return base * ir.apply("sqrt", base)
            root = abs(ir.apply("rsqrt", base))  # that of -0 is negative
            return root if exponent == -0.5 else root * root * root
    return node
