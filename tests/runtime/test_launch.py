"""The CuPy path: streams, devices, copies, waits and the cache of repeated calls."""

import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime import programs
from tests.runtime.programs import add_one, floats, gather, n, reverse, saxpy, vectorized
from tests.support.handwritten import axpy
from workbench.runtime.launcher import call_cache


@pytest.fixture
def fake(fake_gpu):
    return sys.modules["cupy"]


def events_of(card, function):
    card.log.clear()
    function()
    return card.log


def test_a_call_on_device_arrays_only_launches(fake_gpu, fake):
    x, y, z = (fake.asarray(floats(100, seed=seed)) for seed in range(3))
    kernel = saxpy.kernel(2.0, x, y)
    for _ in range(2):
        assert events_of(fake_gpu, lambda: kernel(2.0, x, y, out=z)) == ["launch"]
        assert events_of(fake_gpu, lambda: kernel(2.0, x, y)) == ["allocate", "launch"]


def test_a_repeated_call_skips_the_full_checks(cupy, monkeypatch):
    @wb.program
    def scale(X, by=2.0, *, plus=0):
        return wb.compute(X.shape, lambda i: X[i] * by + plus)

    x, out = cupy.asarray(np.float32([1, 2])), cupy.empty(2, np.float32)
    kernel = scale.kernel(x)
    calls = [
        (lambda: scale(x, out=out), [2, 4]),
        (lambda: scale(x, 3.0), [3, 6]),
        (lambda: scale(x, by=3.0, plus=1), [4, 7]),
        (lambda: scale(x, plus=2), [4, 6]),
        (lambda: kernel(x, 5.0, out=out), [5, 10]),
        (lambda: kernel(x), [2, 4]),
    ]
    for _ in range(2):
        assert [call().get().tolist() for call, _ in calls] == [values for _, values in calls]
        monkeypatch.setattr(wb.Kernel, "run", None)


def test_a_scalar_on_the_device_is_not_taken_for_an_address(cupy):
    x = cupy.asarray(np.float32([1, 2]))
    kernel = saxpy.kernel(2.0, x, x)
    for _ in range(2):
        assert kernel(cupy.asarray(np.float32(3)), x, x).get().tolist() == [4, 8]


def test_only_kernels_that_check_indices_wait(fake_gpu, fake):
    table, index = fake.asarray(floats(5)), fake.asarray(np.array([1, 2]))
    assert "wait" not in events_of(fake_gpu, lambda: reverse.kernel(table)(table))
    assert "wait" in events_of(fake_gpu, lambda: gather.kernel(table, index)(table, index))
    assert events_of(fake_gpu, gather.kernel(table, index).prepare(table, index)) == ["launch"]


def test_an_empty_result_launches_nothing(fake_gpu, fake):
    vectorized(add_one.schedule(wb.spec((n,), "float32"))).build()(fake.asarray(floats(0)))
    assert not fake_gpu.launches


def test_in_place_needs_a_temporary_only_when_other_elements_are_read(fake_gpu, fake):
    x = fake.asarray(floats(100))
    for _ in range(2):
        assert events_of(fake_gpu, lambda: saxpy.kernel(2.0, x, x)(2.0, x, x, out=x)) == ["launch"]
        assert events_of(fake_gpu, lambda: reverse.kernel(x)(x, out=x)) == ["allocate", "launch", "copy"]


def test_which_outputs_may_be_written_over_which_inputs():
    @wb.program
    def residual(A, X, Y):
        k = wb.axis(4, "k")
        doubled = wb.compute((4,), lambda i: 2 * Y[i], name="D")
        return wb.compute((4,), lambda i: doubled[i] + X[i] + wb.max(A[i, k] * X[k], k), name="R")

    def pairs(program, *shapes):
        return program.kernel(*(floats(*shape) for shape in shapes), target="sim").variants.in_place

    assert pairs(residual, (4, 4), (4,), (4,)) == {("R", "Y")}
    assert not pairs(programs.sum_and_difference, (4,), (4,))
    assert not pairs(programs.softmax, (4, 4))


