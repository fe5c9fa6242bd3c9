"""Writing IR by hand, walking it and rewriting it."""

import inspect

import numpy as np
import pytest

import workbench as wb
from workbench import ir, kernels
from workbench.ir import Allocate, Let, Store, function_of, loop, when

n = ir.size_variable("n")
A, B = (ir.buffer(name, "float32", (n,)) for name in "AB")
tile = ir.buffer("tile", "float32", 8, "shared")
i, j = ir.variable("i", 0, n), ir.variable("j", 0, 8)


def test_a_function_finds_its_parameters_prints_and_runs():
    scale, twice = ir.Var("scale", ir.FLOAT32, role=ir.Role.SCALAR), ir.temporary("twice", "float32")
    choice = when(i.equals(0), Store(B[i], 0), otherwise=Store(B[i], twice + i))
    function = function_of(loop(i, [Let(twice, scale * A[i]), choice]))
    assert [param.name for param in function.params] == ["A", "B", "n", "scale"]
    assert str(function).splitlines() == [
        "for i in range(n):",
        "    twice = scale * A[i]",
        "    if i == 0:",
        "        B[i] = 0.0",
        "    else:",
        "        B[i] = twice + float32(i)",
    ]
    assert wb.simulate(function, A=[1, 2, 3], scale=2)["B"].tolist() == [0, 5, 8]


def test_a_store_converts_to_the_buffers_type():
    H = ir.buffer("H", "float16", 8)
    result = wb.simulate(function_of(loop(j, Store(H[j], H[j] * 0.5 + j))), H=np.ones(8, np.float16))
    assert result["H"].tolist() == [0.5 + number for number in range(8)]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: when(i == 0, Store(B[i], 0)), "a.equals"),
        (lambda: when(i, Store(B[i], 0)), "not a condition"),
        (lambda: Store(B, 0), "element"),
        (lambda: Store(B[i], A), "not a number"),
        (lambda: B.__setitem__(i, 0), "ir.Store"),
        (lambda: B[i, j], "one index for each dimension"),
        (lambda: B[A[i]], "as an index"),
        (lambda: B[1:], "not a number"),
        (lambda: (i < 1) + 1, "astype"),
        (lambda: ir.apply("maximum", i, j), "did you mean 'max'"),
        (lambda: ir.buffer("C", "float32", 8, "share"), "did you mean 'shared'"),
        (lambda: loop(ir.variable("k", 8)), "a start and a stop"),
        (lambda: loop(j, B[j]), "not a statement"),
        (lambda: loop(j, axis="threadidx.x"), "did you mean 'threadIdx.x'"),
        (lambda: loop(j, kind="vectorize"), "did you mean 'vectorized'"),
        (lambda: function_of(loop(i, Store(B[j], 0))), "'j' has no value here"),
        (lambda: function_of(loop(j, Store(tile[j], 0))), "put an Allocate before"),
        (lambda: function_of(loop(j, Allocate(tile)), Store(tile[0], 0)), "not declared here"),
        (lambda: function_of(Allocate(A)), "a global buffer is a parameter"),
        (lambda: function_of(Store(B[0], ir.buffer("B", "int8", 1)[0])), "called 'B'"),
        (lambda: function_of(ir.For(j, ir.ZERO, ir.const(9), ())), r"range \[0, 8\)"),
        (lambda: ir.rewrite(i + 1, lambda node: 0), "ir.const"),
    ],
)
def test_a_mistake_gets_advice(mistake, advice):
    with pytest.raises(wb.Error, match=advice):
        mistake()


def test_a_rule_sees_children_first_and_may_delete_or_repeat_a_statement():
    seen = []

    def rule(node):
        seen.append(str(node).splitlines()[0])
        return () if isinstance(node, ir.Barrier) else [node, node] if isinstance(node, Store) else node

    [rewritten] = ir.rewrite(loop(j, Store(B[j], 1), ir.Barrier()), rule)
    assert seen == ["j", "B[j]", "1.0", "B[j] = 1.0", "barrier()", "0", "8", "for j in range(8):"]
    assert ir.body_text(rewritten.body) == "B[j] = 1.0\nB[j] = 1.0"


def test_substitution_swaps_at_once_and_leaves_the_rest_as_it_is():
    assert ir.substitute(A[8 * i + j], {i: j, j: i}) is A[8 * j + i]
    body = (Store(B[i], 0), Store(B[j], 0))
    kept, changed = ir.substitute(body, {j: 3})
    assert kept is body[0] and str(changed) == "B[3] = 0.0"


def test_every_field_that_holds_an_expression_or_a_body_is_walked():
    for kind in [each for each in vars(ir).values() if isinstance(each, type) and ir.Stmt in each.__bases__]:
        fields = inspect.get_annotations(kind)
        used = {name for name, held in fields.items() if any(w in held for w in ("Expr", "Element", "Call"))}
        assert set(kind.expression_fields) == used, kind
        assert set(kind.body_fields) == {name for name, held in fields.items() if held == "Body"}, kind


@pytest.mark.parametrize("name", kernels.GALLERY)
def test_what_each_pass_gives_is_well_formed(name):
    entry = kernels.GALLERY[name]
    kernel = entry.schedule(entry.program.schedule(*entry.arguments("small"))).build("sim")
    for step in (step for launch in kernel.variants.steps for step in launch):
        assert ir.verify(step.function) is step.function
