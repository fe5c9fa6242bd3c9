"""A function of arrays gives what NumPy gives. `python -m tuning.fuzz_arrays` runs many more."""

import numpy as np
import pytest

from tests.support.numpy_comparison import compare_with_numpy
from tests.support.random_arrays import random_case
from workbench.frontend.array_syntax import OPERATIONS


@pytest.mark.parametrize("seed", range(50))
def test_a_random_function_equals_numpy(seed):
    case = random_case(seed)
    print(case)
    compare_with_numpy(case)


def test_a_printed_case_is_a_script_that_repeats_it():
    case, scope = random_case(3), {}
    exec(str(case), scope)
    assert scope["case"].text == case.text
    for again, first in zip(scope["case"].arguments(0), case.arguments(0), strict=True):
        np.testing.assert_array_equal(again, first)


def _changed(function, change):
    right = OPERATIONS[function]
    return OPERATIONS, function, lambda *args, **options: change(right, *args, **options)


# The table's entry that is replaced, the words in a function that reach it, and how the comparison fails.
FAULTS = {
    "a diagonal too many": (_changed(np.tril, lambda f, m, k: f(m, k + 1)), "np.tril(", "value"),
    "a mean that is 1% off": (_changed(np.mean, lambda f, *x, **y: f(*x, **y) * 1.01), ".mean(", "value"),
    "an axis too many": (_changed(np.ravel, lambda f, *x: f(*x)[None]), "ravel(", "shape"),
    "narrow positions": (_changed(np.argmax, lambda f, *x, **y: f(*x, **y).astype("i4")), "argmax(", "dtype"),
    "an ignored assignment": (_changed("setitem", lambda *x: None), "] = ", "value"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_finds_a_planted_fault(fault, monkeypatch):
    entry, words, kind = FAULTS[fault]
    monkeypatch.setitem(*entry)
    cases = (case for case in map(random_case, range(3000)) if len(case.steps) <= 2 and words in case.text)
    with pytest.raises(AssertionError, match=f"^{kind}"):
        for case in cases:
            compare_with_numpy(case)
