"""Classifying each access of a vectorised loop by itself: wide, one for all lanes, or lane by lane."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import gcd

from workbench.arith import (
    Linear,
    bounds,
    factors,
    facts_of,
    known_factor,
    negated,
    never_negative,
    simple_form,
    simplify,
)
from workbench.errors import ScheduleError
from workbench.frontend import claim_name
from workbench.ir import (
    INDEX,
    ONE,
    TRUE,
    Allocate,
    Body,
    Buffer,
    Checked,
    Copy,
    Element,
    Expr,
    For,
    Function,
    If,
    Let,
    LoadMatrix,
    LoopKind,
    Role,
    Scope,
    Select,
    Stmt,
    Store,
    Var,
    all_of,
    bodies,
    const,
    expressions,
    guarded,
    loop,
    map_expressions,
    postorder,
    substitute,
    transform,
    walk,
    written,
)
from workbench.targets import WIDEST_ACCESS

Path = Expr | None  # the condition under which all lanes make an access, or None if there is no such thing


@dataclass(slots=True)
class _Access:
    reads: set[Path]
    writes: set[Path]
    is_wide: bool = False  # already, by an inner loop or by hand


class Widener:
    def __init__(self, function: Function) -> None:
        self.misaligned = function.misaligned
        self.notes: list[str] = []
        declared = (each.buffer for each in walk(function.body) if isinstance(each, Allocate))
        self.names = {each.name for each in (*function.params, *declared)}

    def widened(self, body: Body, lane: Var, facts: list[Linear]) -> tuple[Body | None, list[Expr]]:
        """The loop over `lane` with wide accesses, or None if it has none; and what it assumes of sizes."""
        vector = _Vector(self, lane)
        rebuilt = vector.rebuilt(body, facts)
        return rebuilt if vector.gains else None, vector.assumed

    def new_name(self, wanted: str) -> str:
        return claim_name(wanted, self.names)


class _Vector:
    def __init__(self, widener: Widener, lane: Var) -> None:
        self.widener, self.lane, self.lanes = widener, lane, bounds(lane)[1] + 1
        self.assumed: list[Expr] = []
        self.gains = False

    def rebuilt(self, body: Body, facts: list[Linear]) -> Body:
        match body:
            case ():
                return ()
            case (If(condition, then, otherwise),) if (
                self.lane not in condition.variables and not condition.buffers
            ):
                return (
                    If(
                        condition,
                        self.rebuilt(then, facts + facts_of(condition)),
                        self.rebuilt(otherwise, facts),
                    ),
                )
            case (Store(target, Element() as source),) if target.buffer is not source.buffer:
                widths = [self.width(target), self.width(source)]
                in_memory = [
                    w for w, each in zip(widths, (target, source)) if each.buffer.scope is not Scope.LOCAL
                ]
                if in_memory and min(widths) == max(in_memory) > 1:
                    self.note(
                        source, f"is copied to {target.buffer.name} in {self.pieces(target, min(widths))}"
                    )
                    if source.buffer.scope is Scope.LOCAL:
                        self.note(target, f"is {self.pieces(target, min(widths))}")
                    return self.copies(target, source, min(widths))

        inner = {each.var for each in walk(body) if isinstance(each, For | Let)}
        private = {each.buffer for each in walk(body) if isinstance(each, Allocate)}
        accesses = _accesses(body, inner | {self.lane})
        changing = {element.buffer for element, access in accesses.items() if access.writes}
        entangled = {buffer for buffer in changing - private if not self.independent(buffer, accesses)}
        before: list[Stmt] = []
        after: list[Stmt] = []
        replaced: dict[Expr, Expr] = {}
        for element, access in accesses.items():
            buffer, sources = element.buffer, {b for index in element.indices for b in index.buffers}
            if buffer.scope is Scope.LOCAL or access.is_wide:
                continue
            path = self.common_path(element, access, facts)
            if buffer in entangled or buffer in private or sources & (changing | private):
                self.note(element, "goes lane by lane, as the loop may change what it touches")
            elif path is None or inner & element.variables:
                self.note(element, "goes lane by lane, as not all lanes are sure to make that access")
            elif self.lane not in element.variables and not access.writes:
                self.note(element, "is the same for all lanes, so it is loaded once")
                once = Var(self.widener.new_name(f"{buffer.name}_once"), element.dtype, role=Role.TEMPORARY)
                before.append(
                    Let(once, element if path is TRUE else Select(path, element, const(0, element.dtype)))
                )
                replaced[element], self.gains = once, True
            elif (width := self.width(element)) > 1:
                self.note(element, f"is {self.pieces(element, width)}")
                lanes = Buffer(
                    self.widener.new_name(f"{buffer.name}_lanes"),
                    buffer.dtype,
                    (const(self.lanes),),
                    Scope.LOCAL,
                )
                replaced[element] = held = lanes[self.lane]
                before += [
                    Allocate(lanes),
                    *guarded(path, self.copies(held, element, width) if access.reads else ()),
                ]
                after += guarded(path, self.copies(element, held, width) if access.writes else ())

        def change(root: Expr) -> Expr:
            return transform(
                root, lambda node: replaced.get(node, node), lambda n: n.buffers and n not in replaced
            )

        return *before, loop(self.lane, *map_expressions(body, change), kind=LoopKind.UNROLLED), *after

    def common_path(self, element: Element, access: _Access, facts: list[Linear]) -> Path:
        paths = access.reads | access.writes
        if len(paths) == 1 and None not in paths:
            return paths.pop()
        if access.writes:
            return None
        offset, size = (
            simple_form(element.offset),
            simple_form(reduce(Expr.__mul__, (ONE, *element.buffer.shape))),
        )
        is_plain = (
            element.buffer.scope is Scope.GLOBAL and not element.offset.buffers and not _has_check(element)
        )
        inside = is_plain and never_negative(offset, facts) and never_negative(size - offset - 1, facts)
        return TRUE if TRUE in paths or inside else None

    def independent(self, buffer: Buffer, accesses: dict[Element, _Access]) -> bool:
        """Whether no two accesses to it meet. Refuses a lane that reads an earlier lane's result."""
        own = {element: access for element, access in accesses.items() if element.buffer is buffer}
        apart = True
        for store, other in product([element for element in own if own[element].writes], own):
            if other is store:
                continue
            form = simple_form(store.offset)
            distance, stride = form - simple_form(other.offset), form.terms.get(self.lane, 0)
            if (
                own[store].is_wide
                or own[other].is_wide
                or distance.terms
                or not stride
                or len(form.involving([self.lane]).terms) > 1
            ):
                apart = False
            elif distance.constant % stride == 0 and abs(later := distance.constant // stride) < self.lanes:
                if later > 0 and own[other].reads:
                    reason = f"lane {later} reads {other}, which lane 0 wrote as {store}"
                    raise ScheduleError("vectorize", repr(self.lane.name), reason, "unroll the loop instead")
                apart = False
        return apart

    def width(self, element: Element) -> int:
        """How many lanes one access can move. Contiguity and alignment are proved for all threads."""
        buffer, form = element.buffer, simple_form(element.offset)
        most = min(self.lanes & -self.lanes, WIDEST_ACCESS // buffer.dtype.itemsize)
        if form.involving([self.lane]).terms != {self.lane: 1} or buffer.dtype is INDEX:
            self.note(element, "goes lane by lane, as neighbouring lanes do not touch neighbouring elements")
            return 1
        if buffer.name in self.widener.misaligned:
            self.note(element, "goes lane by lane, as the array does not start on a 16-byte boundary")
            return 1
        start = form - Linear({self.lane: 1})
        unproved = start.only(lambda atom: known_factor(start.terms[atom] * atom) % most)
        sizes = [next((part for part in factors(atom) if _is_size(part)), None) for atom in unproved.terms]
        if sizes and None not in sizes and start.constant % most == 0:  # the rows align if their length does
            self.assumed += [simplify((size % most).equals(0)) for size in sizes if size is not None]
            self.note(element, f"is wide where `{all_of(self.assumed)}`, which the kernel tests")
            return most
        width = gcd(most, known_factor(start.expr()))
        if width == 1 < most:
            self.note(element, f"goes lane by lane, as `{start}` is not always a multiple of {most}")
        elif width < most:
            self.note(
                element, f"cannot move {most} lanes at once, as `{start}` is not always a multiple of {most}"
            )
        return width

    def copies(self, target: Element, source: Element, width: int) -> Body:
        def at(element: Element, lane: int) -> Element:
            return Element(element.buffer, (simplify(substitute(element.offset, {self.lane: const(lane)})),))

        self.gains = True
        return tuple(Copy(at(target, lane), at(source, lane), width) for lane in range(0, self.lanes, width))

    def pieces(self, element: Element, width: int) -> str:
        count, size = self.lanes // width, width * element.dtype.itemsize
        return f"one {size}-byte access" if count == 1 else f"{count} accesses of {size} bytes"

    def note(self, element: Element, what: str) -> None:
        if element.buffer.scope is not Scope.LOCAL:
            self.widener.notes.append(f"{element} {what}.")


def _is_size(expr: Expr) -> bool:
    return not expr.buffers and all(var.role is Role.SIZE for var in expr.variables)


def _has_check(element: Element) -> bool:
    return any(isinstance(node, Checked) for node in postorder(element))


def _accesses(body: Body, varying: set[Var]) -> dict[Element, _Access]:
    found: dict[Element, _Access] = defaultdict(lambda: _Access(set(), set()))
    seen: set[tuple[Expr, Path]] = set()

    def within(path: Path, condition: Expr) -> Path:
        is_uniform = not condition.buffers and varying.isdisjoint(condition.variables)
        return all_of([path, condition]) if path is not None and is_uniform else None

    def in_expression(root: Expr, path: Path) -> None:
        if not root.buffers or (root, path) in seen:
            return
        seen.add((root, path))
        for node in postorder(root, lambda node: node.buffers and not isinstance(node, Select)):
            if isinstance(node, Element):
                found[node].reads.add(path)
            elif isinstance(node, Select):
                in_expression(node.condition, path)
                in_expression(node.then, within(path, node.condition))
                in_expression(node.otherwise, within(path, negated(node.condition)))

    def in_body(statements: Body, path: Path) -> None:
        for each in statements:
            is_plain = isinstance(each, Store | Let | If)
            for root in (*each.target.indices, each.value) if isinstance(each, Store) else expressions(each):
                in_expression(root, path if is_plain else None)
            for target in written(each):
                found[target].writes.add(path if is_plain else None)
            if isinstance(each, Copy | LoadMatrix):
                found[each.source].is_wide = found[each.target].is_wide = True
            if isinstance(each, If):
                in_body(each.then, within(path, each.condition))
                in_body(each.otherwise, within(path, negated(each.condition)))
            else:
                for inner in bodies(each):
                    in_body(inner, None)

    in_body(body, TRUE)
    return dict(found)