def test_launches_go_to_the_current_stream(fake_gpu, fake):
    x = fake.asarray(floats(10))
    kernel = add_one.kernel(x)
    kernel(x)
    with fake.cuda.Stream() as stream:
        kernel(x)
    assert [each.stream for each in fake_gpu.launches] == [0, stream.ptr]


def test_launches_go_to_the_device_that_holds_the_arrays(fake_gpu, fake):
    here, kernel = fake.asarray(floats(10)), saxpy.kernel(2.0, floats(10), floats(10))
    with fake.cuda.Device(1):
        there = fake.asarray(floats(10))
        kernel(2.0, there, there)
    assert [kernel(2.0, x, x).data.device_id for x in (there, here, there)] == [1, 0, 1]
    assert [each.device for each in fake_gpu.launches] == [1, 1, 0, 1]
    assert fake_gpu.device == 0
    with pytest.raises(wb.ArgumentError, match="'X' is on GPU 0 and 'Y' is on GPU 1"):
        kernel(2.0, here, there)


def test_host_and_device_arrays_mix(cupy):
    x = floats(10)
    kernel, out = saxpy.kernel(2.0, x, x), np.empty_like(x)
    assert_array_equal(kernel(2.0, x, cupy.asarray(x)).get(), 3 * x)
    assert kernel(2.0, cupy.asarray(x), x, out=out) is out
    assert_array_equal(out, 3 * x)
    assert_array_equal(kernel.on("sim")(2.0, cupy.asarray(x), x).get(), 3 * x)


def test_any_cuda_array_interface_passes_with_no_copy(cupy):
    x, out = cupy.asarray(floats(10)), cupy.zeros(10, np.float32)
    foreign = [types.SimpleNamespace(__cuda_array_interface__=a.__cuda_array_interface__) for a in (x, out)]
    for _ in range(2):
        assert add_one.kernel(foreign[0])(foreign[0], out=foreign[1]) is foreign[1]
    assert_array_equal(out.get(), floats(10) + 1)


def test_a_dlpack_array_comes_back_in_its_own_library():
    class Foreign:
        def __init__(self, array):
            self.array = np.from_dlpack(array)
            self.__dlpack__, self.__dlpack_device__ = self.array.__dlpack__, self.array.__dlpack_device__

        def __array_namespace__(self):
            return types.SimpleNamespace(from_dlpack=Foreign)

    x = Foreign(floats(10))
    assert_array_equal(add_one.kernel(x, target="sim")(x).array, floats(10) + 1)


def test_remembered_calls_are_bounded(fake, monkeypatch):
    monkeypatch.setattr(call_cache, "CAPACITY", 4)
    kernel = vectorized(add_one.schedule(wb.spec((n,), "float32"))).build()
    for size in range(1, 10):
        kernel(fake.asarray(floats(size)))
    assert len(kernel._calls._by_shapes) == 4


@pytest.mark.gpu
def test_a_launch_is_ordered_within_the_callers_stream():
    import cupy

    x, out = cupy.zeros(1 << 24, np.float32), cupy.zeros(1 << 24, np.float32)
    kernel = add_one.kernel(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernel(x, out=out)
        stream.begin_capture()  # a launch on any other stream would not become part of the graph
        kernel(x, out=out)
        graph = stream.end_capture()
        x += 5
        graph.launch(stream)
        assert (out == 6).all()


@pytest.mark.gpu
def test_sizes_past_two_to_the_31_take_the_64_bit_variant():
    import cupy

    kernel = add_one.kernel(wb.spec((n,), "int8"))
    x = cupy.zeros(2**31 + 1001, np.int8)
    kernel(x, out=x)
    assert (int(x.min()), int(x.max())) == (1, 1)


@pytest.mark.parametrize("cupy", ["fake"], indirect=True)
def test_a_cached_call_updates_in_place_and_notices_a_new_overlap(cupy, monkeypatch):
    kernel = axpy.build()
    source, updated = (cupy.asarray(np.ones(kernel.signature.inputs[0].shape, np.float32)) for _ in range(2))
    kernel(1.0, source, updated)
    monkeypatch.setattr(kernel, "run", lambda *args: "checked in full")
    assert kernel(1.0, source, updated) is None
    assert (updated.get() == 3).all()
    assert kernel(1.0, updated, updated) == "checked in full"
