"""A learner's pass, by itself and in the pipeline; and what the built-in passes say."""

import numpy as np
import pytest

import workbench as wb
from tests.support.nests import counter, gives, ramp, reads, said, tensor
from workbench import ir
from workbench.ir import Apply, Const, For, LoopKind, Store, function_of, loop, when
from workbench.passes import normalize_indices

A, B = tensor("A", 8), tensor("B", 8)
a = ramp(8)
i = counter("i", 8)


def drop_unit_loops(function):
    def drop(node):
        match node:
            case For(var, Const(0), Const(1), body, kind=LoopKind.SERIAL, axis=None):
                return ir.substitute(body, {var: 0})
            case _:
                return node

    return ir.rewrite(function, drop)


def halve_by_multiplying(function):
    def rule(node):
        match node:
            case Apply("div", (value, Const(2.0))):
                return value * 0.5
        return node

    changed = ir.rewrite(function, rule)
    return changed.with_body(changed.body, "Division by 2 became a multiplication.")


@wb.program
def halved(X):
    return wb.compute(X.shape, lambda i: X[i] / 2, name="Y")


def test_a_pass_on_a_nest_built_by_hand():
    one = counter("one", 1)
    before = function_of(loop(i, loop(one, Store(B[i + one], A[i]))))
    after = drop_unit_loops(before)
    assert "for one in range(1):" in str(before)
    assert str(after).splitlines() == ["for i in range(8):", "    B[i + 0] = A[i]"]
    gives([before, after], {"B": a}, A=a)


@pytest.mark.parametrize("position", [0, 1, len(wb.PIPELINE)])
def test_a_pass_anywhere_in_the_pipeline(position):
    passes = [*wb.PIPELINE[:position], halve_by_multiplying, *wb.PIPELINE[position:]]
    kernel = halved.auto_schedule(a, target="sim").build("sim", passes=passes)
    assert "* 0.5f" in kernel.source and "/ 2" not in kernel.source
    assert list(kernel.passes["halve_by_multiplying"].notes) == ["Division by 2 became a multiplication."]
    np.testing.assert_array_equal(kernel(a), a / 2)


def test_a_pass_that_changes_the_result_is_caught_by_the_check():
    def wrong(function):
        return ir.rewrite(
            function, lambda node: -node if isinstance(node, Const) and node.value == 2.0 else node
        )

    with pytest.raises(wb.Error, match="against"):
        halved.schedule(a).build("sim", passes=[*wb.PIPELINE, wrong]).check(a)


@pytest.mark.parametrize(
    ("faulty", "advice"),
    [
        (lambda function: None, "returns one"),
        (lambda function: ir.rewrite(function, lambda node: None), "return the node itself"),
        (
            lambda function: ir.rewrite(function, lambda n: n.body if isinstance(n, For) else n),
            "has no value here",
        ),
    ],
)
def test_a_faulty_pass_gets_advice(faulty, advice):
    with pytest.raises(wb.Error, match=advice):
        halved.schedule(a).build("sim", passes=[*wb.PIPELINE, faulty])


def test_normalize_indices_uses_the_loops_ranges_and_the_guards_around():
    inner = when(i < 6, Store(B[i % 8], A[i // 8 + i // 4 * 4 + i % 4]))
    before = function_of(loop(i, when((i < 10) & (i < 5), inner), when(i > 8, Store(B[0], 0))))
    after = normalize_indices(before)
    reads(
        after,
        """
        for i in range(8):
            if i < 5:
                B[i] = A[i]
        """,
    )
    assert "`i < 10` always holds" in said(after) and "from 4 to 0" in said(after)
    gives([before, after], {"B": np.r_[a[:5], -a[5:]]}, A=a, B=-a)


def test_the_cuda_uses_plain_division_only_where_nothing_is_negative():
    def source(index):
        return wb.program(lambda X: wb.compute(8, lambda i: X[index(i)])).schedule(a).build("sim").source

    assert "i % 5" in source(lambda i: i % 5) and "floor_" not in source(lambda i: i % 5 + i // 3)
    assert "floor_mod(" in source(lambda i: (3 - i * i) % 5)
    shifted = wb.program(lambda X: wb.compute(8, lambda i: X[(i - 1) % 5] + (i - 7) // 3))
    cell = np.arange(8)
    np.testing.assert_array_equal(shifted.kernel(a, target="sim")(a), a[(cell - 1) % 5] + (cell - 7) // 3)
