"""Everything follows the GPU that holds the arrays, whichever is current."""

import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime import programs
from tests.runtime.programs import floats, n, saxpy
from tests.support import fake_cupy
from workbench.runtime import devices, expect


def foreign(array, **changes):
    """The array as another library would offer it, by the CUDA array interface alone."""
    return types.SimpleNamespace(
        __cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array
    )


@pytest.fixture
def add_one():
    return wb.program(programs.add_one.function)


@pytest.fixture
def there(cupy):
    """A function that puts NumPy values on GPU 1, and leaves GPU 0 current."""
    if devices.find_gpu().count < 2:
        pytest.skip("needs two GPUs")

    def put(values):
        with cupy.cuda.Device(1):
            return cupy.asarray(values)

    return put


@pytest.fixture
def on_a_t4(fake_gpu):
    """As `there`, where GPU 0 is an H100 and GPU 1 a T4."""
    fake_gpu.models[1] = "Fake T4", "75", fake_cupy.ATTRIBUTES | {"MaxSharedMemoryPerBlockOptin": 65536}
    return _on_gpu_1


def _on_gpu_1(values):
    with fake_cupy.Device(1):
        return fake_cupy.asarray(values)


def test_timing_an_array_of_another_gpu_leaves_the_kernel_whole(cupy, there, add_one):
    x = there(floats(100))
    kernel = add_one.kernel(floats(100))
    assert kernel.time(x).time_ms > 0
    assert kernel.profile(x).time_ms > 0
    prepared = kernel.prepare(x)
    prepared()
    results = [prepared.results[0], kernel(x), kernel(cupy.asarray(floats(100)))]
    assert [each.data.device_id for each in results] == [1, 1, 0]
    for result in results:
        with result.device:
            assert_array_equal(result.get(), floats(100) + 1)
    assert cupy.cuda.runtime.getDevice() == 0


def test_specs_are_filled_on_the_gpu_of_the_other_arrays(there):
    x = there(floats(100))
    assert saxpy.kernel(2.0, x, x).time(2.0, wb.spec((100,)), x).time_ms > 0


def test_a_repeated_call_on_another_gpu_takes_the_short_way(cupy, there, add_one, monkeypatch):
    x = there(floats(10))
    add_one(x)
    monkeypatch.setattr(wb.Kernel, "run", None)
    assert add_one(x).data.device_id == 1
    assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize("target", ["cuda", "sim"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_foreign_array_on_another_gpu_is_filled(there, add_one, target, step):
    x, out = there(floats(10)), there(np.zeros(10 * step, np.float32))[::step]
    add_one.kernel(x, target=target)(foreign(x), out=foreign(out))
    with out.device:
        assert_array_equal(out.get(), floats(10) + 1)


def test_an_empty_foreign_array_has_no_say_in_the_gpu(there):
    first = wb.program(lambda Empty, X: wb.compute(X.shape, lambda i: X[i] + Empty.shape[0]))
    assert first(foreign(there(floats(0))), there(floats(3))).data.device_id == 1


def test_what_cupy_ignores_or_refuses_in_a_foreign_array_is_an_error(cupy, add_one):
    x = cupy.asarray(floats(10))
    with pytest.raises(wb.ArgumentError, match="is read-only"):
        add_one(x, out=foreign(x, data=(x.data.ptr, True)))
    with pytest.raises(wb.ArgumentError, match="masked"):
        add_one(foreign(x, mask=x))


def test_values_are_fetched_on_their_own_gpus_stream(cupy, there, add_one):
    x = there(floats(10))
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Stream(null=True).synchronize()
        y = add_one(x)
        with cupy.cuda.Device(0):
            assert_array_equal(add_one.reference(y), (floats(10) + 1).astype(float) + 1)
        stream.synchronize()


def test_a_sample_is_compared_on_the_results_gpu(there, add_one):
    x = there(floats(5000))
    assert expect(*add_one.bind(x), sample=100).compare([add_one(x)]).ok


def test_the_default_schedule_is_for_the_arrays_gpu(fake_gpu, on_a_t4):
    matmul, a = wb.program(programs.matmul.function), np.ones((128, 128), np.float16)
    here, there = sys.modules["cupy"].asarray(a), on_a_t4(a)
    assert "cp.async" in matmul.kernel(here, here).source
    for target in (None, "cuda"):
        kernel = matmul.kernel(there, there, target=target)
        assert (kernel.target.name, "cp.async" in kernel.source) == ("Fake T4", False)
    assert matmul.auto_schedule(there, there).to_json() == kernel.schedule.to_json()
    matmul(here, here), matmul(there, there), matmul(a, a, out=on_a_t4(matmul(a, a)))
    assert [each.function.target.arch for each in fake_gpu.launches] == ["sm_90", "sm_75", "sm_90", "sm_75"]


def test_a_built_kernel_is_built_again_for_another_model_of_gpu(fake_gpu, on_a_t4, add_one):
    add_one.use(programs.vectorized(add_one.schedule(wb.spec((n,), "float32"))))
    x = on_a_t4(floats(10))
    assert_array_equal(add_one.reference(add_one(x)), (floats(10) + 1).astype(float) + 1)
    assert fake_gpu.launches[-1].function.target.name == "Fake T4"
    assert add_one.kernel(x).profile(x).target.name == add_one.kernel(x).time(x).device == "Fake T4"

    a = floats(128, 64)
    large = programs.two_shared_tiles(programs.add.schedule(a, a), pad=1).build()
    with pytest.raises(wb.ScheduleError, match="Fake T4 allows 65536"):
        large(on_a_t4(a), on_a_t4(a))


def test_the_widget_builds_for_the_arrays_gpu(on_a_t4, add_one):
    widget = wb.explore(add_one, on_a_t4(floats(100)), space="auto")
    widget.wait()
    widget.close()
    assert widget.kernel.target.name == "Fake T4"
