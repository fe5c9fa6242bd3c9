"""Deciding whether each access of a vectorised loop becomes a vector access, is hoisted, or stays scalar."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import gcd

from workbench import arith, ir
from workbench.errors import ScheduleError
from workbench.ir.names import claim_name
from workbench.passes.launch_shape import is_size
from workbench.targets import WIDEST_ACCESS

Path = ir.Expr | None  # the condition under which all lanes make an access; None if lanes may differ


@dataclass(slots=True)
class _Paths:
    """The conditions under which a loop reads and writes one element."""

    reads: set[Path]
    writes: set[Path]
    is_wide: bool = False  # already, by an inner loop or by hand


class Widener:
    """Rewrites a function's vectorised loops with wide accesses. A lane is one iteration of such a loop."""

    def __init__(self, function: ir.Function) -> None:
        self.misaligned = function.misaligned
        self.notes: list[str] = []
        declared = [allocate.buffer for allocate in ir.find_all(function.body, ir.Allocate)]
        self.names = {item.name for item in (*function.params, *declared)}

    def widened(self, body: ir.Body, lane: ir.Var, facts: list[arith.Linear]) -> ir.Body | None:
        """The loop over `lane` with wide or hoisted accesses, or None. It requires `self.assumed` to hold."""
        self.lane, self.lanes = lane, arith.bounds(lane)[1] + 1
        self.assumed: list[ir.Expr] = []  # conditions on sizes, for the kernel to test
        self.gains = False  # whether an access has become wide, or been hoisted
        rebuilt = self.rebuilt(body, facts)
        return rebuilt if self.gains else None

    def rebuilt(self, body: ir.Body, facts: list[arith.Linear]) -> ir.Body:
        """Statements that do what the body does for all lanes: wide loads, a loop over lanes, wide stores."""
        match body:
            case ():
                return ()
            case (ir.If(condition, then, otherwise),) if (
                self.lane not in condition.variables and not condition.buffers
            ):
                then = self.rebuilt(then, facts + arith.facts_of(condition))
                return (ir.If(condition, then, self.rebuilt(otherwise, facts)),)
            case (ir.Store(target, ir.Element() as source),) if target.buffer is not source.buffer:
                widths = {cell: self.width(cell) for cell in (target, source)}
                in_memory = [widths[cell] for cell in widths if cell.buffer.scope is not ir.Scope.LOCAL]
                if in_memory and (width := min(widths.values())) == max(in_memory) > 1:
                    self.note(source, f"is copied to {target.buffer.name} in {self.pieces(target, width)}")
                    if source.buffer.scope is ir.Scope.LOCAL:
                        self.note(target, f"is {self.pieces(target, width)}")
                    return self.copies(target, source, width)

        inner = {s.var for s in ir.walk(body) if isinstance(s, ir.For | ir.Let)}
        private = {allocate.buffer for allocate in ir.find_all(body, ir.Allocate)}
        accesses = _paths_by_element(body, inner | {self.lane})
        changing = {element.buffer for element, access in accesses.items() if access.writes}
        entangled = {buffer for buffer in changing - private if not self.independent(buffer, accesses)}
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        replaced: dict[ir.Expr, ir.Expr] = {}
        for element, access in accesses.items():
            buffer, sources = element.buffer, {b for index in element.indices for b in index.buffers}
            if buffer.scope is ir.Scope.LOCAL or access.is_wide:
                continue
            path = self.common_path(element, access, facts)
            if buffer in entangled or buffer in private or sources & (changing | private):
                self.note(element, "goes lane by lane, as the loop may change what it touches")
            elif path is None or inner & element.variables:
                self.note(element, "goes lane by lane, as not all lanes are sure to make that access")
            elif self.lane not in element.variables and not access.writes:
                self.note(element, "is the same for all lanes, so it is loaded once")
                once = ir.temporary(claim_name(f"{buffer.name}_once", self.names), element.dtype)
                value = element if path is ir.TRUE else ir.Select(path, element, ir.const(0, element.dtype))
                before.append(ir.Let(once, value))
                replaced[element], self.gains = once, True
            elif not access.writes and (shared := self.shared_by_lanes(element)):
                replaced[element], loads = shared
                before += [ir.Allocate(shared[0].buffer), *ir.guarded(path, loads)]
            elif (width := self.width(element)) > 1:
                self.note(element, f"is {self.pieces(element, width)}")
                name = claim_name(f"{buffer.name}_lanes", self.names)
                replaced[element] = held = ir.buffer(name, buffer.dtype, self.lanes, "local")[self.lane]
                before.append(ir.Allocate(held.buffer))
                before += ir.guarded(path, self.copies(held, element, width) if access.reads else ())
                after += ir.guarded(path, self.copies(element, held, width) if access.writes else ())

        body = ir.replace_expressions(body, replaced)
        return *before, ir.loop(self.lane, *body, kind=ir.LoopKind.UNROLLED), *after

    def shared_by_lanes(self, element: ir.Element) -> tuple[ir.Element, ir.Body] | None:
        """For a read such as `X[lane // 2]`, as of packed data: its register, and the wide loads for it."""
        form, lane, lanes = arith.simple_form(element.offset), self.lane, self.lanes
        match list(form.involving([lane]).terms.items()):
            case [(ir.Apply("floordiv", (dividend, ir.Const(count))) as cell, 1)] if (
                dividend is lane and lanes % count == 0
            ):
                self.lanes = lanes // count
                self.lane = replace(lane, stop=ir.const(self.lanes))
                dense = ir.Element(element.buffer, ((form - arith.linear(cell)).expr() + self.lane,))
                found = None
                if (width := self.width(dense)) > 1:
                    self.note(element, f"is {self.pieces(dense, width)}")
                    name = claim_name(f"{element.buffer.name}_lanes", self.names)
                    held = ir.buffer(name, element.dtype, self.lanes, "local")
                    found = held[cell], self.copies(held[self.lane], dense, width)
                self.lane, self.lanes = lane, lanes
                return found
        return None

    def common_path(self, element: ir.Element, access: _Paths, facts: list[arith.Linear]) -> Path:
        """The condition under which the access may be made for all lanes at once."""
        paths = access.reads | access.writes
        if len(paths) == 1 and None not in paths:
            return paths.pop()
        if access.writes:
            return None
        offset = arith.simple_form(element.offset)
        size = arith.simple_form(reduce(ir.Expr.__mul__, (ir.ONE, *element.buffer.shape)))
        has_check = any(isinstance(node, ir.Checked) for node in ir.postorder(element))
        is_plain = element.buffer.scope is ir.Scope.GLOBAL and not element.offset.buffers and not has_check
        inside = is_plain and all(arith.never_negative(gap, facts) for gap in (offset, size - offset - 1))
        return ir.TRUE if ir.TRUE in paths or inside else None

    def independent(self, buffer: ir.Buffer, accesses: dict[ir.Element, _Paths]) -> bool:
        """Whether no store overlaps a different access. Raises if a lane reads what an earlier one wrote."""
        own = {element: access for element, access in accesses.items() if element.buffer is buffer}
        apart = True
        for store, other in product([element for element in own if own[element].writes], own):
            if other is store:
                continue
            form = arith.simple_form(store.offset)
            distance, stride = form - arith.simple_form(other.offset), form.terms.get(self.lane, 0)
            is_strided = stride and len(form.involving([self.lane]).terms) == 1
            if own[store].is_wide or own[other].is_wide or distance.terms or not is_strided:
                apart = False
            elif distance.constant % stride == 0 and abs(later := distance.constant // stride) < self.lanes:
                if later > 0 and own[other].reads:
                    reason = f"lane {later} reads {other}, which lane 0 wrote as {store}"
                    raise ScheduleError("vectorize", repr(self.lane.name), reason, "unroll the loop instead")
                apart = False
        return apart

    def width(self, element: ir.Element) -> int:
        """How many lanes one access can move. Contiguity and alignment are proved for all threads."""
        buffer, form = element.buffer, arith.simple_form(element.offset)
        most = min(self.lanes & -self.lanes, WIDEST_ACCESS // buffer.dtype.itemsize)
        if form.involving([self.lane]).terms != {self.lane: 1} or buffer.dtype is ir.INDEX:
            self.note(element, "goes lane by lane, as neighbouring lanes do not touch neighbouring elements")
            return 1
        if buffer.name in self.misaligned:
            self.note(element, "goes lane by lane, as the array does not start on a 16-byte boundary")
            return 1
        start = form - arith.Linear({self.lane: 1})
        unproved = start.only(lambda atom: start.terms[atom] * arith.known_factor(atom) % most)
        sizes = [next(filter(is_size, arith.factors(atom)), None) for atom in unproved.terms]
        if sizes and None not in sizes and start.constant % most == 0:  # the rows align if their length does
            self.assumed += [arith.simplify((size % most).equals(0)) for size in sizes if size is not None]
            self.note(element, f"is wide where `{ir.all_of(self.assumed)}`, which the kernel tests")
            return most
        width = gcd(most, arith.known_factor(start.expr()))
        if width < most:
            outcome = "goes lane by lane" if width == 1 else f"cannot move {most} lanes at once"
            self.note(element, f"{outcome}, as `{start}` is not always a multiple of {most}")
        return width

    def copies(self, target: ir.Element, source: ir.Element, width: int) -> ir.Body:
        """Wide copies that move all lanes, `width` at a time."""

        def at(element: ir.Element, lane: int) -> ir.Element:
            offset = ir.substitute(element.offset, {self.lane: lane})
            return ir.Element(element.buffer, (arith.simplify(offset),))

        self.gains = True
        return tuple(ir.Copy(at(target, n), at(source, n), width) for n in range(0, self.lanes, width))

    def pieces(self, element: ir.Element, width: int) -> str:
        count, size = self.lanes // width, width * element.dtype.itemsize
        return f"one {size}-byte access" if count == 1 else f"{count} accesses of {size} bytes"

    def note(self, element: ir.Element, what: str) -> None:
        if element.buffer.scope is not ir.Scope.LOCAL:
            self.notes.append(f"{element} {what}.")


def _paths_by_element(body: ir.Body, varying: set[ir.Var]) -> dict[ir.Element, _Paths]:
    """The conditions under which a body accesses each element; None for one on `varying` or on memory."""
    paths: dict[ir.Element, _Paths] = defaultdict(lambda: _Paths(set(), set()))
    seen: set[tuple[ir.Expr, Path]] = set()

    def within(path: Path, condition: ir.Expr) -> Path:
        is_uniform = not condition.buffers and varying.isdisjoint(condition.variables)
        return ir.all_of([path, condition]) if path is not None and is_uniform else None

    def in_expression(root: ir.Expr, path: Path) -> None:
        if not root.buffers or (root, path) in seen:
            return
        seen.add((root, path))
        for node in ir.postorder(root, lambda node: node.buffers and not isinstance(node, ir.Select)):
            if isinstance(node, ir.Element):
                paths[node].reads.add(path)
            elif isinstance(node, ir.Select):
                in_expression(node.condition, path)
                in_expression(node.then, within(path, node.condition))
                in_expression(node.otherwise, within(path, arith.negated(node.condition)))

    def in_body(statements: ir.Body, path: Path) -> None:
        for statement in statements:
            own_path = path if isinstance(statement, ir.Store | ir.Atomic | ir.Let | ir.If) else None
            roots = ir.expressions(statement)
            if isinstance(statement, ir.Store | ir.Atomic):  # whose target is not read
                roots = [*statement.target.indices, statement.value]
            for root in roots:
                in_expression(root, own_path)
            for element, lanes, writes in statement.memory_operands():
                paths[element].is_wide |= lanes > 1
                if writes:
                    paths[element].writes.add(None if isinstance(statement, ir.Atomic) else own_path)
            if isinstance(statement, ir.If):
                in_body(statement.then, within(path, statement.condition))
                in_body(statement.otherwise, within(path, arith.negated(statement.condition)))
            else:
                for inner in ir.bodies(statement):
                    in_body(inner, None)

    in_body(body, ir.TRUE)
    return dict(paths)
