"""The rewrite engine's rules with a context, and the effects that statements declare."""

from dataclasses import dataclass

import pytest

import workbench as wb
from workbench import ir, passes

A, B = (ir.buffer(name, "float32", (64,)) for name in "AB")
INDICES, TILE = ir.buffer("I", "int32", (64,)), ir.buffer("tile", "float32", (64,), "shared")
i, j = ir.variable("i", 0, 8), ir.variable("j", 0, 8)
NEST = (ir.loop(i, ir.when(i < 4, ir.loop(j, ir.Store(B[i], A[j])), otherwise=ir.Store(B[i], 0))),)


def test_rules_see_statements_before_and_after_their_children_with_the_loops_and_guards_around():
    seen = []

    def noting(when):
        def rule(statement, context):
            loops = "".join(loop.var.name for loop in context.loops)
            seen.append(
                (when, type(statement).__name__, loops, str(list(context.guards)), context.is_in_else)
            )
            return statement

        return rule

    assert ir.rewrite(NEST, before=noting("before"), after=noting("after")) == NEST
    assert [entry[1:] for entry in seen if entry[0] == "after"] == [
        ("Store", "ij", "[i < 4]", False),
        ("For", "i", "[i < 4]", False),
        ("Store", "i", "[]", True),
        ("If", "i", "[]", False),
        ("For", "", "[]", False),
    ]
    assert [entry[1] for entry in seen if entry[0] == "before"] == ["For", "If", "For", "Store", "Store"]


def test_statements_that_replace_one_from_above_are_rewritten_in_turn():
    def take_then(statement, _):
        return statement.then if isinstance(statement, ir.If) else statement

    nested = (ir.when(i < 4, ir.when(i < 2, ir.Store(B[i], 1)), ir.Store(B[i], 2)),)
    assert ir.body_text(ir.rewrite(nested, before=take_then)) == "B[i] = 1.0\nB[i] = 2.0"


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("around", [lambda s: (s,), lambda s: (ir.Barrier(), s), lambda s: ir.when(i < 2, s)])
def test_a_replacement_may_hold_the_statement_that_it_replaces(when, around):
    def rule(statement, _):
        return around(statement) if isinstance(statement, ir.Store) else statement

    store = ir.Store(B[i], 1)
    rewritten = ir.rewrite((ir.loop(i, store, store),), **{when: rule})
    assert ir.body_text(rewritten) == ir.body_text((ir.loop(i, around(store), around(store)),))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rule_that_returns_nothing_is_an_error(when):
    with pytest.raises(wb.Error, match="the rule gave None"):
        ir.rewrite(NEST, **{when: lambda statement, context: None})


def test_accesses_are_the_loads_and_then_the_memory_operands():
    def listed(statement):
        return [(str(element), lanes, writes) for element, lanes, writes in ir.accesses(statement)]

    assert listed(ir.Store(B[i], B[i] + A[j])) == [("B[i]", 1, False), ("A[j]", 1, False), ("B[i]", 1, True)]
    assert listed(ir.Store(B[i], B[i])) == [("B[i]", 1, False), ("B[i]", 1, True)]
    gather = ir.Copy(TILE[i], A[INDICES[i]], 4)
    assert listed(gather) == [("I[i]", 1, False), ("A[index(I[i])]", 4, False), ("tile[i]", 4, True)]


def test_a_body_waits_for_the_most_that_any_part_does():
    shuffle = ir.Store(B[i], ir.Shuffle(A[i], ir.ONE))
    assert ir.waits_for(NEST) is ir.Sync.NOTHING
    assert ir.waits_for((ir.WaitCopies(0), ir.when(i < 4, shuffle))) is ir.Sync.WARP
    assert ir.waits_for((shuffle, ir.loop(j, ir.Barrier()))) is ir.Sync.BLOCK


@dataclass(frozen=True, eq=False, repr=False)
class Increment(ir.Stmt):
    cell: ir.Element
    expression_fields = ("cell",)

    def memory_operands(self):
        return ir.Access(self.cell), ir.Access(self.cell, writes=True)


def test_a_new_statement_gets_its_barrier_by_declaring_its_effects():
    t = ir.variable("t", 0, 64)
    work = ir.loop(t, Increment(TILE[t]), ir.Store(B[t], TILE[63 - t]), axis="threadIdx.x")
    function = passes.insert_barriers(passes.bind_axes(ir.function_of(ir.Allocate(TILE), work)))
    assert [type(statement) for statement in function.body[1].body] == [Increment, ir.Barrier, ir.Store]
    with pytest.raises(wb.Error, match="the simulator does not know what it does"):
        wb.simulate(function)


def test_data_flows_through_lets_and_buffers_to_what_it_decides():
    named, held = ir.temporary("named", "int32"), ir.buffer("held", "int32", (), "local")
    load = ir.Select(A[i] > 0, B[held[()]], A[i])
    flow = ir.DataFlow((ir.Let(named, INDICES[i]), ir.Store(held[()], named)))
    assert flow.buffers(ir.deciders(load)) == {A, held, INDICES}
    assert not flow.buffers(ir.deciders(ir.Select(A[i] > 0, A[i], -A[i])))
