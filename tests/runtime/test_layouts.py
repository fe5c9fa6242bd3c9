"""Transposed and permuted inputs are read in place."""

import pickle
import runpy
import sys
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.runtime.programs import add, add_one, floats, matmul, n, numpy_softmax, softmax
from tests.support.fake_torch import pass_off_cpu_tensors_as_cuda_ones
from tests.support.random_programs import random_program
from workbench.runtime import ScheduledKernel, expect
from workbench.runtime.launcher.layouts import as_stored, from_stored, order_of

LARGE, LARGE_TRANSPOSED = wb.spec((4096, 4096)), wb.spec((4096, 4096), order="F")


def by_rows(s):
    return s.bind("i", "blockIdx.x").bind("j", "threadIdx.x")


def work_of(card, call):
    """What a call does on the fake GPU, and its result."""
    card.log.clear()
    result = call()
    return list(card.log), result


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 4), (1, 1, 3), (2, 0, 3), (3, 1, 2, 2)])
def test_each_permutation_is_recognised_and_read(shape):
    for order in permutations(range(len(shape))):
        x = from_stored(floats(*[shape[dimension] for dimension in order]), order)
        found = order_of(x)
        assert x.shape == shape and as_stored(x, found).flags.c_contiguous
        assert (found == ()) == x.flags.c_contiguous
        kernel = add_one.kernel(x)
        assert kernel.signature.orders == ({"X": found} if found else {})
        assert kernel is add_one.kernel(wb.spec(shape, order=order))
        assert_array_equal(kernel(x), x + 1)


def test_sliced_and_broadcast_arrays_have_no_order_and_are_copied():
    x = floats(6, 8)
    for view in (x.T[::2], x.T[::-1], x[:, :4], np.broadcast_to(x[0], (6, 8)), x.astype(">f4").T):
        assert order_of(view) is None
        assert add_one.kernel(view).predict(view).copied == ("X",)
        assert_array_equal(add_one(view), view + 1)


def test_a_spec_takes_an_order():
    assert wb.spec((2, 3, 4), order="F").order == (2, 1, 0)
    assert repr(wb.spec((2, 3), order=[1, 0])) == "spec((2, 3), 'float32', order=(1, 0))"
    assert repr(wb.spec((2, 3), order=(0, 1))) == "spec((2, 3), 'float32')"
    for wrong in ("K", (0,), (1, 1), (0.0, 1.0), 1, None):
        with pytest.raises(wb.ArgumentError, match="no order of its dimensions"):
            wb.spec((2, 3), order=wrong)


def test_the_graph_does_not_depend_on_the_layout():
    x = floats(8, 8)
    assert softmax.graph(x.T) is softmax.graph(x)
    assert softmax.auto_schedule(x.T).state.layouts == {"X": (1, 0)}
    assert not softmax.schedule(x.T).steps


def test_no_copy_is_made_on_the_gpu_and_the_call_is_cached(fake_gpu, monkeypatch):
    import cupy

    values = floats(16, 16)
    x = cupy.asarray(values)
    calls = [((x, x), values @ values), ((x.T, x), values.T @ values), ((x, x.T), values @ values.T)]
    for _ in range(2):
        for args, expected in calls:
            work, result = work_of(fake_gpu, lambda args=args: matmul(*args))
            assert work == ["allocate", "launch"]
            assert_allclose(result.get(), expected, atol=1e-4)
        monkeypatch.setattr(wb.Kernel, "run", None)  # a repeat skips the full checks


def test_a_numpy_array_goes_to_the_gpu_as_it_is_stored(fake_gpu):
    x = np.asfortranarray(floats(5, 7))
    assert_allclose(softmax(x), numpy_softmax(x), rtol=1e-5)
    assert fake_gpu.launches[-1].function.params[0].static_shape != (5, 7)


