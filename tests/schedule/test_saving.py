"""A schedule's steps as JSON and as Python."""

import json
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.programs import checked, in_tiles, matmul, whole_numbers

A, B = whole_numbers(10, 9), whole_numbers(9, 12)
VERSION_1 = Path(__file__).with_name("saved_version_1.json").read_text()


def tiled():
    s = in_tiles(matmul.schedule(A, B), 8).split("k", np.int64(4), into=["step", "k"]).unroll("k")
    return s.stage("A", "shared", at="step", pad=1, layout=(1, 0)).stage("B", "shared", "step", swizzle=True)


def test_version_1_is_read_and_written():
    loaded = matmul.schedule(A, B).apply(VERSION_1)
    assert checked(loaded, A, B).source == tiled().build("sim").source
    assert json.loads(tiled().to_json()) == json.loads(VERSION_1)
    assert matmul.schedule(A, B).apply(json.loads(VERSION_1)).steps == loaded.steps == tiled().steps


def test_saved_steps_fit_other_sizes():
    a, b = whole_numbers(3, 17), whole_numbers(17, 20)
    checked(matmul.schedule(a, b).apply(VERSION_1), a, b)


def test_the_python_text_gives_the_same_steps():
    for schedule in tiled(), matmul.schedule(A, B), matmul.schedule(A, B).split("i", 2, into=("it's", "é\n")):
        assert eval(schedule.to_python(), {"s": matmul.schedule(A, B)}).steps == schedule.steps


def saved(step="unroll", args=("i",), options=(), **header):
    steps = [{"step": step, "args": args, "options": dict(options)}]
    return json.dumps({"format": "workbench.schedule", "version": 1, "steps": steps} | header)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:-20], "damaged"),
        ("[" * 100_000, "damaged"),
        (None, "damaged"),
        (saved(steps=[[]]), "damaged"),
        (saved(format="other"), "its format is 'other'"),
        (saved(version=2), "its version is 2"),
        (saved(step="build"), "'build' is not a primitive"),
        (saved(args=[]), "missing a required argument"),
        (saved(args=[{"loop": 1}]), "no such loop"),
        (saved(options={"self": 1}), "its parameters are loop"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_text_is_refused(text, message):
    with pytest.raises(wb.ScheduleError, match=message):
        matmul.schedule(A, B).apply(text)


def test_a_replayed_step_is_checked_even_after_one_that_compares_equal():
    plain = wb.kernels.saxpy.schedule(2.0, wb.spec(8), wb.spec(8))
    saved = plain.split("i", 1).to_json()
    assert plain.apply(saved).state is plain.apply(saved).state
    with pytest.raises(wb.ScheduleError, match="the factor is True"):
        plain.apply(saved.replace('"i", 1', '"i", true'))
