"""Symbolic sizes as PyTorch's SymInts, and the guards that it puts on them as preconditions."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from workbench.frontend.graph import Precondition

# PyTorch decides each test of a size at an example value, and records the outcome as a guard. Multiples of
# this number pass the usual tests: that a size is large enough, and that it divides into heads or groups.
_EXAMPLE_UNIT = 2**8 * 3**2 * 5 * 7


# These ask whether a size is 1, or a stride a certain one, only to find a short cut.
_SHORT_CUT_SEEKERS = {
    *("contiguous", "flatten", "unflatten", "reshape", "reshape_as"),
    *("einsum", "linear", "matmul", "multi_head_attention_forward", "scaled_dot_product_attention"),
}


class ShapeEnvironment(ShapeEnv):
    """Records no guard for a short cut that is not taken, since the long way is right for every size."""

    function = ""  # the PyTorch function that is being traced

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **options: Any) -> Any:
        if self.function in _SHORT_CUT_SEEKERS and sym_node.hint is not None:
            finds_a_difference = isinstance(sym_node.expr, sympy.Ne if sym_node.hint else sympy.Eq)
            if finds_a_difference:
                return sym_node.hint
        return super().evaluate_sym_node(sym_node, *args, **options)


class SymbolicSizes:
    """The SymInts of one trace."""

    def __init__(self) -> None:
        self.environment = ShapeEnvironment(specialize_zero_one=False, duck_shape=False)
        self._sizes: dict[str, torch.SymInt] = {}
        self._names: dict[sympy.Symbol, str] = {}  # by PyTorch's symbol
        self._lines: list[str] = []  # the user's line, for each guard

    def shape(self, shape: Iterable[Any]) -> list[Any]:
        """A spec's shape, with SymInts in place of its SymPy expressions."""
        return [size if isinstance(size, int) else self._formula(size) for size in shape]

    def note_line(self, line: str) -> None:
        """Put the guards that are new since the last note down to this line."""
        self._lines += [line] * (len(self.environment.guards) - len(self._lines))

    def preconditions(self) -> list[Precondition]:
        """One for each guard: the graph is right only for sizes that give each test the same outcome."""
        self.note_line("")
        in_code = {old: sympy.Symbol(f"n[{name!r}]") for old, name in self._names.items()}
        in_words = {old: sympy.Symbol(name) for old, name in self._names.items()}
        fix = "pass sizes for which that holds, or build a kernel for these sizes as numbers"
        found = []
        for guard, line in zip(self.environment.guards, self._lines):
            code, words = (PythonPrinter().doprint(guard.expr.xreplace(to)) for to in (in_code, in_words))
            names = tuple(sorted(self._names[symbol] for symbol in guard.expr.free_symbols))
            failure = (f"PyTorch traced it for sizes with {words}", fix, line)
            imports = "".join(f"import {module}\n" for module in ("math", "torch") if f"{module}." in code)
            found.append(Precondition(f"{imports}if not ({code}): return 0", names, (failure,)))
        return found

    def _formula(self, formula: sympy.Expr) -> Any:
        symbols = sorted(formula.free_symbols, key=str)
        functions = {"floor": lambda x: x.__floor__(), "Min": torch.sym_min, "Max": torch.sym_max}
        evaluate = sympy.lambdify(symbols, formula, [functions], dummify=True)
        return evaluate(*[self._size(symbol.name) for symbol in symbols])

    def _size(self, name: str) -> torch.SymInt:
        if name not in self._sizes:
            example, source = (
                _EXAMPLE_UNIT * (len(self._sizes) + 1),
                ConstantSource(f"size{len(self._sizes)}"),
            )
            symbol = self.environment.create_symbol(
                example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
            )
            self._names[symbol] = name
            self._sizes[name] = self.environment.create_symintnode(symbol, hint=example, source=source)
        return self._sizes[name]


def guard_squeeze(input: torch.Tensor, *dims: Any, dim: Any = None) -> None:
    """Record that the symbolic sizes which `squeeze` leaves are not 1. PyTorch assumes it without a guard."""
    given = [axis for axis in pytree.tree_leaves([dims, dim]) if axis is not None]
    for axis in (given or range(input.ndim)) if input.ndim else ():
        bool(input.shape[axis] == 1)
