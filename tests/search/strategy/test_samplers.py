"""Optuna's samplers do what their docs say, also where a knob's choices depend on an earlier knob."""

from concurrent.futures import Future
from types import SimpleNamespace

import pandas as pd
import pytest
from optuna import samplers

import workbench as wb
from workbench.search.loop import Ending, Options, Search
from workbench.search.space.search_space import KnobSearchSpace
from workbench.search.storage.studies import TrialStore
from workbench.search.strategy.candidate_pool import CandidatePool
from workbench.search.trials import Candidate, Outcome

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
LEGAL = [(1, 64), (1, 128), (1, 256), (2, 64), (2, 128), (4, 64), (8, 16), (8, 32)]


def dependent(s, knob):
    lanes = knob("lanes", [1, 2, 4, 8])
    knob("threads", [threads for width, threads in LEGAL if width == lanes])
    return s


def search(space, sampler, trials=30, time=lambda config: 1.0 + len(str(config))):
    def submit(candidate, *_):
        future = Future()
        future.set_result(Outcome(time_ms=time(candidate.point.config)))
        return future

    search_space = KnobSearchSpace(space, SimpleNamespace(graph=None))
    pool = CandidatePool(search_space, lambda point: Candidate(point, str(point.labels)))
    running = Search(pool, TrialStore("test"), Options(trials, seed=0, sampler=sampler), submit)
    ending = running.run()
    return [tuple(trial.config.values()) for trial in running.trials], ending


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: None,
        lambda: samplers.RandomSampler(0),
        lambda: samplers.TPESampler(seed=0, n_startup_trials=2),
        lambda: samplers.TPESampler(seed=0, n_startup_trials=2, multivariate=True, group=True),
        lambda: samplers.BruteForceSampler(seed=0),
        lambda: samplers.QMCSampler(seed=0),
        lambda: samplers.NSGAIISampler(population_size=3, seed=0),
        lambda: samplers.GridSampler({"lanes": [1, 2, 4, 8], "threads": [16, 32, 64, 128, 256]}),
    ],
)
def test_every_sampler_covers_a_dependent_space(sampler):
    tried, ending = search(dependent, sampler())
    assert (sorted(tried), ending) == (LEGAL, Ending.EXHAUSTED)


def test_a_grid_runs_its_own_points_and_then_stops():
    tried, ending = search(dependent, samplers.GridSampler({"lanes": [1, 4], "threads": [64, 256]}))
    assert (sorted(tried), ending) == ([(1, 64), (1, 256), (4, 64)], Ending.SAMPLER_DONE)


@pytest.mark.parametrize("base", [samplers.RandomSampler, samplers.TPESampler])
def test_a_fixed_knob_stays_fixed(base):
    tried, _ = search(dependent, samplers.PartialFixedSampler({"threads": 128}, base(seed=0)))
    assert sorted(tried) == [(1, 128), (2, 128)]


def test_a_fixed_knob_stays_fixed_in_a_table():
    table = pd.DataFrame(LEGAL, columns=["lanes", "threads"]).assign(time_ms=1.0)
    sampler = samplers.PartialFixedSampler({"threads": 64}, samplers.RandomSampler(0))
    assert sorted(wb.replay(table, sampler=sampler).frame.lanes) == [1, 2, 4]


@pytest.mark.filterwarnings("ignore:.*not supported by `GridSampler`")
@pytest.mark.parametrize("choices", [[False, True, 1, 1.0], [(1, 2), (2, 1)], [abs, min]], ids=str)
def test_a_grid_and_brute_force_tell_choices_of_any_kind_apart(choices):
    def space(s, knob):
        knob("x", choices), knob("only", ["one"])
        return s

    for sampler in (samplers.GridSampler({"x": choices}), samplers.BruteForceSampler(seed=0)):
        assert sorted(repr(x) for x, _ in search(space, sampler)[0]) == sorted(map(repr, choices))


@pytest.mark.parametrize("sampler", [lambda: None, lambda: samplers.BruteForceSampler(seed=1)])
def test_a_knob_may_be_a_range_on_one_branch_and_a_list_on_another(sampler):
    def space(s, knob):
        knob(
            "n",
            {"a": range(1, 3), "b": range(2, 9, 3), "c": [1, 7], "d": ["all"]}[knob("kind", list("abcd"))],
        )
        return s

    assert len(set(search(space, sampler())[0])) == 8


@pytest.mark.parametrize("sampler", [lambda: None, lambda: samplers.TPESampler(seed=0)])
def test_a_search_closes_in_on_the_best_of_a_long_range(sampler):
    def space(s, knob):
        knob("n", range(10**9))
        return s

    tried, _ = search(space, sampler(), 60, lambda config: 1.0 + abs(config["n"] - 7e8))
    assert min(abs(n - 7e8) for (n,) in tried) < 5e6


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (lambda: samplers.GridSampler({"lanes": [1]}), "threads, is not found in the given grid"),
        (lambda: samplers.GridSampler({"lanes": [3], "threads": [64]}), "lanes=3 is not among"),
        (lambda: samplers.PartialFixedSampler({"threads": 100}, samplers.RandomSampler()), "threads=100"),
    ],
)
def test_a_sampler_that_does_not_fit_the_space_is_an_error(sampler, cause):
    with pytest.raises(wb.Error, match=cause):
        search(dependent, sampler())
