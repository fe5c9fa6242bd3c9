"""Printing IR expressions as C++, with the declarations of the temporaries that they need."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from workbench import ir
from workbench.cuda.names import Identifiers
from workbench.cuda.operations import Operations
from workbench.cuda.syntax import CHOICE, OR, CppExpr, call
from workbench.errors import KernelError
from workbench.targets import WARP

INDENT = "    "
# A longer operand gets a name. That keeps lines readable, and text linear in a deep or much shared tree.
LONGEST_OPERAND = 100
_FEW_NODES = 60  # an expression up to this size is printed by plain recursion


def static_threads(function: ir.Function) -> int | None:
    """The threads in a block, or None if that depends on a symbolic size."""
    known = [extent.value for extent in function.block if isinstance(extent, ir.Const)]
    return math.prod(known) if len(known) == len(function.block) else None


class ExpressionPrinter:
    """Prints expressions. It holds a kernel's lines so far, and what is in scope at their end."""

    def __init__(self, function: ir.Function, checked_tensors: list[str]) -> None:
        self.function = function
        self.operations = Operations(function.index_bits)
        self.c_type = self.operations.c_type
        self.names = Identifiers()
        self.lines: list[str] = []
        self.indent = INDENT
        self.in_scope: dict[ir.Var | ir.Buffer, str] = {}
        self.gpu_ids: dict[str, str] = {}  # a signed variable for each axis
        self.used_axes: set[str] = set()
        self.fault_flag = ""
        self.uses_fault_flag = False
        self._checked_tensors = checked_tensors
        self._known: dict[ir.Expr, CppExpr] = {}  # what the current statement has evaluated
        self._before_branches: dict[ir.Select, list[ir.Expr]] = {}

    def refusal(self, reason: str, fix: str) -> KernelError:
        return KernelError("print CUDA for", repr(self.function.name), reason, fix)

    def missing_pass(self, node: ir.Expr | ir.Stmt, name: str) -> KernelError:
        reason = f"`{str(node)[:80]}` has no CUDA form until the pass {name} replaces it"
        return self.refusal(reason, f"keep {name} among the passes")

    def emit(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def declare(self, item: ir.Var | ir.Buffer) -> str:
        name = self.in_scope[item] = self.names.declare(item.name)
        return name

    @contextmanager
    def block(self) -> Iterator[None]:
        """Open a C++ scope: indent, and afterwards forget what was declared in it."""
        outer = self.indent, self.in_scope
        names_outside, known_outside = len(self.names.taken), len(self._known)
        self.indent, self.in_scope = self.indent + INDENT, {**self.in_scope}
        yield
        self.indent, self.in_scope = outer
        while len(self._known) > known_outside:
            self._known.popitem()
        self.names.keep_first(names_outside)

    def start_statement(self) -> None:
        self._known = {}  # the previous statement may have changed memory

    def value(self, root: ir.Expr) -> CppExpr:
        """A statement's expression as C++. A large one is printed from its leaves up, not by recursion."""
        if root in self._known:
            return self._known[root]
        if root.size > _FEW_NODES:
            for node in self._always_evaluated(root)[:-1]:
                self.operand(node)
        return self._spell(root)

    def operand(self, node: ir.Expr) -> CppExpr:
        """A subexpression as C++, printed once for each statement. A long one goes into a temporary."""
        code = self._known.get(node)
        if code is None:
            code = self._spell(node)
            if len(code.text) > LONGEST_OPERAND:
                code = self.temporary(code, node.dtype)
            self._known[node] = code
        return code

    def temporary(self, code: CppExpr, dtype: ir.DType, name: str = "part") -> CppExpr:
        name = self.names.declare(name)
        self.emit(f"const {self.c_type(dtype)} {name} = {code.text};")
        return CppExpr(name)

    def element(self, node: ir.Element) -> CppExpr:
        name = self._name(node.buffer)
        if not node.indices and node.buffer.scope is ir.Scope.LOCAL:
            return CppExpr(name)
        return CppExpr(f"{name}[{self.value(node.offset).text}]")

    def addresses(self, *elements: ir.Element) -> list[CppExpr]:
        texts = [self.element(element).text for element in elements]
        return [CppExpr(text.removesuffix("[0]") if text.endswith("[0]") else f"&{text}") for text in texts]

    def _always_evaluated(self, root: ir.Expr) -> list[ir.Expr]:
        """The nodes that `root` needs whichever way its Selects go, operands first."""
        nodes = []
        for node in ir.postorder(root, lambda node: not isinstance(node, ir.Select)):
            if isinstance(node, ir.Select):
                nodes += self._before_branching(node)
            nodes.append(node)
        return nodes

    def _before_branching(self, node: ir.Select) -> list[ir.Expr]:
        """The condition's nodes and those common to both branches, which are printed once, before them."""
        if node not in self._before_branches:
            in_otherwise = set(self._always_evaluated(node.otherwise))
            in_both = [part for part in self._always_evaluated(node.then) if part in in_otherwise]
            self._before_branches[node] = [*dict.fromkeys(self._always_evaluated(node.condition) + in_both)]
        return self._before_branches[node]

    def _spell(self, node: ir.Expr) -> CppExpr:
        if isinstance(node, ir.Apply):  # the commonest nodes first, as isinstance is quicker than match
            return self.operations.apply(node, [*map(self.operand, node.args)])
        if isinstance(node, ir.Const):
            return self.operations.constant(node.value, node.dtype)
        if isinstance(node, ir.Var):
            if node.role is not ir.Role.GPU:
                return CppExpr(self._name(node))
            self.used_axes.add(node.name)
            return CppExpr(self.gpu_ids[node.name])
        match node:
            case ir.Element():
                return self.element(node)
            case ir.Cast():
                return self.operations.convert(self.operand(node.value), node.value.dtype, node.dtype)
            case ir.Select():
                return self._select(node)
            case ir.Checked():
                return self._checked(node)
            case ir.Shuffle():
                return self._shuffle(node)
        raise self.missing_pass(node, "replace_calls" if isinstance(node, ir.Call) else "lower_all_reduce")

    def _name(self, item: ir.Var | ir.Buffer) -> str:
        if item not in self.in_scope:
            raise self.refusal(
                f"{item.name!r} is used where nothing declares it",
                "make it a parameter, or put the use inside its For, or after its Let or Allocate",
            )
        return self.in_scope[item]

    def _select(self, node: ir.Select) -> CppExpr:
        """A choice as `a ? b : c`, or as an if statement where a branch needs lines of its own."""
        condition = self.operand(node.condition)
        outer_lines, names_outside = self.lines, len(self.names.taken)
        chosen = self.names.declare("chosen")  # before the branches, so that none of their names hides it
        branches = []
        for branch in (node.then, node.otherwise):
            self.lines = []
            with self.block():
                branches.append((self.value(branch), self.lines))
        self.lines = outer_lines
        (then, then_lines), (otherwise, otherwise_lines) = branches
        if not then_lines and not otherwise_lines:
            self.names.keep_first(names_outside)
            either, both = then.is_int or otherwise.is_int, then.is_int and otherwise.is_int
            text = f"{condition.within(OR)} ? {then.within(OR)} : {otherwise.text}"
            return CppExpr(text, CHOICE, either if node.dtype.itemsize < 4 else both)
        # A branch's temporaries may read memory, so they stay inside it.
        self.emit(f"{self.c_type(node.dtype)} {chosen};")
        for opening, (code, lines) in zip((f"if ({condition.text}) {{", "} else {"), branches):
            self.emit(opening)
            self.lines += lines
            self.emit(f"{INDENT}{chosen} = {code.text};")
        self.emit("}")
        return CppExpr(chosen)

    def _checked(self, node: ir.Checked) -> CppExpr:
        if node.tensor not in self._checked_tensors:
            self._checked_tensors.append(node.tensor)
        self.uses_fault_flag = True
        number = self._checked_tensors.index(node.tensor) + 1
        helper = "checked_from_end" if node.wraps and node.value.dtype.kind == "i" else "checked"
        extent = self.operations.exactly(self.operand(node.extent), ir.INDEX)
        arguments = self.operand(node.value), extent, CppExpr(self.fault_flag), CppExpr(str(number))
        return self.operations.helper(helper, *arguments)

    def _shuffle(self, node: ir.Shuffle) -> CppExpr:
        threads, dtype = static_threads(self.function), node.dtype
        if threads is None or (threads > WARP and threads % WARP):
            mask = self.operations.helper("warp_lanes")
        else:
            mask = CppExpr(hex(2 ** min(threads, WARP) - 1))
        value = self.operand(node.value)
        if dtype.computed_as is not dtype:
            value = self.operations.convert(value, dtype, ir.FLOAT32)
        elif dtype.itemsize > 4:
            value = self.operations.exactly(value, dtype)
        is_int = dtype.computed_as.itemsize < 4
        moved = call("__shfl_xor_sync", mask, value, self.operand(node.distance), is_int=is_int)
        return self.operations.convert(moved, dtype.computed_as, dtype)
