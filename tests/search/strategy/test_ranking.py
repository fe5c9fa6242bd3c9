"""The cost model is searched before trials are spent, and they go to what it ranks best."""

import gc
import math
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest

import workbench as wb
from tests.support.tuning import add, tile
from workbench.search.loop import Options, Search
from workbench.search.measure.evaluator import Evaluator
from workbench.search.space.search_space import KnobSearchSpace
from workbench.search.stopping.search_limits import SearchLimits
from workbench.search.storage.studies import TrialStore
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.strategy.sampler import PredictionBudget
from workbench.search.trials import Candidate, Outcome

SIZES = [2**power for power in range(9)]


def search(space, seed, trials=24, limits=None):
    """As on the simulator. The space takes a knob, and gives the predicted times by stage."""

    def prepare(point):
        return Candidate(point, str(point.labels))

    def predict(candidate):
        return sum(candidate.point.returned.times.values())

    def submit(candidate, best_ms):
        future = Future()
        future.set_result(Outcome(time_ms=predict(candidate)))
        return future

    search_space = KnobSearchSpace(lambda s, knob: SimpleNamespace(graph=None, times=space(knob)), None)
    pool = CandidatePool(search_space, prepare, predict, lambda candidate: candidate.point.returned.times)
    options, budget = Options(trials, seed=seed), PredictionBudget.of(trials, simulated=True)
    running = Search(pool, TrialStore("test"), options, submit, budget=budget, limits=limits)
    running.run()
    return [trial.time_ms for trial in running.trials], pool


def off(value, best):
    return abs(math.log2(value / best)) / 8


def dependent(knob):
    rows = knob("rows", SIZES)
    columns = knob("columns", [size for size in SIZES if size * rows <= 2048])
    depth = knob("depth", SIZES[:5])
    parts = knob("parts", SIZES[:4]) if rows * columns > 256 else 1
    buffers = knob("buffers", range(1, min(64 // depth, 4) + 1))
    return {
        "": 1 + off(rows * columns, 512) + off(rows, 16) + off(depth, 8) + off(parts, 2) + off(buffers, 3)
    }


def huge(knob):
    return {"": 1 + off(knob("n", range(1, 10**9)), 3e6) + off(knob("m", range(1, 10**6)), 512)}


def huge_and_illegal(knob):
    threads, items = knob("threads", range(1, 10**6)), knob("items", range(1, 10**6))
    if threads > 1024 or items > 64:
        raise wb.ScheduleError("bind", "it", "it is too large")
    return {"": 1 + off(threads, 200) + off(items, 6)}


def mostly_illegal(knob):
    x, y, z = (knob(name, range(1, 17)) for name in "xyz")
    if x * y * z > 128:
        raise wb.ScheduleError("bind", "it", "it has too many threads")
    return {"": 1 + off(x, 8) + off(y, 4) + off(z, 4)}


def three_launches(knob):
    def launch(name):
        return dependent(lambda knob_name, choices: knob(f"{name}_{knob_name}", choices))[""] / 3

    return {name: launch(name) for name in ("T", "T_1", "U")}


@pytest.mark.parametrize("space", [dependent, huge, huge_and_illegal, mostly_illegal, three_launches])
@pytest.mark.parametrize("seed", range(2))
def test_the_first_trial_is_within_two_percent_of_the_optimum(space, seed):
    times, pool = search(space, seed)
    assert times[0] <= 1.02
    assert times[:5] == sorted(pool.predictions.values())[:5]
    assert len(pool.predictions) <= 120


def test_ranking_leaves_half_the_time_to_trials(monkeypatch):
    now = [0.0]

    def slow(knob):
        now[0] += 0.1
        return dependent(knob)

    monkeypatch.setattr("workbench.search.strategy.sampler.time", SimpleNamespace(monotonic=lambda: now[0]))
    limits = SearchLimits()
    limits.deadline, limits.ending = 4, lambda *_: None
    seen = []
    monkeypatch.setattr(CandidatePool, "start", lambda *_: seen.append(now[0]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search(slow, 0, limits=limits)
    assert 2 <= seen[0] < 3


def test_a_resumed_search_goes_on_to_new_configurations(tmp_path, request):
    def space(s, knob):
        return tile(s, knob("threads", range(32, 1025, 32)), knob("lanes", [1, 2, 4]))

    x, options = wb.spec((4099,)), {"space": space, "seed": 0, "target": "sim", "progress": False}
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # as low as Python's own, which a search raises while it runs
    threshold = gc.get_threshold()
    first, second = (wb.tune(add, x, x, trials=n, storage=tmp_path / "t.jsonl", **options) for n in (3, 6))
    assert [trial.digest for trial in second.trials[:3]] == [trial.digest for trial in first.trials]
    assert len({trial.digest for trial in second.trials}) == 6 and second.time_ms <= first.time_ms
    assert gc.get_threshold() == threshold


def test_a_derived_space_names_its_knobs_after_the_stages_that_the_cost_model_times(monkeypatch):
    @wb.program
    def margins(A):
        k = wb.axis(len(A), "k")
        rows = wb.compute(len(A), lambda i: wb.sum(A[i, k], k), name="R")
        return rows, wb.compute(len(A), lambda j: wb.sum(A[k, j], k), name="C")

    by_stage, seen = Evaluator.predicted_by_tensor, set()
    monkeypatch.setattr(
        Evaluator, "predicted_by_tensor", lambda *args: seen.add(tuple(by_stage(*args))) or by_stage(*args)
    )
    result = wb.tune(margins, wb.spec((128, 128)), trials=2, seed=0, target="sim", progress=False)
    assert seen == {("R", "C")} and {name[:2] for name in result.config} == {"R_", "C_"}
