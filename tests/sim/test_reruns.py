"""A rerun on other inputs skips only the checks that those inputs cannot change."""

import numpy as np
import pytest

from tests.sim.by_hand import TX, kernel, local, number, shared, tensor, when
from workbench import ir, sim
from workbench.ir import Allocate, Barrier, Select, Store
from workbench.sim.launch import prepare
from workbench.sim.reruns import follows_data
from workbench.sim.sanitizer import races

A, OUT, TILE, HELD = tensor("a", 64), tensor("out", 64), shared("tile", 64), local("held", 4)
TAME, WILD = np.zeros(64, np.float32), np.full(64, 70, np.float32)
LARGE = A[TX] > number(1)
UP_TO_DATA = ir.variable("turn", 0, A[TX].astype(ir.INDEX))


def program(*body, params=()):
    return kernel([A, OUT, *params], Allocate(TILE), Allocate(HELD), *body, block=[64])


def checked(function, data, **scalars):
    out = np.zeros(64, np.float32)
    sim.check(function, {"a": data, "out": out, **scalars}, ["out"])
    return out


def test_a_rerun_computes_anew_and_looks_for_no_race(monkeypatch):
    reverse = program(Store(TILE[TX], A[TX]), Barrier(), Store(OUT[TX], TILE[63 - TX]))
    data = np.arange(64, dtype=np.float32)
    with sim.sharing_checks():
        checked(reverse, TAME)
        monkeypatch.setattr(races.AccessHistory, "write", lambda *_: pytest.fail("it looked"))
        np.testing.assert_array_equal(checked(reverse, data), data[::-1])
    with pytest.raises(pytest.fail.Exception):
        checked(reverse, data)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("out of bounds", [Store(OUT[TX], A[A[TX].astype(ir.INDEX)])]),
        ("out of bounds", [Store(OUT[TX], Select(LARGE, A[TX + 64], number(0)))]),
        ("out of bounds", [Store(OUT[TX], Select(LARGE, HELD[TX + 4], number(0)))]),
        ("out of bounds", [Store(OUT[TX + A[TX].astype(ir.INDEX)], A[TX])]),
        ("out of bounds", [Store(TILE[TX], A[TX]), Store(OUT[TX], A[TILE[TX].astype(ir.INDEX)])]),
        ("out of bounds", [ir.Copy(OUT[TX], A[A[TX].astype(ir.INDEX)], 1)]),
        ("out of bounds", [Store(OUT[TX], A[Select(LARGE, TX + 64, TX)])]),
        ("race", [Store(OUT[TX], A[TX]), ir.loop(UP_TO_DATA, Store(OUT[0], A[TX]))]),
        ("race", [Store(TILE[TX], A[TX]), Store(OUT[TX], Select(LARGE, TILE[63 - TX], number(0)))]),
        ("race", [Store(OUT[TX], A[TX]), when(LARGE, Store(OUT[0], A[TX]))]),
        ("uninitialized", [Store(OUT[TX], Select(LARGE, HELD[0], number(0)))]),
    ],
)
def test_a_fault_that_only_some_data_causes_is_found_in_a_rerun(kind, body):
    function = program(*body)
    with sim.sharing_checks():
        checked(function, TAME)
        with pytest.raises(sim.Fault) as caught:
            checked(function, WILD)
    assert caught.value.kind == kind


def test_a_name_for_a_loaded_value_is_data_too():
    place = ir.Var("place", ir.INDEX)
    for value, expected in ((A[TX].astype(ir.INDEX), True), (63 - TX, False)):
        [launch] = prepare(program(ir.Let(place, value), Store(OUT[TX], A[place])), {})
        assert follows_data(launch) == expected


def test_other_scalars_are_checked_afresh_and_a_fault_vouches_for_nothing():
    shift = ir.Var("shift", ir.INDEX, ir.Role.SCALAR)
    function = program(Store(OUT[TX], A[TX + shift]), params=[shift])
    with sim.sharing_checks():
        checked(function, TAME, shift=0)
        for _ in range(2):
            with pytest.raises(sim.Fault, match="out of bounds"):
                checked(function, TAME, shift=1)
