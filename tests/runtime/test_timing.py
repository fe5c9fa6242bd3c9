import itertools

import pytest

import workbench as wb
from tests.runtime.programs import add_one, floats
from workbench import cuda
from workbench.errors import SetupError
from workbench.runtime import time_call, time_interleaved, timing


def taking(card, name, *times_ms):
    """A callable that takes these times on the fake GPU, in turn."""
    times = itertools.cycle(times_ms)

    def run():
        card.log.append(name)
        card.clock_ms += next(times)

    return run


@pytest.mark.parametrize(("cold", "before", "word"), [(True, "flush", "cold"), (False, "hold", "warm")])
def test_the_cache_is_flushed_before_each_run_outside_the_timed_span(fake_gpu, cold, before, word):
    found = time_call(taking(fake_gpu, "run", 0.25), cold=cold, min_runs=20, max_runs=20)
    events = [each for each in fake_gpu.log if each not in ("allocate", "wait")]
    assert events == ["run", *[before, "record", "run", "record"] * 20]
    assert (found.time_ms, found.runs, found.cold) == (0.25, 20, cold)
    assert f"measured on the Fake H100 (median of 20 runs, {word} L2)" in str(found)


def test_runs_go_on_until_the_time_is_stable(fake_gpu):
    assert time_call(taking(fake_gpu, "steady", 1.0)).runs == 5
    assert time_call(taking(fake_gpu, "noisy", 1.0, 1.5, 2.0, 2.5), max_runs=40, budget_ms=1e6).runs == 40


def test_callables_take_turns_and_a_hopeless_one_stops_early(fake_gpu):
    found = time_interleaved(
        {name: taking(fake_gpu, name, ms) for name, ms in zip("abc", (1, 2, 9))}, bound_ms=3
    )
    assert "".join(each for each in fake_gpu.log if each in "abc") == "abc" * 3 + "ab" * 3
    assert [(each.time_ms, each.stopped_early) for each in found.values()] == [
        (1, False),
        (2, False),
        (9, True),
    ]


def test_a_profile_is_measured_on_a_gpu_and_predicted_elsewhere(cupy):
    x = wb.spec((4096,), "float32")
    kernel = add_one.kernel(x)
    assert kernel.profile(x).measured
    assert kernel.profile(floats(4096)).time_ms > 0
    assert not kernel.predict(x).measured
    assert not kernel.on("sim").profile(x).measured
    with pytest.raises(wb.SetupError, match="simulated"):
        kernel.on("sim").time(x)


def test_the_flush_reads_whole_vectors():
    try:
        ptx = cuda.compile_source(timing._PRELUDE, "sm_75").ptx
    except SetupError:
        pytest.skip("needs NVRTC")
    assert "ld.global.v4" in ptx


@pytest.mark.gpu
def test_a_cold_cache_is_slower_than_a_warm_one():
    x = wb.spec((1 << 21,), "float32")
    cold, warm = (add_one.kernel(x).time(x, cold=cold, min_runs=20) for cold in (True, False))
    assert cold.cold and not warm.cold
    assert cold.time_ms > warm.time_ms > 0
