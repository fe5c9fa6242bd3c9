"""Putting definitions in the place of their calls."""

import numpy as np
import pytest

import workbench as wb
from tests.support.nests import counter, gives, lowered, ramp, reads, tensor
from workbench.ir import Definition, Invoke, Store, call, function_of, loop
from workbench.passes import replace_calls

A, C = tensor("A", 4, 4), tensor("C", 4, 4)
a = ramp(4, 4)
i, j = counter("i", 4), counter("j", 4)
COPY = Definition("C", (i, j), Store(C[i, j], A[i, j]))


def nest(*body, definitions=(COPY,), loops=(i, j)):
    return function_of(loop(loops[0], loop(loops[1], *body)), definitions=definitions)


def statements(function):
    return [line.strip() for line in str(function).splitlines()[2:]]


@pytest.mark.parametrize("swapped", [call("C", j, i), call("C", j=i, i=j), call("C", j, j=i)], ids=str)
def test_all_arguments_go_in_at_once_by_position_or_by_name(swapped):
    before = nest(Invoke(swapped))
    after = replace_calls(before)
    assert statements(before) == [str(swapped)]
    reads(
        after,
        """
        for i in range(4):
            for j in range(4):
                C[j, i] = A[j, i]
        """,
    )
    gives([after], {"C": a}, A=a)
    with pytest.raises(wb.Error, match="replace_calls"):
        wb.simulate(before, A=a)


def test_a_variable_may_be_called_i_after():
    other = counter("i_after", 4)
    definition = Definition("C", (i, other), Store(C[i, other], A[other, i] + i))
    after = replace_calls(nest(Invoke(call("C", other, i)), definitions=[definition], loops=(i, other)))
    assert statements(after) == ["C[i_after, i] = A[i, i_after] + float32(i_after)"]
    gives([after], {"C": a.T + np.arange(4)[:, None]}, A=a)


def test_calls_in_arguments_and_in_definitions_are_replaced():
    flip = Definition("flip", (i,), 3 - i)
    doubled = Definition("doubled", (i, j), 2 * A[call("flip", i), j])
    store = Definition("C", (i, j), Store(C[i, j], call("doubled", j, i, dtype="float32")))
    before = nest(Invoke(call("C", call("flip", call("flip", i)), j)), definitions=[flip, doubled, store])
    after = replace_calls(before)
    assert "flip" not in str(after) and "doubled" not in str(after)
    assert statements(lowered(before))[-1].endswith("2.0 * A[i - 4*j + 12]")
    gives([after, lowered(before)], {"C": 2 * a[::-1].T}, A=a)


def test_two_calls_of_one_statement_each_get_their_own_arguments():
    half = counter("half", 2)
    after = replace_calls(
        nest(Invoke(call("C", half, j)), Invoke(call("C", half + 2, 3 - j)), loops=(half, j))
    )
    assert statements(after) == ["C[half, j] = A[half, j]", "C[half + 2, 3 - j] = A[half + 2, 3 - j]"]
    gives([after], {"C": a}, A=a)


def test_a_call_without_a_definition_is_left_alone():
    assert statements(replace_calls(nest(Invoke(call("other", i)), Invoke(call("C", i, j)))))[0] == "other(i)"


@pytest.mark.parametrize(
    "wrong", [call("C", i), call("C", i, j, 0), call("C", i, k=j), call("C", i, i=j)], ids=str
)
def test_wrong_arguments_are_an_error(wrong):
    with pytest.raises(wb.Error, match=r"defined as C\(i, j\)"):
        replace_calls(nest(Invoke(wrong)))


def test_an_empty_name_is_an_error():
    with pytest.raises(wb.Error, match="name is empty"):
        call("", i)


def test_a_definition_that_calls_itself_is_refused():
    with pytest.raises(wb.Error, match="for itself"):
        replace_calls(nest(Invoke(call("C", i)), definitions=[Definition("C", (i,), Invoke(call("C", i)))]))
    with pytest.raises(wb.Error, match="for itself"):
        replace_calls(nest(Store(C[call("f", i), j], 0), definitions=[Definition("f", (i,), call("f", i))]))


@wb.program
def stages(A):
    B = wb.compute(A.shape, lambda i, j: A[j, i] + 1, name="B")
    return wb.compute(A.shape, lambda i, j: B[j, i] * B[i, j], name="C")


def test_inline_is_a_replaced_call():
    kernel = stages.schedule(a).inline("B").build("sim")
    assert "C[i, j] = (A[i, j] + 1.0) * (A[j, i] + 1.0)" in kernel.passes["replace_calls"].text
    np.testing.assert_array_equal(kernel(a), (a + 1) * (a.T + 1))


@pytest.mark.parametrize("mapping", ["[i + j, j]", "[j, i]", "[floor(i/3), j, i % 3]", "[-i, 2j]"])
def test_a_nest_from_isl_is_filled_in(mapping):
    pytest.importorskip("islpy")
    kernel = stages.schedule(a).inline("B").remap(f"{{ [i, j] -> {mapping} }}").build("sim")
    assert "C(" in kernel.passes["schedule"].text and "C(" not in kernel.passes["replace_calls"].text
    kernel.check(a)
    np.testing.assert_array_equal(kernel(a), (a + 1) * (a.T + 1))


def test_a_map_that_is_not_one_to_one_is_refused():
    pytest.importorskip("islpy")
    with pytest.raises(wb.ScheduleError, match="one-to-one"):
        stages.schedule(a).inline("B").remap("{ [i, j] -> [i + j] }")


def test_a_map_may_reorder_a_reduction_but_not_break_a_dependence():
    pytest.importorskip("islpy")

    @wb.program
    def row_sums(A):
        k = wb.axis(4, "k")
        return wb.compute(4, lambda i: wb.sqrt(wb.sum(A[i, k], k)), name="S")

    with pytest.raises(wb.ScheduleError, match="breaks a dependence"):
        row_sums.schedule(a).remap("{ [i, k] -> [i + k, k] }").build("sim")
    for mapping in ("{ [i, k] -> [k, i] }", "{ [i, k] -> [i, -k] }"):
        np.testing.assert_array_equal(row_sums.schedule(a).remap(mapping).build("sim")(a), np.sqrt(a.sum(1)))