def test_channels_last_tensors_are_read_in_place(fake_gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    pass_off_cpu_tensors_as_cuda_ones(monkeypatch)
    plain = torch.arange(120.0).reshape(2, 3, 4, 5)
    views = [plain, plain.contiguous(memory_format=torch.channels_last), plain.mT.contiguous().mT]
    operator = add_one.as_torch_op("layouts::add_one")
    monkeypatch.setattr(torch.Tensor, "clone", None)
    for view in views * 2:
        assert torch.equal(add_one(view), plain + 1) and torch.equal(operator(view), plain + 1)
    assert add_one.kernel(views[1]).signature.orders == {"X": (0, 2, 3, 1)}


def test_out_may_be_the_memory_of_a_transposed_input(backend):
    values = floats(40, 40)
    kernel = add_one.kernel(wb.spec((40, 40), order="F"), target=backend.target)
    for _ in range(2):
        x = backend.array(values)
        kernel(x.T, out=x)
        assert_array_equal(backend.numpy(x), values.T + 1)
        x = backend.array(values)
        kernel(x.T, out=x.T)
        assert_array_equal(backend.numpy(x), values + 1)


def test_a_misaligned_transposed_view_is_read_in_place(fake_gpu):
    import cupy

    values = floats(129)
    x = cupy.asarray(values)[1:].reshape(8, 16).T
    work, result = work_of(fake_gpu, lambda: add_one(x))
    assert work == ["allocate", "launch"] and add_one.kernel(x).variant_for(x).misaligned == {"X"}
    assert_array_equal(result.get(), values[1:].reshape(8, 16).T + 1)


def test_a_built_kernel_reads_another_layout_through_a_variant(fake_gpu):
    import cupy

    values = floats(8, 8)
    x, kernel = cupy.asarray(values), by_rows(add.schedule(values, values)).build()
    work, result = work_of(fake_gpu, lambda: kernel(x, x.T))
    assert work == ["allocate", "launch"]
    assert_array_equal(result.get(), values + values.T)
    assert kernel.variant_for(x, x.T).schedule.steps[1:] == kernel.schedule.steps
    profile = kernel.predict(x, x.T)
    assert (profile.layouts, profile.copied) == ({"B": (1, 0)}, ())
    assert "B is read in place, in the order (1, 0), by a variant with the same steps." in repr(profile)
    kernel.check(values, values.T), kernel.check(values, wb.spec((8, 8), order="F")), kernel.trace(x, x.T)


@pytest.mark.parametrize(("built", "given"), [(LARGE, LARGE_TRANSPOSED), (LARGE_TRANSPOSED, LARGE)])
def test_it_copies_where_the_variant_would_be_slower(built, given):
    kernel = wb.kernels.row_sum.auto_schedule(built, target="sim").build("sim")
    profile = kernel.predict(given)
    assert profile.copied == ("X",) and "so each call copies it first" in profile.notes[0]
    assert profile.predicted_ms == kernel.predict(built).predicted_ms == kernel.predict().predicted_ms


def test_a_copy_gets_the_layout_that_the_kernel_reads(backend, monkeypatch):
    monkeypatch.setattr(ScheduledKernel, "_faster_in_place", lambda *_: None)
    values = floats(12, 6)
    kernel = add_one.auto_schedule(wb.spec((6, 6), order="F")).build(backend.target)
    x = backend.array(values)
    assert_array_equal(backend.numpy(kernel(x[:6])), values[:6] + 1)
    assert_array_equal(backend.numpy(kernel(x[::2].T)), values[::2].T + 1)


def test_a_symbolic_kernel_reads_any_size_in_its_layout(backend):
    kernel = softmax.kernel(wb.spec((n, 6), order="F"), target=backend.target)
    kernel = pickle.loads(pickle.dumps(kernel))
    for rows in (0, 1, 5, 70):
        x = backend.array(values := floats(6, rows)).T
        assert kernel.variant_for(x) is kernel
        assert_allclose(backend.numpy(kernel(x)), numpy_softmax(values.T), rtol=1e-5)


def test_use_prefers_the_kernel_of_the_arguments_own_layout():
    program, x = wb.program(add_one.function), floats(8, 8)
    plain = by_rows(program.schedule(x)).build()
    transposed = by_rows(program.schedule(x).layout("X", (1, 0))).build()
    assert program.use(plain).kernel(x.T) is plain
    assert_array_equal(program(x.T), x.T + 1)
    program.use(transposed)
    assert program.kernel(x) is plain and program.kernel(x.T) is transposed


def test_an_exported_kernel_reads_its_layout_in_place_and_copies_others(fake_gpu, tmp_path):
    import cupy

    values = floats(8, 8)
    x = cupy.asarray(values)
    run = runpy.run_path(str(add_one.kernel(x.T).export(tmp_path)[1]))["add_one"]
    work, result = work_of(fake_gpu, lambda: run(x.T))
    assert work == ["allocate", "launch"]
    assert_array_equal(result.get(), values.T + 1)
    assert_array_equal(run(x).get(), values + 1)


def test_an_edit_of_the_cuda_keeps_the_layout():
    pytest.importorskip("cuda.bindings.nvrtc")
    x = floats(5, 7).T
    kernel = add_one.kernel(x, target="sim")
    edited = kernel.with_source(kernel.source + "\n")
    for view in (x, x.copy()):
        assert_array_equal(edited(view), x + 1)
    edited.check(x), edited.check(wb.spec(x.shape, order="F"))


def test_a_call_copies_only_where_reading_in_place_is_far_slower(monkeypatch):
    assert wb.program(add_one.function).kernel(LARGE_TRANSPOSED).predict(LARGE_TRANSPOSED).copied == ()
    monkeypatch.setitem(vars(sys.modules[wb.Program.__module__]), "_GAIN_TO_COPY", 0.1)
    assert wb.program(add_one.function).kernel(LARGE_TRANSPOSED).predict(LARGE_TRANSPOSED).copied == ("X",)


@given(st.randoms(use_true_random=True))
def test_random_programs_are_right_in_random_layouts(random):
    def shuffled(array):
        if not isinstance(array, np.ndarray):
            return array
        order = tuple(random.sample(range(array.ndim), array.ndim))
        return from_stored(as_stored(array, order).copy(), order)

    sample = random_program(random)
    built_for, given = ([shuffled(array) for array in sample.arrays] for _ in range(2))
    kernel = sample.program.kernel(*built_for, target="sim")
    for args in (built_for, given):
        results = kernel.simulate(*args)
        comparison = expect(kernel.graph, sample.arrays).compare(
            results if kernel.graph.returns_tuple else [results]
        )
        assert comparison.ok, f"{comparison}\n{sample}"
