import pickle
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime.programs import add_one, floats, n, saxpy, vectorized
from workbench.runtime.launcher import call_cache


@pytest.fixture
def affine():
    traces = []

    @wb.program
    def affine(X, scale=2.0, *, shift=0):
        """Scale and shift."""
        traces.append(shift)
        return wb.compute(X.shape, lambda i: X[i] * scale + shift)

    affine.traces = traces
    return affine


def test_a_program_is_traced_once_for_each_signature(affine):
    for scale in (2.0, 3.0):
        affine(floats(4), scale), affine.reference(floats(4), scale), affine.schedule(floats(4), shift=0)
    assert len(affine.traces) == 1
    affine(floats(5)), affine(floats(4, dtype=np.float64)), affine(floats(4), np.float64(2))
    assert len(affine.traces) == 4


def test_arguments_go_by_position_by_name_or_by_default(affine):
    x = np.float32([1, 2])
    assert affine(x).tolist() == affine(scale=2.0, X=x).tolist() == [2, 4]
    assert affine(x, 3.0, shift=1).tolist() == affine.reference(x, scale=3.0, shift=1).tolist() == [4, 7]
    assert affine.auto_schedule(x, shift=1, target="sim").build("sim")(x).tolist() == [3, 5]
    assert (affine.__name__, affine.__doc__) == ("affine", "Scale and shift.")


def test_constants_that_python_calls_equal_are_told_apart(affine):
    x = np.int32([1])
    assert [affine(x, 1, shift=shift).dtype for shift in (1, 1.0, 1)] == [np.int32, np.float64, np.int32]
    assert [np.signbit(affine(np.float32([-0.0]), shift=shift)[0]) for shift in (0.0, -0.0)] == [False, True]


def test_a_list_may_be_a_constant():
    @wb.program
    def weighted(X, *, weights):
        return wb.compute((), lambda: sum(weight * X[k] for k, weight in enumerate(weights)))

    weights = [1, 2]
    assert weighted(np.int32([1, 10]), weights=weights) == 21
    weights[1] = 3
    assert weighted(np.int32([1, 10]), weights=weights) == 31
    with pytest.raises(wb.ArgumentError, match="weights"):
        weighted(np.int32([1, 10]))


def test_a_numpy_scalar_has_a_dtype_and_a_python_one_has_none():
    x = floats(3)
    assert (saxpy(2.0, x, x).dtype, saxpy(np.float64(2), x, x).dtype) == (np.float32, np.float64)


def test_lists_are_taken_as_numpy_takes_them():
    assert_array_equal(add_one([[1, 2]]), np.array([[2, 3]]), strict=True)


@pytest.mark.parametrize(
    ("args", "named", "complaint"),
    [
        ((), {}, "missing a required argument: 'X'"),
        ((floats(2), 1.0, 2), {}, "too many positional"),
        ((floats(2),), {"shfit": 1}, "shfit"),
        ((floats(2), "2"), {}, "'scale' is a str"),
        ((np.complex64([1]),), {}, "'X' has dtype complex64"),
        ((wb.spec((2,), "float32"),), {}, "holds no data"),
    ],
)
def test_a_bad_call_says_what_is_wrong(affine, args, named, complaint):
    with pytest.raises(wb.ArgumentError, match=complaint):
        affine(*args, **named)


def test_parameters_need_names():
    with pytest.raises(wb.ProgramError, match="one by one"):
        wb.program(lambda *tensors: tensors[0])


def test_one_program_can_call_another():
    assert wb.program(lambda X: add_one(add_one(X)))(np.int32([1])).tolist() == [3]


def test_use_applies_to_the_arguments_that_the_kernel_was_made_for(affine):
    x = floats(300)
    default, tuned = affine.kernel(x), vectorized(affine.schedule(x, shift=1)).build()
    affine.use(types.SimpleNamespace(best=tuned))
    assert affine.kernel(x, 5.0, shift=1) is tuned
    assert affine.kernel(x).source == default.source
    assert affine.kernel(x[:7], shift=1) is not tuned
    assert_array_equal(affine(x, shift=1), 2 * x + 1)


def test_use_takes_a_symbolic_schedule_and_the_latest_choice_wins(affine):
    general = vectorized(affine.schedule(wb.spec((n,), "float32")))
    special = vectorized(affine.schedule(floats(9))).build()
    affine.use(general).use(special)
    assert [affine.kernel(floats(size)).schedule for size in (5, 9)] == [general, special.schedule]
    assert_array_equal(affine(floats(5)), 2 * floats(5))


def test_use_replaces_a_kernel_that_has_already_run(affine, fake_gpu):
    import cupy

    x = cupy.asarray(floats(300))
    affine(x)
    tuned = vectorized(affine.schedule(x)).build()
    affine.use(tuned)(x)
    assert fake_gpu.launches[-1].function is tuned.functions[0]


def test_use_refuses_what_was_made_for_something_else(affine):
    with pytest.raises(wb.ArgumentError, match=r"made for add_one\(X\)"):
        affine.use(add_one.schedule(floats(3)))
    with pytest.raises(wb.ArgumentError, match="holds no kernel"):
        affine.use({"threads": 128})


def test_the_caches_are_bounded(affine, monkeypatch):
    monkeypatch.setattr(call_cache, "CAPACITY", 3)
    for size in range(1, 7):
        affine.kernel(floats(size), target="sim")
    traces = affine._traces[None]
    assert len(traces.graphs) == len(traces.kernels) == len(affine._defaults) == 3


def test_a_module_level_program_pickles_by_name():
    assert pickle.loads(pickle.dumps(saxpy)) is saxpy
