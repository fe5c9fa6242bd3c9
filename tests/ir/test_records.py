"""Nodes are built as drafts, and must come out as the frozen classes that they claim to be."""

import threading
from dataclasses import FrozenInstanceError

import pytest

from workbench import ir

i, j = ir.variable("i", 0, 8), ir.variable("j", 0, 4)
B = ir.buffer("B", "float32", (8,))


def test_a_changed_statement_is_frozen_and_passes_its_checks():
    store = ir.replace(ir.Store(B[i], 1.0), value=i)
    assert type(store) is ir.Store and store.value is i.astype("float32")
    with pytest.raises(FrozenInstanceError):
        store.value = i


def test_a_changed_expression_is_the_interned_one():
    assert ir.replace(i, name="j", stop=j.stop) is j
    assert ir.Var("i", start=i.start, stop=i.stop) is i
    with pytest.raises(FrozenInstanceError):
        i.name = "k"


def test_threads_that_build_equal_expressions_get_the_same_nodes():
    built = []
    threads = [
        threading.Thread(target=lambda: built.append([i * n + j for n in range(3000)])) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert built[0] == built[1] == built[2]


def test_a_substitution_swaps_variables_in_each_expression_that_it_is_given():
    swap = ir.substitution({i: j, j: i})
    assert [str(swap(index)) for index in (4 * i + j, 4 * j + i, 4 * i + j)] == [
        "4*j + i",
        "4*i + j",
        "4*j + i",
    ]


def test_a_walk_over_several_expressions_lists_a_shared_part_once():
    nodes = ir.postorder_of_all([(i + j) * i, (i + j) * j])
    assert list(map(str, nodes)) == ["i", "j", "i + j", "(i + j)*i", "(i + j)*j"]
