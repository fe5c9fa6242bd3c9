"""Python's own constructs on traced values give the true answer or an error."""

import collections
import enum
import functools
import math

import numpy as np
import pytest
import sympy

import workbench as wb

X = np.arange(8, dtype=np.float32)
Side = enum.IntEnum("Side", ["LEFT", "RIGHT"])


def matched(value):
    match value:
        case 0 | 1:
            return 1
    return 0


CONSTRUCTS = [
    lambda v: v in {0, 1},
    lambda v: v not in frozenset([0, 1]),
    lambda v: v in {0: 1},
    lambda v: (v, 0) in {(1, 0)},
    lambda v: v in [0, 1],
    lambda v: v in range(2),
    lambda v: v in np.arange(2),
    lambda v: {0: 5}.get(v, 0),
    lambda v: collections.defaultdict(int, {0: 5})[v],
    lambda v: collections.Counter([0, 0])[v],
    lambda v: len({v, v + 0}),
    lambda v: functools.cache(lambda key: 1)(v),
    lambda v: [0, 1].count(v),
    lambda v: sorted([v, 3])[0],
    lambda v: Side(v),
    lambda v: math.floor(v),
    lambda v: pow(v, 2, 5),
    matched,
]


@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("kind", ["index", "element", "scalar", "size", "tensor of shape ()"])
def test_what_python_cannot_know_is_refused_with_the_line(construct, kind):
    def program(X, S, t):
        def element(i):
            known = {"index": i, "element": X[i], "scalar": t, "size": X.shape[0], "tensor of shape ()": S}
            return construct(known[kind])

        return wb.compute(X.shape, element)

    with pytest.raises(wb.ProgramError) as caught:
        wb.program(program).graph(wb.spec((sympy.Symbol("n"),)), wb.spec(()), 1)
    assert caught.value.where.startswith("test_python_constructs.py")


def test_a_run_time_flag_is_never_silently_not_true():
    def by_is(X, flag):
        return wb.compute(X.shape, lambda i: -X[i] if flag is True else X[i])

    def by_match(X, flag):
        match flag:
            case True:
                return wb.compute(X.shape, lambda i: -X[i])
        return X

    for program in (by_is, by_match):
        with pytest.raises(wb.ProgramError, match="`flag is True` in Python"):
            wb.program(program)(X, True)


def test_tensors_fixed_shapes_and_known_values_are_keys():
    @wb.program
    def program(X, Y):
        doubled = functools.cache(lambda T: wb.compute(T.shape, lambda i: 2 * T[i]))
        assert doubled(X) is doubled(X) and Y not in {X}
        scale = {(8,): 3}[X.shape] * {X: 1, Y: 10}[Y]
        return wb.compute(X.shape, lambda i: doubled(X)[i] * scale + (i - i in {0}))

    np.testing.assert_array_equal(program(X, X), 60 * X + 1)


def test_a_program_that_has_run_can_be_called_with_symbolic_sizes(backend):
    @wb.program
    def scaled(X, *, by=2):
        return wb.compute(X.shape, lambda i: X[i] * by)

    scaled(X)
    outer = wb.program(lambda X: scaled(scaled(X), by=X.shape[0]))
    np.testing.assert_array_equal(outer.kernel(wb.spec((sympy.Symbol("n"),)))(X), 16 * X)
