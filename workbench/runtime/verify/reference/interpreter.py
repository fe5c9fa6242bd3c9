"""The reference interpreter: an expression's value at every iteration of a tile, in NumPy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench import ir
from workbench.runtime.verify.reference import combining, error_bounds, ranking
from workbench.runtime.verify.reference.domains import Domain, axis_range, identity, values_of
from workbench.runtime.verify.reference.error_bounds import Estimate, merge_present, working_dtype
from workbench.runtime.verify.reference.loops import Bound, by_length, iterate
from workbench.runtime.verify.reference.reductions import Reduction
from workbench.runtime.verify.reference.softmaxes import Softmaxes, loosened
from workbench.runtime.verify.reference.storage import TensorValues, affine_terms
from workbench.sim.ranges import Terms


class ReferenceInterpreter:
    """Computes a traced program's expressions over tiles. With `bounded`, it computes error bounds too."""

    def __init__(
        self,
        scalars: Mapping[str, Any],
        bounded: bool,
        longest_sum: int | None = None,
        softmaxes: Softmaxes | None = None,
    ) -> None:
        self.softmaxes = softmaxes
        self.scalars, self.bounded, self.longest_sum = scalars, bounded, longest_sum
        self.tensors: dict[ir.Buffer, TensorValues] = {}
        self.failed_checks: list[str] = []  # tensors indexed out of range; fault n refers to entry n - 1
        self._orders: dict[ir.Expr, tuple[list[ir.Expr], Counter[ir.Expr]]] = {}  # with each node's uses
        self._forms: dict[ir.Expr, list[Terms] | None] = {}
        self._latest: dict[ir.Expr, tuple[list[Any], Estimate]] = {}  # each reduction's last result
        self._loops: dict[ir.Expr, tuple[list[Any], list[Estimate]]] = {}
        self._scanners: dict[ir.Scan, combining.Scanner] = {}
        self.states: dict[ir.Var, Bound] = {}  # the value of each variable of a loop's or a reducer's state
        self.roundings = 1  # how many of the kernel's operations each one here stands for

    def forget_reductions(self) -> None:
        self._latest.clear()
        self._loops.clear()
        self._scanners.clear()

    def evaluate(self, root: ir.Expr, domain: Domain) -> Estimate:
        """The expression over the domain. Only reductions recurse, so any depth of expression works."""
        if root not in self._orders:
            order = ir.postorder(root, self._needs_operands)
            uses = Counter(x for node in order if self._needs_operands(node) for x in node.operands)
            self._orders[root] = order, uses
        order, uses = self._orders[root]
        left, known = uses.copy(), dict[ir.Expr, Estimate]()
        for node in order:
            operands = node.operands if self._needs_operands(node) else ()
            given = [known[operand] for operand in operands]
            known[node] = self._node(node, given, domain)
            if self.softmaxes and node in self.softmaxes.loose:
                known[node] = loosened(node, given, known[node])
            for operand in operands:  # a long chain would otherwise keep a tile for each of its links
                left[operand] -= 1
                if not left[operand]:
                    del known[operand]
        return known[root]

    def _needs_operands(self, node: ir.Expr) -> bool:
        if isinstance(node, ir.Element):
            return self._affine_indices(node) is None
        return not isinstance(node, ir.Reduce | ir.Iterate | ir.Ranked | ir.Scan)

    def _affine_indices(self, node: ir.Element) -> list[Terms] | None:
        if node not in self._forms:
            forms: list[Any] = [affine_terms(index, self.scalars) for index in node.indices]
            self._forms[node] = None if None in forms else forms
        return self._forms[node]

    def _node(self, node: ir.Expr, operands: list[Estimate], domain: Domain) -> Estimate:
        match node:
            case ir.Const(value, dtype):
                return Estimate(np.asarray(value, working_dtype(dtype)))
            case ir.Var() if node in domain:
                return Estimate(values_of(node, domain))
            case ir.Var() if node in self.states:
                return self.states[node].over(domain)
            case ir.Var(name, dtype):
                return Estimate(np.asarray(self.scalars[name]).astype(working_dtype(dtype)))
            case ir.Apply(op, _, dtype):
                value = ir.OPERATORS[op].numpy(*(x.value for x in operands))
                error = (
                    error_bounds.operation_error(op, operands, value, dtype, self.roundings)
                    if self.bounded
                    else None
                )
                return Estimate(value, error, merge_present(np.maximum, [x.fault for x in operands]))
            case ir.Cast(value, dtype):
                return error_bounds.cast(operands[0], value.dtype, dtype, self.bounded)
            case ir.Roundable(_, to):
                [x] = operands
                return replace(x, error=error_bounds.rounded(x.value, x.error, to)) if self.bounded else x
            case ir.Select():
                return error_bounds.select(*operands)
            case ir.Element(buffer):
                tensor, forms = self.tensors[buffer], self._affine_indices(node)
                read = tensor.read(operands) if forms is None else tensor.read_affine(forms, domain)
                return Estimate(np.asarray(read.value, working_dtype(node.dtype)), read.error, read.fault)
            case ir.Checked():
                return self._checked(node, *operands)
            case ir.Reduce() | ir.Ranked() | ir.Scan():
                return self._reduce(node, domain)
            case ir.Iterate():
                return self._iterate(node, domain)
        raise TypeError(f"a traced program holds no {type(node).__name__}")

    def _checked(self, node: ir.Checked, index: Estimate, extent: Estimate) -> Estimate:
        """An index that is checked at run time. Where it is out of range, the estimate has a fault."""
        inside = (index.value >= (-extent.value if node.wraps else 0)) & (index.value < extent.value)
        position = np.where(inside, index.value, 0).astype(np.int64)
        fault = None
        if not inside.all():
            if node.tensor not in self.failed_checks:
                self.failed_checks.append(node.tensor)
            fault = ~inside * (self.failed_checks.index(node.tensor) + 1)
        position = np.where(position < 0, position + extent.value, position)
        return Estimate(position, index.error, merge_present(np.maximum, [index.fault, fault]))

    def _reduce(self, node: ir.Reduce | ir.Ranked | ir.Scan, domain: Domain) -> Estimate:
        """A reduction. Its last result is cached, since neighbouring tiles often need the same totals."""
        inside = [self.states[var] for var in node.variables if var in self.states]
        used = node.variables.union(*(state.domain for state in inside))
        free = {var: indices for var, indices in domain.items() if var in used}
        key = [*inside, *identity(free)]
        if node not in self._latest or self._latest[node][0] != key:
            self._latest[node] = key, self._totals(node, free)
        shape = [len(indices) if var in free else 1 for var, indices in domain.items()]
        return self._latest[node][1].map(lambda part: np.reshape(part, shape))

    def _totals(self, node: ir.Reduce | ir.Ranked | ir.Scan, free: Domain) -> Estimate:
        if isinstance(node, ir.Scan):
            if node not in self._scanners:
                self._scanners[node] = combining.Scanner(self, node, len(axis_range(node.axis, self.scalars)))
            return self._scanners[node].over(free)
        if isinstance(node, ir.Ranked):
            return ranking.positions(self, node, free)

        def total(rows: Domain, axes: Domain) -> Estimate:
            if node.reducer.name == "combine":
                return combining.reduce(self, node, rows, axes)
            weights = self.softmaxes.sums.get(node, []) if self.softmaxes else []
            return Reduction(
                node, rows, axes, self.evaluate, self.bounded, self.longest_sum, weights
            ).result()

        axes: Domain = {axis: axis_range(axis, self.scalars) for axis in node.axes}
        return (
            by_length(self, node, free, axes, total)
            if isinstance(node, ir.RaggedReduce)
            else total(free, axes)
        )

    def _iterate(self, node: ir.Iterate, domain: Domain) -> Estimate:
        """A loop's result. It is cached for the other parts of its state."""
        key = [*(self.states.get(var) for var in node.variables), domain]
        old = self._loops.get(node.loop)
        if old is None or any(a is not b for a, b in zip(old[0], key)):
            old = self._loops[node.loop] = key, iterate(self, node, domain)
        return old[1][node.part]

    def with_states(
        self, roots: Sequence[ir.Expr], states: Mapping[ir.Var, Estimate], domain: Domain
    ) -> list[Estimate]:
        """Evaluate some expressions, with these values over the domain for the variables of a state."""
        outer, self.states = self.states, self.states | {var: Bound(domain, x) for var, x in states.items()}
        results = [self.evaluate(root, domain) for root in roots]
        self.states = outer
        return results
