"""Tuning scans, scatters, ragged loops and rankings, and tuning for calls in place."""

import runpy

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.support.irregular_programs import CASES, append, csr, csr_product, histogram, spmv

N, M = sympy.symbols("n m")
QUICK = {"trials": 2, "seed": 0, "progress": False}
pytestmark = pytest.mark.usefixtures("short_survey")


@pytest.mark.parametrize("name", ["cumsum of a vector", "histogram", "scatter set", "CSR", "top 5"])
def test_every_trial_passes_on_a_gpu(gpu, name):
    function, args, _ = CASES[name]
    specs = [wb.spec(arg.shape, arg.dtype) for arg in args[:1]]
    result = wb.tune(wb.program(function), *specs, *args[1:], target="cuda", **QUICK)
    assert {trial.status for trial in result.trials} == {"ok"}


def test_a_ragged_sum_is_tuned_by_size():
    specs = wb.spec(N, "int32"), wb.spec(M, "int32"), wb.spec(M), wb.spec(70)
    result = wb.tune(wb.program(spmv), *specs, sizes={N: [50], M: [900]}, target="sim", **QUICK)
    args = csr([3, 0, 200, 1], 70)
    np.testing.assert_allclose(result.best(*args), csr_product(*args), atol=1e-4)


@pytest.mark.parametrize("sizes", [None, {N: [2048]}], ids=["fixed", "by size"])
def test_a_search_in_place_times_the_updates_and_is_stored_apart(tmp_path, sizes):
    program, cache = wb.program(append), wb.spec((2, 2, N if sizes else 2048, 8))
    args = cache, wb.spec((2, 2, 8)), wb.spec(2, "int32")
    where = {"storage": tmp_path / "trials.log", "target": "sim", "sizes": sizes}
    found = [wb.tune(program, *args, out=out, **where, **QUICK) for out in (None, cache)]
    loaded = [wb.load_tuned(program, *args, out=out, **where) for out in (None, cache)]
    fixed = wb.spec((2, 2, 2048, 8))
    for result, again, out in zip(found, loaded, (None, fixed)):
        time_ms = result.best.predict(fixed, *args[1:], out=out).time_ms
        for each in (result, again):
            assert (next(iter(each.results.values())) if sizes else each).time_ms == pytest.approx(time_ms)


def test_a_search_in_place_leaves_the_callers_array(gpu):
    cells, index = gpu.asarray(np.zeros(99, np.float32)), np.arange(3000, dtype=np.int32) % 99
    result = wb.tune(wb.program(lambda X, J: X.at[J].add(1.0)), cells, index, out=cells, **QUICK)
    assert {trial.status for trial in result.trials} == {"ok"} and not cells.get().any()


def test_out_must_be_an_argument_that_fits():
    program, (cache, new, at) = wb.program(append), CASES["append"][1]
    for out, complaint in (
        (cache.copy(), "none of its arguments"),
        (new, "should be"),
        ((new, new), "room for 2"),
    ):
        with pytest.raises(wb.ArgumentError, match=complaint):
            wb.tune(program, cache, new, at, out=out)


def test_a_scatter_of_many_updates_is_checked_at_a_smaller_size():
    result = wb.tune(wb.program(histogram), np.zeros(2**26, np.uint8), target="sim", **QUICK | {"trials": 1})
    assert (
        result.trials[0].ok
        and "too large to simulate" in result.checked
        and "only profiled" in result.checked
    )


def test_a_kernel_by_size_runs_in_place_when_used_and_when_exported(fake_gpu, tmp_path):
    import cupy

    program, specs = wb.program(append), (wb.spec((2, 2, N, 8)), wb.spec((2, 2, 8)), wb.spec(2, "int32"))
    best = wb.tune(program, *specs, sizes={N: [8, 64]}, target="sim", **QUICK | {"trials": 1}).best.on("cuda")
    for run in program.use(best), runpy.run_path(best.export(tmp_path)[1])["append"]:
        for length in 5, 70, 70:
            values = np.zeros((2, 2, length, 8), "f"), np.ones((2, 2, 8), "f"), np.int32([0, -1])
            cache, *others = map(cupy.asarray, values)
            fake_gpu.launches.clear()
            assert run(cache, *others, out=cache).get().sum() == 32
            assert [launch.function.role[0] for launch in fake_gpu.launches] == ["check", "update"]
