"""Choices of every kind, through the tuner, its table, its plots and its storage."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import workbench as wb
from workbench.kernels import saxpy
from workbench.search.space.knobs import Knob

ARGS = (2.0, wb.spec((4096,)), wb.spec((4096,)))
ALIKE = [
    [False, True, 1],
    [0, False, 0.0, -0.0, "0", np.float32(0)],
    [np.int64(1), 1, np.int32(1), "1 (int64)"],
    [float("nan"), "nan", None, "None"],
    [(1, 0), (True, False), (1.0, -0.0), (np.int64(1), 0)],
]


def blocks_of(s, threads):
    s = s.split("i", threads, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")


def tune(space, **options):
    return wb.tune(saxpy, *ARGS, space=space, target="sim", progress=False, seed=0, **options)


@pytest.mark.parametrize("choices", ALIKE, ids=str)
def test_choices_that_compare_or_print_alike_are_distinct_everywhere(choices, tmp_path):
    names = list(map(repr, choices))

    def space(s, knob):
        knob("other", ["a"])
        return blocks_of(s, 32 * (1 + names.index(repr(knob("x", choices)))))

    first = tune(space, trials=2, storage=tmp_path / "log")
    result = tune(space, storage=tmp_path / "log")
    assert [trial.digest for trial in result.trials[:2]] == [trial.digest for trial in first.trials]
    assert sorted(map(repr, result.frame.x)) == sorted(names) and result.exhausted
    ticks = {tick.get_text() for tick in result.plot_heatmap("x", "other").axes[0].get_xticklabels()}
    assert len(ticks) == len(choices)
    result.to_csv(tmp_path / "out.csv")
    assert sorted(wb.replay(tmp_path / "out.csv").frame.time_ms) == sorted(result.frame.time_ms)


@pytest.mark.parametrize("choices", ALIKE, ids=str)
def test_a_choice_is_found_by_itself_and_by_its_stored_label(choices):
    knob = Knob("x", choices + choices)
    assert [knob.find(choice) for choice in choices] == list(knob.labels)
    assert [knob.find(label) for label in json.loads(json.dumps(knob.labels))] == list(knob.labels)


def test_a_loaded_result_has_the_number_and_not_its_label(tmp_path):
    tune(lambda s, knob: blocks_of(s, 1 if knob("x", [True, 1]) is True else 128), storage=tmp_path / "log")
    assert repr(wb.load_tuned(saxpy, *ARGS, storage=tmp_path / "log", target="sim").config) == "{'x': 1}"


RESUMING = """
import dataclasses, functools, sys
import numpy as np
import workbench as wb

class Plain:
    def __init__(self, n): self.n = n

@dataclasses.dataclass
class Options:
    flags: set
    step: object

def space(s, knob):
    n = knob("object", [Plain(1), Plain(2)]).n + knob("in a set", {Plain(1), Plain(2), Plain(3)}).n
    n += knob("lambda", [lambda: 1, lambda: 2])() + knob("partial", [functools.partial(space, 1)]).args[0]
    n += len(knob("dataclass", [Options(set("abcde"), space), Options(set("xyz"), Plain(1))]).flags)
    n += len(knob("set", [set("abcde"), frozenset("vwxyz")]))
    n += len(knob("dict", [{"f": space, "s": set("abc")}]))
    n += int(knob("row", np.array([[1, 2], [3, 4]]))[0])
    s = s.split("i", n, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")

x, new = wb.spec((256,)), []
options = dict(space=space, storage=sys.argv[1], target="sim", progress=False, on_trial=new.append)
print(len(wb.tune(wb.kernels.saxpy, 2.0, x, x, trials=int(sys.argv[2]), **options).trials), len(new))
"""


def test_objects_of_any_kind_resume_in_another_process(tmp_path, monkeypatch):
    def run(trials):
        monkeypatch.setenv("PYTHONHASHSEED", str(trials))
        command = [sys.executable, "-c", RESUMING, tmp_path / "log", str(trials)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert [run(3), run(4)] == [["3", "3"], ["4", "1"]]


def test_rows_of_an_array_are_choices():
    rows = np.array([[32, 1], [64, 2]])
    result = tune(lambda s, knob: blocks_of(s, int(knob("row", rows, default=rows[1])[0])))
    assert sorted(row.tolist() for row in result.frame.row) == rows.tolist()
    assert "row=[" in result._repr_html_()


@pytest.mark.parametrize("choices", [range(1, 10_001), range(10**15, 0, -3), list(range(1, 10_001))], ids=len)
def test_many_choices_cost_little_memory_and_storage(choices, tmp_path):
    def space(s, knob):
        return blocks_of(s, 1 + knob("n", choices) % 1000)

    tune(space, trials=3)  # the libraries load
    tracemalloc.start()
    try:
        result = tune(space, trials=4, storage=tmp_path / "log")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 and (tmp_path / "log").stat().st_size < 20_000
    assert [trial.config for trial in tune(space, trials=5, storage=tmp_path / "log").trials[:4]] == [
        trial.config for trial in result.trials
    ]


def test_trials_whose_stored_labels_hold_addresses_are_kept(tmp_path, monkeypatch):
    choices = [object() for _ in range(3)]

    def space(s, knob):
        return blocks_of(s, 32 * (1 + choices.index(knob("x", choices))))

    with monkeypatch.context() as patch:  # as version 0.1.0 labelled them
        patch.setattr(
            "workbench.search.space.knobs.labelled", lambda given: {str(choice): choice for choice in given}
        )
        stored = tune(space, storage=tmp_path / "log")
    choices[:], new = [object() for _ in range(3)], []
    resumed = tune(space, storage=tmp_path / "log", on_trial=new.append)
    assert [trial.digest for trial in resumed.trials] == [trial.digest for trial in stored.trials] and not new
